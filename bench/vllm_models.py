"""One model of bench/models.py in stock vLLM, on its own kernels, with random weights.

Several may be started together if they fit on the GPU. Each is timed alone, once all have started.
"""

import argparse
import fcntl
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import shapes
import torch
from shapes import BATCHES, NEW_TOKENS, PROMPT

_WEIGHTS = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "symmetric": True}
NVFP4 = {
    "quant_method": "compressed-tensors",
    "format": "nvfp4-pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {"all": {"targets": ["Linear"], "weights": _WEIGHTS, "input_activations": None}},
    "ignore": ["lm_head", r"re:.*\.mlp\.gate$", r"re:.*\.in_proj_(a|b|ba)$"],
}
MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
}


@torch.no_grad()
def draw_weights(_loader: Any, model: torch.nn.Module, _config: Any) -> None:
    """In place of vLLM's dummy values, which are no valid scales. The weights come out near WEIGHT_STD."""
    for name, parameter in model.named_parameters():
        if name.endswith("global_scale"):
            parameter.fill_(2.0**18)
        elif parameter.dtype == torch.float8_e4m3fn:
            parameter.data.view(torch.uint8).random_(0x70, 0x7F)
        elif parameter.dtype == torch.uint8:
            parameter.data.random_(*((115, 118) if "scale" in name else (0, 256)))
        elif parameter.is_floating_point() and not name.endswith("_scale"):
            shapes.draw(name, parameter.data)


def start(name: str, backend: str | None, batches: list[int]) -> Any:
    import vllm
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    DummyModelLoader.load_weights = draw_weights
    config = shapes.config_of(name)
    config.quantization_config = MXFP4 if shapes.is_gpt_oss(name) else NVFP4
    # A class that is already imported is not inspected in a second process, which is slow.
    registry, (architecture,) = vllm.ModelRegistry, config.architectures
    registry.register_model(architecture, registry.models[architecture].load_model_cls())
    kinds = ["moe_backend"] if shapes.is_gpt_oss(name) else ["moe_backend", "linear_backend"]
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        return vllm.LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            dtype="bfloat16",
            max_model_len=512,
            max_num_seqs=max(batches),
            max_num_batched_tokens=max(BATCHES) * PROMPT,
            kv_cache_memory_bytes=(1 << 30) + (max(batches) << 26),
            gpu_memory_utilization=0.05,  # With the cache's size given, this is only what must be free.
            enable_prefix_caching=False,
            compilation_config={
                "decode_cudagraph_capture_request_sizes": batches,
                "prefill_cudagraph_capture_token_sizes": [PROMPT],
            },
            kernel_config={"enable_jit_warmup": False},
            additional_config={"gdn_prefill_backend": "triton"},
            **dict.fromkeys(kinds if backend else [], backend),
        )


def seconds(engine: Any, batch: int, tokens: int) -> float:
    import vllm

    prompts = [{"prompt_token_ids": ids} for ids in shapes.prompts(batch).tolist()]
    greedy = vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
    began = time.perf_counter()
    engine.generate(prompts, greedy, use_tqdm=False)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=shapes.SHAPES)
    parser.add_argument("--backend", help="such as marlin, in place of vLLM's own choice")
    parser.add_argument("--batches", nargs="+", type=int, default=BATCHES, choices=BATCHES)
    arguments = parser.parse_args()
    os.environ.update(
        VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_USE_FLASHINFER_SAMPLER="0"
    )
    with (Path(tempfile.gettempdir()) / "nybble-bench.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        engine = start(arguments.model, arguments.backend, list(arguments.batches))
        for batch in arguments.batches:
            seconds(engine, batch, 4)
        fcntl.flock(lock, fcntl.LOCK_EX)
        for batch in arguments.batches:
            whole = statistics.median(seconds(engine, batch, NEW_TOKENS) for _ in range(3))
            label = f"{arguments.model} in vLLM, {arguments.backend or 'its default'}"
            print(f"| {label} | {batch} | {batch * NEW_TOKENS / whole:.0f} |", flush=True)


if __name__ == "__main__":
    main()

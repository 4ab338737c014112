"""One model of bench/models.py in vLLM, with random weights: on its own kernels, or with the plugin.

Several may be started together if they fit on the GPU. Each is timed alone, once all have started.
"""

import argparse
import fcntl
import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import shapes
import torch
from shapes import BATCHES, NEW_TOKENS, PROMPT
from timing import print_launches, print_row

GRAPHS = (1, 2, 4, 8, 16, 24, 32, 48, 64)
CACHE_BYTES = defaultdict(
    lambda: 60 << 20, {"Qwen3-30B-A3B": 42 << 20, "Qwen3.5-9B": 80 << 20}
)  # A request's.
STREAM, STREAM_RATE = 80, 16  # Requests, and how many arrive in a second.
MOST_STREAMS = 4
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


def start(name: str, backend: str | None, batches: list[int], compiles: bool) -> Any:
    import vllm
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    DummyModelLoader.load_weights = draw_weights
    config = shapes.config_of(name)
    config.quantization_config = MXFP4 if shapes.is_gpt_oss(name) else NVFP4
    # A class that is already imported is not inspected in a second process, which is slow.
    registry, (architecture,) = vllm.ModelRegistry, config.architectures
    registry.register_model(architecture, registry.models[architecture].load_model_cls())
    kinds = ["moe_backend"] if shapes.is_gpt_oss(name) else ["moe_backend", "linear_backend"]
    kernels = (
        {"quantization": backend} if backend == "nybble" else dict.fromkeys(kinds * bool(backend), backend)
    )
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        return vllm.LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            dtype="bfloat16",
            max_model_len=4096,
            max_num_seqs=max(batches),
            max_num_batched_tokens=max(BATCHES) * PROMPT,
            kv_cache_memory_bytes=max(max(batches) * CACHE_BYTES[name], 1 << 30),
            gpu_memory_utilization=0.05,  # With the cache's size given, this is only what must be free.
            enable_prefix_caching=False,
            compilation_config={
                "decode_cudagraph_capture_request_sizes": [size for size in GRAPHS if size <= max(batches)],
                "prefill_cudagraph_capture_token_sizes": [PROMPT, PROMPT + max(BATCHES)],
            }
            | ({} if compiles else {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}),
            kernel_config={"enable_jit_warmup": False},
            additional_config={"gdn_prefill_backend": "triton"},
            **kernels,
        )


def greedy(tokens: int, **options: Any) -> Any:
    import vllm

    return vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options)


def requests(count: int) -> list[dict[str, Any]]:
    return [{"prompt_token_ids": ids} for ids in shapes.prompts(count).tolist()]


def seconds(engine: Any, batch: int, tokens: int) -> float:
    prompts, began = requests(batch), time.perf_counter()
    engine.generate(prompts, greedy(tokens), use_tqdm=False)
    return time.perf_counter() - began


def latencies(llm: Any) -> list[float]:
    """The median and 99th percentile to the first token, and between tokens, as requests come at random."""
    engine, draw, prompts = llm.llm_engine, random.Random(0), requests(STREAM)
    arrivals = list(accumulate((draw.expovariate(STREAM_RATE) for _ in prompts), initial=time.perf_counter()))
    times: list[list[float]] = []
    while len(times) < STREAM or engine.has_unfinished_requests():
        while (index := len(times)) < STREAM and arrivals[index] <= time.perf_counter():
            engine.add_request(str(index), prompts[index], greedy(NEW_TOKENS))
            times.append([])
        for output in engine.step() if engine.has_unfinished_requests() else ():
            times[int(output.request_id)].append(time.perf_counter())
    firsts = [own[0] - arrival for own, arrival in zip(times, arrivals, strict=False)]
    gaps = [later - earlier for own in times for earlier, later in pairwise(own)]
    return [
        statistics.quantiles(own, n=100, method="inclusive")[at] for own in (firsts, gaps) for at in (49, 98)
    ]


def settled_latencies(llm: Any) -> list[float]:
    """A stream that stalls for a second is run again: vLLM compiles some kernels at a new batch size."""
    for _ in range(MOST_STREAMS):
        figures = latencies(llm)
        if figures[1] < 1:
            break
        print(f"A request waited {figures[1]:.1f} s for its first token.", flush=True)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=shapes.SHAPES)
    parser.add_argument("--backend", help="nybble, or such as marlin in place of vLLM's own choice")
    parser.add_argument("--batches", nargs="+", type=int, default=BATCHES, choices=BATCHES)
    parser.add_argument("--stream", action="store_true", help="also time a stream of requests")
    parser.add_argument("--launches", nargs="+", type=int, default=[], help="profile a step of these batches")
    parser.add_argument("--no-compile", action="store_true", help="start sooner, with slower prompts")
    arguments = parser.parse_args()
    os.environ.update(
        VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_USE_FLASHINFER_SAMPLER="0"
    )
    label = f"{arguments.model} in vLLM, {arguments.backend or 'its default'}"
    # The lock is never closed, so that no other engine is timed while this one shuts down.
    lock = os.open(Path(tempfile.gettempdir()) / "nybble-bench.lock", os.O_WRONLY | os.O_CREAT, 0o644)
    fcntl.flock(lock, fcntl.LOCK_SH)
    engine = start(arguments.model, arguments.backend, list(arguments.batches), not arguments.no_compile)
    for batch in arguments.batches:
        seconds(engine, batch, 4)
    if arguments.stream:  # Some kernels compile at the first batch of each size.
        latencies(engine)
    fcntl.flock(lock, fcntl.LOCK_EX)
    for batch in arguments.batches:
        whole = statistics.median(seconds(engine, batch, NEW_TOKENS) for _ in range(3))
        print_row([label, str(batch), f"{batch * NEW_TOKENS / whole:.0f}"])
    if arguments.stream:
        print_row([label, "stream, ms", *(f"{1e3 * value:.1f}" for value in settled_latencies(engine))])
    for batch in arguments.launches:
        print_launches(partial(seconds, engine, batch, 24), copies=2)


if __name__ == "__main__":
    main()

"""The peers of bench/accuracy.py. They pin other versions, so they have their own Python.

Each recipe has its tool's defaults, but for what its name says.
"""

import copy
import dataclasses
import sys
from typing import Any

import torch
import transformers
from torch import Tensor


def modifiers(recipe: str, scheme: str, head: str) -> list[Any]:
    from llmcompressor.modifiers.autoround import AutoRoundModifier
    from llmcompressor.modifiers.qad import QADModifier
    from llmcompressor.modifiers.quantization import GPTQModifier

    layers = {"targets": "Linear", "scheme": scheme, "ignore": [head]}
    if recipe == "AutoRound":
        return [AutoRoundModifier(**layers, enable_torch_compile=False)]
    observer = "nvfp4_expanded_imatrix" if scheme.startswith("NVFP4") else "imatrix_mse"
    gptq = GPTQModifier(**layers, weight_observer=observer if "imatrix" in recipe else None)
    return [gptq, QADModifier()] if "QAD" in recipe else [gptq]


def by_llm_compressor(model: Any, windows: list[Tensor], recipe: str, scheme: str, destination: str) -> None:
    from datasets import Dataset
    from llmcompressor import oneshot

    head = next(name for name, layer in model.named_modules() if layer is model.get_output_embeddings())
    ids = [window.tolist() for window in windows]
    oneshot(
        model=model,
        dataset=Dataset.from_dict({"input_ids": ids, "attention_mask": [[1] * len(own) for own in ids]}),
        recipe=modifiers(recipe, scheme, head),
        num_calibration_samples=len(ids),
        max_seq_length=len(ids[0]),
        pipeline="sequential" if "QAD" in recipe else "independent",
    )
    model.save_pretrained(destination, save_compressed=True)


def by_auto_round(model: Any, windows: list[Tensor], scheme: str, destination: str) -> None:
    """For FP4 weights alone, which llm-compressor's modifier refuses. They are saved as plain values."""
    from auto_round import AutoRound
    from auto_round.schemes import PRESET_SCHEMES

    preset = PRESET_SCHEMES[scheme.removesuffix("A16")]
    tuned, _ = AutoRound(
        copy.deepcopy(model),
        transformers.AutoTokenizer.from_pretrained(model.name_or_path),
        scheme=dataclasses.replace(preset, act_bits=16, act_data_type="float"),
        dataset=[window[None] for window in windows],
        nsamples=len(windows),
        seqlen=len(windows[0]),
        device_map="cuda" if torch.cuda.is_available() else "cpu",
        enable_torch_compile=False,
        low_cpu_mem_usage=False,
    ).quantize()
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and layer is not model.get_output_embeddings():
            if (rounded := tuned.get_submodule(name)).act_bits != 16:
                raise RuntimeError(f"{name} was tuned for activations of {rounded.act_bits} bits")
            layer.weight.data.copy_(rounded.weight)
    model.save_pretrained(destination)


def main() -> None:
    source, windows_file, recipe, scheme, destination = sys.argv[1:]
    # In float32 like nybble's calibration, so that its statistics are no coarser.
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    windows = torch.load(windows_file)
    if recipe == "AutoRound" and scheme.endswith("A16"):
        by_auto_round(model, windows, scheme, destination)
    else:
        by_llm_compressor(model, windows, recipe, scheme, destination)


if __name__ == "__main__":
    main()

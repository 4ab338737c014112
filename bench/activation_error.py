"""What each mode of activations and an FP8 cache cost a real model, beside the same packed weights without.

python bench/activation_error.py MODEL TEXT_FILE
"""

import copy
import sys
from pathlib import Path
from typing import Any

import nybble
import torch
import transformers
from timing import print_table

MODES = {
    "nvfp4": ["fp8", "w8a8", "nvfp4"],
    "mxfp4": ["fp8", "mxfp8", "mxfp4"],
    "mxfp8": ["mxfp8"],
    "fp8_block": ["fp8_tensor", "fp8_block", "fp8_block_e8m0"],
}


def packed(original: torch.nn.Module, format: str, mode: str) -> torch.nn.Module:
    model = copy.deepcopy(original)
    for name, layer in original.named_modules():
        if isinstance(layer, torch.nn.Linear) and name != "lm_head":
            model.set_submodule(name, nybble.Linear.from_float(layer, format, mode))
    return model


@torch.inference_mode()
def main() -> None:
    name, text = sys.argv[1], Path(sys.argv[2]).read_text()
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=device)
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    batch = ids[0, :2048].view(4, 512).to(device)

    def log_probabilities(model: Any, cache: str = "auto") -> torch.Tensor:
        if cache == "auto":
            return torch.log_softmax(model(batch).logits.float(), -1)
        decoder = nybble.Decoder.from_model(model, capacity=batch.shape[1])
        decoder.cache = decoder.new_cache(len(batch), dtype=cache)
        hidden = torch.stack(decoder.prefill(list(model.get_input_embeddings()(batch))))
        return torch.log_softmax(model.lm_head(hidden).float(), -1)

    expected = log_probabilities(original)

    def divergence(format: str, mode: str, cache: str) -> str:
        found = log_probabilities(packed(original, format, mode), cache)
        return f"{(expected.exp() * (expected - found)).sum(-1).mean():.4f}"

    cases = [(format, mode, "auto") for format, modes in MODES.items() for mode in ("auto", *modes)]
    cases += [("nvfp4", mode, "fp8") for mode in ("auto", "w8a8")]
    rows = [[*case, divergence(*case)] for case in cases]
    print_table(["Weights", "Activations", "Cache", "KL from the original"], rows)


if __name__ == "__main__":
    main()

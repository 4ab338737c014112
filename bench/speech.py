"""Frames a second at S2-Pro's shape with random weights, beside Fish Speech's own loop. 21.5 is real time."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import nybble
import torch
from fish_speech.models.text2semantic import inference
from fish_speech.models.text2semantic.llama import DualARModelArgs, DualARTransformer
from timing import print_table

FIRST, CODES, CODEBOOKS, PROMPT = 151678, 4096, 10, 128


def random_model(depth: int, device: str) -> Any:
    config = DualARModelArgs(
        vocab_size=155776, dim=2560, intermediate_size=9728, n_layer=depth, n_fast_layer=4, n_head=32,
        n_local_heads=8, head_dim=128, codebook_size=CODES, num_codebooks=CODEBOOKS, max_seq_len=1024,
        attention_qk_norm=True, fast_attention_qk_norm=False, scale_codebook_embeddings=True,
    )  # fmt: skip
    tokenizer = SimpleNamespace(
        semantic_begin_id=FIRST,
        semantic_end_id=FIRST + CODES - 1,
        semantic_id_to_token_id={},
        get_token_id=lambda _: 0,
    )
    with torch.device(device):
        model = DualARTransformer(config, tokenizer).bfloat16().eval()
    model.embeddings.weight.data[0] = 0  # So that it does not choose to end.
    return model


def rate(generate: Callable[..., torch.Tensor], frames: int, device: str) -> str:
    """By the wall clock, with the prompt, after one run that warms up."""
    prompt = torch.randint(1, CODES, (1 + CODEBOOKS, PROMPT), device=device)
    generate(prompt=prompt, max_new_tokens=2)
    start = time.perf_counter()
    made = generate(prompt=prompt, max_new_tokens=frames).cpu().shape[1] - PROMPT
    return f"{made / (time.perf_counter() - start):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=36, help="of the slow stack")
    parser.add_argument("--frames", type=int, default=256)
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    model = random_model(options.depth, device)
    sampling: dict[str, Any] = {"temperature": 0.7, "top_p": 0.7}
    theirs = partial(
        inference.generate,
        model=model,
        audio_masks=None,
        audio_parts=None,
        repetition_penalty=1.0,
        **sampling,
    )
    rows = [["Fish Speech, BF16", rate(theirs, options.frames, device)]]
    for label, policy in (("BF16", None), ("NVFP4 slow stack", "w4a16_all"), ("NVFP4", "w4a16_both_stacks")):
        if policy:
            nybble.quantize_(model, policy=policy)
        ours = partial(nybble.FishDecoder(model).generate, **sampling)
        rows.append([f"nybble, {label}", rate(ours, options.frames, device)])
    print_table(["", "Frames/s"], rows)


if __name__ == "__main__":
    main()

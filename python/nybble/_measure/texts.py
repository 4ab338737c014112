"""Windows of tokens to measure a model on: from a file, or sampled from the model."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nybble._core import Error
from nybble._base.errors import naming
from nybble._runtime.generate import generate
from nybble._base.terminal import counted

_BATCH = 16


def from_file(path: str, tokenizer: Any, tokens: int, context: int) -> list[Tensor]:
    try:
        text = Path(path).read_text(encoding="utf-8")
    except UnicodeDecodeError as error:
        raise Error(f"{path}: expected UTF-8, found other bytes at offset {error.start}") from None
    with naming(path):
        return from_text(text, tokenizer, tokens, context)


def from_text(text: str, tokenizer: Any, tokens: int, context: int) -> list[Tensor]:
    """The first `tokens` of the text. If the tokenizer starts a text with a token, so does each window."""
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids[:tokens]
    start = [token for token in tokenizer("").input_ids[:1] if token == tokenizer.bos_token_id]
    step = context - len(start)
    windows = [torch.tensor(start + ids[at : at + step]) for at in range(0, len(ids), step)]
    if not (windows := [window for window in windows if len(window) > 1]):
        raise Error(f"expected a text of two tokens or more, found {len(ids)}")
    return windows


def sampled(model: Any, special: Any, tokens: int, context: int, seed: int) -> list[Tensor]:
    """Whole windows from the model's unchanged distribution, each from the start of a text.

    `special` is the tokenizer or the config.
    """
    found = (getattr(special, name, None) for name in ("bos_token_id", "eos_token_id"))
    if (start := next((token for token in found if isinstance(token, int)), None)) is None:
        raise Error("expected a token that starts or ends a text, found none: give a text")
    plain = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": None, "repetition_penalty": 1.0}
    length, count = min(context, tokens), -(-tokens // context)
    windows: list[Tensor] = []
    with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
        torch.manual_seed(seed)
        for first in counted(range(0, count, _BATCH), "sampling a text"):
            ids = torch.full((min(count - first, _BATCH), 1), start, device=model.device)
            windows += generate(
                model,
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=length - 1,
                do_sample=True,
                eos_token_id=None,
                **plain,
            ).cpu()
    return windows

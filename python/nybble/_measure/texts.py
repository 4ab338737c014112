"""Windows of tokens to measure a model on: from a file, or sampled from the model."""

import io
import os
from typing import Any, TextIO

import torch
from torch import Tensor

from nybble._base.errors import naming
from nybble._base.terminal import counted
from nybble._core import Error
from nybble._runtime.generate import generate

_BATCH = 16
_MARGIN = 256  # Tokens. Those near the end of a piece of text may differ from the whole text's.


def from_file(path: str | os.PathLike[str], tokenizer: Any, tokens: int, context: int) -> list[Tensor]:
    with naming(os.fspath(path)):
        try:
            with open(path, encoding="utf-8-sig") as file:
                return _windows(file, tokenizer, tokens, context)
        except UnicodeDecodeError as error:
            raise Error(f"expected UTF-8, found the byte {error.object[error.start]:#04x}") from None
        except OSError as error:
            raise Error(f"cannot read it: {error.strerror}") from None


def from_text(text: str, tokenizer: Any, tokens: int, context: int) -> list[Tensor]:
    return _windows(io.StringIO(text, newline=""), tokenizer, tokens, context)


def _first_tokens(file: TextIO, tokenizer: Any, tokens: int) -> list[int]:
    """It reads twice as much each time, until that is enough."""
    text, ids = "", list[int]()
    while len(ids) < tokens + _MARGIN and (
        more := file.read(len(text) or min(4 * (tokens + _MARGIN), 1 << 20))
    ):
        text += more
        ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    return ids[:tokens]


def _windows(file: TextIO, tokenizer: Any, tokens: int, context: int) -> list[Tensor]:
    """If the tokenizer starts a text with a token, so does each window."""
    ids = _first_tokens(file, tokenizer, tokens)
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

"""Windows of tokens to measure a model on: from a text or from records, or sampled from the model."""

import io
import os
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import torch
from torch import Tensor

from nybble._base.errors import naming
from nybble._base.terminal import counted
from nybble._core import Error
from nybble._measure.conversations import Encoder, tokenizer_of
from nybble._measure.records import Records, records_in
from nybble._runtime.generate import generate

_CPU_BATCH, _GPU_BATCH = 16, 64
_MARGIN = 256  # Tokens. Those near the end of a piece of text may differ from the whole text's.


Window = Tensor | dict[str, Tensor]  # Tokens, or all the arguments for a conversation with images.


class Amount(NamedTuple):
    tokens: int
    context: int  # The most tokens in a window.
    seed: int = 0


def tokens_of(window: Window) -> Tensor:
    return window if isinstance(window, Tensor) else window["input_ids"][0]


def from_file(path: str | os.PathLike[str], model: Any, amount: Amount) -> list[Window]:
    """A text is read from its start, and records in a shuffled order."""
    with naming(os.fspath(path)):
        try:
            with open(path, "rb") as file:
                if (records := records_in(file)) is not None:
                    return from_records(records, model, amount, Path(path).parent)
                return _windows(io.TextIOWrapper(file, "utf-8-sig"), tokenizer_of(model), amount)
        except UnicodeDecodeError as error:
            raise Error(f"expected UTF-8, found the byte {error.object[error.start]:#04x}") from None
        except OSError as error:
            raise Error(f"cannot read it: {error.strerror}") from None


def from_text(text: str, model: Any, amount: Amount) -> list[Window]:
    return _windows(io.StringIO(text, newline=""), tokenizer_of(model), amount)


def from_records(records: Records, model: Any, amount: Amount, folder: Path = Path()) -> list[Window]:
    """Each record starts a window. One with images stays whole, since its tokens stand for their patches."""
    encode = Encoder(model, folder)
    start = _start_of_text(encode.tokenizer)
    windows: list[Window] = []
    left = amount.tokens
    for place, record in records.shuffled(amount.seed):
        with naming(place):
            found = encode(record)
        if isinstance(found, dict):
            more: list[Window] = [found]
        else:
            first, later = found[:left][: amount.context], found[amount.context : left]
            more = [*_cut(first, [], amount.context), *_cut(later, start, amount.context)]
        windows += more
        if (left := left - sum(len(tokens_of(window)) for window in more)) < 2:
            break
    if not windows:
        raise Error(f"expected records of two tokens or more, found none among {records.total}")
    return windows


def _first_tokens(file: TextIO, tokenizer: Any, tokens: int) -> list[int]:
    """It reads twice as much each time, until that is enough."""
    text, ids = "", list[int]()
    while len(ids) < tokens + _MARGIN and (
        more := file.read(len(text) or min(4 * (tokens + _MARGIN), 1 << 20))
    ):
        text += more
        ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    return ids[:tokens]


def _start_of_text(tokenizer: Any) -> list[int]:
    """If the tokenizer starts a text with a token, so does each window."""
    return [token for token in tokenizer("").input_ids[:1] if token == tokenizer.bos_token_id]


def _cut(ids: list[int], start: list[int], context: int) -> list[Window]:
    step = context - len(start)
    windows = [start + ids[at : at + step] for at in range(0, len(ids), step)]
    return [torch.tensor(window) for window in windows if len(window) > 1]


def _windows(file: TextIO, tokenizer: Any, amount: Amount) -> list[Window]:
    ids = _first_tokens(file, tokenizer, amount.tokens)
    if not (windows := _cut(ids, _start_of_text(tokenizer), amount.context)):
        raise Error(f"expected a text of two tokens or more, found {len(ids)}")
    return windows


def sampled(model: Any, special: Any, amount: Amount) -> list[Tensor]:
    """Whole windows from the model's unchanged distribution, each from the start of a text.

    `special` is the tokenizer or the config.
    """
    found = (getattr(special, name, None) for name in ("bos_token_id", "eos_token_id"))
    if (start := next((token for token in found if isinstance(token, int)), None)) is None:
        raise Error("expected a token that starts or ends a text, found none: give a text")
    plain: dict[str, Any] = {
        "temperature": 1.0,
        "top_k": 0,
        "top_p": 1.0,
        "min_p": None,
        "repetition_penalty": 1.0,
    }
    tokens, context, seed = amount
    length, count = min(context, tokens), -(-tokens // context)
    batch = _GPU_BATCH if model.device.type == "cuda" else _CPU_BATCH
    windows: list[Tensor] = []
    with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
        torch.manual_seed(seed)
        for first in counted(range(0, count, batch), "sampling a text"):
            ids = torch.full((min(count - first, batch), 1), start, device=model.device)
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

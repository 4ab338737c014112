"""The inputs on which calibration and budgets run a model."""

import copy
import inspect
import os
import sys
import warnings
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from nybble._base.modules import is_transformers_model
from nybble._core import Error
from nybble._layers.dense_linear import why_not_plain_linear
from nybble._layers.linear import Linear
from nybble._measure import texts
from nybble._measure.records import Records, is_conversation
from nybble._measure.texts import Amount, Window
from nybble._quantize.selection import weights_of
from nybble._quantize.stages import Call

Samples = str | os.PathLike[str] | Iterable[Any] | None

_CONTEXT, _ROW_WINDOWS = 512, 4
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 2048, 8192
_MAX_WIDENED = 1 << 30  # Parameters.


class Data(NamedTuple):
    """What the user has said of it. Zero suits a number to the model."""

    given: Samples = None
    tokens: int = 0
    context: int = 0
    seed: int = 0


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def quick_copy(model: nn.Module, in_fp8: Iterable[nn.Module] = ()) -> nn.Module:
    """For the CPU, where float32 is often much faster than 16 bits, and packed weights faster still."""
    if not all(parameter.is_cpu for parameter in model.parameters()):
        return model
    packed = [layer for layer in in_fp8 if type(layer) is nn.Linear and not why_not_plain_linear(layer)]
    rest = {p for module in set(model.modules()).difference(packed) for p in module.parameters(False)}
    if sum(p.numel() for p in rest) > _MAX_WIDENED:
        return model
    copies: dict[int, Any] = {id(p): nn.Parameter(p.float(), False) for p in rest if p.is_floating_point()}
    copies |= {id(layer): Linear.from_float(layer, "fp8") for layer in packed}
    return copy.deepcopy(model, copies).float()


def enough_tokens(model: nn.Module, names: Iterable[str]) -> int:
    """Second moments settle at about ten tokens for each channel."""
    widths = (w.shape[-1] for name in names for w in weights_of(model.get_submodule(name)).values())
    return min(max(10 * max(widths), 1 << 14), 1 << 18)


def _names_a_file(text: str) -> bool:
    """One short word is no text to calibrate on, so it is taken for a path even if there is no such file."""
    return (
        len(text) < 4096
        and "\n" not in text
        and (os.path.isfile(text) or (len(text) < 256 and len(text.split()) == 1))
    )


def amount_for(model: Any, data: Data, tokens: int) -> Amount:
    """`tokens` serves if the user has not said how many."""
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    if data.context > longest:
        raise Error(f"expected a context of at most {longest} tokens, found {data.context}")
    return Amount(data.tokens or tokens, data.context or min(longest, _CONTEXT), data.seed)


def _is_record(one: Any) -> bool:
    """As opposed to the arguments of a call."""
    is_plain = isinstance(one, Mapping) and not any(
        isinstance(leaf, Tensor) for leaf in tree_leaves(dict(one))
    )
    return is_plain or is_conversation(one)


def given_inputs(model: Any, data: Data, tokens: int, notes: list[str]) -> list[Any]:
    """A text or records are cut into windows, and too few tokens are remarked on in `notes`."""
    given: Any = data.given
    if not isinstance(given, str | os.PathLike):
        is_tokens = isinstance(given, Tensor) and not given.is_floating_point() and given.dim() == 2
        alone = isinstance(given, Mapping) or (isinstance(given, Tensor) and not is_tokens)
        if not (given := [given] if alone else list(given)):
            raise Error("expected inputs to calibrate on, found none")
        if all(isinstance(one, str) for one in given):
            given = "\n\n".join(given)
        elif not (is_transformers_model(model) and any(map(_is_record, given))):
            if data.tokens or data.context:
                raise Error(
                    "expected a text or records to go with `tokens` and `context`, found the model's inputs"
                )
            return list(given)
    if not is_transformers_model(model):
        raise Error(f"expected a list of inputs for a {type(model).__name__}, which has no tokenizer")
    amount = amount_for(model, data, tokens)
    if isinstance(given, list):
        name, windows = "the list", texts.from_records(Records.of(given), model, amount)
    elif isinstance(given, str) and not _names_a_file(given):
        name, windows = "the text", texts.from_text(given, model, amount)
    else:
        name = os.path.expanduser(given)
        windows = texts.from_file(name, model, amount)
    if (found := sum(len(texts.tokens_of(window)) for window in windows)) < amount.tokens - 1:
        notes.append(f"{name} has only {found} tokens of the {amount.tokens} that are wanted")
    return _in_rows(model, windows, amount.context)


def _in_rows(model: Any, windows: list[Window], context: int) -> list[Window]:
    """Short windows share a row, which is much faster than a call for each.

    Their positions start again from zero, and from that Transformers keeps their attention apart.
    """
    short = [window for window in windows if isinstance(window, Tensor) and len(window) < context]
    if (
        len(short) < 2
        or not can_sample(model)
        or "position_ids" not in inspect.signature(model.forward).parameters
    ):
        return windows
    entries: list[Window | list[Tensor]] = []
    row: list[Tensor] = []
    for window in windows:
        if not isinstance(window, Tensor) or len(window) >= context:
            entries.append(window)
            continue
        if not row or sum(map(len, row)) + len(window) > _ROW_WINDOWS * context:
            entries.append(row := [])
        row.append(window)

    def joined(row: list[Tensor]) -> Window:
        positions = torch.cat([torch.arange(len(window)) for window in row])
        return {"input_ids": torch.cat(row)[None], "position_ids": positions[None]}

    return [joined(entry) if isinstance(entry, list) else entry for entry in entries]


def count_tokens(one: Any) -> int:
    ids = one if isinstance(one, Tensor) else one.get("input_ids") if isinstance(one, Mapping) else one[0]
    if not isinstance(ids, Tensor) or ids.is_floating_point():
        raise Error("expected tokens, or arguments that have input_ids, to distil on")
    return ids.numel()


def first_tokens(inputs: list[Any], tokens: int) -> list[Any]:
    """As many of them as hold so many tokens."""
    return inputs[: bisect_left(list(accumulate(map(count_tokens, inputs))), tokens) + 1]


def can_sample(model: Any) -> bool:
    return is_transformers_model(model) and model.can_generate() and not model.config.is_encoder_decoder


def sampled(model: Any, amount: Amount, names: Iterable[str]) -> list[Tensor]:
    """`names` are the layers that can run packed.

    The head never does. Its rows may share a part that dwarfs their differences, and Pythia's do.
    """
    sampler = quick_copy(model, set(map(model.get_submodule, names)) - {model.get_output_embeddings()})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "generating with Transformers")
        return texts.sampled(sampler, model.config.get_text_config(), amount)


def as_calls(model: Any, inputs: list[Any], batch_tokens: int = 0) -> list[Call]:
    """Windows of equal length are batched. The first stays alone, for the many trial runs."""
    options = {"use_cache": False} if is_transformers_model(model) and model.can_generate() else {}
    device = next(model.parameters()).device
    batch_tokens = batch_tokens or (_GPU_BATCH_TOKENS if device.type == "cuda" else _CPU_BATCH_TOKENS)

    def length(one: Any) -> int:
        return len(one) if isinstance(one, Tensor) and one.dim() == 1 and not one.is_floating_point() else 0

    calls = []
    runs = [(size, list(run)) for part in (inputs[:1], inputs[1:]) for size, run in groupby(part, length)]
    for size, run in runs:
        if size:
            embed = model.get_input_embeddings() if is_transformers_model(model) else None
            windows = torch.stack(run)
            if (
                isinstance(embed, nn.Embedding)
                and not 0 <= windows.min() <= windows.max() < embed.num_embeddings
            ):
                raise Error(
                    f"expected tokens from 0 to {embed.num_embeddings - 1}, "
                    f"found {windows.min()} to {windows.max()}"
                )
            run = list(windows.split(max(batch_tokens // size, 1)))
        for one in run:
            args = () if isinstance(one, Mapping) else tuple(one) if isinstance(one, tuple | list) else (one,)
            calls.append(Call(args, options | (dict(one) if isinstance(one, Mapping) else {})))
    moved: list[Call] = tree_map_only(Tensor, lambda tensor: tensor.to(device), calls)
    return moved

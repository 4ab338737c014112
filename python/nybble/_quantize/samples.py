"""The inputs on which calibration and budgets run a model."""

import copy
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from nybble._base.modules import is_transformers_model
from nybble._core import Error
from nybble._layers.dense_linear import why_not_plain_linear
from nybble._layers.linear import Linear
from nybble._measure import texts
from nybble._quantize.selection import weights_of
from nybble._quantize.stages import Call

Samples = str | os.PathLike[str] | Iterable[Any] | None

_CONTEXT, _BATCH_TOKENS, _SEED = 512, 2048, 0
_MAX_WIDENED = 1 << 30  # Parameters.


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


def _windows_of(model: Any, given: str | os.PathLike[str], tokens: int, notes: list[str]) -> list[Tensor]:
    from nybble._hf.folder import tokenizer_of

    if isinstance(given, str) and not _names_a_file(given):
        name, windows = "the text", texts.from_text(given, tokenizer_of(model), tokens, context_of(model))
    else:
        name = os.path.expanduser(given)
        windows = texts.from_file(name, tokenizer_of(model), tokens, context_of(model))
    if (found := sum(map(len, windows))) < tokens:
        notes.append(f"{name} has only {found} tokens of the {tokens} that are wanted")
    return windows


def context_of(model: Any) -> int:
    return min(getattr(model.config.get_text_config(), "max_position_embeddings", None) or _CONTEXT, _CONTEXT)


def inputs_for(model: Any, given: Samples, tokens: int, names: Iterable[str], notes: list[str]) -> list[Any]:
    """A text or a file is cut into windows of so many `tokens` in all. With nothing given, the model samples
    them.

    `names` are the layers that can run packed. A text that is too short is remarked on in `notes`.
    """
    if given is not None and not isinstance(given, str | os.PathLike):
        is_tokens = isinstance(given, Tensor) and not given.is_floating_point() and given.dim() == 2
        alone = isinstance(given, Mapping) or (isinstance(given, Tensor) and not is_tokens)
        if not (inputs := [given] if alone else list(given)):
            raise Error("expected inputs to calibrate on, found none")
        if not all(isinstance(one, str) for one in inputs):
            return inputs
        given = "\n\n".join(map(str, inputs))
    if not is_transformers_model(model):
        raise Error(f"expected a list of inputs for a {type(model).__name__}, which has no tokenizer")
    if given is not None:
        return _windows_of(model, given, tokens, notes)
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise Error(f"expected a text to calibrate on, since a {type(model).__name__} cannot sample one")
    sampler = quick_copy(model, [*map(model.get_submodule, names), model.get_output_embeddings()])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "generating with Transformers")
        return texts.sampled(sampler, model.config.get_text_config(), tokens, context_of(model), _SEED)


def as_calls(model: Any, inputs: list[Any], batch_tokens: int = _BATCH_TOKENS) -> list[Call]:
    """Windows of equal length are batched. The first stays alone, for the many trial runs."""
    options = {"use_cache": False} if is_transformers_model(model) and model.can_generate() else {}
    device = next(model.parameters()).device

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

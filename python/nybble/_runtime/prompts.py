"""From the arguments of `generate` to the hidden states with which each sequence starts."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from nybble._core import Error
from nybble._runtime import families


class _Arrived(BaseException):
    """Ends a forward pass at the language model."""


def embedded(model: Any, input_ids: Tensor, mask: Tensor | None, inputs: dict[str, Tensor]) -> Tensor | None:
    """[sequences, tokens, width]. None if the model gives its language model more than that."""
    body = families.body_of(model)
    if inputs.keys() == {"inputs_embeds"}:
        return inputs["inputs_embeds"].to(body.norm.weight)
    known = body.embed_tokens.num_embeddings
    if (unknown := input_ids[(input_ids < 0) | (input_ids >= known)]).numel():
        raise Error(f"expected tokens from 0 to {known - 1}, found {unknown[0].item()}")
    if not inputs:
        embeddings: Tensor = body.embed_tokens(input_ids.to(body.device, torch.int64))
        return embeddings
    if not families.sees(model) or "inputs_embeds" in inputs:
        return None

    given: dict[Any, Any] = {}

    def arrive(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given.update(dict(enumerate(args)) | kwargs)
        raise _Arrived

    with body.register_forward_pre_hook(arrive, with_kwargs=True), suppress(_Arrived):
        model(input_ids=input_ids, attention_mask=mask, use_cache=False, **inputs)
    hidden = given.pop("inputs_embeds", None)
    return hidden if hidden is not None and all(_is_plain(*item) for item in given.items()) else None


def _is_plain(name: Any, value: Any) -> bool:
    """Whether an argument leaves attention causal, and each token at its own position."""
    if not isinstance(value, Tensor):
        return value is None or isinstance(value, bool) or name == "logits_to_keep"
    if name == "attention_mask":
        return value.dim() == 2
    is_position = name in ("position_ids", "cache_position")
    return is_position and bool((value == torch.arange(value.shape[-1], device=value.device)).all())


def lengths_of(shape: torch.Size, mask: Tensor) -> list[int]:
    """Empty unless all padding is on the left."""
    real = mask.cpu() != 0
    if real.shape != shape or not real[:, -1].all() or (real[:, :-1] > real[:, 1:]).any():
        return []
    lengths: list[int] = real.sum(1).tolist()
    return lengths

"""From the arguments of `generate` to the hidden states with which each sequence starts."""

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble._core import Error
from nybble._runtime.chunks import Prompt
from nybble._runtime.network import Network


class Prompts(NamedTuple):
    """Without their padding. Images give `positions` on three axes, as [3, tokens] for each sequence."""

    sequences: list[Prompt]
    positions: list[Tensor] | None = None

    def continued(self, capacity: int) -> Tensor | None:
        """[3, sequences, capacity]. Text goes on from the highest position so far."""
        if self.positions is None:
            return None
        steps = torch.arange(1, capacity + 1, device=self.positions[0].device).expand(3, -1)
        return torch.stack(
            [torch.cat([own, own.max() + steps], 1)[:, :capacity] for own in self.positions], 1
        )


class _Arrived(BaseException):
    """Ends a forward pass at the language model."""


def prompts_of(
    network: Network, input_ids: Tensor, lengths: list[int], mask: Tensor | None, inputs: dict[str, Tensor]
) -> Prompts | None:
    """None if the model gives its language model anything that the decoder cannot take."""
    body, like = network.body, network.like
    given: dict[Any, Any] = {}
    ids = None
    if inputs.keys() == {"inputs_embeds"}:
        hidden = inputs["inputs_embeds"].to(like)
    else:
        config = network.model.config
        # Gemma 3's token for images need not be in the vocabulary.
        is_apart = config.model_type == "gemma3" and inputs
        check_tokens(
            input_ids[input_ids != config.image_token_id] if is_apart else input_ids, body.embed_tokens
        )
        if not inputs and not (network.sees and _has_placeholder(config, input_ids)):
            ids = input_ids.to(like.device, torch.int64)
            hidden = body.embed_tokens(ids)
        elif network.sees and "inputs_embeds" not in inputs:
            given = _given_to_body(network, input_ids=input_ids, attention_mask=mask, **inputs)
            if (hidden := given.pop("inputs_embeds", None)) is None:
                return None
        else:
            return None

    side = network.side(hidden, ids, given.pop("per_layer_inputs", None))
    masks = given.pop("attention_mask") if isinstance(given.get("attention_mask"), dict) else {}
    positions = given.pop("position_ids") if getattr(given.get("position_ids"), "ndim", 0) == 3 else None
    if not all(_is_plain(*item) for item in given.items()) or not all(map(_is_readable, masks.values())):
        return None
    sequences = [
        Prompt(hidden[i, -length:], None if side is None else side[i, -length:], _masks_of(masks, i, length))
        for i, length in enumerate(lengths)
    ]
    axes = None if positions is None else [positions[-3:, i, -length:] for i, length in enumerate(lengths)]
    return Prompts(sequences, axes)


def check_tokens(input_ids: Tensor, embedding: Any) -> None:
    """On a GPU, an index out of range would end the process's use of it."""
    known = embedding.num_embeddings
    if (unknown := input_ids[(input_ids < 0) | (input_ids >= known)]).numel():
        raise Error(f"expected tokens from 0 to {known - 1}, found {unknown[0].item()}")


def _has_placeholder(config: Any, input_ids: Tensor) -> bool:
    """Gemma 4 embeds these as padding, even without an image."""
    names = ("image_token_id", "video_token_id", "audio_token_id") if config.model_type == "gemma4" else ()
    return any((input_ids == token).any() for name in names if (token := getattr(config, name)) is not None)


def _given_to_body(network: Network, **arguments: Any) -> dict[Any, Any]:
    given: dict[Any, Any] = {}

    def arrive(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given.update(dict(enumerate(args)) | kwargs)
        raise _Arrived

    with network.body.register_forward_pre_hook(arrive, with_kwargs=True), suppress(_Arrived):
        network.model(use_cache=False, **arguments)
    return given


def _is_readable(mask: Any) -> bool:
    return mask is None or (isinstance(mask, Tensor) and mask.dim() == 4)


def _masks_of(masks: dict[str, Tensor | None], sequence: int, length: int) -> dict[str, Tensor]:
    """Those in which some token sees a later one. A mask of floats is added to the scores."""
    own = {kind: mask[sequence, 0, -length:, -length:] for kind, mask in masks.items() if mask is not None}
    seen = {kind: mask if mask.dtype == torch.bool else mask == 0 for kind, mask in own.items()}
    return {kind: mask for kind, mask in seen.items() if mask.triu(1).any()}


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

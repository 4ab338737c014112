"""How far a model's predictions are from its original's."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nybble._core import Error
from nybble._measure.blame import Blame
from nybble._measure.texts import Window, tokens_of


@dataclass(frozen=True)
class Divergence:
    tokens: int  # That were predicted: all but the first of each window.
    kl: float  # From the original, in nats a token.
    kl_standard_error: float | None  # Over windows, if there are several.
    top1_agreement: float
    perplexity: float
    original_perplexity: float


def _log_probabilities(model: Any, window: Window, what: str) -> Tensor:
    embed, given = (
        model.get_input_embeddings(),
        window if isinstance(window, dict) else {"input_ids": window[None]},
    )
    if (highest := int(tokens_of(window).max())) >= embed.num_embeddings:
        raise Error(f"expected tokens below {embed.num_embeddings} from the tokenizer, found {highest}")
    # The weights are frozen, so a gradient has to start here.
    with embed.register_forward_hook(
        lambda _, __, y: y.detach().requires_grad_(torch.is_grad_enabled()).clone()
    ):
        logits: Tensor = (
            model(**{name: value.to(model.device) for name, value in given.items()}, use_cache=False)
            .logits[0, :-1]
            .float()
        )
    if not logits.isfinite().all():
        raise Error(f"expected finite logits from {what}, found NaN or Inf")
    return logits.log_softmax(-1)


def measure(model: Any, original: Any, windows: Iterable[Window], blame: Blame | None = None) -> Divergence:
    rows = []
    for window in windows:
        targets = tokens_of(window)[1:].to(model.device)
        is_text = targets != (
            getattr(model.config, "image_token_id", None) or -1
        )  # Patches are not predicted.
        with blame.watching() if blame else torch.no_grad():
            expected = _log_probabilities(original, window, "the original")[is_text]
        if blame:
            blame.add(expected)
        with torch.no_grad():
            found = _log_probabilities(model, window, "the model")[is_text]
            if found.shape != expected.shape:
                raise Error(
                    f"expected the original's vocabulary of {expected.shape[1]}, found {found.shape[1]}"
                )
            by_token = (
                (expected.exp() * (expected - found)).sum(-1),
                expected.argmax(-1) == found.argmax(-1),
                *(-side.gather(1, targets[is_text, None]) for side in (found, expected)),
            )
            rows.append([len(found), *(values.double().sum().item() for values in by_token)])

    tokens, kl, agreed, loss, original_loss = (sum(column) for column in zip(*rows, strict=True))
    spread = sum((row[1] - row[0] * kl / tokens) ** 2 for row in rows)
    error = math.sqrt(spread * len(rows) / (len(rows) - 1)) / tokens if len(rows) > 1 else None
    perplexities = (math.exp(min(total / tokens, 700)) for total in (loss, original_loss))
    return Divergence(int(tokens), kl / tokens, error, agreed / tokens, *perplexities)

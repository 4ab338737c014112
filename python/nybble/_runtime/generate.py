"""Generating text through the fused decoder."""

import math
import warnings
from collections.abc import Generator
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from nybble._core import Error
from nybble._runtime import families
from nybble._runtime.decoder import Decoder
from nybble._runtime.replay import generator_lock, replayed
from nybble._runtime.sampling import Sampler, Settings

_NOT_FINITE = (
    "expected finite logits, found NaN or Inf; a model that overflows float16 needs dtype=torch.bfloat16"
)


@torch.no_grad()
def generate(
    model: Any,
    input_ids: Tensor | None = None,
    *,
    attention_mask: Tensor | None = None,
    streamer: Any = None,
    **settings: Any,
) -> Any:
    """As `model.generate`: the prompts with their new tokens. On a GPU, a token is one replay of a graph.

    A model or a setting that the fused decoder cannot run goes to Transformers, with a warning.
    """
    if input_ids is not None and (input_ids.dim() != 2 or input_ids.numel() == 0):
        raise Error(f"expected input_ids of [sequences, tokens], found {list(input_ids.shape)}")
    reason = "it starts from input_ids" if input_ids is None else families.why_unsupported(model)
    if input_ids is not None and not reason:
        chosen = Settings(model, settings, input_ids.shape[1])
        lengths = _lengths(input_ids, attention_mask, chosen)
        if not (reason := chosen.why_unsupported or ("" if lengths else "expected padding on the left only")):
            return _on_decoder(model, input_ids, lengths, chosen, streamer)

    warnings.warn(f"generating with Transformers, not the fused decoder: {reason}", stacklevel=3)
    given = {"input_ids": input_ids, "attention_mask": attention_mask, "streamer": streamer}
    settings["logits_processor"] = [_refuse_nan, *(settings.get("logits_processor") or ())]
    return model.generate(**settings, **{name: value for name, value in given.items() if value is not None})


def _refuse_nan(_: Tensor, scores: Tensor) -> Tensor:
    if not scores.max() < math.inf:
        raise Error(_NOT_FINITE)
    return scores


def _lengths(input_ids: Tensor, mask: Tensor | None, settings: Settings) -> list[int]:
    """Empty unless all padding is on the left."""
    if mask is None:  # Transformers then takes padding for what it is, unless it doubles as a stop token.
        mask = input_ids != (-1 if settings.pad in settings.stops else settings.pad)
    real = mask.cpu() != 0
    if real.shape != input_ids.shape or not real[:, -1].all() or (real[:, :-1] > real[:, 1:]).any():
        return []
    lengths: list[int] = real.sum(1).tolist()
    return lengths


def _on_decoder(
    model: Any, input_ids: Tensor, lengths: list[int], settings: Settings, streamer: Any
) -> Tensor:
    known = model.model.embed_tokens.num_embeddings
    if (unknown := input_ids[(input_ids < 0) | (input_ids >= known)]).numel():
        raise Error(f"expected tokens from 0 to {known - 1}, found {unknown[0].item()}")
    decoder = Decoder(**families.spec_of(model, max(lengths) + settings.new_tokens), sequences=len(lengths))
    if streamer is not None:
        streamer.put(input_ids.cpu())
    rows: list[list[int]] = []
    running = [True] * len(lengths)
    with closing(
        _new_tokens(model, decoder, input_ids.to(model.device, torch.int64), lengths, settings)
    ) as steps:
        for tokens, scores in steps:
            if any(runs and not math.isfinite(score) for score, runs in zip(scores, running, strict=True)):
                raise Error(_NOT_FINITE)
            rows.append(
                [token if runs else settings.pad for token, runs in zip(tokens, running, strict=True)]
            )
            running = [
                runs and token not in settings.stops for token, runs in zip(tokens, running, strict=True)
            ]
            if streamer is not None:
                streamer.put(torch.tensor(rows[-1], device="cpu"))
            if not any(running):
                break
    if streamer is not None:
        streamer.end()
    return torch.cat([input_ids, torch.tensor(rows, device=input_ids.device).T], 1)


def _new_tokens(
    model: Any, decoder: Decoder, input_ids: Tensor, lengths: list[int], settings: Settings
) -> Generator[tuple[list[int], list[float]], None, None]:
    """Each step's tokens, and the scores with which they won."""
    embed, head = model.model.embed_tokens, model.lm_head
    prompts = [embed(row[-length:]) for row, length in zip(input_ids, lengths, strict=True)]
    logits = head(torch.stack([hidden[-1] for hidden in decoder.prefill(prompts)]))
    sampler = Sampler(settings, input_ids, logits)
    with generator_lock:
        sampler.choose(logits)
    del prompts, logits

    def step() -> None:
        sampler.choose(head(decoder.step(embed(sampler.tokens))))

    def stepped() -> Generator[Tensor, None, None]:
        yield sampler.outbox
        for _ in range(settings.new_tokens - 1):
            step()
            yield sampler.outbox

    with closing(
        replayed(step, sampler.outbox, settings.new_tokens) if input_ids.is_cuda else stepped()
    ) as outboxes:
        for tokens, scores in map(sampler.opened, outboxes):
            yield tokens.tolist(), scores.tolist()

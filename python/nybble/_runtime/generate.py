"""Generating text through the fused decoder."""

import math
import warnings
from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble._core import Error
from nybble._layers.fused import fused_linear
from nybble._runtime import families
from nybble._runtime.cache import Cache
from nybble._runtime.decoder import Decoder
from nybble._runtime.prompts import embedded, lengths_of
from nybble._runtime.replay import generator_lock, repeated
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
    cache: Cache | None = None,
    **settings: Any,
) -> Any:
    """As `model.generate`: the prompts with their new tokens. On a GPU, a token is one replay of a graph.

    With a `cache`, only what is new in the prompt is run. A model or a setting that the fused decoder cannot
    run goes to Transformers, with a warning.
    """
    if input_ids is not None and (input_ids.dim() != 2 or input_ids.numel() == 0):
        raise Error(f"expected input_ids of [sequences, tokens], found {list(input_ids.shape)}")
    inputs = {
        name: settings.pop(name)
        for name, value in list(settings.items())
        if isinstance(value, Tensor) and not name.endswith("_token_id")
    }
    if not isinstance(cache, Cache | None):  # Later releases of Transformers have an argument of this name.
        settings["cache"], cache = cache, None
    if cache is not None:
        cache.claim(model, len(next(iter(inputs.values()), ()) if input_ids is None else input_ids))
    run = _fused_run(model, input_ids, attention_mask, inputs, settings)
    if isinstance(run, _Run):
        return _on_decoder(model, run, streamer, cache)

    warnings.warn(f"generating with Transformers, not the fused decoder: {run}", stacklevel=3)
    given = {"input_ids": input_ids, "attention_mask": attention_mask, "streamer": streamer}
    settings |= inputs | {name: value for name, value in given.items() if value is not None}
    settings["logits_processor"] = [_refuse_nan, *(settings.get("logits_processor") or ())]
    if cache is None or input_ids is None or inputs or not _stays_one_sequence(model, settings):
        return model.generate(**settings)
    with cache.for_transformers(input_ids[0]) as kept:
        output = model.generate(**settings | kept)
        cache.holds(getattr(output, "sequences", output)[0, :-1].clone())
    return output


def _stays_one_sequence(model: Any, settings: dict[str, Any]) -> bool:
    """And an unpadded one, in the ordinary kind of cache."""
    own = vars(settings.get("generation_config") or model.generation_config) | settings
    widens = any((own.get(name) or 1) > 1 for name in ("num_beams", "num_return_sequences"))
    has_other_cache = own.get("cache_implementation") or own.get("use_cache") is False
    is_padded = "attention_mask" in settings and not settings["attention_mask"].all()
    return not (widens or has_other_cache or is_padded or settings.keys() & {"past_key_values", "cache"})


def _refuse_nan(_: Tensor, scores: Tensor) -> Tensor:
    if not scores.max() < math.inf:
        raise Error(_NOT_FINITE)
    return scores


class _Run(NamedTuple):
    input_ids: Tensor  # With no columns, for a prompt that was given as embeddings.
    prompts: list[Tensor]  # [tokens, width] for each sequence, without its padding.
    settings: Settings


def _fused_run(
    model: Any,
    input_ids: Tensor | None,
    mask: Tensor | None,
    inputs: dict[str, Tensor],
    arguments: dict[str, Any],
) -> _Run | str:
    """Or why there is none."""
    if reason := families.why_unsupported(model):
        return reason
    if not hasattr(model, "lm_head"):
        raise Error(f"expected a model with a head, found a {type(model).__name__}")
    if (given := inputs.get("inputs_embeds", input_ids)) is None:
        return "it starts from input_ids or inputs_embeds"
    shape, settings = given.shape[:2], Settings(model, arguments, given.shape[1])
    if input_ids is None:
        input_ids = given.new_empty(len(given), 0, dtype=torch.int64)
    real = mask
    if real is None and given is input_ids and settings.pad not in settings.stops:
        real = input_ids != settings.pad  # Transformers too takes padding for what it is.
    lengths = [shape[1]] * shape[0] if real is None else lengths_of(shape, real)
    if settings.why_unsupported or not lengths:
        return settings.why_unsupported or "expected padding on the left only"
    if (hidden := embedded(model, input_ids, mask, inputs)) is None:
        return f"it cannot take {', '.join(inputs)} for this model"
    return _Run(input_ids, [row[-length:] for row, length in zip(hidden, lengths, strict=True)], settings)


def _on_decoder(model: Any, run: _Run, streamer: Any, cache: Cache | None) -> Tensor:
    input_ids, prompts, settings = run
    capacity = max(map(len, prompts)) + settings.new_tokens
    if cache is None:
        decoder, kept = Decoder(**families.spec_of(model, capacity), sequences=len(prompts)), 0
    else:
        decoder, kept = cache.decoder_for(prompts[0], capacity), cache.reused
    if streamer is not None:
        streamer.put(input_ids.cpu())
    rows: list[list[int]] = []
    running = [True] * len(prompts)
    with closing(_new_tokens(model, decoder, run, kept)) as steps:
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
    new = torch.tensor(rows, device=input_ids.device).T
    if cache is not None:  # The last token has not been through the blocks.
        fed = families.body_of(model).embed_tokens(new[0, :-1].to(prompts[0].device))
        cache.holds(torch.cat([prompts[0], fed]))
    return torch.cat([input_ids, new], 1)


def _new_tokens(
    model: Any, decoder: Decoder, run: _Run, kept: int
) -> Generator[tuple[list[int], list[float]], None, None]:
    """Each step's tokens, and the scores with which they won."""
    embed, head, settings = families.body_of(model).embed_tokens, model.lm_head, run.settings
    if run.prompts[0].is_cpu and run.prompts[0].dtype != torch.float16 and len(run.prompts) <= 4:
        # The library then reads the head faster than PyTorch does.
        head = partial(fused_linear, layers=[head])
    outputs = decoder.prefill([prompt[kept:] for prompt in run.prompts], kept)
    logits = head(torch.stack([hidden[-1] for hidden in outputs]))
    input_ids = run.input_ids.to(logits.device, torch.int64)
    sampler = Sampler(settings, input_ids, logits)
    with generator_lock:
        sampler.choose(logits)
    del outputs, logits

    def step() -> None:
        sampler.choose(head(decoder.step(embed(sampler.tokens))))

    with closing(repeated(step, sampler.outbox, settings.new_tokens)) as outboxes:
        for tokens, scores in map(sampler.opened, outboxes):
            yield tokens.tolist(), scores.tolist()

"""Generating text: on the fused decoder, from a graph of the model's own step, or in Transformers' loop."""

import math
import warnings
from collections.abc import Generator
from contextlib import closing
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble._base.modules import is_marked_packed
from nybble._core import Error
from nybble._runtime import own_step
from nybble._runtime.cache import Cache
from nybble._runtime.kv_cache import check_cache_dtype
from nybble._runtime.network import Network
from nybble._runtime.prompts import check_tokens, lengths_of, prompts_of
from nybble._runtime.sampling import NOT_FINITE, Step
from nybble._runtime.session import Job, kept_session
from nybble._runtime.settings import Settings
from nybble._runtime.speculation.sources import drafter_for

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
    inputs = _take_tensors(settings)
    if not isinstance(cache, Cache | None):  # Later releases of Transformers have an argument of this name.
        settings["cache"], cache = cache, None
    if cache is not None:
        cache.claim(model, len(next(iter(inputs.values()), ()) if input_ids is None else input_ids))
    route = _route(model, input_ids, attention_mask, inputs, settings, replays=cache is None)
    if isinstance(route, _Request):
        if route.why_not_fused:
            message = (
                f"generating from a graph of Transformers' step, not the fused decoder: {route.why_not_fused}"
            )
            warnings.warn(message, stacklevel=3)
        return _run(route, streamer, cache)

    warnings.warn(f"generating with Transformers, not the fused decoder: {route}", stacklevel=3)
    if is_marked_packed(model):
        settings["fused"] = False
    given = {"input_ids": input_ids, "attention_mask": attention_mask, "streamer": streamer}
    settings |= inputs | {name: value for name, value in given.items() if value is not None}
    settings["logits_processor"] = [_refuse_nan, *(settings.get("logits_processor") or ())]
    if cache is None or input_ids is None or inputs or not _stays_one_sequence(model, settings):
        return model.generate(**settings)
    with cache.for_transformers(input_ids[0]) as kept:
        output = model.generate(**settings | kept)
        cache.holds(getattr(output, "sequences", output)[0, :-1].clone())
    return output


@torch.no_grad()
def in_place_of_generate(model: Any, args: tuple[Any, ...], arguments: dict[str, Any]) -> Tensor | str:
    """The result of `model.generate`, or why that is left to Transformers."""
    settings = dict(arguments)
    given = [
        ids
        for ids in (*args[:1], settings.pop("inputs", None), settings.pop("input_ids", None))
        if ids is not None
    ]
    if (
        len(args) > 1
        or len(given) > 1
        or any(type(ids) is not Tensor or ids.dim() != 2 or not ids.numel() for ids in given)
    ):
        return "it takes one tensor of [sequences, tokens], and all else by name"
    mask, streamer = settings.pop("attention_mask", None), settings.pop("streamer", None)
    route = _route(model, given[0] if given else None, mask, _take_tensors(settings), settings, replays=True)
    return route if isinstance(route, str) else _run(route, streamer, None)


def _take_tensors(settings: dict[str, Any]) -> dict[str, Tensor]:
    """Those that are inputs of the model."""
    names = [
        name
        for name, value in settings.items()
        if isinstance(value, Tensor) and not name.endswith("_token_id")
    ]
    return {name: settings.pop(name) for name in names}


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


class _Request(NamedTuple):
    model: Any
    input_ids: Tensor  # With no columns, for a prompt that was given as embeddings.
    lengths: list[int]  # Without the padding.
    settings: Settings
    fused: Job | None = None
    why_not_fused: str = ""

    @property
    def capacity(self) -> int:
        return max(self.lengths) + self.settings.new_tokens + self.settings.rollback


def _route(
    model: Any,
    input_ids: Tensor | None,
    mask: Tensor | None,
    inputs: dict[str, Tensor],
    arguments: dict[str, Any],
    replays: bool,
) -> _Request | str:
    """Or why the call goes to Transformers' loop. It takes our own argument out of `arguments`."""
    dtype = arguments.pop("kv_cache_dtype", None) or "auto"
    check_cache_dtype(dtype)
    route = _fastest_route(model, input_ids, mask, inputs, arguments, replays)
    if isinstance(route, _Request) and route.fused:
        route.settings.cache_dtype = dtype
    elif dtype != "auto":
        reason = route if isinstance(route, str) else route.why_not_fused
        raise Error(f"an FP8 cache needs the fused decoder: {reason}")
    return route


def _fastest_route(
    model: Any,
    input_ids: Tensor | None,
    mask: Tensor | None,
    inputs: dict[str, Tensor],
    arguments: dict[str, Any],
    replays: bool,
) -> _Request | str:
    network, reason = None, ""
    try:
        network = Network(model)
    except Error as error:
        reason = str(error)
    if network is None and not (replays and not inputs and own_step.suits(model)):
        return reason
    if network is not None and network.head is None:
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
    request = _Request(model, input_ids, lengths, settings)
    if network is None:
        if settings.drafting:
            return reason
        check_tokens(input_ids, model.get_input_embeddings())
        return request._replace(why_not_fused=reason)
    if reason := network.why_not_for(request.capacity):
        return reason
    try:
        drafter = settings.drafting and drafter_for(
            network, settings.drafting, arguments.get("assistant_model")
        )
    except Error as error:
        return str(error)
    if (prompts := prompts_of(network, input_ids, lengths, mask, inputs)) is None:
        return f"it cannot take {', '.join(inputs)} for this model"
    return request._replace(fused=Job(network, prompts, drafter))


def _run(request: _Request, streamer: Any, cache: Cache | None) -> Tensor:
    model, input_ids, lengths, settings, fused, _ = request
    if fused is None:
        return _collected(own_step.steps(model, input_ids, lengths, settings), request, streamer)
    network, prompts, _ = fused
    if cache is None:
        with kept_session(network, request.capacity, settings) as session:
            return _collected(session.steps(fused, input_ids, settings), request, streamer)
    (prompt,) = prompts.sequences
    session = cache.session_for(network, prompt, request.capacity, settings)
    output = _collected(session.steps(fused, input_ids, settings, cache.reused), request, streamer)
    fed = output[0, input_ids.shape[1] : -1]  # The last token has not been through the blocks.
    cache.holds(torch.cat([prompt.hidden, network.body.embed_tokens(fed.to(prompt.hidden.device))]))
    return output


def _collected(steps: Generator[Step, None, None], request: _Request, streamer: Any) -> Tensor:
    """The prompts with their new tokens, up to where all have stopped."""
    input_ids, settings = request.input_ids, request.settings
    if streamer is not None:
        streamer.put(input_ids.cpu())
    rows: list[list[int]] = []
    running = [True] * len(input_ids)
    with closing(steps):
        for tokens in steps:
            if any(runs and token == NOT_FINITE for token, runs in zip(tokens, running, strict=True)):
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

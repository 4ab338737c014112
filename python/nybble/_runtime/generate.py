"""Generating text through the fused decoder."""

import warnings
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from nybble._core import Error
from nybble._runtime.decoder import Decoder
from nybble._runtime.sampling import Chooser, Settings


@torch.no_grad()
def generate(
    model: Any,
    input_ids: Tensor,
    *,
    attention_mask: Tensor | None = None,
    streamer: Any = None,
    **settings: Any,
) -> Any:
    """As `model.generate`: the prompts with their new tokens. On a GPU, a token is one replay of a graph.

    A model or a setting that the fused decoder cannot run goes to Transformers, with a warning.
    """
    if input_ids.dim() != 2 or input_ids.numel() == 0:
        raise Error(f"expected input_ids of [sequences, tokens], found {list(input_ids.shape)}")
    try:
        chosen = Settings(model, settings, input_ids.shape[1])
        lengths = _lengths(input_ids, attention_mask, chosen)
        decoder = Decoder.from_model(model, capacity=max(lengths) + chosen.new_tokens, sequences=len(lengths))
    except Error as reason:
        warnings.warn(f"generating with Transformers, not the fused decoder: {reason}", stacklevel=3)
        return model.generate(input_ids, attention_mask=attention_mask, streamer=streamer, **settings)

    known = model.model.embed_tokens.num_embeddings
    if (unknown := input_ids[(input_ids < 0) | (input_ids >= known)]).numel():
        raise Error(f"expected tokens from 0 to {known - 1}, found {unknown[0].item()}")
    if streamer is not None:
        streamer.put(input_ids.cpu())
    rows: list[list[int]] = []
    running = [True] * len(lengths)
    for row in _new_tokens(model, decoder, input_ids.to(model.device, torch.int64), lengths, chosen):
        rows.append([token if runs else chosen.pad for token, runs in zip(row, running, strict=True)])
        running = [runs and token not in chosen.stops for token, runs in zip(row, running, strict=True)]
        if streamer is not None:
            streamer.put(torch.tensor(rows[-1], device="cpu"))
        if not any(running):
            break
    if streamer is not None:
        streamer.end()
    return torch.cat([input_ids, torch.tensor(rows, device=input_ids.device).T], 1)


def _lengths(input_ids: Tensor, mask: Tensor | None, settings: Settings) -> list[int]:
    if mask is None:  # Transformers then takes padding for what it is, unless it doubles as a stop token.
        mask = input_ids != (-1 if settings.pad in settings.stops else settings.pad)
    real = mask.cpu() != 0
    if real.shape != input_ids.shape or not real[:, -1].all() or (real[:, :-1] > real[:, 1:]).any():
        raise Error("expected padding on the left only")
    lengths: list[int] = real.sum(1).tolist()
    return lengths


def _new_tokens(
    model: Any, decoder: Decoder, input_ids: Tensor, lengths: list[int], settings: Settings
) -> Iterator[list[int]]:
    embed, head = model.model.embed_tokens, model.lm_head
    choose = Chooser(settings, input_ids, head.out_features)
    prompts = [embed(row[-length:]) for row, length in zip(input_ids, lengths, strict=True)]
    tokens = choose(head(torch.stack([hidden[-1] for hidden in decoder.prefill(prompts)])))
    del prompts

    def step() -> None:
        tokens.copy_(choose(head(decoder.step(embed(tokens)))))

    if tokens.is_cuda:
        yield from _replayed(step, tokens, settings.new_tokens)
        return
    yield tokens.tolist()
    for _ in range(settings.new_tokens - 1):
        step()
        yield tokens.tolist()


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # PyTorch keeps a cuBLAS workspace for each stream that it has seen.


def _replayed(step: Callable[[], None], tokens: Tensor, count: int) -> Iterator[list[int]]:
    """Yields `tokens` as they are, and after each further step. The GPU stays one step ahead of the host."""
    stream, graph = torch.cuda.current_stream(tokens.device), torch.cuda.CUDAGraph()
    inboxes = torch.empty(2, len(tokens), dtype=tokens.dtype, device="cpu", pin_memory=True)

    def send(index: int) -> torch.cuda.Event:
        inboxes[index % 2].copy_(tokens, non_blocking=True)
        event: torch.cuda.Event = stream.record_event()
        return event

    sent = send(0)
    if count > 1:
        # Not torch.cuda.graph, which would wait for the prompt and empty the allocator's cache.
        with torch.cuda.stream(_capture_stream(tokens.device)):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
    try:
        for index in range(count):
            arrival = sent
            if index + 1 < count:
                graph.replay()
                sent = send(index + 1)
            arrival.synchronize()
            yield inboxes[index % 2].tolist()
    finally:
        sent.synchronize()  # A step may still be running, in memory that the graph owns.

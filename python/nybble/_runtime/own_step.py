"""A model's own forward pass on a static cache, replayed from a CUDA graph with nothing compiled.

A replay runs no Python. So the first two steps run as they are, under observation. The rest are replayed only
if both made the same operations with the same arguments, and neither looked at a value on the host.
"""

import inspect
import warnings
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nybble._base.modules import has_hooks, is_idle_hook, is_transformers_model
from nybble._runtime.replay import Loop
from nybble._runtime.sampling import Sampler, Step
from nybble._runtime.settings import Settings

_DEVICES = ("cuda",)  # Elsewhere there is nothing to gain.
_LOOP = (
    *("generate", "prepare_inputs_for_generation"),
    *("_prepare_position_ids_for_generation", "_update_model_kwargs_for_generation"),
)
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def suits(model: Any) -> bool:
    """Whether a step is nothing but `forward` on the next tokens, on one GPU."""
    if not is_transformers_model(model) or not model._can_compile_fullgraph or not model.can_generate():
        return False
    if model.config.is_encoder_decoder or model.device.type not in _DEVICES or model.training:
        return False
    from transformers import GenerationMixin

    if any(getattr(type(model), name, None) is not getattr(GenerationMixin, name, None) for name in _LOOP):
        return False
    wanted = {"attention_mask", "position_ids", _cache_argument(model), "logits_to_keep"}
    tensors = (*model.parameters(), *model.buffers())
    return (
        wanted <= inspect.signature(model.forward).parameters.keys()
        and model.config._attn_implementation in ("sdpa", "eager")
        and not any(has_hooks(module, is_idle_hook) for module in model.modules())
        and len({tensor.device for tensor in tensors}) == 1
        and _static_cache(model, 1) is not None
    )


def _cache_argument(model: Any) -> str:
    """Later releases of Transformers have renamed it."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def _static_cache(model: Any, tokens: int) -> Any:
    """A window keeps all its keys and is left to the mask, since Transformers' ring counts in Python."""
    from transformers import cache_utils

    try:
        cache = cache_utils.StaticCache(config=model.config, max_cache_len=tokens)
    except KeyError:  # A kind of layer that has no static form.
        return None
    cache.layers = [
        cache_utils.StaticLayer(tokens) if type(layer) is cache_utils.StaticSlidingWindowLayer else layer
        for layer in cache.layers
    ]
    kinds = set(map(type, cache.layers))
    return cache if kinds - {cache_utils.LinearAttentionLayer} == {cache_utils.StaticLayer} else None


class _Trace(TorchDispatchMode):
    """The operations of a step. `waits` names one that a graph could not hold."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.operations: list[object] = []
        self.waits, self._device = "", device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        inputs = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in (*inputs, *tree_leaves(result)[:1]) if isinstance(leaf, Tensor)]
        # lift_fresh is what torch.tensor() runs.
        waits = not _WAITING.isdisjoint(func.tags) or func is torch.ops.aten.lift_fresh.default
        if func in (
            torch.ops.aten.index.Tensor,
            torch.ops.aten.index_put_.default,
        ):  # Only a mask is counted.
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        if waits or any(tensor.device != self._device for tensor in tensors):
            self.waits = self.waits or str(func)
        described = [
            (x.shape, x.stride(), x.storage_offset()) if isinstance(x, Tensor) else x for x in inputs
        ]
        self.operations.append((func, described))
        return result


def steps(
    model: Any, input_ids: Tensor, lengths: list[int], settings: Settings
) -> Generator[Step, None, None]:
    ids, width = input_ids.to(model.device, torch.int64), input_ids.shape[1]
    padding = width - torch.tensor(lengths, device=ids.device)[:, None]
    columns = torch.arange(width + settings.new_tokens, device=ids.device)
    cache, mask = _static_cache(model, len(columns)), (columns >= padding).long()
    positions = (columns[:width] - padding).clamp(min=0)
    argument = _cache_argument(model)

    def logits_after(tokens: Tensor, mask: Tensor, positions: Tensor) -> Tensor:
        given = {"attention_mask": mask, "position_ids": positions, argument: cache}
        logits: Tensor = model(input_ids=tokens, use_cache=True, logits_to_keep=1, **given).logits[:, -1]
        return logits

    logits = logits_after(ids, mask[:, :width], positions)
    sampler, position = Sampler(settings, logits), positions[:, -1:].clone()
    sampler.begin(ids, logits)

    def step() -> None:
        sampler.choose(logits_after(sampler.tokens[:, None], mask, position.add_(1)))

    traces: list[_Trace] = []
    for _ in range(min(2, settings.new_tokens - 1)):
        yield sampler.read(sampler.outbox)
        with _Trace(ids.device) as trace:
            step()
        traces.append(trace)
    left = settings.new_tokens - len(traces)
    if left > 1 and (reason := _why_not_replayable(*traces)):
        warnings.warn(f"the model's step cannot be replayed from a graph: {reason}", stacklevel=1)
        yield from _one_by_one(step, sampler, left)
        return
    with closing(Loop().repeated(step, sampler.outbox, left)) as outboxes:
        yield from map(sampler.read, outboxes)


def _why_not_replayable(first: _Trace, second: _Trace) -> str:
    if first.waits or second.waits:
        return f"{first.waits or second.waits} needs the host"
    return "" if first.operations == second.operations else "its operations change from step to step"


def _one_by_one(step: Callable[[], None], sampler: Sampler, count: int) -> Generator[Step, None, None]:
    for index in range(count):
        if index:
            step()
        yield sampler.read(sampler.outbox)

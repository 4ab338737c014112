"""Sends each batch either to the fused step or through vLLM's own layers, and says once which it will be."""

import os
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger

from nybble._base.errors import refuse
from nybble._core import Error
from nybble._vllm.families import FAMILIES, ON_TRANSFORMERS
from nybble._vllm.schedules import skip_schedules
from nybble._vllm.step import Step

log = init_logger("vllm.nybble")  # vLLM shows only the loggers under its own.


def _why_not(config: Any, body: Any) -> str:
    """The first of the engine's settings that needs vLLM's own layers."""
    parallel, graphs = config.parallel_config, config.compilation_config.cudagraph_mode
    outputs = getattr(config, "aux_output_config", config.model_config)
    context_ranks = parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size
    settings = {
        "NYBBLE_FUSED=0": os.environ.get("NYBBLE_FUSED") == "0",
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        "--enable-lora": config.lora_config,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "data parallelism of experts": parallel.data_parallel_size > 1 and config.model_config.is_moe,
        "context parallelism": max(context_ranks) > 1,
        "microbatching": parallel.use_ubatching,
        "a KV connector": config.kv_transfer_config,
        "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
        "--enable-return-routed-experts": getattr(outputs, "enable_return_routed_experts", False),
        "a drafter that reads hidden states between blocks": getattr(body, "aux_hidden_state_layers", ()),
        f"cudagraph_mode={graphs.name}, which has no graphs for decode alone": (
            graphs != CUDAGraphMode.NONE and not graphs.separate_routine()
        ),
    }
    return next((f"the engine has {name}" for name, is_on in settings.items() if is_on), "")


def _say_why_not(reason: object) -> None:
    log.info("nybble: every batch runs layer by layer: %s", reason)


class Dispatcher:
    """It describes the model at its first call, when vLLM has finished changing it and its settings."""

    def __init__(self, entry: Any, body: Any, config: Any) -> None:
        self._entry, self._body, self._config = entry, body, config
        self._step: Step | None = None
        self._is_refused = self._has_run = self._has_unfused_graphs = False

    def fuses_steps(self) -> bool:
        """Whether it has run one, and no whole graph holds vLLM's layers, which read all their metadata."""
        return self._has_run and not self._has_unfused_graphs

    def __call__(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
        per_layer_inputs: Tensor | None = None,
        **others: Any,
    ) -> Tensor | None:
        """The result, or None if the batch is for vLLM's layers."""
        if self._is_refused:
            return None
        context = get_forward_context()
        try:
            if self._step is None:
                refuse(_why_not(self._config, self._body))
                self._step = Step(self._body, self._config)
            # Piecewise graphs are replayed for batches of any kind.
            is_plain = context.cudagraph_runtime_mode != CUDAGraphMode.PIECEWISE and all(
                other is None for other in others.values()
            )
            if not is_plain or not self._step.takes(context.attn_metadata, positions.shape[-1]):
                is_recorded = positions.is_cuda and torch.cuda.is_current_stream_capturing()
                self._has_unfused_graphs |= (
                    is_recorded and context.cudagraph_runtime_mode != CUDAGraphMode.PIECEWISE
                )
                return None
            x = self._entry.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
            side = self._step.side(x, input_ids if inputs_embeds is None else None, per_layer_inputs)
            y = self._step.run(context, x, positions, side)
        except (Error, AttributeError) as error:  # The second is from a release whose classes differ.
            if self._has_run:
                raise
            self._is_refused = True  # The decoder checks a whole call before it launches anything.
            _say_why_not(error)
            return None
        if not self._has_run:
            log.info("nybble: decode batches run on the fused decoder, and those with prompts layer by layer")
        self._has_run = True
        return y


def _entry_and_body(module: Any) -> tuple[Any, Any] | None:
    """An entry takes ids and positions, and returns the body's output."""
    kind = type(module)
    if not kind.__module__.startswith("vllm."):
        return None
    if kind.__name__ == "TransformersForCausalLM" and getattr(module, "pre_head", None) is None:
        body = type(module.model)
        is_known = body.__module__.startswith("transformers.models.") and body.__name__ in ON_TRANSFORMERS
        return (module, module.model) if is_known else None
    return (module, module) if kind.__name__ in FAMILIES else None


def add_fused_route(model: nn.Module, config: Any) -> None:
    """The choice is made outside the body's compiled `forward`, so prompts stay compiled.

    vLLM has no hook there, and its compiler replaces `__call__`. So the entry gets a subclass, as a module
    with parametrisations does.
    """
    found = next(filter(None, map(_entry_and_body, model.modules())), None)
    if found is None:
        _say_why_not(f"{type(model).__name__} is of no family that the fused decoder runs")
        return
    dispatcher, stock = Dispatcher(*found, config), type(found[0])
    if not config.speculative_config:  # A drafter may share the model's metadata.
        skip_schedules(found[1], dispatcher.fuses_steps)

    def call(entry: Any, *args: Any, **kwargs: Any) -> Any:
        y = None if torch.compiler.is_compiling() else dispatcher(*args, **kwargs)
        return stock.__call__(entry, *args, **kwargs) if y is None else y

    found[0].__class__ = type(stock.__name__, (stock,), {"__call__": call, "__module__": stock.__module__})

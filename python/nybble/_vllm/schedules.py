"""Spares the host FlashAttention's schedule for batches that the fused step takes, which never reads it.

At small batches vLLM's host is slower than that step, and the schedule is a launch and two copies.
"""

from collections.abc import Callable
from typing import Any

from torch import nn


def skip_schedules(body: nn.Module, steps_are_fused: Callable[[], bool]) -> None:
    """Gives the body's own attention layers a subclass of their backend, before vLLM groups them by it."""
    layers: list[Any] = [layer for layer in body.modules() if hasattr(layer, "attn_backend")]
    for stock in {layer.attn_backend for layer in layers}:
        if stock.get_name() == "FLASH_ATTN":
            backend = _without_schedules(stock, steps_are_fused)
            for layer in layers:
                if layer.attn_backend is stock:
                    layer.attn_backend = backend


def _without_schedules(stock: Any, steps_are_fused: Callable[[], bool]) -> type:
    class Builder(stock.get_builder_cls()):  # type: ignore[misc]
        def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
            is_fused = common_attn_metadata.max_query_len == 1 and steps_are_fused()
            return super().build(common_prefix_len, common_attn_metadata, fast_build or is_fused)

    members = {"get_builder_cls": staticmethod(lambda: Builder), "__module__": stock.__module__}
    return type(stock.__name__, (stock,), members)

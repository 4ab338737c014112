"""Routers that a checkpoint holds in float32 stay so. In 16 bits, some tokens would go to other experts."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from nybble import _core
from nybble._files.source import Source


def keep_routers_wide(model: nn.Module, source: Source, name_in_model: Callable[[str], str | None]) -> None:
    """For a filled model. A checkpoint that is float32 throughout says nothing of its routers."""
    if source.dtype == torch.float32:
        return
    routers: dict[nn.Module, dict[str, Tensor]] = {}
    for key, stored in source.plain.items():
        if stored.stored_type == "F32" and _core.is_router(key.rpartition(".")[0]):
            if (name := name_in_model(key)) is None:
                continue
            owner, _, leaf = name.rpartition(".")
            slot = getattr(router := model.get_submodule(owner), leaf)
            if slot.itemsize == 2 and not slot.is_meta:
                routers.setdefault(router, {})[leaf] = source.read(stored).to(slot.device)
    for router, wide in routers.items():
        if _runs_with(router, wide):
            for leaf, values in wide.items():
                getattr(router, leaf).data = values


@torch.no_grad()
def _runs_with(router: nn.Module, wide: dict[str, Tensor]) -> bool:
    """A router that does not widen its own input needs weights of the input's type."""
    dtype = getattr(router, next(iter(wide))).dtype
    matrix = next((one for one in router.parameters() if one.dim() == 2), None)
    if matrix is None:
        return False
    try:
        torch.func.functional_call(router, wide, matrix.new_zeros(1, 1, matrix.shape[1], dtype=dtype))
    except Exception:  # The router is the model's own code.
        return False
    return True

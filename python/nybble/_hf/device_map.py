"""A `device_map` for a model that Transformers has not built. Every module runs where its weights are."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from nybble._core import Error

Device = torch.device | str | int
DeviceMap = Mapping[str, Device]


class Room(nn.Module):
    """Stands in for packed experts while a map is planned."""

    data: torch.Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("data", torch.empty(size, dtype=torch.uint8, device="meta"), persistent=False)


def planned(model: nn.Module, stand_ins: Mapping[str, nn.Module]) -> DeviceMap:
    """Accelerate's plan for the model as it will be. No block of a list is split."""
    from accelerate import infer_auto_device_map
    from accelerate.utils import get_balanced_memory

    whole = {
        type(block).__name__ for one in model.modules() if isinstance(one, nn.ModuleList) for block in one
    }
    originals = {name: model.get_submodule(name) for name in stand_ins}
    try:
        for name, module in stand_ins.items():
            model.set_submodule(name, module)
        memory = get_balanced_memory(model, no_split_module_classes=list(whole))
        plan: DeviceMap = infer_auto_device_map(model, memory, list(whole), offload_buffers=True)
    finally:
        for name, module in originals.items():
            model.set_submodule(name, module)
    return plan


def device_in(device_map: DeviceMap, name: str) -> torch.device:
    """That of the nearest module above a tensor or a module."""
    owner = name
    while owner and owner not in device_map:
        owner = owner.rpartition(".")[0]
    if owner not in device_map:
        raise Error(f"{name}: expected a device for it in the device_map, found none")
    if device_map[owner] == "disk":
        raise Error(f"{name}: expected room for it in memory, found that the device_map puts it on disk")
    return torch.device(device_map[owner])


def connect(model: nn.Module, device_map: DeviceMap) -> None:
    """Has the inputs of each module of the map follow it to its device."""
    if len({torch.device(device) for device in device_map.values()}) == 1:
        return
    for name, module in model.named_modules():
        if name in device_map:
            # A list is never called itself.
            for part in module.children() if isinstance(module, nn.ModuleList | nn.ModuleDict) else [module]:
                part.register_forward_pre_hook(partial(_moved, device_map[name]), with_kwargs=True)


def _moved(device: Device, _: nn.Module, *arguments: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), arguments)

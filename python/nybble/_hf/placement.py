"""Where `from_pretrained` puts packed weights.

Transformers plans a device map from the sizes of a model's tensors. It then allocates every buffer, and
Accelerate takes "cpu" to mean weights that travel to a GPU for each call. Packed weights should be allocated
once, and run where they are. So they have their size only while the map is planned, and get memory last.
"""

from typing import Any

import torch
from torch import nn
from transformers.integrations.accelerate import get_device

from nybble._core import PackedWeight
from nybble._hf.device_map import Room
from nybble._layers.linear import Linear


class Placement:
    def __init__(self, experts_device: torch.device | str | None) -> None:
        self._experts_device = None if experts_device is None else torch.device(experts_device)
        self._waiting: list[Linear | Room] = []
        self._device_map: dict[str, Any] | None = None
        self.on_disk: list[str] = []

    def of_linear(self, layer: Linear) -> Linear:
        self._waiting.append(layer)
        return layer

    def of_experts(self, size: int) -> nn.Module:
        self._waiting.append(room := Room(size if self._experts_device is None else 0))
        return room

    def settle(self, device_map: dict[str, Any] | str | None) -> None:
        """A string, such as "auto", is a map that is still to be planned."""
        if isinstance(device_map, str):
            return
        self._device_map = device_map
        for module in self._waiting:
            nothing = torch.empty(0, dtype=torch.uint8, device="meta")
            if isinstance(module, Linear):
                module.adopt(PackedWeight(module.weight_shape, nothing, 0))
            else:
                module.data = nothing

    def claim(self, model: nn.Module, name: str) -> torch.device:
        """The device of a module that is about to be filled. From now on it runs there."""
        module = model.get_submodule(name)
        if isinstance(module, Room) and self._experts_device is not None:
            return self._experts_device
        place = get_device(self._device_map, f"{name}.weight")
        if place == "disk":
            self.on_disk.append(name)
        device = torch.device("cpu" if place in ("disk", "meta", torch.device("meta")) else place)
        if isinstance(module, Linear) and getattr(getattr(module, "_hf_hook", None), "offload", False):
            from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module

            weights: Any = module._hf_hook.weights_map  # type: ignore[union-attr]
            remove_hook_from_module(module)
            if module.bias is not None:
                module.bias = nn.Parameter(weights["bias"].to(device), requires_grad=False)
            add_hook_to_module(module, AlignDevicesHook(device, io_same_device=True))
        return device

"""Loading a checkpoint into any nn.Module."""

import os
import warnings
from collections.abc import Callable, Container
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from nybble import _core
from nybble._base import hub
from nybble._base.errors import naming, refuse
from nybble._base.modules import is_transformers_model, unsaved_buffers, why_not_replaceable
from nybble._core import Error
from nybble._files.source import Expanded, Source
from nybble._files.stored_experts import sort_layers
from nybble._files.unused import Unused, is_ignored
from nybble._hf.device_map import DeviceMap, Room, connect, device_in, planned
from nybble._hf.mixtures import adapt_mixtures
from nybble._hf.routers import keep_routers_wide
from nybble._layers.experts import Experts
from nybble._layers.linear import Linear

Model = TypeVar("Model", bound=nn.Module)

_Stored = _core.StoredTensor | Expanded

_WRAPPERS = ("model.diffusion_model.", "model.")


def load_into(
    model: Model,
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    device_map: DeviceMap | str | None = None,
    experts_device: torch.device | str | None = None,
    activations: str = "auto",
    dialect: str | None = None,
    nibbles: str | None = None,
    **download_options: Any,
) -> Model:
    """Swaps in the checkpoint's packed layers, fills every other weight, and returns `model`.

    It is strict: a tensor that nothing takes, unless the model's class says that it ignores it, and a weight
    that nothing fills are errors, and after an error the model is unchanged. Weights on the meta device go to
    `device`, or else the CPU; others do not move. A `device_map`, from modules' names to devices or "auto",
    places them all instead. Packed experts go to `experts_device`, if that is given.
    """
    if device is not None and device_map is not None:
        raise Error("expected a device or a device_map, found both")
    if isinstance(device_map, str) and device_map != "auto":
        device_map = {"": device_map}
    if unknown := download_options.keys() - hub.OPTIONS:
        raise TypeError(f"load_into() got an unexpected keyword argument '{min(unknown)}'")
    source = Source(hub.resolve(path, **download_options), activations, dialect, nibbles)
    fill_from(source, model, device, experts_device, device_map)
    return model


def fill_from(
    source: Source,
    model: nn.Module,
    device: torch.device | str | None,
    experts_device: torch.device | str | None,
    device_map: DeviceMap | str | None = None,
) -> None:
    source.checkpoint.check_plain_values()
    modules = dict(model.named_modules(remove_duplicate=False))
    linear, experts = sort_layers(source, lambda name: modules.get(_name_among(modules, name) or name))
    unused = Unused()
    layers, expanded = _match_layers(
        source, linear, modules, lambda layer: is_ignored(model, f"{layer.module}.weight"), unused
    )
    for name, module in modules.items():
        if module in layers or module in experts:
            with naming(name):
                refuse(why_not_replaceable(module))
    replaced = {module for old in experts for module in old.modules()}
    kept = {name: module for name, module in modules.items() if module not in replaced}
    slots = _slots(kept, layers)
    taken = {name for one in experts.values() for name in one.plain_names}
    named: list[tuple[str, _Stored]] = []
    for name, plain in source.plain.items():
        if _name_among(slots, name) is None and is_ignored(model, name):
            unused.tensors[name] = source.read(plain)
        elif name not in taken:
            named.append((name, plain))
    named += [(f"{layer.module}.weight", Expanded(layer, torch.float32)) for layer in expanded]
    with_bias = [*expanded, *(layer for layer, _ in layers.values())]
    named += [(f"{layer.module}.bias", layer.bias) for layer in with_bias if layer.bias is not None]
    stored = _match_tensors(source, slots, named)

    name_of = {module: name for name, module in reversed(modules.items())}
    if isinstance(device_map, str):
        stand_ins: dict[str, nn.Module] = {name_of[old]: new for old, (_, new) in layers.items()}
        for old, one in experts.items():
            stand_ins[name_of[old]] = Room(one.packed_bytes if experts_device is None else 0)
        device_map = planned(model, stand_ins)

    def place_of(name: str, tensor: Tensor) -> torch.device:
        if device_map is not None:
            return device_in(device_map, name)
        return torch.device(device or "cpu") if tensor.is_meta else tensor.device

    places = {name: place_of(name, tensor) for name, tensor in slots.items()}
    computed = [
        (one, place_of(name, one)) for name, one in _computed_buffers(kept).items() if not one.is_meta
    ]

    # Packing can still fail on a value, so it comes before any change to the model.
    source.fill([(new, layer, place_of(name_of[old], old.weight)) for old, (layer, new) in layers.items()])  # type: ignore[arg-type]
    swaps: dict[nn.Module, nn.Module] = {old: new for old, (_, new) in layers.items()}
    for old, one in experts.items():
        home = place_of(name_of[old], [*old.parameters(), *old.buffers()][0])
        swaps[old] = one.fill(home if experts_device is None else torch.device(experts_device))
    filled: dict[int, Tensor] = {}
    for name, tensor in slots.items():
        if id(tensor) not in filled:
            filled[id(tensor)] = _filled(tensor, source.read(stored[id(tensor)]), places[name])
        owner, _, leaf = name.rpartition(".")
        setattr(
            layers[modules[owner]][1] if modules[owner] in layers else modules[owner],
            leaf,
            filled[id(tensor)],
        )
    for name, module in modules.items():
        if module in swaps:
            model.set_submodule(name, swaps[module])
    for buffer, place in computed:
        buffer.data = buffer.to(place)
    keep_routers_wide(model, source, lambda key: _name_among(slots, key))
    adapt_mixtures(model)
    if device_map is not None:
        connect(model, device_map)
    source.warn_of_expanding([layer.module for layer in expanded])

    if unset := [name for name, buffer in model.named_buffers() if buffer.is_meta]:
        message = (
            f"no checkpoint holds these buffers, so they are still on the meta device: {_core.some_of(unset)}"
        )
        warnings.warn(message, stacklevel=3)
    if swaps and is_transformers_model(model):
        from nybble._hf.quantizer import mark_as_packed

        mark_as_packed(model, source.checkpoint)
        unused.give_to(model)


def _name_among(names: Container[str], name: str) -> str | None:
    """A file's name for something, as the model spells it."""
    spellings = (name, *(name.removeprefix(w) for w in _WRAPPERS), "model." + name, _core.s2_pro_name(name))
    return next((spelling for spelling in spellings if spelling in names), None)


_Layers = dict[nn.Module, tuple[_core.Layer, Linear]]  # By the module that each replaces.


def _match_layers(
    source: Source,
    stored: list[_core.Layer],
    modules: dict[str, nn.Module],
    may_go: Callable[[_core.Layer], bool],
    unused: Unused,
) -> tuple[_Layers, list[_core.Layer]]:
    """Those that replace a module, and those that are expanded into one."""
    layers: _Layers = {}
    expanded = []
    for layer in stored:
        name = _name_among(modules, layer.module)
        if not name and may_go(layer):
            unused.add_layer(source, layer)
        elif not name:
            raise Error(f"{layer.module}: expected a Linear of this name in the model, found none")
        elif modules[name] in layers:
            raise Error(f"{layer.module}: expected one packed weight for {name}, found two")
        elif source.must_expand(layer, modules[name]):
            expanded.append(layer)
        else:
            layers[modules[name]] = layer, source.replacement(layer, modules[name])
    return layers, expanded


def _slots(modules: dict[str, nn.Module], layers: _Layers) -> dict[str, Tensor]:
    """The parameters and buffers that plain tensors must fill. A tied one is there under each name."""
    slots: dict[str, Tensor] = {}
    for name, module in modules.items():
        if isinstance(module, Linear | Experts) and module not in layers:
            raise Error(f"{name}: expected a packed weight for it in the checkpoint, found none")
        skipped = unsaved_buffers(name, module) | ({"weight"} if module in layers else set())
        own = module._parameters | dict(module.named_buffers(recurse=False, remove_duplicate=False))
        for leaf, tensor in own.items():
            if tensor is not None and leaf not in skipped:
                slots[f"{name}.{leaf}" if name else leaf] = tensor
    return slots


def _computed_buffers(modules: dict[str, nn.Module]) -> dict[str, Tensor]:
    """Those that no checkpoint holds."""
    return {
        f"{name}.{leaf}" if name else leaf: buffer
        for name, module in modules.items()
        for leaf, buffer in module.named_buffers(recurse=False)
        if leaf in unsaved_buffers(name, module) and not isinstance(module, Linear)
    }


def _match_tensors(
    source: Source, slots: dict[str, Tensor], named: list[tuple[str, _Stored]]
) -> dict[int, _Stored]:
    """The stored tensor for each slot, by the identity of the slot's tensor."""
    stored: dict[int, _Stored] = {}
    unused = []
    for key, tensor in named:
        if (name := _name_among(slots, key)) is None:
            unused.append(key)
            continue
        if list(slots[name].shape) != tensor.shape:
            raise Error(f"{tensor.name}: expected shape {list(slots[name].shape)}, found {tensor.shape}")
        if slots[name].is_floating_point() != tensor.dtype.is_floating_point:
            raise Error(f"{tensor.name}: expected values for {slots[name].dtype}, found {tensor.stored_type}")
        first = stored.setdefault(id(slots[name]), tensor)
        if first is not tensor and not torch.equal(source.read(first), source.read(tensor)):
            raise Error(f"{tensor.name}: expected the values of {first.name}, to which it is tied")
    if unused:
        raise Error(
            f"{source.path}: expected a place for every tensor, found none for {_core.some_of(unused)}"
        )
    if missing := [name for name, tensor in slots.items() if id(tensor) not in stored]:
        raise Error(
            f"{source.path}: expected every weight of the model, found nothing for {_core.some_of(missing)}"
        )
    return stored


def _filled(slot: Tensor, values: Tensor, device: torch.device) -> Tensor:
    """In the slot's type, and in place if it has memory on that device."""
    if not slot.is_meta and slot.device == device:
        with torch.no_grad():
            slot.copy_(values)
        return slot
    values = values.to(device, slot.dtype)
    return nn.Parameter(values, slot.requires_grad) if isinstance(slot, nn.Parameter) else values

"""One call of `from_pretrained`: which of a checkpoint's layers goes where in Transformers' model."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps, WeightConverter

from nybble import _core
from nybble._core import Error, Layer
from nybble._files.source import Expanded, Source
from nybble._files.stored_experts import StoredExperts, sort_layers
from nybble._files.unused import Unused, is_ignored
from nybble._hf.mixtures import adapt_mixtures
from nybble._hf.names import Names, follow
from nybble._hf.placement import Placement
from nybble._layers.linear import Linear


class _Substitute(ConversionOps):
    """Gives Transformers other values than those that it has read."""

    def __init__(self, read: Callable[[torch.dtype], Tensor]) -> None:
        self._read = read

    def convert(self, input_dict: dict[str, Any], *_: Any, **given: Any) -> dict[str, Any]:
        ((stored, *_),), name = input_dict.values(), given["full_layer_name"]
        dtype = given["model"].get_parameter_or_buffer(name).dtype
        return {name: self._read(dtype).to(stored.device, dtype)}


class Loading:
    """The model gets packed layers."""

    def __init__(self, source: Source, placement: Placement) -> None:
        self.source, self.placement = source, placement
        self.substitutions: list[WeightConverter] = []
        self._layers: dict[str, Layer] = {}
        self._experts: dict[str, StoredExperts] = {}
        self._ignored: list[Layer] = []
        self._unused = Unused()

    @property
    def is_needed(self) -> bool:
        """Or else Transformers can load the checkpoint by itself."""
        return bool(self.source.layers or self.source.checkpoint.overlaid)

    def swap_in(self, model: Any) -> None:
        source, names, modules = self.source, Names(model), dict(model.named_modules())
        ours = self._layers_for(names, modules)
        layers, experts = sort_layers(source, lambda owner: modules.get(names.of_experts(owner) or ""), ours)
        self._experts = {name: experts[module] for name, module in modules.items() if module in experts}
        self._follow_overlays(names)
        expanded = []
        for name, layer in self._routed(model, names, layers).items():
            if source.must_expand(layer, modules[name]):
                self._expand(names, layer)
                expanded.append(layer.module)
            else:
                self._layers[name] = layer
                model.set_submodule(name, self.placement.of_linear(self._stand_in(layer, modules[name])))
        for name, stored in self._experts.items():
            model.set_submodule(name, self.placement.of_experts(stored.packed_bytes))
        self._note(names, expanded)

        known = [*(layer.module for layer in ours), *self._layers, *self._experts]
        known += [names.before_converting(f"{layer.module}.").removesuffix(".") for layer in layers]
        self._followed = names.followed
        _ignore(
            model, "_keys_to_ignore_on_load_unexpected", (_in_any_block(name) + "([._]|$)" for name in known)
        )
        renamed = [name for name, layer in self._layers.items() if _renamed_bias(layer) is not None]
        _ignore(
            model, "_keys_to_ignore_on_load_missing", (re.escape(f"{name}.bias") + "$" for name in renamed)
        )
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}

    def _layers_for(self, names: Names, modules: dict[str, nn.Module]) -> list[Layer]:
        return self.source.layers

    def _stand_in(self, layer: Layer, old: nn.Module) -> Linear:
        return self.source.replacement(layer, old)

    def _note(self, names: Names, expanded: list[str]) -> None:
        """Warns of what is expanded, and keeps what the class does not use."""
        self.source.warn_of_expanding(expanded)
        taken = {name for stored in self._experts.values() for name in stored.plain_names}
        self._unused.add_plain(self.source, lambda key: key in taken or names.is_used(key))
        for layer in self._ignored:
            self._unused.add_layer(self.source, layer)

    def _routed(self, model: Any, names: Names, layers: list[Layer]) -> dict[str, Layer]:
        routes = []
        for layer in layers:
            key = f"{layer.module}.weight"
            if (route := names.route(layer.module)) is not None:
                routes.append((layer, route))
            elif names.is_used(key):
                raise Error(
                    f"{layer.module}: expected a Linear, found that {type(model).__name__} rearranges this "
                    "weight; `nybble convert --to bf16` gives plain weights"
                )
            elif is_ignored(model, key) or is_ignored(model, names.before_converting(key)):
                self._ignored.append(layer)
            else:
                raise Error(
                    f"{layer.module}: expected a Linear of this name in {type(model).__name__}, found none"
                )
        return follow(routes)

    def _substitute(self, stored: str, wanted: str, read: Callable[[torch.dtype], Tensor]) -> None:
        self.substitutions.append(WeightConverter(f"^{re.escape(stored)}$", wanted, [_Substitute(read)]))

    def _expand(self, names: Names, layer: Layer) -> None:
        codes, weight = (
            names.before_converting(key) for key in (layer.tensor_names[0], f"{layer.module}.weight")
        )
        self._substitute(codes, weight, lambda dtype: Expanded(layer, dtype).read())

    def _follow_overlays(self, names: Names) -> None:
        """Of several copies Transformers takes that of the last shard, whatever the index says."""
        source = self.source
        shards = source.checkpoint.weight_map() if source.checkpoint.overlaid else {}
        last = max(shards.values(), default="")
        for key in source.checkpoint.overlaid:
            if key not in source.plain or shards[key] == last or not names.is_used(key):
                continue
            if names.renamed(key) is None:
                raise Error(
                    f"{key}: expected it in one shard, found stale copies; `nybble convert` removes them"
                )
            seen = names.before_converting(key)
            self._substitute(seen, seen, lambda _, key=key: source.read(source.plain[key]))  # type: ignore[misc]

    def fill(self, model: Any) -> None:
        # Transformers skips this check once a quantiser is involved.
        for name, parameter in model.named_parameters():
            if (expected := self._shapes.get(name, parameter.shape)) != parameter.shape:
                raise Error(f"{name}: expected shape {list(expected)}, found {list(parameter.shape)}")
        # It would try to undo these on saving.
        if (rules := getattr(model, "_weight_conversions", None)) is None:
            rules = []
        rules[:] = [rule for rule in rules if rule not in self.substitutions]
        # Saving undoes the rules that loading used, and it has not seen those that packed layers took.
        seen = [rule.source_patterns for rule in rules]
        rules += [rule for rule in self._followed if rule.source_patterns not in seen]
        for name, layer in self._layers.items():
            if (bias := _renamed_bias(layer)) is not None:
                model.get_submodule(name).bias.data.copy_(self.source.read(bias))
        self._fill_layers(model)
        self._unused.give_to(model)

    def _fill_layers(self, model: Any) -> None:
        source, placement = self.source, self.placement
        source.fill(
            [
                (model.get_submodule(name), layer, placement.claim(model, name))
                for name, layer in self._layers.items()
            ]
        )
        for name, stored in self._experts.items():
            model.set_submodule(name, stored.fill(placement.claim(model, name)))
        adapt_mixtures(model)
        if placement.on_disk:
            source.warn(
                "packed weights are not left on the disk, so these are on the CPU: "
                f"{_core.some_of(placement.on_disk)}"
            )


def _renamed_bias(layer: Layer) -> _core.StoredTensor | None:
    """A bias that the dialect calls something else, so that we fill it and Transformers does not."""
    return layer.bias if layer.bias is not None and not layer.bias.name.endswith(".bias") else None


def _in_any_block(name: str) -> str:
    """Transformers tries every pattern on every key, so their number must not grow with the model's depth."""
    return re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", re.escape(name))


def _ignore(model: Any, attribute: str, patterns: Iterable[str]) -> None:
    if joined := "|".join(sorted(set(patterns))):
        setattr(model, attribute, {f"^(?:{joined})", *(getattr(model, attribute) or ())})

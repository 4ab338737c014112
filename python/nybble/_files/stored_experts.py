"""From a checkpoint's layers to Experts.

The library splits stacks, so here each expert has separate layers.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from nybble import _core
from nybble._base.errors import naming
from nybble._core import Error, Layer, WeightShape
from nybble._files.on_disk import OnDisk
from nybble._files.source import Expanded, Source
from nybble._layers.dense_experts import DenseExperts, holds_experts
from nybble._layers.experts import ROLES, Experts
from nybble._layers.input_mode import by_role


class StoredExperts:
    """The layers that are to replace `old`, checked against it."""

    def __init__(self, source: Source, owner: str, layers: list[Layer], old: nn.Module) -> None:
        self._source, self.owner = source, owner
        # The plain tensors that it takes.
        self.plain_names = {f"{layer.module}_bias" for layer in layers if layer.experts} & source.plain.keys()
        with naming(owner):
            self._like = _outline(old)
        floats = (
            tensor.dtype for tensor in (*old.parameters(), *old.buffers()) if tensor.is_floating_point()
        )
        self._bias_type = next(floats, None)
        separate = [
            part for layer in layers for part in source.checkpoint.split(layer, self._like.interleaved)
        ]
        self._layers = self._by_role(separate)  # For each of the model's stacks, every expert's.
        self._formats = [of_role[0].shape.format for of_role in self._layers]
        self._check_layers()
        with naming(owner):
            self._mode = source.input_mode(
                [
                    layer.activations()
                    for of_role in (self._layers[0], *self._layers[-2:])
                    for layer in of_role
                ]
            )
        gates, ups, _ = by_role(self._mode.scales)
        if any(0 < gate != up > 0 for gate, up in zip(gates, ups, strict=True)):
            source.warn(f"gate and up share their input, so it takes the larger of their scales: {owner}")

    @property
    def packed_bytes(self) -> int:
        return self._like.num_experts * sum(
            shape.packed_bytes for shape in self._shapes(self._like.intermediate_size)
        )

    def fill(
        self, device: torch.device, experts: range | None = None, rank: int = 0, ranks: int = 1
    ) -> Experts:
        """An expert at a time, so that nothing else of any size exists beside the packed bytes.

        It may be only some of the experts, and one rank's share of their intermediate channels.
        """
        experts = range(self._like.num_experts) if experts is None else experts
        hidden, inner = range(self._like.hidden_size), self._share(rank, ranks)
        cuts = [(inner, hidden), (inner, hidden), (hidden, inner)][-len(self._layers) :]
        new = self._like.without_values(self._shapes(len(inner)), experts)
        new.allocate(device, None)
        new.set_input_mode(self._mode.of_experts(experts))
        for stack, of_role, (rows, cols) in zip(new.stacks, self._layers, cuts, strict=True):
            for place, expert in enumerate(experts):
                weight = self._source.weight_of(of_role[expert], rows, cols)
                with naming(of_role[expert].module):
                    stack.put(place, weight)
            if (bias := self._bias_of(of_role)) is not None:
                bias = bias[experts.start : experts.stop, rows.start : rows.stop]
                if stack is new.down_proj and rank > 0:  # The ranks' sums are added.
                    bias = torch.zeros_like(bias)
                stack.bias = bias.to(device, self._bias_type).contiguous()
        return new

    @torch.no_grad()
    def lend_to(self, module: nn.Module, device: torch.device) -> None:
        """Gives the model's own module its biases, and stacks that are expanded when they are read."""
        outlines, dense = dict(module.named_parameters()), DenseExperts(module)

        def read(leaf: str) -> Tensor:
            stacks = outlines | {leaf: torch.empty_like(outlines[leaf], device=device)}
            for stack, of_role in zip(dense.views(stacks.__getitem__), self._layers, strict=True):
                for expert, layer in enumerate(() if stack.is_meta else of_role):
                    stack[expert] = self._source.read(Expanded(layer, stack.dtype))
            return stacks[leaf]

        for leaf, outline in outlines.items():
            is_bias = leaf.endswith("bias")
            values = (
                torch.empty_like(outline, device=device)
                if is_bias
                else OnDisk.like(outline, device, partial(read, leaf))
            )
            setattr(module, leaf, nn.Parameter(values, requires_grad=False))
        for bias, of_role in zip(DenseExperts(module).biases or (), self._layers, strict=False):
            bias.copy_(self._bias_of(of_role))  # type: ignore[arg-type]

    def _shapes(self, inner: int) -> list[WeightShape]:
        (*first, down), hidden = self._formats, self._like.hidden_size
        return [*(WeightShape(format, inner, hidden) for format in first), WeightShape(down, hidden, inner)]

    def _bias_of(self, layers: list[Layer]) -> Tensor | None:
        biases = [self._source.read(layer.bias) for layer in layers if layer.bias is not None]
        return torch.stack(biases) if biases else None

    def _share(self, rank: int, ranks: int) -> range:
        """Whole blocks of scales, so the shares may differ by one."""
        gate, *_, down = (_core.Format(format).scale_tile for format in self._formats)
        step, inner = math.lcm(gate[0], down[1]), self._like.intermediate_size
        if (blocks := -(-inner // step)) < ranks:
            raise Error(
                f"{self.owner}: expected a block of {step} channels for each of {ranks} ranks, found {inner}"
            )
        return range(rank * blocks // ranks * step, min((rank + 1) * blocks // ranks * step, inner))

    def _check_layers(self) -> None:
        has_bias = self._like.down_proj.bias is not None
        for expected, of_role in zip(self._shapes(self._like.intermediate_size), self._layers, strict=True):
            for layer in of_role:
                if not layer.shape.matches(expected):
                    raise Error(
                        f"{layer.module}: expected {expected}, like the model and its other experts; found "
                        f"{layer.shape}"
                    )
                if layer.extras:
                    raise Error(
                        f"{layer.module}: expected no transform or correction on an expert; "
                        "`nybble convert --to bf16` gives plain weights that compute the same"
                    )
                if (layer.bias is not None) != has_bias:
                    wanted, found = ("a bias", "none") if has_bias else ("no bias", "one")
                    raise Error(f"{layer.module}: expected {wanted}, like the model; found {found}")
        if (gate := self._formats[0]) != (up := self._formats[-2]):
            raise Error(f"{self.owner}: expected gate and up in one format, found {gate} and {up}")

    def _by_role(self, layers: list[Layer]) -> list[list[Layer]]:
        count, roles = self._like.num_experts, range(len(ROLES))[-len(self._like.stacks) :]
        found: dict[tuple[int, int], Layer] = {}
        for layer in layers:
            place = _core.expert_place(layer.module)
            if place is None or place[0] not in roles or place[1] >= count or place in found:
                raise Error(f"{layer.module}: expected the model's {count} experts, found others")
            found[place] = layer
        if absent := [f"{e}.{ROLES[role]}" for e in range(count) for role in roles if (role, e) not in found]:
            raise Error(
                f"{self.owner}: expected all of its experts packed, found nothing for {_core.some_of(absent)}"
            )
        return [[found[role, expert] for expert in range(count)] for role in roles]


def _outline(old: nn.Module) -> Experts:
    """Packed experts with its sizes and settings. FP8 holds any width."""
    if isinstance(old, Experts):
        return old
    dense = DenseExperts(old)
    return Experts.like(dense, "fp8").train(old.training)


def sort_layers(
    source: Source, module_for: Callable[[str], nn.Module | None], given: list[Layer] | None = None
) -> tuple[list[Layer], dict[nn.Module, StoredExperts]]:
    """The other layers, and the experts by the module that they replace.

    They are the source's, unless others are given. `module_for` takes a name in the file.
    Experts that the model keeps as separate layers become those.
    """
    by_owner: dict[str | None, list[Layer]] = {}
    for layer in source.layers if given is None else given:
        by_owner.setdefault(layer.owner, []).append(layer)
    others, experts = [], {}
    for owner, layers in by_owner.items():
        old = module_for(owner) if owner else None
        if owner and old is not None and (isinstance(old, Experts) or holds_experts(old)):
            if old in experts:
                raise Error(
                    f"{owner}: expected one set of packed experts, found two under different prefixes"
                )
            experts[old] = StoredExperts(source, owner, layers, old)
            continue
        for layer in layers:
            others += source.checkpoint.split(layer) if layer.experts else [layer]
    return others, experts

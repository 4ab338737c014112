"""Between a checkpoint's layers and Experts. A file has a layer for each projection of each expert, or two
stacks, of which one holds gate and up together."""

import math
import re
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from nybble import _core
from nybble._ops import extras as _extras
from nybble._ops import weight as _ops
from nybble._core import Error
from nybble._layers.dense_experts import DenseExperts
from nybble._base.errors import naming
from nybble._layers.experts import ROLES, Experts

if TYPE_CHECKING:
    from nybble._files.source import Source

SPELLINGS = (ROLES, ("w1", "w3", "w2"))
_ONE_EXPERT = re.compile(rf"(.*)\.(\d+)\.({'|'.join(sum(SPELLINGS, ()))})")
_SMALLEST_NORMAL = 2.0**-126


def owner_of(layer: _core.Layer) -> str | None:
    """The name of the module that would hold this layer among its experts."""
    if layer.experts:
        return layer.module.rpartition(".")[0]
    return found[1] if (found := _ONE_EXPERT.fullmatch(layer.module)) else None


class StoredExperts:
    """The layers that are to replace `old`, checked against it."""

    def __init__(self, source: "Source", owner: str, layers: list[_core.Layer], old: nn.Module) -> None:
        self._source, self.owner, self._stacked = source, owner, layers[0].experts > 0
        if isinstance(old, Experts):
            self.new = _like(old)
        else:
            with naming(owner):
                self.new = _like(DenseExperts(old)).train(old.training)
        self._bias_type = next(
            (t.dtype for t in (*old.parameters(), *old.buffers()) if t.is_floating_point()), None
        )
        self._layers = self._by_role(layers)  # For each projection, every expert's.
        for stack, of_role, role in zip(self.new._stacks, self._layers, ROLES, strict=True):
            format, (_, rows, cols) = of_role[0].shape[0], stack.shape
            expected = format, rows * (2 if self._stacked and role != "down_proj" else 1), cols
            for layer in of_role:
                if layer.shape != expected:
                    raise Error(
                        f"{layer.module}: expected {expected}, like the model and its other experts; "
                        f"found {layer.shape}"
                    )
                if layer.has_extras:
                    raise Error(
                        f"{layer.module}: expected no transform or correction on an expert; "
                        "`nybble convert --to bf16` gives plain weights that compute the same"
                    )
            stack.shape = format, rows, cols
            stack._packed = stack._packed.new_empty((len(of_role), _core.packed_bytes(stack.shape)))
        formats = [stack.shape[0] for stack in self.new._stacks]
        if formats[0] != formats[1]:
            raise Error(f"{owner}: expected gate and up in one format, found {formats[0]} and {formats[1]}")
        tiles_are_whole = self.new.intermediate_size % 128 == 0 and not self.new._stored_interleaved
        if self._stacked and formats[0] == "fp8_block" and not tiles_are_whole:
            raise Error(f"{owner}: expected gate and up in tiles of scales of their own, found them shared")
        self._biases = self._find_biases()
        self._choose_activations()

    @property
    def plain_names(self) -> set[str]:
        """The plain tensors that it takes."""
        return {bias.name for of_role in self._biases for bias in of_role} if self._stacked else set()

    def fill(
        self, device: torch.device, experts: range | None = None, rank: int = 0, ranks: int = 1
    ) -> Experts:
        """An expert at a time, so that nothing else of any size exists beside the packed bytes.

        It may be only some of the experts, and one rank's share of their intermediate channels.
        """
        new, source = self.new, self._source
        experts = range(new.num_experts) if experts is None else experts
        hidden, inner = range(new.hidden_size), self._share(rank, ranks)
        cuts = [(inner, hidden), (inner, hidden), (hidden, inner)]
        new.num_experts, new.intermediate_size = len(experts), len(inner)
        new.first_expert += experts.start
        for stack, (rows, cols) in zip(new._stacks, cuts, strict=True):
            stack.shape = stack.shape[0], len(rows), len(cols)
            stack._packed = stack._packed.new_empty((len(experts), _core.packed_bytes(stack.shape)))
            stack.allocate(device)

        def read(role: int, expert: int) -> _ops.Weight:
            return source.read_matrix(self._layers[role][expert], expert if self._stacked else 0).to(device)

        for place, expert in enumerate(experts):
            first = read(0, expert)
            parts = _ops.halves(first, new._stored_interleaved) if self._stacked else [first, read(1, expert)]
            for stack, of_role, part, (rows, cols) in zip(
                new._stacks, self._layers, [*parts, read(2, expert)], cuts, strict=True
            ):
                if ranks > 1:
                    part = _ops.cut(
                        part, stack.shape[0], torch.arange(rows.start, rows.stop, device=device), cols
                    )
                with naming(of_role[expert].module):
                    stack.put(place, part)
        for role, biases in enumerate(self._biases):
            bias = torch.stack([source.read(stored) for stored in biases])
            if self._stacked:
                bias = bias[0] if role == 2 else _ops.half(bias[0].T, role, new._stored_interleaved).T
            bias = bias[experts.start : experts.stop, cuts[role][0].start : cuts[role][0].stop]
            if role == 2 and rank > 0:
                bias = torch.zeros_like(bias)
            new._stacks[role].bias = bias.to(device, self._bias_type).contiguous()
        if new._input_scales is not None:
            new._input_scales = new._input_scales[:, experts.start : experts.stop].to(device).contiguous()
        return new

    def _share(self, rank: int, ranks: int) -> range:
        """Whole blocks of scales, so the shares may differ by one."""
        gate, _, down = (_ops.scale_tile(stack.shape[0]) for stack in self.new._stacks)
        step, inner = math.lcm(gate[0], down[1]), self.new.intermediate_size
        if (blocks := -(-inner // step)) < ranks:
            raise Error(
                f"{self.owner}: expected a block of {step} channels for each of {ranks} ranks, found {inner}"
            )
        return range(rank * blocks // ranks * step, min((rank + 1) * blocks // ranks * step, inner))

    def _by_role(self, layers: list[_core.Layer]) -> list[list[_core.Layer]]:
        count, left = (
            self.new.num_experts,
            {layer.module.removeprefix(self.owner + "."): layer for layer in layers},
        )
        if self._stacked:
            wanted = [[name] * count for name in ("gate_up_proj", "gate_up_proj", "down_proj")]
        else:
            names = next(names for names in SPELLINGS if layers[0].module.rpartition(".")[2] in names)
            wanted = [[f"{expert}.{name}" for expert in range(count)] for name in names]
        names_wanted = {name for of_role in wanted for name in of_role}
        if absent := sorted(names_wanted - left.keys()):
            raise Error(
                f"{self.owner}: expected all of its experts packed, found nothing for {_core.some_of(absent)}"
            )
        for name, layer in left.items():
            if name not in names_wanted or layer.experts != (count if self._stacked else 0):
                raise Error(f"{layer.module}: expected the model's {count} experts, found others")
        return [[left[name] for name in of_role] for of_role in wanted]

    def _find_biases(self) -> list[list[_core.StoredTensor]]:
        """For each projection, a stack's one or every expert's. Empty if there are none."""
        count, wanted, biases = self.new.num_experts, self.new.down_proj.bias is not None, []
        for of_role in self._layers:
            found = []
            for layer in of_role[: 1 if self._stacked else None]:
                bias = self._source.plain.get(layer.module + "_bias") if self._stacked else layer.bias
                shape = [count, layer.shape[1]] if self._stacked else [layer.shape[1]]
                if (None if bias is None else bias.shape) != (shape if wanted else None):
                    expected = f"a bias of {shape}" if wanted else "no bias"
                    raise Error(
                        f"{layer.module}: expected {expected}, like the model; found {bias and bias.shape}"
                    )
                found += [bias] if bias is not None else []
            biases.append(found)
        return biases if wanted else []

    def _choose_activations(self) -> None:
        def stored_for(layer: _core.Layer, expert: int) -> "_core._StoredActivations":
            (mode, _, divides, exact_tokens), scales = layer.activations, layer.input_scales
            return mode, scales[expert % len(scales)] if scales else None, divides, exact_tokens

        new, asked = self.new, self._source.activations
        stored = [[stored_for(layer, e) for e, layer in enumerate(of_role)] for of_role in self._layers]
        new._stored_activations = stored
        modes = {(mode, exact_tokens) for of_role in stored for mode, _, _, exact_tokens in of_role}
        if asked == "checkpoint" and len(modes) > 1:
            raise Error(
                f"{self.owner}: expected one mode of activations for all experts, found {sorted(modes)}"
            )
        new._set_activations(*(modes.pop() if asked == "checkpoint" else (asked, 0)))

        def multiplier(mode: str, scale: float | None, divides: bool, _: int) -> float:
            value = 0 if mode != new.activations or not scale else 1 / scale if divides else scale
            return value if math.isfinite(value) and value >= _SMALLEST_NORMAL else 0

        gate, up, down = torch.tensor(
            [[multiplier(*one) for one in of_role] for of_role in stored], dtype=torch.float32, device="cpu"
        )
        if new.activations in ("nvfp4", "fp8_tensor") and (gate.any() or down.any()):
            if (gate != up)[(gate > 0) & (up > 0)].any():
                self._source.warn(
                    f"gate and up share their input, so it takes the larger of their scales: {self.owner}"
                )
            both = torch.where(torch.minimum(gate, up) > 0, torch.maximum(gate, up), 0)
            new._input_scales = torch.stack([both, down]).view(torch.int32)


def _like(old: Experts | DenseExperts) -> Experts:
    """On the meta device, and as yet in a format that holds any width."""
    if isinstance(old, Experts):
        sizes, bias = (
            (old.num_experts, old.hidden_size, old.intermediate_size),
            old.down_proj.bias is not None,
        )
        first, order = old.first_expert, (old._stored_transposed, old._stored_interleaved)
    else:
        (count, hidden, inner), bias = old.weights[2].shape, old.biases is not None
        sizes, first, order = (count, hidden, inner), 0, (old.transposed, old.interleaved)
    new = Experts(*sizes, bias, format="fp8", gating=old.gating, first_expert=first, device="meta")
    new._stored_transposed, new._stored_interleaved = order
    return new


def saved_form(
    experts: Experts, owner: str, names: tuple[str, ...] | None
) -> tuple[list["_core._SavedLayer"], dict[str, Tensor]]:
    """The layers and plain biases: for each expert under the projections' `names`, or as two stacks."""
    stacks, none = experts._stacks, _extras.described({})
    with naming(owner):
        weights = [stack.weight("cpu") for stack in stacks]
    layers: list[_core._SavedLayer] = []
    biases: dict[str, Tensor] = {}
    if names is not None:
        for name, stack, weight, stored in zip(
            names, stacks, weights, experts._stored_activations, strict=True
        ):
            for e, (codes, scales, row_scales) in enumerate(zip(*weight.arrays, strict=True)):
                module = f"{owner}.{e}.{name}"
                layers.append(
                    (module, stack.shape, (codes, scales, row_scales), weight.divide, stored[e], none, None)
                )
                biases |= {} if stack.bias is None else {f"{module}.bias": stack.bias[e].clone()}
        return layers, biases

    def joined(gate: Tensor, up: Tensor) -> Tensor:
        return torch.stack([gate, up], 2 if experts._stored_interleaved else 1).flatten(1, 2)

    format, inner, hidden = stacks[0].shape
    if format == "fp8_block" and (experts._stored_interleaved or inner % 128):
        raise Error(
            f"{owner}: expected gate and up that one stack of fp8_block can hold, found them sharing tiles"
        )
    if weights[0].divide != weights[1].divide:
        raise Error(f"{owner}: expected scales that all divide or all multiply in gate and up, found either")
    codes, scales, row_scales = map(joined, weights[0].arrays, weights[1].arrays)
    gate_up = _ops.Weight(codes, scales, row_scales, weights[0].divide)
    for name, shape, weight, stored in (
        ("gate_up_proj", (format, 2 * inner, hidden), gate_up, experts._stored_activations[0]),
        ("down_proj", stacks[2].shape, weights[2], experts._stored_activations[2]),
    ):
        mode, _, divides, exact_tokens = stored[0]
        given = (
            [scale or 0.0 for _, scale, _, _ in stored] if any(one[1] is not None for one in stored) else []
        )
        stacking = experts.num_experts, experts._stored_transposed, given
        layers.append(
            (
                f"{owner}.{name}",
                shape,
                weight.arrays,
                weight.divide,
                (mode, None, divides, exact_tokens),
                none,
                stacking,
            )
        )
    gate_bias, up_bias, down_bias = (stack.bias for stack in stacks)
    if gate_bias is not None and up_bias is not None and down_bias is not None:
        biases = {
            f"{owner}.gate_up_proj_bias": joined(gate_bias, up_bias),
            f"{owner}.down_proj_bias": down_bias,
        }
    return layers, biases

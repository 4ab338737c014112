"""From a checkpoint's layers to Experts.

A file has a layer for each projection of each expert, or two stacks, of which one holds gate and up together.
"""

import math
import re
from collections.abc import Callable

import torch
from torch import Tensor, nn

from nybble import _core
from nybble._base.errors import naming
from nybble._core import Error, Layer, Weight, WeightShape
from nybble._files.source import Source
from nybble._layers.dense_experts import DenseExperts, holds_experts
from nybble._layers.experts import ROLES, Experts
from nybble._layers.input_mode import by_role
from nybble._ops.weight import cut, half, halves, moved

SPELLINGS = (ROLES, ("w1", "w3", "w2"))
_ONE_EXPERT = re.compile(rf"(.*)\.(\d+)\.({'|'.join(sum(SPELLINGS, ()))})")


def owner_of(layer: Layer) -> str | None:
    """The name of the module that would hold this layer among its experts."""
    if layer.experts:
        return layer.module.rpartition(".")[0]
    return found[1] if (found := _ONE_EXPERT.fullmatch(layer.module)) else None


class StoredExperts:
    """The layers that are to replace `old`, checked against it."""

    def __init__(self, source: Source, owner: str, layers: list[Layer], old: nn.Module) -> None:
        self._source, self.owner, self._stacked = source, owner, layers[0].experts > 0
        with naming(owner):
            self._like = _outline(old)
        floats = (
            tensor.dtype for tensor in (*old.parameters(), *old.buffers()) if tensor.is_floating_point()
        )
        self._bias_type = next(floats, None)
        self._layers = self._by_role(layers)  # For each projection, every expert's.
        self._formats = [of_role[0].shape.format for of_role in self._layers]
        self._check_layers()
        self._biases = self._find_biases()
        with naming(owner):
            self._mode = source.input_mode(
                [
                    layer.activations(expert)
                    for of_role in self._layers
                    for expert, layer in enumerate(of_role)
                ]
            )
        gates, ups, _ = by_role(self._mode.scales)
        if any(0 < gate != up > 0 for gate, up in zip(gates, ups, strict=True)):
            source.warn(f"gate and up share their input, so it takes the larger of their scales: {owner}")

    @property
    def plain_names(self) -> set[str]:
        """The plain tensors that it takes."""
        return {bias.name for of_role in self._biases for bias in of_role} if self._stacked else set()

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
        cuts = [(inner, hidden), (inner, hidden), (hidden, inner)]
        new = self._like.without_values(self._shapes(len(inner)), experts)
        new.allocate(device, None)
        new.set_input_mode(self._mode.of_experts(experts))
        for place, expert in enumerate(experts):
            for stack, of_role, part, (rows, cols) in zip(
                new.stacks, self._layers, self._read(expert, device), cuts, strict=True
            ):
                with naming(of_role[expert].module):
                    stack.put(
                        place,
                        part
                        if ranks == 1
                        else cut(part, torch.arange(rows.start, rows.stop, device=device), cols),
                    )
        for role in range(len(self._biases)):
            rows = cuts[role][0]
            bias = self._read_bias(role)[experts.start : experts.stop, rows.start : rows.stop]
            if role == 2 and rank > 0:  # The ranks' sums are added.
                bias = torch.zeros_like(bias)
            new.stacks[role].bias = bias.to(device, self._bias_type).contiguous()
        return new

    def _shapes(self, inner: int) -> list[WeightShape]:
        (gate, up, down), hidden = self._formats, self._like.hidden_size
        return [
            WeightShape(gate, inner, hidden),
            WeightShape(up, inner, hidden),
            WeightShape(down, hidden, inner),
        ]

    def _read(self, expert: int, device: torch.device) -> list[Weight]:
        def matrix(role: int) -> Weight:
            return moved(
                self._source.checkpoint.read_matrix(
                    self._layers[role][expert], expert if self._stacked else 0
                ),
                device,
            )

        return [
            *(halves(matrix(0), self._like.layout.interleaved) if self._stacked else (matrix(0), matrix(1))),
            matrix(2),
        ]

    def _read_bias(self, role: int) -> Tensor:
        bias = torch.stack([self._source.read(stored) for stored in self._biases[role]])
        if not self._stacked:
            return bias
        return bias[0] if role == 2 else half(bias[0].T, role, self._like.layout.interleaved).T

    def _share(self, rank: int, ranks: int) -> range:
        """Whole blocks of scales, so the shares may differ by one."""
        gate, _, down = (_core.Format(format).scale_tile for format in self._formats)
        step, inner = math.lcm(gate[0], down[1]), self._like.intermediate_size
        if (blocks := -(-inner // step)) < ranks:
            raise Error(
                f"{self.owner}: expected a block of {step} channels for each of {ranks} ranks, found {inner}"
            )
        return range(rank * blocks // ranks * step, min((rank + 1) * blocks // ranks * step, inner))

    def _check_layers(self) -> None:
        (gate, up, _), inner = self._formats, self._like.intermediate_size
        for shape, of_role, role in zip(self._shapes(inner), self._layers, ROLES, strict=True):
            expected = WeightShape(
                shape.format, shape.rows * (2 if self._stacked and role != "down_proj" else 1), shape.cols
            )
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
        if gate != up:
            raise Error(f"{self.owner}: expected gate and up in one format, found {gate} and {up}")
        if self._stacked and _core.shares_scale_tiles(gate, inner, self._like.layout.interleaved):
            raise Error(
                f"{self.owner}: expected gate and up in tiles of scales of their own, found them shared"
            )

    def _by_role(self, layers: list[Layer]) -> list[list[Layer]]:
        count, left = (
            self._like.num_experts,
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
        count, wanted, biases = self._like.num_experts, self._like.down_proj.bias is not None, []
        for of_role in self._layers:
            found = []
            for layer in of_role[: 1 if self._stacked else None]:
                bias = self._source.plain.get(layer.module + "_bias") if self._stacked else layer.bias
                shape = [count, layer.shape.rows] if self._stacked else [layer.shape.rows]
                if (None if bias is None else bias.shape) != (shape if wanted else None):
                    expected = f"a bias of {shape}" if wanted else "no bias"
                    raise Error(
                        f"{layer.module}: expected {expected}, like the model; found {bias and bias.shape}"
                    )
                found += [bias] if bias is not None else []
            biases.append(found)
        return biases if wanted else []


def _outline(old: nn.Module) -> Experts:
    """Packed experts with its sizes and settings. FP8 holds any width."""
    if isinstance(old, Experts):
        return old
    dense = DenseExperts(old)
    count, hidden, inner = dense.weights[2].shape
    like = Experts(
        count, hidden, inner, dense.biases is not None, format="fp8", gating=dense.gating, device="meta"
    )
    like.layout = dense.layout
    return like.train(old.training)


def sort_layers(
    source: Source, module_for: Callable[[str], nn.Module | None]
) -> tuple[list[Layer], dict[nn.Module, StoredExperts]]:
    """The linear layers, and the experts by the module that they replace.

    `module_for` takes a name in the file. Experts that the model keeps as separate layers stay so.
    """
    by_owner: dict[str | None, list[Layer]] = {}
    for layer in source.layers:
        by_owner.setdefault(owner_of(layer), []).append(layer)
    linear, experts = [], {}
    for owner, layers in by_owner.items():
        old = module_for(owner) if owner else None
        if owner and old is not None and (isinstance(old, Experts) or holds_experts(old)):
            if old in experts:
                raise Error(
                    f"{owner}: expected one set of packed experts, found two under different prefixes"
                )
            experts[old] = StoredExperts(source, owner, layers, old)
        elif layers[0].experts:
            raise Error(f"{layers[0].module}: expected stacked experts for it in the model, found none")
        else:
            linear += layers
    return linear, experts

"""The packed replacement for a block's experts."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from nybble import _core
from nybble._base.errors import naming, refuse
from nybble._base.modules import pickled, why_not_replaceable
from nybble._core import Error, Weight, WeightShape
from nybble._layers import input_mode, state
from nybble._layers.dense_experts import DenseExperts
from nybble._layers.input_mode import InputMode
from nybble._layers.linear import Linear
from nybble._layers.stack import Stack
from nybble._ops.dispatcher import autocast, is_observed
from nybble._ops.experts import experts as run_experts
from nybble._ops.gating import Gating
from nybble._ops.weight import quantize_together

ROLES = ("gate_proj", "up_proj", "down_proj")
_SWIGLU = Gating()


@pickled
class Experts(nn.Module):
    """For each token, the sum over its choices of weight * down(gating(gate(x), up(x))), with packed weights.

    With `gated=False` there is no gate, and `gate_proj` is None.
    It holds the experts whose ids start at `first_expert`, and skips any other id. `activations` and
    `exact_tokens` are as for Linear. A new module's weights are zero: see `from_float` and `from_weights`.
    """

    # The names of the attributes are the format of pickles.
    gate_proj: Stack | None
    up_proj: Stack
    down_proj: Stack
    _input_scales: Tensor | None  # [2, experts]: the bits of float32, which `to(dtype)` leaves alone.

    _stored_activations: list[Sequence[input_mode.Stored]]  # For each of ROLES and each expert.
    _stored_interleaved = False

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        *,
        format: str = "nvfp4",
        gating: Gating = _SWIGLU,
        gated: bool = True,
        activations: str = "auto",
        exact_tokens: int = 0,
        first_expert: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if num_experts < 1:
            raise Error(f"expected 1 or more experts, found {num_experts}")
        self.num_experts, self.hidden_size, self.intermediate_size = (
            num_experts,
            hidden_size,
            intermediate_size,
        )
        self.gating, self.first_expert = gating, first_expert
        for role in ROLES:
            sizes = (
                (hidden_size, intermediate_size) if role == "down_proj" else (intermediate_size, hidden_size)
            )
            exists = gated or role != "gate_proj"
            self.add_module(
                role, Stack(num_experts, WeightShape(format, *sizes), bias, device, dtype) if exists else None
            )
        self.register_buffer("_input_scales", None, persistent=False)
        self.set_input_mode(InputMode.chosen(activations, exact_tokens, 3 * num_experts))

    @classmethod
    def from_weights(
        cls,
        gate: Tensor | None,
        up: Tensor,
        down: Tensor,
        biases: Sequence[Tensor | None] | None = None,
        *,
        format: str = "nvfp4",
        **options: Any,
    ) -> Self:
        """Rounds stacks of [experts, outputs, inputs] to nearest, on the device that they are on.

        `biases` are those of gate, up and down, each [experts, outputs]. Experts without a gate have None for
        it and its bias. Other options are the constructor's.
        """
        first = [up] if gate is None else [gate, up]
        if up.dim() != 3 or up.shape != first[0].shape or down.shape != up.mT.shape:
            found = ", ".join(str(list(stack.shape)) for stack in (*first, down))
            raise Error(f"expected gate and up of [E, I, H] and down of [E, H, I], found {found}")
        if up.is_meta:
            raise Error("expected weights with values, found them on the meta device")
        count, inner, hidden = up.shape
        experts = cls(count, hidden, inner, format=format, gated=gate is not None, device="meta", **options)
        experts.allocate(up.device, biases and biases[-len(experts.stacks) :])
        for expert in range(count):
            with naming(f"expert {expert}"):
                parts = quantize_together([stack[expert] for stack in first], format)
                parts += quantize_together([down[expert]], format)
            experts.put(expert, parts)
        return experts

    @classmethod
    def from_float(
        cls, module: nn.Module, format: str = "nvfp4", activations: str = "auto", exact_tokens: int = 0
    ) -> Self:
        """From the module in which a Transformers model keeps a block's experts."""
        with naming("expected plain experts"):
            refuse(why_not_replaceable(module))
        dense = DenseExperts(module)
        experts = cls.from_weights(
            dense.weights[0] if dense.is_gated else None,
            dense.weights[-2],
            dense.weights[-1],
            dense.biases,
            format=format,
            gating=dense.gating,
            activations=activations,
            exact_tokens=exact_tokens,
        )
        experts.interleaved = dense.interleaved
        return experts.train(module.training)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """The ids and their weights are [..., k] beside an input of [..., hidden].

        It runs where its weights are, and returns the result to where the input was.
        """
        x, ids, weights = autocast(hidden_states), top_k_index, top_k_weights
        if x.dim() == 0 or x.shape[-1] != self.hidden_size:
            raise Error(f"expected an input of {self.hidden_size} channels, found {list(x.shape)}")
        if ids.dtype not in (torch.int32, torch.int64):
            raise Error(f"expected ids of torch.int32 or torch.int64, found {ids.dtype}")
        if ids.shape != weights.shape or ids.dim() != x.dim() or ids.shape[:-1] != x.shape[:-1]:
            raise Error(
                f"expected ids and weights of {[*x.shape[:-1], 'k']}, "
                f"found {list(ids.shape)} and {list(weights.shape)}"
            )
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        wants_grad = torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad)
        call: Any = torch.ops.nybble._experts if wants_grad or is_observed(x) else run_experts
        device = up.data.device
        if device.type == "meta" and not x.is_meta:
            raise Error("expected experts with values, found them on the meta device")
        y: Tensor = call(
            *(operand.to(device) for operand in (x, ids, weights)),
            None if gate is None else gate.data,
            up.data,
            down.data,
            None if gate is None else gate.bias,
            up.bias,
            down.bias,
            self._buffers["_input_scales"],
            f"{up.format} {down.format}",
            self.intermediate_size,
            [0 if gate is None else gate.spread, up.spread, down.spread],
            self.first_expert,
            self.gating[0],
            [float(constant) for constant in self.gating[1:]],
            self.activations,
            self._exact_tokens,
        )
        return y.to(x.device)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> tuple[Tensor, ...]:
        """The stored gate, if there is one, up and down, as new dense stacks."""
        return tuple(
            torch.stack([stack.get(expert).dequantize(dtype) for expert in range(self.num_experts)])
            for stack in self.stacks
        )

    def extra_repr(self) -> str:
        mode = "" if self.activations == "auto" else f", activations={self.activations}"
        return f"num_experts={self.num_experts}, gating={self.gating}{mode}"

    @property
    def format(self) -> str:
        """If down has another than gate and up, both, with a slash between."""
        return "/".join(dict.fromkeys(stack.format for stack in self.stacks))

    # For the rest of the package.

    @classmethod
    def like(cls, dense: DenseExperts, format: str) -> Self:
        """With its sizes and settings, on the meta device."""
        count, hidden, inner = dense.weights[-1].shape
        experts = cls(
            count,
            hidden,
            inner,
            dense.biases is not None,
            format=format,
            gating=dense.gating,
            gated=dense.is_gated,
            device="meta",
        )
        experts.interleaved = dense.interleaved
        return experts

    @property
    def stacks(self) -> list[Stack]:
        return [stack for role in ROLES if isinstance(stack := self._modules[role], Stack)]

    def layer(self) -> _core.ExpertsLayer:
        """As a decoder takes it."""
        *gate, up, down = (
            _core.ExpertStack(_core.PackedWeight(stack.weight_shape, stack.data, stack.spread), stack.bias)
            for stack in self.stacks
        )
        options = _core.ActivationOptions(self.activations, 0, self._exact_tokens)
        return _core.ExpertsLayer(
            gate[0] if gate else None, up, down, _core.Gating(*self.gating), options, self._input_scales
        )

    @property
    def revision(self) -> tuple[object, ...]:
        """It changes when a `layer()` is out of date."""
        return self.activations, self._exact_tokens, id(self._input_scales), *(s.spread for s in self.stacks)

    @property
    def interleaved(self) -> bool:
        """Whether gate's and up's rows alternate in a checkpoint that has them as one layer."""
        return self._stored_interleaved

    @interleaved.setter
    def interleaved(self, interleaved: bool) -> None:
        self._stored_interleaved = interleaved

    @property
    def input_mode(self) -> InputMode:
        return InputMode(
            self.activations,
            self._exact_tokens,
            [one for of_role in self._stored_activations for one in of_role],
        )

    def set_input_mode(self, given: InputMode, device: torch.device | None = None) -> None:
        """`device` is where the weights will be, if they are not there yet.

        Up stands in for an absent gate.
        """
        mode = given.checked([stack.format for stack in self.stacks])
        self.activations, self._exact_tokens = mode.mode, mode.exact_tokens
        self._stored_activations = input_mode.by_role(mode.stored)
        self._input_scales = None
        if any(scales := mode.scales):
            gate, up, down = torch.tensor(input_mode.by_role(scales), dtype=torch.float32, device="cpu")
            # Gate and up share their input.
            both = torch.where(torch.minimum(gate, up) > 0, torch.maximum(gate, up), 0)
            self._input_scales = (
                torch.stack([both, down]).view(torch.int32).to(device or self.down_proj.data.device)
            )

    def without_values(
        self, shapes: Sequence[WeightShape] | None = None, experts: range | None = None
    ) -> "Experts":
        """A module like it on the meta device.

        It may have other `shapes` of its stacks, and only some of its `experts`.
        """
        shapes, experts = (
            shapes or [stack.weight_shape for stack in self.stacks],
            experts or range(self.num_experts),
        )
        sizes = len(experts), self.hidden_size, shapes[0].rows
        twin = Experts(
            *sizes,
            format="fp8",
            gating=self.gating,
            gated=self.gate_proj is not None,
            first_expert=self.first_expert + experts.start,
            device="meta",
        )
        for role, shape in zip(ROLES[-len(shapes) :], shapes, strict=True):
            twin.add_module(role, Stack(len(experts), shape, self.down_proj.bias is not None, "meta", None))
        twin.interleaved = self.interleaved
        twin.set_input_mode(self.input_mode.of_experts(experts))
        return twin.train(self.training)

    def allocate(self, device: torch.device, biases: Sequence[Tensor | None] | None) -> None:
        """New memory, for put() to fill."""
        for stack, bias in zip(self.stacks, biases or [None] * len(self.stacks), strict=True):
            if bias is not None and bias.shape != (sizes := (self.num_experts, stack.weight_shape.rows)):
                raise Error(f"expected a bias of {list(sizes)}, found {list(bias.shape)}")
            stack.allocate(device)
            stack.bias = None if bias is None else bias.detach().clone(memory_format=torch.contiguous_format)

    def put(self, expert: int, weights: Sequence[Weight]) -> None:
        for stack, weight in zip(self.stacks, weights, strict=True):
            stack.put(expert, weight)

    # PyTorch's protocols.

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if not self.down_proj.data.is_meta and not isinstance(destination, state.PlainState):
            destination[prefix + input_mode.KEY] = self.input_mode.encoded(self.num_experts)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        left, own = dict(state_dict), self.down_proj.data
        if (encoded := left.pop(prefix + input_mode.KEY, None)) is not None:
            with naming(prefix + input_mode.KEY):
                mode, scales = InputMode.decoded(encoded, self.num_experts), self._input_scales
                unchanged = mode.computes_as(self.input_mode) and not own.is_meta
                state.check_graphs(own, same_settings=unchanged)
                self.set_input_mode(
                    mode, (left.get(prefix + "down_proj.weight_codes", own) if own.is_meta else own).device
                )
                if unchanged:
                    self._input_scales = scales  # Captured graphs read these.
        super()._load_from_state_dict(left, prefix, *rest)


def with_weighted_inputs(experts: Callable[..., Tensor], x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """As Llama 4 routes: a choice's weight multiplies the expert's input, so each choice is a token of its
    own.
    """
    pairs = x.unsqueeze(-2) * weights.unsqueeze(-1).to(x.dtype)
    y = experts(pairs, ids.unsqueeze(-1), torch.ones_like(weights).unsqueeze(-1))
    return y.squeeze(-2) if ids.shape[-1] == 1 else y.sum(-2)


def holds_packed(model: nn.Module) -> bool:
    return any(isinstance(module, Linear | Experts) for module in model.modules())

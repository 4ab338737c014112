"""The packed replacement for a block's experts."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from nybble import _core
from nybble._ops import experts as _experts_op
from nybble._ops import weight as _ops
from nybble._core import Error
from nybble._layers.dense_experts import DenseExperts
from nybble._ops.dispatcher import autocast, is_observed
from nybble._base.errors import naming
from nybble._ops.gating import Gating
from nybble._layers.stack import Stack

ROLES = ("gate_proj", "up_proj", "down_proj")
_SWIGLU = Gating()


class Experts(nn.Module):
    """For each token, the sum over its choices of weight * down(gating(gate(x), up(x))), with packed weights.

    It holds the experts whose ids start at `first_expert`, and skips any other id. `activations` and
    `exact_tokens` are as for Linear. A new module's weights are zero: see `from_float` and `from_weights`.
    """

    gate_proj: Stack
    up_proj: Stack
    down_proj: Stack
    _input_scales: Tensor | None  # [2, experts]: the bits of float32, which `to(dtype)` leaves alone.

    _stored_transposed = _stored_interleaved = False  # How the model's own class holds them, for saving.

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        *,
        format: str = "nvfp4",
        gating: Gating = _SWIGLU,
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
            self.add_module(role, Stack(num_experts, (format, *sizes), bias, device, dtype))
        self.register_buffer("_input_scales", None, persistent=False)
        self._set_activations(activations, exact_tokens)
        # What a saved checkpoint says, for each projection and expert.
        stored = _ops.stored_mode(activations), None, False, exact_tokens
        self._stored_activations: list[list[_core._StoredActivations]] = [[stored] * num_experts] * 3

    @classmethod
    def from_weights(
        cls,
        gate: Tensor,
        up: Tensor,
        down: Tensor,
        biases: Sequence[Tensor] | None = None,
        *,
        format: str = "nvfp4",
        **options: Any,
    ) -> Self:
        """Rounds stacks of [experts, outputs, inputs] to nearest, on the device that they are on.

        `biases` are those of gate, up and down, each [experts, outputs]. Other options are the constructor's.
        """
        if gate.dim() != 3 or up.shape != gate.shape or down.shape != gate.mT.shape:
            found = ", ".join(str(list(stack.shape)) for stack in (gate, up, down))
            raise Error(f"expected gate and up of [E, I, H] and down of [E, H, I], found {found}")
        if gate.is_meta:
            raise Error("expected weights with values, found them on the meta device")
        count, inner, hidden = gate.shape
        experts = cls(count, hidden, inner, format=format, device="meta", **options)
        experts._allocate(gate.device, biases)
        for expert in range(count):
            with naming(f"expert {expert}"):
                parts = _ops.quantize_together([gate[expert], up[expert]], format)
                parts += _ops.quantize_together([down[expert]], format)
            experts._put(expert, parts)
        return experts

    @classmethod
    def from_float(
        cls, module: nn.Module, format: str = "nvfp4", activations: str = "auto", exact_tokens: int = 0
    ) -> Self:
        """From the module in which a Transformers model keeps a block's experts."""
        dense = DenseExperts(module)
        experts = cls.from_weights(
            *dense.weights,
            dense.biases,
            format=format,
            gating=dense.gating,
            activations=activations,
            exact_tokens=exact_tokens,
        )
        experts._stored_transposed, experts._stored_interleaved = dense.transposed, dense.interleaved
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
        stacks = self._stacks
        packed = [stack._buffers["_packed"] for stack in stacks]
        wants_grad = torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad)
        call: Any = torch.ops.nybble._experts if wants_grad or is_observed(x) else _experts_op.experts
        device = stacks[0]._packed.device
        if device.type == "meta" and not x.is_meta:
            raise Error("expected experts with values, found them on the meta device")
        y: Tensor = call(
            *(operand.to(device) for operand in (x, ids, weights)),
            *packed,
            *(stack._buffers["bias"] for stack in stacks),
            self._buffers["_input_scales"],
            " ".join([stack.shape[0] for stack in stacks]),
            self.intermediate_size,
            [stack.spread for stack in stacks],
            self.first_expert,
            self.gating[0],
            [float(constant) for constant in self.gating[1:]],
            self.activations,
            self._exact_tokens,
        )
        return y.to(x.device)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor, Tensor]:
        """The stored gate, up and down, as new dense stacks."""
        gate, up, down = (
            torch.stack([_ops.dequantize(packed, *stack.shape, dtype) for packed in stack._packed])
            for stack in self._stacks
        )
        return gate, up, down

    def extra_repr(self) -> str:
        mode = "" if self.activations == "auto" else f", activations={self.activations}"
        return f"num_experts={self.num_experts}, gating={self.gating}{mode}"

    @property
    def format(self) -> str:
        """If down has another than gate and up, both, with a slash between."""
        return "/".join(dict.fromkeys(stack.shape[0] for stack in self._stacks))

    @property
    def _stacks(self) -> list[Stack]:
        return [self.gate_proj, self.up_proj, self.down_proj]

    def _allocate(self, device: torch.device, biases: Sequence[Tensor] | None) -> None:
        for stack, bias in zip(self._stacks, biases or (None, None, None), strict=True):
            if bias is not None and bias.shape != (sizes := (self.num_experts, stack.shape[1])):
                raise Error(f"expected a bias of {list(sizes)}, found {list(bias.shape)}")
            stack.allocate(device)
            stack.bias = None if bias is None else bias.detach().clone(memory_format=torch.contiguous_format)

    def _put(self, expert: int, weights: Sequence[_ops.Weight]) -> None:
        for stack, weight in zip(self._stacks, weights, strict=True):
            stack.put(expert, weight)

    def _set_activations(self, mode: str, exact_tokens: int) -> None:
        self.activations = _ops.checked_mode(mode, exact_tokens, {stack.shape[0] for stack in self._stacks})
        self._exact_tokens = exact_tokens


Experts.__module__ = "nybble"  # Pickles name the public path.

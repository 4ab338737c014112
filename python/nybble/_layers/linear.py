"""The packed replacement for torch.nn.Linear."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from nybble import _core
from nybble._base.errors import naming, refuse
from nybble._base.modules import pickled
from nybble._core import ActivationOptions, Error, PackedWeight, Projection, Weight, WeightShape
from nybble._layers import input_mode, state
from nybble._layers.dense_linear import matrix_of, why_not_plain_linear
from nybble._layers.input_mode import InputMode
from nybble._layers.stand_in import FROZEN, WeightStandIn
from nybble._ops.dispatcher import autocast, is_observed
from nybble._ops.extras import Extras, are_equal, packed_transform
from nybble._ops.linear import linear, transform_of
from nybble._ops.weight import moved

_EXTRA_BUFFERS = ("_transform", "_down", "_up", "_output_transform")


@pickled
class QuantizedInput(NamedTuple):
    """An input that is ready for any layer with the same transform, mode and scale."""

    original: Tensor  # On the meta device if a producer made the input and did not store it.
    data: Tensor
    mode: str  # With "auto", the data is only transformed.
    scale: float
    transform: Tensor | None = None


@pickled
class Linear(nn.Module):
    """y = x W^T + bias with W kept packed. A new layer's weight is zero: see `from_float`.

    `activations="auto"` leaves the input as it is, so the result is the product with the stored weights,
    summed in float32. Other modes, such as "fp8" and "nvfp4", quantise it first, unless it has
    `exact_tokens` tokens or fewer. The input is bfloat16 or float16; on the CPU also float32.
    """

    # The names of the attributes are the format of pickles. Those with a value here may be absent from one.
    bias: nn.Parameter | None
    _packed: Tensor  # Integers, which `to(dtype)` leaves alone.
    _no_elements: Tensor  # It follows `to(dtype)` instead.
    _transform_shapes: tuple[list[int], list[int]]
    activations = "auto"
    revision = 0  # Counts loads, for those who keep a `projection()`.
    _portable_extras: Extras | None = None
    _rounding: tuple[Any, ...] = ()  # The arguments of its ActivationOptions.
    _stored_activations: input_mode.Stored = ("auto", None, False, 0)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        format: str = "nvfp4",
        activations: str = "auto",
        exact_tokens: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self.format, self._spread = in_features, out_features, format, 0
        self.set_input_mode(InputMode.chosen(activations, exact_tokens))
        packed = torch.zeros(self.weight_shape.packed_bytes, dtype=torch.uint8, device=device)
        self.register_buffer("_packed", packed, persistent=False)
        self.register_buffer("_no_elements", torch.empty(0, dtype=dtype, device=device), persistent=False)
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_parameter("bias", nn.Parameter(zeros, requires_grad=False) if bias else None)

    @classmethod
    def from_float(
        cls, linear: nn.Linear, format: str = "nvfp4", activations: str = "auto", exact_tokens: int = 0
    ) -> Self:
        """Rounds `linear`'s weight to nearest, on the device that it is on."""
        with naming("expected a plain torch.nn.Linear"):
            refuse(why_not_plain_linear(linear))
        if linear.weight.is_meta:
            raise Error("expected a weight with values, found one on the meta device")
        layer = cls.from_weight(
            _core.quantize(matrix_of(linear), format),
            linear.weight.dtype,
            InputMode.chosen(activations, exact_tokens),
        )
        layer.copy_bias(linear.bias)
        return layer.train(linear.training)

    def forward(self, x: Tensor | QuantizedInput) -> Tensor:
        # The dictionaries are read directly because Module.__getattr__ would be a tenth of the call.
        packed, bias, quantized = self._buffers["_packed"], self._parameters["bias"], None
        if isinstance(x, QuantizedInput):
            self._check_mode(x)
            if x.original.is_meta:
                return self._forward_prepared(x)
            x, quantized = x.original, x.data
        else:
            x = autocast(x)
        wants_grad = torch.is_grad_enabled() and (
            x.requires_grad or (bias is not None and bias.requires_grad)
        )
        call: Any = torch.ops.nybble._linear if wants_grad or is_observed(x) else linear
        rounding = self._rounding or ("auto", 0.0, 0)
        extras = self._running_extras(x.dtype) if self._portable_extras else ()
        y: Tensor = call(
            x,
            packed,
            bias,
            self.format,
            self.out_features,
            self.in_features,
            self._spread,
            *rounding,
            quantized,
            *extras,
        )
        return y

    def quantize_input(self, x: Tensor) -> Tensor | QuantizedInput:
        """Quantises `x` as this layer would, once for all the layers that take it.

        It returns `x` itself if the layer would not quantise it or has transforms or corrections, and while
        PyTorch traces or compiles.
        """
        if is_observed(x) or self._portable_extras:
            return x
        options = self.activation_options(x.shape[:-1].numel())
        if options.mode == "auto":
            return x
        x = autocast(x).contiguous()
        return QuantizedInput(x, _core.quantize_input(x.detach(), options), options.mode, options.scale)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The stored weight, with any transforms and corrections folded in, as a new dense tensor."""
        if self._portable_extras:
            return self.as_stored("").dense().to(self._packed.device, dtype)
        return self.packed.unpack().dequantize(dtype)

    def kernel_for(self, x: Tensor) -> str:
        """The name of the kernel that would run this input."""
        return _core.kernel_for(x.contiguous(), self.packed, self.activation_options())

    @property
    def weight(self) -> Tensor:
        size, like = (self.out_features, self.in_features), self._no_elements
        return Tensor._make_wrapper_subclass(WeightStandIn, size, dtype=like.dtype, device=like.device)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        mode = "" if self.activations == "auto" else f", activations={self.activations}"
        return f"{sizes}, bias={self.bias is not None}, format={self.format}{mode}"

    # For the rest of the package.

    @classmethod
    def from_weight(
        cls, weight: Weight, dtype: torch.dtype, mode: InputMode, extras: Extras | None = None
    ) -> Self:
        """On the weight's device, and without a bias."""
        layer = cls(
            weight.shape.cols,
            weight.shape.rows,
            False,
            format=weight.shape.format,
            device="meta",
            dtype=dtype,
        )
        layer.set_input_mode(mode)
        layer.adopt(weight.pack())
        layer.set_extras(extras or {})
        return layer

    def without_values(self) -> "Linear":
        """A layer like it on the meta device."""
        twin = Linear(
            self.in_features,
            self.out_features,
            self.bias is not None,
            format=self.format,
            device="meta",
            dtype=self.weight.dtype,
        )
        twin.set_input_mode(self.input_mode)
        return twin

    @property
    def weight_shape(self) -> WeightShape:
        return WeightShape(self.format, self.out_features, self.in_features)

    @property
    def packed(self) -> PackedWeight:
        data: Any = self._buffers["_packed"]  # The attribute is slow, and `generate` asks every layer.
        return PackedWeight(self.weight_shape, data, self._spread)

    @property
    def extras(self) -> Extras:
        return self._portable_extras or {}

    @property
    def input_mode(self) -> InputMode:
        return InputMode(self.activations, self.activation_options().exact_tokens, [self._stored_activations])

    def activation_options(self, tokens: int | None = None) -> ActivationOptions:
        """If `tokens` is given and under the threshold, those that leave the input alone."""
        options = ActivationOptions(*self._rounding)
        return options if tokens is None or tokens > options.exact_tokens else ActivationOptions()

    @property
    def input_transform(self) -> _core.Transform | None:
        return (
            transform_of(self._buffers["_transform"], self._transform_shapes[0])
            if self._portable_extras
            else None
        )

    @property
    def needs_plain_input(self) -> bool:
        """Whether it does more with its input than transform, round and multiply it."""
        return any(self._buffers.get(name) is not None for name in ("_down", "_output_transform"))

    def projection(self, dtype: torch.dtype) -> Projection:
        bias: Tensor | None = self._parameters["bias"]
        bias = None if bias is None else bias.contiguous()
        if not self._portable_extras:
            return Projection(self.packed, bias, self.activation_options())
        _, down, up, after, _, geometry = self._running_extras(dtype)
        return Projection(
            self.packed,
            bias,
            self.activation_options(),
            self.input_transform,
            down,
            up,
            transform_of(after, geometry),
        )

    def as_stored(self, name: str) -> _core.Layer:
        """For a checkpoint, without the bias."""
        if self._packed.is_meta:
            raise Error(f"{name}: expected a weight with values, found one on the meta device")
        weight = PackedWeight(self.weight_shape, self._packed.cpu(), self._spread).unpack()
        return _core.Layer(name, weight, _core.StoredActivations(*self._stored_activations), self.extras)

    def adopt(self, packed: PackedWeight) -> None:
        """Takes these bytes as its own, on their device."""
        self._packed, self._spread = packed.data, packed.spread
        self._no_elements = packed.data.new_empty(0, dtype=self._no_elements.dtype)

    def copy_bias(self, bias: Tensor | None) -> None:
        if bias is not None and bias.isnan().any():
            raise Error("expected a bias of numbers, found NaN")
        self.bias = None if bias is None else nn.Parameter(bias.detach().clone(), requires_grad=False)

    def set_input_mode(self, given: InputMode) -> None:
        mode = given.checked([self.format])
        self.activations, self._stored_activations = mode.mode, mode.stored[0]
        self._rounding = () if mode.mode == "auto" else (mode.mode, mode.scales[0], mode.exact_tokens)

    def set_extras(self, extras: Extras) -> None:
        """Raises before it changes anything."""
        if not extras and not self._portable_extras:
            return
        shape, like = self.weight_shape, self._no_elements
        correction = _core.correction(shape, extras)
        down, up = (matrix.to(like) for matrix in correction) if correction else (None, None)
        (before, first), (after, second) = (
            packed_transform(shape, extras, of_output, like.device) for of_output in (False, True)
        )
        for name, tensor in zip(_EXTRA_BUFFERS, (before, down, up, after), strict=True):
            self.register_buffer(name, tensor, persistent=False)
        self._portable_extras, self._transform_shapes = extras or None, (first, second)

    def _running_extras(self, dtype: torch.dtype) -> tuple[Any, ...]:
        """The operation's last arguments."""
        before, down, up, after = (self._buffers[name] for name in _EXTRA_BUFFERS)
        if down is not None and up is not None:
            down, up = down.to(dtype), up.to(dtype)
        return before, down, up, after, *self._transform_shapes

    def _check_mode(self, x: QuantizedInput) -> None:
        mode, scale = self._rounding[:2] or ("auto", 0.0)
        if x.mode != "auto" and (x.mode, x.scale) != (mode, scale):
            raise Error(
                f"expected an input quantised as {mode} with scale {scale}, found {x.mode} with scale "
                f"{x.scale}"
            )

    def _forward_prepared(self, x: QuantizedInput) -> Tensor:
        """For a producer's result, whose plain values were never stored."""
        if x.transform is not self._buffers.get("_transform") or self.needs_plain_input:
            raise Error(
                "expected an input that was prepared for this layer's transform and corrections, "
                "found one for another layer's"
            )
        like, projection = x.original, self.projection(x.original.dtype)
        y = x.data.new_empty((*like.shape[:-1], self.out_features), dtype=like.dtype)
        if x.mode == "auto":
            _core.linear(x.data, y, projection)
            return y
        least = self.activation_options().exact_tokens
        if like.shape[-1] != self.in_features or like.shape[:-1].numel() <= least:
            raise Error(
                f"expected a quantised input of {self.in_features} channels and more than {least} "
                f"tokens, found {list(like.shape)}"
            )
        _core.linear(None, y, projection, x.data)
        return y

    # PyTorch's protocols.

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise Error(FROZEN)
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Extras are made anew, so that equal transforms stay shared and corrections are rounded once."""
        before = self._packed.device, self._no_elements.dtype
        super()._apply(fn, recurse)
        if (self._packed.device, self._no_elements.dtype) != before:
            self.set_extras(self.extras)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._packed.is_meta or not self._packed.numel() or isinstance(destination, state.PlainState):
            return
        destination.update(state.weight_as_state(self.packed.unpack(), prefix))
        destination.update({f"{prefix}weight_{name}": tensor.clone() for name, tensor in self.extras.items()})
        destination[prefix + input_mode.KEY] = self.input_mode.encoded()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        *rest: Any,
    ) -> None:
        left = dict(state_dict)
        weight, mode = (
            state.take_weight(left, prefix, missing, self.weight_shape),
            left.pop(prefix + input_mode.KEY, None),
        )
        extras = {
            name: left.pop(key).detach().to("cpu", copy=True).contiguous()
            for name in _core.extra_names()
            if (key := f"{prefix}weight_{name}") in left
        }
        if weight is not None:
            with naming(prefix + "weight"):
                self._load(weight, self.input_mode if mode is None else InputMode.decoded(mode), extras)
        super()._load_from_state_dict(left, prefix, metadata, strict, missing, *rest)
        self.revision += 1

    def _load(self, weight: Weight, mode: InputMode, extras: Extras) -> None:
        """In place if the layer has memory already, so that captured graphs see the new weight.

        After an error the old one stays.
        """
        has_memory, same_extras = not self._packed.is_meta, are_equal(extras, self.extras)
        packed, mode = (
            moved(weight, (self._packed if has_memory else weight.codes).device).pack(),
            mode.checked([self.format]),
        )
        state.check_graphs(self._packed, packed.spread, same_extras and mode.computes_as(self.input_mode))
        if not has_memory:
            self.adopt(packed)
        if not (has_memory and same_extras):
            self.set_extras(extras)
        self._packed.copy_(packed.data)
        self._spread = packed.spread
        self.set_input_mode(mode)

    def __getstate__(self) -> dict[str, Any]:
        fields: dict[str, Any] = super().__getstate__()
        weight = None if self._packed.is_meta else state.pickled_weight(self.packed.unpack())
        buffers = {name: tensor for name, tensor in self._buffers.items() if name not in _EXTRA_BUFFERS}
        return fields | {"_buffers": buffers | {"_packed": None}, "_weight": weight}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in fields.items() if key != "_weight"})
        self._packed = torch.empty(self.weight_shape.packed_bytes, dtype=torch.uint8, device="meta")
        if fields["_weight"] is not None:
            self.adopt(Weight(self.weight_shape, *fields["_weight"]).pack())
        self.set_extras(self.extras)

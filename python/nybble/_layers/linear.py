"""The packed replacement for torch.nn.Linear."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from nybble import _core
from nybble._ops import extras as _extras
from nybble._ops import weight as _ops
from nybble._core import Error
from nybble._ops.dispatcher import autocast, is_observed
from nybble._base.errors import naming


class _WeightStandIn(Tensor):
    """What `Linear.weight` returns. Model code often asks a weight for its shape, dtype or device. This
    answers, and refuses arithmetic, which would bypass the kernels."""

    _is_hf_initialized = True  # Transformers leaves such tensors alone.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise Error(
            f"{func} expects a dense weight, found a packed one: call the layer, or use its dequantize()"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<packed weight {list(self.shape)}>"


class QuantizedInput(NamedTuple):
    """An input that is ready for any layer with the same transform, mode and scale."""

    original: Tensor  # On the meta device if a producer made the input and did not store it.
    data: Tensor
    mode: str  # With "auto", the data is only transformed.
    scale: float
    transform: Tensor | None = None


class Linear(nn.Module):
    """y = x W^T + bias with W kept packed. A new layer's weight is zero: see `from_float`.

    `activations="auto"` leaves the input as it is, so the result is the product with the stored weights,
    summed in float32. Other modes, such as "fp8" and "nvfp4", quantise it first, unless it has
    `exact_tokens` tokens or fewer. The input is bfloat16 or float16; on the CPU also float32.
    """

    _packed: Tensor
    _no_elements: Tensor
    bias: nn.Parameter | None
    _transform_shapes: tuple["_core._TransformShape | None", ...]

    # Defaults of the class, since older pickles lack them.
    activations = "auto"
    _portable_extras: _extras.Portable | None = (
        None  # Transforms and corrections, which only checkpoints bring.
    )
    _rounding: tuple[Any, ...] = ()  # The operation's last arguments.
    _stored_activations: "_core._StoredActivations" = (
        "auto",
        None,
        False,
        0,
    )  # What a saved checkpoint says.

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
        self.in_features, self.out_features, self.format = in_features, out_features, format
        self._set_activations(activations, exact_tokens=exact_tokens)
        self._stored_activations = _ops.stored_mode(activations), None, False, exact_tokens
        self._spread = 0
        # The packed bytes are integers, which `to(dtype)` leaves alone; the empty buffer follows it instead.
        packed = torch.zeros(_core.packed_bytes(self._shape), dtype=torch.uint8, device=device)
        self.register_buffer("_packed", packed, persistent=False)
        self.register_buffer("_no_elements", torch.empty(0, dtype=dtype, device=device), persistent=False)
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_parameter("bias", nn.Parameter(zeros, requires_grad=False) if bias else None)

    @classmethod
    def from_float(
        cls, linear: nn.Linear, format: str = "nvfp4", activations: str = "auto", exact_tokens: int = 0
    ) -> Self:
        """Rounds `linear`'s weight to nearest, on the device that it is on."""
        weight = linear.weight
        if weight.is_meta:
            raise Error("expected a weight with values, found one on the meta device")
        rows, cols = weight.shape
        layer = cls(
            cols,
            rows,
            False,
            format=format,
            activations=activations,
            exact_tokens=exact_tokens,
            device="meta",
            dtype=weight.dtype,
        )
        layer._set_packed(*_ops.pack(_ops.quantize(weight, layer._shape), layer._shape))
        if linear.bias is not None:
            layer.bias = nn.Parameter(linear.bias.detach().clone(), requires_grad=False)
        return layer.train(linear.training)

    def forward(self, x: Tensor | QuantizedInput) -> Tensor:
        # The dictionaries are read directly because Module.__getattr__ would be a tenth of the call.
        packed, bias = self._buffers["_packed"], self._parameters["bias"]
        if isinstance(x, QuantizedInput):
            self._check_mode(x)
            if x.original.is_meta:
                return self._forward_prepared(x)
            x, rounding = x.original, (*self._rounding, x.data)
        else:
            x, rounding = autocast(x), self._rounding
        wants_grad = torch.is_grad_enabled() and (
            x.requires_grad or (bias is not None and bias.requires_grad)
        )
        if self._portable_extras:
            return _extras.forward(x, self._projection(x.dtype), wants_grad or is_observed(x))
        call: Any = torch.ops.nybble._linear if wants_grad or is_observed(x) else _ops.linear
        y: Tensor = call(
            x, packed, bias, self.format, self.out_features, self.in_features, self._spread, *rounding
        )
        return y

    def quantize_input(self, x: Tensor) -> Tensor | QuantizedInput:
        """Quantises `x` as this layer would, once for all the layers that take it.

        It returns `x` itself if the layer would not quantise it or has transforms or corrections, and while
        PyTorch traces or compiles.
        """
        mode, scale, exact_tokens = self._full_rounding
        if mode == "auto" or self._portable_extras or is_observed(x) or x.shape[:-1].numel() <= exact_tokens:
            return x
        x = autocast(x).contiguous()
        return QuantizedInput(x, _ops.quantize_input(x.detach(), self._full_rounding), mode, scale)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The stored weight, with any transforms and corrections folded in, as a new dense tensor."""
        if not self._portable_extras:
            return _ops.dequantize(self._packed, *self._shape, dtype)
        dense = torch.empty(self.out_features, self.in_features, dtype=torch.float32, device="cpu")
        _core.fold(self._portable(""), dense)
        return dense.to(self._packed.device, dtype)

    def kernel_for(self, x: Tensor) -> str:
        """The name of the kernel that would run this input."""
        return _core.kernel_for(x.contiguous(), self._shape, self._spread, self._full_rounding)

    @property
    def weight(self) -> Tensor:
        size, like = (self.out_features, self.in_features), self._no_elements
        return Tensor._make_wrapper_subclass(_WeightStandIn, size, dtype=like.dtype, device=like.device)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """PEFT walks a model before it adapts it, whichever of the two packages was imported first."""
        if not is_compiling() and "peft.tuners.lora.model" in sys.modules:
            from nybble._hf import lora as _peft
        return super().named_modules(*args, **kwargs)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        mode = "" if self.activations == "auto" else f", activations={self.activations}"
        return f"{sizes}, bias={self.bias is not None}, format={self.format}{mode}"

    @property
    def _shape(self) -> _ops.Shape:
        return self.format, self.out_features, self.in_features

    @property
    def _full_rounding(self) -> tuple[str, float, int]:
        return self._rounding or ("auto", 0.0, 0)

    def _set_activations(self, mode: str, scale: float = 0.0, exact_tokens: int = 0) -> None:
        mode = _ops.checked_mode(mode, exact_tokens, {self.format})
        self.activations, self._rounding = mode, () if mode == "auto" else (mode, scale, exact_tokens)

    def _projection(self, dtype: torch.dtype) -> "_core._Projection":
        bias = None if self.bias is None else self.bias.contiguous()
        extras = _extras.running(self, dtype) if self._portable_extras else (None, None, None, None)
        return self._packed, self._shape, self._spread, bias, self._full_rounding, *extras

    def _check_mode(self, x: QuantizedInput) -> None:
        mode, scale, _ = self._full_rounding
        if x.mode != "auto" and (x.mode, x.scale) != (mode, scale):
            raise Error(
                f"expected an input quantised as {mode} with scale {scale}, "
                f"found {x.mode} with scale {x.scale}"
            )

    def _forward_prepared(self, x: QuantizedInput) -> Tensor:
        part = self._projection(x.original.dtype)
        if x.transform is not self._buffers.get("_transform") or any(extra is not None for extra in part[6:]):
            raise Error(
                "expected an input that was prepared for this layer's transform and corrections, "
                "found one for another layer's"
            )
        if x.mode == "auto":
            return _ops.linear(x.data, part[0], part[3], *self._shape, self._spread, *self._rounding)
        if x.original.shape[-1] != self.in_features or x.original.shape[:-1].numel() <= part[4][2]:
            raise Error(
                f"expected a quantised input of {self.in_features} channels and more than {part[4][2]} "
                f"tokens, found {list(x.original.shape)}"
            )
        return _ops.linear_from_quantized(x.original, x.data, part)

    def _set_extras(self, extras: _extras.Portable | None) -> None:
        if extras or self._portable_extras:
            _extras.install(self, extras or {})
            self._portable_extras = extras or None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Extras are made anew, so that equal transforms stay shared and corrections are rounded once."""
        before = self._packed.device, self._no_elements.dtype
        super()._apply(fn, recurse)
        if (self._packed.device, self._no_elements.dtype) != before:
            self._set_extras(self._portable_extras)
        return self

    def _portable(self, name: str) -> "_core._SavedLayer":
        if self._packed.is_meta:
            raise Error(f"{name}: expected a weight with values, found one on the meta device")
        weight, extras = (
            _ops.unpack(self._packed.cpu(), self._shape),
            _extras.described(self._portable_extras or {}),
        )
        return name, self._shape, weight.arrays, weight.divide, self._stored_activations, extras, None

    def _set_packed(self, packed: Tensor, spread: int) -> None:
        """In place if the layer has memory already, so that captured graphs see the new weight."""
        if self._packed.is_meta:
            self._packed, self._no_elements = packed, packed.new_empty(0, dtype=self._no_elements.dtype)
        else:
            self._packed.copy_(packed)
        self._spread = spread
        like = self._no_elements
        if like.is_cuda and like.itemsize == 2 and torch.cuda.get_device_capability(like.device)[0] >= 10:
            # Blackwell's kernels are tried out when a shape is first planned; better now than in a call.
            with suppress(Error):  # A call would raise the same.
                self.kernel_for(like.new_empty(128 + self._full_rounding[2], self.in_features))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not self._packed.is_meta and self._packed.numel():
            weight = _ops.unpack(self._packed, self._shape)
            destination.update(zip(_ops.state_keys(prefix, weight.divide), weight.arrays, strict=True))
            extras = self._portable_extras or {}
            destination.update({f"{prefix}weight_{name}": tensor.clone() for name, tensor in extras.items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        *rest: Any,
    ) -> None:
        keys, weight = _ops.weight_in_state(state_dict, prefix, self._shape)
        extras = {key: name for name in _extras.NAMES if (key := f"{prefix}weight_{name}") in state_dict}
        others = {key: value for key, value in state_dict.items() if key not in keys and key not in extras}
        super()._load_from_state_dict(others, prefix, metadata, strict, missing, *rest)
        if weight is None:
            missing.extend(key for key in keys if key not in state_dict)
            return
        device = weight.codes.device if self._packed.is_meta else self._packed.device
        with naming(prefix + "weight"):
            packed = _ops.pack(weight.to(device), self._shape)
            if self._packed.is_meta:
                self._set_packed(*packed)
            # Extras can still be refused, and then an old weight must stay.
            self._set_extras(
                {
                    name: state_dict[key].detach().to("cpu", copy=True).contiguous()
                    for key, name in extras.items()
                }
            )
            self._set_packed(*packed)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        weight = None if self._packed.is_meta else tuple(_ops.unpack(self._packed, self._shape))
        buffers = {name: tensor for name, tensor in self._buffers.items() if name not in _extras.BUFFERS}
        return state | {"_buffers": buffers | {"_packed": None}, "_weight": weight}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key != "_weight"})
        self._packed = torch.empty(_core.packed_bytes(self._shape), dtype=torch.uint8, device="meta")
        if state["_weight"] is not None:
            self._set_packed(*_ops.pack(_ops.Weight(*state["_weight"]), self._shape))
        self._set_extras(self._portable_extras)


Linear.__module__ = "nybble"  # Pickles name the public path.

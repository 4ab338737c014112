"""A layer's transforms and corrections.

For saving, it keeps them on the CPU as its checkpoint had them. What the kernels read is made from that.
"""

import ctypes
import hashlib
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from nybble import _core
from nybble._ops import weight as _ops
from nybble._core import Error
from nybble._ops.dispatcher import register, register_gradient
from nybble._files.dtypes import stored_name

if TYPE_CHECKING:
    from nybble._layers.linear import Linear

Portable = dict[str, Tensor]

NAMES = [*_core.extra_names(), "blocks"]
BUFFERS = ("_transform", "_down", "_up", "_output_transform")

# Equal transforms are one tensor. That saves memory, and is how a fused layer knows to transform only once.
_packed_transforms: WeakValueDictionary[Any, Tensor] = WeakValueDictionary()
_TRANSFORM_PARTS = {
    False: ("channel_scales", "rotation_pairs", "rotation_angles", "input_matrix", "input_permutation"),
    True: ("output_matrix", "output_permutation"),
}


def described(extras: Portable) -> "_core._Extras":
    blocks = extras.get("blocks", torch.zeros(2, 3, dtype=torch.int64, device="cpu"))
    if (blocks.dtype, blocks.shape) != (torch.int64, (2, 3)):
        raise Error(f"expected blocks of torch.int64 [2, 3], found {blocks.dtype} {list(blocks.shape)}")
    first, second = ((size, bool(transposed), bool(plain)) for size, transposed, plain in blocks.tolist())
    parts = [(name, stored_name(t.dtype), list(t.shape), t) for name, t in extras.items() if name != "blocks"]
    return parts, first, second


def _digest(tensor: Tensor) -> tuple[Any, ...]:
    data = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return tensor.dtype, tensor.shape, hashlib.sha256(data).digest()


def _transform(layer: "Linear", extras: Portable, of_output: bool) -> "_core._Transform":
    description, device = described(extras), layer._packed.device
    parts = tuple((name, _digest(extras[name])) for name in _TRANSFORM_PARTS[of_output] if name in extras)
    key = device, layer._shape[1 if of_output else 2], description[2 if of_output else 1], parts
    if (tensor := _packed_transforms.get(key)) is None:
        if (packed := _core.packed_transform(layer._shape, description, of_output)) is None:
            return None
        tensor = _packed_transforms[key] = torch.frombuffer(packed[0], dtype=torch.uint8).to(
            device, copy=True
        )
        vars(tensor)["_shape_of_transform"] = packed[1]
    return tensor, vars(tensor)["_shape_of_transform"]


def install(layer: "Linear", extras: Portable) -> None:
    """Fills the layer's buffers, or raises and leaves them."""
    down, up = (
        torch.frombuffer(data, dtype=torch.float32).view(shape).to(layer._no_elements, copy=True)
        if data
        else None
        for data, shape in zip(
            _core.correction(layer._shape, described(extras)),
            ((-1, layer.in_features), (layer.out_features, -1)),
            strict=True,
        )
    )
    before, after = (_transform(layer, extras, of_output) for of_output in (False, True))
    for name, tensor in zip(
        BUFFERS, (before[0] if before else None, down, up, after[0] if after else None), strict=True
    ):
        layer.register_buffer(name, tensor, persistent=False)
    layer._transform_shapes = before[1] if before else None, after[1] if after else None


def running(
    layer: "Linear", dtype: torch.dtype
) -> tuple["_core._Transform", Tensor | None, Tensor | None, "_core._Transform"]:
    before, down, up, after = (layer._buffers[name] for name in BUFFERS)
    first, second = layer._transform_shapes
    return (
        None if before is None or first is None else (before, first),
        None if down is None else down.to(dtype),
        None if up is None else up.to(dtype),
        None if after is None or second is None else (after, second),
    )


def forward(x: Tensor, part: "_core._Projection", through_dispatcher: bool) -> Tensor:
    packed, shape, spread, bias, rounding, before, down, up, after = part
    assert shape is not None
    tensors = (None if before is None else before[0], down, up, None if after is None else after[0])
    shapes = [[] if transform is None else [int(n) for n in transform[1]] for transform in (before, after)]
    call: Any = torch.ops.nybble._projection if through_dispatcher else _projection
    y: Tensor = call(x, bias, packed, *tensors, *shape, spread, *shapes, *rounding)
    return y


def _projection(
    x: Tensor,
    bias: Tensor | None,
    packed: Tensor,
    before: Tensor | None,
    down: Tensor | None,
    up: Tensor | None,
    after: Tensor | None,
    format: str,
    rows: int,
    cols: int,
    spread: int,
    before_shape: list[int],
    after_shape: list[int],
    *rounding: Any,
) -> Tensor:
    first, second = (
        None if tensor is None else (tensor, (s[0], s[1], bool(s[2]), s[3]))
        for tensor, s in ((before, before_shape), (after, after_shape))
    )
    part = packed, (format, rows, cols), spread, bias, rounding, first, down, up, second
    y = x.new_empty((*x.shape[:-1], rows))
    _ops.with_workspace(_core.fused, x, _ops.as_rows(x), [part], y, False, None, None)
    return y


def _fake_projection(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], rest[7]))


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[2:7])
    ctx.settings = inputs[7:13]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The layer is linear, so the identity draws its whole matrix out of it."""
    wants_x, wants_bias = ctx.needs_input_grad[:2]
    if wants_bias and ctx.saved_tensors[-1] is not None:
        raise Error("expected a frozen bias under an output transform, found one that wants its gradient")
    grad_x = None
    if wants_x:
        identity = torch.eye(ctx.settings[2], dtype=grad.dtype, device=grad.device)
        grad_x = (
            grad
            @ torch.ops.nybble._projection(
                identity, None, *ctx.saved_tensors, *ctx.settings, "auto", 0.0, 0
            ).T
        )
    grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if wants_bias else None
    return grad_x, grad_bias, *[None] * (len(ctx.needs_input_grad) - 2)


register(
    "_projection(Tensor x, Tensor? bias, Tensor packed, Tensor? before, Tensor? down, Tensor? up, "
    "Tensor? after, str format, int rows, int cols, int spread, int[] before_shape, int[] after_shape, "
    "str activations, float scale, int exact_tokens) -> Tensor",
    _projection,
    _fake_projection,
)
register_gradient("_projection", _save_for_backward, _backward)

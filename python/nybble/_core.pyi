from collections.abc import Callable
from types import ModuleType
from typing import TypeAlias

from torch import Tensor

_Shape: TypeAlias = tuple[str, int, int]  # Format, rows, columns.
_Arrays: TypeAlias = tuple[Tensor, Tensor, Tensor]  # Codes, block scales, row scales.
_StoredActivations: TypeAlias = tuple[str, float | None, bool, int]  # Mode, scale, divides, exact tokens.
_Rounding: TypeAlias = tuple[str, float, int]  # Mode, scale, exact tokens.
_Blocks: TypeAlias = tuple[int, bool, bool]  # Size, transposed, unnormalised.
_Extras: TypeAlias = tuple[list[tuple[str, str, list[int], Tensor]], _Blocks, _Blocks]
_Stacking: TypeAlias = tuple[int, bool, list[float]] | None  # Experts, transposed, input scales.
_SavedLayer: TypeAlias = tuple[str, _Shape, _Arrays, bool, _StoredActivations, _Extras, _Stacking]
_TransformShape: TypeAlias = tuple[int, int, bool, int]  # Columns, block, has a matrix, rotation layers.
_Transform: TypeAlias = tuple[Tensor, _TransformShape] | None
_Norm: TypeAlias = tuple[Tensor, float, str] | None
# Weight, its shape unless it is dense, spread, bias, rounding, transform, down, up, output transform.
_Projection: TypeAlias = tuple[
    Tensor, _Shape | None, int, Tensor | None, _Rounding, _Transform, Tensor | None, Tensor | None, _Transform
]
_Recipe: TypeAlias = tuple[str, str, int, float, int, int, int, int]  # See _policy.Recipe.
# Name, format, weights, bytes, relative error, probe's cosine, changed weights.
_Report: TypeAlias = tuple[str, str, int, int, float, float, int | None]

version: str

class Error(ValueError): ...

class StoredTensor:
    name: str
    dtype: str
    shape: list[int]
    def read_into(self, out: Tensor, /) -> None: ...

class Layer:
    module: str
    shape: _Shape
    experts: int
    has_extras: bool
    input_scales: list[float]
    obstacle: str
    activations: _StoredActivations
    usable_input_scale: float
    bias: StoredTensor | None
    tensor_names: list[str]
    extras: list[tuple[str, StoredTensor]]
    blocks: tuple[_Blocks, _Blocks]

class Checkpoint:
    dialect: str
    layers: list[Layer]
    plain: list[StoredTensor]
    folder: str
    entry_file: str
    settings: str
    warnings: list[str]
    def __init__(self, path: str, dialect: str, nibbles: str, /) -> None: ...
    def check_sums(self) -> None: ...
    def release_pages(self) -> None: ...
    def read_matrix(self, layer: Layer, expert: int, out: _Arrays, /) -> bool: ...
    def pack(self, layer: Layer, rows: int, packed: Tensor, /) -> int: ...

def save(
    rest: str, layers: list[_SavedLayer], settings: str, destination: str, shard_bytes: int, dialect: str, /
) -> list[str]: ...
def manifest_names() -> list[str]: ...
def s2_pro_name(name: str, /) -> str: ...
def some_of(names: list[str], /) -> str: ...
def check_activations(mode: str, /) -> None: ...
def attach_torch(torch: ModuleType, allow_exchange_api: bool, /) -> bool: ...
def cuda_device_count() -> int: ...
def block_size(format: str, /) -> int: ...
def packed_bytes(shape: _Shape, /) -> int: ...
def array_shapes(shape: _Shape, /) -> tuple[tuple[int, int], tuple[int, int]]: ...
def max_abs(source: Tensor, /) -> float: ...
def quantize(source: Tensor, shape: _Shape, out: _Arrays, tensor_max: float, search: bool, /) -> bool: ...
def quantize_as_comfy(source: Tensor, out: _Arrays, tensor_scale: float, /) -> None: ...
def round_with_feedback(
    values: Tensor, factor: Tensor, order: Tensor, shape: _Shape, out: _Arrays, /
) -> None: ...
def dequantize(shape: _Shape, arrays: _Arrays, divide: bool, out: Tensor, /) -> None: ...
def pack(shape: _Shape, arrays: _Arrays, divide: bool, packed: Tensor, /) -> int: ...
def unpack(packed: Tensor, shape: _Shape, out: _Arrays, /) -> bool: ...
def linear(
    x: Tensor | None,
    packed: Tensor,
    bias: Tensor | None,
    y: Tensor,
    shape: _Shape,
    scale_spread: int,
    rounding: _Rounding,
    quantized: Tensor | None,
    workspace: Tensor | None,
) -> int: ...
def set_batch_invariant(on: bool) -> bool: ...
def check_linear(
    x: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    y: Tensor,
    shape: _Shape,
    scale_spread: int,
    rounding: _Rounding,
) -> tuple[float, float] | None: ...
def quantized_bytes(x: Tensor, mode: str, /) -> int: ...
def quantize_input(x: Tensor, rounding: _Rounding, out: Tensor, /) -> None: ...
def extra_names() -> list[str]: ...
def packed_transform(
    shape: _Shape, extras: _Extras, of_output: bool, /
) -> tuple[bytearray, _TransformShape] | None: ...
def correction(shape: _Shape, extras: _Extras, /) -> tuple[bytearray, bytearray]: ...
def fold(layer: _SavedLayer, out: Tensor, /) -> None: ...
def produce(
    kind: str,
    x: Tensor,
    other: Tensor | None,
    norm: _Norm,
    sum: Tensor | None,
    transform: _Transform,
    y: Tensor | None,
    rounding: _Rounding,
    quantized: Tensor | None,
    workspace: Tensor | None,
    /,
) -> int: ...
def fused(
    x: Tensor,
    parts: list[_Projection],
    y: Tensor,
    swiglu: bool,
    residual: Tensor | None,
    norm: _Norm,
    workspace: Tensor | None,
    /,
) -> int: ...
def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: int,
    first_expert: int,
    stacks: list[tuple[Tensor, _Shape, int, Tensor | None]],
    gating: tuple[str, float, float, float],
    rounding: _Rounding,
    input_scales: Tensor | None,
    y: Tensor,
    workspace: Tensor | None,
    /,
) -> int: ...
def run_decoder(
    x: Tensor,
    blocks: list[tuple[object, ...]],
    attention: tuple[int, int, int, int, int, Tensor, Tensor, bool],
    y: Tensor,
    positions: Tensor,
    final_norm: _Norm,
    prompt: tuple[Tensor, Tensor, Callable[[int], Tensor]] | None,
    workspace: Tensor | None,
    /,
) -> int: ...
def kernel_for(x: Tensor, shape: _Shape, scale_spread: int, rounding: _Rounding, /) -> str: ...
def matches(pattern: str, module: str, /) -> bool: ...
def reason_to_keep(module: str, /) -> str: ...
def tensors_in(path: str, /) -> list[StoredTensor]: ...
def fusion_key(module: str, /) -> str: ...
def name_for_policy(module: str, /) -> str: ...
def assign(
    name: str | None, json: str | None, defaults: _Recipe, modules: list[tuple[str, bool]]
) -> tuple[list[_Recipe | None], float]: ...
def check_recipe(recipe: _Recipe, rows: int, cols: int, of_experts: bool, /) -> None: ...
def probe_input(cols: int, /) -> bytearray: ...
def describe_reports(layers: list[_Report], kept: dict[str, list[str]], /) -> str: ...
def run_cli(
    arguments: list[str],
    resolve_source: Callable[[str], str],
    generate: Callable[[str, str, str, int, bool], None],
    evaluate: Callable[[str, str, str, str, str, str, int, int, bool, bool], None],
    /,
) -> int: ...

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

class Error(ValueError):
    pass

class UsageError(Error):
    pass

version: str = "0.1.0"

def cuda_device_count() -> int: ...
def allow_exchange_api(allowed: bool) -> bool: ...
def printable(text: str) -> str: ...
def some_of(names: Sequence[str]) -> str: ...

class Format:
    def __init__(self, name: str) -> None: ...
    @property
    def element_bits(self) -> int: ...
    @property
    def scale_tile(self) -> tuple[int, int]:
        """
        The rows and columns that share a block scale; 1 and 1 if there are none.
        """

    @property
    def block_size(self) -> int:
        """A row's length must be a multiple of this."""

    @property
    def has_tensor_scale(self) -> bool: ...

class WeightShape:
    def __init__(self, format: str, rows: int, cols: int) -> None: ...
    @property
    def format(self) -> str: ...
    @property
    def rows(self) -> int: ...
    @property
    def cols(self) -> int: ...
    @property
    def packed_bytes(self) -> int: ...
    def __str__(self) -> str: ...
    def matches(self, other: WeightShape) -> bool: ...

class Weight:
    """The portable form of a weight; docs/formats.md has its layout."""

    def __init__(
        self,
        shape: WeightShape,
        codes: torch.Tensor,
        block_scales: torch.Tensor,
        row_scales: torch.Tensor,
        divide: bool,
    ) -> None: ...
    @staticmethod
    def empty(shape: WeightShape, device: torch.device | str) -> Weight: ...
    @property
    def shape(self) -> WeightShape: ...
    @property
    def codes(self) -> torch.Tensor: ...
    @property
    def block_scales(self) -> torch.Tensor: ...
    @property
    def row_scales(self) -> torch.Tensor: ...
    @property
    def divide(self) -> bool: ...
    def pack(self, into: torch.Tensor | None = None) -> PackedWeight: ...
    def dequantize(self, dtype: torch.dtype) -> torch.Tensor: ...

class PackedWeight:
    """The kernels' form of a weight. It is never stored."""

    def __init__(self, shape: WeightShape, data: torch.Tensor, spread: int) -> None: ...
    @property
    def shape(self) -> WeightShape: ...
    @property
    def data(self) -> torch.Tensor: ...
    @property
    def spread(self) -> int: ...
    def unpack(self) -> Weight: ...

class Fidelity:
    """What rounding has cost a layer, added up over its matrices."""

    def __init__(self) -> None: ...
    def add(self, found: torch.Tensor, expected: torch.Tensor) -> None: ...
    @property
    def relative_error(self) -> float: ...
    @property
    def probe_cosine(self) -> float: ...

def max_abs(source: torch.Tensor) -> float: ...
def quantize(source: torch.Tensor, format: str, tensor_max: float = 0.0, search: bool = False) -> Weight: ...
def quantize_as_comfy(source: torch.Tensor, tensor_scale: float = 0.0) -> Weight: ...
def round_with_feedback(
    values: torch.Tensor, factor: torch.Tensor, order: torch.Tensor, weight: Weight
) -> None: ...

class ActivationOptions:
    def __init__(self, mode: str = "auto", scale: float = 0.0, exact_tokens: int = 0) -> None: ...
    @property
    def mode(self) -> str: ...
    @property
    def scale(self) -> float: ...
    @property
    def exact_tokens(self) -> int: ...

class Transform:
    def __init__(
        self, data: torch.Tensor, cols: int, block: int, has_matrix: int, rotation_layers: int
    ) -> None: ...
    @property
    def data(self) -> torch.Tensor: ...
    @property
    def geometry(self) -> list[int]:
        """The constructor's other arguments."""

class Norm:
    def __init__(self, weight: torch.Tensor, eps: float, style: str) -> None: ...

class Gating:
    def __init__(self, function: str, alpha: float, limit: float, shift: float) -> None: ...

class ExpertStack:
    def __init__(self, weight: PackedWeight, bias: torch.Tensor | None) -> None: ...

class ExpertsLayer:
    def __init__(
        self,
        gate: ExpertStack | None,
        up: ExpertStack,
        down: ExpertStack,
        gating: Gating,
        activations: ActivationOptions,
        input_scales: torch.Tensor | None,
    ) -> None: ...

class Projection:
    """A layer as the kernels take it. Its tensors must keep their memory."""

    def __init__(
        self,
        weight: PackedWeight,
        bias: torch.Tensor | None = None,
        activations: ActivationOptions | None = None,
        transform: Transform | None = None,
        down: torch.Tensor | None = None,
        up: torch.Tensor | None = None,
        output_transform: Transform | None = None,
    ) -> None: ...
    @staticmethod
    def dense(weight: torch.Tensor, bias: torch.Tensor | None) -> Projection: ...
    @property
    def outputs(self) -> int: ...
    @property
    def signature(self) -> bytes: ...
    def with_correction(self, down: torch.Tensor, up: torch.Tensor) -> Projection: ...
    def without_bias(self) -> Projection: ...

class LinearError:
    @property
    def kernel(self) -> float: ...
    @property
    def total(self) -> float: ...

def linear(
    x: torch.Tensor | None, y: torch.Tensor, projection: Projection, quantized: torch.Tensor | None = None
) -> None:
    """Only the product: no transform or correction."""

def check_linear(x: torch.Tensor, y: torch.Tensor, projection: Projection) -> LinearError | None: ...
def kernel_for(x: torch.Tensor, weight: PackedWeight, activations: ActivationOptions) -> str: ...
def quantize_input(x: torch.Tensor, activations: ActivationOptions) -> torch.Tensor: ...
def produce(
    kind: str,
    x: torch.Tensor,
    other: torch.Tensor | None,
    norm: Norm | None,
    sum: torch.Tensor | None,
    transform: Transform | None,
    activations: ActivationOptions,
    y: torch.Tensor | None,
) -> torch.Tensor | None: ...
def fused_linear(
    x: torch.Tensor,
    y: torch.Tensor,
    parts: Sequence[Projection],
    swiglu: bool = False,
    residual: torch.Tensor | None = None,
    norm: Norm | None = None,
    draft_tokens: int = 1,
) -> None: ...
def experts(
    x: torch.Tensor,
    y: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    first_expert: int,
    layer: ExpertsLayer,
) -> None: ...
def watch_graphs(on: bool) -> bool:
    """
    Whether what this thread captures from now on counts for captured_spread(). Returns the previous setting.
    """

def is_batch_invariant() -> bool: ...
def captured_spread(packed: torch.Tensor) -> int | None: ...
def mode_for(mode: str, format: str) -> str: ...
def scaled_range(mode: str) -> float: ...
def rounds_to_four_bits(mode: str) -> bool: ...
def set_batch_invariant(on: bool) -> bool:
    """
    Gives a token the same bits in any batch, from now on. Returns the previous setting.
    """

MAX_HEAD_DIM: int = 512

MAX_DELTA_DIM: int = 128

MAX_ROUTED_EXPERTS: int = 512

MAX_ROUTER_CHOICES: int = 32

MAX_JOIN_COLS: int = 8192

PAGE_TOKENS: int = 16

CONVOLUTION_TAPS: int = 4

FEW_CPU_TOKENS: int = 8

class Cache:
    def __init__(
        self,
        attention: Sequence[tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]],
        delta: Sequence[tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]],
        lengths: torch.Tensor,
        capacity: int,
        scales: Sequence[torch.Tensor] = [],
    ) -> None: ...

class Model:
    def __init__(
        self,
        sublayers: Sequence[Any],
        final_norm: object | None,
        rotary: dict[str, Any],
        like: torch.Tensor,
        convert: Callable[[Any], object],
    ) -> None: ...
    @property
    def signature(self) -> bytes: ...
    def attends_long_prompts(self, x: torch.Tensor) -> bool: ...
    def run(
        self,
        cache: Cache,
        x: torch.Tensor,
        y: torch.Tensor,
        side: torch.Tensor | None,
        batch: tuple[torch.Tensor, torch.Tensor] | None = None,
        attend: Callable[[int, torch.Tensor], torch.Tensor] | None = None,
        all_reduce: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> None: ...

MAX_SCREENED_TOP_K: int = 128

def argmax(x: torch.Tensor, indices: torch.Tensor, values: torch.Tensor, scratch: torch.Tensor) -> None:
    """
    The scratch has two int64 for each row, which are zero before and after.
    """

class SamplingRules:
    def __init__(
        self, penalty: float, temperature: float, top_k: int, top_p: float, min_p: float
    ) -> None: ...

def sample(
    rules: SamplingRules,
    logits: torch.Tensor,
    seen: torch.Tensor | None,
    keys: torch.Tensor | None,
    tokens: torch.Tensor,
    scores: torch.Tensor,
) -> None: ...
def accept(
    text: torch.Tensor,
    lengths: torch.Tensor,
    draft: torch.Tensor,
    chosen: torch.Tensor,
    scores: torch.Tensor,
    stops: torch.Tensor,
    seen: torch.Tensor | None,
    left: torch.Tensor,
    cached: torch.Tensor,
    reached: torch.Tensor,
    reports: torch.Tensor,
) -> None: ...
def look_up(
    text: torch.Tensor, lengths: torch.Tensor, ngram: int, draft: torch.Tensor, matched: torch.Tensor
) -> None: ...
def screen_bytes(head: torch.Tensor, tokens: int) -> int:
    """Zero if the head cannot be screened for so many tokens."""

def make_screen(head: torch.Tensor, codes: torch.Tensor) -> None: ...
def screened_logits(
    x: torch.Tensor,
    head: torch.Tensor,
    codes: torch.Tensor,
    seen: torch.Tensor | None,
    top_k: int,
    y: torch.Tensor,
    draft_tokens: int = 1,
) -> None: ...

class StoredActivations:
    """What a checkpoint says of one matrix's input."""

    def __init__(
        self, mode: str, scale: float | None = None, divides: bool = False, exact_tokens: int = 0
    ) -> None: ...
    @property
    def mode(self) -> str: ...
    @property
    def scale(self) -> float | None: ...
    @property
    def divides(self) -> bool: ...
    @property
    def exact_tokens(self) -> int: ...
    def scale_for(self, mode: str) -> float:
        """
        The multiplier for running in that mode. Zero if it has to be measured.
        """

class StoredTensor:
    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> list[int]: ...
    @property
    def stored_type(self) -> str: ...
    @property
    def dtype(self) -> torch.dtype: ...
    def read(self) -> torch.Tensor: ...

class Layer:
    def __init__(
        self, module: str, weight: Weight, activations: StoredActivations, extras: Mapping[str, torch.Tensor]
    ) -> None: ...
    @property
    def module(self) -> str: ...
    @property
    def shape(self) -> WeightShape: ...
    @property
    def experts(self) -> int: ...
    @property
    def is_transposed(self) -> bool:
        """
        Whether the plain model holds it as [inputs, outputs], as a Conv1D does.
        """

    @property
    def why_unsupported(self) -> str: ...
    @property
    def bias(self) -> StoredTensor | None: ...
    @property
    def extras(self) -> dict[str, StoredTensor]: ...
    @property
    def input_block(self) -> int: ...
    @property
    def output_block(self) -> int: ...
    @property
    def tensor_names(self) -> list[str]: ...
    @property
    def owner(self) -> str | None:
        """The module that would hold it among its experts."""

    def activations(self) -> StoredActivations: ...
    def weight(self, rows: Sequence[int] | None = None, columns: tuple[int, int] | None = None) -> Weight: ...
    def renamed(self, module: str) -> Layer: ...
    def chunk(self, module: str, index: int, count: int) -> Layer:
        """One of `count` equal runs of its rows."""

    @staticmethod
    def concatenate(module: str, layers: Sequence[Layer]) -> Layer: ...
    def dense(self, stored_type: str = "F32") -> torch.Tensor:
        """With its transforms and corrections folded in."""

def extra_names() -> list[str]: ...
def packed_transform(
    shape: WeightShape, extras: Mapping[str, torch.Tensor], of_output: bool
) -> Transform | None: ...
def correction(
    shape: WeightShape, extras: Mapping[str, torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """All corrections as one pair of matrices: down and up."""

class Checkpoint:
    def __init__(self, path: str, dialect: str = "", nibbles: str = "") -> None: ...
    @property
    def dialect(self) -> str: ...
    @property
    def layers(self) -> list[Layer]: ...
    @property
    def plain(self) -> dict[str, StoredTensor]: ...
    @property
    def folder(self) -> str: ...
    @property
    def settings(self) -> str: ...
    @property
    def warnings(self) -> list[str]: ...
    @property
    def overlaid(self) -> list[str]:
        """The tensors of which other shards hold stale copies."""

    def merge_conflicts(self) -> list[str]: ...
    def weight_map(self) -> dict[str, str]: ...
    def check_sums(self) -> None: ...
    def check_plain_values(self) -> None: ...
    def release_pages(self) -> None: ...
    def holds_rows(self, layer: Layer, rows: int) -> bool: ...
    def lacks_input_scale(self, layer: Layer) -> bool: ...
    def split(self, layer: Layer, interleaved: bool | None = None) -> list[Layer]: ...
    def pack(self, layer: Layer, rows: int, into: torch.Tensor) -> PackedWeight: ...

class ScratchFolder:
    """A hidden folder for a write to `destination`. Closing removes it."""

    def __init__(self, destination: str) -> None: ...
    @property
    def path(self) -> str: ...
    def close(self) -> None: ...

def save(
    plain: str,
    layers: Sequence[Layer],
    more: Mapping[str, torch.Tensor],
    settings: str,
    destination: str,
    shard_bytes: int,
    dialect: str,
    or_others: bool = False,
    old_conflicts: Sequence[str] = [],
    source: str = "",
    hub_name: str = "",
) -> list[str]:
    """
    Writes the checkpoint at `plain` together with `layers` and those of `more` tensors that it lacks, and returns the notes. An empty dialect is the family's. The last two are for the model card.
    """

def save_module(
    layers: Sequence[Layer], plain: Mapping[str, torch.Tensor], source: str, destination: str, dialect: str
) -> list[str]:
    """
    Likewise for a model with no config. The checkpoint `source`, if any, gives that and the side files.
    """

def is_pipeline(path: str) -> bool: ...
def tensors_in(path: str) -> list[StoredTensor]: ...
def companion_patterns() -> list[str]: ...
def check_is_no_checkpoint_file(path: str) -> None: ...
def s2_pro_name(name: str) -> str: ...

class Recipe:
    """
    With no format, the layer is kept. Its activations are None if nobody has chosen them.
    """

    def __init__(
        self,
        format: str | None,
        activations: str | None = None,
        exact_tokens: int = 0,
        low_rank: int = 0,
        sparse_channels: int = 0,
    ) -> None: ...
    @property
    def format(self) -> str:
        """Empty if the layer is kept."""

    @property
    def activations(self) -> str | None: ...
    @property
    def exact_tokens(self) -> int: ...
    @property
    def clip(self) -> float: ...
    @property
    def hadamard(self) -> int: ...
    @property
    def rotations(self) -> int: ...
    @property
    def low_rank(self) -> int: ...
    @property
    def sparse_channels(self) -> int: ...
    @property
    def has_options(self) -> bool: ...
    def matches(self, other: Recipe) -> bool: ...
    def stored_bytes(self, rows: int, cols: int) -> int: ...

class Policy:
    def __init__(self, recipe: Recipe) -> None: ...
    @staticmethod
    def load(name: str, defaults: Recipe) -> Policy: ...
    @staticmethod
    def from_json(text: str, defaults: Recipe) -> Policy: ...
    @property
    def budget(self) -> float: ...

class Candidate:
    def __init__(
        self, names: Sequence[str], rows: int, cols: int, is_block: bool, why_unsupported: str
    ) -> None: ...

class Choice:
    @property
    def recipe(self) -> Recipe: ...
    @property
    def why_kept(self) -> str: ...

class LayerReport:
    def __init__(
        self,
        name: str,
        format: str,
        weights: int,
        bytes: int,
        relative_error: float,
        probe_cosine: float,
        changed_weights: int | None,
    ) -> None: ...

def select_layers(
    candidates: Sequence[Candidate], policy: Policy, ignore: Sequence[str], config: str | None
) -> list[Choice]:
    """Without a config, names reserve nothing."""

def expert_modules(owner: str, experts: int, config: str) -> list[list[str]]:
    """What the family's checkpoints call each gate, each up and each down."""

def expert_place(module: str) -> tuple[int, int] | None:
    """
    Whether a separate layer is gate (0), up (1) or down (2), and of which expert.
    """

def is_head(module: str) -> bool: ...
def is_router(module: str) -> bool: ...
def unwrapped(name: str) -> str: ...
def is_embedding(module: str) -> bool: ...
def tested_model_types() -> list[str]: ...
def merge_key(module: str) -> str: ...
def name_for_policy(module: str) -> str: ...
def describe_reports(layers: Sequence[LayerReport], kept: Mapping[str, Sequence[str]]) -> str: ...

class Command:
    @property
    def name(self) -> str: ...
    @property
    def source(self) -> str: ...
    @source.setter
    def source(self, arg: str, /) -> None: ...
    @property
    def revision(self) -> str: ...
    @property
    def original(self) -> str: ...
    @original.setter
    def original(self, arg: str, /) -> None: ...
    @property
    def original_revision(self) -> str: ...
    @property
    def nibbles(self) -> str: ...
    @property
    def method(self) -> str: ...
    @property
    def text(self) -> str: ...
    @property
    def tokens(self) -> int: ...
    @property
    def context(self) -> int: ...
    @property
    def seed(self) -> int: ...
    @property
    def progress_folder(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def scaling_report(self) -> str: ...
    @property
    def learned_rounding(self) -> str: ...
    @property
    def rotations(self) -> str: ...
    @property
    def trust_remote_code(self) -> bool: ...
    def run(self) -> None: ...

class Quantization:
    def __init__(self, command: Command) -> None: ...
    @property
    def source(self) -> Checkpoint:
        """Its tensors and layers last as long as the job."""

    @property
    def recipes(self) -> dict[str, Recipe]: ...
    @property
    def sources(self) -> dict[str, Layer]:
        """The layers to be rounded. They last as long as the job."""

    @property
    def is_unchecked(self) -> bool: ...
    def leave(self, unsupported: Mapping[str, str]) -> None: ...
    @property
    def budget(self) -> float: ...
    @property
    def runs_model(self) -> bool: ...
    @property
    def needs_pytorch(self) -> bool: ...
    def finish(
        self,
        recipes: Mapping[str, Recipe],
        layers: Sequence[Layer],
        changed: Mapping[str, torch.Tensor],
        reports: Sequence[LayerReport],
        notes: Sequence[str],
        measurements: Sequence[str],
        files: Sequence[Checkpoint],
    ) -> None:
        """`files` are those in which some of the layers lie."""

def parse_command(arguments: Sequence[str]) -> Command | int:
    """After help or bad usage, which it prints, the result is the exit code."""

def prepare_process() -> None: ...

"""S2-Pro's activation-scaling reports, which hold channel scales and options for each block's gate and up."""

import json
import math
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import torch
from torch import Tensor

from nybble import _core
from nybble._base.errors import naming
from nybble._core import Error
from nybble._ops.extras import Extras

_STATISTICS: dict[str, Callable[[Tensor], Tensor]] = {  # Of magnitudes, [samples, channels].
    "absmax": lambda x: x.amax(0),
    "abs_p99": lambda x: _quantile(x, 0.99),
    "abs_p999": lambda x: _quantile(x, 0.999),
    "mean_abs": lambda x: x.mean(0),
    "rms": lambda x: x.square().mean(0).sqrt(),
}
_REQUIRED: Any = object()


def _quantile(x: Tensor, level: float) -> Tensor:
    """torch.quantile refuses large inputs."""
    ordered, at = x.sort(0).values, level * (len(x) - 1)
    return ordered[math.floor(at)].lerp(ordered[math.ceil(at)], at % 1)


def _field(
    entry: Any, key: str, kind: Any, default: Any = _REQUIRED, valid: Any = None, wanted: str = ""
) -> Any:
    """`wanted` says in words what `valid` accepts. An int serves as a float."""
    if not isinstance(entry, dict):
        raise Error(f"expected an object with '{key}', found {json.dumps(entry)[:80]}")
    value: Any = entry.get(key)
    if value is None and default is not _REQUIRED:
        return default
    typed = type(value) is kind or (kind is float and type(value) is int)
    if not typed or (kind is float and not abs(value) < 1e38) or (valid and not valid(value)):
        names = {float: "a number", int: "a whole number", str: "a string", list: "a list", dict: "an object"}
        raise Error(f"expected '{key}' to be {wanted or names[kind]}, found {json.dumps(value)[:80]}")
    return value


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise Error(f"cannot read it: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise Error(f"expected JSON: {error}") from None


def _located(name: str, beside: Path) -> Path:
    """Beside the file that names it, or else in the working folder."""
    for path in (beside.parent / name, Path(name)):
        if path.is_file():
            return path
    raise Error(f"expected the file {name} beside {beside} or in the working folder, found none")


def tensors_in(path: Path) -> dict[str, Tensor]:
    return {stored.name: stored.read() for stored in _core.tensors_in(str(path))}


class Scaling(NamedTuple):
    """For one block. The last two go by "w1" and "w3"."""

    scales: Tensor
    clip: float
    hadamard: int
    tensor_scales: dict[str, float]
    corrections: dict[str, Extras]


class ScalingReport:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.results: dict[int, Any] = {}
        with naming(str(path)):
            self._report = report = _read_json(path)
            for result in _field(report, "results", list):
                layer = _field(result, "layer", int, valid=lambda n: n >= 0, wanted="a layer's index")
                if self.results.setdefault(layer, result) is not result:
                    raise Error(f"expected one result for layer {layer}, found two")
            self._statistic = _STATISTICS[
                _field(
                    report,
                    "activation_statistic",
                    str,
                    "absmax",
                    _STATISTICS.get,
                    f"one of {', '.join(_STATISTICS)}",
                )
            ]
            self._limit = _field(report, "scale_clamp", float, valid=lambda x: x >= 1, wanted="1 or more")

    def scaling(self, layer: int, weights: dict[str, Tensor]) -> Scaling:
        """`weights` are w1 and w3."""
        result, cols = self.results[layer], weights["w1"].shape[1]
        with naming(f"{self._path}: layer {layer}"):
            improves = _field(result, "improvement_fraction_vs_unscaled", float) > 0
            clip = _field(result, "best_clip_ratio", float, 1, lambda x: 0 < x <= 1, "above 0 and at most 1")

            def are_scales(values: list[Any]) -> bool:
                return len(values) == cols and all(
                    type(v) in (int, float) and 1e-30 < v < 1e30 for v in values
                )

            if given := _field(result, "channel_scale", list, None, are_scales, f"{cols} positive numbers"):
                scales = torch.tensor(given, dtype=torch.float32, device="cpu")
            elif improves:
                alpha = _field(result, "best_alpha", float, valid=lambda x: 0 <= x <= 1, wanted="from 0 to 1")
                scales = self._fitted(layer, alpha, torch.cat(list(weights.values())))
            else:
                scales, clip = torch.ones(cols, dtype=torch.float32, device="cpu"), 1

            def divides(size: int) -> bool:
                return size >= 0 and size.bit_count() <= 1 and cols % max(size, 1) == 0

            hadamard = _field(
                result, "input_hadamard_block_size", int, 0, divides, f"a power of two that divides {cols}"
            )
            stated = _field(result, "weight_tensor_scales", dict, None)
            tensor_scales = {
                part: 0
                if stated is None
                else _field(stated, part, float, valid=lambda x: x > 1e-37, wanted="positive")
                for part in weights
            }
            corrections = {
                part: self._corrections(result, part, *weight.shape) for part, weight in weights.items()
            }
            return Scaling(scales, clip, hadamard if hadamard > 1 else 0, tensor_scales, corrections)

    def _fitted(self, layer: int, alpha: float, weight: Tensor) -> Tensor:
        for path, (layers, _, cols) in ((path, array.shape) for path, array in self._activations.items()):
            if layer >= layers or cols != weight.shape[1]:
                raise Error(
                    f"{path}: expected activations of {weight.shape[1]} channels for it, "
                    f"found {layers} layers of {cols}"
                )
        samples = torch.cat([array[layer].float() for array in self._activations.values()]).abs()
        if not len(samples) or not samples.isfinite().all():
            raise Error("expected finite activations for it, found none, NaN or Inf")
        largest = weight.abs().amax(0).float().clamp(min=1e-6)
        scales = self._statistic(samples).clamp(min=1e-6) ** alpha / largest ** (1 - alpha)
        return (scales / scales.log().mean().exp()).clamp(1 / self._limit, self._limit)

    @cached_property
    def _activations(self) -> dict[Path, Tensor]:
        import numpy

        def are_names(names: list[Any]) -> bool:
            return bool(names) and all(isinstance(name, str) for name in names)

        names = _field(self._report, "calibration_reports", list, None, are_names, "a list of paths")
        arrays, histories = {}, set()
        for name in names or [_field(self._report, "calibration_report", str)]:
            with naming(str(path := _located(name, self._path))):
                report = _read_json(path)
                if (history := _field(report, "history_sha256", str)) in histories:
                    raise Error(f"expected calibrations on different histories, found {history} twice")
                histories.add(history)
                file = _located(_field(report, "arrays", str), path)
                try:
                    with numpy.load(file, allow_pickle=False) as archive:
                        arrays[path] = array = torch.from_numpy(archive["activations"])
                except (ValueError, KeyError, TypeError, OSError, EOFError, BadZipFile) as error:
                    raise Error(f"{file}: expected an .npz file with 'activations': {error}") from None
                if array.dim() != 3 or not array.is_floating_point():
                    raise Error(
                        f"{file}: expected floats of [layer, sample, channel], found {list(array.shape)}"
                    )
        return arrays

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return tensors_in(_located(_field(self._report, "correction_tensors", str), self._path))

    def _corrections(self, result: Any, part: str, rows: int, cols: int) -> Extras:
        def tensor(key: str, *shape: int) -> Tensor:
            found, floats = self._tensors.get(key), len(shape) == 2
            if found is None or found.shape != shape or found.is_floating_point() != floats:
                what = "none" if found is None else f"{found.dtype} {list(found.shape)}"
                raise Error(
                    f"{key}: expected {'floats' if floats else 'integers'} of {list(shape)}, found {what}"
                )
            if floats:
                with naming(key):
                    _core.max_abs(found := found.bfloat16())
            return found if floats else found.long()

        parts = {}
        if (entry := _field(result, "low_rank_correction", dict, None)) is not None:
            rank = _field(entry, "rank", int, valid=lambda n: n > 0, wanted="1 or more")
            parts["low_rank_down"] = tensor(_field(entry, "down_key", str), rank, cols)
            parts["low_rank_up"] = tensor(_field(_field(entry, "up_keys", dict), part, str), rows, rank)
        if (entry := _field(result, "sparse_channel_correction", dict, None)) is not None:
            count = _field(entry, "channels", int, valid=lambda n: n > 0, wanted="1 or more")
            parts["sparse_indices"] = indices = tensor(key := _field(entry, "indices_key", str), count)
            if not 0 <= indices.min() <= indices.max() < cols:
                raise Error(
                    f"{key}: expected channels below {cols}, found {indices.min()} to {indices.max()}"
                )
            parts["sparse_weight"] = tensor(
                _field(_field(entry, "weight_keys", dict), part, str), rows, count
            )
        return parts

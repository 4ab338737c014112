"""What `quantize_` did to each layer, and what that cost."""

import json
import os
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nybble import _core


@dataclass(frozen=True)
class LayerReport:
    name: str
    format: str
    bytes_before: int
    bytes_after: int  # In memory.
    weights: int = 0
    stored_bytes: int = 0  # In a checkpoint.
    relative_error: float = 0.0
    probe_cosine: float = 1.0  # Between the outputs, for seeded inputs of 1 and -1.
    changed_weights: int | None = None  # By one of S2-Pro's files.

    @property
    def _fields(self) -> "_core._Report":
        figures = self.relative_error, self.probe_cosine, self.changed_weights
        return self.name, self.format, self.weights, self.stored_bytes, *figures


@dataclass(frozen=True)
class Report:
    layers: list[LayerReport] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason for each linear layer or module of experts that was left as it was."""
    notes: list[str] = field(default_factory=list)
    uncalibrated: list[str] = field(default_factory=list)
    """The layers and experts that calibration gave nothing but zeros. They are rounded by `search`."""

    def as_dict(self) -> dict[str, Any]:
        """As `nybble quantize --report` writes it, with the totals under "total"."""
        kept: dict[str, list[str]] = {}
        for name, reason in self.skipped.items():
            kept.setdefault(reason, []).append(name)
        described: dict[str, Any] = json.loads(_core.describe_reports([x._fields for x in self.layers], kept))
        return described | {"notes": self._all_notes}

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(json.dumps(self.as_dict(), indent=2) + "\n")

    @property
    def _all_notes(self) -> list[str]:
        unseen = (
            f"calibration gave them no input, so they are rounded by search: {', '.join(self.uncalibrated)}"
        )
        return self.notes + [unseen] * bool(self.uncalibrated)

    def __str__(self) -> str:
        before = sum(layer.bytes_before for layer in self.layers) / 1e6
        after = sum(layer.bytes_after for layer in self.layers) / 1e6
        lines = [f"{len(self.layers)} layers quantised, {before:.1f} MB -> {after:.1f} MB"]
        if self.layers:
            figures = (
                "{bits_per_weight:.3f} bits a weight, relative error {relative_error:.4f}, "
                "least probe cosine {probe_cosine:.5f}"
            )
            lines.append(figures.format(**self.as_dict()["total"]))
        lines += [f"not quantised: {name} ({reason})" for name, reason in self.skipped.items()]
        return "\n".join(lines + [f"note: {note}" for note in self._all_notes])


@lru_cache(maxsize=8)
def _probe(cols: int) -> Tensor:
    return torch.frombuffer(_core.probe_input(cols), dtype=torch.float32).view(cols, -1)


class Fidelity:
    """Adds up over the matrices of a layer."""

    def __init__(self) -> None:
        self._sums: Any = 0

    def add(self, found: Tensor, expected: Tensor) -> None:
        probe = _probe(found.shape[1]).to(found.device)
        for ours, source in zip(found.split(4096), expected.split(4096), strict=True):
            theirs = source.to(ours)
            a, b = (ours @ probe).double(), (theirs @ probe).double()
            norms = [x.norm(dim=1).double().square() for x in (ours - theirs, theirs)]
            self._sums += torch.stack([terms.sum() for terms in (*norms, a * b, a * a, b * b)])

    def figures(self) -> tuple[float, float]:
        """The relative error and the probe's cosine."""
        error, whole, product, found, expected = self._sums.tolist()
        if error == 0:
            return 0.0, 1.0
        return (error / whole) ** 0.5 if whole else 1.0, product / (
            found * expected
        ) ** 0.5 if product else 0.0

"""What `quantize_` did to each layer, and what that cost."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nybble import _core
from nybble._base.modules import pickled


@pickled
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

    def as_value(self) -> _core.LayerReport:
        figures = self.relative_error, self.probe_cosine, self.changed_weights
        return _core.LayerReport(self.name, self.format, self.weights, self.stored_bytes, *figures)


@pickled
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
        described: dict[str, Any] = json.loads(
            _core.describe_reports([x.as_value() for x in self.layers], kept)
        )
        return described | {"notes": self.all_notes}

    def save(self, path: str | os.PathLike[str]) -> None:
        _core.check_is_no_checkpoint_file(os.fspath(path))
        Path(path).write_text(json.dumps(self.as_dict(), indent=2) + "\n")

    @property
    def all_notes(self) -> list[str]:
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
        return "\n".join(map(_core.printable, lines + [f"note: {note}" for note in self.all_notes]))

"""What a calibration has finished, kept on disk. That bounds its memory, and lets a killed run go on.

Each block is a small checkpoint in nybble's own dialect, so it is written in one step and has checksums. It
lies in a folder that is named after all that decides its contents, so no other run can take it for its own.
"""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from nybble import _core
from nybble._base.terminal import say
from nybble._core import Error, Layer, Recipe
from nybble._files.saved import separate_layers
from nybble._files.source import Source
from nybble._layers.dense_experts import DenseExperts
from nybble._layers.experts import ROLES, Experts
from nybble._layers.input_mode import InputMode, as_tuple
from nybble._layers.linear import Linear
from nybble._ops.weight import moved
from nybble._quantize.packing import Outcome, Packed
from nybble._quantize.report import LayerReport
from nybble._quantize.stages import Call

_CHANGED = ".changed"  # Without this ending, a bias would be taken for part of its layer.


class Stored(NamedTuple):
    """A packed module as a checkpoint's layers. Experts have one for each of their matrices."""

    layers: list[Layer]
    report: LayerReport

    @staticmethod
    def of(name: str, packed: Packed) -> "Stored":
        if isinstance(module := packed.module, Linear):
            return Stored([module.as_stored(name)], packed.report)
        return Stored(separate_layers(module, _expert_names(name, module))[0], packed.report)


def _expert_names(name: str, experts: Experts) -> list[list[str]]:
    return [[f"{name}.{expert}.{role}" for expert in range(experts.num_experts)] for role in ROLES]


def _write(path: Path, layers: list[Layer], plain: dict[str, Tensor]) -> None:
    from safetensors.torch import save_file

    with closing(_core.ScratchFolder(str(path))) as scratch:
        save_file(plain, os.path.join(scratch.path, "model.safetensors"))
        _core.save(scratch.path, layers, {}, "{}", str(path), sys.maxsize, "nybble")


def _opened(path: Path) -> _core.Checkpoint | None:
    if not path.exists():
        return None
    try:
        (checkpoint := _core.Checkpoint(str(path))).check_sums()
    except Error as error:
        say(f"this is damaged, and is made again: {error}")
        shutil.rmtree(path)
        return None
    return checkpoint


def _digest(*parts: object) -> str:
    digest = hashlib.sha256()
    for leaf in tree_leaves(parts):
        if isinstance(leaf, Tensor):
            digest.update(leaf.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        digest.update(repr((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf).encode())
    return digest.hexdigest()[:32]


def _settings_of(recipe: Recipe) -> tuple[object, ...]:
    fields = (name for name, field in vars(Recipe).items() if isinstance(field, property))
    return tuple(getattr(recipe, name) for name in sorted(fields))


class Journal:
    """The source counts as the same as long as its files have their paths, sizes and times."""

    def __init__(self, folder: str, source: Source, device: str) -> None:
        files = sorted(
            {*source.checkpoint.weight_map().values(), os.path.join(source.checkpoint.folder, "config.json")}
        )
        stamps = [(os.path.realpath(file), (s := os.stat(file)).st_size, s.st_mtime_ns) for file in files]
        self._run = (
            _core.version,
            torch.__version__,
            device,
            source.checkpoint.dialect,
            source.nibbles,
            stamps,
        )
        self._root = self._blocks = Path(folder)
        self.modules: dict[str, Stored] = {}  # Of the blocks that have been kept or recalled.
        self.files: list[_core.Checkpoint] = []

    def text(self, settings: object, sample: Callable[[], list[Tensor]]) -> list[Tensor]:
        """Windows of one length, which are sampled only once."""
        path = self._root / f"text-{_digest(self._run, settings)}.json"
        with suppress(OSError, ValueError):  # It is absent, or was cut off.
            return list(torch.tensor(json.loads(path.read_text())))
        windows = sample()
        self._root.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps([window.tolist() for window in windows]))
        return windows

    def begin(self, recipes: Mapping[str, Recipe], samples: list[Call]) -> None:
        settings = [(name, _settings_of(recipe)) for name, recipe in recipes.items()]
        self._blocks = self._root / _digest(self._run, settings, samples)
        if done := len(list(self._blocks.glob("[!.]*"))):
            say(f"resuming: {done} blocks are in {self._root}")
        else:
            say(f"finished blocks are kept in {self._root}, from where the same command resumes")

    def keep(self, block: str, outcome: Outcome) -> None:
        layers = [layer for item in outcome.layers.items() for layer in Stored.of(*item).layers]
        modules = {
            name: {"report": asdict(report), "mode": module.input_mode[:2]}
            for name, (module, report) in outcome.layers.items()
        }
        note = json.dumps({"modules": modules, "uncalibrated": outcome.uncalibrated})
        plain = {name + _CHANGED: value.cpu() for name, value in outcome.changed.items()}
        plain["note"] = torch.frombuffer(bytearray(note.encode()), dtype=torch.uint8)
        _write(path := self._blocks / block, layers, plain)
        self._adopt(_core.Checkpoint(str(path)), outcome)

    def recall(self, block: str, model: nn.Module) -> Outcome | None:
        """The block's outcome as it was kept, if it was."""
        if (checkpoint := _opened(self._blocks / block)) is None:
            return None
        plain, layers = checkpoint.plain, {layer.module: layer for layer in checkpoint.layers}
        note = json.loads(plain.pop("note").read().numpy().tobytes())
        outcome = Outcome(uncalibrated=note["uncalibrated"])
        for key, stored in plain.items():
            name = key.removesuffix(_CHANGED)
            outcome.changed[name] = stored.read().to(model.get_parameter(name).device)
        for name, entry in note["modules"].items():
            report = LayerReport(**entry["report"])
            module = _rebuilt(name, model.get_submodule(name), layers, report.format, *entry["mode"])
            outcome.layers[name] = Packed(module, report)
        self._adopt(checkpoint, outcome)
        return outcome

    def _adopt(self, checkpoint: _core.Checkpoint, outcome: Outcome) -> None:
        stored = {name: Stored([], packed.report) for name, packed in outcome.layers.items()}
        for layer in checkpoint.layers:
            stored[layer.module if layer.module in stored else layer.module.rsplit(".", 2)[0]].layers.append(
                layer
            )
        self.modules |= stored
        self.files.append(checkpoint)
        checkpoint.release_pages()


def _rebuilt(
    name: str, old: nn.Module, layers: Mapping[str, Layer], format: str, mode: str, exact_tokens: int
) -> Linear | Experts:
    def input_mode(matrices: list[Layer]) -> InputMode:
        return InputMode(mode, exact_tokens, [as_tuple(layer.activations()) for layer in matrices])

    if isinstance(old, nn.Linear):
        layer = layers[name]
        extras = {part: stored.read() for part, stored in layer.extras.items()}
        return Linear.from_weight(
            moved(layer.weight(), old.weight.device), old.weight.dtype, input_mode([layer]), extras
        )
    dense = DenseExperts(old)
    experts, device = Experts.like(dense, format), dense.weights[0].device
    experts.allocate(device, dense.biases)
    roles = [[layers[key] for key in names] for names in _expert_names(name, experts)[-len(experts.stacks) :]]
    for expert, parts in enumerate(zip(*roles, strict=True)):
        experts.put(expert, [part.weight() for part in parts])
    experts.set_input_mode(input_mode(roles[0] + roles[-2] + roles[-1]))
    return experts

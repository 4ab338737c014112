"""A checkpoint as vLLM's loader gets it.

Models rename, merge, split and reorder rows as they load. So that all of that holds for a packed weight, it
goes through the loader as a stand-in of its shape, in which each row is filled with a number of its own. The
numbers that reach a layer say which rows to read.
"""

import json
import logging
import os
from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_world_group
from vllm.model_executor.models.utils import is_pp_missing_parameter

from nybble import _core
from nybble._base import hub
from nybble._core import Error
from nybble._files.on_disk import OnDisk
from nybble._files.shards import Stored, sizes_of
from nybble._files.source import Source
from nybble._vllm.settings import Options

RELOADED = "expected packed weights to be loaded once, found a second time; restart the engine instead"


def _is_not_of_a_stand_in(record: logging.LogRecord) -> bool:
    return "torch.int32 into parameter" not in record.getMessage()


def _weight_name(stored: Stored) -> str:
    return f"{stored.module}.weight" if isinstance(stored, _core.Layer) else stored.name


class Contents:
    def __init__(
        self, model: str, revision: str | None, cache: str | None, options: Options, mapper: Any
    ) -> None:
        path = model if os.path.exists(model) else hub.resolve(model, revision=revision, cache_dir=cache)
        checks = get_world_group().local_rank == 0  # That reads whole files, so one rank does it for all.
        self.source = source = Source(
            path, options.activations, exact_tokens=options.exact_tokens, checks_sums=checks
        )
        if checks:
            source.checkpoint.check_plain_values()
        if not source.layers:
            raise Error(f"{model}: expected a quantised checkpoint, found a plain one; see `nybble quantize`")
        self._mapper = mapper
        self._cache_scales: dict[str, float] = json.loads(source.checkpoint.settings).get("kv_scales", {})
        self.has_cache_scales = bool(self._cache_scales)
        # By vLLM's name for a block's experts: the checkpoint's name, and their layers.
        self.experts: dict[str, tuple[str, list[_core.Layer]]] = {}
        for layer in source.layers:
            if owner := layer.owner:
                theirs = self._renamed(f"{owner}.0").rpartition(".")[0]
                _, layers = self.experts.setdefault(theirs, (owner, []))
                layers.append(layer)

        plain = [
            tensor
            for name, tensor in source.plain.items()
            if len(tensor.shape) == 2 and name.endswith("weight")
        ]
        self._matrices: list[Stored] = [*(layer for layer in source.layers if not layer.experts), *plain]
        self._by_name = {self._renamed(_weight_name(stored)): stored for stored in self._matrices}
        self._firsts = list(accumulate((sizes_of(stored)[0] for stored in self._matrices), initial=1))
        self._sent: set[str] = set()
        self._arrived: set[str] = set()

    def parts(self, modules: list[str]) -> list[Stored]:
        """The weights of vLLM's modules, if any of them is packed."""
        found = [self._by_name[name] for module in modules if (name := f"{module}.weight") in self._by_name]
        return found if any(isinstance(stored, _core.Layer) for stored in found) else []

    def take_cache_scales(self, prefix: str) -> dict[str, float]:
        """Those of an attention layer, by the name of its parameter. The loader gets any that are left."""
        owners = {name: self._renamed(f"{name}_scale").rpartition(".")[0] for name in self._cache_scales}
        own = [name for name, owner in owners.items() if prefix.startswith(f"{owner}.")]
        return {f"{name[-1]}_scale": self._cache_scales.pop(name) for name in own}

    def for_loader(
        self,
        model: nn.Module,
        taken: list[Stored],
        in_experts: set[str],
        lacks_experts: bool,
        dtype: torch.dtype,
    ) -> Iterator[tuple[str, Tensor]]:
        """Our linear layers read `taken` themselves, and our experts the modules `in_experts`.

        Other stacks of experts belong to a drafter or its target, unless the model `lacks_experts`.
        """
        source, names = self.source, {_weight_name(stored) for stored in taken}
        firsts = {
            _weight_name(stored): first for stored, first in zip(self._matrices, self._firsts, strict=False)
        }
        expanded: dict[str, None] = {}
        logging.getLogger("vllm.model_executor.models.utils").addFilter(_is_not_of_a_stand_in)

        def stand_in(stored: Stored) -> Tensor:
            (rows, cols), first = sizes_of(stored), firsts[_weight_name(stored)]
            self._sent.add(_weight_name(stored))
            return torch.arange(first, first + rows, dtype=torch.int32, device="cpu")[:, None].expand(
                rows, cols
            )

        def expand(layer: _core.Layer) -> Tensor:
            expanded[layer.module] = None
            return self._dense(layer).to(dtype)

        def unread(layer: _core.Layer) -> Tensor:
            """Most that come here are dropped: a drafter gets all of its target's layers."""
            outline = torch.empty(*sizes_of(layer), dtype=dtype, device="meta")
            return OnDisk.like(outline, torch.device("cpu"), partial(expand, layer))

        stack_biases = {f"{layer.module}_bias" for layer in source.layers if layer.experts}
        for name, tensor in source.plain.items():
            if name not in stack_biases:
                yield name, stand_in(tensor) if name in names else source.mapped(tensor)
        for name, scale in self._cache_scales.items():
            yield f"{name}_scale", torch.tensor(scale, dtype=torch.float32, device="cpu")
        for layer in source.layers:
            name = _weight_name(layer)
            if layer.module in in_experts or is_pp_missing_parameter(self._renamed(name), model):
                continue
            if layer.experts and lacks_experts:
                raise Error(
                    f"{layer.module}: expected experts of this name in {type(model).__name__}, found none"
                )
            if layer.experts:
                continue
            weight = stand_in(layer) if name in names else unread(layer)
            yield name, weight.T if layer.is_transposed else weight
            if layer.bias is not None:
                yield f"{layer.module}.bias", source.read(layer.bias)
        if expanded:
            source.warn(
                f"vLLM has no packed layer for these, so they are expanded: {_core.some_of(list(expanded))}"
            )

    def received(self, numbers: Tensor) -> None:
        self._arrived.update(_weight_name(stored) for stored, _ in self.rows_of(numbers))

    def check_arrivals(self) -> None:
        """A stand-in that went anywhere else would be taken for a weight."""
        if lost := sorted(self._sent - self._arrived):
            raise Error(f"expected vLLM to load these into packed layers, found not: {_core.some_of(lost)}")

    def rows_of(self, numbers: Tensor) -> list[tuple[Stored, Tensor]]:
        runs = []
        for index, run in groupby(numbers.tolist(), lambda number: bisect_right(self._firsts, number) - 1):
            if not 0 <= index < len(self._matrices):
                raise Error("expected vLLM's default loader to fill every row, found some that it did not")
            runs.append((self._matrices[index], torch.tensor(list(run), device="cpu") - self._firsts[index]))
        return runs

    def _renamed(self, name: str) -> str:
        return name if self._mapper is None else next(iter(self._mapper.apply_list([name])), name)

    def _dense(self, layer: _core.Layer) -> Tensor:
        if layer.bias is not None and layer.output_block:
            raise Error(
                f"{layer.module}: expected a packed layer in vLLM for a bias under an output transform"
            )
        return layer.dense()

"""Random packed weights for `--load-format dummy`, where there may be no file but the config."""

import copy
import json
import re
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from nybble._core import Error
from nybble._files.shards import Shard
from nybble._layers.experts import Experts
from nybble._layers.linear import Linear
from nybble._vllm.experts import ExpertsMethod, gating_of, is_gated, local_experts
from nybble._vllm.linear import LinearMethod
from nybble._vllm.settings import Options

_DEVIATION = 0.002  # Small, as vLLM's own dummy weights are.
_FORMATS = {  # By the first of these that the config has.
    "nvfp4": "nvfp4",
    "mxfp4": "mxfp4",
    "mxfp8": "mxfp8",
    '"weight_block_size": [': "fp8_block",
    '"block"': "fp8_block",
    "fp8": "fp8",
    "float-quantized": "fp8",
}


class Draws:
    """Which layers a `quantization_config` packs, and in what format. Layers of one shape are copies."""

    def __init__(self, config: dict[str, Any], options: Options) -> None:
        text = json.dumps(config, default=str).lower()
        if not (formats := [format for sign, format in _FORMATS.items() if sign in text]):
            raise Error(f"expected a quantization_config that names a format for dummy weights, found {text}")
        self.format, self._made = formats[0], dict[Any, Any]()
        self.options: Any = {} if options.activations == "checkpoint" else options._asdict()
        keys = ("ignore", "exclude", "exclude_modules", "modules_to_not_convert", "ignored_layers")
        self._plain = [pattern for key in keys for pattern in config.get(key) or ()]

    def packs(self, module: str) -> bool:
        names = module, module.replace(".attn.", ".self_attn.")  # vLLM renames gpt-oss's attention.
        return not any(
            re.match(pattern[3:], name)
            if pattern.startswith("re:")
            else fnmatchcase(f"{name}.", f"{pattern}.*")
            for pattern in self._plain
            for name in names
        )

    def copy_of(self, key: Any, make: Any) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return copy.deepcopy(self._made[key])


class DummyLinear(LinearMethod):
    def __init__(self, draws: Draws) -> None:
        self._draws = draws

    def _read(self, layer: Any) -> Shard:
        like, has_bias = layer.weight, layer.bias is not None

        def drawn(rows: int) -> Linear:
            plain = nn.Linear(self._cols, rows, has_bias, like.device, like.dtype)
            nn.init.normal_(plain.weight, std=_DEVIATION)
            return Linear.from_float(plain, self._draws.format, **self._draws.options)

        keys = [(rows, self._cols, has_bias) for rows in self._rows]
        return Shard([self._draws.copy_of(key, lambda key=key: drawn(key[0])) for key in keys], like.dtype)


class DummyExperts(ExpertsMethod):
    def __init__(self, moe: Any, draws: Draws) -> None:
        super().__init__(moe)
        self._draws = draws

    def _read(self, layer: Any) -> Experts:
        own, hidden = local_experts(layer), self.moe.hidden_dim
        inner = -(-self.moe.intermediate_size // self.moe.tp_size // 32) * 32  # Whole blocks of scales.

        def drawn(*shape: int) -> torch.Tensor:
            return self._like.new_empty(len(own), *shape).normal_(std=_DEVIATION)

        def make() -> Experts:
            return Experts.from_weights(
                drawn(inner, hidden) if is_gated(layer) else None,
                drawn(inner, hidden),
                drawn(hidden, inner),
                [drawn(inner), drawn(inner), drawn(hidden)] if self.moe.has_bias else None,
                format=self._draws.format,
                gating=gating_of(layer),
                first_expert=own.start,
                **self._draws.options,
            )

        return self._draws.copy_of((own, hidden, inner), make)  # type: ignore[no-any-return]

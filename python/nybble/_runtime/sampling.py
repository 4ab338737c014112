"""Transformers' generation settings, and choosing tokens by them with operations that a graph can capture."""

import copy
from typing import Any

import torch
from torch import Tensor

from nybble._core import Error

_HONOURED = {
    *("max_new_tokens", "max_length", "eos_token_id", "pad_token_id"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
}
_WITHOUT_EFFECT = {
    "bos_token_id",
    "use_cache",
    "cache_implementation",
    "compile_config",
    "disable_compile",
    "transformers_version",
}


class Settings:
    """The model's generation config with a call's arguments over it. Raises for one that it cannot follow."""

    def __init__(self, model: Any, arguments: dict[str, Any], prompt_tokens: int) -> None:
        config = copy.deepcopy(model.generation_config)
        if unknown := config.update(**arguments):
            raise Error(f"it has no setting {', '.join(unknown)}")
        defaults = config._get_default_generation_params()
        given = {name: value for name, value in vars(config).items() if value is not None and name[0] != "_"}
        for name, value in given.items():
            if name not in _HONOURED | _WITHOUT_EFFECT and value is not False and value != defaults.get(name):
                raise Error(f"it has no setting {name}")
        # An argument of None turns a default off.
        values = defaults | given | {name: None for name, value in arguments.items() if value is None}
        self.new_tokens: int = given.get(
            "max_new_tokens",
            given["max_length"] - prompt_tokens if "max_length" in given else defaults["max_length"],
        )
        stops = given.get("eos_token_id", [])
        self.stops: list[int] = torch.as_tensor(stops).flatten().tolist()
        self.pad = int(given.get("pad_token_id", self.stops[0] if self.stops else -1))
        self.samples, self.top_k = bool(values["do_sample"]), values["top_k"] or 0
        self.temperature, self.top_p, self.penalty = (
            1.0 if values[name] is None else values[name]
            for name in ("temperature", "top_p", "repetition_penalty")
        )
        self.min_p = values.get("min_p") or 0.0
        sampling_is_valid = (
            self.temperature > 0 and self.top_k >= 0 and 0 <= self.top_p <= 1 and 0 <= self.min_p <= 1
        )
        if self.new_tokens < 1 or self.penalty <= 0 or (self.samples and not sampling_is_valid):
            raise Error("a setting is out of its range")


class Chooser:
    def __init__(self, settings: Settings, input_ids: Tensor, vocabulary: int) -> None:
        self._settings, self._seen = settings, None
        if settings.penalty != 1:
            self._seen = input_ids.new_zeros(len(input_ids), vocabulary, dtype=torch.bool).scatter_(
                1, input_ids, True
            )

    def __call__(self, logits: Tensor) -> Tensor:
        if self._seen is not None:
            logits, penalty = logits.float(), self._settings.penalty
            logits = logits.where(~self._seen, torch.where(logits < 0, logits * penalty, logits / penalty))
        tokens = self._sample(logits) if self._settings.samples else logits.argmax(-1)
        if self._seen is not None:
            self._seen.scatter_(1, tokens[:, None], True)
        return tokens

    def _sample(self, logits: Tensor) -> Tensor:
        s, order = self._settings, None
        if 0 < s.top_k < logits.shape[1]:
            logits, order = logits.topk(s.top_k)
        elif s.top_p < 1:
            logits, order = logits.sort(descending=True)
        shares = (logits.float() / s.temperature).softmax(-1)
        if s.top_p < 1:
            shares[:, 1:] *= shares.cumsum(-1)[:, :-1] < s.top_p
        if s.min_p > 0:
            shares *= shares >= s.min_p * shares.amax(-1, keepdim=True)
        # The first of exponential clocks to ring, each at the rate of its share.
        winners = (shares / torch.empty_like(shares).exponential_().clamp_(min=1e-30)).argmax(
            -1, keepdim=True
        )
        return (winners if order is None else order.gather(1, winners))[:, 0]

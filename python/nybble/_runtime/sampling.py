"""Transformers' generation settings, and choosing tokens by them with operations that a graph can capture."""

import copy
from typing import Any

import torch
from torch import Tensor

from nybble import _core
from nybble._ops.dispatcher import as_rows
from nybble._runtime.replay import generator_lock

Step = tuple[list[int], list[float]]  # Each sequence's token, and the score with which it won.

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
    """The model's generation config with a call's arguments over it."""

    def __init__(self, model: Any, arguments: dict[str, Any], prompt_tokens: int) -> None:
        arguments = dict(arguments)
        config = copy.deepcopy(arguments.pop("generation_config", None) or model.generation_config)
        vars(config).update(
            {k: v for k, v in vars(model.generation_config).items() if vars(config).get(k) is None}
        )
        unknown = [name for name, value in config.update(**arguments).items() if value is not None]
        defaults = config._get_default_generation_params()
        given = {name: value for name, value in vars(config).items() if value is not None and name[0] != "_"}
        self._unknown = unknown + [
            name
            for name, value in given.items()
            if name not in _HONOURED | _WITHOUT_EFFECT and value is not False and value != defaults.get(name)
        ]
        # An argument of None turns a default off.
        values = defaults | given | {name: None for name, value in arguments.items() if value is None}
        by_default = prompt_tokens + defaults["max_length"]
        by_default = min(
            by_default, getattr(model.config.get_text_config(), "max_position_embeddings", by_default)
        )
        self.new_tokens: int = given.get(
            "max_new_tokens", given.get("max_length", by_default) - prompt_tokens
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

    @property
    def choice(self) -> tuple[object, ...]:
        """All that a Sampler's work depends on."""
        return self.samples, self.top_k, self.temperature, self.top_p, self.min_p, self.penalty

    @property
    def why_unsupported(self) -> str:
        if self._unknown:
            return f"it has no setting {', '.join(self._unknown)}"
        can_sample = (
            self.temperature > 0 and self.top_k >= 0 and 0 <= self.top_p <= 1 and 0 <= self.min_p <= 1
        )
        in_range = self.new_tokens >= 1 and self.penalty > 0 and (can_sample or not self.samples)
        return "" if in_range else "a setting is out of its range"


class Sampler:
    """Writes each sequence's token into `tokens`, and the score with which it won into `scores`, which shows
    a NaN among the logits.

    Both are views of `outbox`, so that one copy takes them to the host.
    """

    def __init__(self, settings: Settings, like: Tensor) -> None:
        """`like` has the shape, type and device of the logits."""
        self._settings = settings
        self._seen = torch.empty_like(like, dtype=torch.bool) if settings.penalty != 1 else None
        self._count, self._scratch = len(like), like.new_zeros(len(like), 2, dtype=torch.int64)
        self.outbox = like.new_empty(self._count * (8 + 4), dtype=torch.uint8)
        self.tokens, self.scores = self._opened(self.outbox)

    def begin(self, input_ids: Tensor, logits: Tensor) -> None:
        """Chooses the first tokens after a prompt."""
        if self._seen is not None:
            self._seen.zero_().scatter_(1, input_ids.to(logits.device, torch.int64), True)
        with generator_lock:
            self.choose(logits)

    def read(self, outbox: Tensor) -> Step:
        tokens, scores = self._opened(outbox)
        return tokens.tolist(), scores.tolist()

    def _opened(self, outbox: Tensor) -> tuple[Tensor, Tensor]:
        return outbox[: 8 * self._count].view(torch.int64), outbox[8 * self._count :].view(torch.float32)

    def choose(self, logits: Tensor) -> None:
        if self._seen is not None:
            logits, penalty = logits.float(), self._settings.penalty
            logits = logits.where(~self._seen, torch.where(logits < 0, logits * penalty, logits / penalty))
        scores, order = self._sample(logits) if self._settings.samples else (logits, None)
        _core.argmax(as_rows(scores), self.tokens, self.scores, self._scratch)
        if order is not None:
            self.tokens.copy_(order.gather(1, self.tokens[:, None])[:, 0])
        if self._seen is not None:
            self._seen.scatter_(1, self.tokens[:, None], True)

    def _sample(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """Scores whose largest is a draw, and their tokens unless they are in the vocabulary's order."""
        s, order = self._settings, None
        if 0 < s.top_k < logits.shape[1]:
            logits, order = logits.topk(s.top_k)
        elif s.top_p < 1:
            logits, order = logits.sort(descending=True)
        probabilities = (logits.float() / s.temperature).softmax(-1)
        if s.top_p < 1:
            probabilities[:, 1:] *= probabilities.cumsum(-1)[:, :-1] < s.top_p
        if s.min_p > 0:
            probabilities *= probabilities >= s.min_p * probabilities.amax(-1, keepdim=True)
        # argmax(p / Exp(1)) is a draw from p, and needs no wait for the GPU.
        return probabilities / torch.empty_like(probabilities).exponential_().clamp_(min=1e-30), order

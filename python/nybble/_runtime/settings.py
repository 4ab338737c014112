"""Transformers' generation settings, as far as the fused decoder follows them."""

import copy
from typing import Any, Literal, NamedTuple

import torch

MAX_DRAFT = 15  # With the token before it, that is as many rows as the decode kernels take.
MAX_NGRAM = 16

_NGRAM = 8  # Transformers' default is 2, but a longer match is a surer one, and costs no more here.
_MTP_TOKENS = 3  # Each costs the hybrid models that have such a block a copy of their state.
_HONOURED = {
    *("max_new_tokens", "max_length", "eos_token_id", "pad_token_id"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size", "use_mtp", "num_assistant_tokens"),
}
_WITHOUT_EFFECT = {
    *("bos_token_id", "use_cache", "cache_implementation", "compile_config", "disable_compile"),
    *("num_assistant_tokens_schedule", "assistant_confidence_threshold", "transformers_version"),
}


class Drafting(NamedTuple):
    source: Literal["lookup", "mtp", "assistant"]
    max_tokens: int
    ngram: int = _NGRAM


def _drafting(given: dict[str, Any], assistant: Any) -> Drafting | None:
    """The order of precedence is that of Transformers."""
    if "prompt_lookup_num_tokens" in given:
        ngram = min(given.get("max_matching_ngram_size") or _NGRAM, MAX_NGRAM)
        return Drafting("lookup", min(given["prompt_lookup_num_tokens"], MAX_DRAFT), ngram)
    if given.get("use_mtp"):
        return Drafting("mtp", min(given.get("num_assistant_tokens", _MTP_TOKENS), MAX_DRAFT))
    if assistant is None:
        return None
    own = getattr(getattr(assistant, "generation_config", None), "num_assistant_tokens", None)
    return Drafting("assistant", min(given.get("num_assistant_tokens", own or MAX_DRAFT), MAX_DRAFT))


class Settings:
    """The model's generation config with a call's arguments over it. It holds no model."""

    cache_dtype = "auto"

    def __init__(self, model: Any, arguments: dict[str, Any], prompt_tokens: int) -> None:
        arguments = dict(arguments)
        assistant = arguments.pop("assistant_model", None)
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
        self.drafting = _drafting({k: v for k, v in given.items() if values[k] is not None}, assistant)

    @property
    def max_draft(self) -> int:
        return self.drafting.max_tokens if self.drafting else 0

    @property
    def rollback(self) -> int:
        """How far a step may run past the last token that is kept: a draft, after a sequence has ended."""
        return self.max_draft + 1 if self.drafting else 0

    @property
    def choice(self) -> tuple[object, ...]:
        """All that a step's work depends on."""
        return self.samples, self.top_k, self.temperature, self.top_p, self.min_p, self.penalty, self.drafting

    @property
    def why_unsupported(self) -> str:
        if self._unknown:
            return f"it has no setting {', '.join(self._unknown)}"
        can_sample = (
            self.temperature > 0 and self.top_k >= 0 and 0 <= self.top_p <= 1 and 0 <= self.min_p <= 1
        )
        in_range = self.new_tokens >= 1 and self.penalty > 0 and (can_sample or not self.samples)
        if self.drafting:
            in_range = in_range and self.max_draft >= 1 and self.drafting.ngram >= 1
        return "" if in_range else "a setting is out of its range"

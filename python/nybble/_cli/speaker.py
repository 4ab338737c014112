"""A model that answers on stdout, and remembers the conversation."""

import gc
import os
import re
import time
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from nybble._base import hub
from nybble._base.terminal import say
from nybble._cli.device import choose_device
from nybble._core import Error, printable
from nybble._hf.load import from_pretrained
from nybble._measure.conversations import Encoder, Message
from nybble._runtime.cache import Cache
from nybble._runtime.generate import generate

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_LOOKUP_TOKENS = 11


class Cost(NamedTuple):
    prompt_tokens: int
    reused: int
    times: list[float]  # The prompt's, then each new token's.

    def __str__(self) -> str:
        start, first, *later = self.times
        cached = f" ({self.reused} cached)" if self.reused else ""
        speed = f", then {len(later) / (later[-1] - first):.1f} tokens/s" if later else ""
        counts = f"{self.prompt_tokens} tokens in{cached}, {1 + len(later)} out"
        return f"{counts}: the first after {first - start:.2f} s{speed}"


class _Streamer(transformers.TextStreamer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []
        self.text = ""

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        super().on_finalized_text(re.sub(r"[^\n\t]+", lambda run: printable(run[0]), text), stream_end)


def _load(source: str, revision: str | None, options: Namespace) -> Any:
    transformers.logging.disable_progress_bar()
    folder, device = hub.resolve(source, revision=revision), choose_device(options.device)
    settings = {
        "device_map": device,
        "activations": options.activations,
        "trust_remote_code": options.trust_remote_code,
    }
    model = from_pretrained(folder, **settings)
    if not model.can_generate():
        raise Error(f"{source}: expected a model that generates text, found {type(model).__name__}")
    if device == "cuda" and model.dtype == torch.float32:
        say("activations are bfloat16: the GPU kernels take no float32")
        del model
        gc.collect()
        model = from_pretrained(folder, dtype=torch.bfloat16, **settings)
    return model


def _sampling(options: Namespace, greedy: bool) -> dict[str, Any]:
    """With no option, `greedy` says whether to set aside the model's own settings."""
    given = {name: value for name in _SAMPLING if (value := getattr(options, name)) is not None}
    if given.get("temperature") == 0 or (greedy and not given):
        given = {"do_sample": False}
    elif given:
        given["do_sample"] = True
    if options.repetition_penalty is not None:
        given["repetition_penalty"] = options.repetition_penalty
    return given


def _speculation(options: Namespace) -> dict[str, Any]:
    if options.assistant is not None:
        return {"assistant_model": _load(options.assistant, None, options)}
    if options.prompt_lookup:
        return {"prompt_lookup_num_tokens": _LOOKUP_TOKENS}
    return {"use_mtp": True} if options.mtp else {}


def _context_of(config: Any) -> int:
    """Zero if it states none. Those who turn YaRN on often leave max_position_embeddings as it was."""
    text = config.get_text_config()
    stated = 0 if config.is_encoder_decoder else getattr(text, "max_position_embeddings", None) or 0
    rope = getattr(text, "rope_parameters", None) or {}
    return max(stated, int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", stated)))


class Speaker:
    def __init__(self, options: Namespace, greedy: bool) -> None:
        self.model = _load(options.source, options.revision, options)
        self._encoder = Encoder(self.model, Path(), is_prompt=True)
        self._settings = _sampling(options, greedy) | _speculation(options)
        self._settings["kv_cache_dtype"] = options.kv_cache_dtype
        self._max_new_tokens = options.max_new_tokens
        self._opening = [] if options.system is None else [{"role": "system", "content": options.system}]
        self._messages: list[Message] = list(self._opening)
        self._cache = None if greedy else Cache()
        if options.seed is not None:
            torch.manual_seed(options.seed)

    @property
    def has_template(self) -> bool:
        return self._encoder.has_template

    def open_image(self, path: str) -> Any:
        if not hasattr(self.model.config, "vision_config"):
            raise Error(f"expected a model that takes images, found a {type(self.model).__name__}")
        return self._encoder.image(os.path.expanduser(path))

    def forget(self) -> None:
        self._messages = list(self._opening)

    def reply(self, text: str, images: list[Any]) -> Cost:
        """After an error the conversation is as it was."""
        parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
        messages = [*self._messages, {"role": "user", "content": parts}]
        inputs = self._encoder(messages)
        cost, said = self._run(inputs if isinstance(inputs, dict) else {"input_ids": torch.tensor([inputs])})
        self._messages = [*messages, {"role": "assistant", "content": [{"type": "text", "text": said}]}]
        return cost

    def continue_text(self, text: str) -> Cost:
        return self._run({"input_ids": self._encoder.tokenizer(text, return_tensors="pt").input_ids})[0]

    def _run(self, inputs: dict[str, Tensor]) -> tuple[Cost, str]:
        model, tokens, new_tokens = self.model, inputs["input_ids"].shape[1], self._max_new_tokens
        if tokens == 0:
            raise Error("expected a prompt of at least one token, found none")
        if longest := _context_of(model.config):
            if tokens >= longest:
                raise Error(f"expected fewer than {longest} tokens, the model's context, found {tokens}")
            new_tokens = min(new_tokens, longest - tokens)
        inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
        placed: dict[str, Any] = {
            name: one.to(model.device, model.dtype if one.is_floating_point() else None)
            for name, one in inputs.items()
        }
        streamer = _Streamer(self._encoder.tokenizer)
        generate(
            model, **placed, **self._settings, max_new_tokens=new_tokens, streamer=streamer, cache=self._cache
        )
        gc.collect(0)  # The command collects rarely by itself, and a turn's garbage may hold tensors.
        if len(streamer.times) > new_tokens < self._max_new_tokens:
            say(f"the model's context of {longest} tokens is full")
        return Cost(tokens, self._cache.reused if self._cache else 0, streamer.times), streamer.text

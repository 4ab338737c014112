"""`nybble generate`: the answer goes to stdout, and what it cost to stderr."""

import re
import time
from typing import Any

import torch
import transformers

from nybble._base import hub
from nybble._base.terminal import say
from nybble._cli.device import choose_device
from nybble._core import Error, printable
from nybble._hf.folder import tokenizer_of
from nybble._hf.load import from_pretrained
from nybble._layers.experts import Experts
from nybble._layers.linear import Linear
from nybble._runtime.generate import generate


class _TimedStreamer(transformers.TextStreamer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []  # The prompt's, then each new token's.

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(re.sub(r"[^\n\t]+", lambda run: printable(run[0]), text), stream_end)


def answer(
    source: str, revision: str | None, prompt: str, device: str, max_new_tokens: int, raw: bool
) -> None:
    transformers.logging.disable_progress_bar()
    folder, device = hub.resolve(source, revision=revision), choose_device(device)
    model = from_pretrained(folder, device_map=device)
    if not model.can_generate():
        raise Error(f"{source}: expected a model that generates text, found {type(model).__name__}")
    if device == "cuda" and model.dtype == torch.float32:
        say("activations are bfloat16: the GPU kernels take no float32")
        model = from_pretrained(folder, device_map=device, dtype=torch.bfloat16)

    tokenizer = tokenizer_of(model)
    if tokenizer.chat_template and not raw:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    prompt_tokens = inputs["input_ids"].shape[1]
    if prompt_tokens == 0:
        raise Error("expected a prompt of at least one token, found none")
    streamer = _TimedStreamer(tokenizer)
    generate(model, **inputs.to(device), max_new_tokens=max_new_tokens, do_sample=False, streamer=streamer)

    start, first, *later = streamer.times
    speed = f", then {len(later) / (later[-1] - first):.1f} tokens/s" if later else ""
    layers = [module for module in model.modules() if isinstance(module, Linear | Experts)]
    say("")
    say(f"{len(layers)} packed layers; {model.get_memory_footprint() / 1e6:.1f} MB of weights on {device}")
    say(f"{prompt_tokens} tokens in, {1 + len(later)} out: the first after {first - start:.2f} s{speed}")
    if linear := next((layer for layer in layers if isinstance(layer, Linear)), None):
        x = torch.empty(prompt_tokens, linear.in_features, dtype=model.dtype, device=device)
        say(f"kernels: {linear.kernel_for(x)} (prompt), {linear.kernel_for(x[:1])} (decode)")

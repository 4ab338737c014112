"""`nybble generate` and `nybble chat`: answers go to stdout, and what they cost to stderr."""

import io
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress

import torch

from nybble._base.terminal import say
from nybble._cli.speaker import Speaker
from nybble._core import Error
from nybble._layers.experts import Experts
from nybble._layers.linear import Linear

_HELP = "/image FILE adds an image to your next message, /clear starts anew, and /exit or Ctrl-D ends"


def answer(options: Namespace) -> None:
    speaker = Speaker(options, greedy=True)
    model = speaker.model
    if options.raw or not speaker.has_template:
        if options.system is not None or options.images:
            raise Error("expected a chat template to go with --system and --image, found none in use")
        cost = speaker.continue_text(options.prompt)
    else:
        cost = speaker.reply(options.prompt, [speaker.open_image(path) for path in options.images])

    layers = [module for module in model.modules() if isinstance(module, Linear | Experts)]
    size = model.get_memory_footprint() / 1e6
    say("")
    say(f"{len(layers)} packed layers; {size:.1f} MB of weights on {model.device.type}")
    say(str(cost))
    if linear := next((layer for layer in layers if isinstance(layer, Linear)), None):
        x = torch.empty(cost.prompt_tokens, linear.in_features, dtype=model.dtype, device=model.device)
        say(f"kernels: {linear.kernel_for(x)} (prompt), {linear.kernel_for(x[:1])} (decode)")


def chat(options: Namespace) -> None:
    """In a terminal a mistake ends only its turn, and Ctrl-C only the answer."""
    speaker, in_terminal = Speaker(options, greedy=False), sys.stdin.isatty()
    if not speaker.has_template:
        raise Error(f"{options.source}: expected a chat template, found none; `nybble generate` needs none")
    images = [speaker.open_image(path) for path in options.images]
    for line in _typed_lines() if in_terminal else _piped_lines():
        word, _, rest = line.partition(" ")
        try:
            if line == "/exit":
                return
            if line == "/clear":
                speaker.forget()
                images = []
            elif word == "/image":
                images.append(speaker.open_image(rest.strip()))
            elif line:
                shown, images = images, []
                say(str(speaker.reply(line, shown)))
        except KeyboardInterrupt:
            say("")
            say("stopped; that message is left out of the conversation")
        except Error as error:
            if not in_terminal:
                raise
            say(f"nybble: {error}")


def _piped_lines() -> Iterator[str]:
    try:
        yield from map(str.strip, io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig"))
    except UnicodeDecodeError as error:
        raise Error(f"standard input: expected UTF-8: {error}") from None


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` editing and a history)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    say(_HELP)
    while True:
        try:
            line = input("> ")
        except (EOFError, KeyboardInterrupt):
            return say("")
        yield line.strip()

"""The command's entry point. The library parses and runs the commands that work on files; those that run a
model are Python's.

PyTorch is imported only by those that need it.
"""

import gc
import io
import signal
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from nybble import _core
from nybble._base import hub
from nybble._base.terminal import say
from nybble._cli import arguments

_PYTHON_COMMANDS = ("generate", "chat", "eval", "gguf")
_EXTRAS = {"gguf": "gguf", "PIL": "data", "pyarrow": "data"}  # By a package that each brings.


class _Forgiving(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def main() -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait for the library to return.
    _core.prepare_process()
    # A reader of stderr that has gone must not end the job, whichever library writes there.
    sys.stderr = io.TextIOWrapper(
        _Forgiving(2, "w", closefd=False), errors="backslashreplace", write_through=True
    )
    if sys.argv[1:2] in (["generate"], ["chat"]):
        # Importing PyTorch and Transformers makes a million objects that stay, and searching them for garbage
        # again and again would delay the first word by a second.
        gc.set_threshold(1_000_000)
    return run(sys.argv[1:])


def run(words: Sequence[str]) -> int:
    """Returns 0 on success, 1 for bad input and 2 for bad usage."""
    try:
        return _run_in_python(words) if words and words[0] in _PYTHON_COMMANDS else _run_on_files(words)
    except SystemExit as stop:  # After help or bad usage.
        return 2 if stop.code else 0
    except ModuleNotFoundError as error:
        extra = _EXTRAS.get(error.name or "", "transformers")
        say(f"nybble: this needs {error.name}: `pip install nybble[{extra}]`")
        return 1
    except _core.Error as error:
        say(f"nybble: {error}")
        return 2 if isinstance(error, _core.UsageError) else 1
    except Exception as error:  # Other libraries' errors share no base class, and a traceback is no message.
        say(f"nybble: {type(error).__name__}: {' '.join(str(error).split())}")
        return 1


def _run_in_python(words: Sequence[str]) -> int:
    options = arguments.parser().parse_args(words)
    command = vars(options).pop("command")
    if command == "gguf":
        from nybble._cli.gguf import export

        export(**vars(options))
    elif command == "eval":
        from nybble._cli.evaluate import evaluate

        evaluate(**vars(options))
    else:
        from nybble._cli import generate

        (generate.chat if command == "chat" else generate.answer)(options)
    return 0


def _run_on_files(words: Sequence[str]) -> int:
    if isinstance(command := _core.parse_command(words), int):
        return command
    if command.source:
        command.source = hub.resolve(command.source, revision=command.revision)
    if command.original:
        command.original = hub.resolve(command.original, revision=command.original_revision)
    if command.name != "quantize" or _core.is_pipeline(command.source):
        command.run()
        return 0
    job = _core.Quantization(command)
    if job.is_unchecked and find_spec("transformers"):
        from nybble._hf.preflight import unsupported_layers

        if (found := unsupported_layers(command.source, job.sources, command.trust_remote_code)) is not None:
            job.leave(found)
    if job.needs_pytorch:
        from nybble._cli.prepare import quantize

        quantize(command, job)
    else:
        job.finish({}, [], {}, [], [], [], [])
    return 0

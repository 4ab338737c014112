"""The `nybble` command: the native one, plus hub names, calibration, `generate` and `eval`."""

import signal
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from nybble import _core
from nybble._base import hub as _hub


def _command(name: str, module: str, function: str) -> Callable[..., Any]:
    """It imports PyTorch only when it runs."""

    def run(*arguments: Any) -> Any:
        try:
            return getattr(import_module(module, __package__), function)(*arguments)
        except ModuleNotFoundError as error:
            raise _core.Error(f"{name} needs {error.name}: `pip install nybble[transformers]`") from None

    return run


generate, evaluate = _command("generate", "._answer", "answer"), _command("eval", "._evaluate", "evaluate")
prepare = _command("this way to quantise", "._prepare", "prepare")  # The binding looks it up.


def main() -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait for the C++ to return.
    return _core.run_cli(sys.argv[1:], _hub.resolve, generate, evaluate)

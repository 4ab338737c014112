"""The `nybble` command: the native one, plus hub names and `generate`."""

import signal
import sys

from . import _core, _hub


def _generate(model: str, prompt: str, device: str, max_new_tokens: int, raw: bool) -> None:
    try:
        from ._answer import answer
    except ModuleNotFoundError as error:
        raise _core.Error(f"generate needs {error.name}: `pip install nybble[transformers]`") from None
    answer(model, prompt, device, max_new_tokens, raw)


def main() -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait for the C++ to return.
    return _core.run_cli(sys.argv[1:], _hub.resolve, _generate)

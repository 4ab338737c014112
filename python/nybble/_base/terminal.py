"""Messages and progress, on stderr."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from nybble._core import printable

Item = TypeVar("Item")


def say(text: str, end: str = "\n") -> None:
    """One line, with its control characters escaped. A reader that has gone does not end the job."""
    with suppress(OSError):
        print(printable(text), end=end, file=sys.stderr)


def counted(items: Sequence[Item], phase: str) -> Iterator[Item]:
    """A terminal gets one line that changes; a log gets a line for each fifth."""
    terminal, total = sys.stderr.isatty(), len(items)
    for done, item in enumerate(items):
        if terminal or done == 0 or 5 * done // total > 5 * (done - 1) // total:
            say(f"{phase}: {done + 1} of {total}", end="\r" if terminal else "\n")
        yield item
    if terminal and total:
        say("")

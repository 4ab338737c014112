"""Messages and progress, on stderr."""

import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from nybble._core import printable

Item = TypeVar("Item")
_RECENT = 5  # The time left goes by the latest items, since a resumed job's first ones are quick.


def say(text: str, end: str = "\n") -> None:
    """One line, with its control characters escaped. A reader that has gone does not end the job."""
    with suppress(OSError):
        print(printable(text), end=end, file=sys.stderr)


def _roughly(seconds: float) -> str:
    minutes = round(seconds / 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min" if seconds > 90 else f"{seconds:.0f} s"


def counted(items: Sequence[Item], phase: str) -> Iterator[Item]:
    """A terminal gets one line that changes; a log gets a line for each fifth, and at least one a minute."""
    terminal, total, shown = sys.stderr.isatty(), len(items), 0.0
    starts: deque[float] = deque(maxlen=_RECENT + total // 10)
    for done, item in enumerate(items):
        starts.append(now := time.monotonic())
        if terminal or done == 0 or 5 * done // total > 5 * (done - 1) // total or now - shown > 60:
            line, shown = f"{phase}: {done + 1} of {total}", now
            if done:
                line += f", {_roughly((now - starts[0]) / (len(starts) - 1) * (total - done))} left"
            say(line + " " * 8 * terminal, end="\r" if terminal else "\n")
        yield item
    if terminal and total:
        say("")

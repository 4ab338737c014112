import sys
from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def counted(items: Sequence[Item], phase: str) -> Iterator[Item]:
    """On stderr. A terminal gets one line that changes; a log gets a line for each fifth."""
    terminal, total = sys.stderr.isatty(), len(items)
    for done, item in enumerate(items):
        if terminal or done == 0 or 5 * done // total > 5 * (done - 1) // total:
            print(f"{phase}: {done + 1} of {total}", end="\r" if terminal else "\n", file=sys.stderr)
        yield item
    if terminal and total:
        print(file=sys.stderr)

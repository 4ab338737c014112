"""Many small jobs on one GPU."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch

Result = TypeVar("Result")
_STREAMS = 8


@cache
def _streams_of(device: torch.device) -> list[torch.cuda.Stream]:
    """They are kept, since PyTorch holds memory for each stream that it has seen."""
    return [torch.cuda.Stream(device) for _ in range(_STREAMS)]


def side_by_side(work: Callable[[int], Result], count: int, device: torch.device) -> Iterator[Result]:
    """As map(work, range(count)), without gradients. On a GPU a few run at once, on their own streams."""
    if device.type != "cuda":
        yield from map(work, range(count))
        return

    def run(index: int) -> Result:
        with torch.no_grad(), torch.cuda.stream(stream := _streams_of(device)[index % _STREAMS]):
            result = work(index)
            stream.synchronize()
        return result

    yield work(0)  # PyTorch loads its solvers on first use, which only one thread may do.
    with ThreadPoolExecutor(_STREAMS) as threads:
        for first in range(1, count, _STREAMS):
            # The jobs read what the caller has made, and reuse memory that it may still be reading.
            torch.cuda.current_stream(device).synchronize()
            yield from list(threads.map(run, range(first, min(first + _STREAMS, count))))

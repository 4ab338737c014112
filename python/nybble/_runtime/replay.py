"""Running a step many times: on a GPU as one CUDA graph, from any number of threads."""

import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

# PyTorch's random generator keeps one record of graphs and of whether one is being captured, and has no lock
# of its own.
generator_lock = threading.RLock()


class _Slot:
    """A stream to capture on, and a pool of memory, for one graph at a time.

    Both are used again, because PyTorch keeps a cuBLAS workspace for each stream and the memory of each pool
    that it has seen.
    """

    def __init__(self, like: Tensor) -> None:
        self._stream = torch.cuda.Stream(like.device)
        self._anchor: torch.cuda.CUDAGraph | None = None
        # A pool lasts as long as a graph has it. So do the generator's tensors, which later calls write to in
        # any mode.
        with torch.inference_mode(False):
            self._anchor = self.capture(lambda: torch.zeros(1, device=like.device))

    def capture(self, step: Callable[[], object]) -> torch.cuda.CUDAGraph:
        """Not by torch.cuda.graph, which would wait for the prompt and empty the allocator's cache."""
        graph, caller = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(
            caller
        )  # A capture starts by resetting the offset that other graphs draw from.
        with torch.cuda.stream(self._stream):
            graph.capture_begin(
                self._anchor.pool() if self._anchor else None, capture_error_mode="thread_local"
            )
            try:
                step()
            finally:
                graph.capture_end()
        caller.wait_stream(self._stream)
        return graph


_idle_slots: dict[torch.device, list[_Slot]] = defaultdict(list)


@contextmanager
def _captured(step: Callable[[], None], like: Tensor) -> Iterator[Callable[[], None]]:
    """Yields the function that replays it."""
    idle, stream = _idle_slots[like.device], torch.cuda.current_stream(like.device)
    graphs: list[torch.cuda.CUDAGraph] = []  # The only reference, so that the graph is freed under the lock.

    def replay() -> None:
        with generator_lock:
            graphs[0].replay()

    with generator_lock:
        slot = idle.pop() if idle else _Slot(like)
        graphs.append(slot.capture(step))
    try:
        yield replay
    finally:
        stream.record_event().synchronize()  # A step may still be running, in the slot's memory.
        with generator_lock:
            graphs.clear()
            idle.append(slot)


def repeated(step: Callable[[], None], outbox: Tensor, count: int) -> Generator[Tensor, None, None]:
    """Yields `outbox` on the host `count` times: as it is, and after each further step."""
    return (_replayed if outbox.is_cuda else _stepped)(step, outbox, count)


def _stepped(step: Callable[[], None], outbox: Tensor, count: int) -> Generator[Tensor, None, None]:
    yield outbox
    for _ in range(count - 1):
        step()
        yield outbox


def _replayed(step: Callable[[], None], outbox: Tensor, count: int) -> Generator[Tensor, None, None]:
    """The GPU stays one step ahead."""
    stream = torch.cuda.current_stream(outbox.device)
    inboxes = torch.empty(
        2, len(outbox) + -len(outbox) % 8, dtype=outbox.dtype, device="cpu", pin_memory=True
    )[:, : len(outbox)]

    def send(index: int) -> torch.cuda.Event:
        inboxes[index % 2].copy_(outbox, non_blocking=True)
        event: torch.cuda.Event = stream.record_event()
        return event

    sent = send(0)
    if count > 1:
        with _captured(step, outbox) as replay:
            for index in range(count - 1):
                replay()
                arrival, sent = sent, send(index + 1)
                arrival.synchronize()
                yield inboxes[index % 2]
    sent.synchronize()
    yield inboxes[(count - 1) % 2]

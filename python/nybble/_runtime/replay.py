"""Running a step many times: on a GPU as one CUDA graph, from any number of threads."""

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Hashable, Iterable
from itertools import repeat

import torch
from torch import Tensor

from nybble import _core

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

# The collector may drop a Graph at any moment, even during a capture. What it held waits here for the lock.
_dropped: deque[tuple[torch.cuda.CUDAGraph, _Slot, torch.device]] = deque()


def _free_dropped() -> None:
    with generator_lock:
        while _dropped:
            graph, slot, device = _dropped.popleft()
            graph.reset()
            _idle_slots[device].append(slot)


class Graph:
    """A captured step. It holds none of the tensors that it reads, so its owner must know that they exist.

    For the same reason it does not stop a layer from loading a state dict.
    """

    def __init__(self, step: Callable[[], None], like: Tensor) -> None:
        _free_dropped()
        with generator_lock:
            idle = _idle_slots[like.device]
            slot = idle.pop() if idle else _Slot(like)
            watched = _core.watch_graphs(False)
            try:
                self._graph = slot.capture(step)
            finally:
                _core.watch_graphs(watched)
        weakref.finalize(self, _dropped.append, (self._graph, slot, like.device))

    def replay(self) -> None:
        with generator_lock:
            self._graph.replay()


NamedStep = tuple[Hashable, Callable[[], None]]


class Loop:
    """Runs one step after another. On a GPU it keeps their graphs, so a name must always mean one step."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, Graph] = {}

    def repeated(self, step: Callable[[], None], outbox: Tensor, count: int) -> Generator[Tensor, None, None]:
        """Yields `outbox` `count` times."""
        return self.run(repeat((None, step), count - 1), outbox)

    def run(self, steps: Iterable[NamedStep], outbox: Tensor) -> Generator[Tensor, None, None]:
        """Yields `outbox` on the host: as it is, and after each step."""
        if outbox.is_cuda:
            yield from self._replayed(steps, outbox)
            return
        yield outbox
        for _, step in steps:
            step()
            yield outbox

    def _replayed(self, steps: Iterable[NamedStep], outbox: Tensor) -> Generator[Tensor, None, None]:
        """The GPU stays one step ahead, so each step is drawn before the last one's result is seen."""
        stream, size = torch.cuda.current_stream(outbox.device), len(outbox)
        inbox, spare = torch.empty(2, size + -size % 8, dtype=outbox.dtype, device="cpu", pin_memory=True)[
            :, :size
        ]

        def send(to: Tensor) -> torch.cuda.Event:
            to.copy_(outbox, non_blocking=True)
            event: torch.cuda.Event = stream.record_event()
            return event

        sent = send(inbox)
        try:
            for name, step in steps:
                if name not in self._graphs:
                    self._graphs[name] = Graph(step, outbox)
                self._graphs[name].replay()
                arrival, sent = sent, send(spare)
                arrival.synchronize()
                yield inbox
                inbox, spare = spare, inbox
        finally:
            stream.record_event().synchronize()  # A step may still be running, in the graph's memory.
        yield inbox

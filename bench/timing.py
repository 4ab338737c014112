"""The method of docs/performance.md, for contenders that run under PyTorch."""

import copy
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise

import torch

COLD_BYTES = 250_000_000


def cold_copies(layer: torch.nn.Module) -> list[torch.nn.Module]:
    """Enough copies that none is still in a cache when its turn comes again."""
    size = sum(tensor.nbytes for tensor in (*layer.parameters(), *layer.buffers()))
    return [copy.deepcopy(layer) for _ in range(COLD_BYTES // size + 2)]


def median_of_seven(run: Callable[[], float]) -> float:
    run()
    return statistics.median(run() for _ in range(7))


def host_microseconds(work: Callable[[], object]) -> float:
    def run() -> float:
        start = time.perf_counter()
        work()
        return (time.perf_counter() - start) * 1e6

    return median_of_seven(run)


def median_seconds(work: Callable[[], object], runs: int) -> float:
    """By the wall clock, until the GPU is done."""

    def run() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    return statistics.median(run() for _ in range(runs))


def graph_microseconds(work: Callable[[], object]) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()

    def run() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3

    begun = time.perf_counter()
    microseconds = median_of_seven(run)
    time.sleep(min(3 * (time.perf_counter() - begun), 0.1))  # Hard work lowers the clock for a while.
    return microseconds


def print_row(cells: list[str]) -> None:
    """At once, since the next row may take minutes."""
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(header: list[str]) -> None:
    print_row(header)
    print_row(["---"] * len(header))


def print_table(header: list[str], rows: list[list[str]]) -> None:
    print_header(header)
    for row in rows:
        print_row(row)
    print(flush=True)


def print_launches(generate: Callable[[], object], steps: int = 8, copies: int = 1) -> None:
    """Profiles the last steps, each of which ends in so many copies to the host.

    Launches overlap, so each is charged the time from the end of the one before it to its own.
    """
    generate()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        generate()
    on_gpu = [event for event in profile.events() if event.device_type.name == "CUDA"]
    events = sorted(on_gpu, key=lambda event: event.time_range.end)
    ends = [index for index, event in enumerate(events) if "DtoH" in event.name]
    names = [
        event.name.replace("(anonymous namespace)::", "").split("<")[0].split("(")[0].split("::")[-1]
        for event in events
    ]
    times = defaultdict(list)
    for before, index in pairwise(range(ends[-steps * copies - 1], ends[-1] + 1)):
        place = tuple(names[index - 2 : index + 1])
        times[place].append(events[index].time_range.end - events[before].time_range.end)
    rows = [
        [
            " > ".join(name[-28:] for name in place),
            f"{len(own) / steps:g}",
            f"{sum(own) / len(own):.2f}",
            f"{sum(own) / steps:.0f}",
        ]
        for place, own in times.items()
    ]
    print_table(["A launch, after the two before it", "In a step", "Each, us", "All, us"], rows)

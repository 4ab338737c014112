"""How much memory a job may still take."""

from contextlib import suppress
from pathlib import Path

import torch

_CGROUPS = Path("/sys/fs/cgroup")


def _container_limits() -> list[int]:
    """Those of the process's control groups and their parents, in both versions of that interface."""
    limits = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        group, name = Path(path.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # It has no limit.
                limits.append(int((_CGROUPS / controllers / folder / name).read_text()))
    return limits


def free_bytes(device: torch.device | str) -> int:
    if torch.device(device).type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    import psutil

    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(max(limit - used, 0) for limit in _container_limits())])

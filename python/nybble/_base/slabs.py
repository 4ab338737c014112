"""Memory for a model's packed layers."""

from collections.abc import Iterator

import torch
from torch import Tensor

_SLAB_BYTES = 128 << 20


def slabs(requests: list[tuple[int, torch.device]]) -> Iterator[Tensor]:
    """Yields so many bytes on that device for each request, and allocates only as it goes.

    PyTorch's GPU allocator wastes up to 1 MB on a large tensor, which is 4% of a 4B model's packed layers. So
    there, neighbours share an allocation.
    """
    start = 0
    while start < len(requests):
        device, offsets = requests[start][1], [0]
        for size, place in map(requests.__getitem__, range(start, len(requests))):
            if offsets[-1] and (place != device or device.type != "cuda" or offsets[-1] >= _SLAB_BYTES):
                break
            offsets.append(offsets[-1] + size + -size % 512)
        slab = torch.empty(offsets.pop(), dtype=torch.uint8, device=device)
        for offset, (size, _) in zip(offsets, requests[start : start + len(offsets)], strict=True):
            yield slab[offset : offset + size]
        start += len(offsets)

"""What a decoder's graphs read beside the weights: its cache and its rotary tables."""

import torch
from torch import Tensor

from nybble._runtime.decoder import Decoder
from nybble._runtime.kv_cache import DecoderCache
from nybble._runtime.kv_scales import stored_scales
from nybble._runtime.network import Network
from nybble._runtime.spec import Attention, GatedDelta, Rotary


class DecoderMemory:
    """It holds no weight, and serves one Decoder after another. `identity` changes with its layout."""

    def __init__(self, capacity: int, rollback: int, dtype: str = "auto") -> None:
        self.capacity, self.rollback, self._dtype = capacity, rollback, dtype
        self.cache: DecoderCache | None = None
        self.identity = object()
        self._rotary: dict[str, Rotary] = {}
        self._shape: object = None

    @property
    def nbytes(self) -> int:
        return 0 if self.cache is None else self.cache.nbytes

    def decoder(self, network: Network, sequences: int, positions: Tensor | None = None) -> Decoder:
        """`positions` are those of Network.rotary."""
        if (shape := _shape_of(network, sequences)) != self._shape:
            self._shape, self.cache, self.identity, self._rotary = shape, None, object(), {}
        # The tables are made anew, since images and the model's settings change them, but keep their memory.
        for kind, (cos, sin, *_) in network.rotary(self.capacity, positions).items():
            if kind not in self._rotary or self._rotary[kind].cos.shape != cos.shape:
                with torch.inference_mode(False):
                    self._rotary[kind] = Rotary(torch.empty_like(cos), torch.empty_like(sin))
            self._rotary[kind].cos.copy_(cos)
            self._rotary[kind].sin.copy_(sin)
        decoder = Decoder.of(network, self._rotary, self.capacity)
        if self.cache is None:
            decoder.cache_scales = stored_scales(network) if self._dtype == "fp8" else {}
            self.cache = decoder.new_cache(sequences, rollback=self.rollback, dtype=self._dtype)
        decoder.cache = self.cache
        return decoder


def _shape_of(network: Network, sequences: int) -> list[object]:
    """All that the layout of a cache depends on, beside its capacity."""
    shape: list[object] = [network.like.device, network.like.dtype, len(network.like), sequences]
    for own in (sublayer.operation for sublayer in network.sublayers):
        if isinstance(own, Attention):
            shape.append((own.cache, own.kv_heads, own.head_dim, own.window))
        elif isinstance(own, GatedDelta):
            shape.append((own.key_heads, own.value_heads, own.key_dim, own.value_dim))
    return shape

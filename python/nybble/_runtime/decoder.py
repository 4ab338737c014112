"""A model's sublayers with their cache, run by one call into the library."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor, nn

from nybble import _core
from nybble._base.modules import has_hooks, pickled
from nybble._core import Error
from nybble._layers.experts import Experts
from nybble._layers.fused import Norm
from nybble._layers.linear import Linear
from nybble._ops.dispatcher import as_rows, is_capturing, never_compiled, refuse_gradients
from nybble._runtime.adapters import adapted_projection
from nybble._runtime.attention import Chunk, attend, attention_settings
from nybble._runtime.chunks import Prompt, calls_for, is_short
from nybble._runtime.kv_cache import DecoderCache, check_cache_dtype
from nybble._runtime.kv_scales import stored_scales
from nybble._runtime.network import Network
from nybble._runtime.spec import FULL, Attention, Block, Rotary, Sublayer, sublayers_of

# A window's ring has this many more slots. Fewer would slow prompts down, mixtures' most of all.
CHUNK = 2048


@pickled
class Decoder:
    """Runs `blocks` and then `norm` on hidden states, for `sequences` sequences at once.

    `cos` and `sin` are [capacity, pairs], where the capacity is the most tokens in a sequence. The layers are
    used where they are: make a new decoder after moving or replacing them.
    """

    cache: DecoderCache

    def __init__(
        self,
        blocks: Sequence[Block],
        *,
        heads: int,
        kv_heads: int,
        cos: Tensor,
        sin: Tensor,
        adjacent_pairs: bool = False,
        norm: Norm | None = None,
        sequences: int = 1,
    ) -> None:
        if not blocks or min(sequences, kv_heads) < 1 or cos.dim() != 2 or cos.shape != sin.shape:
            raise Error(
                "expected blocks, sequences, KV heads and two tables of one shape; "
                f"found {len(blocks)}, {sequences}, {kv_heads}, {list(cos.shape)} and {list(sin.shape)}"
            )
        like = blocks[0].attention_norm.weight.detach()
        cos, sin = (
            table.detach().to(like.device, torch.float32, copy=True).contiguous() for table in (cos, sin)
        )
        sublayers = sublayers_of(blocks, heads, kv_heads, 2 * cos.shape[1])
        self._set_up(sublayers, norm, {FULL: Rotary(cos, sin, adjacent_pairs)}, like, len(cos))
        self.cache = self.new_cache(sequences, chunk=len(cos))

    @classmethod
    def from_model(cls, model: nn.Module, *, capacity: int, sequences: int = 1) -> Self:
        """For the blocks and the final norm of a Transformers model of a family that it knows.

        That may be the body without its head, or the language model within a vision-language model.
        """
        network = Network(model)
        decoder = cls.of(network, network.rotary(capacity), capacity)
        decoder.cache_scales = stored_scales(network)
        decoder.cache = decoder.new_cache(sequences, chunk=capacity)
        return decoder

    @property
    def capacity(self) -> int:
        return self._capacity

    def new_cache(
        self, sequences: int = 1, *, rollback: int = 0, chunk: int = CHUNK, dtype: str = "auto"
    ) -> DecoderCache:
        """An empty one, to be assigned to `cache`. It can always be cut back by `rollback` tokens.

        A window keeps its keys in a ring, with room for `chunk` new ones. The `dtype` may be "fp8".
        """
        check_cache_dtype(dtype)
        scales = self.cache_scales if dtype == "fp8" else None
        return DecoderCache(self._sublayers, self._like, sequences, self._capacity, rollback, chunk, scales)

    def reset(self) -> None:
        """Empties every sequence, so that a step is its first token. A CUDA graph can capture this."""
        self.cache.reset()

    def prefill(
        self, prompts: Sequence[Tensor], keep: int | Sequence[int] = 0, side: Sequence[Tensor] | None = None
    ) -> list[Tensor]:
        """Runs each sequence's [tokens, width] hidden states, and returns their outputs.

        They follow the first `keep` tokens of each sequence, and take the place of all others.
        """
        sides = [None] * len(prompts) if side is None else side
        if [None if own is None else len(own) for own in sides] != [side and len(own) for own in prompts]:
            raise Error("expected a side input for each token of each prompt")
        return self.run_prompts([Prompt(*both) for both in zip(prompts, sides, strict=True)], keep)

    @never_compiled
    def step(self, x: Tensor, side: Tensor | None = None) -> Tensor:
        """Appends `x` of [sequences, width] or [sequences, tokens, width]. A CUDA graph can capture this."""
        refuse_gradients(x, side)
        cache, sequences = self.cache, len(self.cache.lengths)
        if x.dim() not in (2, 3) or len(x) != sequences:
            raise Error(
                f"expected an input of [{sequences}, width] or [{sequences}, tokens, width], "
                f"found {list(x.shape)}"
            )
        tokens, batch = x.shape[1] if x.dim() == 3 else 1, None
        if cache.longest + tokens > cache.capacity:
            raise Error(f"expected room for {tokens} more, found a full cache of {cache.longest} tokens")
        if tokens != 1:
            if not 0 < tokens <= cache.chunk:
                raise Error(f"expected 1 to {cache.chunk} tokens of each sequence, found {tokens}")
            starts = torch.arange(0, (sequences + 1) * tokens, tokens, dtype=torch.int32, device=x.device)
            batch = starts, starts[:1] if sequences == 1 else starts[:-1] // tokens
        y, model = x.new_empty(x.shape), self._current()
        model.run(cache.value(), as_rows(x), y, None if side is None else as_rows(side), batch)
        if is_capturing(x):
            self._captured.add(model)
        cache.lengths += tokens
        cache.longest += tokens
        return y

    # For the rest of the package.

    @classmethod
    def of(cls, network: Network, rotary: dict[str, Rotary], capacity: int) -> Self:
        """It has no cache yet."""
        decoder = cls.__new__(cls)
        decoder._set_up(network.sublayers, network.norm, rotary, network.like, capacity)  # noqa: SLF001
        return decoder

    @property
    def signature(self) -> bytes:
        return self._current().signature

    @never_compiled
    def run_prompts(self, prompts: Sequence[Prompt], keep: int | Sequence[int]) -> list[Tensor]:
        refuse_gradients(*(prompt.hidden for prompt in prompts))
        cache = self.cache
        kept = [keep] * len(prompts) if isinstance(keep, int) else list(keep)
        ends = [
            k + (len(p.hidden) if p.hidden.dim() == 2 else -k) for k, p in zip(kept, prompts, strict=False)
        ]
        if not len(prompts) == len(kept) == len(cache.lengths) or not all(
            0 < end <= cache.capacity for end in ends
        ):
            raise Error(
                f"expected {len(cache.lengths)} prompts of "
                f"[1 to {cache.capacity - max(kept, default=0)}, width], "
                f"found {[list(prompt.hidden.shape) for prompt in prompts]}"
            )
        if not any(kept):
            cache.reset()
        elif cache.can_keep(kept):
            cache.truncate(torch.tensor(kept, device="cpu"))
        else:
            held = cache.lengths.tolist()
            if any(not 0 <= wanted <= length for wanted, length in zip(kept, held, strict=True)):
                raise Error(f"expected to keep 0 to {min(held)} tokens, found {keep}")
            raise Error(
                f"expected to keep {held} tokens or none, since the earlier state is gone; found {keep}"
            )
        cache.longest = max(ends)

        parts: list[list[Tensor]] = [[] for _ in prompts]
        for call in calls_for(prompts, kept, cache.chunk):
            rows = [
                (prompts[c.sequence], slice(c.start - kept[c.sequence], c.end - kept[c.sequence]))
                for c in call
            ]
            x = _joined([prompt.hidden[own] for prompt, own in rows])
            sides = [prompt.side[own] for prompt, own in rows if prompt.side is not None]
            y = self._run(call, x, _joined(sides) if sides else None)
            for chunk, part in zip(call, y.split([chunk.end - chunk.start for chunk in call]), strict=True):
                parts[chunk.sequence].append(part)
        return [_joined(own) if own else prompt.hidden for own, prompt in zip(parts, prompts, strict=True)]

    def _run(self, call: Sequence[Chunk], x: Tensor, side: Tensor | None) -> Tensor:
        cache, counts = self.cache, [chunk.end - chunk.start for chunk in call]
        numbers = [*accumulate(counts, initial=0), *(chunk.sequence for chunk in call), *counts]
        on_host = torch.tensor(numbers, dtype=torch.int32, device="cpu", pin_memory=x.is_cuda)
        starts, sequences, added = on_host.to(x.device, non_blocking=True).tensor_split(
            [len(call) + 1, -len(call)]
        )

        def by_pytorch(index: int, queries: Tensor) -> Tensor:
            spec = self._sublayers[index].operation
            assert isinstance(spec, Attention)
            return attend(spec, cache, call, queries)

        y, model = x.new_empty(x.shape), self._current()
        arguments = cache.value(), as_rows(x), y, None if side is None else as_rows(side), (starts, sequences)
        if _is_ours(model, call, x):
            model.run(*arguments)
        else:
            with attention_settings(x.device):
                model.run(*arguments, by_pytorch)
        cache.lengths.index_add_(0, sequences, added)
        return y

    def _set_up(
        self,
        sublayers: list[Sublayer],
        norm: Norm | None,
        rotary: dict[str, Rotary],
        like: Tensor,
        capacity: int,
    ) -> None:
        self._sublayers, self._norm, self._rotary, self._like, self._capacity = (
            sublayers,
            norm,
            rotary,
            like,
            capacity,
        )
        self.cache_scales: dict[tuple[int, str], Tensor] = {}
        self._captured: set[_core.Model] = set()  # Graphs read the tensors that these hold.
        self._build()

    def _build(self) -> None:
        packed: list[Linear | Experts] = []
        dtype = self._like.dtype

        def convert(layer: Any) -> object:
            if type(layer) is Linear and not has_hooks(layer):  # The usual case, for which the rest is slow.
                packed.append(layer)
                return layer.projection(dtype)
            if isinstance(base := layer._modules.get("base_layer", layer), Linear | Experts):
                packed.append(base)
            return layer.layer() if isinstance(layer, Experts) else adapted_projection(layer, dtype)

        self._model: _core.Model | None = _core.Model(
            self._sublayers, self._norm, self._rotary, self._like, convert
        )
        self._packed, self._built_at = packed, [layer.revision for layer in packed]

    def _current(self) -> _core.Model:
        """A state dict may have changed what the layers' kernels have to be."""
        if self._model is None or self._built_at != [layer.revision for layer in self._packed]:
            self._build()
        assert self._model is not None
        return self._model

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model": None, "_captured": set()}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        if "_blocks" not in fields:
            vars(self).update({"cache_scales": {}} | fields)
            return
        # It was pickled as blocks, with one tensor of [blocks, 2, sequences, KV heads, capacity, head_dim].
        (cos, sin, adjacent), stored = fields["_rotary"], fields["_cache"]
        shape = {"heads": fields["_heads"], "kv_heads": stored.shape[3], "sequences": stored.shape[2]}
        Decoder.__init__(
            self, fields["_blocks"], cos=cos, sin=sin, adjacent_pairs=adjacent, norm=fields["_norm"], **shape
        )
        for pages, (keys, values) in zip(self.cache.attention, stored, strict=True):
            pages.keys[:, :, : len(cos)], pages.values[:, :, : len(cos)] = keys, values
        self.cache.lengths.copy_(fields["_positions"])
        self.cache.longest = fields["_longest"]


def _is_ours(model: _core.Model, call: Sequence[Chunk], x: Tensor) -> bool:
    """Whether a call's attention is the library's, and not PyTorch's."""
    is_causal = not any(chunk.masks for chunk in call)
    return is_causal and (model.attends_long_prompts(x) or is_short(call, x.device))


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts)) if len(parts) > 1 else parts[0]

"""A stack of decoder blocks with its KV cache, run by one call into the library."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from nybble import _core
from nybble._base.errors import refuse
from nybble._base.modules import pickled
from nybble._core import Error
from nybble._layers.fused import Norm, norm_value, projection
from nybble._layers.linear import Linear
from nybble._ops.dispatcher import as_rows, is_capturing, never_compiled, refuse_gradients
from nybble._runtime import families
from nybble._runtime.attention import PromptAttention
from nybble._runtime.spec import Block

_CALL_TOKENS = 8192  # Prompts share a call up to this many, which bounds the workspace.


def _block_value(block: Block, dtype: torch.dtype) -> _core.DecoderBlock:
    part = partial(projection, dtype=dtype)
    return _core.DecoderBlock(
        attention_norm=_core.Norm(*block.attention_norm),
        qkv=[part(layer) for layer in block.qkv],
        query_norm=norm_value(block.query_norm),
        key_norm=norm_value(block.key_norm),
        out=part(block.out),
        mlp_norm=_core.Norm(*block.mlp_norm),
        gate=part(block.gate),
        up=part(block.up),
        down=part(block.down),
        window=block.window,
    )


@pickled
class Decoder:
    """Runs `blocks` and then `norm` on hidden states, for `sequences` sequences at once.

    `cos` and `sin` are [capacity, head_dim / 2], where the capacity is the most tokens in a sequence. The
    layers are used where they are: make a new decoder after moving or replacing them.
    """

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
        capacity, head_dim = len(cos), 2 * cos.shape[1]
        cos, sin = (
            table.detach().to(like.device, torch.float32, copy=True).contiguous() for table in (cos, sin)
        )
        self._blocks, self._norm, self._heads, self._rotary = (
            list(blocks),
            norm,
            heads,
            (cos, sin, adjacent_pairs),
        )
        self._cache = like.new_empty(len(blocks), 2, sequences, kv_heads, capacity, head_dim)
        self._positions = like.new_zeros(sequences, dtype=torch.int32)
        self._capacity, self._longest = capacity, 0
        self._packed = [layer for block in blocks for layer in block.layers if isinstance(layer, Linear)]
        self._captured: set[_core.Decoder] = set()  # Graphs read the tensors that these hold.
        self._build()

    @classmethod
    def from_model(cls, model: nn.Module, *, capacity: int, sequences: int = 1) -> Self:
        """For the blocks and the final norm of a Llama, Qwen2, Qwen3 or Mistral of Transformers.

        That may be the body without its head, or the language model within a vision-language model.
        """
        refuse(families.why_unsupported(model))
        return cls(**families.spec_of(model, capacity), sequences=sequences)

    @property
    def capacity(self) -> int:
        return self._capacity

    def reset(self) -> None:
        """Empties every sequence, so that a step is its first token. A CUDA graph can capture this."""
        self._positions.zero_()
        self._longest = 0

    @never_compiled
    def prefill(self, prompts: Sequence[Tensor], keep: int = 0) -> list[Tensor]:
        """Runs each sequence's [tokens, width] hidden states, and returns their outputs.

        They follow the first `keep` tokens of each sequence, and take the place of all others.
        """
        refuse_gradients(*prompts)
        if keep and not 0 < keep <= (shortest := int(self._positions.min())):
            raise Error(f"expected to keep 0 to {shortest} tokens, found {keep}")
        lengths, capacity = (
            [len(prompt) if prompt.dim() == 2 else 0 for prompt in prompts],
            self._capacity - keep,
        )
        if len(lengths) != len(self._positions) or not all(1 <= length <= capacity for length in lengths):
            raise Error(
                f"expected {len(self._positions)} prompts of [1 to {capacity}, width], "
                f"found {[list(prompt.shape) for prompt in prompts]}"
            )
        self._positions.copy_(torch.tensor(lengths, device="cpu") + keep)
        self._longest = keep + max(lengths)
        outputs: list[Tensor] = []
        while (first := len(outputs)) < len(prompts):
            end = first + 1
            while end < len(prompts) and sum(lengths[first : end + 1]) <= _CALL_TOKENS:
                end += 1
            outputs += self._run_prompts(first, prompts[first:end], keep)
        return outputs

    @never_compiled
    def step(self, x: Tensor) -> Tensor:
        """Appends one token to each sequence; `x` is [sequences, width]. A CUDA graph can capture this."""
        refuse_gradients(x)
        if x.dim() != 2 or len(x) != len(self._positions):
            raise Error(f"expected an input of [{len(self._positions)}, width], found {list(x.shape)}")
        if self._longest >= self._capacity:
            raise Error(f"expected room for another token, found a full cache of {self._longest}")
        y, decoder = x.new_empty(x.shape), self._current()
        decoder.step(as_rows(x), y, self._positions)
        if is_capturing(x):
            self._captured.add(decoder)
        self._positions += 1
        self._longest += 1
        return y

    def _revision(self) -> int:
        return sum([layer.revision for layer in self._packed])

    def _build(self) -> None:
        blocks = [_block_value(block, self._cache.dtype) for block in self._blocks]
        self._decoder = _core.Decoder(blocks, norm_value(self._norm), self._cache, self._heads, *self._rotary)
        self._built_at = self._revision()

    def _current(self) -> _core.Decoder:
        """A state dict may have changed what the layers' kernels have to be."""
        if self._built_at != self._revision():
            self._build()
        return self._decoder

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_decoder": None, "_built_at": -1, "_captured": set()}

    def _run_prompts(self, first: int, prompts: Sequence[Tensor], keep: int) -> Sequence[Tensor]:
        lengths = [len(prompt) for prompt in prompts]
        x = torch.cat(list(prompts)) if len(prompts) > 1 else prompts[0]
        arange = partial(torch.arange, dtype=torch.int32, device=x.device)
        positions = torch.cat([arange(keep, keep + length) for length in lengths])
        owners = torch.cat([positions.new_full((length,), first + i) for i, length in enumerate(lengths)])
        y, attention = (
            x.new_empty(x.shape),
            PromptAttention(self._cache[:, :, first:], lengths, self._heads, keep),
        )
        run = _core.PromptRun(self._current(), as_rows(x), y, positions, owners, attention.queries)
        with attention.settings():
            for index, block in enumerate(self._blocks):
                run.begin_block()
                run.end_block(attention.of_block(index, block.window))
        return torch.split(y, lengths)

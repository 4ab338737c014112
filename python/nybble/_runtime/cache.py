"""What one call of `generate` leaves for the next, so that a conversation is not read again on each turn."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from nybble._core import Error
from nybble._runtime.chunks import Prompt
from nybble._runtime.network import Network
from nybble._runtime.session import Session
from nybble._runtime.settings import Settings

_ROLLBACK = 2  # A GPU runs a step past the stop token, and a template may spell that token another way.


def _shared_start(old: Tensor, new: Tensor) -> int:
    """The last token always runs again, since its logits are needed."""
    count = min(len(old), len(new) - 1)
    same = (old[:count] == new[:count]).reshape(count, old[:1].numel()).all(1)
    return int(same.cumprod(0).sum())


class Cache:
    """The keys and values of one sequence. `generate` runs only the part of a prompt that differs from it.

    It belongs to the first model that uses it, as that model is then. `reused` is how many tokens of the
    latest prompt it had.
    """

    def __init__(self) -> None:
        self.reused = 0
        self._model: Any = None
        self._store: Any = None  # A Session, or a cache of Transformers.
        self._held = torch.empty(0)  # Their inputs: embeddings, since images share their tokens; or tokens.

    def claim(self, model: Any, sequences: int) -> None:
        if sequences != 1:
            raise Error(f"expected one sequence to go with a cache, found {sequences}")
        if self._model is not None and self._model is not model:
            raise Error("expected a cache of this model, found one that another has filled")
        self._model, self.reused = model, 0

    def session_for(self, network: Network, prompt: Prompt, capacity: int, settings: Settings) -> Session:
        """It holds the prompt's first `reused` tokens. Doubling keeps the cost of growing linear."""
        rollback = settings.rollback + _ROLLBACK
        if (
            isinstance(self._store, Session)
            and self._store.capacity >= capacity
            and self._store.rollback >= rollback
            and self._store.dtype == settings.cache_dtype
        ):
            shared = prompt.cut_before(_shared_start(self._held, prompt.hidden))
            self.reused = shared if self._store.can_keep(shared) else 0
        else:
            self._store = None  # Its memory goes first.
            longest = network.longest or network.body.config.max_position_embeddings
            self._store = Session(max(min(2 * capacity, longest), capacity), rollback, settings.cache_dtype)
        self._held = prompt.hidden[: self.reused]  # That much stays true if the run is interrupted.
        session: Session = self._store
        return session

    def holds(self, inputs: Tensor) -> None:
        self._held = inputs

    @contextmanager
    def for_transformers(self, tokens: Tensor) -> Iterator[dict[str, Any]]:
        """The arguments for `model.generate`. A recurrent state cannot be cut back, so it is not kept."""
        from transformers import DynamicCache
        from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

        store, self._store = self._store, None
        fresh = DynamicCache(config=self._model.config)
        kinds = set(map(type, fresh.layers))
        if self._model.config.is_encoder_decoder or not kinds <= {DynamicLayer, DynamicSlidingWindowLayer}:
            yield {}
            return
        shared = _shared_start(self._held, tokens) if isinstance(store, DynamicCache) else 0
        surplus = store.get_seq_length() - shared if shared else 0
        if not shared or (surplus and DynamicSlidingWindowLayer in kinds):
            store, shared = fresh, 0
        elif surplus:
            store.crop(-surplus)
        self.reused = shared
        yield {"past_key_values": store}
        self._store = store

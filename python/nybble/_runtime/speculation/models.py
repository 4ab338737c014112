"""Drafts from a network with a cache of its own: a smaller model, or a checkpoint's MTP block."""

from abc import abstractmethod

import torch
from torch import Tensor

from nybble._runtime.chunks import Prompt
from nybble._runtime.network import Network
from nybble._runtime.prompts import Prompts
from nybble._runtime.settings import MAX_DRAFT
from nybble._runtime.speculation.drafter import Drafter, DraftMemory, Pick
from nybble._runtime.speculation.mtp import MtpBlock
from nybble._runtime.speculation.pacer import MAX_PAUSE
from nybble._runtime.speculation.text import Text

_RING = MAX_PAUSE + 2 * (MAX_DRAFT + 1)  # Hidden states: those of a pause, and of a round on either side.


class _NetworkDrafter(Drafter):
    """How many of its tokens a round accepted is known only on the device.

    So each draft starts by running the text's last `window` entries again, which covers every case. Entry i
    of its cache is for token i + `shift`.
    """

    network: Network
    priors = (0.8,)

    def __init__(self, network: Network, window: int, shift: int) -> None:
        self.network, self._window, self._shift = network, window, shift

    @abstractmethod
    def _inputs(self, tokens: Tensor, hidden: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Those of the decoder, for tokens and the hidden states from which they were chosen."""

    def _hidden_at(self, entries: Tensor) -> Tensor | None:
        return None

    def _prompt_hidden(self, sequence: int, entries: Tensor, outputs: Tensor) -> Tensor | None:
        return None

    def _positions(self, prompts: Prompts, capacity: int) -> Tensor | None:
        return None

    def attach(self, memory: DraftMemory, prompts: Prompts) -> object:
        count, device = len(prompts.sequences), self.network.like.device
        self._decoder = memory.decoder(self.network, count, self._positions(prompts, memory.capacity))
        self._followed = memory.tensor("followed", (count, 1), torch.int64, device)  # Entries that are true.
        return memory.identity, self._decoder.signature, self.network.signature(), self._window

    def begin(self, text: Text, outputs: list[Tensor], kept: int, has_followed: bool) -> None:
        keep = min(kept - self._shift, int(self._followed.min())) if kept and has_followed else 0
        keep = keep if keep and self._decoder.cache.can_keep([keep] * len(outputs)) else 0
        prompts = []
        for sequence, own in enumerate(outputs):
            entries = text.counting(kept + len(own))[keep:]
            hidden = self._prompt_hidden(sequence, entries, own)
            x, side = self._inputs(text.tokens[sequence, entries + self._shift][None], hidden)
            prompts.append(Prompt(x[0], None if side is None else side[0]))
        self._decoder.run_prompts(prompts, keep)
        self._followed.copy_(text.lengths - 1)

    def catch_up(self, text: Text, rounds: int) -> None:
        self._follow(text, min(self._window + rounds, self._decoder.capacity))

    def guess(self, text: Text, length: int, pick: Pick) -> Tensor:
        if not length:
            return text.newest()
        hidden = self._follow(text, self._window)
        draft = [text.newest(), pick(self.network.logits(hidden), 0)]
        for place in range(1, length):
            hidden = self._decoder.step(*self._inputs(draft[-1], hidden))
            draft.append(pick(self.network.logits(hidden), place))
        return torch.cat(draft, 1)

    def look_ahead(self, text: Text, levels: Tensor) -> None:
        """It has no evidence before it runs."""

    def _follow(self, text: Text, window: int) -> Tensor:
        """Returns the output for the newest token. A text shorter than the window runs past its end."""
        ends, cache = torch.sub(text.lengths, self._shift, out=self._followed), self._decoder.cache
        first = (ends - window).clamp_(min=0)
        entries = first + text.counting(window)
        cache.truncate(first[:, 0])
        outputs = self._decoder.step(*self._inputs(text.at(entries + self._shift), self._hidden_at(entries)))
        cache.truncate(ends[:, 0])
        return outputs.take_along_dim((ends - 1 - first)[..., None], 1)


class Assistant(_NetworkDrafter):
    """It lacks at most two tokens: the last of its own draft, and the one that the model chose after that."""

    def __init__(self, network: Network) -> None:
        super().__init__(network, window=2, shift=0)

    def keep(self, text: Text, hidden: Tensor) -> None:
        """It reads only tokens."""

    def _inputs(self, tokens: Tensor, hidden: Tensor | None) -> tuple[Tensor, Tensor | None]:
        x = self.network.body.embed_tokens(tokens)
        return x, self.network.side(x, tokens)


class Mtp(_NetworkDrafter):
    """A draft feeds it its own hidden states. For the tokens that were accepted, the model's replace them."""

    def __init__(self, target: Network, max_tokens: int) -> None:
        self._block = MtpBlock.of(target)
        super().__init__(self._block.network(target), window=max_tokens + 1, shift=1)

    def attach(self, memory: DraftMemory, prompts: Prompts) -> object:
        like = self.network.like
        shape = len(prompts.sequences), _RING, len(like)
        self._ring = memory.tensor("hidden", shape, like.dtype, like.device)
        return super().attach(memory, prompts), self._block.identity

    def keep(self, text: Text, hidden: Tensor) -> None:
        slots = (text.lengths - 1 + text.counting(hidden.shape[1])) % _RING
        self._ring.scatter_(1, slots[..., None].expand_as(hidden), hidden)

    def _inputs(self, tokens: Tensor, hidden: Tensor | None) -> tuple[Tensor, Tensor | None]:
        assert hidden is not None
        return self._block.joined(self.network.body.embed_tokens(tokens), hidden), None

    def _hidden_at(self, entries: Tensor) -> Tensor:
        return self._ring.take_along_dim(entries[..., None] % _RING, 1)

    def _prompt_hidden(self, sequence: int, entries: Tensor, outputs: Tensor) -> Tensor:
        """The model has not run its kept tokens again. For those that it lacks, the ring's have to do."""
        ring = self._ring[sequence]
        hidden = torch.cat([ring[entries[: -len(outputs)] % _RING], outputs])
        ring[entries[-_RING:] % _RING] = hidden[-_RING:]
        return hidden[None]

    def _positions(self, prompts: Prompts, capacity: int) -> Tensor | None:
        return prompts.continued(capacity)

"""What the verifying loop asks of a source of drafts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nybble._runtime.memory import DecoderMemory
from nybble._runtime.network import Network
from nybble._runtime.prompts import Prompts
from nybble._runtime.speculation.text import Text

Pick = Callable[[Tensor, int], Tensor]  # From [sequences, 1, vocabulary] and a place in the draft, to tokens.


class DraftMemory(DecoderMemory):
    """What a drafter leaves for the next call. A graph must find all of it where it was."""

    def __init__(self, capacity: int, rollback: int) -> None:
        super().__init__(capacity, rollback)
        self._tensors: dict[str, Tensor] = {}

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(tensor.nbytes for tensor in self._tensors.values())

    def tensor(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Zeros at first. It is replaced only along with the model's own cache, and so with the graphs."""
        old = self._tensors.get(name)
        if old is None or (old.shape, old.dtype, old.device) != (shape, dtype, device):
            with torch.inference_mode(False):
                self._tensors[name] = torch.zeros(shape, dtype=dtype, device=device)
        return self._tensors[name]


class Drafter(ABC):
    """It lasts for one call of `generate`. Its guesses decide how fast that is, and never what comes out."""

    network: Network | None = None  # What it runs for each token of a draft.
    priors: Sequence[float]  # How often a guess is expected to be right, for each level of evidence.

    @abstractmethod
    def attach(self, memory: DraftMemory, prompts: Prompts) -> object:
        """Returns all that a graph of its work depends on."""

    @abstractmethod
    def begin(self, text: Text, outputs: list[Tensor], kept: int, has_followed: bool) -> None:
        """`outputs` are the model's for the prompts, past their `kept` tokens, and `text` has one token more.

        With `has_followed`, the same drafter served the call that left those kept tokens.
        """

    @abstractmethod
    def catch_up(self, text: Text, rounds: int) -> None:
        """After so many rounds without a draft."""

    # A graph captures these three, in this order.

    @abstractmethod
    def guess(self, text: Text, length: int, pick: Pick) -> Tensor:
        """[sequences, 1 + length], from the newest token on.

        One more is added if it is free. It is not run, but shows what would pay.
        """

    @abstractmethod
    def keep(self, text: Text, hidden: Tensor) -> None:
        """The model's hidden states for a draft, before the text has grown by it."""

    @abstractmethod
    def look_ahead(self, text: Text, levels: Tensor) -> None:
        """After the text has grown. It sets each sequence's level of evidence, which is zero at first."""

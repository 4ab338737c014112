"""The tokens of a batch's sequences, on the device."""

import torch
from torch import Tensor

from nybble._runtime.settings import MAX_NGRAM


class Text:
    """`lengths` is [sequences, 1]. It counts the newest token, which the model has chosen and not yet run."""

    def __init__(self, sequences: int, capacity: int, device: torch.device) -> None:
        self._padded = torch.full((sequences, MAX_NGRAM + capacity), -1, device=device)
        self.tokens = self._padded[:, MAX_NGRAM:]
        self.lengths = self.tokens.new_zeros(sequences, 1)
        self._counting = torch.arange(capacity, device=device)

    def begin(self, input_ids: Tensor, lengths: list[int]) -> None:
        """The prompts are padded on the left. One that came as embeddings counts as so many of token 0."""
        self.tokens.zero_()
        for row, ids, length in zip(self.tokens, input_ids, lengths, strict=True):
            row[: min(length, len(ids))] = ids[-length:]
        self.lengths.copy_(torch.tensor(lengths, device="cpu")[:, None])

    def counting(self, count: int | None = None) -> Tensor:
        """0, 1, 2 and so on, by default for every position."""
        return self._counting[:count]

    def at(self, positions: Tensor) -> Tensor:
        return self.tokens.gather(1, positions)

    def ngrams(self, size: int) -> Tensor:
        """[sequences, capacity, size]: the tokens up to and with each position. Before the first is -1."""
        return self._padded[:, MAX_NGRAM + 1 - size :].unfold(1, size, 1)

    def append(self, tokens: Tensor, counts: Tensor) -> None:
        """Each sequence keeps the first `counts` of its row."""
        self.tokens.scatter_(1, self.lengths + self.counting(tokens.shape[1]), tokens)
        self.lengths += counts

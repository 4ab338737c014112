"""The tokens of a batch's sequences, on the device."""

import torch
from torch import Tensor


class Text:
    """`lengths` is [sequences, 1]. It counts the newest token, which the model has chosen and not yet run."""

    def __init__(self, sequences: int, capacity: int, device: torch.device) -> None:
        self.tokens = torch.empty(sequences, capacity, dtype=torch.int64, device=device)
        self.lengths = self.tokens.new_zeros(sequences, 1)
        self._counting = torch.arange(capacity, device=device)

    def begin(self, input_ids: Tensor, lengths: list[int]) -> None:
        """The prompts are padded on the left. One that came as embeddings counts as so many of token 0."""
        self.tokens.zero_()
        for row, ids, length in zip(self.tokens, input_ids, lengths, strict=True):
            row[: min(length, len(ids))] = ids[-length:]
        self.lengths.copy_(torch.tensor(lengths, device="cpu")[:, None])

    def counting(self, count: int) -> Tensor:
        """0, 1, 2 and so on."""
        return self._counting[:count]

    def newest(self) -> Tensor:
        return self.at(self.lengths - 1)

    def at(self, positions: Tensor) -> Tensor:
        return self.tokens.gather(1, positions)

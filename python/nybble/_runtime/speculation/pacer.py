"""How long the next draft should be.

It goes by the guesses so far and by a model of the costs. A clock would be more exact, but then two runs
with one seed would differ.
"""

from collections.abc import Sequence
from dataclasses import is_dataclass
from typing import Any, NamedTuple, Self

from torch import nn

from nybble._core import FEW_CPU_TOKENS
from nybble._runtime.network import Network
from nybble._runtime.settings import MAX_DRAFT
from nybble._runtime.spec import Moe

MAX_PAUSE = 128  # Rounds without a draft, after which a network is not tried again.

_LENGTHS = (0, 1, 2, 3, 5, 7, 11)  # And the longest. Each is a graph of its own.
_PRIOR_GUESSES, _REMEMBERED_GUESSES = 3, 32
_PROBING_SHARE = 0.03  # Of a pause's time, for finding out whether drafts pay again.

# What a further row adds to a step, for dense models and for mixtures. The GPU's figures are those of
# Qwen3-4B and Qwen3-30B-A3B between batches of 1 and 16. The CPU's are SmolLM2's and a guess.
_ROW_COSTS = {"cuda": (0.045, 0.165), "cpu": (0.38, 0.6)}
# What Qwen3-4B's step takes beyond reading its weights, for each sublayer, as bytes.
_SUBLAYER_BYTES = {"cuda": 20e6, "cpu": 0}


class Costs(NamedTuple):
    """In plain steps of the model."""

    verifying: float  # One more token of each sequence.
    drafting: float = 0  # One token.
    longest: int = MAX_DRAFT  # A longer draft would be verified with other sums than a plain step's.

    @classmethod
    def of(cls, target: Network, drafter: Network | None, sequences: int, spared: int = 0) -> Self:
        """`spared` counts the bytes of the target's head that its screen leaves unread."""
        is_mixture = any(isinstance(sublayer.operation, Moe) for sublayer in target.sublayers)
        row = _ROW_COSTS[target.like.device.type][is_mixture]
        drafting = _step_bytes(drafter) / (_step_bytes(target) - spared) if drafter else 0
        longest = max((MAX_DRAFT + 1 if target.like.is_cuda else FEW_CPU_TOKENS) // sequences - 1, 0)
        return cls(sequences * row / (1 + (sequences - 1) * row), drafting, longest)


def _step_bytes(network: Network) -> float:
    latency = len(network.sublayers) * _SUBLAYER_BYTES[network.like.device.type]
    return latency + _weight_bytes([network.sublayers, network.head])


def _weight_bytes(part: Any) -> float:
    if isinstance(part, nn.Module):
        return sum(tensor.nbytes for tensor in (*part.parameters(), *part.buffers()))
    if isinstance(part, Moe):
        share = part.router.choices / part.experts.num_experts
        return share * _weight_bytes(part.experts) + _weight_bytes(part.shared)
    inside = vars(part).values() if is_dataclass(part) else part if isinstance(part, list | tuple) else ()
    return sum(map(_weight_bytes, inside))


class Pacer:
    """Keeps the rate of right guesses for each level of evidence. A right guess raises the level by one."""

    def __init__(self, priors: Sequence[float], costs: Costs, max_tokens: int) -> None:
        self._rates, self._counts = list(priors), [_PRIOR_GUESSES] * len(priors)
        self._costs, self._lengths = costs, [*(k for k in _LENGTHS if k < max_tokens), max_tokens]
        self.paused = 0  # Rounds since the last draft.

    def record(self, level: int, guesses: int, right: int) -> None:
        """The guesses after the first wrong one say nothing."""
        for place in range(min(right + 1, guesses)):
            at = min(level + place, len(self._rates) - 1)
            self._counts[at] = min(self._counts[at] + 1, _REMEMBERED_GUESSES)
            self._rates[at] += ((place < right) - self._rates[at]) / self._counts[at]

    def next_length(self, levels: Sequence[int], most: int) -> int:
        """For the running sequences' evidence. A draft of more than `most` tokens could gain nothing more."""
        verifying, drafting, longest = self._costs
        gains = [self._expected_tokens(level) for level in levels]

        def rate(length: int) -> float:
            return sum(own[min(length, most)] for own in gains) / (1 + length * (verifying + drafting))

        length = max((own for own in self._lengths if own <= longest), key=rate)
        if drafting and self.paused:  # A network's guesses are seen only if it runs, and it has to catch up.
            probe = verifying + drafting + self.paused * verifying * drafting
            is_affordable = longest > 0 and probe <= _PROBING_SHARE * self.paused
            length = 0 if self.paused > MAX_PAUSE else max(length, is_affordable)
        self.paused = 0 if length else self.paused + 1
        return int(length)

    def _expected_tokens(self, level: int) -> list[float]:
        """Of a round, by the length of its draft."""
        tokens, chance = [1.0], 1.0
        for place in range(self._lengths[-1]):
            chance *= self._rates[min(level + place, len(self._rates) - 1)]
            tokens.append(tokens[-1] + chance)
        return tokens

"""The loop of rounds. In each, a draft is made and verified, and the cache is cut back, all on the device.

The model chooses a token after every prefix of the draft, just as a plain step would. A drafted token counts
only if it is the one chosen, so the drafter cannot change the result or its distribution. When sampling, the
drafter draws with the same noise as the model, so that like distributions give the same token.
"""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nybble import _core
from nybble._runtime.decoder import Decoder
from nybble._runtime.head import Head
from nybble._runtime.network import Network
from nybble._runtime.replay import Loop, NamedStep
from nybble._runtime.sampling import Choice, Step, choose, draw_keys
from nybble._runtime.settings import Settings
from nybble._runtime.speculation.drafter import Drafter
from nybble._runtime.speculation.pacer import Costs, Pacer
from nybble._runtime.speculation.text import Text


class Parts(NamedTuple):
    """They hold weights, so they last only for a call."""

    network: Network
    decoder: Decoder
    head: Head
    drafter: Drafter


class _Report(NamedTuple):
    """Of one sequence's round. In the outbox its tokens follow, and after all sequences their levels."""

    new: int  # Tokens.
    left: int  # The most that may follow.
    guesses: int
    right: int


class Rounds:
    """The tensors and graphs of one way to speculate. They serve any number of calls."""

    def __init__(self, settings: Settings, capacity: int, like: Tensor) -> None:
        """`like` has the shape and device of one step's logits."""
        (sequences, vocabulary), rows = like.shape, settings.max_draft + 1
        self._settings, self._loop, self._has_run = settings, Loop(), False
        self._text = Text(sequences, capacity, like.device)
        self._left = self._text.lengths.clone()
        self._is_stop = like.new_empty(vocabulary, dtype=torch.bool)
        self._seen = torch.empty_like(like, dtype=torch.bool) if settings.penalty != 1 else None
        self._keys = self._left.clone() if settings.samples else None  # Less the length of each text.
        self._scratch = self._left.new_zeros(sequences * rows, 2)
        self._outbox = self._left.new_zeros(sequences * (len(_Report._fields) + rows + 1))

    def begin(
        self,
        parts: Parts,
        input_ids: Tensor,
        outputs: list[Tensor],
        kept: int,
        logits: Tensor,
        call: Settings,
    ) -> None:
        """Chooses the first tokens. `outputs` are the prompts' hidden states, past their `kept` tokens."""
        # The token for images need not be in the vocabulary.
        ids = input_ids.to(logits.device, torch.int64).clamp(max=logits.shape[1] - 1)
        self._text.begin(ids, [kept + len(own) for own in outputs])
        self._left.fill_(call.new_tokens)
        self._is_stop.zero_()[[stop for stop in call.stops if 0 <= stop < logits.shape[1]]] = True
        if self._seen is not None:
            self._seen.zero_().scatter_(1, ids, True)
        if self._keys is not None:
            draw_keys(self._keys)
            self._keys -= self._text.lengths
        hidden = torch.stack([own[-1:] for own in outputs])
        self._accept(parts, self._text.newest(), hidden, self._chosen(logits[:, None], self._seen, 0))
        parts.drafter.begin(self._text, outputs, kept, self._has_run)
        self._has_run = True

    def steps(self, parts: Parts) -> Generator[Step, None, None]:
        """Each has a token of every sequence, so one that is ahead waits. An ended one gives token 0."""
        sequences, drafter = len(self._left), parts.drafter
        costs = Costs.of(parts.network, drafter.network, sequences, parts.head.spared_bytes)
        pacer = Pacer(drafter.priors, costs, self._settings.max_draft)
        waiting: list[deque[int]] = [deque() for _ in range(sequences)]
        lefts, levels = [self._text.tokens.shape[1]] * sequences, [0] * sequences

        def rounds() -> Iterator[NamedStep]:
            while running := [level for level, left in zip(levels, lefts, strict=True) if left]:
                paused = pacer.paused
                length = pacer.next_length(running, max(lefts) - 1)
                if length and paused:
                    drafter.catch_up(self._text, paused)
                yield length, partial(self._round, parts, length)

        with closing(self._loop.run(parts.head.watching(rounds()), self._outbox)) as outboxes:
            for outbox in outboxes:
                rows, next_levels = (part.tolist() for part in self._opened(outbox))
                for sequence, row in enumerate(rows):
                    report = _Report(*row[: len(_Report._fields)])
                    if report.new:
                        pacer.record(levels[sequence], report.guesses, report.right)
                    waiting[sequence] += row[len(report) :][: report.new]
                    lefts[sequence] = report.left
                levels[:] = next_levels
                while any(waiting) and all(own or not left for own, left in zip(waiting, lefts, strict=True)):
                    yield [own.popleft() if own else 0 for own in waiting]

    def _opened(self, outbox: Tensor) -> tuple[Tensor, Tensor]:
        sequences = len(self._left)
        return outbox[:-sequences].view(sequences, -1), outbox[-sequences:]

    def _round(self, parts: Parts, length: int) -> None:
        network, decoder, head, drafter = parts

        def pick(logits: Tensor, place: int) -> Tensor:
            return self._chosen(logits, self._seen, place)[0]

        draft = drafter.guess(self._text, length, pick).contiguous()
        tokens = draft[:, : length + 1]
        x, seen = network.body.embed_tokens(tokens), self._seen_by_row(tokens[:, 1:])
        hidden = decoder.step(x, network.side(x, tokens))
        self._accept(parts, draft, hidden, self._chosen(head.logits(hidden, seen), seen, 0))

    def _accept(self, parts: Parts, draft: Tensor, hidden: Tensor, chosen: tuple[Tensor, Tensor]) -> None:
        """Row i of a sequence follows its first i guesses."""
        text, cache, (reports, levels) = self._text, parts.decoder.cache, self._opened(self._outbox)
        parts.drafter.keep(text, hidden)
        _core.accept(
            text.tokens,
            text.lengths,
            draft,
            *chosen,
            self._is_stop,
            self._seen,
            self._left,
            *cache.counts,
            reports,
        )
        cache.longest = 0  # As after `truncate`: the host no longer knows the lengths.
        parts.drafter.look_ahead(text, levels)

    def _seen_by_row(self, draft: Tensor) -> Tensor | None:
        if self._seen is None:
            return None
        seen, places = (
            self._seen[:, None].repeat(1, draft.shape[1] + 1, 1),
            self._text.counting(draft.shape[1]),
        )
        seen[:, 1:].scatter_(2, draft[:, torch.minimum(places[:, None], places)], True)
        return seen

    def _chosen(self, logits: Tensor, seen: Tensor | None, first: int) -> tuple[Tensor, Tensor]:
        """The tokens and their scores, as [sequences, rows]. The rows are a draft's from `first` on."""
        text, flat, keys = self._text, logits.flatten(0, 1), self._keys
        if keys is not None:
            keys = (keys + text.lengths) + text.counting(first + logits.shape[1])[first:]
        choose(self._settings, flat, seen, keys, choice := Choice.empty(self._scratch[: len(flat)]))
        return choice.tokens.view(len(logits), -1), choice.scores.view(len(logits), -1)

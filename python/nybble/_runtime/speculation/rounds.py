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

from nybble._runtime.decoder import Decoder
from nybble._runtime.network import Network
from nybble._runtime.replay import Loop, NamedStep, generator_lock
from nybble._runtime.sampling import Choice, Step, choose, draw_noise
from nybble._runtime.settings import Settings
from nybble._runtime.speculation.drafter import Drafter
from nybble._runtime.speculation.pacer import Costs, Pacer
from nybble._runtime.speculation.text import Text


class Parts(NamedTuple):
    """They hold weights, so they last only for a call."""

    network: Network
    decoder: Decoder
    drafter: Drafter


class _Report(NamedTuple):
    """Of one sequence's round. In the outbox, its tokens and their scores follow in turn."""

    new: int  # Tokens.
    left: int  # The most that may follow.
    guesses: int
    right: int
    level: int  # Of the evidence for the next draft.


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
        self._outbox = like.new_zeros(sequences, len(_Report._fields) + 2 * rows, dtype=torch.float64)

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
        with generator_lock:
            hidden = torch.stack([own[-1:] for own in outputs])
            self._accept(parts, hidden, logits[:, None], ids[:, :0], self._noise(1))
        parts.drafter.begin(self._text, outputs, kept, self._has_run)
        self._has_run = True

    def steps(self, parts: Parts) -> Generator[Step, None, None]:
        """Each has a token of every sequence, so one that is ahead waits. An ended one gives token 0."""
        sequences, drafter = len(self._outbox), parts.drafter
        costs = Costs.of(parts.network, drafter.network, sequences)
        pacer = Pacer(drafter.priors, costs, self._settings.max_draft)
        waiting: list[deque[tuple[int, float]]] = [deque() for _ in range(sequences)]
        reports = [_Report(0, self._text.tokens.shape[1], 0, 0, 0)] * sequences

        def rounds() -> Iterator[NamedStep]:
            while running := [report for report in reports if report.left]:
                paused = pacer.paused
                length = pacer.next_length([r.level for r in running], max(r.left for r in running) - 1)
                if length and paused:
                    drafter.catch_up(self._text, paused)
                yield length, partial(self._round, parts, length)

        with closing(self._loop.run(rounds(), self._outbox.view(-1))) as outboxes:
            for outbox in outboxes:
                for sequence, row in enumerate(outbox.view(sequences, -1).tolist()):
                    report, rest = (
                        _Report(*map(int, row[: len(_Report._fields)])),
                        row[len(_Report._fields) :],
                    )
                    if report.new:
                        pacer.record(reports[sequence].level, report.guesses, report.right)
                    waiting[sequence] += zip(map(int, rest[: 2 * report.new : 2]), rest[1::2], strict=False)
                    reports[sequence] = report
                while any(waiting) and all(w or not r.left for w, r in zip(waiting, reports, strict=True)):
                    tokens, scores = zip(
                        *(own.popleft() if own else (0, 0.0) for own in waiting), strict=True
                    )
                    yield list(tokens), list(scores)

    def _round(self, parts: Parts, length: int) -> None:
        (network, decoder, drafter), text, noise = parts, self._text, self._noise(length + 1)

        def pick(logits: Tensor, place: int) -> Tensor:
            return self._chosen(logits, self._seen, None if noise is None else noise[:, place])[0]

        guesses = drafter.guess(text, length, pick)
        tokens = torch.cat([text.at(text.lengths - 1), guesses[:, :length]], 1)
        x = network.body.embed_tokens(tokens)
        hidden = decoder.step(x, network.side(x, tokens))
        self._accept(parts, hidden, network.logits(hidden), guesses, noise)

    def _accept(
        self, parts: Parts, hidden: Tensor, logits: Tensor, guesses: Tensor, noise: Tensor | None
    ) -> None:
        """Row i of a sequence follows its first i guesses. A sequence that has ended stays as it is."""
        text, rows = self._text, logits.shape[1]
        chosen, scores = self._chosen(logits, self._seen_by_row(guesses[:, : rows - 1]), noise)
        right = _leading(guesses == chosen[:, : guesses.shape[1]])
        before_stop = _leading(~self._is_stop[chosen])
        count = torch.minimum(torch.minimum(right, before_stop).clamp_(max=rows - 1) + 1, self._left)
        self._left.sub_(count).mul_(count <= before_stop)
        if self._seen is not None:
            self._seen.scatter_(1, chosen.where(text.counting(rows) < count, chosen[:, :1]), True)
        first = text.lengths - 1
        text.append(chosen, count)
        parts.decoder.cache.truncate((first + count)[:, 0])
        level = parts.drafter.observe(text, hidden, first)

        tried, fields = torch.full_like(right, guesses.shape[1]), len(_Report._fields)
        self._outbox[:, :fields] = torch.cat([count, self._left, tried, right, level], 1)
        self._outbox[:, fields::2][:, :rows] = chosen
        self._outbox[:, fields + 1 :: 2][:, :rows] = scores

    def _seen_by_row(self, draft: Tensor) -> Tensor | None:
        if self._seen is None:
            return None
        seen, places = (
            self._seen[:, None].repeat(1, draft.shape[1] + 1, 1),
            self._text.counting(draft.shape[1]),
        )
        seen[:, 1:].scatter_(2, draft[:, torch.minimum(places[:, None], places)], True)
        return seen

    def _noise(self, rows: int) -> Tensor | None:
        shape = len(self._outbox), rows, len(self._is_stop)
        return draw_noise(shape, self._outbox.device) if self._settings.samples else None

    def _chosen(self, logits: Tensor, seen: Tensor | None, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """The tokens and their scores, as [sequences, rows]."""
        flat = logits.flatten(0, 1)
        seen, noise = (None if own is None else own.reshape(flat.shape) for own in (seen, noise))
        choose(self._settings, flat, seen, choice := Choice.empty(len(flat), flat.device), noise)
        return choice.tokens.view(len(logits), -1), choice.scores.view(len(logits), -1)


def _leading(flags: Tensor) -> Tensor:
    """How many are true at the start of each row."""
    return flags.cumprod(1).sum(1, keepdim=True)

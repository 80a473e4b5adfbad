"""Decoding of causal models: token by token, or several at a time by checking a draft."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx

from mlx_commit import TokenStats
from mlx_commit.decoding.checks import check_logits, checked_ids, require_function
from mlx_commit.decoding.device import Clock, Table, read_back, wired_memory
from mlx_commit.decoding.protocols import CausalModel, Drafter, TokenIds
from mlx_commit.decoding.results import Decoding, Step
from mlx_commit.decoding.rows import Guesses, Row
from mlx_commit.decoding.sampler import Sampler
from mlx_commit.decoding.settings import GREEDY, Sampling, Stopping
from mlx_commit.decoding.views import TokenView


def decode_tokens(
    model: CausalModel,
    prompt: Sequence[int],
    stopping: Stopping,
    *,
    sampling: Sampling = GREEDY,
    drafter: Drafter | None = None,
) -> Decoding:
    """Continue `prompt`, which for an encoder-decoder model holds the decoder's start tokens.

    With a `drafter`, each pass also checks its guess and commits the part that the model would
    have produced anyway. The tokens are the same with or without one, sampled ones too. No draft
    takes the sequence past the model's `trim_limit`, if it has one.

    Without drafts, a model that has `reads_views` gets its next pass queued before this one is
    read back, so that the device never waits for the host.
    """
    require_function("model", model)
    if drafter is not None:
        require_function("drafter", drafter)
    row = Row(0, prompt, stopping, sampling)
    if not row.prompt:
        raise ValueError("the prompt is empty; a causal model needs at least one start token")
    loop = _TokenLoop(model, row, drafter)
    return Decoding(loop.steps(), 1, loop.clock)


class _TokenLoop:
    def __init__(self, model: CausalModel, row: Row, drafter: Drafter | None) -> None:
        self.model, self.row, self.drafter = model, row, drafter
        self.clock = Clock()
        self._seed = row.sampling.pick_seed()
        self._notes: dict[Any, Any] = {}
        self._trim_limit = getattr(model, "trim_limit", None) or math.inf

    def steps(self) -> Iterator[Step]:
        row, queued = self.row, None
        with wired_memory:
            while not row.stop_reason:
                room = self._room_for_drafts()
                draft = self._draft(room) if room else ()
                stats, queued = queued or self._launch(draft), None
                try:
                    if not room and row.remaining > 1 and _reads_views(self.model):
                        queued = self._launch(stats.sampled_ids)
                finally:  # If the next pass fails, this one's token is still good.
                    yield self._commit(stats, draft)

    def _room_for_drafts(self) -> int:
        if self.drafter is None:
            return 0
        length = len(self.row.prompt) + len(self.row.generated)
        return int(max(min(self.row.remaining - 1, self._trim_limit - length), 0))

    def _draft(self, room: int) -> TokenIds:
        assert self.drafter is not None
        view = TokenView(self.row, (), self._notes)
        return checked_ids("a draft", self.drafter(_as_read_by(self.drafter, view)))[:room]

    def _launch(self, tail: TokenIds | mx.array) -> TokenStats:
        """Queue the pass over the committed tokens and `tail`: a draft, or an unread token."""
        view, sampling = TokenView(self.row, tail, self._notes), self.row.sampling
        count = 1 if isinstance(tail, mx.array) else len(tail) + 1
        token_ids = _as_read_by(self.model, view)
        with self.clock:
            logits = self.model(token_ids, count)
        check_logits(logits, count)

        # Each position is a batch row with its own history and its own key, so that it draws
        # the same token whichever pass it falls in.
        ends, window = range(len(view) - count + 1, len(view) + 1), sampling.repetition_window
        recent: Any = (view[max(end - window, 0) : end] for end in ends)
        if sampling.repetition_penalty and isinstance(tail, mx.array):
            recent = view.last(window)
        generators = (random.Random(f"{self._seed} {end}") for end in ends)
        stats = Sampler([sampling] * count, recent).stats(logits, generators)
        with self.clock:
            mx.async_eval(stats.sampled_ids, stats.sampled_confidence, stats.entropy)
        return stats

    def _commit(self, stats: TokenStats, draft: TokenIds) -> Step:
        with self.clock:
            token_ids = tuple(read_back(stats.sampled_ids))
            confidence, entropy = Table(stats.sampled_confidence)[0], Table(stats.entropy)[0]
        self.row.check_usable(confidence[0])
        length = 1
        for guess in draft:
            if guess != token_ids[length - 1] or math.isnan(confidence[length]):
                break
            length += 1
        guesses = Guesses(token_ids, confidence, entropy)
        return self.row.commit(guesses, range(length), length, "draft" if draft else "next")


def _reads_views(reader: object) -> bool:
    return bool(getattr(reader, "reads_views", False))


def _as_read_by(reader: object, view: TokenView) -> Any:
    return view if _reads_views(reader) else view[:]

"""Decoding of causal models: token by token, or several at a time by checking a draft."""

import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlx_commit.decoding.checks import check_logits, checked_ids, require_function
from mlx_commit.decoding.guesses import Draws, Readout
from mlx_commit.decoding.protocols import CausalModel, Drafter, TokenIds
from mlx_commit.decoding.results import Step
from mlx_commit.decoding.rows import Row, RowSettings
from mlx_commit.decoding.settings import GREEDY, Sampling, Stopping
from mlx_commit.decoding.stepping import Advance, Decoding, Loop
from mlx_commit.decoding.views import TokenView, as_read_by, reads_views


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

    Without drafts or a grammar, a model that has `reads_views` gets its next pass queued before
    this one is read back, so that the device never waits for the host.
    """
    return Decoding(_TokenLoop(model, drafter), [prompt], [stopping], [sampling])


class _TokenLoop(Loop[Row]):
    def __init__(self, model: CausalModel, drafter: Drafter | None) -> None:
        super().__init__(model)
        if drafter is not None:
            require_function("drafter", drafter)
        self._drafter = drafter
        self._trim_limit = getattr(model, "trim_limit", None) or math.inf
        self.regroup([])

    def new_row(self, index: int, settings: RowSettings) -> Row:
        if not settings.prompt:
            raise ValueError("the prompt is empty; a causal model needs at least one start token")
        return Row(index, settings)

    def regroup(self, rows: list[Row]) -> None:
        self._notes: dict[Any, Any] = {}
        self._queued: Draws | BaseException | None = None

    def run_pass(self, rows: list[Row]) -> Advance[Row]:
        (row,) = rows
        room = self._room_for_drafts(row)
        draft = self._draft(row, room) if room else ()
        draws, self._queued = self._queued or self._launch(row, draft), None
        if isinstance(draws, BaseException):
            raise draws
        may_queue = reads_views(self.model) and row.sampling.grammar is None
        if may_queue and not room and row.remaining > 1:
            try:
                self._queued = self._launch(row, draws.stats.sampled_ids[0])
            except (Exception, KeyboardInterrupt) as error:  # This pass's token is still good.
                self._queued = error
        with self.clock:
            readout = Readout(draws, draws.stats.sampled_ids)

        def advance(_: int, row: Row) -> Step:
            step = _commit(row, readout, draft)
            if step.stop_reason and isinstance(self._queued, KeyboardInterrupt):
                raise self._queued  # No next pass will.
            return step

        return advance

    def _room_for_drafts(self, row: Row) -> int:
        if self._drafter is None:
            return 0
        length = len(row.prompt) + len(row.generated)
        return int(max(min(row.remaining - 1, self._trim_limit - length), 0))

    def _draft(self, row: Row, room: int) -> TokenIds:
        assert self._drafter is not None
        view = as_read_by(self._drafter, self._view(row, ()))
        return checked_ids("a draft", self._drafter(view))[:room]

    def _launch(self, row: Row, tail: TokenIds | mx.array) -> Draws:
        """Queue the pass over the committed tokens and `tail`: a draft, or an unread token."""
        count = 1 if isinstance(tail, mx.array) else len(tail) + 1
        token_ids = as_read_by(self.model, self._view(row, tail))
        with self.clock:
            logits = self.model(token_ids, count)
        check_logits(logits, count)
        after = tail[None] if isinstance(tail, mx.array) else mx.array([tail]) if tail else None
        draws = self.sampler.propose_next(logits[None], after)
        with self.clock:
            mx.async_eval(draws)
        return draws

    def _view(self, row: Row, tail: TokenIds | mx.array) -> TokenView:
        return TokenView(row.prompt, row.generated, len(row.generated), tail, self._notes)


def _commit(row: Row, readout: Readout, draft: TokenIds) -> Step:
    guesses = row.guesses(readout, 0, len(draft) + 1)
    row.check_usable(guesses.confidence[0])
    length = 1
    for guess in draft:
        if guess != guesses.token_ids[length - 1] or math.isnan(guesses.confidence[length]):
            break
        length += 1
    return row.commit(
        guesses, range(length), length, "draft" if draft else "next", row.shown(draft)
    )

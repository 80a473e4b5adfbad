"""Decoding of causal models: token by token, or several at a time by checking a draft."""

import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlx_commit.decoding.checks import check_logits, checked_ids, require_function
from mlx_commit.decoding.drafts.drafters import Drafting, ModelDrafter, as_input
from mlx_commit.decoding.loops.rows import Row, RowSettings
from mlx_commit.decoding.loops.stepping import Advance, Decoding, Loop
from mlx_commit.decoding.protocols import CausalModel, Drafter, TokenIds, rewind
from mlx_commit.decoding.results import Step
from mlx_commit.decoding.sampler.guesses import Draws, Guesses, Readout, on_host
from mlx_commit.decoding.settings import GREEDY, Sampling, Stopping
from mlx_commit.decoding.views import TokenView, as_read_by, reads_views


def decode_tokens(
    model: CausalModel,
    prompt: Sequence[int],
    stopping: Stopping,
    *,
    sampling: Sampling = GREEDY,
    drafter: Drafter | ModelDrafter | None = None,
) -> Decoding:
    """Continue `prompt`, which for an encoder-decoder model holds the decoder's start tokens.

    With a `drafter`, each pass also checks a draft, and commits part of it and one token more.
    Greedy tokens are the same with or without one. So are sampled ones, except under a
    `ModelDrafter`, where they follow the same distribution. No draft takes the sequence past the
    `trim_limit` of either model, if it has one.

    Without drafts or a grammar, a model that has `reads_views` gets its next pass queued before
    this one is read back, so that the device never waits for the host.
    """
    return Decoding(_TokenLoop(model, drafter), [prompt], [stopping], [sampling])


class _TokenLoop(Loop[Row]):
    def __init__(self, model: CausalModel, drafter: Drafter | ModelDrafter | None) -> None:
        super().__init__(model)
        self._drafter = drafter
        self._vocab: int | None = getattr(model, "vocab_size", None)
        self._draft_limit = getattr(model, "trim_limit", None) or math.inf
        if isinstance(drafter, ModelDrafter):
            limits = _trim_limit(model, "model"), _trim_limit(drafter.model, "drafter's model")
            self._draft_limit = min(*limits, drafter.context_length or math.inf)
        elif drafter is not None:
            require_function("drafter", drafter)

    def new_row(self, index: int, settings: RowSettings) -> Row:
        if not settings.prompt:
            raise ValueError("the prompt is empty; a causal model needs at least one start token")
        return Row(index, settings)

    def regroup(self, rows: list[Row]) -> None:
        self._notes: dict[Any, Any] = {}
        self._queued: Draws | BaseException | None = None
        self._drafting = None
        if rows and isinstance(self._drafter, ModelDrafter):
            self._drafting = Drafting(self._drafter, rows[0].prompt)

    def run_pass(self, rows: list[Row]) -> Advance[Row]:
        (row,) = rows
        room = self._room_for_drafts(row)
        # Until the model's vocabulary is known, another model could draft a token that it lacks.
        if room and self._drafting and self._vocab:
            with self.clock:
                drafts, draft_logits = self._drafting(
                    self.sampler, row.generated, room, self._vocab
                )
            return self._verify(row, drafts, draft_logits)
        draft = self._draft(row)[:room] if room else ()
        draws, self._queued = self._queued or self._launch(row, draft), None
        if isinstance(draws, BaseException):
            raise draws
        may_queue = reads_views(self.model) and row.sampling.grammar is None
        if may_queue and not room and row.remaining > 1:
            try:
                self._queued = self._launch(row, draws.stats.sampled_ids)
            except (Exception, KeyboardInterrupt) as error:  # This pass's token is still good.
                self._queued = error
        with self.clock:
            readout = Readout(draws, draws.stats.sampled_ids)

        def advance(_: int, row: Row) -> Step:
            guesses = row.guesses(readout, 0, len(draft) + 1)
            step = _commit(row, guesses, draft, _matching(guesses, draft))
            if draft:
                rewind(self.model, len(row.prompt) + len(row.generated) - 1)
            if step.stop_reason and isinstance(self._queued, KeyboardInterrupt):
                raise self._queued  # No next pass will.
            return step

        return advance

    def _room_for_drafts(self, row: Row) -> int:
        if self._drafter is None:
            return 0
        length = len(row.prompt) + len(row.generated)
        return int(max(min(row.remaining - 1, self._draft_limit - length), 0))

    def _draft(self, row: Row) -> TokenIds:
        if not callable(self._drafter):
            return ()
        return checked_ids("a draft", self._drafter(as_read_by(self._drafter, self._view(row, ()))))

    def _launch(self, row: Row, tail: TokenIds | mx.array) -> Draws:
        """Queue the pass over the committed tokens and `tail`: a draft, or an unread token."""
        logits = self._logits(row, tail, 1 if isinstance(tail, mx.array) else len(tail) + 1)
        after = tail[None] if isinstance(tail, mx.array) else mx.array([tail]) if tail else None
        draws = self.sampler.propose_next(logits, after)
        with self.clock:
            mx.async_eval(draws)
        return draws

    def _verify(self, row: Row, drafts: mx.array, draft_logits: mx.array) -> Advance[Row]:
        inputs = as_input(drafts)
        logits = self._logits(row, inputs, len(inputs) + 1)
        token_ids, lengths = self.sampler.verify(logits, drafts, draft_logits)
        draws = self.sampler.propose_next(logits, drafts, token_ids)
        with self.clock:
            readout = Readout(draws, lengths, inputs)
        (length,) = readout.verdict
        guesses = row.guesses(readout, 0, max(length, 1))
        if length and self._drafting:
            rewind(self.model, kept := len(row.prompt) + len(row.generated) + length - 1)
            self._drafting.rewind(kept)
        return lambda *_: _commit(row, guesses, tuple(on_host(inputs)), length)

    def _logits(self, row: Row, tail: TokenIds | mx.array, count: int) -> mx.array:
        token_ids = as_read_by(self.model, self._view(row, tail, count - 1))
        with self.clock:
            logits: mx.array = self.model(token_ids, count)
        check_logits(logits, count)
        self._vocab = logits.shape[-1]
        return logits[None]

    def _view(self, row: Row, tail: TokenIds | mx.array, guessed: int = 0) -> TokenView:
        return TokenView(row.prompt, row.generated, len(row.generated), tail, self._notes, guessed)


def _trim_limit(model: CausalModel, name: str) -> float:
    limit: float | None = getattr(model, "trim_limit", None)
    if limit is None and not getattr(model, "can_trim", True):
        raise ValueError(
            f"a rejected draft is taken back, which the recurrent cache of the {name} cannot do; "
            "use a model with a KV cache, or no drafter"
        )
    return math.inf if limit is None else limit


def _matching(guesses: Guesses, draft: TokenIds) -> int:
    """The length of the part of a draft that the model drew too, and one token more."""
    length = 1
    for guess in draft:
        if guess != guesses.token_ids[length - 1] or math.isnan(guesses.confidence[length]):
            break
        length += 1
    return length


def _commit(row: Row, guesses: Guesses, draft: TokenIds, length: int) -> Step:
    row.check_usable(guesses.confidence[0] if length else math.nan)
    return row.commit(
        guesses, range(length), length, "draft" if draft else "next", row.shown(draft)
    )

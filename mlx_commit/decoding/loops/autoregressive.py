"""Decoding of causal models: token by token, or several at a time by checking a draft."""

import math
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import mlx.core as mx

from mlx_commit.decoding.checks import check_logits, checked_ids, require_function
from mlx_commit.decoding.drafts.costs import PassCost
from mlx_commit.decoding.drafts.lookup import Guess, Guesser, PromptLookup
from mlx_commit.decoding.drafts.model import Drafting, ModelDrafter, as_input
from mlx_commit.decoding.drafts.sizing import Sizer
from mlx_commit.decoding.loops.rows import Row, RowSettings
from mlx_commit.decoding.loops.stepping import Advance, Decoding, Loop
from mlx_commit.decoding.protocols import CausalModel, Drafter, TokenIds, rewind
from mlx_commit.decoding.results import Step, StepReason
from mlx_commit.decoding.sampler.batch import matched
from mlx_commit.decoding.sampler.guesses import Draws, Readout, on_host
from mlx_commit.decoding.settings import GREEDY, Sampling, Stopping
from mlx_commit.decoding.views import TokenView, as_read_by, reads_views


def decode_tokens(
    model: CausalModel,
    prompt: Sequence[int],
    stopping: Stopping,
    *,
    sampling: Sampling = GREEDY,
    drafter: Drafter | ModelDrafter | None = None,
    pass_cost: PassCost | None = None,
) -> Decoding:
    """Continue `prompt`, which for an encoder-decoder model holds the decoder's start tokens.

    With a `drafter`, each pass also checks a draft, and commits part of it and one token more.
    Greedy tokens are the same with or without one. So are sampled ones, except under a
    `ModelDrafter`, where they follow the same distribution. No draft takes the sequence past the
    `trim_limit` of either model, if it has one.

    A `PromptLookup` sends only as many guesses as are worth their time. `pass_cost(n)` is the cost
    of a pass over `n` tokens, in any unit. Without it, costs are measured, and stay with the model.
    A request with a seed takes a fixed, cautious cost instead.

    Without a draft or a grammar, a model that has `reads_views` gets its next pass queued before
    this one is read back, so that the device never waits for the host.
    """
    if pass_cost is not None:
        require_function("pass_cost", pass_cost)
    loop: _TokenLoop
    if isinstance(drafter, ModelDrafter):
        loop = _DraftModelLoop(model, drafter)
    elif type(drafter).__call__ is PromptLookup.__call__:  # A subclass may guess in its own way.
        loop = _LookupLoop(model, drafter, pass_cost)  # type: ignore[arg-type]
    else:
        if drafter is not None:
            require_function("drafter", drafter)
        loop = _TokenLoop(model, drafter)
    return Decoding(loop, [prompt], [stopping], [sampling])


class _TokenLoop(Loop[Row]):
    """Sends whatever its drafter returns, if it has one."""

    def __init__(self, model: CausalModel, drafter: Drafter | None = None) -> None:
        super().__init__(model)
        self._drafter = drafter
        self._vocab: int | None = getattr(model, "vocab_size", None)

    def new_row(self, index: int, settings: RowSettings) -> Row:
        if not settings.prompt:
            raise ValueError("the prompt is empty; a causal model needs at least one start token")
        return Row(index, settings)

    def regroup(self, rows: list[Row]) -> None:
        self._notes: dict[Any, Any] = {}
        self._queued: Draws | BaseException | None = None
        self._may_queue = reads_views(self.model) and all(r.sampling.grammar is None for r in rows)

    def run_pass(self, rows: list[Row]) -> Advance[Row]:
        (row,) = rows
        queued, self._queued = self._queued, None
        if isinstance(queued, BaseException):
            raise queued
        draft = () if queued else self._draft(row)
        start = time.perf_counter()
        draws = queued or self._draws(row, draft)
        token_ids = verdict = draws.stats.sampled_ids
        if draft:
            drawn = mx.where(mx.isnan(draws.stats.sampled_confidence), -1, token_ids)
            verdict = matched(drawn[None], mx.array([draft])).lengths
        building = time.perf_counter() - start
        with self.clock:
            mx.async_eval(verdict, draws)
        if self._may_queue and not draft and row.remaining > 1 and not self._waits(row, queued):
            try:
                self._queued = self._draws(row, token_ids)
                with self.clock:
                    mx.async_eval(self._queued)
            except (Exception, KeyboardInterrupt) as error:  # This pass's token is still good.
                self._queued = error
        with self.clock:
            readout = Readout(draws, verdict)
        seconds, length = time.perf_counter() - start, readout.verdict[0] if draft else 1

        def advance(_: int, row: Row) -> Step:
            step = _commit(row, readout, draft, len(draft) + 1, length)
            rewinding = self._rewind(row) if draft else 0.0
            if row.steps > 1 and not (queued or self._queued):  # The first also reads the prompt.
                is_rejected = length <= len(draft)
                self._learn(len(draft) + 1, seconds, building, rewinding if is_rejected else None)
            if step.stop_reason and isinstance(self._queued, KeyboardInterrupt):
                raise self._queued  # No next pass will.
            return step

        return advance

    def _draft(self, row: Row) -> TokenIds:
        if self._drafter is None or not (room := self._room(row)):
            return ()
        draft = self._drafter(as_read_by(self._drafter, self._view(row, ())))
        return checked_ids("a draft", draft)[:room]

    def _waits(self, row: Row, queued: Draws | None) -> bool:
        """Whether the next pass may have a draft, and so needs this one's token first."""
        return self._drafter is not None and self._room(row) > 0

    def _learn(self, width: int, seconds: float, building: float, rewinding: float | None) -> None:
        pass

    @cached_property
    def _limit(self) -> float:
        """Reading it may make the model check its rollback, so it waits for the first draft."""
        return _trim_limit(self.model)

    def _room(self, row: Row) -> int:
        return int(max(min(row.remaining - 1, self._limit - _length(row)), 0))

    def _rewind(self, row: Row) -> float:
        start = time.perf_counter()
        with self.clock:
            rewind(self.model, _length(row) - 1)
        return time.perf_counter() - start

    def _draws(self, row: Row, tail: TokenIds | mx.array) -> Draws:
        """Build the pass over the committed tokens and `tail`: a draft, or an unread token."""
        if isinstance(tail, mx.array):
            return self.sampler.propose_next(self._logits(row, tail, 0), tail[None])
        logits = self._logits(row, tail, len(tail))
        return self.sampler.propose_next(logits, mx.array([tail]) if tail else None)

    def _logits(self, row: Row, tail: TokenIds | mx.array, guessed: int) -> mx.array:
        token_ids = as_read_by(self.model, self._view(row, tail, guessed))
        with self.clock:
            logits: mx.array = self.model(token_ids, guessed + 1)
        check_logits(logits, guessed + 1)
        self._vocab = logits.shape[-1]
        return logits[None]

    def _view(self, row: Row, tail: TokenIds | mx.array, guessed: int = 0) -> TokenView:
        return TokenView(row.prompt, row.generated, len(row.generated), tail, self._notes, guessed)


class _LookupLoop(_TokenLoop):
    """Guesses from the row's own text, and sends as many as are worth their time."""

    def __init__(self, model: CausalModel, lookup: PromptLookup, cost: PassCost | None) -> None:
        super().__init__(model)
        self._most, self._pass_cost = lookup.max_tokens, cost

    def regroup(self, rows: list[Row]) -> None:
        super().regroup(rows)
        if not rows:
            vars(self).pop("_guesser", None)
            return
        # A bound method is made anew each time.
        owner = getattr(self.model, "__self__", self.model)
        self._sizer = Sizer(
            getattr(owner, "module", owner),
            self._pass_cost,
            is_repeatable=rows[0].sampling.seed is not None,
            rereads=getattr(self.model, "rereads", False),
            queues=self._may_queue,
        )
        self._guesser, self._seen = Guesser(rows[0].prompt, self._sizer.rates), 0
        self._end = math.inf  # the model's limit, once a draft has been wanted

    def _draft(self, row: Row) -> TokenIds:
        guess = self._look(row)
        if (count := self._sizer.width([guess], _length(row)) - 1) == 0:
            return ()
        self._end = self._limit
        draft = guess.token_ids[: min(count, self._room(row))]
        if parser := self.sampler.parser(row.slot):
            del draft[parser.allowed_length(draft) :]
        return tuple(draft)

    def _waits(self, row: Row, queued: Draws | None) -> bool:
        guess = self._look(row) if queued else self._guess
        return self._sizer.should_wait([guess], _length(row), is_sized=not queued)

    def _learn(self, width: int, seconds: float, building: float, rewinding: float | None) -> None:
        self._sizer.learn(width, seconds, building, rewinding)

    def _look(self, row: Row) -> Guess:
        self._guesser.extend(row.generated[self._seen :])
        self._seen, parser = len(row.generated), self.sampler.parser(row.slot)
        most = int(max(min(self._most, row.remaining - 1, self._end - _length(row)), 0))
        self._guess = self._guesser.guess(most, parser.forced(most) if parser else ())
        return self._guess


class _DraftModelLoop(_TokenLoop):
    """A smaller model draws each draft, which is verified by blocks."""

    def __init__(self, model: CausalModel, drafter: ModelDrafter) -> None:
        super().__init__(model)
        self._small = drafter

    def regroup(self, rows: list[Row]) -> None:
        super().regroup(rows)
        self._drafting = Drafting(self._small, rows[0].prompt) if rows else None

    def run_pass(self, rows: list[Row]) -> Advance[Row]:
        (row,) = rows
        # Until the model's vocabulary is known, another model could draft a token that it lacks.
        if not (self._vocab and (drafting := self._drafting) and (room := self._room(row))):
            return super().run_pass(rows)
        with self.clock:
            drafts, draft_logits = drafting(self.sampler, row.generated, room, self._vocab)
        inputs = as_input(drafts)
        logits = self._logits(row, inputs, len(inputs))
        token_ids, lengths = self.sampler.verify(logits, drafts, draft_logits)
        draws = self.sampler.propose_next(logits, drafts, token_ids)
        with self.clock:
            readout = Readout(draws, lengths, inputs)

        def advance(_: int, row: Row) -> Step:
            (length,) = readout.verdict
            step = _commit(row, readout, tuple(on_host(inputs)), max(length, 1), length)
            self._rewind(row)
            drafting.rewind(_length(row) - 1)
            return step

        return advance

    def _waits(self, row: Row, queued: Draws | None) -> bool:
        return self._room(row) > 0

    @cached_property
    def _limit(self) -> float:
        limits = _trim_limit(self.model), _trim_limit(self._small.model)
        return min(*limits, self._small.context_length or math.inf)


def _length(row: Row) -> int:
    return len(row.prompt) + len(row.generated)


def _trim_limit(model: CausalModel) -> float:
    limit: float | None = getattr(model, "trim_limit", None)
    return math.inf if limit is None else limit


def _commit(row: Row, readout: Readout, draft: TokenIds, width: int, length: int) -> Step:
    guesses = row.guesses(readout, 0, width)
    row.check_usable(guesses.confidence[0] if length else math.nan)
    reason: StepReason = "draft" if draft else "next"
    return row.commit(guesses, range(length), length, reason, row.shown(draft), len(draft))

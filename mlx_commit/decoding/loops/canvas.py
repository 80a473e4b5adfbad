"""The rolling canvas: propose, commit, shift each row by its own length, refill the tail."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from mlx_commit import AcceptanceRule, CommitPolicy, CommitState, TokenStats, commit_step
from mlx_commit.decoding.checks import check_logits, require_type
from mlx_commit.decoding.device import mask_of, padded_ids
from mlx_commit.decoding.loops.decision import (
    Commit,
    Decision,
    batched_policy,
    keeping_draws,
    may_read,
    proposal_for,
)
from mlx_commit.decoding.loops.rows import RandomIds, Row, RowSettings
from mlx_commit.decoding.loops.state import Shift, Unshifted
from mlx_commit.decoding.loops.stepping import Advance, BatchDecoding, Loop
from mlx_commit.decoding.protocols import CanvasModel, FeedbackModel, LastStep, TokenIds
from mlx_commit.decoding.results import Step, StepReason
from mlx_commit.decoding.sampler.batch import preceding
from mlx_commit.decoding.sampler.guesses import Draws, Guesses, Readout, on_host
from mlx_commit.decoding.settings import GREEDY, Sampling, Stopping
from mlx_commit.decoding.views import DeferredCanvasRow, reads_views
from mlx_commit.ops.arguments import integer

# A policy may have its jumps turned off, so waiting needs a limit of its own.
_MAX_IDLE_STEPS = 256
_DEFAULT_POLICY = CommitPolicy()
_POLICY_STATE_FILL = Unshifted(1), Unshifted(), Unshifted()  # `commit_step` shifts it itself
_STATS_FILL = {"sampled_ids": -1, "greedy_ids": -1}


@dataclass(frozen=True)
class Canvas:
    """The canvas that a model expects. Give either `vocab_size` or `mask_id`.

    With `vocab_size`, open positions hold the last proposal and the tail is refilled with random
    ids. With `mask_id`, every open position holds the mask, which is never proposed. `causal` says
    that a position sees only those before it, so it is a candidate only if the proposal left all of
    them as they were.

    `state_fill` is what new positions of the model's state hold: a number, an array, `Unshifted()`
    or a tree of those like the state, in which one may stand for a whole branch. It is zero
    wherever it is silent. With `feedback`, the model also gets a `LastStep`.
    """

    width: int
    vocab_size: int | None = None
    mask_id: int | None = None
    causal: bool = False
    state_fill: Any = field(default=0, hash=False)
    feedback: bool = False

    def __post_init__(self) -> None:
        integer("Canvas", "width", self.width, 1)
        if (self.vocab_size is None) == (self.mask_id is None):
            raise ValueError("a canvas needs exactly one of vocab_size and mask_id")
        if self.mask_id is None:
            integer("Canvas", "vocab_size", self.vocab_size, 1)
        else:
            integer("Canvas", "mask_id", self.mask_id, 0)

    @property
    def waiting_helps(self) -> bool:
        """Whether a step that commits nothing changes what the first position sees."""
        return self.mask_id is None and not self.causal


def decode_canvas(
    model: CanvasModel | FeedbackModel,
    prompts: Sequence[Sequence[int]],
    canvas: Canvas,
    stopping: Stopping | Sequence[Stopping],
    *,
    commit: Commit | Sequence[Commit | None] | None = None,
    sampling: Sampling | Sequence[Sampling] = GREEDY,
) -> BatchDecoding:
    """Continue each prompt under a budget policy (by default `CommitPolicy()`) or a rule.

    Where waiting cannot help, on a masked or a causal canvas, a policy jumps at once. There it
    always takes the drawn tokens, and as many as the likeliest tokens' confidence allows.

    With a `jump_failure_budget` below 1 a jump can come up empty. The row then fails: at once where
    it cannot wait, and otherwise after 256 idle steps, or the policy's own limits if higher.

    A position that a rule accepts keeps its token, which the model sees, and is committed once
    all before it are accepted too.

    `stopping`, `commit` and `sampling` may be lists with one for each prompt. A row's tokens never
    depend on the rest of the batch.
    """
    return BatchDecoding(Rolling(model, canvas), prompts, stopping, sampling, commit)


class RollingRow(Row):
    def __init__(self, index: int, settings: RowSettings, canvas: Canvas) -> None:
        super().__init__(index, settings)
        self.canvas = canvas
        if canvas.vocab_size is not None:
            self._noise = RandomIds(settings, canvas.vocab_size)
        self.token_ids = self._refill(canvas.width)
        # A position is closed once a rule has accepted it, until the prefix reaches it.
        self.is_open = bytearray([True]) * canvas.width
        self._kept: Guesses | None = None
        self.rolled = canvas.width
        self.idle_steps = 0
        self.patience = 1
        commit = settings.commit
        self.rule = commit if isinstance(commit, AcceptanceRule) else None
        self.policy = commit if isinstance(commit, CommitPolicy) else _DEFAULT_POLICY
        if self.rule is None:
            self._adopt(self.policy)

    def closed_offsets(self) -> list[int]:
        return [offset for offset, is_open in enumerate(self.is_open) if not is_open]

    def follow_policy(self, guesses: Guesses, length: int, jumped: bool) -> Step:
        self._check_progress(
            guesses, length, "a jump_failure_budget of 1 or more always lets a jump through"
        )
        reason: StepReason = "jump" if jumped else "budget" if length else "wait"
        step = self.commit(guesses, range(length), length, reason, self.shown(self.token_ids))
        return self._roll(guesses, step)

    def follow_rule(self, guesses: Guesses, mask: list[bool]) -> Step:
        mask[0] |= self.was_refused  # The grammar will take this token, if no other.
        accepted = list(itertools.compress(range(len(mask)), mask))
        self._check_progress(guesses, len(accepted), "a rule must accept at least one candidate")
        if self._kept is not None:
            guesses.restore(self._kept, self.closed_offsets())
        for offset in accepted:
            self.is_open[offset] = False
        length = (self.is_open + b"\1").index(True)
        step = self.commit(guesses, accepted, length, "rule", self.shown(self.token_ids))
        # What follows a token that the grammar refused is open again.
        later = self.is_open[length:] if step.length == length else bytearray()
        self.is_open = later.ljust(self.canvas.width, b"\1")
        self._kept = guesses.between(length) if False in later else None
        return self._roll(guesses, step)

    def _adopt(self, policy: CommitPolicy) -> None:
        """Give the policy all the row's stop ids, and make it fit the canvas."""
        stop_ids = self.stopping.stop_token_ids
        limit = policy.max_ponder_steps if self.canvas.waiting_helps else 1
        self.policy = dataclasses.replace(policy, stop_token_ids=stop_ids, max_ponder_steps=limit)
        if self.canvas.waiting_helps:
            self.patience = max(_MAX_IDLE_STEPS, limit or 0, policy.stagnation_threshold)

    def _check_progress(self, guesses: Guesses, accepted: int, advice: str) -> None:
        self.check_usable(guesses.confidence[0])
        self.idle_steps = 0 if accepted else self.idle_steps + 1
        if self.idle_steps >= self.patience:
            raise self.error(f"the row cannot advance; {advice}")

    def _roll(self, guesses: Guesses, step: Step) -> Step:
        self.rolled = step.length
        if self.canvas.mask_id is None:
            self.token_ids = tuple(guesses.token_ids[step.length :]) + self._refill(step.length)
        else:
            token_ids = [self.canvas.mask_id] * self.canvas.width
            for offset in self.closed_offsets() if self._kept else ():
                token_ids[offset] = guesses.token_ids[step.length + offset]
            self.token_ids = tuple(token_ids)
        return step

    def _refill(self, count: int) -> TokenIds:
        if self.canvas.mask_id is not None:
            return (self.canvas.mask_id,) * count
        return self._noise(count) if count else ()


class Rolling(Loop[RollingRow]):
    def __init__(self, model: Any, canvas: Canvas) -> None:
        self.canvas = require_type("canvas", canvas, Canvas)
        super().__init__(model, canvas.mask_id)
        # What one pass leaves for the next, in the order of its rows.
        self._places: dict[int, int] = {}
        self._state: Any = None
        self._stats: TokenStats | None = None
        self._policy_state: CommitState | None = None

    def new_row(self, index: int, settings: RowSettings) -> RollingRow:
        return RollingRow(index, settings, self.canvas)

    def regroup(self, rows: list[RollingRow]) -> None:
        self._decision = Decision([row.rule for row in rows])
        self._has_policy = any(row.rule is None for row in rows)
        self._policies = batched_policy([row.policy for row in rows])
        if not self._has_policy:
            self._policy_state = None
        if not rows:
            self._places, self._state, self._stats = {}, None, None

    def run_pass(self, rows: list[RollingRow]) -> Advance[RollingRow]:
        width, decision = self.canvas.width, self._decision
        last = self._carry_over(rows)
        remaining = [min(row.remaining, width) for row in rows]
        draws = self._propose(rows, self._call_model(rows, last, max(remaining)))
        self._stats = stats = draws.stats

        candidates = accepted = lengths = jumps = None
        if decision.rules or self.canvas.causal or min(remaining) < width:
            candidates = self._candidates(rows, stats)
        if decision.rules:
            assert candidates is not None
            accepted = self._accepted(rows, draws, candidates)
        if self._has_policy:
            state = self._policy_state or CommitState.initial(len(rows), width)
            judged = stats if self.canvas.waiting_helps else keeping_draws(stats)
            found, self._policy_state = commit_step(
                judged, state, self._policies, valid_mask=candidates
            )
            lengths, jumps = found.commit_lengths, found.jump_rows
        verdict = lengths if accepted is None else accepted
        assert verdict is not None
        with self.clock:
            readout = Readout(draws, verdict, lengths, jumps, self._policy_state)
        committed, jumped = (() if x is None else on_host(x) for x in (lengths, jumps))

        def advance(place: int, row: RollingRow) -> Step:
            if row.rule is None:
                is_greedy = bool(jumped[place]) and self.canvas.waiting_helps
                guesses = row.guesses(readout, place, width, greedy=is_greedy)
                return row.follow_policy(guesses, committed[place], bool(jumped[place]))
            decision.check(place)
            return row.follow_rule(row.guesses(readout, place, width), readout.verdict[place])

        return advance

    def _carry_over(self, rows: list[RollingRow]) -> LastStep | None:
        """Bring what the last pass left into line with the rows of this one."""
        places, lengths = [self._places.get(row.index) for row in rows], [r.rolled for r in rows]
        shift = Shift(places, lengths, len(self._places), self.canvas.width)
        if not shift.keeps_rows:
            self._places = {row.index: place for place, row in enumerate(rows)}
        if all(place is None for place in places):
            self._state = self._policy_state = None
            return None
        self._state = shift(self._state, self.canvas.state_fill)
        if not shift.keeps_rows:
            self._policy_state = shift(self._policy_state, _POLICY_STATE_FILL)
        if not self.canvas.feedback:
            return None
        idle_steps = mx.array([row.idle_steps for row in rows])
        return LastStep(shift(self._stats, _STATS_FILL), mx.array(lengths), idle_steps)

    def _call_model(self, rows: list[RollingRow], last: LastStep | None, reach: int) -> mx.array:
        as_view = reads_views(self.model)
        shown = tuple(
            DeferredCanvasRow(
                r.index, r.context(len(r.generated), as_view), r.token_ids, r.remaining
            )
            for r in rows
        )
        feedback = (last,) if self.canvas.feedback else ()
        with self.clock:
            output = self.model(shown, self._state, *feedback)
        if not isinstance(output, tuple | list) or len(output) != 2:
            raise ValueError("a canvas model must return its logits and a state, which may be None")
        logits: mx.array = output[0]
        self._state = output[1]
        batch, width = len(rows), self.canvas.width
        # Positions that no row can reach may be left out.
        is_cut = getattr(logits, "shape", ())[:-1] == (batch, reach)
        check_logits(logits, batch, reach if is_cut else width)
        if self._state is not None:  # a move that changes nothing, for its checks
            Shift(range(batch), (), batch, width)(self._state, self.canvas.state_fill)
        return logits

    def _propose(self, rows: list[RollingRow], logits: mx.array) -> Draws:
        """The draws, `[batch, width]`."""
        pending, reach = None, logits.shape[1]
        if self.sampler.has_penalties and self.canvas.causal:
            pending = preceding(padded_ids([row.token_ids[:reach] for row in rows]), range(reach))
        elif self.sampler.has_penalties:
            closed = [[row.token_ids[offset] for offset in row.closed_offsets()] for row in rows]
            pending = padded_ids(closed)[:, None]
        draws = self.sampler.propose(
            logits,
            attempts=[row.attempts for row in rows],
            pending=pending,
            margin=may_read(self._decision.rules, "margin"),
        )
        if not (missing := self.canvas.width - reach):
            return draws
        return draws.moved(lambda x: mx.pad(x, [(0, 0), (0, missing), (0, 0)][: x.ndim]))

    def _candidates(self, rows: list[RollingRow], stats: TokenStats) -> mx.array:
        candidates = mask_of([row.is_open[: row.remaining] for row in rows], self.canvas.width)
        if not self.canvas.causal:
            return candidates
        # Only where the canvas before already held what a commit would write.
        changed = stats.sampled_ids != padded_ids([row.token_ids for row in rows])
        return candidates & mx.equal(mx.cumsum(changed, axis=-1, inclusive=False), 0)

    def _accepted(self, rows: list[RollingRow], draws: Draws, candidates: mx.array) -> mx.array:
        """The positions that the rows' rules accept."""
        stats, decision = draws.stats, self._decision
        proposal = proposal_for(decision.rules, draws, [row.token_ids for row in rows])
        is_usable = ~mx.isnan(stats.sampled_confidence)
        if not self.canvas.causal or all(row.sampling.is_greedy for row in rows):
            return decision(proposal, candidates & is_usable)
        # A sampled causal row keeps the model's distribution only if it takes a prefix, whose
        # length the rule limits without seeing the draws or the candidates that follow from them.
        samples = mx.array([[not row.sampling.is_greedy] for row in rows])
        in_reach = mask_of([row.is_open[: row.remaining] for row in rows], self.canvas.width)
        likeliest = proposal._replace(
            token_ids=stats.greedy_ids, confidence=stats.greedy_confidence
        )
        accepted = decision(likeliest, mx.where(samples, in_reach, candidates) & is_usable)
        refused = ~accepted & (mx.arange(self.canvas.width) > 0)
        return mx.where(samples, candidates & mx.equal(mx.cumsum(refused, axis=-1), 0), accepted)

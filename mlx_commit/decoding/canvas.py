"""The rolling canvas: propose, commit, shift each row by its own length, refill the tail."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from mlx_commit import AcceptanceRule, CommitPolicy, CommitState, TokenStats, commit_step
from mlx_commit.decoding.checks import check_logits, require_type
from mlx_commit.decoding.deciders import Commit, accept_by_row, proposal_for
from mlx_commit.decoding.device import Table, mask_of, padded_ids, read_back
from mlx_commit.decoding.protocols import CanvasModel, CanvasRow, FeedbackModel, LastStep
from mlx_commit.decoding.results import Reason, Step
from mlx_commit.decoding.rows import Guesses
from mlx_commit.decoding.sampler import Sampler
from mlx_commit.decoding.settings import GREEDY, Sampling, Stopping
from mlx_commit.decoding.state import Shift, Unshifted
from mlx_commit.decoding.stepping import BatchDecoding, BatchRow, Loop, RowSettings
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
    ids. With `mask_id`, every open position holds the mask. `causal` says that a position sees
    only those before it, so it is a candidate only if the proposal left all of them as they were.

    `state_fill` is what new positions of the model's state hold: a number, an array, `Unshifted()`
    or a tree of those like the state. With `feedback`, the model also gets a `LastStep`.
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
    seeds: Sequence[int] | None = None,
) -> BatchDecoding:
    """Continue each prompt under a budget policy (by default `CommitPolicy()`) or a rule.

    Where waiting cannot help, a policy jumps at once. A position that a rule accepts keeps its
    token, which the model sees, and is committed once all before it are accepted too.

    `stopping`, `commit` and `sampling` may be lists with one for each prompt. A row's randomness
    comes from its prompt and its seed, never from the rest of the batch. `seeds` gives each row
    its own in place of `sampling.seed`, to sample one prompt many times.
    """
    return BatchDecoding(Rolling(model, canvas), prompts, stopping, sampling, commit, seeds)


class RollingRow(BatchRow):
    def __init__(
        self, index: int, prompt: Sequence[int], settings: RowSettings, canvas: Canvas
    ) -> None:
        super().__init__(index, prompt, settings)
        self.canvas = canvas
        self.token_ids = self._refill(canvas.width)
        # By position in the output: accepted by a rule, but not yet reached by the prefix.
        self.fixed: dict[int, tuple[int, float, float]] = {}
        self.is_open = bytearray([True]) * canvas.width
        self.rolled = canvas.width
        self.idle_steps = 0
        self.patience = 1
        commit = settings.commit
        self.rule = commit if isinstance(commit, AcceptanceRule) else None
        self.policy = commit if isinstance(commit, CommitPolicy) else _DEFAULT_POLICY
        if self.rule is None:
            self._adopt(self.policy)

    def follow_policy(self, guesses: Guesses, length: int, jumped: bool) -> Step:
        self._check_progress(
            guesses, length, "a jump_failure_budget of 1 or more always lets a jump through"
        )
        reason: Reason = "jump" if jumped else "budget" if length else "wait"
        return self._roll(guesses, range(length), length, reason)

    def follow_rule(self, guesses: Guesses, mask: list[bool]) -> Step:
        accepted = list(itertools.compress(range(len(mask)), mask))
        self._check_progress(guesses, len(accepted), "a rule must accept at least one candidate")
        start = len(self.generated)
        ids, confidence, entropy = guesses
        for position, guess in self.fixed.items():
            offset = position - start
            ids[offset], confidence[offset], entropy[offset] = guess
        for offset in accepted:
            self.is_open[offset] = False
        length = (self.is_open + b"\1").index(True)
        for position in range(start, start + length):
            self.fixed.pop(position, None)
        self.fixed |= {
            start + offset: (ids[offset], confidence[offset], entropy[offset])
            for offset in accepted
            if offset >= length
        }
        self.is_open = self.is_open[length:] + b"\1" * length
        return self._roll(guesses, accepted, length, "rule")

    def _adopt(self, policy: CommitPolicy) -> None:
        """Make the policy and the stopping agree on the stop ids, and the policy fit the canvas."""
        stop_ids = tuple(dict.fromkeys((*self.stopping.stop_token_ids, *policy.stop_token_ids)))
        if policy.stop_token_ids:
            self.stopping = dataclasses.replace(self.stopping, stop_token_ids=stop_ids)
        limit = policy.max_ponder_steps if self.canvas.waiting_helps else 1
        self.policy = dataclasses.replace(policy, stop_token_ids=stop_ids, max_ponder_steps=limit)
        if self.canvas.waiting_helps:
            self.patience = max(_MAX_IDLE_STEPS, limit or 0, policy.stagnation_threshold)

    def _check_progress(self, guesses: Guesses, accepted: int, advice: str) -> None:
        self.check_usable(guesses.confidence[0])
        self.idle_steps = 0 if accepted else self.idle_steps + 1
        if self.idle_steps >= self.patience:
            raise self.error(f"the row cannot advance; {advice}")

    def _roll(self, guesses: Guesses, accepted: Sequence[int], length: int, reason: Reason) -> Step:
        step = self.commit(guesses, accepted, length, reason)
        self.context += step.token_ids
        self.rolled = length
        if self.canvas.mask_id is None:
            self.token_ids = tuple(guesses.token_ids[length:]) + self._refill(length)
        elif not self.stop_reason:
            token_ids = [self.canvas.mask_id] * self.canvas.width
            for position, (token, _, _) in self.fixed.items():
                token_ids[position - len(self.generated)] = token
            self.token_ids = tuple(token_ids)
        return step

    def _refill(self, count: int) -> tuple[int, ...]:
        if self.canvas.mask_id is not None:
            return (self.canvas.mask_id,) * count
        return tuple(self.noise(self.canvas.vocab_size or 0, count)) if count else ()


class Rolling(Loop[RollingRow]):
    def __init__(self, model: Any, canvas: Canvas) -> None:
        super().__init__(model)
        self.canvas = require_type("canvas", canvas, Canvas)
        # What one pass leaves for the next, in the order of its rows.
        self._rows: list[RollingRow] = []
        self._state: Any = None
        self._stats: TokenStats | None = None
        self._last: LastStep | None = None
        self._policies: CommitPolicy | list[CommitPolicy] = []
        self._policy_state = CommitState.initial(0, canvas.width)

    def new_row(self, index: int, prompt: Sequence[int], settings: RowSettings) -> RollingRow:
        return RollingRow(index, prompt, settings, self.canvas)

    def run_pass(self, rows: list[RollingRow]) -> Iterator[Step]:
        self._carry_over(rows)
        width = self.canvas.width
        remaining = [min(row.remaining, width) for row in rows]
        logits = self._call_model(rows, max(remaining))
        sampler = Sampler([row.sampling for row in rows], (row.context for row in rows))
        stats = sampler.stats(logits, (row.generator for row in rows))
        if logits.shape[1] < width:
            stats = TokenStats(*map(self._widened, stats))
        self._stats = stats

        rules = [row.rule for row in rows]
        has_rules = any(rule is not None for rule in rules)
        candidates = accepted = decision = None
        if has_rules or self.canvas.causal or min(remaining) < width:
            candidates = self._candidates(rows, stats)
        if has_rules:
            assert candidates is not None
            canvases = [row.token_ids for row in rows]
            proposal = proposal_for(
                rules, stats, lambda: self._widened(sampler.margin(logits)), canvases
            )
            accepted = accept_by_row(
                rules, proposal, candidates & ~mx.isnan(stats.sampled_confidence)
            )
        if any(rule is None for rule in rules):
            decision, self._policy_state = commit_step(
                stats, self._policy_state, self._policies, valid_mask=candidates
            )

        masks = lengths = ()
        with self.clock:
            if accepted is not None:
                masks = read_back(accepted, stats[:5], decision)
            if decision is not None:
                lengths = read_back(decision.commit_lengths, stats[:5], decision.jump_rows)
        jumps = () if decision is None else Table(decision.jump_rows)[0]
        sampled = Table(stats.sampled_ids), Table(stats.sampled_confidence)
        entropy = Table(stats.entropy)
        greedy = (
            (Table(stats.greedy_ids), Table(stats.greedy_confidence)) if any(jumps) else sampled
        )
        for place, row in enumerate(rows):
            if row.stop_reason:
                continue
            ids, confidence = greedy if row.rule is None and jumps[place] else sampled
            guesses = Guesses(ids[place], confidence[place], entropy[place])
            if row.rule is None:
                yield row.follow_policy(guesses, lengths[place], bool(jumps[place]))
            else:
                yield row.follow_rule(guesses, masks[place])

    def _carry_over(self, rows: list[RollingRow]) -> None:
        """Bring what the last pass left into line with the rows of this one."""
        before = {row.index: place for place, row in enumerate(self._rows)}
        places, lengths = [before.get(row.index) for row in rows], [row.rolled for row in rows]
        shift = Shift(places, lengths, len(before), self.canvas.width)
        if not shift.keeps_rows:
            policies = [row.policy for row in rows]
            self._policies = policies[0] if len(set(policies)) == 1 else policies
        self._rows = rows
        if all(place is None for place in places):
            self._state = self._last = None
            self._policy_state = CommitState.initial(len(rows), self.canvas.width)
            return
        self._state = shift(self._state, self.canvas.state_fill)
        if not shift.keeps_rows:
            self._policy_state = shift(self._policy_state, _POLICY_STATE_FILL)
        if self.canvas.feedback:
            idle_steps = mx.array([row.idle_steps for row in rows])
            self._last = LastStep(shift(self._stats, _STATS_FILL), mx.array(lengths), idle_steps)

    def _call_model(self, rows: list[RollingRow], reach: int) -> mx.array:
        views = tuple(CanvasRow(r.index, r.context, r.token_ids, r.remaining) for r in rows)
        with self.clock:
            output = self.model(views, self._state, *[self._last] * self.canvas.feedback)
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

    def _candidates(self, rows: list[RollingRow], stats: TokenStats) -> mx.array:
        candidates = mask_of([row.is_open[: row.remaining] for row in rows], self.canvas.width)
        if not self.canvas.causal:
            return candidates
        # Only where the canvas before already held what a commit or a jump would write.
        token_ids = padded_ids([row.token_ids for row in rows])
        changed = (stats.sampled_ids != token_ids) | (stats.greedy_ids != token_ids)
        return candidates & mx.equal(mx.cumsum(changed, axis=-1, inclusive=False), 0)

    def _widened(self, array: mx.array) -> mx.array:
        return mx.pad(array, [(0, 0), (0, self.canvas.width - array.shape[1])])

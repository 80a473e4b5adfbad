"""The device's side of a canvas step: from statistics to the positions that are accepted."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from mlx_commit import AcceptanceRule, CommitPolicy, CommitState, Proposal, TokenStats, commit_step
from mlx_commit.decoding.rows import Guess, read_back

# A policy may have its jumps turned off, so waiting needs a limit of its own.
_MAX_IDLE_STEPS = 256


class Evidence(NamedTuple):
    """What a step knows about its `[batch, width]` positions."""

    stats: TokenStats
    canvas: mx.array
    candidates: mx.array
    remaining: mx.array
    margin: Callable[[], mx.array]


class PolicyDecider:
    """Accepts a prefix of each row through `commit_step`."""

    def __init__(self, policy: CommitPolicy, batch: int, width: int, *, may_wait: bool) -> None:
        self.policy = policy if may_wait else dataclasses.replace(policy, max_ponder_steps=1)
        self.state = CommitState.initial(batch, width)
        slowest = max(_MAX_IDLE_STEPS, policy.max_ponder_steps or 0, policy.stagnation_threshold)
        self.patience = slowest if may_wait else 1
        self.advice = "a jump_failure_budget of 1 or more always lets a jump through"

    def __call__(self, evidence: Evidence) -> list[list[Guess]]:
        stats = evidence.stats
        decision, self.state = commit_step(
            stats,
            self.state,
            self.policy,
            remaining_lengths=evidence.remaining,
            valid_mask=evidence.candidates,
        )
        jumped = decision.jump_rows[:, None]
        confidence = mx.where(jumped, stats.greedy_confidence, stats.sampled_confidence)
        accepted = mx.arange(confidence.shape[1]) < decision.commit_lengths[:, None]
        return read_back(decision.commit_token_ids, confidence, stats.entropy, accepted, jumped)

    def keep_rows(self, rows: mx.array) -> None:
        self.state = CommitState(*(field[rows] for field in self.state))


class RuleDecider:
    """Accepts any positions of each row through an acceptance rule."""

    patience = 1
    advice = "a rule must accept at least one candidate"

    def __init__(self, rule: AcceptanceRule) -> None:
        self.rule = rule

    def __call__(self, evidence: Evidence) -> list[list[Guess]]:
        stats = evidence.stats
        margin = evidence.margin() if self.rule.may_read("margin") else None
        proposal = Proposal.from_stats(stats, margin=margin, draft_ids=evidence.canvas)
        usable = evidence.candidates & ~mx.isnan(stats.sampled_confidence)
        accepted = self.rule(proposal, usable)
        return read_back(stats.sampled_ids, stats.sampled_confidence, stats.entropy, accepted)

    def keep_rows(self, rows: mx.array) -> None:
        """A rule remembers nothing between steps."""

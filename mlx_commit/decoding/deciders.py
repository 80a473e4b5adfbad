"""From a step's statistics to the positions that are accepted, under each row's own rule."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from mlx_commit import (
    AcceptanceRule,
    CommitPolicy,
    Proposal,
    TokenStats,
    fused_commit_failure_rate,
)
from mlx_commit.decoding.device import padded_ids
from mlx_commit.ops.acceptance import RuleFunction, as_rule

Commit = CommitPolicy | RuleFunction


def commit_for_row(commit: Any, place: int, rows: int) -> CommitPolicy | AcceptanceRule | None:
    """A row's policy or rule. Rows come and go, so each gets its own entry of a rule's arrays."""
    if commit is None or isinstance(commit, CommitPolicy):
        return commit
    if not callable(commit) or isinstance(commit, type):
        raise ValueError(f"commit must be a CommitPolicy or an acceptance rule, not {commit!r}")
    return _narrowed(as_rule(commit), place, rows)


def _narrowed(rule: AcceptanceRule, place: int, rows: int) -> AcceptanceRule:
    if not dataclasses.is_dataclass(rule) or not type(rule).__module__.startswith("mlx_commit."):
        return rule
    changes: dict[str, Any] = {}
    for name, value in vars(rule).items():
        if name == "rules":
            parts = tuple(_narrowed(part, place, rows) for part in value)
            if any(new is not old for new, old in zip(parts, value, strict=True)):
                changes[name] = parts
        elif isinstance(value, mx.array) and value.ndim > (name == "stop_token_ids"):
            if len(value) not in (1, rows):
                raise ValueError(f"the rule has {len(value)} values of {name} for {rows} prompts")
            changes[name] = value[place % len(value)]
    return dataclasses.replace(rule, **changes) if changes else rule


def proposal_for(
    rules: Sequence[AcceptanceRule | None],
    stats: TokenStats,
    margin: Callable[[], mx.array],
    canvas: Sequence[Sequence[int]],
) -> Proposal:
    """A proposal with the costly fields only if some rule may read them."""

    def is_read(field: str) -> bool:
        return any(rule is not None and rule.may_read(field) for rule in rules)

    return Proposal.from_stats(
        stats,
        margin=margin() if is_read("margin") else None,
        draft_ids=padded_ids(canvas, stats.entropy.shape[1]) if is_read("draft_ids") else None,
    )


def accept_by_row(
    rules: Sequence[AcceptanceRule | None], proposal: Proposal, candidates: mx.array
) -> mx.array:
    """Each row's accepted positions. Rows that share a rule share its launch."""
    distinct = list({id(rule): rule for rule in rules}.values())
    if len(distinct) == 1 and distinct[0] is not None:
        return distinct[0](proposal, candidates)
    accepted = mx.zeros_like(candidates)
    for rule in distinct:
        if rule is not None:
            own_rows = mx.array([[each is rule] for each in rules])
            accepted = accepted | rule(proposal, candidates & own_rows)
    return accepted


@dataclasses.dataclass(frozen=True)
class WithinBudget(AcceptanceRule):
    """A policy as a rule: the first candidates that fit its budget, or else its jump's budget."""

    policy: CommitPolicy

    @property
    def needs(self) -> tuple[str, ...]:
        return ("confidence", "entropy")

    def accept(self, proposal: Proposal, candidates: mx.array) -> mx.array:
        assert proposal.confidence is not None and proposal.entropy is not None
        policy = self.policy
        failure_rate = fused_commit_failure_rate(
            proposal.confidence,
            proposal.entropy,
            eps=policy.eps,
            entropy_weight=policy.entropy_weight,
            confidence_power=policy.confidence_power,
            top_k=policy.top_k,
            min_p=policy.min_p,
            target_confidence=policy.target_confidence,
            failure_budget=policy.failure_budget,
        )
        risk = mx.cumsum(mx.where(candidates, failure_rate, 0), axis=1)
        fits = candidates & (risk < policy.failure_budget)
        return mx.where(fits.any(axis=1, keepdims=True), fits, risk < policy.jump_failure_budget)

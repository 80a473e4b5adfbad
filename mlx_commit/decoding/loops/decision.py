"""From a pass's draws to the positions that are accepted, in one launch for each type of rule."""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, Self

import mlx.core as mx

from mlx_commit import AcceptanceRule, CommitPolicy, Proposal, fused_commit_failure_rate
from mlx_commit.decoding.device import padded_ids
from mlx_commit.decoding.sampler.guesses import Draws
from mlx_commit.ops.acceptance import RuleFunction, as_rule

Commit = CommitPolicy | RuleFunction


def commit_for_row(commit: Any, place: int, rows: int) -> CommitPolicy | AcceptanceRule | None:
    """A row's policy or rule. Rows come and go, so each gets its own entry of a rule's arrays."""
    if commit is None or isinstance(commit, CommitPolicy):
        return commit
    if not callable(commit) or isinstance(commit, type):
        raise ValueError(f"commit must be a CommitPolicy or an acceptance rule, not {commit!r}")
    return as_rule(commit).for_row(place, rows)


class Decision:
    """The rules of a batch's rows. Those of a kind become one, with its numbers by row."""

    def __init__(self, rules: Sequence[AcceptanceRule | None]) -> None:
        kinds: dict[Hashable, dict[int, AcceptanceRule]] = defaultdict(dict)
        for place, rule in enumerate(rules):
            if rule is not None:
                kinds[rule.batch_key][place] = rule
        self.rules: list[AcceptanceRule] = []
        self._groups: list[tuple[list[int], mx.array | None]] = []
        self._faults: dict[int, Exception] = {}
        places = range(len(rules))
        for members in kinds.values():
            first = next(iter(members.values()))
            self.rules.append(first.batched([members.get(place, first) for place in places]))
            is_all = len(members) == len(rules)
            is_member = None if is_all else mx.array([[place in members] for place in places])
            self._groups.append((list(members), is_member))

    def __call__(self, proposal: Proposal, candidates: mx.array) -> mx.array:
        """Each row's accepted positions. A rule that raises accepts none, until `check`."""
        accepted = None
        for rule, (places, is_member) in zip(self.rules, self._groups, strict=True):
            try:
                own = rule(proposal, candidates if is_member is None else candidates & is_member)
            except Exception as error:
                self._faults |= dict.fromkeys(places, error)
            else:
                accepted = own if accepted is None else accepted | own
        return mx.zeros_like(candidates) if accepted is None else accepted

    def check(self, place: int) -> None:
        if place in self._faults:
            raise self._faults[place]


def may_read(rules: Sequence[AcceptanceRule | None], field: str) -> bool:
    return any(rule is not None and rule.may_read(field) for rule in rules)


def proposal_for(
    rules: Sequence[AcceptanceRule | None], draws: Draws, canvases: Sequence[Sequence[int]]
) -> Proposal:
    width = draws.stats.entropy.shape[1]
    draft_ids = padded_ids(canvases, width) if may_read(rules, "draft_ids") else None
    return Proposal.from_stats(draws.stats, draws.margin, draft_ids)


@dataclasses.dataclass(frozen=True)
class WithinBudget(AcceptanceRule):
    """A policy as a rule: the first candidates that fit its budget, or else its jump's budget."""

    risk: tuple[tuple[str, Any], ...]
    """The keywords of `fused_commit_failure_rate`."""
    budget: float | mx.array
    jump_budget: float | mx.array

    @classmethod
    def of(cls, policy: CommitPolicy) -> Self:
        risk = {
            "eps": policy.eps,
            "entropy_weight": policy.entropy_weight,
            "confidence_power": policy.confidence_power,
            "top_k": policy.top_k,
            "min_p": policy.min_p,
        }
        if policy.target_confidence is not None:
            risk["target_confidence"] = policy.target_confidence
            risk["failure_budget"] = policy.failure_budget
        return cls(tuple(risk.items()), policy.failure_budget, policy.jump_failure_budget)

    @property
    def needs(self) -> tuple[str, ...]:
        return ("confidence", "entropy")

    @property
    def batch_key(self) -> Hashable:
        return WithinBudget, self.risk

    def batched(self, rules: Sequence[Any]) -> Self:
        budgets = mx.array([[rule.budget] for rule in rules])
        return type(self)(self.risk, budgets, mx.array([[rule.jump_budget] for rule in rules]))

    def accept(self, proposal: Proposal, candidates: mx.array) -> mx.array:
        assert proposal.confidence is not None and proposal.entropy is not None
        rates = fused_commit_failure_rate(proposal.confidence, proposal.entropy, **dict(self.risk))
        risk = mx.cumsum(mx.where(candidates, rates, 0), axis=1)
        fits = candidates & (risk < self.budget)
        return mx.where(fits.any(axis=1, keepdims=True), fits, risk < self.jump_budget)

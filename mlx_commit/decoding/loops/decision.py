"""From a pass's draws to the positions that are accepted, in one launch for each type of rule."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import mlx.core as mx

from mlx_commit import AcceptanceRule, CommitPolicy, Proposal, TokenStats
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


def batched_policy(policies: list[CommitPolicy]) -> CommitPolicy | list[CommitPolicy]:
    """The rows' policies as `commit_step` is quickest to take them."""
    return policies[0] if len(set(policies)) == 1 else policies


def keeping_draws(stats: TokenStats) -> TokenStats:
    """What a policy that never waits is shown: the drawn ids, with the likeliest ids' confidence.

    A jump then takes the draws too. If a draw's own confidence decided whether it is kept, the
    unlikely ones would be drawn again more often, and come too seldom.
    """
    return stats._replace(greedy_ids=stats.sampled_ids, sampled_confidence=stats.greedy_confidence)

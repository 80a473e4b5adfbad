"""The reward that policy tuning maximises."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .agreement import token_match


@dataclasses.dataclass(frozen=True)
class RewardWeights:
    """Every number in the reward. A weight is named after its component.

    A prompt's reward is the sum of the components, and a policy's is the mean over prompts. Counts
    are divided by the length of the longer output. "Right" means equal to the reference, and
    confidence is the policy's own. An empty output earns nothing above 0.

    Counted at each step, with their sum over a decode kept within `step_cap` of 0:
        progress: Positions committed, once each.
        confidence: Their confidence.
        idle: Subtracts steps that commit nothing new.
        jump_runs: Subtracts 1 for the first jump in a row after `free_jumps`, then 2, and so on.
        over_budget: Subtracts passes beyond `pass_budget` times the reference's.

    Counted at the end, each as a share in [0, 1] times its weight and `end_scale`:
        agreement: The token match.
        stopping: One less the difference in length.
        calibration: One less the Brier score: the mean squared gap between a token's confidence
            and 1 if it is right, or 0 if not.
        passes_saved: The share of passes saved, times the token match.
        confident_errors: Subtracts wrong tokens with a confidence of `confident_from` or more.
        excess_errors: Subtracts wrong tokens beyond the sum of the budgets that steps claimed.
    """

    progress: float = 0.4
    confidence: float = 0.2
    idle: float = 0.3
    jump_runs: float = 0.05
    over_budget: float = 0.5
    step_cap: float = 0.75
    free_jumps: int = 2
    pass_budget: float = 1.0

    agreement: float = 0.55
    stopping: float = 0.10
    calibration: float = 0.10
    passes_saved: float = 0.25
    confident_errors: float = 0.5
    excess_errors: float = 0.5
    end_scale: float = 5.0
    confident_from: float = 0.8


DEFAULT_WEIGHTS = RewardWeights()


class CommittedToken(NamedTuple):
    position: int
    confidence: float


@dataclasses.dataclass(frozen=True)
class RewardStep:
    """One forward pass: what it committed, and the failure budget that it claimed to keep."""

    commits: Sequence[CommittedToken] = ()
    failure_budget: float = 0.0
    jumped: bool = False


@dataclasses.dataclass(frozen=True)
class Episode:
    """One decode. Committed positions index `token_ids`, which has no stop token."""

    token_ids: Sequence[int]
    steps: Sequence[RewardStep]


@dataclasses.dataclass(frozen=True)
class Reward:
    """Signed components, which add up to the total."""

    components: Mapping[str, float]

    @property
    def total(self) -> float:
        return sum(self.components.values())


def score_episode(
    episode: Episode,
    reference_ids: Sequence[int],
    reference_passes: int,
    weights: RewardWeights = DEFAULT_WEIGHTS,
) -> Reward:
    length = max(len(episode.token_ids), len(reference_ids), 1)
    components = _step_components(episode, length, reference_passes, weights)
    steps_total = sum(components.values())
    capped = min(max(steps_total, -weights.step_cap), weights.step_cap)
    components["step_cap"] = capped - steps_total
    components |= _end_components(episode, length, reference_ids, reference_passes, weights)
    earned = sum(components.values())
    components["empty_output"] = -earned if earned > 0 and not episode.token_ids else 0.0
    return Reward(components)


def mean_reward(rewards: Sequence[Reward]) -> Reward:
    names = rewards[0].components
    return Reward({name: statistics.fmean(r.components[name] for r in rewards) for name in names})


def _first_commits(episode: Episode) -> dict[int, float]:
    """Each output position's confidence when it was first committed."""
    confidences: dict[int, float] = {}
    for step in episode.steps:
        for position, confidence in step.commits:
            if position < len(episode.token_ids):
                confidences.setdefault(position, confidence)
    return confidences


def _step_components(
    episode: Episode, length: int, reference_passes: int, weights: RewardWeights
) -> dict[str, float]:
    seen: set[int] = set()
    idle = run = jump_cost = 0
    for step in episode.steps:
        positions = {commit.position for commit in step.commits}
        if positions <= seen:
            idle += 1  # Waiting between two jumps does not end their run.
        else:
            run = run + 1 if step.jumped else 0
            jump_cost += max(run - weights.free_jumps, 0)
        seen |= positions
    confidences = _first_commits(episode)
    extra_passes = max(len(episode.steps) - weights.pass_budget * reference_passes, 0)
    return {
        "progress": weights.progress * len(confidences) / length,
        "confidence": weights.confidence * sum(confidences.values()) / length,
        "idle": -weights.idle * idle / length,
        "jump_runs": -weights.jump_runs * jump_cost / length,
        "over_budget": -weights.over_budget * extra_passes / length,
    }


def _end_components(
    episode: Episode,
    length: int,
    reference_ids: Sequence[int],
    reference_passes: int,
    weights: RewardWeights,
) -> dict[str, float]:
    confidences = _first_commits(episode)
    wrong = {
        position
        for position in confidences
        if position >= len(reference_ids) or episode.token_ids[position] != reference_ids[position]
    }
    squared_errors = [(c - (position not in wrong)) ** 2 for position, c in confidences.items()]
    confident_errors = sum(confidences[position] >= weights.confident_from for position in wrong)
    claimed_errors = sum(min(step.failure_budget, len(step.commits)) for step in episode.steps)
    agreement = token_match(reference_ids, episode.token_ids)
    shares = {
        "agreement": agreement,
        "stopping": 1 - abs(len(episode.token_ids) - len(reference_ids)) / length,
        "calibration": 1 - statistics.fmean(squared_errors) if confidences else 0.0,
        # Passes that were saved by being wrong are not paid.
        "passes_saved": agreement * max(1 - len(episode.steps) / max(reference_passes, 1), 0),
        "confident_errors": -confident_errors / length,
        "excess_errors": -max(len(wrong) - claimed_errors, 0) / length,
    }
    return {name: weights.end_scale * getattr(weights, name) * s for name, s in shares.items()}

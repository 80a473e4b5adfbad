"""Search the commit policy's parameters for the highest reward."""

import dataclasses
import itertools
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mlx.core as mx

from mlx_commit import CommitPolicy, fused_commit_confidence
from mlx_commit.decoding import DecodeError, Result, Step
from mlx_commit.integrations.text import TextModel

from .agreement import token_match
from .decoders import Decoder, output_ids
from .defaults import DEFAULT_MAX_TOKENS, DEFAULT_TRIALS
from .memo import PassMemo
from .progress import progress_bar
from .reward import (
    DEFAULT_WEIGHTS,
    CommittedToken,
    Episode,
    Reward,
    RewardStep,
    RewardWeights,
    mean_reward,
    score_episode,
)
from .suites import Prompt, split_suite

SEARCH_SPACE: dict[str, tuple[float, ...]] = {
    "failure_budget": (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2),
    "jump_failure_budget": (1.0, 1.5, 2.0, 3.0),
    "entropy_weight": (0.0, 0.5, 1.0),
    "confidence_power": (0.5, 1.0, 2.0),
}
# Searched for diffusion models alone: the others never wait.
WAITING_SPACE: dict[str, tuple[float, ...]] = {
    "stagnation_threshold": (1, 3, 6, 12),
    "min_progress": (0.005, 0.02),
}


@dataclasses.dataclass(frozen=True)
class PolicyTrial:
    """One policy's results on some prompts. The reward and the token match are their means."""

    policy: CommitPolicy
    reward: Reward
    token_match: float
    tokens: int
    passes: int

    @property
    def tokens_per_pass(self) -> float:
        return self.tokens / max(self.passes, 1)

    def to_dict(self) -> dict[str, Any]:
        return {
            "policy": dataclasses.asdict(self.policy),
            "reward": self.reward.total,
            "components": dict(self.reward.components),
            "token_match": self.token_match,
            "tokens": self.tokens,
            "passes": self.passes,
            "tokens_per_pass": self.tokens_per_pass,
        }


@dataclasses.dataclass(frozen=True)
class Split:
    """The default and the winning policy on one part of the suite."""

    prompts: Sequence[Prompt]
    defaults: PolicyTrial
    winner: PolicyTrial

    def to_dict(self) -> dict[str, Any]:
        return {
            "prompts": [prompt.id for prompt in self.prompts],
            "defaults": self.defaults.to_dict(),
            "winner": self.winner.to_dict(),
        }


@dataclasses.dataclass(frozen=True)
class TuneReport:
    tuning: Split
    held_out: Split | None  # None only in the report of a `TuneInterrupt`
    trials: Sequence[PolicyTrial]  # on the tuning prompts, best first
    weights: RewardWeights
    passes_needed: int
    passes_computed: int

    @property
    def policy(self) -> CommitPolicy:
        return self.tuning.winner.policy

    def to_dict(self) -> dict[str, Any]:
        return {
            "policy": dataclasses.asdict(self.policy),
            "partial": self.held_out is None,
            "held_out": self.held_out and self.held_out.to_dict(),
            "tuning": self.tuning.to_dict(),
            "passes_needed": self.passes_needed,
            "passes_computed": self.passes_computed,
            "weights": dataclasses.asdict(self.weights),
            "trials": [trial.to_dict() for trial in self.trials],
        }


class TuneInterrupt(KeyboardInterrupt):
    """Ctrl-C during a search. `report` ranks the finished trials, and has no held-out part."""

    def __init__(self, report: TuneReport) -> None:
        super().__init__()
        self.report = report


def sample_policies(
    lm: TextModel, count: int = DEFAULT_TRIALS, seed: int = 0
) -> list[CommitPolicy]:
    """The defaults, then points of the search space in random order, up to `count` in all."""
    space = SEARCH_SPACE | (WAITING_SPACE if lm.has_canvas_state else {})
    points: list[Any] = [
        dict(zip(space, v, strict=True)) for v in itertools.product(*space.values())
    ]
    random.Random(seed).shuffle(points)
    return list(dict.fromkeys([CommitPolicy(), *(CommitPolicy(**p) for p in points)]))[:count]


def tune(
    lm: TextModel,
    prompts: Sequence[Prompt],
    *,
    policies: Sequence[CommitPolicy] | None = None,
    weights: RewardWeights = DEFAULT_WEIGHTS,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    progress: bool = False,
) -> TuneReport:
    """Pick the best of `policies` on half of the prompts, and report on the other half.

    The default policy is always tried, and wins a tie. Policies that give the model the same input
    share that forward pass, in up to 2 GiB of logits. Ctrl-C raises `TuneInterrupt`, with a partial
    `report`.
    """
    tuning, held_out = split_suite(prompts)
    reference = Decoder(lm, max_tokens=max_tokens)
    reference.under(CommitPolicy()).check(prompts)
    others = sample_policies(lm) if policies is None else policies
    candidates = list(dict.fromkeys([CommitPolicy(), *others]))
    by_prompt: list[list[PolicyTrial]] = []

    def report(checked: Split | None) -> TuneReport:
        # Policies are compared on the same prompts, so one that is cut short counts only if alone.
        finished = [trials for trials in by_prompt if len(trials) == len(by_prompt[0])]
        trials = _by_policy(finished)
        ranked = sorted(trials, key=lambda trial: -trial.reward.total)
        return TuneReport(
            tuning=Split(tuning[: len(finished)], trials[0], ranked[0]),
            held_out=checked,
            trials=ranked,
            weights=weights,
            passes_needed=search.passes_needed,
            passes_computed=search.passes_computed,
        )

    with progress_bar(len(tuning) * len(candidates) + len(held_out) * 2, "decode", progress) as bar:
        search = _Search(reference, weights, bar.update)
        try:
            # Prompts are outermost, so that only one prompt's logits are held at a time.
            for prompt in tuning:
                by_prompt.append([])
                for trial in search.run(prompt, candidates):
                    by_prompt[-1].append(trial)
            finalists = [CommitPolicy(), report(None).policy]
            checks = [list(search.run(prompt, finalists)) for prompt in held_out]
        except KeyboardInterrupt as interrupt:
            if any(by_prompt):
                raise TuneInterrupt(report(None)) from interrupt
            raise
    return report(Split(held_out, *_by_policy(checks)))


@dataclasses.dataclass
class _Search:
    reference: Decoder
    weights: RewardWeights
    on_decode: Callable[[], object]
    passes_needed: int = 0
    passes_computed: int = 0

    def run(self, prompt: Prompt, policies: Sequence[CommitPolicy]) -> Iterator[PolicyTrial]:
        lm: Any = self.reference.lm
        memo = PassMemo()
        shared = memo.wrap(lm.model())

        def decode(decoder: Decoder) -> Result:
            model: Any = shared
            if lm.has_canvas_state:
                # The reference decodes in blocks, so it shares no pass with a rolling canvas.
                model = None if decoder is self.reference else memo.wrap_canvas(lm.model())
            decoding, computed = decoder.start(prompt, model), memo.computed
            try:
                decoding.finish()
            except DecodeError as error:
                # A policy that gets stuck is scored on what it had committed.
                if decoder is self.reference:
                    raise ValueError(
                        f"The reference fails on prompt {prompt.id}: {error}"
                    ) from None
            passes = decoding.result.forward_passes
            self.passes_needed += passes
            self.passes_computed += memo.computed - computed if model else passes
            return decoding.result

        expected = decode(self.reference)
        for policy in policies:
            yield self._score(policy, decode(self.reference.under(policy)), expected)
            self.on_decode()

    def _score(self, policy: CommitPolicy, result: Result, expected: Result) -> PolicyTrial:
        token_ids, expected_ids = output_ids(result), output_ids(expected)
        episode = Episode(token_ids, [_reward_step(step, policy) for step in result.steps])
        reward = score_episode(episode, expected_ids, expected.forward_passes, self.weights)
        match = token_match(expected_ids, token_ids)
        return PolicyTrial(policy, reward, match, len(result.token_ids), result.forward_passes)


def _reward_step(step: Step, policy: CommitPolicy) -> RewardStep:
    """A step, with the confidence that the policy itself placed in each token."""
    confidences: Any = fused_commit_confidence(
        mx.array(step.confidence),
        mx.array(step.entropy),
        eps=policy.eps,
        entropy_weight=policy.entropy_weight,
        confidence_power=policy.confidence_power,
        top_k=policy.top_k,
        min_p=policy.min_p,
        target_confidence=policy.target_confidence,
        failure_budget=policy.failure_budget,
    ).tolist()
    jumped = step.reason == "jump"
    return RewardStep(
        [CommittedToken(step.start + offset, confidences[offset]) for offset in step.accepted],
        policy.jump_failure_budget if jumped else policy.failure_budget,
        jumped,
    )


def _by_policy(by_prompt: Sequence[Sequence[PolicyTrial]]) -> list[PolicyTrial]:
    return [_combine(trials) for trials in zip(*by_prompt, strict=True)]


def _combine(trials: Sequence[PolicyTrial]) -> PolicyTrial:
    return PolicyTrial(
        policy=trials[0].policy,
        reward=mean_reward([trial.reward for trial in trials]),
        token_match=statistics.fmean(trial.token_match for trial in trials),
        tokens=sum(trial.tokens for trial in trials),
        passes=sum(trial.passes for trial in trials),
    )

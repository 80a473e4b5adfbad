"""How closely a candidate's tokens follow the reference's."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

from .suites import PASS_MARKS, Prompt

VERDICTS = ((0.95, "excellent"), (0.80, "good"), (0.50, "marginal"), (0.0, "insufficient"))


def token_match(reference: Sequence[int], candidate: Sequence[int]) -> float:
    """Equal positions over the longer output, so that stopping early earns nothing."""
    longer = max(len(reference), len(candidate))
    return (
        sum(a == b for a, b in zip(reference, candidate, strict=False)) / longer if longer else 1.0
    )


def first_divergence(reference: Sequence[int], candidate: Sequence[int]) -> int | None:
    """The first position, from 0, where the outputs differ or only one has ended."""
    for position, (a, b) in enumerate(zip(reference, candidate, strict=False)):
        if a != b:
            return position
    return None if len(reference) == len(candidate) else min(len(reference), len(candidate))


def verdict(pass_rate: float) -> str:
    return next(word for lowest, word in VERDICTS if pass_rate >= lowest)


@dataclasses.dataclass(frozen=True)
class Decoded:
    """One decode of one prompt. `error` says why it broke off, if it did."""

    token_ids: Sequence[int]
    text: str
    passes: int
    seconds: float
    error: str | None = None


@dataclasses.dataclass(frozen=True)
class PromptResult:
    prompt: Prompt
    reference: Decoded
    candidate: Decoded

    @property
    def token_match(self) -> float:
        return token_match(self.reference.token_ids, self.candidate.token_ids)

    @property
    def first_divergence(self) -> int | None:
        return first_divergence(self.reference.token_ids, self.candidate.token_ids)

    @property
    def passed(self) -> bool:
        return self.candidate.error is None and self.token_match >= PASS_MARKS[self.prompt.level]

    def to_dict(self) -> dict[str, Any]:
        return {
            "id": self.prompt.id,
            "level": self.prompt.level,
            "token_match": self.token_match,
            "passed": self.passed,
            "first_divergence": self.first_divergence,
            "reference": dataclasses.asdict(self.reference),
            "candidate": dataclasses.asdict(self.candidate),
        }


@dataclasses.dataclass(frozen=True)
class EvalReport:
    """The finished prompts of a run over `planned` prompts. Every prompt weighs the same."""

    results: Sequence[PromptResult]
    planned: int

    @property
    def partial(self) -> bool:
        return len(self.results) < self.planned

    @property
    def token_match(self) -> float:
        return statistics.fmean(result.token_match for result in self.results)

    @property
    def pass_rate(self) -> float:
        return sum(result.passed for result in self.results) / len(self.results)

    @property
    def verdict(self) -> str:
        return verdict(self.pass_rate)

    def by_level(self) -> dict[int, "EvalReport"]:
        levels: dict[int, list[PromptResult]] = {}
        for result in self.results:
            levels.setdefault(result.prompt.level, []).append(result)
        return {level: EvalReport(levels[level], len(levels[level])) for level in sorted(levels)}

    def summary(self) -> dict[str, Any]:
        return {
            "token_match": self.token_match,
            "pass_rate": self.pass_rate,
            "passed": sum(result.passed for result in self.results),
            "finished": len(self.results),
            "reference": _totals([result.reference for result in self.results]),
            "candidate": _totals([result.candidate for result in self.results]),
        }

    def to_dict(self) -> dict[str, Any]:
        return {
            **self.summary(),
            "verdict": self.verdict,
            "planned": self.planned,
            "partial": self.partial,
            "levels": [
                {"level": level, "pass_mark": PASS_MARKS[level], **part.summary()}
                for level, part in self.by_level().items()
            ],
            "prompts": [result.to_dict() for result in self.results],
        }


def _totals(outputs: Sequence[Decoded]) -> dict[str, float]:
    return {
        "tokens": sum(len(output.token_ids) for output in outputs),
        "passes": sum(output.passes for output in outputs),
        "seconds": sum(output.seconds for output in outputs),
    }

"""A precision plan against uniform quantisation within the same budget."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .agreement import EvalReport
from .checkpoint import read_headers
from .decoders import Decoder, load_model, quantized_copy
from .defaults import DEFAULT_MAX_TOKENS
from .precision import PrecisionPlan, uniform_plan
from .runner import evaluate_all
from .suites import Prompt


@dataclasses.dataclass(frozen=True)
class UniformComparison:
    """How closely each of the two follows the original weights."""

    plan: EvalReport
    uniform: EvalReport

    @property
    def outcome(self) -> str:
        """`win`, `loss` or `tie` for the plan, by token match."""
        lead = round(self.plan.token_match - self.uniform.token_match, 9)
        return "win" if lead > 0 else "loss" if lead < 0 else "tie"

    def to_dict(self) -> dict[str, Any]:
        return {
            "outcome": self.outcome,
            "plan": self.plan.to_dict(),
            "uniform": self.uniform.to_dict(),
        }


def compare_with_uniform(
    model: str | Path,
    plan: PrecisionPlan,
    bits: int | None,
    prompts: Sequence[Prompt],
    *,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    progress: bool = False,
    trust_remote_code: bool = False,
) -> UniformComparison:
    """Evaluate `plan` beside every weight at `bits`, with one token a pass."""
    uniform = uniform_plan(read_headers(model), bits)
    lm = load_model(model, trust_remote_code=trust_remote_code, prompts=prompts)
    candidates = [
        Decoder(quantized_copy(lm, model, choice)[0], max_tokens=max_tokens)
        for choice in (plan, uniform)
    ]
    reference = Decoder(lm, max_tokens=max_tokens)
    return UniformComparison(*evaluate_all(prompts, reference, candidates, progress=progress))

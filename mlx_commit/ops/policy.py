"""The settings of the failure-budget policy, and their file format."""

import os
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from mlx_commit.files import read_document, write_document

from .arguments import id_tuple, integer, number
from .confidence import FUSED_EPS
from .selection import JUMP_FAILURE_BUDGET


@dataclass(frozen=True)
class CommitPolicy:
    """The settings of :func:`commit_step`.

    Attributes:
        failure_budget: The summed failure rate that a normal commit must stay below.
        jump_failure_budget: The same for a jump. Above 1, a jump always commits something.
        stagnation_threshold: Idle steps after which a row that is not improving jumps.
        min_progress: The fall in failure rate per step that a row must beat to be improving.
        max_ponder_steps: Idle steps after which a row jumps regardless; None or 0 for no limit.
        progress_resets_stagnation: Mk1's rule. Progress resets the count of idle steps, and the
            row jumps whenever that count reaches ``stagnation_threshold``.
        stop_token_ids: A commit ends with the first of these.

    The others are the keywords of :func:`fused_commit_confidence`.
    """

    failure_budget: float = 0.2
    jump_failure_budget: float = JUMP_FAILURE_BUDGET
    stagnation_threshold: int = 12
    min_progress: float = 0.005
    max_ponder_steps: int | None = 64
    stop_token_ids: tuple[int, ...] = ()
    eps: float = FUSED_EPS
    entropy_weight: float = 1.0
    confidence_power: float = 2.0
    top_k: int | None = None
    min_p: float | None = None
    target_confidence: float | None = None
    progress_resets_stagnation: bool = False

    def __post_init__(self) -> None:
        def normalize(name: str, check: Any, *limits: float, **options: bool) -> None:
            value = check("CommitPolicy", name, getattr(self, name), *limits, **options)
            object.__setattr__(self, name, value)

        for name in ("failure_budget", "jump_failure_budget", "confidence_power"):
            normalize(name, number, 0, above=True)
        for name in ("min_progress", "entropy_weight"):
            normalize(name, number, 0)
        normalize("eps", number, 0, 0.5, above=True)
        normalize("stagnation_threshold", integer, 0)
        normalize("stop_token_ids", id_tuple)
        if not isinstance(self.progress_resets_stagnation, bool):
            raise ValueError(
                "[CommitPolicy] progress_resets_stagnation must be true or false, "
                f"not {self.progress_resets_stagnation!r}."
            )
        for name in ("max_ponder_steps", "top_k"):
            if getattr(self, name) is not None:
                normalize(name, integer, 0)
        for name in ("min_p", "target_confidence"):
            if getattr(self, name) is not None:
                normalize(name, number, 0, 1)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy as versioned JSON."""
        document = asdict(self)
        if not self.progress_resets_stagnation:  # So that earlier releases still read the file.
            del document["progress_resets_stagnation"]
        write_document(path, document)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a policy that :meth:`save` wrote. Settings that it omits keep their defaults."""
        return read_document(path, "policy", [field.name for field in fields(cls)], cls)

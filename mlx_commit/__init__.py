"""Fused MLX kernels that decide how many proposed tokens a parallel decoder may commit."""

from typing import TYPE_CHECKING, Any

from . import _mlx_check  # noqa: F401  # isort: skip
from . import compat
from .backends.choice import active_backend, available_backends, use_backend
from .ops.acceptance import AcceptanceRule, Proposal
from .ops.confidence import (
    FUSED_EPS,
    commit_target_confidence_bias,
    fused_commit_confidence,
    fused_commit_failure_rate,
)
from .ops.drafts import VerifiedDrafts, verify_drafts
from .ops.embedding import expected_embedding
from .ops.head import head_logprobs, head_stats
from .ops.lengths import (
    bounded_prefix_failure_commit_lengths,
    first_committed_token_lengths,
    prefix_failure_commit_lengths,
)
from .ops.logprobs import TopTokens, token_logprobs, top_tokens
from .ops.options import Options
from .ops.policy import CommitPolicy
from .ops.rules import CumulativeProduct, DraftMatch, EntropyBound, Factor, Threshold, TopK
from .ops.sampling import SampledTokens, sample_tokens
from .ops.selection import (
    COMMIT_REASON_FORCED_JUMP,
    COMMIT_REASON_NONE,
    COMMIT_REASON_NORMAL,
    COMMIT_REASON_TERMINAL,
    JUMP_FAILURE_BUDGET,
    MLXCommitPolicyDecision,
    infer_commit_reason,
    select_commit_lengths,
)
from .ops.stats import TokenStats, token_probabilities, token_stats, top_two_margin
from .ops.step import CommitDecision, CommitState, commit_step
from .ops.warming import warm_up

if TYPE_CHECKING:
    from .integrations.patching import patch
else:

    def __getattr__(name: str) -> Any:
        # Loaded on demand, so that importing the package loads nothing heavier than MLX.
        if name != "patch":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .integrations.patching import patch

        return patch


__version__ = "0.2.0"

__all__ = [
    "COMMIT_REASON_FORCED_JUMP",
    "COMMIT_REASON_NONE",
    "COMMIT_REASON_NORMAL",
    "COMMIT_REASON_TERMINAL",
    "FUSED_EPS",
    "JUMP_FAILURE_BUDGET",
    "AcceptanceRule",
    "CommitDecision",
    "CommitPolicy",
    "CommitState",
    "CumulativeProduct",
    "DraftMatch",
    "EntropyBound",
    "Factor",
    "MLXCommitPolicyDecision",
    "Options",
    "Proposal",
    "SampledTokens",
    "Threshold",
    "TokenStats",
    "TopK",
    "TopTokens",
    "VerifiedDrafts",
    "active_backend",
    "available_backends",
    "bounded_prefix_failure_commit_lengths",
    "commit_step",
    "commit_target_confidence_bias",
    "compat",
    "expected_embedding",
    "first_committed_token_lengths",
    "fused_commit_confidence",
    "fused_commit_failure_rate",
    "head_logprobs",
    "head_stats",
    "infer_commit_reason",
    "patch",
    "prefix_failure_commit_lengths",
    "sample_tokens",
    "select_commit_lengths",
    "token_logprobs",
    "token_probabilities",
    "token_stats",
    "top_tokens",
    "top_two_margin",
    "use_backend",
    "verify_drafts",
    "warm_up",
]

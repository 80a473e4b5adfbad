"""A fused drop-in for the older Mk1 commit policy, and for its statistics of the vocabulary.

The policy differs from the current one in three ways: a NaN confidence stays NaN, a waiting row's
stagnation counter resets whenever it makes progress, and either counter alone causes a jump.
Only its functions take `vocab_size`, which they ignore.

`canvas_vocab_statistics`, `oneshot_vocab_statistics`, `chunked_vocab_statistics` and
`dense_vocab_statistics` each return a `VocabStatistics`. Their `chunk_size` has no effect.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..contract.policy import SELECT_LENGTHS
from ..ops import lengths
from ..ops.arguments import number, scalar
from ..ops.confidence import FUSED_EPS, apply_confidence, confidence_settings
from ..ops.lengths import first_committed_token_lengths
from ..ops.selection import (
    JUMP_FAILURE_BUDGET,
    MLXCommitPolicyDecision,
    apply_selection,
    selection_settings,
)
from .mk1_vocabulary import (
    VOCAB_CHUNK_SIZE,
    VocabStatistics,
    canvas_vocab_statistics,
    chunked_vocab_statistics,
    dense_vocab_statistics,
    oneshot_vocab_statistics,
)

__all__ = [
    "FUSED_EPS",
    "JUMP_FAILURE_BUDGET",
    "VOCAB_CHUNK_SIZE",
    "CommitPolicyDecision",
    "VocabStatistics",
    "bounded_prefix_failure_commit_lengths",
    "canvas_vocab_statistics",
    "chunked_vocab_statistics",
    "dense_vocab_statistics",
    "first_committed_token_lengths",
    "fused_commit_confidence",
    "fused_commit_failure_rate",
    "oneshot_vocab_statistics",
    "prefix_failure_commit_lengths",
    "select_commit_lengths",
]


@dataclass(frozen=True)
class CommitPolicyDecision(MLXCommitPolicyDecision):
    """What :func:`select_commit_lengths` decided."""


def fused_commit_confidence(
    proposal_confidence: mx.array,
    token_entropy: mx.array,
    *,
    vocab_size: int = 256000,
    eps: float = FUSED_EPS,
) -> mx.array:
    """The current policy's confidence at its defaults. ``vocab_size`` is ignored."""
    settings = confidence_settings(eps, keep_nan=True)
    return apply_confidence(proposal_confidence, token_entropy, settings, None)


def fused_commit_failure_rate(
    proposal_confidence: mx.array, token_entropy: mx.array, **kwargs: Any
) -> mx.array:
    """One minus :func:`fused_commit_confidence`."""
    if unknown := kwargs.keys() - {"vocab_size", "eps"}:
        raise TypeError(f"[fused_commit_failure_rate] Unexpected keyword {min(unknown)!r}.")
    settings = confidence_settings(kwargs.get("eps", FUSED_EPS), keep_nan=True, complement=True)
    return apply_confidence(proposal_confidence, token_entropy, settings, None)


def prefix_failure_commit_lengths(
    failure_rate: mx.array, *, failure_budget: float, valid_mask: mx.array | None = None
) -> mx.array:
    """As in the current policy, but the budget must be finite."""
    return lengths.prefix_failure_commit_lengths(
        failure_rate,
        failure_budget=_positive("failure_budget", failure_budget),
        valid_mask=valid_mask,
    )


def bounded_prefix_failure_commit_lengths(
    committed_token_ids: mx.array,
    failure_rate: mx.array,
    *,
    failure_budget: float,
    remaining_lengths: mx.array,
    stop_token_id: int | Sequence[int],
    valid_mask: mx.array | None = None,
) -> mx.array:
    """As in the current policy, but the budget must be finite."""
    return lengths.bounded_prefix_failure_commit_lengths(
        committed_token_ids,
        failure_rate,
        failure_budget=_positive("failure_budget", failure_budget),
        remaining_lengths=remaining_lengths,
        stop_token_id=stop_token_id,
        valid_mask=valid_mask,
    )


def select_commit_lengths(
    sampled_token_ids: mx.array,
    normal_failure_rate: mx.array,
    previous_failure_rate: mx.array,
    greedy_token_ids: mx.array,
    jump_failure_rate: mx.array,
    *,
    ponder_steps: mx.array,
    stagnation_steps: mx.array,
    active_rows: mx.array,
    remaining_lengths: mx.array,
    failure_budget: float,
    stop_token_id: int | Sequence[int],
    max_ponder_steps: int,
    stagnation_threshold: int,
    min_progress: float,
    jump_failure_budget: float = JUMP_FAILURE_BUDGET,
    valid_mask: mx.array | None = None,
) -> CommitPolicyDecision:
    """Commit the sampled prefix, or jump once either counter reaches its limit."""
    settings = selection_settings(
        _positive("failure_budget", failure_budget),
        _positive("jump_failure_budget", jump_failure_budget),
        min_progress,
        _positive("stagnation_threshold", stagnation_threshold),
        _positive("max_ponder_steps", max_ponder_steps),
        progress_resets=True,
    )
    operands = SELECT_LENGTHS.Operands(
        sampled_ids=sampled_token_ids,
        greedy_ids=greedy_token_ids,
        normal_failure=normal_failure_rate,
        jump_failure=jump_failure_rate,
        previous_failure=previous_failure_rate,
        ponder=ponder_steps,
        stagnation=stagnation_steps,
        stop_ids=lengths.required_stop_ids("select_commit_lengths", stop_token_id),
        remaining=remaining_lengths,
        active=active_rows,
        valid_mask=valid_mask,
    )
    return CommitPolicyDecision(*apply_selection(operands, settings, None))


def _positive(name: str, value: float) -> float:
    return number("mk1", name, scalar(value), 0, above=True)

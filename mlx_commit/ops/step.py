"""A whole step of the failure-budget policy in one launch."""

from functools import lru_cache
from typing import NamedTuple, Self

import mlx.core as mx

from ..backends import contract
from ..backends.contract import StreamOrDevice
from ..backends.dispatch import dispatch
from ..backends.settings import Step
from .arguments import all_integers, as_mask, canvas_shape, integer, require_shape, stop_id_array
from .confidence import confidence_settings, is_fusable
from .policy import CommitPolicy
from .selection import selection_settings
from .stats import TokenStats


class CommitState(NamedTuple):
    """What :func:`commit_step` carries from one step to the next."""

    failure_rate: mx.array  # [batch, canvas]
    ponder_steps: mx.array  # [batch]
    stagnation_steps: mx.array  # [batch]

    @classmethod
    def initial(cls, batch: int, canvas: int) -> Self:
        batch = integer("CommitState", "batch", batch, 0)
        canvas = integer("CommitState", "canvas", canvas, 0)
        return cls(mx.ones((batch, canvas)), mx.zeros(batch, mx.int32), mx.zeros(batch, mx.int32))


class CommitDecision(NamedTuple):
    """Row ``b`` commits ``commit_token_ids[b, :commit_lengths[b]]``, for ``reasons[b]``."""

    normal_lengths: mx.array
    commit_lengths: mx.array
    commit_token_ids: mx.array
    jump_rows: mx.array
    ponder_steps: mx.array
    stagnation_steps: mx.array
    reasons: mx.array


def commit_step(
    stats: TokenStats,
    state: CommitState,
    policy: CommitPolicy,
    *,
    remaining_lengths: mx.array | None = None,
    active_rows: mx.array | None = None,
    valid_mask: mx.array | None = None,
    stream: StreamOrDevice = None,
) -> tuple[CommitDecision, CommitState]:
    """Failure rates, :func:`select_commit_lengths` and :func:`infer_commit_reason`, fused.

    A position whose statistics are NaN counts as invalid and is never committed.

    Args:
        stats: From :func:`token_stats`, each field ``[batch, canvas]``.
        state: From :meth:`CommitState.initial` or the previous step.
        policy: Under ``mx.compile``, close over it.
        remaining_lengths: The most that each row may still commit, ``[batch]``.
        active_rows: The rows that may commit, ``[batch]``.
        valid_mask: The positions that may be committed, ``[batch, canvas]``.

    Returns:
        The decision, and the next state, already shifted by each row's commit length.
    """
    op = "commit_step"
    if not isinstance(stats, (tuple, list)) or len(stats) != len(TokenStats._fields):
        raise ValueError(f"[{op}] stats must come from token_stats, not {type(stats).__name__}.")
    if not isinstance(state, (tuple, list)) or len(state) != len(CommitState._fields):
        raise ValueError(f"[{op}] state must be a CommitState, not {type(state).__name__}.")
    if not isinstance(policy, CommitPolicy):
        raise ValueError(f"[{op}] policy must be a CommitPolicy, not {type(policy).__name__}.")
    sampled_ids, sampled_confidence, greedy_ids, greedy_confidence, entropy, _ = stats
    failure_rate, ponder, stagnation = state
    shape = canvas_shape(op, "stats.sampled_ids", sampled_ids)
    rows = shape[:1]
    require_shape(op, "stats.sampled_confidence", sampled_confidence, shape)
    require_shape(op, "stats.greedy_ids", greedy_ids, shape)
    require_shape(op, "stats.greedy_confidence", greedy_confidence, shape)
    require_shape(op, "stats.entropy", entropy, shape)
    require_shape(op, "state.failure_rate", failure_rate, shape)
    require_shape(op, "state.ponder_steps", ponder, rows)
    require_shape(op, "state.stagnation_steps", stagnation, rows)
    require_shape(op, "remaining_lengths", remaining_lengths, rows)
    require_shape(op, "active_rows", active_rows, rows)
    require_shape(op, "valid_mask", valid_mask, shape)

    settings, stop_ids, fused = _prepare(policy)
    proposal = sampled_ids, greedy_ids, sampled_confidence, greedy_confidence, entropy
    limits = remaining_lengths, as_mask(active_rows, stream), as_mask(valid_mask, stream)
    fused = fused and all_integers(sampled_ids, greedy_ids, ponder, stagnation, remaining_lengths)
    outputs = dispatch(
        contract.commit_step, (*proposal, *state, stop_ids, *limits), settings, stream, fused
    )
    return CommitDecision(*outputs[:7]), CommitState(outputs[7], outputs[4], outputs[5])


@lru_cache(maxsize=256)
def _prepare(policy: CommitPolicy) -> tuple[Step, mx.array, bool]:
    confidence = confidence_settings(
        policy.eps,
        policy.entropy_weight,
        policy.confidence_power,
        policy.top_k,
        policy.min_p,
        policy.target_confidence,
        policy.failure_budget,
        complement=True,
    )
    selection = selection_settings(
        policy.failure_budget,
        policy.jump_failure_budget,
        policy.min_progress,
        policy.stagnation_threshold,
        policy.max_ponder_steps,
    )
    stop_ids, selection.stop_count = stop_id_array(policy.stop_token_ids)
    return Step(confidence, selection), stop_ids, is_fusable(confidence)

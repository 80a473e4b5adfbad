"""A whole step of the failure-budget policy in one launch."""

from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple, Self

import mlx.core as mx

from ..backends import contract
from ..backends.contract import Inputs, StreamOrDevice
from ..backends.dispatch import dispatch
from ..backends.native import signature
from ..backends.settings import Step
from .arguments import all_integers, as_mask, canvas_shape, integer, require_shape, stop_id_array
from .confidence import confidence_settings, is_fusable
from .policy import CommitPolicy
from .selection import selection_settings
from .stats import TokenStats

_OP = "commit_step"
_MOST_REMEMBERED = 1024
_ordinary: set[Hashable] = set()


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
    try:
        sampled_ids, sampled_confidence, greedy_ids, greedy_confidence, entropy, _ = stats
        failure_rate, ponder, stagnation = state
        settings, stop_ids, fused = _prepare(policy)
    except (TypeError, ValueError):
        _require_kind("stats", stats, TokenStats)
        _require_kind("state", state, CommitState)
        _require_kind("policy", policy, CommitPolicy)
        raise
    inputs = (
        sampled_ids, greedy_ids, sampled_confidence, greedy_confidence, entropy,
        failure_rate, ponder, stagnation, stop_ids, remaining_lengths, active_rows, valid_mask,
    )  # fmt: skip
    # Checking costs as much as the launch, so inputs like those of an earlier step skip it.
    if (key := signature(inputs)) not in _ordinary:
        integers = _check(inputs)
        masks = as_mask(active_rows, stream), as_mask(valid_mask, stream)
        if integers and masks[0] is active_rows and masks[1] is valid_mask:
            if len(_ordinary) >= _MOST_REMEMBERED:
                _ordinary.clear()
            _ordinary.add(key)
        inputs, fused = (*inputs[:-2], *masks), fused and integers
    outputs = dispatch(contract.commit_step, inputs, settings, stream, fused)
    next_state = outputs[7], outputs[4], outputs[5]
    return CommitDecision._make(outputs[:7]), CommitState._make(next_state)


def _require_kind(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise ValueError(f"[{_OP}] {name} must be a {kind.__name__}, not {type(value).__name__}.")


def _check(inputs: Inputs) -> bool:
    """Check the shapes, and return whether ids, counters and lengths are all integers."""
    sampled_ids, greedy_ids, sampled_confidence, greedy_confidence, entropy = inputs[:5]
    failure_rate, ponder, stagnation, _, remaining, active, valid_mask = inputs[5:]
    shape = canvas_shape(_OP, "stats.sampled_ids", sampled_ids)
    rows = shape[:1]
    require_shape(_OP, "stats.sampled_confidence", sampled_confidence, shape)
    require_shape(_OP, "stats.greedy_ids", greedy_ids, shape)
    require_shape(_OP, "stats.greedy_confidence", greedy_confidence, shape)
    require_shape(_OP, "stats.entropy", entropy, shape)
    require_shape(_OP, "state.failure_rate", failure_rate, shape)
    require_shape(_OP, "state.ponder_steps", ponder, rows)
    require_shape(_OP, "state.stagnation_steps", stagnation, rows)
    require_shape(_OP, "remaining_lengths", remaining, rows, optional=True)
    require_shape(_OP, "active_rows", active, rows, optional=True)
    require_shape(_OP, "valid_mask", valid_mask, shape, optional=True)
    return all_integers(sampled_ids, greedy_ids, ponder, stagnation, remaining)


@lru_cache(maxsize=256)
def _prepare(policy: CommitPolicy) -> tuple[Step, mx.array, bool]:
    _require_kind("policy", policy, CommitPolicy)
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

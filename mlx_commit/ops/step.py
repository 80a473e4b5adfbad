"""A whole step of the failure-budget policy in one launch."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Self

import mlx.core as mx

from ..backends.cpu import twin
from ..backends.dispatch import dispatch
from ..backends.signatures import is_ordinary
from ..backends.streams import StreamOrDevice
from ..contract.policy import COMMIT_STEP, Policy, record_words
from ..contract.schema import Operands
from .arguments import all_integers, as_mask, canvas_shape, integer, require_shape, stop_id_rows
from .confidence import confidence_settings
from .policy import CommitPolicy
from .selection import selection_settings
from .stats import TokenStats

_OP = "commit_step"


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
    policy: CommitPolicy | Sequence[CommitPolicy],
    *,
    remaining_lengths: mx.array | None = None,
    active_rows: mx.array | None = None,
    valid_mask: mx.array | None = None,
    stream: StreamOrDevice = None,
) -> tuple[CommitDecision, CommitState]:
    """Failure rates, :func:`select_commit_lengths` and :func:`infer_commit_reason`, fused.

    A position whose statistics are NaN counts as invalid and is never committed.

    A row's progress is how far its failure rates have fallen since the last step, averaged over the
    positions up to the first at which the last step's rates exhaust the budget. After a wait, that
    is the first position alone, since it blocks the rest.

    Args:
        stats: From :func:`token_stats`, each field ``[batch, canvas]``.
        state: From :meth:`CommitState.initial` or the previous step.
        policy: One for all rows, or a list with one for each. Under ``mx.compile``, close over it.
        remaining_lengths: The most that each row may still commit, ``[batch]``.
        active_rows: The rows that may commit, ``[batch]``.
        valid_mask: The positions that may be committed, ``[batch, canvas]``.

    Returns:
        The decision, and the next state, already shifted by each row's commit length.
    """
    try:
        sampled_ids, sampled_confidence, greedy_ids, greedy_confidence, entropy, _ = stats
        failure_rate, ponder, stagnation = state
    except (TypeError, ValueError):
        _require_kind("stats", stats, TokenStats)
        _require_kind("state", state, CommitState)
        raise
    prepared = _prepared(policy if isinstance(policy, CommitPolicy) else _listed(policy, stats))
    operands = COMMIT_STEP.Operands(
        sampled_ids=sampled_ids,
        greedy_ids=greedy_ids,
        sampled_confidence=sampled_confidence,
        greedy_confidence=greedy_confidence,
        entropy=entropy,
        previous_failure=failure_rate,
        ponder=ponder,
        stagnation=stagnation,
        stop_ids=prepared.stop_ids,
        remaining=remaining_lengths,
        active=active_rows,
        valid_mask=valid_mask,
        row_settings=prepared.row_settings,
    )
    fused = prepared.fusable
    # The native check is quick. The one in Python names a fault, or converts an unusual form.
    if not is_ordinary(COMMIT_STEP, operands):
        operands = _checked(operands, stream)
        fused = fused and all_integers(
            sampled_ids, greedy_ids, ponder, stagnation, remaining_lengths
        )
    found = dispatch(COMMIT_STEP, operands, prepared.settings, stream, fused)
    # The decision's fields are the kernel's outputs, but for the last.
    return CommitDecision._make(found[:-1]), CommitState(
        found.next_failure, twin(found.next_ponder, stream), twin(found.next_stagnation, stream)
    )


def _require_kind(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise ValueError(f"[{_OP}] {name} must be a {kind.__name__}, not {type(value).__name__}.")


def _checked(given: Operands, stream: StreamOrDevice) -> Operands:
    shape = canvas_shape(_OP, "stats.sampled_ids", given.sampled_ids)
    rows = shape[:1]
    require_shape(_OP, "stats.sampled_confidence", given.sampled_confidence, shape)
    require_shape(_OP, "stats.greedy_ids", given.greedy_ids, shape)
    require_shape(_OP, "stats.greedy_confidence", given.greedy_confidence, shape)
    require_shape(_OP, "stats.entropy", given.entropy, shape)
    require_shape(_OP, "state.failure_rate", given.previous_failure, shape)
    require_shape(_OP, "state.ponder_steps", given.ponder, rows)
    require_shape(_OP, "state.stagnation_steps", given.stagnation, rows)
    require_shape(_OP, "remaining_lengths", given.remaining, rows, optional=True)
    require_shape(_OP, "active_rows", given.active, rows, optional=True)
    require_shape(_OP, "valid_mask", given.valid_mask, shape, optional=True)
    return given._replace(
        active=as_mask(given.active, stream), valid_mask=as_mask(given.valid_mask, stream)
    )


def _listed(policy: object, stats: TokenStats) -> tuple[CommitPolicy, ...]:
    policies = tuple(policy) if isinstance(policy, list | tuple) else (policy,)
    for each in policies:
        _require_kind("policy", each, CommitPolicy)
    batch, _ = canvas_shape(_OP, "stats.sampled_ids", TokenStats(*stats).sampled_ids)
    if len(policies) != batch:
        raise ValueError(
            f"[{_OP}] policy must be one CommitPolicy, or a list with one for each of the {batch} "
            f"rows, not {len(policies)}."
        )
    return policies or (CommitPolicy(),)


class _Prepared(NamedTuple):
    settings: Policy
    row_settings: mx.array | None
    stop_ids: mx.array | None
    fusable: bool


@lru_cache(maxsize=256)
def _prepared(policy: CommitPolicy | tuple[CommitPolicy, ...]) -> _Prepared:
    policies = policy if isinstance(policy, tuple) else (policy,)
    records, fusable_rows = zip(*map(_record, policies), strict=True)
    stop_ids = stop_id_rows(tuple(policy.stop_token_ids for policy in policies))
    fusable = all(fusable_rows)
    if len(records) == 1:
        return _Prepared(records[0], None, stop_ids, fusable)
    return _Prepared(
        Policy(), mx.array([*map(record_words, records)], mx.uint32), stop_ids, fusable
    )


@lru_cache(maxsize=1024)
def _record(policy: CommitPolicy) -> tuple[Policy, bool]:
    """The settings of the kernel, and whether a fused one may take them."""
    confidence, fusable = confidence_settings(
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
        policy.progress_resets_stagnation,
    )
    return Policy(confidence, selection), fusable

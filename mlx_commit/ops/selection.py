"""Commit the sampled prefix, wait, or jump to the greedy one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..backends.dispatch import dispatch
from ..backends.streams import StreamOrDevice
from ..contract.policy import COMMIT_REASONS, SELECT_LENGTHS
from ..contract.schema import Results
from ..contract.settings import INT32_MAX, Reason, Selection
from .arguments import all_integers, as_mask, canvas_shape, require_shape, stop_id_rows
from .lengths import check_budget, listed_ids, required_stop_ids

JUMP_FAILURE_BUDGET = 2.0
COMMIT_REASON_NONE = Reason.NO_COMMIT.value
COMMIT_REASON_NORMAL = Reason.NORMAL_COMMIT.value
COMMIT_REASON_FORCED_JUMP = Reason.FORCED_JUMP.value
COMMIT_REASON_TERMINAL = Reason.TERMINAL_COMMIT.value


@dataclass(frozen=True)
class MLXCommitPolicyDecision:
    """What :func:`select_commit_lengths` decided. Only the token ids are ``[batch, canvas]``."""

    normal_lengths: mx.array
    commit_lengths: mx.array
    commit_token_ids: mx.array
    jump_rows: mx.array
    ponder_steps: mx.array
    stagnation_steps: mx.array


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
    stagnation_threshold: int,
    min_progress: float,
    max_ponder_steps: int | None = None,
    valid_mask: mx.array | None = None,
    stream: StreamOrDevice = None,
) -> MLXCommitPolicyDecision:
    """Decide, for each row, how many tokens to commit and which.

    A row commits its sampled prefix if any of it fits ``failure_budget``. Otherwise it waits,
    and both of its counters grow. A waiting row jumps to the greedy prefix that fits
    ``JUMP_FAILURE_BUDGET`` once it has waited ``max_ponder_steps``, or once it has waited
    ``stagnation_threshold`` and its failure rates fall by no more than ``min_progress`` a step.

    The positional arguments and ``valid_mask`` are ``[batch, canvas]``, other arrays ``[batch]``.
    """
    settings = selection_settings(
        failure_budget, JUMP_FAILURE_BUDGET, min_progress, stagnation_threshold, max_ponder_steps
    )
    decision = apply_selection(
        settings,
        stream,
        sampled_ids=sampled_token_ids,
        greedy_ids=greedy_token_ids,
        normal_failure=normal_failure_rate,
        jump_failure=jump_failure_rate,
        previous_failure=previous_failure_rate,
        ponder=ponder_steps,
        stagnation=stagnation_steps,
        stop_ids=stop_token_id,
        remaining=remaining_lengths,
        active=active_rows,
        valid_mask=valid_mask,
    )
    return MLXCommitPolicyDecision(*decision)


def selection_settings(
    failure_budget: float,
    jump_budget: float,
    min_progress: float,
    stagnation_threshold: float,
    max_ponder_steps: float | None,
) -> Selection:
    check_budget("select_commit_lengths", failure_budget)
    if min_progress < 0:
        raise ValueError(f"[select_commit_lengths] min_progress is negative: {min_progress}.")
    limits = _step_limit(stagnation_threshold), max(_step_limit(max_ponder_steps or 0), 0)
    return Selection(failure_budget, jump_budget, min_progress, *limits)


def _step_limit(steps: float) -> int:
    return math.ceil(max(min(steps, INT32_MAX), -INT32_MAX))


def apply_selection(settings: Selection, stream: StreamOrDevice, **arrays: Any) -> Results:
    """The part of the selection that the Mk1 policy shares, on the kernel's operands."""
    op, given = "select_commit_lengths", SELECT_LENGTHS.Operands(**arrays)
    shape = canvas_shape(op, "sampled_token_ids", given.sampled_ids)
    require_shape(op, "greedy_token_ids", given.greedy_ids, shape)
    require_shape(op, "normal_failure_rate", given.normal_failure, shape)
    require_shape(op, "jump_failure_rate", given.jump_failure, shape)
    require_shape(op, "previous_failure_rate", given.previous_failure, shape)
    require_shape(op, "valid_mask", given.valid_mask, shape, optional=True)
    require_shape(op, "ponder_steps", given.ponder, shape[:1])
    require_shape(op, "stagnation_steps", given.stagnation, shape[:1])
    require_shape(op, "remaining_lengths", given.remaining, shape[:1])
    require_shape(op, "active_rows", given.active, shape[:1])

    operands = given._replace(
        stop_ids=required_stop_ids(op, given.stop_ids),
        active=as_mask(given.active, stream),
        valid_mask=as_mask(given.valid_mask, stream),
    )
    fused = all_integers(
        given.sampled_ids, given.greedy_ids, given.ponder, given.stagnation, given.remaining
    )
    found = dispatch(SELECT_LENGTHS, operands, settings, stream, fused)
    if given.active.dtype == mx.bool_:
        return found
    return found._replace(jump_rows=found.jump_rows.astype(given.active.dtype, stream=stream))


def infer_commit_reason(
    commit_lengths: mx.array,
    *,
    jump_rows: mx.array | None = None,
    commit_token_ids: mx.array | None = None,
    terminal_token_ids: Sequence[int] = (),
    stream: StreamOrDevice = None,
) -> mx.array:
    """A ``COMMIT_REASON_*`` code for each row, as int32. A terminal token outranks a jump."""
    stop_ids = stop_id_rows((() if terminal_token_ids is None else listed_ids(terminal_token_ids),))
    token_ids = None if stop_ids is None else commit_token_ids
    rows = commit_lengths.shape
    fused = (
        len(rows) == 1
        and all_integers(commit_lengths, token_ids)
        and (jump_rows is None or jump_rows.shape == rows)
        and (token_ids is None or (token_ids.shape[:-1] == rows and token_ids.size > 0))
    )
    operands = COMMIT_REASONS.Operands(
        lengths=commit_lengths,
        stop_ids=stop_ids,
        jump_rows=as_mask(jump_rows, stream),
        token_ids=token_ids,
    )
    reasons: mx.array = dispatch(COMMIT_REASONS, operands, Selection(), stream, fused).reasons
    return reasons

"""Commit the sampled prefix, wait, or jump to the greedy one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from ..backends import contract
from ..backends.contract import StreamOrDevice
from ..backends.dispatch import dispatch
from ..backends.settings import INT32_MAX, Selection
from .arguments import all_integers, as_mask, canvas_shape, require_shape, stop_id_array
from .lengths import check_budget, listed_ids, required_stop_ids

JUMP_FAILURE_BUDGET = 2.0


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
    ids = sampled_token_ids, greedy_token_ids
    rates = normal_failure_rate, jump_failure_rate, previous_failure_rate
    rows = ponder_steps, stagnation_steps, remaining_lengths, active_rows
    return MLXCommitPolicyDecision(
        *apply_selection(ids, rates, rows, valid_mask, stop_token_id, settings, stream)
    )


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


def apply_selection(
    ids: tuple[mx.array, mx.array],
    rates: tuple[mx.array, mx.array, mx.array],
    rows: tuple[mx.array, mx.array, mx.array, mx.array],
    valid_mask: mx.array | None,
    stop_token_id: int | Sequence[int],
    settings: Selection,
    stream: StreamOrDevice,
) -> list[mx.array]:
    """The part of the selection that the Mk1 policy shares. Sets ``settings.stop_count``."""
    op = "select_commit_lengths"
    ponder, stagnation, remaining, active = rows
    shape = canvas_shape(op, "sampled_token_ids", ids[0])
    require_shape(op, "greedy_token_ids", ids[1], shape)
    require_shape(op, "normal_failure_rate", rates[0], shape)
    require_shape(op, "jump_failure_rate", rates[1], shape)
    require_shape(op, "previous_failure_rate", rates[2], shape)
    require_shape(op, "valid_mask", valid_mask, shape, optional=True)
    require_shape(op, "ponder_steps", ponder, shape[:1])
    require_shape(op, "stagnation_steps", stagnation, shape[:1])
    require_shape(op, "remaining_lengths", remaining, shape[:1])
    require_shape(op, "active_rows", active, shape[:1])
    stops = required_stop_ids(op, stop_token_id)
    settings.stop_count = stops.size

    masks = as_mask(active, stream), as_mask(valid_mask, stream)
    inputs = *ids, *rates, ponder, stagnation, stops.padded, remaining, *masks
    fused = all_integers(*ids, ponder, stagnation, remaining)
    outputs = list(dispatch(contract.select_lengths, inputs, settings, stream, fused))
    if active.dtype != mx.bool_:  # jump_rows takes the dtype of active_rows.
        outputs[3] = outputs[3].astype(active.dtype, stream=stream)
    return outputs


def infer_commit_reason(
    commit_lengths: mx.array,
    *,
    jump_rows: mx.array | None = None,
    commit_token_ids: mx.array | None = None,
    terminal_token_ids: Sequence[int] = (),
    stream: StreamOrDevice = None,
) -> mx.array:
    """A ``COMMIT_REASON_*`` code for each row, as int32. A terminal token outranks a jump."""
    stops = stop_id_array(() if terminal_token_ids is None else listed_ids(terminal_token_ids))
    token_ids = commit_token_ids if stops.size else None
    rows = commit_lengths.shape
    fused = (
        len(rows) == 1
        and all_integers(commit_lengths, token_ids)
        and (jump_rows is None or jump_rows.shape == rows)
        and (token_ids is None or (token_ids.shape[:-1] == rows and token_ids.size > 0))
    )
    inputs = commit_lengths, stops.padded, as_mask(jump_rows, stream), token_ids
    settings = Selection(stop_count=stops.size)
    return dispatch(contract.commit_reasons, inputs, settings, stream, fused)[0]

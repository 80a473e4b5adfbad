"""Commit the sampled prefix, wait, or jump to the greedy one."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from ..backends.dispatch import dispatch
from ..backends.signatures import is_ordinary
from ..backends.streams import StreamOrDevice
from ..contract.constants import INT32_MAX, Reason
from ..contract.policy import COMMIT_REASONS, SELECT_LENGTHS, Selection
from ..contract.schema import Results, fields_of
from .arguments import (
    all_integers,
    as_mask,
    canvas_shape,
    from_numpy,
    require_shape,
    scalar,
    stop_id_rows,
)
from .lengths import checked_budget, listed_ids, required_stop_ids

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
    stagnation_threshold: int | mx.array,
    min_progress: float,
    max_ponder_steps: int | None = None,
    valid_mask: mx.array | None = None,
    jump_failure_budget: float | None = None,
    stream: StreamOrDevice = None,
) -> MLXCommitPolicyDecision:
    """Decide, for each row, how many tokens to commit and which.

    A row commits its sampled prefix if any of it fits ``failure_budget``. Otherwise it waits,
    and both of its counters grow. A waiting row jumps to the greedy prefix that fits
    ``jump_failure_budget``, 2 by default, once it has waited ``max_ponder_steps``, or has waited
    ``stagnation_threshold`` and its failure rates fall by no more than ``min_progress`` a step.

    The positional arguments and ``valid_mask`` are ``[batch, canvas]``, other arrays ``[batch]``.
    """
    if jump_failure_budget is None:
        jump_failure_budget = JUMP_FAILURE_BUDGET
    settings = selection_settings(
        failure_budget, jump_failure_budget, min_progress, stagnation_threshold, max_ponder_steps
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
    stagnation_threshold: Any,
    max_ponder_steps: float | None,
    progress_resets: bool = False,
) -> Any:
    """A `Selection`, or if it cannot hold the limits on steps, its fields for the fallback."""
    op = "select_commit_lengths"
    if (min_progress := scalar(min_progress)) < 0:
        raise ValueError(f"[{op}] min_progress is negative: {min_progress}.")
    budgets = (
        checked_budget(op, "failure_budget", failure_budget),
        checked_budget(op, "jump_failure_budget", jump_budget),
    )
    ponder = (
        scalar(max_ponder_steps) if max_ponder_steps is not None and max_ponder_steps > 0 else 0
    )
    limits = _step_limit(stagnation_threshold), _step_limit(ponder)
    fields = *budgets, min_progress, *limits, progress_resets
    if type(limits[0]) is int and type(limits[1]) is int:
        return Selection(*fields)
    return SimpleNamespace(**dict(zip(fields_of(Selection), fields, strict=True)))


def _step_limit(steps: Any) -> Any:
    """An int32 where one means the same."""
    if not isinstance(steps, int | Real):
        return from_numpy(steps)
    steps = max(min(steps, INT32_MAX), -INT32_MAX)
    return int(steps) if steps % 1 == 0 else float(steps)


def apply_selection(settings: Any, stream: StreamOrDevice, **arrays: Any) -> Results:
    """The part of the selection that the Mk1 policy shares, on the kernel's operands."""
    op, stop_ids = "select_commit_lengths", arrays.pop("stop_ids")
    given = SELECT_LENGTHS.Operands(**arrays)
    fused = isinstance(settings, Selection)
    # The native check is quick. The one in Python names a fault, or converts an unusual form.
    operands = given._replace(stop_ids=required_stop_ids(op, stop_ids))
    if (
        given.active is not None
        and given.remaining is not None
        and is_ordinary(SELECT_LENGTHS, operands)
    ):
        return dispatch(SELECT_LENGTHS, operands, settings, stream, fused)

    given = given._make(map(from_numpy, operands))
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
        active=as_mask(given.active, stream),
        valid_mask=as_mask(given.valid_mask, stream),
    )
    fused = fused and all_integers(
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
    commit_lengths, jump_rows, commit_token_ids = (
        mx.array(x) if isinstance(x, int) else from_numpy(x)
        for x in (commit_lengths, jump_rows, commit_token_ids)
    )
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

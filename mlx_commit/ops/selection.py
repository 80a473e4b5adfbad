"""Commit the sampled prefix, wait, or jump to the greedy one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from ..backends.dispatch import dispatch
from ..backends.signatures import is_ordinary, signature, specs
from ..backends.streams import StreamOrDevice
from ..contract.constants import INT32_MAX, Reason
from ..contract.policy import COMMIT_REASONS, SELECT_LENGTHS, Selection
from ..contract.schema import Operands, Results, fields_of
from .arguments import (
    CONSTANT_TYPES,
    all_integers,
    as_mask,
    canvas_shape,
    dtype_of,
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

_OP = "select_commit_lengths"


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

    From equal failure rates, decisions equal those of Modilify's original on a CPU, except that the
    mean progress may round differently. The fallback on a GPU adds the rates in another order, so a
    sum that lands on the budget may fall the other way. A NaN rate ends a prefix, and blocks a
    stagnation jump. ``stagnation_threshold`` may be an array, and the fallback then serves.

    All the drop-in ops take NumPy arrays where the original does. They differ from it on purpose in
    two cases. Any nonzero entry of a mask is true, where the original multiplies by it. A lone
    terminal id of 0, such as ``mx.array(0)``, counts, where the original reads it as no id.
    """
    if jump_failure_budget is None:
        jump_failure_budget = JUMP_FAILURE_BUDGET
    settings = selection_settings(
        failure_budget, jump_failure_budget, min_progress, stagnation_threshold, max_ponder_steps
    )
    operands = SELECT_LENGTHS.Operands(
        sampled_ids=sampled_token_ids,
        greedy_ids=greedy_token_ids,
        normal_failure=normal_failure_rate,
        jump_failure=jump_failure_rate,
        previous_failure=previous_failure_rate,
        ponder=ponder_steps,
        stagnation=stagnation_steps,
        stop_ids=required_stop_ids(_OP, stop_token_id),
        remaining=remaining_lengths,
        active=active_rows,
        valid_mask=valid_mask,
    )
    return MLXCommitPolicyDecision(*apply_selection(operands, settings, stream))


def selection_settings(
    failure_budget: float,
    jump_budget: float,
    min_progress: float,
    stagnation_threshold: Any,
    max_ponder_steps: float | None,
    progress_resets: bool = False,
) -> Any:
    """A `Selection`, or if it cannot hold the limits on steps, its fields for the fallback."""
    given = failure_budget, jump_budget, min_progress, stagnation_threshold, max_ponder_steps
    is_constant = CONSTANT_TYPES.issuperset(map(type, given))
    return (_remembered if is_constant else _settings)(*given, progress_resets)


def _settings(
    failure_budget: Any,
    jump_budget: Any,
    min_progress: Any,
    stagnation_threshold: Any,
    max_ponder_steps: Any,
    progress_resets: bool,
) -> Any:
    if (min_progress := scalar(min_progress)) < 0:
        raise ValueError(f"[{_OP}] min_progress is negative: {min_progress}.")
    budgets = (
        checked_budget(_OP, "failure_budget", failure_budget),
        checked_budget(_OP, "jump_failure_budget", jump_budget),
    )
    ponder = (
        scalar(max_ponder_steps) if max_ponder_steps is not None and max_ponder_steps > 0 else 0
    )
    limits = _step_limit(stagnation_threshold), _step_limit(ponder)
    fields = *budgets, min_progress, *limits, progress_resets
    if type(limits[0]) is int and type(limits[1]) is int:
        return Selection(*fields)
    return SimpleNamespace(**dict(zip(fields_of(Selection), fields, strict=True)))


_remembered = lru_cache(maxsize=256)(_settings)


def _step_limit(steps: Any) -> Any:
    """An int32 where one means the same."""
    if not isinstance(steps, int | Real):
        return from_numpy(steps)
    steps = max(min(steps, INT32_MAX), -INT32_MAX)
    return int(steps) if steps % 1 == 0 else float(steps)


def apply_selection(given: Operands, settings: Any, stream: StreamOrDevice) -> Results:
    """The part of the selection that the Mk1 policy shares, on the kernel's operands."""
    op, fused = _OP, isinstance(settings, Selection)
    # The native check is quick. The one in Python names a fault, or converts an unusual form.
    if (
        given.active is not None
        and given.remaining is not None
        and is_ordinary(SELECT_LENGTHS, given)
    ):
        return dispatch(SELECT_LENGTHS, given, settings, stream, fused)

    given = given._replace(
        sampled_ids=from_numpy(given.sampled_ids, dtype_of(given.greedy_ids)),
        greedy_ids=from_numpy(given.greedy_ids, dtype_of(given.sampled_ids)),
    )
    given = given._make(map(from_numpy, given))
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
    stop_ids = stop_id_rows((() if terminal_token_ids is None else listed_ids(terminal_token_ids),))
    operands = COMMIT_REASONS.Operands(
        _as_array(commit_lengths),
        stop_ids,
        as_mask(_as_array(jump_rows), stream),
        None if stop_ids is None else _as_array(commit_token_ids),
    )
    fused = _are_rows(signature(operands))
    reasons: mx.array = dispatch(COMMIT_REASONS, operands, Selection(), stream, fused).reasons
    return reasons


@lru_cache(maxsize=256)
def _are_rows(encoded: bytes) -> bool:
    """Whether operands with this signature suit the kernel. Others broadcast in the fallback."""
    lengths, _, jumps, token_ids = specs(COMMIT_REASONS, encoded)
    rows = lengths.shape
    return (
        len(rows) == 1
        and all_integers(lengths, token_ids)
        and (jumps is None or jumps.shape == rows)
        and (token_ids is None or (token_ids.shape[:-1] == rows and 0 not in token_ids.shape))
    )


def _as_array(value: Any) -> Any:
    return value if value is None or isinstance(value, mx.array) else mx.array(value)

"""How many leading tokens of a canvas fit a failure budget."""

from collections.abc import Iterable, Sequence
from typing import Any

import mlx.core as mx

from ..backends.dispatch import dispatch
from ..backends.streams import StreamOrDevice
from ..contract.policy import BOUNDED_LENGTHS, PREFIX_LENGTHS, STOP_LENGTHS, Selection
from .arguments import (
    all_integers,
    as_mask,
    canvas_shape,
    dtype_of,
    from_numpy,
    is_several,
    require_shape,
    scalar,
    stop_id_rows,
)


def prefix_failure_commit_lengths(
    failure_rate: mx.array,
    *,
    failure_budget: float,
    valid_mask: mx.array | None = None,
    stream: StreamOrDevice = None,
) -> mx.array:
    """The longest prefix of each row whose summed failure rate is below ``failure_budget``.

    Rates are clipped to [0, 1] and added left to right in float32. A NaN or an invalid position
    ends the prefix. Takes ``[batch, canvas]`` and returns int32 ``[batch]``.
    """
    op = "prefix_failure_commit_lengths"
    require_shape(
        op, "valid_mask", valid_mask, canvas_shape(op, "failure_rate", failure_rate), optional=True
    )
    settings = Selection(checked_budget(op, "failure_budget", failure_budget))
    operands = PREFIX_LENGTHS.Operands(
        failure_rate=failure_rate, valid_mask=as_mask(valid_mask, stream)
    )
    found = dispatch(PREFIX_LENGTHS, operands, settings, stream)
    lengths: mx.array = found.commit_lengths
    return lengths


def first_committed_token_lengths(
    proposal: mx.array,
    commit_lengths: mx.array,
    token_id: int | Sequence[int],
    *,
    positions: mx.array | None = None,
    stream: StreamOrDevice = None,
) -> mx.array:
    """Shorten each of ``commit_lengths`` to end with the first ``token_id`` that it covers.

    ``positions``, of shape ``[1, canvas]``, numbers the columns; the default counts from 0.
    """
    op = "first_committed_token_lengths"
    proposal, positions = from_numpy(proposal), from_numpy(positions)
    commit_lengths = from_numpy(commit_lengths, dtype_of(positions, mx.int32))
    batch, canvas = canvas_shape(op, "proposal", proposal)
    require_shape(op, "commit_lengths", commit_lengths, (batch,))
    require_shape(op, "positions", positions, (1, canvas), optional=True)
    operands = STOP_LENGTHS.Operands(
        token_ids=proposal,
        lengths=commit_lengths,
        stop_ids=required_stop_ids(op, token_id),
        positions=positions,
    )
    fused = all_integers(proposal, commit_lengths, positions)
    lengths: mx.array = dispatch(STOP_LENGTHS, operands, Selection(), stream, fused).commit_lengths
    return lengths


def bounded_prefix_failure_commit_lengths(
    committed_token_ids: mx.array,
    failure_rate: mx.array,
    *,
    failure_budget: float,
    remaining_lengths: mx.array,
    stop_token_id: int | Sequence[int],
    valid_mask: mx.array | None = None,
    positions: mx.array | None = None,
    stream: StreamOrDevice = None,
) -> mx.array:
    """The budgeted prefix, capped by ``remaining_lengths`` and ended by the first stop token."""
    op = "bounded_prefix_failure_commit_lengths"
    committed_token_ids, remaining_lengths, positions = map(
        from_numpy, (committed_token_ids, remaining_lengths, positions)
    )
    batch, canvas = shape = canvas_shape(op, "committed_token_ids", committed_token_ids)
    require_shape(op, "failure_rate", failure_rate, shape)
    require_shape(op, "remaining_lengths", remaining_lengths, (batch,))
    require_shape(op, "valid_mask", valid_mask, shape, optional=True)
    require_shape(op, "positions", positions, (1, canvas), optional=True)
    settings = Selection(checked_budget(op, "failure_budget", failure_budget))
    operands = BOUNDED_LENGTHS.Operands(
        token_ids=committed_token_ids,
        failure_rate=failure_rate,
        remaining=remaining_lengths,
        stop_ids=required_stop_ids(op, stop_token_id),
        valid_mask=as_mask(valid_mask, stream),
        positions=positions,
    )
    fused = all_integers(committed_token_ids, remaining_lengths, positions)
    found = dispatch(BOUNDED_LENGTHS, operands, settings, stream, fused)
    lengths: mx.array = found.commit_lengths
    return lengths


def checked_budget(op: str, name: str, budget: float) -> float:
    if budget <= 0:
        raise ValueError(f"[{op}] {name} must be positive, not {budget}.")
    return float(scalar(budget))


def listed_ids(ids: Any) -> tuple[int, ...]:
    return tuple(map(int, ids)) if is_several(ids) else (int(ids),)


def required_stop_ids(op: str, ids: int | Iterable[int]) -> mx.array | None:
    listed = listed_ids(ids)
    if not listed:
        raise ValueError(f"[{op}] Give at least one stop token id.")
    return stop_id_rows((listed,))

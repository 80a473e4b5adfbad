"""The failure-budget policy. Arrays are [batch, canvas] or [batch]."""

import math
from types import SimpleNamespace

import mlx.core as mx

from ...contract.constants import Reason
from ...contract.policy import (
    BOUNDED_LENGTHS,
    COMMIT_CONFIDENCE,
    COMMIT_REASONS,
    COMMIT_STEP,
    PREFIX_LENGTHS,
    SELECT_LENGTHS,
    STOP_LENGTHS,
    Confidence,
)
from ...contract.schema import Operands, fields_of
from .by_row import Setting, Settings, column, varies, where_on
from .masks import all_of, any_of
from .registry import defines

_NARROW_TYPES = mx.int8, mx.uint8, mx.int16, mx.uint16


def _fused(settings: Settings, confidence: mx.array, entropy: mx.array) -> mx.array:
    """A setting that is an array broadcasts against the inputs."""
    floor, ceiling, top_k, min_p = settings.floor, settings.ceiling, settings.top_k, settings.min_p
    p = mx.clip(confidence, floor, ceiling)
    rest = 1 - p
    log_p, log_rest = mx.log(p), mx.log1p(-p)

    def capped_by_top_k() -> mx.array:
        log_rivals = mx.log(mx.maximum(top_k, 1)) if varies(top_k) else math.log(top_k)
        return mx.minimum(excess, rest * log_rivals)

    def capped_by_min_p() -> mx.array:
        rivals = rest / mx.maximum(min_p * p, 1e-6)
        return mx.minimum(excess, rest * mx.log(mx.maximum(rivals, 1)))

    # The entropy that the choice between this token and all the others does not explain.
    excess = mx.maximum(mx.maximum(entropy, 0) + (p * log_p + rest * log_rest), 0)
    excess = where_on(top_k, capped_by_top_k, excess)
    excess = where_on(min_p, capped_by_min_p, excess)

    log_odds = log_p - log_rest + settings.bias - settings.entropy_weight * excess
    return mx.clip(mx.power(mx.sigmoid(log_odds), settings.power), floor, ceiling)


@defines(COMMIT_CONFIDENCE)
def commit_confidence(given: Operands, settings: Settings) -> mx.array:
    p, entropy = given.confidence.astype(mx.float32), given.entropy.astype(mx.float32)
    if not settings.keep_nan:
        p, entropy = mx.nan_to_num(p, nan=0.5), mx.nan_to_num(entropy)
    fused = _fused(settings, p, entropy)
    return 1 - fused if settings.complement else fused


def is_stop(token_ids: mx.array, stop_ids: mx.array | None) -> mx.array:
    if stop_ids is None:
        return mx.zeros(token_ids.shape, mx.bool_)
    # A uint64 beside a signed integer would be promoted to a float.
    token_ids, stop_ids = (x.astype(mx.int64) for x in (token_ids, stop_ids))
    stop_ids = stop_ids[0] if len(stop_ids) == 1 else stop_ids[:, None]
    return mx.any(mx.equal(mx.stop_gradient(token_ids)[..., None], stop_ids), axis=-1)


def _affordable(failure_rate: mx.array, valid_mask: mx.array | None, budget: Setting) -> mx.array:
    batch, canvas = failure_rate.shape
    if canvas == 0:
        return mx.zeros(batch, mx.int32)
    fits = mx.cumsum(mx.clip(failure_rate.astype(mx.float32), 0, 1), axis=1) < column(budget)
    if valid_mask is not None:
        fits = all_of(fits, valid_mask)
    return mx.stop_gradient(mx.where(fits, canvas, mx.arange(canvas)).min(axis=1))


def _through_first_stop(
    token_ids: mx.array,
    lengths: mx.array,
    stop_ids: mx.array | None,
    positions: mx.array | None = None,
) -> mx.array:
    canvas = token_ids.shape[1]
    if positions is None:
        positions = mx.arange(canvas)
    if canvas == 0 or stop_ids is None:
        return lengths.astype(mx.result_type(lengths, positions))
    stops = all_of(is_stop(token_ids, stop_ids), positions < lengths[:, None])
    # A narrow type may not hold the size of the canvas.
    wide = positions.astype(mx.int32) if positions.dtype in _NARROW_TYPES else positions
    earliest = mx.where(stops, wide, canvas).min(axis=1)
    shortened = mx.where(earliest < canvas, mx.minimum(earliest + 1, lengths), lengths)
    return shortened.astype(mx.result_type(lengths, positions))


def _capped(lengths: mx.array, remaining: mx.array | None) -> mx.array:
    return lengths if remaining is None else mx.minimum(lengths, mx.maximum(remaining, 0))


@defines(PREFIX_LENGTHS)
def prefix_lengths(given: Operands, settings: Settings) -> mx.array:
    return _affordable(given.failure_rate, given.valid_mask, settings.failure_budget)


@defines(STOP_LENGTHS)
def stop_lengths(given: Operands, _: Settings) -> mx.array:
    return _through_first_stop(given.token_ids, given.lengths, given.stop_ids, given.positions)


@defines(BOUNDED_LENGTHS)
def bounded_lengths(given: Operands, settings: Settings) -> mx.array:
    lengths = _capped(prefix_lengths(given, settings), given.remaining)
    return _through_first_stop(given.token_ids, lengths, given.stop_ids, given.positions)


def _progress(given: Operands, budget: Setting) -> mx.array:
    """A waiting row's mean fall in failure rate, up to one past the previous prefix."""
    before, after, valid = given.previous_failure, given.normal_failure, given.valid_mask
    if not after.size:  # In MLX 0.32.4, a reduction over an empty axis can hang.
        return mx.zeros(len(after))
    if valid is None:
        valid = mx.ones(after.shape, mx.bool_)
    frontier = mx.minimum(_affordable(before, valid, budget) + 1, valid.sum(axis=1))
    counted = all_of(valid, mx.arange(after.shape[1]) < frontier[:, None])
    # A product and not a select: a NaN anywhere in the row must reach the sum.
    fall: mx.array = (before.astype(mx.float32) - after.astype(mx.float32)) * counted
    return fall.sum(axis=1) / mx.maximum(counted.sum(axis=1), 1)


@defines(SELECT_LENGTHS)
def select_lengths(given: Operands, settings: Settings) -> dict[str, mx.array]:
    def prefix(token_ids: mx.array, failure_rate: mx.array, budget: Setting) -> mx.array:
        lengths = _capped(_affordable(failure_rate, given.valid_mask, budget), given.remaining)
        return _through_first_stop(token_ids, lengths, given.stop_ids)

    active = mx.array(True) if given.active is None else given.active
    normal = prefix(given.sampled_ids, given.normal_failure, settings.failure_budget)
    waits = all_of(active, mx.equal(normal, 0))
    ponder = given.ponder + waits.astype(mx.int32)
    stagnation = given.stagnation + waits.astype(mx.int32)

    progress = _progress(given, settings.failure_budget)
    stagnation = where_on(
        settings.progress_resets,
        lambda: mx.where(all_of(waits, progress >= settings.min_progress), 0, stagnation),
        stagnation,
    )
    stagnates = stagnation >= settings.stagnation_threshold
    stuck = where_on(
        settings.progress_resets,
        lambda: stagnates,
        all_of(stagnates, progress <= settings.min_progress),
    )
    stuck = where_on(
        settings.max_ponder_steps, lambda: any_of(stuck, ponder >= settings.max_ponder_steps), stuck
    )
    jumps = mx.stop_gradient(all_of(waits, stuck))

    reach = prefix(given.greedy_ids, given.jump_failure, settings.jump_budget)
    lengths = mx.where(jumps, reach, normal) * active
    resets = any_of(normal > 0, lengths > 0)
    return {
        "normal_lengths": normal,
        "commit_lengths": lengths,
        "commit_ids": mx.where(jumps[:, None], given.greedy_ids, given.sampled_ids),
        "jump_rows": all_of(jumps, lengths > 0),
        "next_ponder": mx.where(resets, 0, ponder).astype(mx.int32),
        "next_stagnation": mx.where(resets, 0, stagnation).astype(mx.int32),
    }


def _reasons(
    lengths: mx.array,
    jump_rows: mx.array | None,
    token_ids: mx.array | None,
    stop_ids: mx.array | None,
) -> mx.array:
    reasons = mx.array(Reason.NORMAL_COMMIT.value)
    if jump_rows is not None:
        reasons = mx.where(jump_rows, Reason.FORCED_JUMP.value, reasons)
    if token_ids is not None and token_ids.size and stop_ids is not None:
        committed = mx.arange(token_ids.shape[1]) < lengths[:, None]
        ends = mx.any(all_of(committed, is_stop(token_ids, stop_ids)), axis=-1)
        reasons = mx.where(ends, Reason.TERMINAL_COMMIT.value, reasons)
    return mx.where(lengths > 0, reasons, Reason.NO_COMMIT.value)


@defines(COMMIT_REASONS)
def commit_reasons(given: Operands, _: Settings) -> mx.array:
    return _reasons(given.lengths, given.jump_rows, given.token_ids, given.stop_ids)


@defines(COMMIT_STEP)
def commit_step(given: Operands, settings: Settings) -> dict[str, mx.array]:
    statistics = given.sampled_confidence, given.greedy_confidence, given.entropy
    usable = ~any_of(*map(mx.isnan, statistics))
    sampled, greedy, entropy = (mx.where(usable, x.astype(mx.float32), 0) for x in statistics)
    entropy = mx.minimum(entropy, mx.finfo(mx.float32).max)
    columns = SimpleNamespace(
        **{name: column(getattr(settings.confidence, name)) for name in fields_of(Confidence)}
    )
    normal_failure, jump_failure = (
        mx.where(usable, 1 - _fused(columns, p, entropy), 1) for p in (sampled, greedy)
    )
    shared = {
        name: x for name, x in given._asdict().items() if name in SELECT_LENGTHS.Operands._fields
    }
    proposals = SELECT_LENGTHS.Operands(**shared)._replace(
        normal_failure=normal_failure,
        jump_failure=jump_failure,
        valid_mask=usable if given.valid_mask is None else all_of(usable, given.valid_mask),
    )
    decision = select_lengths(proposals, settings.selection)
    lengths = decision["commit_lengths"]

    canvas = entropy.shape[1]
    padded = mx.pad(normal_failure, [(0, 0), (0, canvas)], constant_values=1)
    source = mx.stop_gradient(mx.arange(canvas) + lengths[:, None].astype(mx.int32))
    return decision | {
        "reasons": _reasons(lengths, decision["jump_rows"], decision["commit_ids"], given.stop_ids),
        "next_failure": mx.take_along_axis(padded, source, axis=1)
        if padded.size
        else normal_failure,
    }

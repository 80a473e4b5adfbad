"""The failure-budget policy. Arrays are [batch, canvas] or [batch]."""

import math

import mlx.core as mx

from ..settings import (
    COMMIT_REASON_FORCED_JUMP,
    COMMIT_REASON_NONE,
    COMMIT_REASON_NORMAL,
    COMMIT_REASON_TERMINAL,
    Confidence,
    Selection,
    Step,
)
from .masks import all_of, any_of


def commit_confidence(settings: Confidence, confidence: mx.array, entropy: mx.array) -> mx.array:
    p, entropy = confidence.astype(mx.float32), entropy.astype(mx.float32)
    if not settings.keep_nan:
        p, entropy = mx.nan_to_num(p, nan=0.5), mx.nan_to_num(entropy)
    p = mx.clip(p, settings.floor, settings.ceiling)
    rest = 1 - p
    log_p, log_rest = mx.log(p), mx.log1p(-p)

    # The entropy that the choice between this token and all the others does not explain.
    excess = mx.maximum(mx.maximum(entropy, 0) + (p * log_p + rest * log_rest), 0)
    if settings.top_k:
        excess = mx.minimum(excess, rest * math.log(settings.top_k))
    if settings.min_p:
        rivals = rest / mx.maximum(settings.min_p * p, 1e-6)
        excess = mx.minimum(excess, rest * mx.log(mx.maximum(rivals, 1)))

    log_odds = log_p - log_rest + settings.bias - settings.entropy_weight * excess
    fused = mx.clip(
        mx.power(mx.sigmoid(log_odds), settings.power), settings.floor, settings.ceiling
    )
    return 1 - fused if settings.complement else fused


def is_stop(token_ids: mx.array, stop_ids: mx.array, count: int) -> mx.array:
    if token_ids.dtype == mx.uint64:  # It would be promoted to a float.
        token_ids = token_ids.astype(mx.int64)
    return mx.any(mx.equal(mx.stop_gradient(token_ids)[..., None], stop_ids[:count]), axis=-1)


def _affordable(failure_rate: mx.array, valid_mask: mx.array | None, budget: float) -> mx.array:
    batch, canvas = failure_rate.shape
    if canvas == 0:
        return mx.zeros(batch, mx.int32)
    risk = mx.cumsum(mx.clip(failure_rate.astype(mx.float32), 0, 1), axis=1)
    fits = risk < budget if valid_mask is None else all_of(risk < budget, valid_mask)
    return mx.stop_gradient(mx.where(fits, canvas, mx.arange(canvas)).min(axis=1))


def prefix_lengths(
    settings: Selection, failure_rate: mx.array, valid_mask: mx.array | None
) -> mx.array:
    return _affordable(failure_rate, valid_mask, settings.failure_budget)


def stop_lengths(
    settings: Selection,
    token_ids: mx.array,
    lengths: mx.array,
    stop_ids: mx.array,
    positions: mx.array | None = None,
) -> mx.array:
    canvas = token_ids.shape[1]
    if positions is None:
        positions = mx.arange(canvas)
    if canvas == 0:
        return lengths.astype(mx.result_type(lengths, positions))
    stops = all_of(is_stop(token_ids, stop_ids, settings.stop_count), positions < lengths[:, None])
    earliest = mx.where(stops, positions, canvas).min(axis=1)
    return mx.where(earliest < canvas, mx.minimum(earliest + 1, lengths), lengths)


def _capped(lengths: mx.array, remaining: mx.array | None) -> mx.array:
    return lengths if remaining is None else mx.minimum(lengths, mx.maximum(remaining, 0))


def bounded_lengths(
    settings: Selection,
    token_ids: mx.array,
    failure_rate: mx.array,
    remaining: mx.array | None,
    stop_ids: mx.array,
    valid_mask: mx.array | None,
    positions: mx.array | None = None,
) -> mx.array:
    lengths = _capped(prefix_lengths(settings, failure_rate, valid_mask), remaining)
    return stop_lengths(settings, token_ids, lengths, stop_ids, positions)


def _progress(
    settings: Selection, before: mx.array, after: mx.array, valid_mask: mx.array | None
) -> mx.array:
    """A waiting row's mean fall in failure rate, up to one past the previous prefix."""
    valid = mx.ones(after.shape, mx.bool_) if valid_mask is None else valid_mask
    frontier = mx.minimum(prefix_lengths(settings, before, valid) + 1, valid.sum(axis=1))
    counted = all_of(valid, mx.arange(after.shape[1]) < frontier[:, None])
    # A product and not a select: a NaN anywhere in the row must reach the sum.
    fall = (before.astype(mx.float32) - after.astype(mx.float32)) * counted
    return fall.sum(axis=1) / mx.maximum(counted.sum(axis=1), 1)


def select_lengths(
    settings: Selection,
    sampled_ids: mx.array,
    greedy_ids: mx.array,
    normal_failure: mx.array,
    jump_failure: mx.array,
    previous_failure: mx.array,
    ponder: mx.array,
    stagnation: mx.array,
    stop_ids: mx.array,
    remaining: mx.array | None,
    active: mx.array | None,
    valid_mask: mx.array | None,
) -> list[mx.array]:
    active = mx.array(True) if active is None else active
    normal = bounded_lengths(settings, sampled_ids, normal_failure, remaining, stop_ids, valid_mask)
    waits = all_of(active, mx.equal(normal, 0))
    ponder = ponder + waits.astype(mx.int32)
    stagnation = stagnation + waits.astype(mx.int32)

    progress = _progress(settings, previous_failure, normal_failure, valid_mask)
    if settings.progress_resets:
        stagnation = mx.where(all_of(waits, progress >= settings.min_progress), 0, stagnation)
    stuck = stagnation >= settings.stagnation_threshold
    if not settings.progress_resets:
        stuck = all_of(stuck, progress <= settings.min_progress)
    if settings.max_ponder_steps:
        stuck = any_of(stuck, ponder >= settings.max_ponder_steps)
    jumps = mx.stop_gradient(all_of(waits, stuck))

    reach = _capped(_affordable(jump_failure, valid_mask, settings.jump_budget), remaining)
    reach = stop_lengths(settings, greedy_ids, reach, stop_ids)
    lengths = mx.where(jumps, reach, normal) * active
    resets = any_of(normal > 0, lengths > 0)
    return [
        normal,
        lengths,
        mx.where(jumps[:, None], greedy_ids, sampled_ids),
        all_of(jumps, lengths > 0),
        mx.where(resets, 0, ponder).astype(mx.int32),
        mx.where(resets, 0, stagnation).astype(mx.int32),
    ]


def commit_reasons(
    settings: Selection,
    lengths: mx.array,
    stop_ids: mx.array,
    jump_rows: mx.array | None,
    token_ids: mx.array | None,
) -> mx.array:
    reasons = mx.array(COMMIT_REASON_NORMAL)
    if jump_rows is not None:
        reasons = mx.where(jump_rows, COMMIT_REASON_FORCED_JUMP, reasons)
    if token_ids is not None:
        committed = mx.arange(token_ids.shape[1]) < lengths[:, None]
        ends = mx.any(all_of(committed, is_stop(token_ids, stop_ids, settings.stop_count)), axis=-1)
        reasons = mx.where(ends, COMMIT_REASON_TERMINAL, reasons)
    return mx.where(lengths > 0, reasons, COMMIT_REASON_NONE)


def commit_step(
    settings: Step,
    sampled_ids: mx.array,
    greedy_ids: mx.array,
    sampled_confidence: mx.array,
    greedy_confidence: mx.array,
    entropy: mx.array,
    previous_failure: mx.array,
    ponder: mx.array,
    stagnation: mx.array,
    stop_ids: mx.array,
    remaining: mx.array | None,
    active: mx.array | None,
    valid_mask: mx.array | None,
) -> list[mx.array]:
    usable = ~any_of(*map(mx.isnan, (sampled_confidence, greedy_confidence, entropy)))
    normal_failure, jump_failure = (
        mx.where(usable, commit_confidence(settings.confidence, confidence, entropy), 1)
        for confidence in (sampled_confidence, greedy_confidence)
    )
    valid_mask = usable if valid_mask is None else all_of(usable, valid_mask)
    proposal = sampled_ids, greedy_ids, normal_failure, jump_failure
    state = previous_failure, ponder, stagnation
    arguments = *proposal, *state, stop_ids, remaining, active, valid_mask
    decision = select_lengths(settings.selection, *arguments)
    # The op returns each counter twice, and mx.vmap garbles a repeated output unless its mapped
    # axis is already first. A reshape puts it there.
    decision[4:] = [x.reshape(len(x), 1).squeeze(1) for x in decision[4:]]
    lengths, token_ids, jump_rows = decision[1:4]
    reasons = commit_reasons(settings.selection, lengths, stop_ids, jump_rows, token_ids)

    canvas = entropy.shape[1]
    padded = mx.pad(normal_failure, [(0, 0), (0, canvas)], constant_values=1)
    source = mx.stop_gradient(mx.arange(canvas) + lengths[:, None].astype(mx.int32))
    shifted = mx.take_along_axis(padded, source, axis=1) if padded.size else normal_failure
    return [*decision, reasons, shifted]

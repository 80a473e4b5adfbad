"""Statistics of the softmax, and sampling from it."""

import math

import mlx.core as mx

from ..settings import LOGIT_TYPES, Scoring
from .scores import FAN_IN, capped, per_position, sum_levels, total, weigh


def race_times(keys: mx.array, positions: int, count: int) -> mx.array:
    """Exponential variates, ``[positions, count]``.

    The greatest ``weight / time`` is a draw in proportion to weight. A small weight wins only
    with a time near 0, where floats are dense, so the tail is as exact as the head.
    """
    shape = (2, positions // len(keys), count)
    uniform = mx.vmap(lambda key: mx.random.uniform(shape=shape, key=key))(keys)
    fine = (mx.floor(uniform[:, 0] * 2**16) + uniform[:, 1]) / 2**16
    times = -mx.log1p(-mx.clip(fine, 2**-60, 1 - 2**-24))
    return times.reshape(positions, count)


def _draw(weights: mx.array, keys: mx.array) -> mx.array:
    levels = sum_levels(weights)
    times = race_times(keys, len(weights), len(levels) * FAN_IN)
    rows = mx.arange(len(weights))
    choice = mx.zeros(len(weights), mx.int32)
    for level, level_times in zip(levels[::-1], mx.split(times, len(levels), axis=1), strict=True):
        winner = mx.argmax(level[rows, choice] / level_times, axis=1)
        choice = choice * FAN_IN + winner.astype(mx.int32)
    return choice[:, None]


def _best_ids(logits: mx.array) -> mx.array:
    return mx.argmax(mx.stop_gradient(logits), axis=1, keepdims=True).astype(mx.int32)


def token_stats(
    settings: Scoring,
    logits: mx.array,
    temperature: mx.array,
    marks: mx.array | None,
    cutoff: mx.array | None,
    keys: mx.array | None,
    token_ids: mx.array | None,
) -> list[mx.array]:
    if logits.size == 0:
        empty = mx.zeros(logits.shape[:-1])
        return [empty.astype(mx.int32), empty, empty.astype(mx.int32), empty, empty, empty, empty]
    row = weigh(settings, logits, temperature, marks, cutoff)
    positions, vocab = row.weights.shape

    sampled = greedy = _best_ids(row.logits)
    if token_ids is not None:
        sampled = token_ids.reshape(positions, 1)
    elif keys is not None:
        drawn = _draw(mx.stop_gradient(row.weights), keys)
        sampled = mx.where(per_position(temperature, positions) > 0, drawn, greedy)
    index = mx.stop_gradient(mx.clip(sampled.astype(mx.int64), 0, vocab - 1))
    sampled_weight = mx.take_along_axis(row.weights, index, axis=1) * mx.equal(index, sampled)

    mass = mx.where(row.usable, total(row.weights), math.nan)
    entropy = mx.maximum(mx.log(mass) - total(row.weights * row.log_weights) / mass, 0)
    log_normalizer = capped(row.peak, settings.softcap) / row.temperature + mx.log(mass)
    outputs = sampled.astype(mx.int32), sampled_weight / mass, greedy, 1 / mass
    return [x.reshape(logits.shape[:-1]) for x in (*outputs, entropy, log_normalizer, row.peak)]


def token_probabilities(
    settings: Scoring,
    logits: mx.array,
    temperature: mx.array,
    marks: mx.array | None,
    cutoff: mx.array | None,
) -> mx.array:
    dtype = LOGIT_TYPES[settings.output_type]
    if logits.size == 0:
        return logits.astype(dtype)
    row = weigh(settings, logits, temperature, marks, cutoff)
    mass = mx.where(row.usable, total(row.weights), math.nan)
    return (row.weights / mass).astype(dtype).reshape(logits.shape)


def top_two_margin(
    settings: Scoring,
    logits: mx.array,
    temperature: mx.array,
    marks: mx.array | None,
    cutoff: mx.array | None,
) -> mx.array:
    if logits.size == 0:
        return mx.zeros(logits.shape[:-1])
    row = weigh(settings, logits, temperature, marks, cutoff)
    is_best = mx.equal(mx.arange(logits.shape[-1]), _best_ids(row.logits))
    second = mx.where(is_best, 0, row.weights).max(axis=1, keepdims=True)
    mass = mx.where(row.usable, total(row.weights), math.nan)
    return (mx.maximum(1 - second, 0) / mass).reshape(logits.shape[:-1])

"""From logits to softmax weights. Arrays are [positions, vocab] or [positions, 1]."""

import math
from typing import NamedTuple

import mlx.core as mx

from ..settings import MARKS_PER_WORD, REPEATED, SUPPRESSED, Scoring
from .masks import all_of

# Sums go level by level, this many terms at a time, which bounds their rounding error.
FAN_IN = 32
FLOAT_MAX = mx.finfo(mx.float32).max


class Weights(NamedTuple):
    logits: mx.array  # edited and filtered, in float32
    peak: mx.array  # the greatest of them
    temperature: mx.array  # with 1 in place of 0
    log_weights: mx.array  # scores less the best score; finite, and 0 where the weight is 0
    weights: mx.array
    usable: mx.array


def per_position(rows: mx.array, positions: int) -> mx.array:
    """Spread ``[n, ...]`` over the positions, as ``[positions or 1, size]``."""
    rows = rows.reshape(rows.shape[0], math.prod(rows.shape[1:]))
    return rows if len(rows) in (1, positions) else mx.repeat(rows, positions // len(rows), axis=0)


def mark_units() -> mx.array:
    """The place value of each token's two bits within a word of marks."""
    return mx.array([4**place for place in range(MARKS_PER_WORD)], mx.uint32)


def capped(logits: mx.array, softcap: float) -> mx.array:
    return softcap * mx.tanh(logits / softcap) if softcap else logits


def scoring_temperature(temperature: mx.array) -> mx.array:
    return mx.where(mx.equal(temperature, 0), 1, temperature)


def weigh(
    settings: Scoring,
    logits: mx.array,
    temperature: mx.array,
    marks: mx.array | None,
    cutoff: mx.array | None = None,
) -> Weights:
    x = mx.flatten(logits, 0, -2).astype(mx.float32)
    if marks is not None:
        bits = marks[..., None] // mark_units()
        bits = per_position(mx.flatten(bits, 1)[:, : x.shape[1]], len(x))
        lowered = mx.where(x < 0, x * settings.penalty, x / settings.penalty)
        x = mx.where(bits // REPEATED % 2, lowered, x)
        x = mx.where(bits // SUPPRESSED % 2, -math.inf, x)
    if cutoff is not None:
        x = mx.where(x < per_position(mx.flatten(cutoff), len(x)), -math.inf, x)

    peak = x.max(axis=1, keepdims=True)
    best = capped(peak, settings.softcap)
    temperature = scoring_temperature(per_position(temperature, len(x)))
    usable = all_of(peak > -math.inf, mx.isfinite(best), temperature > 0)
    kept = all_of(usable, x > -math.inf)
    gap = mx.where(kept, mx.maximum(capped(x, settings.softcap) - best, -FLOAT_MAX), 0)
    log_weights = mx.maximum(gap / mx.where(usable, temperature, 1), -FLOAT_MAX)
    weights = mx.where(kept, mx.exp(log_weights), 0)
    return Weights(x, peak, temperature, log_weights, weights, usable)


def sum_levels(values: mx.array) -> list[mx.array]:
    """A tree of partial sums, leaves first. Each level is ``[positions, groups, FAN_IN]``."""
    levels: list[mx.array] = []
    while not levels or values.shape[1] > 1:
        groups = -(-values.shape[1] // FAN_IN)
        padded = mx.pad(values, [(0, 0), (0, groups * FAN_IN - values.shape[1])])
        levels.append(padded.reshape(len(values), groups, FAN_IN))
        values = levels[-1].sum(axis=2)
    return levels


def total(values: mx.array) -> mx.array:
    return sum_levels(values)[-1].sum(axis=2)

"""Statistics of the softmax, and sampling from it."""

import math

import mlx.core as mx

from ...contract.capping import CAP_LOGITS
from ...contract.constants import LOGIT_TYPES
from ...contract.logits import TOKEN_PROBABILITIES, TOKEN_STATS, TOP_TWO_MARGIN
from ...contract.schema import Operands, Results
from .by_row import Settings, varies
from .edits import capped
from .registry import defines, describes
from .scores import FAN_IN, Softmax, in_blocks, total


def race_times(keys: mx.array, positions: int, count: int, first_position: int = 0) -> mx.array:
    """Exponential variates, ``[positions, count]``, that depend on a position's key and number.

    The greatest ``weight / time`` is a draw in proportion to weight. A small weight wins only
    with a time near 0, where floats are dense, so the tail is as exact as the head.
    """
    numbers = mx.arange(first_position, first_position + positions // len(keys), dtype=mx.uint32)
    # Hashed first, so that neighbouring keys share none of their positions' keys.
    hashed = mx.vmap(mx.random.split)(keys)[:, :1]
    own_keys = (hashed + numbers[:, None]).reshape(positions, 2)
    uniform = mx.vmap(lambda key: mx.random.uniform(shape=(2, count), key=key))(own_keys)
    fine = (mx.floor(uniform[:, 0] * 2**16) + uniform[:, 1]) / 2**16
    return -mx.log1p(-mx.clip(fine, 2**-60, 1 - 2**-24))


def draw(levels: list[mx.array], keys: mx.array, first_position: int = 0) -> mx.array:
    """An index for each position, in proportion to the leaves of a tree of sums."""
    positions = len(levels[0])
    times = race_times(keys, positions, len(levels) * FAN_IN, first_position)
    rows = mx.arange(positions)
    choice = mx.zeros(positions, mx.int32)
    for level, level_times in zip(levels[::-1], mx.split(times, len(levels), axis=1), strict=True):
        # Where there is nothing to draw, the winner may be padding.
        block = mx.stop_gradient(level)[rows, mx.minimum(choice, level.shape[1] - 1)]
        choice = choice * FAN_IN + mx.argmax(block / level_times, axis=1).astype(mx.int32)
    return choice[:, None]


def greedy_ids(row: Softmax) -> mx.array:
    if varies(row.softcap):  # Of the logits that a softcap has made equal, the highest wins.
        raw = row.raw_logits.reshape(row.logits.shape)
        tied = mx.where(mx.equal(row.logits, row.peak), raw, -math.inf)
        return mx.argmax(mx.stop_gradient(tied), axis=1, keepdims=True).astype(mx.int32)
    number = mx.argmax(row.block_peaks, axis=1)
    block = in_blocks(mx.stop_gradient(row.logits), -math.inf)[mx.arange(len(number)), number]
    ids = (number * FAN_IN + mx.argmax(block, axis=1))[:, None]
    return mx.minimum(ids, row.logits.shape[1] - 1).astype(mx.int32)


def sampled_ids(
    row: Softmax, greedy: mx.array, keys: mx.array | None, first_position: int = 0
) -> mx.array:
    if keys is None:
        return greedy
    draws = mx.logical_and(row.given_temperature > 0, row.mass > 0)
    return mx.where(draws, draw(row.levels, keys, first_position), greedy)


@defines(TOKEN_STATS)
def token_stats(given: Operands, settings: Settings) -> dict[str, mx.array]:
    row = Softmax(given, settings)
    positions, vocab = row.logits.shape

    greedy = greedy_ids(row)
    if given.token_ids is not None:
        sampled = given.token_ids.reshape(positions, 1)
    else:
        sampled = sampled_ids(row, greedy, given.keys, settings.first_position)
    index = mx.stop_gradient(mx.clip(sampled.astype(mx.int64), 0, vocab - 1))
    sampled_weight = mx.take_along_axis(row.weights, index, axis=1) * mx.equal(index, sampled)

    log_mass = mx.log(row.mass)
    outputs = {
        "sampled_ids": sampled.astype(mx.int32),
        "sampled_confidence": sampled_weight / row.mass,
        "greedy_ids": greedy,
        "greedy_confidence": mx.take_along_axis(row.weights, greedy, axis=1) / row.mass,
        "entropy": mx.maximum(log_mass - total(row.weights * row.log_weights) / row.mass, 0),
        "log_normalizer": capped(row.peak, row.softcap) / row.temperature + log_mass,
        "peak": row.peak,
    }
    return {name: x.reshape(row.shape) for name, x in outputs.items()}


@describes(TOKEN_STATS)
def token_stats_with(given: Operands, settings: Settings, chosen: Results) -> dict[str, mx.array]:
    if given.keys is not None and given.token_ids is None:
        given = given._replace(token_ids=chosen.sampled_ids)
    return token_stats(given, settings)


@defines(TOKEN_PROBABILITIES)
def token_probabilities(given: Operands, settings: Settings) -> mx.array:
    dtype = LOGIT_TYPES[settings.output_type]
    row = Softmax(given, settings)
    if row.has_softcap or varies(row.temperature) or row.temperature != 1:
        weights = row.weights
    else:
        # MLX's softmax is one pass, but its sum drifts over a vocabulary, so ours corrects it.
        weights = mx.softmax(row.logits.astype(mx.float32), axis=1)
    return row.by_position((weights / row.if_usable(total(weights))).astype(dtype))


@defines(TOP_TWO_MARGIN)
def top_two_margin(given: Operands, settings: Settings) -> mx.array:
    row = Softmax(given, settings)
    greedy = greedy_ids(row)
    # The second best token lies beside the best, or in the best of the other blocks.
    is_best_block = mx.equal(mx.arange(row.block_peaks.shape[1]), greedy // FAN_IN)
    other = mx.argmax(mx.where(is_best_block, -math.inf, row.block_peaks), axis=1, keepdims=True)
    numbers = mx.concatenate([greedy // FAN_IN, other.astype(mx.int32)], axis=1)
    weights = mx.take_along_axis(row.levels[0], numbers[..., None], axis=1)
    is_best = mx.equal(numbers[..., None] * FAN_IN + mx.arange(FAN_IN), greedy[..., None])
    second = mx.flatten(mx.where(is_best, 0, weights), 1).max(axis=1, keepdims=True)
    best = mx.take_along_axis(row.weights, greedy, axis=1)
    return ((best - second) / row.mass).reshape(row.shape)


@defines(CAP_LOGITS)
def cap_logits(given: Operands, settings: Settings) -> mx.array:
    return capped(given.logits.astype(mx.float32), settings.softcap)

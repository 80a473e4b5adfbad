"""The log-probabilities of a few tokens."""

import math

import mlx.core as mx

from ...contract.logits import Scaling
from ...contract.logprobs import LEADERS_AND_CUTOFF, LOGPROBS_GRADIENT, TOKEN_LOGPROBS, TOP_TOKENS
from ...contract.sampling import SAMPLE_TOKENS
from ...contract.schema import Operands, Results
from .by_row import Settings
from .filters import find_cutoff
from .registry import defines, describes
from .scores import FAN_IN, Softmax, in_blocks, total
from .softmax import greedy_ids, sampled_ids


def _rivals(row: Softmax, greedy: mx.array) -> mx.array:
    """The mass of every token but the best, over the best one's."""
    number, place = greedy // FAN_IN, greedy % FAN_IN
    block = mx.take_along_axis(row.levels[0], number[..., None], axis=1).squeeze(1)
    mass = total(mx.where(mx.equal(mx.arange(FAN_IN), place), 0, block))
    if len(row.levels) > 1:
        blocks = mx.flatten(row.levels[1], 1)
        mass += total(mx.where(mx.equal(mx.arange(blocks.shape[1]), number), 0, blocks))
    best = mx.take_along_axis(block, place, axis=1)
    return mx.where(mx.isnan(row.mass), math.nan, mass / best)


def _logprobs(
    row: Softmax, ids: mx.array, logits: mx.array | None = None
) -> tuple[mx.array, mx.array]:
    """With the rivals' mass, from which the best token's derivative, 1 - p, does not cancel."""
    greedy = greedy_ids(row)
    rivals = _rivals(row, greedy)
    logprobs = row.logprobs_of(ids, logits)
    return mx.where(mx.equal(ids, greedy), -mx.log1p(rivals), logprobs), rivals


@defines(TOP_TOKENS)
def top_tokens(given: Operands, settings: Settings) -> dict[str, mx.array]:
    row = Softmax(given, settings)
    return {name: row.by_position(x) for name, x in _leaders(row, settings.count).items()}


@defines(LEADERS_AND_CUTOFF)
def leaders_and_cutoff(given: Operands, settings: Settings) -> dict[str, mx.array]:
    row = Softmax(given, settings, applies_min_p=False)
    best = _leaders(row, settings.count).items()
    return find_cutoff(given, settings) | {
        name: mx.stop_gradient(row.by_position(x)) for name, x in best
    }


def _leaders(row: Softmax, count: int) -> dict[str, mx.array]:
    # The n best tokens lie in the n blocks with the best peaks. Both sorts are stable.
    numbers = mx.sort(mx.argsort(-row.block_peaks, axis=1)[:, : max(count, 1)], axis=1)
    blocks = in_blocks(row.logits, -math.inf)[mx.arange(len(numbers))[:, None], numbers]
    candidates = mx.stop_gradient(mx.flatten(blocks, 1)).astype(mx.float32)
    best = mx.argsort(-candidates, axis=1)[:, :count]
    logits = mx.take_along_axis(candidates, best, axis=1)
    ids = mx.take_along_axis(numbers, best // FAN_IN, axis=1) * FAN_IN + best % FAN_IN

    padding = [(0, 0), (0, count - best.shape[1])]
    logits = mx.pad(logits, padding, constant_values=-math.inf)
    ids = mx.where(logits > -math.inf, mx.pad(ids.astype(mx.int32), padding), -1)
    usable = row.mass > 0
    return {
        "ids": mx.where(usable, ids, 0),
        "logprobs": _logprobs(row, ids)[0],
        "leading_logits": mx.where(usable, logits, row.peak),
    }


@defines(SAMPLE_TOKENS)
def sample_tokens(given: Operands, settings: Settings) -> dict[str, mx.array]:
    row = Softmax(given, settings)
    return _reported(given, settings, row, sampled_ids(row, greedy_ids(row), given.keys))


@describes(SAMPLE_TOKENS)
def sample_tokens_with(given: Operands, settings: Settings, chosen: Results) -> dict[str, mx.array]:
    """The chosen tokens where they could have been drawn, and else the greedy ones."""
    row, ids = Softmax(given, settings), chosen.sampled_ids.reshape(-1, 1)
    draws = mx.logical_and(row.given_temperature > 0, mx.array(given.keys is not None))
    possible = mx.logical_and(draws, row.logprobs_of(ids) > -math.inf)
    return _reported(given, settings, row, mx.where(possible, ids, greedy_ids(row)))


def _reported(
    given: Operands, settings: Settings, drawn: Softmax, ids: mx.array
) -> dict[str, mx.array]:
    shown, usable = drawn, drawn.mass > 0
    if not settings.processed:
        shown = Softmax(type(given)(given.logits), Scaling(settings.vocab, 1, settings.softcap))
    logprobs, _ = _logprobs(shown, ids)
    if settings.count:
        best = _leaders(shown, settings.count)
    else:
        blank = mx.full(ids.shape, math.nan)
        best = {"ids": mx.full(ids.shape, -1), "logprobs": blank, "leading_logits": blank}
    best["ids"] = mx.where(mx.logical_and(usable, shown.mass > 0), best["ids"], -1)
    best["logprobs"] = mx.where(usable, best["logprobs"], math.nan)
    return {
        "sampled_ids": mx.where(usable, ids, -1).reshape(drawn.shape),
        "sampled_logprobs": mx.where(usable, logprobs, math.nan).reshape(drawn.shape),
        **{name: drawn.by_position(x) for name, x in best.items()},
    }


@defines(TOKEN_LOGPROBS)
def token_logprobs(given: Operands, settings: Settings) -> dict[str, mx.array]:
    row = Softmax(given, settings)
    ids = mx.stop_gradient(given.token_ids).astype(mx.int64).reshape(len(row.logits), -1)
    is_ignored = None if given.ignore_index is None else mx.equal(ids, given.ignore_index)
    if is_ignored is not None:
        # Or an unusable position would have NaN for its derivative.
        row.logits = mx.where(is_ignored.all(axis=1, keepdims=True), 0, row.logits)
    saves_a_copy = ids.shape[1] == 1 and row.logits.dtype != mx.float32
    logprobs, rivals = _logprobs(row, ids, row.set_apart(ids) if saves_a_copy else None)
    if is_ignored is not None:
        logprobs = mx.where(is_ignored, 0, logprobs)
    return {
        "logprobs": row.by_position(logprobs),
        "peak": row.peak.reshape(row.shape),
        "rivals": rivals.reshape(row.shape),
    }


@defines(LOGPROBS_GRADIENT)
def logprobs_gradient(given: Operands, settings: Settings) -> mx.array:
    """It finds the peak and the rivals again, so that its own derivatives take them in."""
    forward = TOKEN_LOGPROBS.Operands(token_ids=given.token_ids, ignore_index=given.ignore_index)

    def logprobs(logits: mx.array) -> mx.array:
        return token_logprobs(forward._replace(logits=logits), settings)["logprobs"]

    return mx.vjp(logprobs, [given.logits], [given.cotangents])[1][0]

"""The acceptance rules. Arrays are [batch, canvas]."""

import math

import mlx.core as mx

from ...contract.acceptance import ACCEPT_DRAFT, ACCEPT_RANKED, ACCEPT_THRESHOLD
from ...contract.constants import Ranking
from ...contract.schema import Operands
from .by_row import Setting, Settings, and_within, column, varies
from .edits import FLOAT_MAX
from .masks import all_of, any_of
from .policy import is_stop
from .registry import defines

_BELOW_FLOAT_MAX = FLOAT_MAX * (1 - 2**-23)


def _costs(scores: mx.array, candidates: mx.array | None, ascending: bool) -> mx.array:
    """Lower is better. A NaN comes after every number, and what is no candidate after that."""
    costs = scores if ascending else -scores
    costs = mx.where(mx.isnan(costs), FLOAT_MAX, mx.minimum(costs, _BELOW_FLOAT_MAX))
    return costs if candidates is None else mx.where(candidates, costs, math.inf)


def _of_candidates(accepted: mx.array, candidates: mx.array | None, valid: Setting) -> mx.array:
    if candidates is not None:
        accepted = all_of(accepted, candidates)
    if varies(valid):
        return all_of(accepted, column(valid))
    return accepted if valid else mx.zeros_like(accepted)


@defines(ACCEPT_THRESHOLD)
def accept_threshold(given: Operands, settings: Settings) -> mx.array:
    scores = given.scores.astype(mx.float32)
    compare = mx.greater if settings.strict else mx.greater_equal
    accepted = compare(scores, column(settings.threshold))
    if settings.at_least_one and scores.size:
        costs = mx.stop_gradient(_costs(scores, given.candidates, ascending=False))
        best = mx.argmin(costs, axis=1, keepdims=True)
        accepted = any_of(accepted, mx.equal(mx.arange(scores.shape[1]), best))
    return _of_candidates(accepted, given.candidates, and_within(True, settings.threshold, 0, 1))


@defines(ACCEPT_RANKED)
def accept_ranked(given: Operands, settings: Settings) -> mx.array:
    scores = given.scores.astype(mx.float32)
    if scores.size == 0:
        return mx.zeros(scores.shape, mx.bool_)
    # The sort is stable, so ties go to the lowest position.
    order = mx.argsort(_costs(scores, given.candidates, settings.ascending), axis=1)
    scores = mx.take_along_axis(scores, order, axis=1)
    ranks = mx.arange(scores.shape[1])
    threshold = column(settings.threshold)
    valid = and_within(True, settings.threshold, 0, 1)
    # Each of these is false of a NaN.
    match settings.ranking:
        case Ranking.ENTROPY_BOUND:
            earlier = mx.cumsum(scores, axis=1, inclusive=False)
            passes = all_of(earlier <= threshold, mx.equal(scores, scores))
            valid = and_within(True, settings.threshold, 0, math.inf)
        case Ranking.FACTOR:
            passes = scores >= mx.maximum(1 - column(settings.factor) / (ranks + 2), threshold)
            valid = and_within(valid, settings.factor, 0, math.inf)
        case Ranking.PRODUCT:
            passes = mx.cumprod(scores, axis=1) >= threshold
        case _:
            passes = all_of(ranks < column(settings.count), mx.equal(scores, scores))
            valid = settings.count > 0
    # The best candidate, and the ranks that pass up to the first that fails.
    accepted = mx.cummin(any_of(passes, ranks < 1), axis=1)
    accepted = mx.stop_gradient(mx.put_along_axis(accepted, order, accepted, axis=1))
    return _of_candidates(accepted, given.candidates, valid)


@defines(ACCEPT_DRAFT)
def accept_draft(given: Operands, settings: Settings) -> mx.array:
    token_ids, candidates = given.token_ids, given.candidates
    if candidates is None:
        candidates = mx.ones(token_ids.shape, mx.bool_)
    candidates = mx.stop_gradient(candidates)
    if token_ids.size == 0:
        return mx.zeros(token_ids.shape, mx.bool_)
    differs = ~mx.equal(token_ids.astype(mx.int64), given.draft_ids.astype(mx.int64))
    ends = mx.stop_gradient(all_of(candidates, any_of(differs, is_stop(token_ids, given.stop_ids))))
    within_cap = mx.cumsum(candidates, axis=1) <= column(settings.count)
    return all_of(candidates, within_cap, mx.cumsum(ends, axis=1, inclusive=False) < 1)

"""The acceptance rules. Arrays are [batch, canvas]."""

import mlx.core as mx

from ..settings import Acceptance, Ranking
from .masks import all_of, any_of
from .policy import is_stop


def _ranked(
    scores: mx.array, candidates: mx.array, ascending: bool
) -> tuple[mx.array, mx.array, mx.array]:
    """Positions from best to worst, their scores, and which of them are candidates."""
    scores = mx.stop_gradient(scores).astype(mx.float32)
    # Both sorts are stable, so ties go to the lowest position.
    order = mx.argsort(mx.where(mx.isnan(scores), 0, scores if ascending else -scores), axis=1)
    tier = mx.where(candidates, mx.isnan(scores), 2)
    regroup = mx.argsort(mx.take_along_axis(tier, order, axis=1), axis=1)
    order = mx.take_along_axis(order, regroup, axis=1)
    return order, mx.take_along_axis(scores, order, 1), mx.take_along_axis(candidates, order, 1)


def _by_position(order: mx.array, eligible: mx.array, passes: mx.array) -> mx.array:
    """Accept the best candidate, and the ranks that pass up to the first that fails."""
    passes = any_of(passes, mx.arange(order.shape[1]) < 1)
    accepted = all_of(eligible, mx.cumsum(~passes, axis=1) < 1)
    return mx.take_along_axis(accepted, mx.argsort(order, axis=1), axis=1)


def _everywhere_if_absent(candidates: mx.array | None, like: mx.array) -> mx.array:
    return mx.ones(like.shape, mx.bool_) if candidates is None else mx.stop_gradient(candidates)


def accept_threshold(
    settings: Acceptance, scores: mx.array, candidates: mx.array | None
) -> mx.array:
    candidates = _everywhere_if_absent(candidates, scores)
    if scores.size == 0:
        return candidates
    order, scores, eligible = _ranked(scores, candidates, ascending=False)
    compare = mx.greater if settings.strict else mx.greater_equal
    return _by_position(order, eligible, compare(scores, settings.threshold))


def accept_ranked(settings: Acceptance, scores: mx.array, candidates: mx.array | None) -> mx.array:
    candidates = _everywhere_if_absent(candidates, scores)
    if scores.size == 0:
        return candidates
    order, scores, eligible = _ranked(scores, candidates, settings.ascending)
    rank = mx.arange(1, scores.shape[1] + 1)
    match settings.ranking:
        case Ranking.ENTROPY_BOUND:
            passes = mx.cumsum(scores, axis=1, inclusive=False) <= settings.threshold
        case Ranking.FACTOR:
            passes = scores >= mx.maximum(1 - settings.factor / (rank + 1), settings.threshold)
        case Ranking.PRODUCT:
            passes = mx.cumprod(scores, axis=1) >= settings.threshold
        case _:
            passes = rank <= settings.count
    return _by_position(order, eligible, all_of(passes, ~mx.isnan(scores)))


def accept_draft(
    settings: Acceptance,
    token_ids: mx.array,
    draft_ids: mx.array,
    stop_ids: mx.array,
    candidates: mx.array | None,
) -> mx.array:
    candidates = _everywhere_if_absent(candidates, token_ids)
    if token_ids.size == 0:
        return candidates
    differs = ~mx.equal(token_ids.astype(mx.int64), draft_ids.astype(mx.int64))
    stops = is_stop(token_ids, stop_ids, settings.stop_count)
    ends = mx.stop_gradient(all_of(candidates, any_of(differs, stops)))
    within_cap = mx.cumsum(candidates, axis=1) <= settings.count
    return all_of(candidates, within_cap, mx.cumsum(ends, axis=1, inclusive=False) < 1)

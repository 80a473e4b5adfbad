"""Speculative sampling. Arrays are [positions, vocab] or [positions, 1], except operands."""

import math
from typing import NamedTuple, Self

import mlx.core as mx

from ...contract.schema import Operands, Results
from .by_row import Settings
from .masks import all_of, any_of
from .policy import is_stop
from .scores import Softmax, sum_levels
from .softmax import draw, greedy_ids, race_times

_IMPOSSIBLE = -2


def _and_one_more(values: mx.array, blank: float) -> mx.array:
    """``[batch, drafts, ...]`` with the target's last position too."""
    padding = [(0, 0), (0, 1), *[(0, 0)] * (values.ndim - 2)]
    return mx.pad(values, padding, constant_values=blank)


class _Odds(NamedTuple):
    target: Softmax
    draft_ids: mx.array  # -1 where there is none
    p: mx.array  # of the draft
    q: mx.array
    excess: mx.array  # all of p where there is no draft, or nothing in excess

    @classmethod
    def of(cls, given: Operands, settings: Settings) -> Self:
        target = Softmax(given, settings)
        positions, vocab = target.logits.shape
        ids = mx.full((positions, 1), -1)
        if given.draft_ids is not None:
            ids = _and_one_more(given.draft_ids.astype(mx.int64), -1).reshape(-1, 1)
        exists = all_of(ids >= 0, ids < vocab)
        ids = mx.stop_gradient(mx.where(exists, ids, -1).astype(mx.int32))

        p, q = target.weights / target.mass, mx.equal(mx.arange(vocab), ids).astype(mx.float32)
        if given.draft_logits is not None:
            cutoff = given.draft_cutoff
            drafted = given._replace(
                logits=_and_one_more(given.draft_logits, 0),
                cutoff=None if cutoff is None else _and_one_more(cutoff, 0),
            )
            drafter = Softmax(drafted, settings, applies_min_p=False)
            drafter.peak = _and_one_more(given.draft_peak, 0).reshape(-1, 1)
            confidence = _and_one_more(given.draft_confidence, math.nan).reshape(-1, 1)
            q = mx.where(all_of(exists, confidence > 0), drafter.weights * confidence, q)
        excess = mx.maximum(p - q, 0)
        excess = mx.where(excess.max(axis=1, keepdims=True) > 0, excess, p)
        of_draft = (mx.take_along_axis(x, mx.maximum(ids, 0), axis=1) * exists for x in (p, q))
        return cls(target, ids, next(of_draft), next(of_draft), mx.stop_gradient(excess))

    def settled(self, drawn: mx.array | None) -> mx.array:
        greedy = greedy_ids(self.target)
        if drawn is not None:
            greedy = mx.where(self.target.given_temperature > 0, drawn, greedy)
        return mx.stop_gradient(mx.where(self.target.mass > 0, greedy, -1)).reshape(
            self.target.shape
        )


def settle_drafts(given: Operands, settings: Settings) -> mx.array:
    odds = _Odds.of(given, settings)
    if given.keys is None:
        return odds.settled(None)
    test_keys, draw_keys = mx.vmap(mx.random.split, out_axes=1)(given.keys)
    uniform = -mx.expm1(-race_times(test_keys, len(odds.p), 1))
    redrawn = draw(sum_levels(odds.excess), draw_keys)
    return odds.settled(mx.where(uniform * odds.q < odds.p, odds.draft_ids, redrawn))


def settle_drafts_with(given: Operands, settings: Settings, chosen: Results) -> mx.array:
    """The chosen tokens where they could have been drawn."""
    odds, ids = _Odds.of(given, settings), chosen.token_ids.reshape(-1, 1)
    excess = mx.take_along_axis(odds.excess, mx.clip(ids, 0, odds.excess.shape[1] - 1), axis=1)
    may_redraw = all_of(any_of(odds.p < odds.q, odds.p <= 0), excess > 1e-9)
    possible = mx.where(mx.equal(ids, odds.draft_ids), odds.p > 0, may_redraw)
    return odds.settled(None if given.keys is None else mx.where(possible, ids, _IMPOSSIBLE))


def draft_lengths(given: Operands, _: Settings) -> mx.array:
    ids = mx.stop_gradient(given.token_ids)
    drafts = mx.array(-1)
    if given.draft_ids is not None:
        drafts = _and_one_more(given.draft_ids.astype(mx.int64), -1)
    ends = any_of(~mx.equal(ids, drafts), is_stop(ids, given.stop_ids))
    columns = mx.arange(ids.shape[1])
    return mx.where(ids < 0, columns, mx.where(ends, columns + 1, ids.shape[1])).min(axis=1)

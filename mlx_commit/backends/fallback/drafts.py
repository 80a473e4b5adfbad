"""Speculative sampling. Arrays are [positions, vocab] or [positions, 1], except operands."""

import math
from types import SimpleNamespace
from typing import NamedTuple, Self

import mlx.core as mx

from ...contract.drafts import DRAFT_LENGTHS, SETTLE_BLOCKS, SETTLE_DRAFTS
from ...contract.schema import Operands, Results
from .by_row import Settings, per_position
from .masks import all_of, any_of
from .policy import is_stop
from .registry import defines, describes
from .scores import Softmax, sum_levels, total
from .softmax import draw, greedy_ids, race_times

_IMPOSSIBLE = -2


def _and_one_more(values: mx.array, blank: float) -> mx.array:
    """``[batch, drafts, ...]`` with the target's last position too."""
    padding = [(0, 0), (0, 1), *[(0, 0)] * (values.ndim - 2)]
    return mx.pad(values, padding, constant_values=blank)


def _drafted(given: Operands, settings: Settings) -> tuple[mx.array, mx.array]:
    """What the drafter gave each of the target's tokens, and where that is known."""
    cutoff, vocab = given.draft_cutoff, given.logits.shape[-1]
    operands = given._replace(
        logits=_and_one_more(given.draft_logits[..., :vocab], 0),
        cutoff=None if cutoff is None else _and_one_more(cutoff, 0),
    )
    own = SimpleNamespace(temperature=settings.draft_temperature, softcap=settings.softcap, min_p=0)
    drafter = Softmax(operands, own)
    drafter.peak = _and_one_more(given.draft_peak, 0).reshape(-1, 1)
    confidence = _and_one_more(given.draft_confidence, math.nan).reshape(-1, 1)
    q = mx.pad(drafter.weights * confidence, [(0, 0), (0, vocab - drafter.logits.shape[1])])
    return q, all_of(confidence > 0, drafter.given_temperature > 0)


class _Odds(NamedTuple):
    target: Softmax
    usable: mx.array
    draft_ids: mx.array  # -1 where there is none
    p: mx.array
    q: mx.array  # 0 where there is no draft

    @classmethod
    def of(cls, given: Operands, settings: Settings) -> Self:
        target = Softmax(given, settings)
        positions, vocab = target.logits.shape
        ids = mx.full((positions, 1), -1)
        if given.draft_ids is not None:
            ids = _and_one_more(given.draft_ids.astype(mx.int64), -1).reshape(-1, 1)
        exists = all_of(ids >= 0, ids < max(vocab, settings.draft_vocab))
        ids = mx.where(exists, ids, -1).astype(mx.int32)

        p, q = target.weights / target.mass, mx.equal(mx.arange(vocab), ids).astype(mx.float32)
        if given.draft_logits is not None:
            drafted, is_known = _drafted(given, settings)
            q = mx.where(all_of(exists, is_known), drafted, q)
        usable = all_of(target.mass > 0, per_position(settings.draft_temperature, positions) >= 0)
        return cls(target, *map(mx.stop_gradient, (usable, ids, p, q)))

    def of_draft(self) -> tuple[mx.array, mx.array]:
        return _at(self.p, self.draft_ids), _at(self.q, self.draft_ids)

    def excess(self, weight: mx.array | float = 1.0) -> tuple[mx.array, mx.array]:
        """It, or all of p where there is none, and its mass."""
        excess = mx.maximum(weight * self.p - self.q, 0)
        mass = total(excess)
        return mx.where(mass > 0, excess, self.p), mass

    def prefix_weights(self, rows: int) -> mx.array:
        """They are 0 from where a row has no draft, or is unusable."""
        p, q = self.of_draft()
        p, q = mx.where(self.usable, p, 0).reshape(rows, -1), q.reshape(rows, -1)
        weights = [mx.ones(rows)]
        for i in range(p.shape[1] - 1):
            kept = weights[-1] * p[:, i]
            weights.append(mx.where(kept > 0, mx.minimum(kept / q[:, i], 1), 0))
        return mx.stack(weights, axis=1).reshape(-1, 1)

    def settled(self, drawn: mx.array | None) -> mx.array:
        greedy = greedy_ids(self.target)
        if drawn is not None:
            greedy = mx.where(self.target.given_temperature > 0, drawn, greedy)
        return mx.stop_gradient(mx.where(self.usable, greedy, -1)).reshape(self.target.shape)


def _at(values: mx.array, ids: mx.array) -> mx.array:
    """It is 0 outside the vocabulary."""
    inside = mx.clip(ids, 0, values.shape[1] - 1)
    return mx.where(mx.equal(ids, inside), mx.take_along_axis(values, inside, axis=1), 0)


def _uniform_and_draw(excess: mx.array, keys: mx.array) -> tuple[mx.array, mx.array]:
    test_keys, draw_keys = mx.vmap(mx.random.split, out_axes=1)(keys)
    return -mx.expm1(-race_times(test_keys, len(excess), 1)), draw(sum_levels(excess), draw_keys)


@defines(SETTLE_DRAFTS)
def settle_drafts(given: Operands, settings: Settings) -> mx.array:
    odds = _Odds.of(given, settings)
    if given.keys is None:
        return odds.settled(None)
    (p, q), (uniform, redrawn) = odds.of_draft(), _uniform_and_draw(odds.excess()[0], given.keys)
    return odds.settled(mx.where(uniform * q < p, odds.draft_ids, redrawn))


@describes(SETTLE_DRAFTS)
def settle_drafts_with(given: Operands, settings: Settings, chosen: Results) -> mx.array:
    """The chosen tokens where they could have been drawn."""
    odds, ids = _Odds.of(given, settings), chosen.token_ids.reshape(-1, 1)
    p, q = odds.of_draft()
    may_redraw = all_of(any_of(p < q, p <= 0), _at(odds.excess()[0], ids) > 1e-9)
    possible = mx.where(mx.equal(ids, odds.draft_ids), p > 0, may_redraw)
    return odds.settled(None if given.keys is None else mx.where(possible, ids, _IMPOSSIBLE))


@describes(SETTLE_BLOCKS)
@defines(SETTLE_BLOCKS)
def settle_blocks(
    given: Operands, settings: Settings, chosen: Results | None = None
) -> dict[str, mx.array]:
    """With `chosen`, those tokens where they could have been drawn."""
    odds, drawn = _Odds.of(given, settings), None
    if given.keys is not None:
        rows = len(odds.p if given.draft_ids is None else given.draft_ids)
        weight = odds.prefix_weights(rows)
        excess, mass = odds.excess(weight)
        mass = mx.where(odds.usable, mass, weight)
        if chosen is None:
            uniform, redrawn = _uniform_and_draw(excess, given.keys)
            passes = uniform * (mass + (1 - weight)) < mass
        else:
            ids = chosen.token_ids.reshape(-1, 1)
            passes = all_of(ids >= 0, weight > 0)
            redrawn = mx.where(_at(excess, ids) > 1e-9, ids, _IMPOSSIBLE)
            # A row that ends before an unusable position has kept the draft that leads to it.
            redrawn = mx.where(all_of(mx.equal(ids, odds.draft_ids), ids >= 0), ids, redrawn)
        passes = any_of(passes, weight >= 1).reshape(rows, -1)
        columns = mx.arange(passes.shape[1])
        last = mx.where(passes, columns, 0).max(axis=1, keepdims=True)
        ending = mx.where(columns > last, -1, redrawn.reshape(rows, -1))
        drawn = mx.where(columns < last, odds.draft_ids.reshape(rows, -1), ending).reshape(-1, 1)
    notes = SETTLE_BLOCKS.layout(given, settings).notes
    return {"token_ids": odds.settled(drawn), "notes": mx.zeros(*notes)}


@defines(DRAFT_LENGTHS)
def draft_lengths(given: Operands, settings: Settings) -> mx.array:
    ids = mx.stop_gradient(given.token_ids)
    drafts = mx.array(-1)
    if given.draft_ids is not None:
        drafts = _and_one_more(given.draft_ids.astype(mx.int64), -1)
    ends = any_of(~mx.equal(ids, drafts), is_stop(ids, given.stop_ids))
    columns = mx.arange(ids.shape[1])
    lengths = mx.where(ids < 0, columns, mx.where(ends, columns + 1, ids.shape[1]))
    limit = mx.array(per_position(settings.max_length, len(ids))).astype(mx.float32)
    return mx.minimum(lengths, mx.clip(limit, 0, ids.shape[1]).astype(mx.int32)).min(axis=1)

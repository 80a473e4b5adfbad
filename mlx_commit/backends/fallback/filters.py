"""The pass that reduces the filters to one cutoff for each position."""

import math

import mlx.core as mx

from ...contract.constants import INT32_MAX
from ...contract.logits import FIND_CUTOFF
from ...contract.schema import Operands
from .by_row import Setting, Settings, and_within, per_position, varies, where_on
from .edits import SMALLEST_NORMAL, capped
from .registry import defines
from .scores import Softmax, min_p_cutoff, sums_before, total


def _rank_cutoff(row: Softmax, top_k: Setting, top_p: Setting) -> mx.array:
    """A number for top_k spares sorting all but that many."""
    logits = mx.stop_gradient(row.logits).astype(mx.float32)
    vocab = logits.shape[1]
    if varies(top_k) or not top_k:
        best = mx.sort(logits, axis=1)[:, ::-1]
        count = mx.where(mx.array(top_k) > 0, mx.minimum(top_k, vocab), vocab).astype(mx.int32)
        cutoff = mx.take_along_axis(best, mx.broadcast_to(count - 1, (len(best), 1)), axis=1)
    else:
        best = mx.sort(mx.topk(logits, top_k, axis=1), axis=1)[:, ::-1]
        cutoff = best[:, -1:]

    def nucleus() -> mx.array:
        weights = mx.exp(row.gaps(best))
        mass = total(weights * (best >= cutoff) if varies(top_k) else weights)
        if best.shape[1] < vocab:  # Tokens tied at the cutoff stay too.
            ties = (logits >= cutoff).sum(axis=1, keepdims=True) - best.shape[1]
            mass += ties * weights[:, -1:]
        needed = mx.stop_gradient(sums_before(weights) < top_p * mass).sum(axis=1, keepdims=True)
        return mx.maximum(mx.take_along_axis(best, mx.maximum(needed - 1, 0), axis=1), cutoff)

    return where_on(top_p < 1, nucleus, cutoff)


@defines(FIND_CUTOFF)
def find_cutoff(given: Operands, settings: Settings) -> dict[str, mx.array]:
    row = Softmax(given, settings, applies_min_p=False)
    top_k, top_p, min_p = (
        per_position(x, len(row.logits)) for x in (settings.top_k, settings.top_p, settings.min_p)
    )
    if varies(top_k):
        top_k = mx.minimum(top_k.astype(mx.float32), INT32_MAX)

    unfiltered = cutoff = mx.full(row.peak.shape, -math.inf)
    if varies(top_k) or varies(top_p) or top_k or top_p < 1:
        cutoff = _rank_cutoff(row, top_k, top_p)
    if varies(min_p) or min_p:
        cutoff = mx.maximum(cutoff, min_p_cutoff(min_p, row.peak, row.temperature, row.softcap))
    usable = mx.isfinite(capped(row.peak, row.softcap) + 0 * mx.minimum(row.temperature, 1))
    cutoff = mx.where(usable, mx.minimum(cutoff, row.peak), unfiltered)

    valid = and_within(and_within(True, top_p, SMALLEST_NORMAL, 1), min_p, 0, 1)
    valid = and_within(valid, top_k, 0, math.inf)
    return {
        name: mx.stop_gradient(mx.where(valid, x, math.nan)).reshape(row.shape)
        for name, x in (("least_kept", cutoff), ("unfiltered", unfiltered))
    }

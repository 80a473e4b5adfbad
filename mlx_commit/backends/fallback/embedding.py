"""A sparse expected embedding. Pure MLX gains nothing by it: it ends in the dense product."""

import math

import mlx.core as mx

from ...contract.embedding import PICK_TOKENS, SUM_QUANTIZED_ROWS, SUM_ROWS
from ...contract.schema import Operands, Results
from .by_row import Settings
from .edits import summed_at
from .masks import all_of, any_of
from .registry import defines, describes
from .scores import Softmax, sums_before


@defines(PICK_TOKENS)
def pick_tokens(given: Operands, settings: Settings) -> dict[str, mx.array]:
    row = Softmax(given, settings)
    slots = PICK_TOKENS.layout(given, settings).ids.shape[-1]
    share = mx.ones((1, 1)) if given.share is None else given.share.reshape(-1, 1)
    p = mx.stop_gradient(row.weights / row.mass * share)
    is_heavy = p * settings.resolution >= 1
    light = mx.where(is_heavy, 0, p)

    # Rounding must neither lower the cumulative mass, nor raise it at a token that has none.
    through = mx.cummax(mx.where(light > 0, sums_before(light) + light, 0), axis=1)
    tail = through[:, -1:]
    points = mx.maximum(mx.ceil(mx.minimum(tail, share) * settings.resolution), 1)
    reached = mx.where(tail > 0, mx.ceil(through / tail * points - 0.5), 0)
    hits = reached - mx.pad(reached[:, :-1], [(0, 0), (1, 0)])
    is_picked = any_of(is_heavy, hits > 0)

    # Tokens that are not picked all land in one spare slot.
    places = mx.cumsum(is_picked, axis=1, inclusive=False)
    places = mx.where(is_picked, mx.minimum(places, slots), slots)

    def listed(values: mx.array, blank: float) -> mx.array:
        spread = mx.full((len(p), slots + 1), blank, values.dtype)
        return mx.put_along_axis(spread, places, values, axis=1)[:, :slots]

    is_spoiled = all_of(mx.isnan(p[:, :1]), ~mx.equal(share, 0))
    flagged = all_of(is_spoiled, mx.arange(slots) < 1)
    chosen = PICK_TOKENS.Results(
        ids=mx.where(flagged, 0, listed(mx.arange(p.shape[1])[None], -1)),
        weights=mx.where(flagged, math.nan, listed(mx.where(is_heavy, p, hits * tail / points), 0)),
        counts=mx.minimum(is_picked.sum(axis=1, keepdims=True), slots) + is_spoiled,
    )
    return _with_gradient(row, chosen)


@describes(PICK_TOKENS)
def pick_tokens_with(given: Operands, settings: Settings, chosen: Results) -> dict[str, mx.array]:
    return _with_gradient(Softmax(given, settings), chosen)


def _with_gradient(row: Softmax, chosen: Results) -> dict[str, mx.array]:
    """Each weight moves in proportion to its token's probability, as the exact weights do."""
    logprobs = row.logprobs_of(chosen.ids)
    logprobs = mx.where(mx.isfinite(logprobs), logprobs, 0)
    weights = chosen.weights.reshape(logprobs.shape) * mx.exp(logprobs - mx.stop_gradient(logprobs))
    return {
        "ids": chosen.ids.reshape(*row.shape, -1),
        "weights": row.by_position(weights),
        "counts": chosen.counts.reshape(row.shape),
    }


def _by_token(given: Operands) -> mx.array:
    """The picks' weights as ``[positions, vocab]``."""
    vocab = len(given.table)
    ids = mx.stop_gradient(mx.flatten(given.ids, 0, -2))
    counts = mx.stop_gradient(given.counts).reshape(-1, 1)
    counted = all_of(mx.arange(ids.shape[1]) < counts, ids >= 0, ids < vocab)
    weights = mx.where(counted, given.weights.reshape(ids.shape), 0)
    return summed_at(mx.where(counted, ids, 0), weights, vocab)


@defines(SUM_ROWS)
def sum_rows(given: Operands, _: Settings) -> mx.array:
    sums: mx.array = _by_token(given).astype(given.table.dtype) @ given.table
    return sums.astype(mx.float32).reshape(*given.counts.shape, -1)


@defines(SUM_QUANTIZED_ROWS)
def sum_quantized_rows(given: Operands, settings: Settings) -> mx.array:
    scales, biases = given.scales.astype(mx.float32), given.biases.astype(mx.float32)
    packing = {"group_size": settings.group_size, "bits": settings.bits}
    sums = mx.quantized_matmul(_by_token(given), given.table, scales, biases, False, **packing)
    return sums.reshape(*given.counts.shape, -1)

"""Edits to single tokens: what `mark_tokens` makes of the lists, and what that does to logits."""

import math

import mlx.core as mx

from ...contract.logits import MARK_TOKENS
from ...contract.schema import Operands
from ...contract.settings import Size
from .by_row import Settings, and_within, per_position, varies
from .masks import all_of, packed, unpacked

FLOAT_MAX = mx.finfo(mx.float32).max
SMALLEST_NORMAL = 2.0**-126


def mark_tokens(given: Operands, settings: Settings) -> dict[str, mx.array]:
    rows, vocab = MARK_TOKENS.rows(given), settings.vocab

    def by_row(values: mx.array | None, dtype: mx.Dtype, blank: int = 0) -> mx.array:
        if values is None:
            return mx.full((rows, blank), -1, dtype)
        values = values.astype(dtype).reshape(-1, values.shape[-1])
        return mx.repeat(values, rows // len(values), axis=0)

    lists_absent = given.recent_ids is None and given.bias_ids is None
    recent = by_row(given.recent_ids, mx.int64, blank=int(lists_absent))
    ids = mx.stop_gradient(mx.concatenate([recent, by_row(given.bias_ids, mx.int64)], axis=1))
    counts = all_of(ids >= 0, ids < vocab)
    is_recent = all_of(counts, mx.arange(ids.shape[1]) < recent.shape[1])
    biases = mx.concatenate([mx.zeros(recent.shape), by_row(given.biases, mx.float32)], axis=1)

    tokens = mx.where(counts, ids, vocab - 1).astype(mx.int32)
    order = mx.argsort(tokens, axis=1)
    tokens, recurs, bias = (
        mx.take_along_axis(x, order, axis=1)
        for x in (tokens, is_recent.astype(mx.float32), mx.where(counts, biases, 0))
    )
    # Totals are gathered at the first entry of each token, and handed back to all of its entries.
    places = mx.arange(tokens.size).reshape(tokens.shape)
    first = mx.cummax(mx.where(_starts_run(tokens), places, 0), axis=1)
    recurs, bias = (mx.zeros(tokens.size).at[first].add(x)[first] for x in (recurs, bias))

    repetition, presence, frequency = (
        per_position(x, rows)
        for x in (
            settings.repetition_penalty,
            settings.presence_penalty,
            settings.frequency_penalty,
        )
    )
    valid = and_within(True, repetition, SMALLEST_NORMAL, FLOAT_MAX)
    for deduction in (presence, frequency):
        valid = and_within(valid, deduction, -FLOAT_MAX, FLOAT_MAX)
    penalized = all_of(recurs > 0, valid) if varies(valid) else recurs > 0
    adjustments = [
        mx.where(valid, bias, math.nan),
        mx.where(penalized, repetition, 1.0),
        mx.where(penalized, presence + recurs * frequency, 0.0),
    ]
    return {
        "suppressed": packed(mx.stop_gradient(by_row(given.suppress_ids, mx.int64, 1)), vocab),
        "adjusted": packed(tokens, vocab),
        "adjusted_ids": tokens,
        "adjustments": mx.stack(adjustments, axis=2).reshape(rows, -1),
    }


def _starts_run(sorted_ids: mx.array) -> mx.array:
    return sorted_ids > mx.pad(sorted_ids[..., :-1], [(0, 0), (1, 0)], constant_values=-1)


def edited(given: Operands) -> mx.array:
    """The logits as `[positions, vocab]`. They stay in their own type unless they are adjusted."""
    vocab = given.logits.shape[-1]
    x: mx.array = given.logits.reshape(-1, vocab)
    if given.allowed is not None:
        allowed = unpacked(given.allowed, vocab)[:, None]
        x = mx.where(allowed, x.reshape(len(allowed), -1, vocab), -math.inf)
    if given.suppressed is not None:
        suppressed = unpacked(given.suppressed, vocab)[:, None]
        x = mx.where(suppressed, -math.inf, x.reshape(len(suppressed), -1, vocab))
    if given.adjusted_ids is not None:
        ids = mx.stop_gradient(given.adjusted_ids)
        x = x.astype(mx.float32).reshape(len(ids), -1, vocab)
        table = given.adjustments.reshape(len(ids), 1, -1, Size.ADJUSTMENT)
        bias, penalty, deduction = (table[..., field] for field in range(Size.ADJUSTMENT))
        values = mx.take_along_axis(x, ids[:, None], axis=2) + bias
        values = values * mx.where(values < 0, penalty, 1) / mx.where(values < 0, 1, penalty)
        values -= deduction
        # A token's entries all write the same value, and only one may carry its gradient.
        values = mx.where(_starts_run(ids)[:, None], values, mx.stop_gradient(values))
        x = mx.put_along_axis(x, ids[:, None], values, axis=2)
    return x.reshape(-1, vocab)

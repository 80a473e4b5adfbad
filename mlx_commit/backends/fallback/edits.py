"""Edits to single tokens: what `mark_tokens` makes of the lists, and what that does to logits."""

import math

import mlx.core as mx

from ...contract.constants import INT32_MAX, Size
from ...contract.logits import MARK_TOKENS
from ...contract.schema import Operands, Results
from .by_row import Setting, Settings, and_within, per_position, varies
from .masks import all_of, any_of, packed, unpacked
from .registry import defines, describes

FLOAT_MAX = mx.finfo(mx.float32).max
SMALLEST_NORMAL = 2.0**-126


@defines(MARK_TOKENS)
def mark_tokens(
    given: Operands, settings: Settings, table_ids: mx.array | None = None
) -> dict[str, mx.array]:
    rows, vocab = MARK_TOKENS.rows(given), settings.vocab

    def by_row(values: mx.array | None, dtype: mx.Dtype, blank: int = 0) -> mx.array:
        if values is None:
            return mx.full((rows, blank), -1, dtype)
        values = values.astype(dtype).reshape(-1, values.shape[-1])
        return mx.repeat(values, rows // len(values), axis=0)

    penalties = settings.repetition_penalty, settings.presence_penalty, settings.frequency_penalty
    repetition, presence, frequency = (per_position(x, rows) for x in penalties)
    valid = and_within(True, repetition, SMALLEST_NORMAL, FLOAT_MAX)
    for deduction in (presence, frequency):
        valid = and_within(valid, deduction, -FLOAT_MAX, FLOAT_MAX)

    lists = given.recent_ids, given.generated_ids, given.bias_ids
    recent = by_row(given.recent_ids, mx.int64, blank=int(all(x is None for x in lists)))
    generated, biased = (by_row(x, mx.int64) for x in lists[1:])
    ids = mx.stop_gradient(mx.concatenate([recent, generated, biased], axis=1))
    column, first_bias = mx.arange(ids.shape[1]), ids.shape[1] - biased.shape[1]
    first_counted = 0 if given.generated_ids is None else recent.shape[1]
    scales = all_of(column < recent.shape[1], ~mx.equal(repetition, 1))
    deducts = ~all_of(mx.equal(presence, 0), mx.equal(frequency, 0))
    counts = all_of(column >= first_counted, column < first_bias, deducts)
    listed = all_of(ids >= 0, ids < vocab, any_of(scales, counts, column >= first_bias))
    tokens = mx.where(valid, mx.where(listed, ids, INT32_MAX), 0)
    tokens = mx.stop_gradient(tokens).astype(mx.int32)
    biases = mx.concatenate([mx.zeros((rows, first_bias)), by_row(given.biases, mx.float32)], 1)

    if table_ids is None:
        table_ids = mx.sort(tokens, axis=1)
    amounts = [mx.where(listed, x, 0.0) for x in (biases, scales, counts)]
    bias, repeats, count = _totals(table_ids, tokens, amounts)
    adjustments = [
        mx.where(valid, bias, math.nan),
        mx.where(valid, mx.where(repeats > 0, repetition, 1.0), 1.0),
        mx.where(valid, mx.where(count > 0, presence + count * frequency, 0.0), 0.0),
    ]
    return {
        "suppressed": packed(mx.stop_gradient(by_row(given.suppress_ids, mx.int64, 1)), vocab),
        "adjusted": packed(tokens, vocab),
        "adjusted_ids": table_ids,
        "adjustments": mx.stack(adjustments, axis=2).reshape(rows, -1),
    }


@describes(MARK_TOKENS)
def mark_tokens_with(given: Operands, settings: Settings, chosen: Results) -> dict[str, mx.array]:
    return mark_tokens(given, settings, chosen.adjusted_ids)


def _totals(wanted: mx.array, tokens: mx.array, amounts: list[mx.array]) -> list[mx.array]:
    """For each wanted token, the sums of the amounts that `tokens` gives it. All are [rows, n]."""
    both = mx.concatenate([tokens, wanted], axis=1)
    order = mx.argsort(both, axis=1)
    first = _first_places(mx.take_along_axis(both, order, axis=1))
    slots = mx.take_along_axis(first, mx.argsort(order, axis=1), axis=1)
    sources, targets = mx.split(slots, 2, axis=1)
    sums = (summed_at(sources, x, both.shape[1]) for x in amounts)
    return [mx.take_along_axis(x, targets, axis=1) for x in sums]


def summed_at(columns: mx.array, values: mx.array, width: int) -> mx.array:
    """`[rows, width]`. It is the transpose of a gather, since ``.at[].add`` has no `mx.jvp`."""
    blank = mx.zeros((len(columns), width))
    return mx.vjp(lambda x: mx.take_along_axis(x, columns, axis=1), [blank], [values])[1][0]


def _first_places(sorted_ids: mx.array) -> mx.array:
    """For each entry, the column of the first one with its id."""
    is_new = sorted_ids > mx.pad(sorted_ids[:, :-1], [(0, 0), (1, 0)], constant_values=-1)
    return mx.cummax(mx.where(is_new, mx.arange(sorted_ids.shape[1]), 0), axis=1)


def capped(logits: mx.array, softcap: Setting) -> mx.array:
    if not varies(softcap):
        return softcap * mx.tanh(logits / softcap) if softcap else logits
    divisor = mx.where(softcap > 0, softcap, 1)
    return mx.where(softcap > 0, divisor * mx.tanh(logits / divisor), logits)


def remaining_softcap(given: Operands, softcap: float) -> Setting:
    """The softcap of the positions that `edited` leaves raw, and 0 for the others."""
    if not softcap or given.adjusted_ids is None:
        return softcap
    by_row = mx.where(given.adjusted_ids[:, 0] < INT32_MAX, 0.0, softcap)
    return per_position(mx.stop_gradient(by_row), math.prod(given.logits.shape[:-1]))


def edited(given: Operands, softcap: float) -> mx.array:
    """The logits as `[positions, vocab]`. They stay in their own type unless they are adjusted."""
    vocab = given.logits.shape[-1]
    x: mx.array = given.logits.reshape(-1, vocab)
    if softcap and given.adjusted_ids is not None:
        x = x.astype(mx.float32)
        stays = any_of(remaining_softcap(given, softcap) > 0, mx.equal(x, -math.inf))
        x = mx.where(stays, x, capped(x, softcap))
    if given.allowed is not None:
        allowed = unpacked(given.allowed, vocab)[:, None]
        x = mx.where(allowed, x.reshape(len(allowed), -1, vocab), -math.inf)
    if given.suppressed is not None:
        suppressed = unpacked(given.suppressed, vocab)[:, None]
        x = mx.where(suppressed, -math.inf, x.reshape(len(suppressed), -1, vocab))
    if given.adjusted_ids is not None:
        x = _adjusted(x.astype(mx.float32).reshape(len(given.adjusted_ids), -1, vocab), given)
    return x.reshape(-1, vocab)


def _adjusted(x: mx.array, given: Operands) -> mx.array:
    """`x` is `[rows of the table, positions, vocab]`."""
    listed, vocab = mx.stop_gradient(given.adjusted_ids), x.shape[2]
    ids = mx.minimum(listed, vocab - 1)
    is_first = mx.equal(_first_places(ids), mx.arange(ids.shape[1]))
    table = given.adjustments.reshape(len(ids), -1, Size.ADJUSTMENT)
    table = mx.where(all_of(is_first, listed < vocab)[..., None], table, mx.array([0.0, 1.0, 0.0]))
    bias, penalty, deduction = (table[:, None, :, field] for field in range(Size.ADJUSTMENT))
    biased = mx.take_along_axis(x, ids[:, None], axis=2) + bias
    values = mx.where(mx.isinf(biased), 0, biased)  # or the penalty's derivative would be NaN
    values = values * mx.where(values < 0, penalty, 1) / mx.where(values < 0, 1, penalty)
    values = mx.where(mx.isinf(biased), biased, values - deduction)
    # Derivatives need one writer for each token. So repeats all land on the first entry's token,
    # which is then written again.
    x = mx.put_along_axis(x, mx.where(is_first, ids, ids[:, :1])[:, None], values, axis=2)
    return mx.put_along_axis(x, ids[:, None, :1], values[..., :1], axis=2)

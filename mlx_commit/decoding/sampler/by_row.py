"""The `Sampling` of every batch row, as the options of one call."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import mlx.core as mx

from mlx_commit.contract.constants import INT32_MAX
from mlx_commit.decoding.sampler.requests import Request
from mlx_commit.decoding.settings import LARGEST, Sampling

_LEAST_WIDTH = 32  # Each width of a list is traced anew.


def options_by_row(requests: Sequence[Request], mask_id: int | None = None) -> dict[str, Any]:
    """All the options but the grammars and the lists that the penalties act on.

    They are arrays, so that new numbers trace nothing. Each set of options is traced anew, so one
    that is off in every row is left out only if that spares a launch. No row may draw `mask_id`.
    """
    samplings = [request.sampling for request in requests]
    options: dict[str, Any] = {"temperature": temperatures(samplings)}
    if samplings[0].softcap:
        options["softcap"] = samplings[0].softcap

    masks = array("i", () if mask_id is None else (mask_id,))
    suppressed = [request.suppress_ids for request in requests]
    if masks or any(suppressed):
        if suppressed.count(suppressed[0]) == len(suppressed):
            del suppressed[1:]
        options["suppress_ids"] = _padded([masks + ids for ids in suppressed], -1)
    if any(x.logit_bias or x.penalizes_recent or x.penalizes_output for x in samplings):
        ids = _padded([request.bias_ids for request in requests], -1)
        options["logit_bias"] = ids, _padded([request.biases for request in requests], 0)
    if any(each.penalizes_recent for each in samplings):
        options["repetition_penalty"] = floats(each.repetition_penalty or 1 for each in samplings)
    if any(each.penalizes_output for each in samplings):
        options["presence_penalty"] = mx.array([each.presence_penalty for each in samplings])
        options["frequency_penalty"] = mx.array([each.frequency_penalty for each in samplings])

    # No filter removes the best token, so greedy rows need none.
    top_k = [0 if each.is_greedy else min(each.top_k or 0, INT32_MAX) for each in samplings]
    top_p = [1 if each.is_greedy else each.top_p or 1 for each in samplings]
    min_p = [0 if each.is_greedy else each.min_p or 0 for each in samplings]
    if any(top_k):
        options["top_k"] = mx.array(top_k)
    if min(top_p) < 1:
        options["top_p"] = floats(top_p)
    if any(min_p) or any(top_k) or min(top_p) < 1:
        options["min_p"] = floats(min_p)
    return options


def temperatures(
    samplings: Sequence[Sampling], scales: Sequence[float] | None = None
) -> float | mx.array:
    """The temperatures of the draws, each times its row's scale. It is 0 if all are greedy."""
    pairs = zip(samplings, scales or [1.0] * len(samplings), strict=True)
    values = [0.0 if each.is_greedy else each.temperature * scale for each, scale in pairs]
    return floats(values) if any(values) else 0.0


def floats(values: Iterable[float]) -> mx.array:
    """Numbers that are not negative, in float32. None is rounded to zero or to infinity."""
    return mx.array([x and min(max(x, 1 / LARGEST), LARGEST) for x in values], mx.float32)


def power_of_two(least: int) -> int:
    """A size to round up to, so that shapes seldom change."""
    return least and 1 << (least - 1).bit_length()


def _padded(rows: Sequence["array[Any]"], blank: int) -> mx.array:
    """Joined as bytes, which costs Python nothing for each entry."""
    kind, width = rows[0].typecode, power_of_two(max(_LEAST_WIDTH, *map(len, rows)))
    padding = array(kind, [blank]) * width
    flat = b"".join(part for row in rows for part in (row, padding[len(row) :]))
    table: Any = memoryview(flat)
    return mx.array(table.cast(kind, (len(rows), width)))

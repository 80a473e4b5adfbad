"""Small seeded inputs that put one variant of a kernel through its cases."""

import math
import random
from collections.abc import Iterator
from ctypes import Structure
from functools import cache
from typing import Any, NamedTuple

import mlx.core as mx

from . import contract
from .contract import SHARED, Inputs, Kernel
from .settings import (
    INT32_MAX,
    MARKS_PER_WORD,
    REPEATED,
    SUPPRESSED,
    Acceptance,
    Confidence,
    Ranking,
    Scoring,
    Selection,
    Step,
)

# Metal binds an input with fewer elements in another address space, which makes another kernel.
SHORT_INPUT = 8

_ROWS = 8
_CANVAS = 300  # more than a threadgroup
_VOCAB = 3078  # three tiles of the GPU kernels and part of a fourth, in rows of varying alignment
_NARROW = SHORT_INPUT - 1
_STOPS = [5, 3]
# Inputs that may have one row for the whole batch.
_BROADCAST = ("temperature", "marks", "keys")


class Operand(NamedTuple):
    dtype: mx.Dtype
    is_short: bool


class Variant(NamedTuple):
    """All that selects the code which a call runs. An absent input is None."""

    kernel: Kernel
    operands: tuple[Operand | None, ...]
    output_type: int = 0


def variant_of(kernel: Kernel, inputs: Inputs, settings: Structure) -> Variant:
    operands = (
        None if x is None else Operand(x.dtype, x.size < SHORT_INPUT and name != "logits")
        for name, x in zip(kernel.inputs, inputs, strict=True)
    )
    return Variant(kernel, tuple(operands), getattr(settings, "output_type", 0))


def usual_variant(kernel: Kernel) -> Variant:
    """A batch with every optional input, except that token_stats draws its own tokens."""
    table = _table(kernel, _NARROW)

    def operand(name: str) -> Operand | None:
        if kernel is contract.token_stats and name == "token_ids":
            return None
        special = {"logits": mx.bfloat16, "stop_ids": mx.int64}
        return Operand(special.get(name, table[name].dtype), is_short=False)

    return Variant(kernel, tuple(map(operand, kernel.inputs)))


def probes(variant: Variant) -> Iterator[tuple[Inputs, Structure]]:
    """Calls of this very variant, in the largest batches and the widest rows that it allows."""
    kernel = variant.kernel
    wide = _VOCAB if kernel.settings is Scoring else _CANVAS
    for width in (wide, _NARROW):
        for batch in (_ROWS, _ROWS // 2, 1):
            starts = range(0, _ROWS, batch)
            if _fitted(variant, width, slice(batch)) is None:
                continue
            for settings in _settings(variant, width):
                for start in starts:
                    yield _fitted(variant, width, slice(start, start + batch)) or (), settings
            return
    raise ValueError(f"no probe has the form {variant.operands}")


def _fitted(variant: Variant, width: int, rows: slice) -> list[mx.array | None] | None:
    """These rows of the table as the variant's operands, or None if they cannot be."""
    table = _table(variant.kernel, width)
    inputs: list[mx.array | None] = []
    for name, operand in zip(variant.kernel.inputs, variant.operands, strict=True):
        if operand is None:
            inputs.append(None)
            continue
        values = table[name].values
        choices = [values if name in SHARED else values[rows]]
        if name in _BROADCAST or name == "suppress_ids":
            choices.append(choices[0][:1])
        fitting = [x for x in choices if name == "logits" or _is_short(x) == operand.is_short]
        if not fitting:
            return None
        inputs.append(mx.array(fitting[0], table[name].dtype).astype(operand.dtype, stream=mx.cpu))
    return inputs


def _is_short(values: list[Any]) -> bool:
    return len(values) * (len(values[0]) if isinstance(values[0], list) else 1) < SHORT_INPUT


def _settings(variant: Variant, width: int) -> list[Structure]:
    plain = Confidence(1e-6, 1 - 1e-6, 1.0, 2.0, complement=True)
    capped = Confidence(1e-4, 1 - 1e-4, 0.7, 1.5, bias=0.3, top_k=4, min_p=0.05, keep_nan=True)
    selection = Selection(0.2, 2.0, 0.005, 12, 64, stop_count=len(_STOPS))
    older = Selection(0.1, 1.5, 0.005, 12, 0, progress_resets=True, stop_count=len(_STOPS))

    def scoring(softcap: float = 0, top_k: int = 0, top_p: float = 1, min_p: float = 0) -> Scoring:
        penalty = 1 if softcap else 1.3
        return Scoring(softcap, penalty, top_k, top_p, min_p, width, variant.output_type)

    match variant.kernel:
        case contract.commit_confidence:
            return [plain, capped]
        case contract.commit_step:
            return [Step(plain, selection)]
        case contract.select_lengths:
            return [selection, older]
        case contract.mark_tokens:
            return [Scoring(vocab=_VOCAB)]
        case contract.find_cutoff:
            return [scoring(0, 3), scoring(30, 6, 0.7), scoring(0, 0, 0.6), scoring(30, 0, 1, 0.2)]
        case contract.accept_threshold:
            return [Acceptance(threshold=0.5, strict=strict) for strict in (False, True)]
        case contract.accept_ranked:
            return [
                Acceptance(Ranking.ENTROPY_BOUND, ascending=True, threshold=0.7),
                Acceptance(Ranking.FACTOR, threshold=0.3, factor=1.7),
                Acceptance(Ranking.PRODUCT, threshold=0.3),
                Acceptance(Ranking.TOP_K, count=3),
            ]
        case contract.accept_draft:
            return [Acceptance(count=count, stop_count=len(_STOPS)) for count in (4, INT32_MAX)]
    return [scoring(), scoring(30)] if variant.kernel.settings is Scoring else [selection]


class _Column(NamedTuple):
    values: list[Any]
    dtype: mx.Dtype


def _table(kernel: Kernel, width: int) -> dict[str, _Column]:
    return _logit_table(width) if kernel.settings is Scoring else _canvas_table(width)


@cache
def _canvas_table(canvas: int) -> dict[str, _Column]:
    """Rows that commit everything, run out of budget, stop, meet a NaN or a hole, jump for
    stagnation, wait because they progress, jump for pondering, and are inactive."""
    rng = random.Random(0)

    def rows(*ranges: tuple[float, float]) -> list[list[float]]:
        return [[rng.uniform(*bounds) for _ in range(canvas)] for bounds in ranges]

    def ids() -> list[list[int]]:
        return [[rng.randrange(10, 100) for _ in range(canvas)] for _ in range(_ROWS)]

    def complement(rates: list[list[float]]) -> _Column:
        return _Column([[1 - rate / 2 for rate in row] for row in rates], mx.float32)

    tiny, small, large = (0, 2e-4), (0.03, 0.06), (0.5, 0.7)
    normal = rows(tiny, small, tiny, tiny, large, large, large, small)
    normal[3][canvas // 2] = math.nan
    jump = rows(*[large] * _ROWS)
    previous = [[0.0] * canvas if row == 4 else [1.0] * canvas for row in range(_ROWS)]
    sampled, greedy = ids(), ids()
    sampled[2][canvas // 3], greedy[6][1] = _STOPS
    drafts = [
        [-1 if i == 1 + row**2 else x for i, x in enumerate(sampled[row])] for row in range(8)
    ]
    valid = [[(row, i) != (0, canvas - 2) for i in range(canvas)] for row in range(_ROWS)]
    scores = [[rng.randrange(1, 64) / 64 for _ in range(canvas)] for _ in range(_ROWS)]
    scores[1][0], scores[2], scores[3] = math.nan, [0.25] * canvas, [math.nan] * canvas
    candidates = [[row < 7 and rng.random() < 0.8 for _ in range(canvas)] for row in range(_ROWS)]
    entropy = [[0.0 if math.isnan(rate) else 3 * rate for rate in row] for row in normal]
    return {
        **dict.fromkeys(("failure_rate", "normal_failure"), _Column(normal, mx.float32)),
        **dict.fromkeys(("confidence", "sampled_confidence"), complement(normal)),
        **dict.fromkeys(("token_ids", "sampled_ids"), _Column(sampled, mx.int32)),
        "greedy_confidence": complement(jump),
        "entropy": _Column(entropy, mx.float32),
        "jump_failure": _Column(jump, mx.float32),
        "previous_failure": _Column(previous, mx.float32),
        "greedy_ids": _Column(greedy, mx.int32),
        "draft_ids": _Column(drafts, mx.int32),
        "stop_ids": _Column(_STOPS + [0] * 14, mx.int32),
        "positions": _Column([[i + 1 for i in range(canvas)]], mx.int32),
        "lengths": _Column([canvas, 0, canvas - 1, 2, 3, 1, 0, canvas + 5], mx.int32),
        "remaining": _Column([canvas, 99, 120, 2, 99, 99, 99, 99], mx.int32),
        "ponder": _Column([1, 2, 3, 4, 20, 20, 63, 7], mx.int32),
        "stagnation": _Column([1, 2, 3, 4, 11, 11, 2, 7], mx.int32),
        "active": _Column([row < 7 for row in range(_ROWS)], mx.bool_),
        "jump_rows": _Column([row in (4, 6) for row in range(_ROWS)], mx.bool_),
        "valid_mask": _Column(valid, mx.bool_),
        "scores": _Column(scores, mx.float32),
        "candidates": _Column(candidates, mx.bool_),
    }


@cache
def _logit_table(vocab: int) -> dict[str, _Column]:
    """Rows with a few likely tokens all over the vocabulary, one with a tie and one with a NaN."""
    rng = random.Random(1)
    logits = [[rng.uniform(-14, -4) for _ in range(vocab)] for _ in range(_ROWS)]
    marks = [[0] * -(-vocab // MARKS_PER_WORD) for _ in range(_ROWS)]
    likely = [[vocab - 1, *rng.sample(range(vocab - 1), min(vocab - 1, 11))] for _ in range(_ROWS)]
    for row, words, tokens in zip(logits, marks, likely, strict=True):
        for token in tokens:
            row[token] = rng.uniform(7, 9)
        row[tokens[1]] = -math.inf
        for token, mark in zip(tokens[2:], (SUPPRESSED, REPEATED, REPEATED), strict=False):
            words[token // MARKS_PER_WORD] |= mark << 2 * (token % MARKS_PER_WORD)
    logits[1][likely[1][5]] = logits[1][likely[1][6]] = 9.5
    logits[5][vocab // 2] = math.nan
    spread = [[rng.randrange(-1, _VOCAB + 2) for _ in range(min(vocab, 40))] for _ in range(9)]
    return {
        "logits": _Column(logits, mx.float32),
        "temperature": _Column([0.8, 1.0, 0.0, 1.5, 0.6, 1.0, 2.0, 1.0], mx.float32),
        "marks": _Column(marks, mx.uint32),
        "cutoff": _Column([-math.inf, 0.0, 7.5, -math.inf, 7.25, 0.0, -8.0, 7.0], mx.float32),
        "keys": _Column([[rng.getrandbits(32), row] for row in range(_ROWS)], mx.uint32),
        "token_ids": _Column([tokens[row % 7] for row, tokens in enumerate(likely)], mx.int32),
        "recent_ids": _Column(spread[:_ROWS], mx.int32),
        "suppress_ids": _Column(spread[_ROWS] + spread[0][:2], mx.int32),
    }

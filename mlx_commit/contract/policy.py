"""The kernels of the failure-budget policy. Their arrays are [batch, canvas] or [batch]."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mlx.core as mx

from .samples import CANVAS, ROWS, STOPS, canvas, with_holes
from .schema import Extent, Kernel, Operand, Operands, Output, Probe, Sample, Threads, Unit, Work
from .settings import Confidence, Policy, Selection

POSITION, ROW, RUN, SHARED = Extent


def _ids(name: str, sample: Callable[[], Any]) -> Operand:
    return Operand(name, mx.int32, POSITION, sample)


def _floats(name: str, sample: Callable[[], Any]) -> Operand:
    return Operand(name, mx.float32, POSITION, sample)


def _optional(operand: Operand) -> Operand:
    return replace(operand, optional=True)


TOKEN_IDS = _ids("token_ids", lambda: canvas().sampled_ids)
STOP_IDS = Operand("stop_ids", mx.int64, RUN, lambda: [STOPS], optional=True)

_SAMPLED_IDS = replace(TOKEN_IDS, name="sampled_ids")
_GREEDY_IDS = _ids("greedy_ids", lambda: canvas().greedy_ids)
_FAILURE_RATE = _floats("failure_rate", lambda: canvas().normal_failure)
_ENTROPY = _floats("entropy", lambda: canvas().entropy)
_VALID_MASK = Operand("valid_mask", mx.bool_, POSITION, lambda: canvas().valid, optional=True)
_POSITIONS = Operand(
    "positions",
    mx.int32,
    SHARED,
    lambda: [[*range(1, CANVAS + 1)]],
    optional=True,
    length=lambda given, _: given.token_ids.shape[1],
)
_LENGTHS = Operand("lengths", mx.int32, ROW, lambda: [CANVAS, 0, CANVAS - 1, 2, 3, 1, 0, 305])
_REMAINING = Operand("remaining", mx.int32, ROW, lambda: [CANVAS, 99, 120, 2, 99, 99, 99, 99], True)
# What a row has done so far, and what limits it now.
_STATE = (
    _floats("previous_failure", lambda: canvas().previous_failure),
    Operand("ponder", mx.int32, ROW, lambda: [1, 2, 3, 4, 20, 20, 63, 7]),
    Operand("stagnation", mx.int32, ROW, lambda: [1, 2, 3, 4, 11, 11, 2, 7]),
    STOP_IDS,
    _REMAINING,
    Operand("active", mx.bool_, ROW, lambda: [row < 7 for row in range(ROWS)], optional=True),
    _VALID_MASK,
)
_LIMITS = "stop_ids", "remaining", "active", "valid_mask"
_NEGATIVE_POSITIONS = {"positions": lambda: [[*range(-CANVAS // 2, CANVAS // 2)]]}
# Every row has holes, and one that must jump has no room left.
_OBSTACLES: dict[str, Sample] = {
    "greedy_confidence": lambda: with_holes(canvas().greedy_confidence, math.nan, 280),
    "entropy": lambda: with_holes(canvas().entropy, math.nan, 290),
    "valid_mask": lambda: with_holes(canvas().valid, False, 270),
    "remaining": lambda: [256, 99, CANVAS, CANVAS, 99, 99, 0, 99],
}


def _common_type(*names: str, least: mx.Dtype | None = None) -> Callable[..., mx.Dtype]:
    """The type that these operands promote to, where an absent one counts as int32."""

    def common(operands: Operands, _: object) -> mx.Dtype:
        given = [getattr(operands, name) for name in names]
        types = [mx.int32 if x is None else x.dtype for x in given]
        return mx.result_type(*types, least or types[0])

    return common


_DECISION = (
    Output("normal_lengths", _common_type("remaining", least=mx.int32), ROW),
    Output("commit_lengths", _common_type("remaining", least=mx.int32), ROW),
    Output("commit_ids", _common_type("sampled_ids", "greedy_ids"), POSITION),
    Output("jump_rows", mx.bool_, ROW),
    Output("next_ponder", mx.int32, ROW),
    Output("next_stagnation", mx.int32, ROW),
)

LIGHT_ROWS = Work(Unit.ROW, Threads.THREADGROUP, grain=1 << 18)
# Twice the documented error, since the fallback has it too.
_CONFIDENCE_TOLERANCE = 4e-6

_PLAIN = Confidence(1e-6, 1 - 1e-6, 1.0, 2.0, complement=True)
_CAPPED = Confidence(1e-4, 1 - 1e-4, 0.7, 1.5, bias=0.3, top_k=4, min_p=0.05, keep_nan=True)
_USUAL = Selection(0.2, 2.0, 0.005, 12, 64)
_MK1 = Selection(0.1, 1.5, 0.005, 12, 0, progress_resets=True)


def record_words(policy: Policy) -> list[int]:
    """A policy as a row of the operand `row_settings`."""
    return memoryview(bytes(policy)).cast("I").tolist()


def _policies() -> list[list[int]]:
    wary = Confidence(1e-4, 1 - 1e-4, 0.7, 1.5, bias=0.3, top_k=4, min_p=0.05, complement=True)
    return [record_words(Policy(_PLAIN, _USUAL)), record_words(Policy(wary, _MK1))] * (ROWS // 2)


COMMIT_CONFIDENCE = Kernel(
    "commit_confidence",
    Confidence,
    inputs=(_floats("confidence", lambda: canvas().sampled_confidence), _ENTROPY),
    outputs=(Output("fused", mx.float32, POSITION, tolerance=_CONFIDENCE_TOLERANCE),),
    work=Work(Unit.ELEMENT, Threads.PER_COLUMN, grain=1 << 15),
    probes=(Probe(_PLAIN), Probe(_CAPPED), Probe(_PLAIN, samples=_OBSTACLES)),
    differentiable=True,
)

PREFIX_LENGTHS = Kernel(
    "prefix_lengths",
    Selection,
    inputs=(_FAILURE_RATE, _VALID_MASK),
    outputs=(Output("commit_lengths", mx.int32, ROW),),
    work=LIGHT_ROWS,
    probes=(Probe(_USUAL), Probe(_USUAL, ["valid_mask"])),
)

STOP_LENGTHS = Kernel(
    "stop_lengths",
    Selection,
    inputs=(TOKEN_IDS, _LENGTHS, STOP_IDS, _POSITIONS),
    outputs=(Output("commit_lengths", _common_type("lengths", "positions"), ROW),),
    work=LIGHT_ROWS,
    probes=(
        Probe(_USUAL),
        Probe(_USUAL, ["stop_ids"]),
        Probe(_USUAL, ["stop_ids", "positions"]),
        Probe(_USUAL, ["stop_ids", "positions"], _NEGATIVE_POSITIONS),
    ),
)

BOUNDED_LENGTHS = Kernel(
    "bounded_lengths",
    Selection,
    inputs=(TOKEN_IDS, _FAILURE_RATE, _REMAINING, STOP_IDS, _VALID_MASK, _POSITIONS),
    outputs=(
        Output("commit_lengths", _common_type("remaining", "positions", least=mx.int32), ROW),
    ),
    work=LIGHT_ROWS,
    probes=(
        Probe(_USUAL),
        Probe(_USUAL, ["remaining", "stop_ids", "valid_mask", "positions"]),
    ),
)

SELECT_LENGTHS = Kernel(
    "select_lengths",
    Selection,
    inputs=(
        _SAMPLED_IDS,
        _GREEDY_IDS,
        replace(_FAILURE_RATE, name="normal_failure"),
        _floats("jump_failure", lambda: canvas().jump_failure),
        *_STATE,
    ),
    outputs=_DECISION,
    work=LIGHT_ROWS,
    probes=(Probe(_USUAL, _LIMITS), Probe(_MK1), Probe(_USUAL, _LIMITS, _OBSTACLES)),
)

COMMIT_REASONS = Kernel(
    "commit_reasons",
    Selection,
    inputs=(
        _LENGTHS,
        STOP_IDS,
        Operand("jump_rows", mx.bool_, ROW, lambda: [row in (4, 6) for row in range(ROWS)], True),
        replace(_optional(TOKEN_IDS), extent=ROW),
    ),
    outputs=(Output("reasons", mx.int32, ROW),),
    work=replace(LIGHT_ROWS, across="token_ids"),
    probes=(Probe(_USUAL), Probe(_USUAL, ["stop_ids", "jump_rows", "token_ids"])),
)

COMMIT_STEP = Kernel(
    "commit_step",
    Policy,
    inputs=(
        _SAMPLED_IDS,
        _GREEDY_IDS,
        _floats("sampled_confidence", lambda: canvas().sampled_confidence),
        _floats("greedy_confidence", lambda: canvas().greedy_confidence),
        _ENTROPY,
        *_STATE,
        # An operand of this name holds a whole record of settings for each row.
        Operand("row_settings", mx.uint32, RUN, _policies, optional=True, exact=True),
    ),
    outputs=(
        *_DECISION,
        Output("reasons", mx.int32, ROW),
        Output("next_failure", mx.float32, POSITION, tolerance=_CONFIDENCE_TOLERANCE),
    ),
    work=Work(Unit.ROW, Threads.THREADGROUP, grain=1 << 15, scratch=5),
    probes=(
        Probe(Policy(_PLAIN, _USUAL), _LIMITS),
        Probe(Policy(_PLAIN, _MK1)),
        Probe(Policy(_PLAIN, _USUAL), _LIMITS, _OBSTACLES),
        Probe(Policy(), ["row_settings", "stop_ids"], {"stop_ids": lambda: canvas().stops_by_row}),
    ),
    differentiable=True,
)

"""The kernels of the failure-budget policy. Their arrays are [batch, canvas] or [batch]."""

from collections.abc import Callable
from ctypes import Structure, c_float, c_int32
from dataclasses import replace

import mlx.core as mx

from .schema import Extent, Kernel, Operand, Operands, Output, Threads, Unit, Work


class Confidence(Structure):
    _fields_ = (
        ("floor", c_float),
        ("ceiling", c_float),
        ("entropy_weight", c_float),
        ("power", c_float),
        ("bias", c_float),
        ("top_k", c_float),  # 0 is off
        ("min_p", c_float),  # 0 is off
        ("keep_nan", c_int32),  # instead of reading a NaN confidence as 0.5 and entropy as 0
        ("complement", c_int32),  # give the failure rate
    )


class Selection(Structure):
    _fields_ = (
        ("failure_budget", c_float),
        ("jump_budget", c_float),
        ("min_progress", c_float),
        ("stagnation_threshold", c_int32),
        ("max_ponder_steps", c_int32),  # 0 is off
        ("progress_resets", c_int32),  # Mk1: progress resets stagnation, and vetoes no jump
    )


class Policy(Structure):
    _fields_ = (("confidence", Confidence), ("selection", Selection))


def _ids(name: str) -> Operand:
    return Operand(name, mx.int32, Extent.POSITION)


def _floats(name: str) -> Operand:
    return Operand(name, mx.float32, Extent.POSITION)


TOKEN_IDS = _ids("token_ids")
STOP_IDS = Operand("stop_ids", mx.int64, Extent.RUN, optional=True)

_VALID_MASK = Operand("valid_mask", mx.bool_, Extent.POSITION, optional=True)
_POSITIONS = Operand(
    "positions",
    mx.int32,
    Extent.SHARED,
    optional=True,
    length=lambda given, _: given.token_ids.shape[1],
)
_LENGTHS = Operand("lengths", mx.int32, Extent.ROW)
_REMAINING = Operand("remaining", mx.int32, Extent.ROW, optional=True)
# What a row has done so far, and what limits it now.
_STATE = (
    _floats("previous_failure"),
    Operand("ponder", mx.int32, Extent.ROW),
    Operand("stagnation", mx.int32, Extent.ROW),
    STOP_IDS,
    _REMAINING,
    Operand("active", mx.bool_, Extent.ROW, optional=True),
    _VALID_MASK,
)


def _common_type(*names: str, least: mx.Dtype | None = None) -> Callable[..., mx.Dtype]:
    """The type that these operands promote to, where an absent one counts as int32."""

    def common(operands: Operands, _: object) -> mx.Dtype:
        given = [getattr(operands, name) for name in names]
        types = [mx.int32 if x is None else x.dtype for x in given]
        return mx.result_type(*types, least or types[0])

    return common


_DECISION = (
    Output("normal_lengths", _common_type("remaining", least=mx.int32), Extent.ROW),
    Output("commit_lengths", _common_type("remaining", least=mx.int32), Extent.ROW),
    Output("commit_ids", _common_type("sampled_ids", "greedy_ids"), Extent.POSITION),
    Output("jump_rows", mx.bool_, Extent.ROW),
    Output("next_ponder", mx.int32, Extent.ROW),
    Output("next_stagnation", mx.int32, Extent.ROW),
)

LIGHT_ROWS = Work(Unit.ROW, Threads.THREADGROUP, grain=1 << 18)
# Twice the documented error, since the fallback has it too.
_CONFIDENCE_TOLERANCE = 4e-6


def record_words(policy: Policy) -> list[int]:
    """A policy as a row of the operand `row_settings`."""
    return memoryview(bytes(policy)).cast("I").tolist()


COMMIT_CONFIDENCE = Kernel(
    "commit_confidence",
    Confidence,
    inputs=(_floats("confidence"), _floats("entropy")),
    outputs=(Output("fused", mx.float32, Extent.POSITION, tolerance=_CONFIDENCE_TOLERANCE),),
    work=Work(Unit.ELEMENT, Threads.PER_COLUMN, grain=1 << 15),
    differentiable=True,
)

PREFIX_LENGTHS = Kernel(
    "prefix_lengths",
    Selection,
    inputs=(_floats("failure_rate"), _VALID_MASK),
    outputs=(Output("commit_lengths", mx.int32, Extent.ROW),),
    work=LIGHT_ROWS,
)

STOP_LENGTHS = Kernel(
    "stop_lengths",
    Selection,
    inputs=(TOKEN_IDS, _LENGTHS, STOP_IDS, _POSITIONS),
    outputs=(Output("commit_lengths", _common_type("lengths", "positions"), Extent.ROW),),
    work=LIGHT_ROWS,
)

BOUNDED_LENGTHS = Kernel(
    "bounded_lengths",
    Selection,
    inputs=(TOKEN_IDS, _floats("failure_rate"), _REMAINING, STOP_IDS, _VALID_MASK, _POSITIONS),
    outputs=(
        Output(
            "commit_lengths", _common_type("remaining", "positions", least=mx.int32), Extent.ROW
        ),
    ),
    work=LIGHT_ROWS,
)

SELECT_LENGTHS = Kernel(
    "select_lengths",
    Selection,
    inputs=(
        _ids("sampled_ids"),
        _ids("greedy_ids"),
        _floats("normal_failure"),
        _floats("jump_failure"),
        *_STATE,
    ),
    outputs=_DECISION,
    work=LIGHT_ROWS,
)

COMMIT_REASONS = Kernel(
    "commit_reasons",
    Selection,
    inputs=(
        _LENGTHS,
        STOP_IDS,
        Operand("jump_rows", mx.bool_, Extent.ROW, optional=True),
        Operand("token_ids", mx.int32, Extent.ROW, optional=True),
    ),
    outputs=(Output("reasons", mx.int32, Extent.ROW),),
    work=replace(LIGHT_ROWS, across="token_ids"),
)

COMMIT_STEP = Kernel(
    "commit_step",
    Policy,
    inputs=(
        _ids("sampled_ids"),
        _ids("greedy_ids"),
        _floats("sampled_confidence"),
        _floats("greedy_confidence"),
        _floats("entropy"),
        *_STATE,
        Operand("row_settings", mx.uint32, Extent.RUN, optional=True, exact=True),
    ),
    outputs=(
        *_DECISION,
        Output("reasons", mx.int32, Extent.ROW),
        Output("next_failure", mx.float32, Extent.POSITION, tolerance=_CONFIDENCE_TOLERANCE),
    ),
    work=Work(Unit.ROW, Threads.THREADGROUP, grain=1 << 15, scratch=5),
    records_by_row="row_settings",
    differentiable=True,
)

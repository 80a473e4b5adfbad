"""The host-side numbers that kernels take at run time. Mirrors ``kernels/settings.h``."""

from ctypes import Structure, c_float, c_int32
from enum import IntEnum

import mlx.core as mx

COMMIT_REASON_NONE = 0
COMMIT_REASON_NORMAL = 1
COMMIT_REASON_FORCED_JUMP = 2
COMMIT_REASON_TERMINAL = 3

SUPPRESSED = 1
REPEATED = 2
MARKS_PER_WORD = 16

LOGIT_TYPES = (mx.float32, mx.float16, mx.bfloat16)
INT32_MAX = 2**31 - 1


class Ranking(IntEnum):
    ENTROPY_BOUND = 0
    FACTOR = 1
    PRODUCT = 2
    TOP_K = 3


class Confidence(Structure):
    _fields_ = (
        ("floor", c_float),
        ("ceiling", c_float),
        ("entropy_weight", c_float),
        ("power", c_float),
        ("bias", c_float),
        ("top_k", c_float),
        ("min_p", c_float),
        ("keep_nan", c_int32),
        ("complement", c_int32),
    )


class Selection(Structure):
    _fields_ = (
        ("failure_budget", c_float),
        ("jump_budget", c_float),
        ("min_progress", c_float),
        ("stagnation_threshold", c_int32),
        ("max_ponder_steps", c_int32),
        ("progress_resets", c_int32),
        ("stop_count", c_int32),
    )


class Step(Structure):
    _fields_ = (("confidence", Confidence), ("selection", Selection))


class Scoring(Structure):
    _fields_ = (
        ("softcap", c_float),
        ("penalty", c_float),
        ("top_k", c_int32),
        ("top_p", c_float),
        ("min_p", c_float),
        ("vocab", c_int32),
        ("output_type", c_int32),
    )


class Acceptance(Structure):
    _fields_ = (
        ("ranking", c_int32),
        ("ascending", c_int32),
        ("strict", c_int32),
        ("threshold", c_float),
        ("factor", c_float),
        ("count", c_int32),
        ("stop_count", c_int32),
    )

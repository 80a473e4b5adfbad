"""The records of numbers that kernels take at run time, so that changing one compiles nothing.

Each record and each enumeration here has a namesake in the C++ and GPU kernels.
"""

from ctypes import Structure, c_float, c_int32
from enum import IntEnum
from functools import cache
from typing import Any, ClassVar

import mlx.core as mx

LOGIT_TYPES = (mx.float32, mx.float16, mx.bfloat16)
INT32_MAX = 2**31 - 1


class Reason(IntEnum):
    NO_COMMIT = 0
    NORMAL_COMMIT = 1
    FORCED_JUMP = 2
    TERMINAL_COMMIT = 3


class Ranking(IntEnum):
    ENTROPY_BOUND = 0
    FACTOR = 1
    PRODUCT = 2
    TOP_K = 3


class Size(IntEnum):
    # A mask has token i at bit i % 32 of word i // 32.
    MASK_WORD = 32
    # An adjustment is a bias to add, a penalty to scale by, and a deduction, in that order.
    ADJUSTMENT = 3
    MOST_TOP_TOKENS = 256


class GpuSize(IntEnum):
    LANES = 32
    LARGEST_GROUP = 256
    TILE = 1024  # twice this would overflow the registers
    LARGEST_RANKED_CANVAS = 2048
    MOST_PICKED_TILES = 2048
    # A search that is spread over the GPU: its threadgroups, their bins, and its state's words.
    PARTS = 32
    PART_BINS = 256
    SEARCH_WORDS = 4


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


class Edits(Structure):
    _fields_ = (
        ("vocab", c_int32),
        ("repetition_penalty", c_float),
        ("presence_penalty", c_float),
        ("frequency_penalty", c_float),
    )


class Scaling(Structure):
    """How logits become scores. Every kernel on logits has these settings, and some add more."""

    _fields_: ClassVar[Any] = (
        ("vocab", c_int32),
        ("temperature", c_float),
        ("softcap", c_float),  # 0 is off
        ("min_p", c_float),  # 0 is off. Its cutoff follows from the peak, so needs no search.
    )


class Filters(Scaling):
    _fields_ = (("top_k", c_int32), ("top_p", c_float))  # off at 0 and 1


class Drawing(Scaling):
    # The number that the first position under each key has. A piece of a larger call sets it.
    _fields_ = (("first_position", c_int32),)


class Rounding(Scaling):
    _fields_ = (("output_type", c_int32),)  # an index of LOGIT_TYPES


class Leaders(Scaling):
    _fields_ = (("count", c_int32),)


class Reporting(Leaders):
    _fields_ = (("processed", c_int32),)  # describe the edited distribution, not the model's own


class Picking(Scaling):
    _fields_ = (("resolution", c_int32),)


class Redrawing(Scaling):
    _fields_ = (
        # How many draws from the target are tried, before a whole pass works out its excess.
        ("attempts", c_int32),
        ("draft_vocab", c_int32),
        ("draft_temperature", c_float),  # At 0 the drafts are certain.
    )


class Trimming(Structure):
    _fields_ = (("max_length", c_int32),)


class Cap(Structure):
    _fields_ = (("softcap", c_float),)


class Packing(Structure):
    _fields_ = (("bits", c_int32), ("group_size", c_int32))


class Acceptance(Structure):
    _fields_ = (
        ("ranking", c_int32),
        ("ascending", c_int32),
        ("strict", c_int32),
        ("at_least_one", c_int32),
        ("threshold", c_float),  # from 0 to 1, except that an entropy bound has no maximum
        ("factor", c_float),
        ("count", c_int32),  # top k, or the cap on a draft
    )


@cache
def fields_of(record: type[Structure]) -> dict[str, type]:
    """The type of each field by name, those that it inherits included."""
    declared = (vars(base).get("_fields_", ()) for base in reversed(record.__mro__))
    return {name: kind for fields in declared for name, kind in fields}

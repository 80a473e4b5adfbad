"""The kernels of a sparse expected embedding: one picks tokens, and another adds up their rows.

Tokens of probability at least `1 / resolution` keep it as their weight. The others hold the tail.
Along their cumulative mass, in the order of their ids, lie `ceil(tail * resolution)` points, each
in the middle of an equal part, and the token under a point gets that part as its weight.
"""

from ctypes import Structure, c_int32
from dataclasses import replace

import mlx.core as mx

from .constants import GpuSize
from .logits import FILTERED, ON_LOGITS, PROBABILITY_TOLERANCE, Scaling
from .schema import Extent, Kernel, Operand, Operands, Output, Threads, Unit, Work


class Picking(Scaling):
    _fields_ = (("resolution", c_int32),)


def _slots(_: Operands, settings: Picking) -> int:
    """One more than the resolution, and a few for the rounding of the mass."""
    return int(settings.resolution + 2 + settings.resolution // 4096)


PICK_TOKENS = Kernel(
    "pick_tokens",
    Picking,
    # `share` is a shard's part of the whole mass, which scales its resolution and its weights.
    inputs=(*FILTERED, Operand("share", mx.float32, Extent.POSITION, optional=True, exact=True)),
    outputs=(
        # The first `counts` are picks, or -1. An unusable position has one, with a weight of NaN.
        Output("ids", mx.int32, Extent.POSITION, length=_slots),
        Output(
            "weights", mx.float32, Extent.POSITION, length=_slots, tolerance=PROBABILITY_TOLERANCE
        ),
        Output("counts", mx.int32, Extent.POSITION),
    ),
    work=replace(
        ON_LOGITS,
        threads=Threads.THREADGROUP,
        scratch=1,
        suits_gpu=lambda _, vocab: vocab <= GpuSize.MOST_PICKED_TILES * GpuSize.TILE,
    ),
    differentiable=True,
)


class Packing(Structure):
    _fields_ = (("bits", c_int32), ("group_size", c_int32))


_PICKS = (
    Operand("ids", mx.int32, Extent.POSITION, exact=True),
    Operand(
        "weights",
        mx.float32,
        Extent.POSITION,
        exact=True,
        length=lambda given, _: given.ids.shape[-1],
    ),
    Operand("counts", mx.int32, Extent.POSITION, exact=True),
)
# Each thread keeps its positions together, so that a row which several of them pick is read once.
_SUMMING = Work(
    Unit.POSITION, Threads.PER_FOUR_COLUMNS, grain=1 << 12, across="sums", scratch=16, shares=1
)

SUM_ROWS = Kernel(
    "sum_rows",
    Packing,
    inputs=(*_PICKS, Operand("table", mx.bfloat16, Extent.SHARED, in_place=True)),
    outputs=(
        Output("sums", mx.float32, Extent.POSITION, length=lambda given, _: given.table.shape[1]),
    ),
    work=_SUMMING,
    differentiable=True,
)


def _unpacked_columns(given: Operands, settings: Packing) -> int:
    return int(given.table.shape[1] * 32 // settings.bits)


def _groups(given: Operands, settings: Packing) -> int:
    return int(given.table.shape[0] * _unpacked_columns(given, settings) // settings.group_size)


SUM_QUANTIZED_ROWS = Kernel(
    "sum_quantized_rows",
    Packing,
    inputs=(
        *_PICKS,
        Operand("table", mx.uint32, Extent.SHARED, exact=True, in_place=True),
        Operand("scales", mx.bfloat16, Extent.SHARED, length=_groups),
        Operand("biases", mx.bfloat16, Extent.SHARED, length=_groups),
    ),
    outputs=(Output("sums", mx.float32, Extent.POSITION, length=_unpacked_columns),),
    work=_SUMMING,
    differentiable=True,
)

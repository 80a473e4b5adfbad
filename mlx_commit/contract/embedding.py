"""The kernels of a sparse expected embedding: one picks tokens, and another adds up their rows.

Tokens of probability at least `1 / resolution` keep it as their weight. The others hold the tail.
Along their cumulative mass, in the order of their ids, lie `ceil(tail * resolution)` points, each
in the middle of an equal part, and the token under a point gets that part as its weight.
"""

import math
import random
from dataclasses import replace
from typing import Any

import mlx.core as mx

from .logits import EVERY_OPTION, FILTERED, ON_LOGITS, PROBABILITY_TOLERANCE, long_probe, odd_probes
from .samples import LONG_VOCAB, VOCAB, in_pairs
from .schema import Extent, Kernel, Operand, Operands, Output, Probe, Results, Threads, Unit, Work
from .settings import GpuSize, Packing, Picking

POSITION, ROW, RUN, SHARED = Extent


def _slots(_: Operands, settings: Picking) -> int:
    """One more than the resolution, and a few for the rounding of the mass."""
    return int(settings.resolution + 2 + settings.resolution // 4096)


def _weights_by_token(given: Operands, found: Results) -> Results:
    """Backends list their picks in any order, and may list a token twice."""
    ids = mx.flatten(found.ids, 0, -2)
    listed = (mx.arange(ids.shape[1]) < found.counts.reshape(-1, 1)) & (ids >= 0)
    weights = mx.where(listed, found.weights.reshape(ids.shape), 0)
    zeros = mx.zeros((len(ids), given.logits.shape[-1]))
    dense = zeros.at[mx.arange(len(ids))[:, None], listed * ids].add(weights)
    return found._make([mx.array(0), dense, mx.array(0)])


_SHARES = [1, 0.5, 0.75, 0, 1, 1, 1, 0.25]
_SPOILED_SHARES = {"share": lambda: in_pairs([math.nan, *_SHARES[1:]])}

PICK_TOKENS = Kernel(
    "pick_tokens",
    Picking,
    # `share` is a shard's part of the whole mass, which scales its resolution and its weights.
    inputs=(
        *FILTERED,
        Operand("share", mx.float32, POSITION, lambda: in_pairs(_SHARES), True, exact=True),
    ),
    outputs=(
        # The first `counts` are picks, or -1. An unusable position has one, with a weight of NaN.
        Output("ids", mx.int32, POSITION, _slots),
        Output("weights", mx.float32, POSITION, _slots, PROBABILITY_TOLERANCE),
        Output("counts", mx.int32, POSITION),
    ),
    work=replace(
        ON_LOGITS,
        threads=Threads.THREADGROUP,
        scratch=1,
        suits_gpu=lambda _, vocab: vocab <= GpuSize.MOST_PICKED_TILES * GpuSize.TILE,
    ),
    probes=(
        Probe(Picking(VOCAB, 1, 0, resolution=3)),
        Probe(Picking(VOCAB, 1, 0, resolution=11)),
        Probe(Picking(VOCAB, 1, 30, resolution=14), [*EVERY_OPTION, "share"]),
        Probe(Picking(VOCAB, 1, 0, min_p=0.01, resolution=300), ["share"], _SPOILED_SHARES),
        *odd_probes(Picking(VOCAB, 1, 0, resolution=5)),
        long_probe(Picking(LONG_VOCAB, 1, 0, resolution=9)),
    ),
    observe=_weights_by_token,
    differentiable=True,
)

# The samples are small multiples of an eighth, so that every sum is exact even in bfloat16.
_TABLE_ROWS, _DIM, _WORDS = 6, 1030, 264  # Both tables take several threadgroups to a row.
_GROUPS = 33
_IDS = [[0, 2, 5, 3], [4, -1, 4, _TABLE_ROWS], [0, 1, 2, 3], [5, 5, 5, 5]]
_WEIGHTS = [[0.125, 0.5, 0.25, 1], [0.5, 9, 0.375, 0.125], [1, 1, 1, 1], [math.nan, 1, 1, 1]]


def _table(columns: int, *choices: float) -> list[list[Any]]:
    rng = random.Random(columns)
    return [rng.choices(choices, k=columns) for _ in range(_TABLE_ROWS)]


def _words() -> list[list[int]]:
    rng = random.Random(0)
    return [[rng.getrandbits(32) for _ in range(_WORDS)] for _ in range(_TABLE_ROWS)]


_PICKS = (
    Operand("ids", mx.int32, POSITION, lambda: in_pairs(_IDS), exact=True),
    Operand(
        "weights",
        mx.float32,
        POSITION,
        lambda: in_pairs(_WEIGHTS),
        exact=True,
        length=lambda given, _: given.ids.shape[-1],
    ),
    Operand("counts", mx.int32, POSITION, lambda: in_pairs([3, 4, 0, 1]), exact=True),
)
# Each thread keeps its positions together, so that a row which several of them pick is read once.
_SUMMING = Work(
    Unit.POSITION, Threads.PER_FOUR_COLUMNS, grain=1 << 12, across="sums", scratch=16, shares=1
)

SUM_ROWS = Kernel(
    "sum_rows",
    Packing,
    inputs=(
        *_PICKS,
        Operand("table", mx.bfloat16, SHARED, lambda: _table(_DIM, *range(-4, 5)), in_place=True),
    ),
    outputs=(Output("sums", mx.float32, POSITION, lambda given, _: given.table.shape[1]),),
    work=_SUMMING,
    probes=(Probe(Packing()), Probe(Packing(), strided=True)),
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
        Operand("table", mx.uint32, SHARED, _words, exact=True, in_place=True),
        Operand("scales", mx.bfloat16, SHARED, lambda: _table(_GROUPS, 0.5, 1, -2), length=_groups),
        Operand(
            "biases", mx.bfloat16, SHARED, lambda: _table(_GROUPS, -8, 0, 3, 5), length=_groups
        ),
    ),
    outputs=(Output("sums", mx.float32, POSITION, _unpacked_columns),),
    work=_SUMMING,
    probes=(
        Probe(Packing(bits=4, group_size=64)),
        Probe(Packing(bits=8, group_size=32), strided=True),
    ),
    differentiable=True,
)

"""The checks of the kernels of a sparse expected embedding."""

import math
import random
from typing import Any

import mlx.core as mx

from ..contract.embedding import PICK_TOKENS, SUM_QUANTIZED_ROWS, SUM_ROWS, Packing, Picking
from ..contract.logits import EVERY_OPTION
from ..contract.schema import Operands, Results
from .logits import LOGIT_SAMPLES, long_probe, odd_probes
from .samples import LONG_VOCAB, VOCAB, in_pairs
from .schema import KernelCheck, Probe


def _weights_by_token(given: Operands, found: Results) -> Results:
    """Backends list their picks in any order, and may list a token twice."""
    ids = mx.flatten(found.ids, 0, -2)
    listed = (mx.arange(ids.shape[1]) < found.counts.reshape(-1, 1)) & (ids >= 0)
    weights = mx.where(listed, found.weights.reshape(ids.shape), 0)
    zeros = mx.zeros((len(ids), given.logits.shape[-1]))
    dense = zeros.at[mx.arange(len(ids))[:, None], listed * ids].add(weights)
    return found._make([mx.array(0), dense, mx.array(0)])


_SHARES = [1, 0.5, 0.75, 0, 1, 1, 1, 0.25]
_SPOILED_SHARES = {"share": in_pairs([math.nan, *_SHARES[1:]])}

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


_PICKS = {"ids": in_pairs(_IDS), "weights": in_pairs(_WEIGHTS), "counts": in_pairs([3, 4, 0, 1])}
_QUANTIZED_TABLE = {
    "table": _words(),
    "scales": _table(_GROUPS, 0.5, 1, -2),
    "biases": _table(_GROUPS, -8, 0, 3, 5),
}

CHECKS = [
    KernelCheck(
        PICK_TOKENS,
        LOGIT_SAMPLES | {"share": in_pairs(_SHARES)},
        [
            Probe(Picking(VOCAB, 1, 0, resolution=3)),
            Probe(Picking(VOCAB, 1, 0, resolution=11)),
            Probe(Picking(VOCAB, 1, 30, resolution=14), [*EVERY_OPTION, "share"]),
            Probe(Picking(VOCAB, 1, 0, min_p=0.01, resolution=300), samples=_SPOILED_SHARES),
            *odd_probes(Picking(VOCAB, 1, 0, resolution=5)),
            long_probe(Picking(LONG_VOCAB, 1, 0, resolution=9)),
        ],
        observe=_weights_by_token,
    ),
    KernelCheck(
        SUM_ROWS,
        _PICKS | {"table": _table(_DIM, *range(-4, 5))},
        [Probe(Packing()), Probe(Packing(), strided=True)],
    ),
    KernelCheck(
        SUM_QUANTIZED_ROWS,
        _PICKS | _QUANTIZED_TABLE,
        [
            Probe(Packing(bits=4, group_size=64)),
            Probe(Packing(bits=8, group_size=32), strided=True),
        ],
    ),
]

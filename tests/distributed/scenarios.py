"""Whole logits and options, which the ranks shard and the tests score in one piece."""

from functools import cache

import mlx.core as mx
import numpy as np

from tests.conformance.arrays import INF, NAN, to_mlx, to_numpy
from tests.conformance.logits import varied_logits

VOCAB = 1500
# Where the second and third shards start. The first is short, and none is a whole number of tiles.
BOUNDARIES = (37, 1100)
EDGE = BOUNDARIES[0]
DRAWS = 1000


def shard(logits, rank, ranks):
    return mx.split(logits, BOUNDARIES[: ranks - 1], axis=-1)[rank]


def _awkward_rows():
    rows = np.repeat(to_numpy(varied_logits(VOCAB, names=["normal"])), 12, axis=0)
    rows[0, :EDGE] = rows[1, EDGE:] = rows[2] = -INF
    rows[3, 5] = rows[4, -1] = NAN
    rows[5, 5] = rows[6, -1] = INF
    rows[7, [EDGE - 1, EDGE, -1]] = 20  # A tie across every boundary.
    rows[8, [3, -1]] = 900, 901  # A softcap gives these one score.
    rows[9, :EDGE] -= 1000  # The first shard's share underflows.
    rows[10, :EDGE], rows[10, -1] = -INF, NAN
    rows[11] = np.where(np.arange(VOCAB) < EDGE, -0.0, 0.0)
    return to_mlx(rows)


@cache
def statistics():
    """Name to logits and options."""
    logits, awkward = varied_logits(VOCAB), _awkward_rows()
    around = [0, EDGE - 1, EDGE, EDGE + 1, VOCAB - 1]
    best = mx.argsort(-logits, axis=-1)[:, :8].astype(mx.int32)
    recent = mx.concatenate([best, mx.full((12, 2), -1), mx.full((12, 1), EDGE)], axis=1)
    allowed = to_mlx(np.random.default_rng(0).integers(0, 2**32, (12, 40), np.uint32))
    temperatures = to_mlx([0.5, 0, 2, -1, NAN, 1e-4, 1, 0, 1, 100, 0, 1])
    return {
        "plain": (logits, {}),
        "softcap": (logits.astype(mx.bfloat16), {"softcap": 30.0, "temperature": 0.8}),
        "three-axes": (logits.reshape(3, 4, VOCAB), {"temperature": to_mlx([0.5, 0, 2])}),
        "greedy": (logits, {"temperature": 0}),
        "row-temperatures": (logits, {"temperature": temperatures}),
        "awkward": (awkward, {}),
        "awkward-softcap": (awkward, {"softcap": 5.0}),
        "awkward-min-p": (awkward, {"min_p": 0.05}),
        "suppress": (logits, {"suppress_ids": around}),
        "suppress-a-shard": (logits, {"suppress_ids": range(EDGE)}),
        "penalty": (logits, {"repetition_penalty": 2.0, "recent_ids": around}),
        "penalty-per-row": (logits, {"repetition_penalty": 2.0, "recent_ids": recent}),
        "generated": (logits, {"presence_penalty": 2.0, "generated_ids": recent}),
        # Only the first shard holds the biased token.
        "bias-softcap": (awkward, {"softcap": 5.0, "logit_bias": {1: -1.0}}),
        "bias-softcap-min-p": (logits[:4], {"softcap": 8.0, "logit_bias": {1: 9.0}, "min_p": 0.03}),
        "min-p": (logits, {"min_p": 0.03, "temperature": 0.7, "suppress_ids": around}),
        "min-p-softcap": (logits[:4], {"min_p": 0.03, "softcap": 8.0}),
        "score-temperature": (logits, {"min_p": 0.03, "score_temperature": 2.0}),
        "top-k": (logits, {"top_k": 5, "suppress_ids": around}),
        "top-k-past-a-shard": (logits, {"top_k": 100, "min_p": 0.003, "softcap": 20.0}),
        "awkward-top-k": (awkward, {"top_k": 2}),
        "unfiltered": (logits, {"top_k": 3, "score_unfiltered": True}),
        "request": (
            logits,
            {
                "allowed": allowed,
                "logit_bias": dict.fromkeys(around, 9.0),
                "recent_ids": recent,
                "frequency_penalty": 1.5,
            },
        ),
        "filters-off": (logits, {"top_k": 0, "top_p": 1.0}),
        "no-rows": (logits[:0], {}),
    }


@cache
def sampling():
    """Name to one row of logits and options. The row is drawn from ``DRAWS`` times."""
    row = np.full(1110, -INF)
    row[[0, 20, EDGE - 1, EDGE, 500, 1099, 1100, 1109]] = [1, -1, 0, 0.5, -2, 0, 0.8, -0.5]
    twins = np.full(1110, -INF)
    twins[np.add.outer([0, *BOUNDARIES], [0, 1])] = 0  # Shards that draw alike would show.
    return {
        "plain": (to_mlx(row), {}),
        "twins": (to_mlx(twins), {}),
        "tempered": (to_mlx(row), {"temperature": 0.5, "softcap": 1.0, "score_temperature": 3.0}),
        "top-k": (to_mlx(row), {"top_k": 2, "score_unfiltered": True}),
        "filtered": (to_mlx(row), {"min_p": 0.2, "suppress_ids": [EDGE]}),
    }


def given_ids():
    return mx.array([0, EDGE - 1, EDGE, 1099, 1100, VOCAB - 1] * 2, mx.uint32)


FILTERS_BY_ROW = {"top_k": [0, 3, 256, 257, -1, 9], "min_p": [0.1, 0, 0, 0, 0, 2]}


def table():
    return mx.random.normal((VOCAB, 32), key=mx.random.key(1))

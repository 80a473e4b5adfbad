"""``token_probabilities`` and ``top_two_margin``."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_commit import token_probabilities, top_two_margin

from .arrays import INF, NAN, assert_values, each_float_type, to_mlx, to_numpy, type_name
from .logits import LARGE_VOCAB, PROBABILITY_TOLERANCE, expected_for, varied_logits

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.numerics]

# Half a unit in the last place, and the smallest step.
ROUNDING = {mx.float32: (0, 1e-30), mx.float16: (2**-11, 2**-24), mx.bfloat16: (2**-8, 1e-30)}


def check_probabilities(logits, dtype=mx.float32, **options):
    probabilities = token_probabilities(logits, dtype=dtype, **options)
    expected = expected_for(logits, **options).probabilities
    assert probabilities.dtype == dtype
    relative, absolute = ROUNDING[dtype]
    assert_values(probabilities, expected, PROBABILITY_TOLERANCE, relative)
    assert_values(probabilities, expected, absolute, relative + 2e-4)
    assert not to_numpy(probabilities)[expected == 0].any()


def check_margin(logits, **options):
    margin = top_two_margin(logits, **options)
    assert margin.dtype == mx.float32
    assert_values(margin, expected_for(logits, **options).margin, PROBABILITY_TOLERANCE)
    assert not (margin < 0).any()
    return margin


@pytest.mark.parametrize(
    ("source", "dtype"),
    [
        (mx.float32, mx.float32),
        (mx.float32, mx.bfloat16),
        (mx.bfloat16, mx.float16),
        (mx.float16, mx.float32),
    ],
    ids=type_name,
)
def test_probabilities_are_rounded_once(source, dtype):
    for vocab in (1, 7, 33, 1024, 4099):
        check_probabilities(varied_logits(vocab, source), dtype)
    check_probabilities(varied_logits(1001, source), dtype, softcap=30.0, temperature=0.8)


@each_float_type
def test_margin(dtype):
    for vocab in (1, 2, 33, 1025, 8200):
        check_margin(varied_logits(vocab, dtype))
    check_margin(varied_logits(1001, dtype), softcap=30.0, temperature=0.8)


def test_margin_finds_the_runner_up_anywhere():
    pairs = [(0, 1), (1, 0), (3, 19), (19, 3), (5, 1029), (9000, 2), (2, 9000), (8999, 9000)]
    logits = np.full((3, len(pairs), 9001), -9.0)
    for row, pair in enumerate(pairs):
        logits[:, row, pair] = [[4, 3], [4, 4], [-0.0, 0.0]]
    assert not check_margin(to_mlx(logits))[1:].any()


def test_large_vocabulary():
    logits = varied_logits(LARGE_VOCAB, names=("peaked", "rising"))
    check_probabilities(logits)
    check_margin(logits)


@pytest.mark.parametrize("check", [check_probabilities, check_margin])
def test_unusable_positions_and_row_temperatures(check):
    rows = [[0, NAN, 1], [0, INF, 1], [-INF] * 3, [-INF, 2, -INF], [0, 1, 2], [0, 1, 2], [0, 1, 2]]
    temperature = to_mlx([1, 1, 1, 1, 0, -1, 0.5])
    check(to_mlx(rows), temperature=temperature)
    check(to_mlx(rows), temperature=temperature, softcap=2.0)


@pytest.mark.parametrize("check", [check_probabilities, check_margin])
@pytest.mark.parametrize("top_k", [1, 2, 20])
def test_filters_apply(check, top_k):
    edits = {"suppress_ids": [299, 0], "repetition_penalty": 2.0, "recent_ids": [298, 1, 150]}
    check(varied_logits(300), top_k=top_k, **edits)

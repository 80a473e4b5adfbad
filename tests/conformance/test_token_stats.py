"""``token_stats`` without filters, against float64."""

import math

import mlx.core as mx
import numpy as np
import pytest

from mlx_commit import token_probabilities, token_stats, top_two_margin

from .arrays import INF, NAN, assert_same, assert_values, each_float_type, to_mlx, to_numpy
from .logits import (
    LARGE_VOCAB,
    PROBABILITY_TOLERANCE,
    assert_describes,
    checked_stats,
    expected_for,
    varied_logits,
)

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.numerics]

# Either side of a vector, a simdgroup, a threadgroup and the likely tile sizes.
VOCABS = (1, 2, 3, 7, 8, 9, 17, 31, 33, 63, 64, 65, 255, 257, 1023, 1024, 1025, 2049, 4096, 8193)


@each_float_type
def test_vocabularies_around_tile_boundaries(dtype):
    for vocab in VOCABS:
        checked_stats(varied_logits(vocab, dtype))


@each_float_type
def test_softcap_and_temperature(dtype):
    for vocab in (5, 1000, 4097):
        checked_stats(varied_logits(vocab, dtype), softcap=30.0, temperature=0.8)


@pytest.mark.parametrize("vocab", [16385, 50257])
def test_odd_vocabularies_of_many_tiles(vocab):
    names = "normal", "rising", "last-is-best", "all-negative", "mostly-masked"
    checked_stats(varied_logits(vocab, mx.bfloat16, names), temperature=0.7)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(mx.float32, {}), (mx.bfloat16, {"softcap": 30.0, "temperature": 0.8})],
    ids=["float32", "bfloat16-softcap"],
)
def test_large_vocabulary(dtype, options):
    names = "normal", "flat", "rising", "constant"
    checked_stats(varied_logits(LARGE_VOCAB, dtype, names), **options)


def test_one_dominant_token_does_not_swallow_the_tiny_ones():
    # Each tiny weight is about half a unit in the last place of a running sum that starts at 1.
    logits = np.repeat([[-16.7], [-17.5], [-12.5]], LARGE_VOCAB, axis=1)
    logits[[0, 1, 2], [0, 0, 100_001]] = 0
    checked_stats(to_mlx(logits))


@pytest.mark.parametrize("options", [{}, {"softcap": 40.0, "temperature": 0.5}], ids=str)
def test_a_level_tail_far_from_zero(options):
    # Equal terms round the same way every time, and a large score magnifies that in the entropy.
    levels = np.array([-31, -30.3, -15.7, 14.9, 15.9, 29.1, 30.4, 31])[:, None]
    checked_stats(to_mlx(levels + 2.0 * (np.arange(20480) == 5)), **options)


@pytest.mark.parametrize(("softcap", "temperature"), [(30.0, 0.3), (100.0, 1.0), (1.0, 0.01)])
def test_softcap_at_a_hundred_temperatures(softcap, temperature):
    # Two or three rivals at each point of the curve, where an error in tanh shows in full.
    rng = np.random.default_rng(0)
    centres = np.linspace(-6, 6, 96)[:, None] * softcap
    logits = centres + rng.standard_normal((96, 3)) * temperature * np.cosh(centres / softcap)
    checked_stats(to_mlx(logits), softcap=softcap, temperature=temperature)


def test_a_softcap_far_above_the_logits_changes_nothing():
    checked_stats(varied_logits(300), softcap=1e4, temperature=100.0)


@pytest.mark.parametrize("temperature", [1e-30, 1e-5, 0.05, 50.0, 1e6, 1e30])
def test_extreme_temperatures(temperature):
    checked_stats(varied_logits(1500), temperature=temperature)


@pytest.mark.parametrize("shape", [(1,), (7,), (8,), (1, 1), (2, 3), (2, 1, 5)], ids=str)
def test_leading_shapes(shape):
    checked_stats(mx.random.normal((*shape, 40), key=mx.random.key(1)) * 3)


def test_one_dimensional_logits_are_a_single_row():
    logits, key = varied_logits(40)[0], mx.random.key(0)
    row = [field[0] for field in token_stats(logits[None], key=key)]
    assert_same(token_stats(logits, key=key), row)
    assert_same(token_stats(logits, key=key[None], temperature=mx.ones(1)), row)
    assert_same(token_probabilities(logits), token_probabilities(logits[None])[0])
    assert_same(top_two_margin(logits), top_two_margin(logits[None])[0])


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)], ids=str)
def test_no_positions(shape):
    logits = mx.zeros((*shape, 10))
    checked_stats(logits)
    checked_stats(logits, top_k=2, suppress_ids=[1])
    assert token_probabilities(logits).shape == logits.shape
    assert top_two_margin(logits).shape == shape


@pytest.mark.parametrize(
    ("row", "dtype", "temperature", "expected"),
    [
        ([0, 0, -INF], mx.float32, 1, {"entropy": math.log(2)}),
        ([65504, -65504], mx.float16, 1, {"entropy": 0, "greedy_confidence": 1}),
        ([3e38, -3e38], mx.float32, 1, {"entropy": 0, "sampled_ids": 0, "sampled_confidence": 1}),
        ([-3e38, -3e38], mx.float32, 1, {"entropy": math.log(2), "greedy_ids": 0}),
        ([-INF] * 8192 + [0, 0], mx.float32, 1, {"greedy_ids": 8192, "greedy_confidence": 0.5}),
        ([20, 17], mx.bfloat16, 1, {"greedy_confidence": 0.952574}),
        ([40, 38], mx.bfloat16, 1, {"greedy_confidence": 0.880797}),
        ([2.9, 11], mx.float16, 1e-5, {"sampled_ids": 1, "sampled_confidence": 1, "entropy": 0}),
        ([1, 5, 5], mx.float32, 1, {"greedy_ids": 1}),
        ([-1, -0.0, 0.0], mx.float32, 1, {"greedy_ids": 1}),
        ([-1, 0.0, -0.0], mx.bfloat16, 1, {"greedy_ids": 1}),
        ([-1, -0.0, 0.0], mx.float16, 1, {"greedy_ids": 1}),
        ([0, 6e-8, 0], mx.float16, 1, {"greedy_ids": 1}),
    ],
)
def test_inputs_that_have_broken_other_samplers(row, dtype, temperature, expected):
    stats = checked_stats(to_mlx([row] * 8, dtype), temperature=temperature)
    for name, value in expected.items():
        assert_values(getattr(stats, name), [value] * 8, PROBABILITY_TOLERANCE, name=name)


@each_float_type
def test_ties_far_apart_go_to_the_lowest_id(dtype):
    pairs = [(0, 20_000), (5, 6), (31, 32), (33, 1056), (1023, 1024), (4100, 8192), (8191, 16_384)]
    logits = np.full((2, len(pairs), 20_001), -2.0)
    for row, pair in enumerate(pairs):
        logits[:, row, pair] = [[3.0, 3.0], [-0.0, 0.0]]
    stats = checked_stats(to_mlx(logits, dtype))
    assert stats.greedy_ids.tolist() == [[first for first, _ in pairs]] * 2


def test_greedy_id_follows_the_uncapped_logits():
    logits = to_mlx([[500, 900, 700, -INF], [500, 900, INF, INF], [-INF, -900, -500, -INF]])
    stats = checked_stats(logits, softcap=5.0)
    assert stats.greedy_ids.tolist() == [1, 2, 2]
    assert_values(stats.greedy_confidence, [1 / 3, 1 / 4, 1 / 2], PROBABILITY_TOLERANCE)


@pytest.mark.parametrize("softcap", [None, 0.5])
def test_minus_infinity_is_never_drawn(softcap):
    logits = np.full((64, 1100), -INF)
    finite = np.random.default_rng(0).integers(0, 1100, 64)
    logits[np.arange(64), finite] = -1e4
    stats = checked_stats(to_mlx(logits), softcap=softcap)
    assert stats.sampled_ids.tolist() == finite.tolist()


@each_float_type
@pytest.mark.parametrize("softcap", [None, 30.0])
def test_unusable_positions_are_nan_and_leave_the_others_alone(dtype, softcap):
    vocab = 9001
    clean = mx.random.normal((2, 8, vocab), key=mx.random.key(0)).astype(dtype)
    logits = to_numpy(clean)
    logits[0, 4:7] = -INF
    logits[0, 7] = NAN
    spots = [0, 4500, vocab - 1, 77, 0, 8200]
    logits[0, [0, 1, 2, 3, 4, 5], spots] = [NAN, -NAN, NAN, INF, -INF, NAN]
    logits[0, 6, 9] = INF

    stats = checked_stats(to_mlx(logits, dtype), softcap=softcap)
    usable = [False] * 3 + [bool(softcap), False, False, bool(softcap), False]
    assert (~mx.isnan(stats.entropy[0])).tolist() == usable
    untouched = token_stats(clean, softcap=softcap, key=mx.random.key(0))
    assert_same([field[1] for field in stats], [field[1] for field in untouched])


def test_temperature_zero_is_greedy_with_the_statistics_of_one():
    logits = varied_logits(700)
    stats = token_stats(logits, temperature=0, softcap=8.0)
    assert_describes(stats, expected_for(logits, softcap=8.0))
    assert_same(stats[:2], stats[2:4])


@pytest.mark.parametrize("batch", [7, 8])
def test_one_temperature_per_batch_row(batch):
    temperature = to_mlx([0.5, 0, -1, 2, NAN, -0.0, 1e-3, -INF][:batch])
    logits = mx.random.normal((batch, 3, 300), key=mx.random.key(0))
    stats = checked_stats(logits, temperature=temperature)
    for row in (1, 5):
        assert_same(stats.sampled_ids[row], stats.greedy_ids[row])
    assert mx.isnan(stats.entropy[:7, 0]).tolist() == [
        False,
        False,
        True,
        False,
        True,
        False,
        False,
    ]


def test_temperature_arrays_of_other_forms():
    logits = varied_logits(50)[:2]
    for temperature in (mx.array(0.5), mx.array([0.5, 2], mx.bfloat16), mx.array([1, 3])):
        checked_stats(logits, temperature=temperature)


def test_given_token_ids_are_scored_instead_of_drawn():
    logits = varied_logits(4100).reshape(3, 4, -1)
    ids = mx.array([0, 4099, 4096, 17, 4099, 0, 4099, 2048, 1023, 1024, 5, 1]).reshape(3, 4)
    expected = expected_for(logits, temperature=0.9)
    for dtype in (mx.int32, mx.uint32):
        stats = token_stats(logits, temperature=0.9, token_ids=ids.astype(dtype))
        assert_same(stats.sampled_ids, ids)
        assert_describes(stats, expected)
        # Small probabilities matter too: their logarithm is a loss.
        assert_values(stats.sampled_confidence, expected.confidence(to_numpy(ids)), 1e-30, 1e-3)


def test_a_given_id_outside_the_vocabulary_has_no_probability():
    ids = mx.array([-1, 40, 2**31 - 1, -(2**31), 41, 1000, -40, 64])
    stats = token_stats(varied_logits(40)[:8], token_ids=ids)
    assert stats.sampled_confidence.tolist() == [0] * 8

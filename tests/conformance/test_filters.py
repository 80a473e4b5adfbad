"""Suppression, the repetition penalty, and the cutoffs of top-k, top-p and min-p."""

import math

import mlx.core as mx
import numpy as np
import pytest

from mlx_commit import token_probabilities, token_stats

from .arrays import (
    FLOAT_TYPES,
    INF,
    NAN,
    assert_same,
    assert_values,
    each_float_type,
    to_mlx,
    to_numpy,
)
from .logits import (
    LARGE_VOCAB,
    PROBABILITY_TOLERANCE,
    assert_describes,
    assert_possible,
    checked_stats,
    expected_for,
    varied_logits,
    varied_rows,
)

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.numerics]

# How far rounding may move a boundary: of the mass for top_p, and relatively for min_p.
SLACK = 1e-5
CUTOFFS = [
    {"top_k": 1},
    {"top_k": 40},
    {"top_k": 1000},
    {"top_p": 1e-6},
    {"top_p": 0.5},
    {"top_p": 0.95, "temperature": 0.7},
    {"top_p": 0.9999},
    {"min_p": 0.05, "temperature": 1.5},
    {"min_p": 1e-6},
    {"min_p": 1.0},
    {"min_p": 0.1, "softcap": 30.0, "temperature": 0.8},
    {"top_p": 0.8, "softcap": 30.0, "temperature": 0.8},
    {"top_k": 50, "top_p": 0.9, "min_p": 0.02},
]


def label(options):
    return "-".join(f"{name}={value}" for name, value in options.items())


def check_cutoff(logits, top_k=None, top_p=None, min_p=None, **options):
    """The tokens kept are the right ones, and the statistics describe exactly those."""
    filters = {"top_k": top_k, "top_p": top_p, "min_p": min_p}

    def with_slack(sign):
        moved_p = top_p and max(top_p + sign * SLACK, 1e-12)
        moved_min = min_p and min(min_p * (1 - sign * SLACK), 1)
        return expected_for(logits, top_k=top_k, top_p=moved_p, min_p=moved_min, **options)

    probabilities = token_probabilities(logits, **filters, **options)
    kept = to_numpy(probabilities) > 0
    fewest = with_slack(-1)
    most = with_slack(1) if top_p or min_p else fewest
    needed, wanted = fewest.probabilities > 1e-30, most.probabilities > 0
    if options.get("softcap") and "recent_ids" in options:
        # The filters then judge capped logits, which float32 rounds.
        x, rounding = most.logits, 5e-7 * options["softcap"]
        lowest, least = (np.where(y, x, INF).min(-1, keepdims=True) for y in (needed, wanted))
        needed, wanted = x > lowest + rounding, x >= least - rounding
    assert not np.flatnonzero((needed & ~kept).any(-1)).tolist(), "too few"
    assert not np.flatnonzero((kept & ~wanted).any(-1)).tolist(), "too many"

    cutoff = np.where(kept, fewest.logits, INF).min(axis=-1)
    expected = expected_for(logits, cutoff=cutoff, **options)
    assert_values(probabilities, expected.probabilities, 1e-30, 2e-4)
    stats = token_stats(logits, key=mx.random.key(0), **filters, **options)
    assert_describes(stats, expected)
    assert_possible(stats.sampled_ids, expected)


def survivors(row, **options):
    probabilities = token_probabilities(to_mlx([row] * 8, mx.float32), **options)
    return np.flatnonzero(to_numpy(probabilities)[0]).tolist()


@pytest.mark.parametrize("options", CUTOFFS, ids=label)
def test_cutoffs(options):
    check_cutoff(varied_logits(2051), **options)


@each_float_type
def test_cutoffs_at_small_and_odd_vocabularies(dtype):
    for vocab in (1, 2, 9, 257):
        check_cutoff(varied_logits(vocab, dtype), top_k=5, top_p=0.83)


@pytest.mark.parametrize("options", [{"top_k": 64}, {"top_p": 0.9}], ids=label)
def test_cutoffs_at_the_large_vocabulary(backend, options):
    names = "flat", "peaked", "heavy-tailed"
    if not backend.fused:  # The fallback's search is the same whatever the row, and slow.
        names = names[-1:]
    check_cutoff(varied_logits(LARGE_VOCAB, mx.bfloat16, names), **options)


@pytest.mark.only_on("native", "served")
@pytest.mark.parametrize(
    "options",
    [{"top_p": 0.01}, {"top_p": 0.9, "min_p": 0.1}, {"top_p": 0.97, "softcap": 5.0}],
    ids=label,
)
def test_top_p_of_every_shape_of_row_where_bfloats_may_be_counted(options):
    check_cutoff(varied_logits(32771, mx.bfloat16), **options)
    spoiled = np.tile(varied_rows(32771)["normal"], (4, 1))
    spoiled[0], spoiled[1:, 7] = -INF, (INF, NAN, -NAN)
    check_cutoff(to_mlx(spoiled, mx.bfloat16), **options)


@pytest.mark.parametrize(
    "options", [{"top_k": 50}, {"top_k": 3000}, {"top_p": 0.6}, {"top_p": 0.99}], ids=label
)
def test_cutoffs_of_rows_that_mislead_a_subsample(backend, options):
    vocab = 32768 if backend.fused and not backend.simulated else 4096
    rows = varied_rows(vocab)
    ids, noise = np.arange(vocab), rows["normal"] / 6
    logits = [
        noise + 8 * (ids % 64 == 0),  # All that a strided sample sees is high,
        noise + 8 * (ids % 64 == 37),  # or it misses all that is.
        noise - 8 * (ids % 16 == 0),
        noise + 8 * (ids % 1024 < 16),
        noise + 12 * (ids >= vocab - 60),  # The best share one tile.
        1 + rows["flat"] * 1e-4,  # Neighbouring floats.
        rows["rising"],
        rows["constant"],
    ]
    check_cutoff(to_mlx(logits), **options)


@pytest.mark.only_on("native", "served")
@pytest.mark.parametrize(
    "options",
    [*({"top_k": k} for k in (1, 4, 5, 12, 13)), *({"top_p": p} for p in (0.3, 0.9, 0.999))],
    ids=label,
)
def test_cutoffs_that_the_best_of_each_tile_may_bound(options):
    tile, tiles = 2048, 12
    vocab = tile * tiles - 5
    ids, noise = np.arange(vocab), varied_rows(vocab)["flat"]
    leaders = ids % tile == 7
    logits = [
        noise + 16 * leaders,
        noise + 16 * (leaders | (ids < 9)),  # Runners-up in one tile beat the best of others.
        np.where(leaders | (ids == 8), 16, noise),
        np.where(ids // tile % 3 == 0, noise + 16 * leaders, -INF),  # Four tiles are left.
        np.where(ids == vocab - 1, 0, -INF),
        noise - ids / tile,
    ]
    check_cutoff(to_mlx(logits), **options)


@pytest.mark.only_on("native", "served")
@pytest.mark.parametrize(
    "options",
    [
        {"top_p": 0.3, "temperature": 2.0},
        {"top_p": 0.95, "min_p": 0.002},
        {"top_p": 0.9999, "suppress_ids": [5000]},
    ],
    ids=label,
)
def test_top_p_of_rows_that_begin_flat(options):
    vocab = 32771
    ids, noise = np.arange(vocab), varied_rows(vocab)["normal"] / 3
    late, sampled = ids == 20001, (ids - 68) % 136 < 8
    logits = [
        noise,
        noise - 200,
        noise + 6 * late,  # The sample misses the best token,
        noise + 30 * late,  # or one that holds all the mass.
        noise + sampled,
        noise - sampled,
        np.where(ids > 9000, -INF, noise),
        np.where(sampled & (ids > 2048), -INF, noise),
        *(np.where(late, bad, noise) for bad in (INF, NAN, -NAN)),
    ]
    check_cutoff(to_mlx(logits), **options)


def random_case(seed):
    rng = np.random.default_rng(seed)

    def sometimes(value):
        return value if rng.random() < 0.5 else None

    vocab = int(np.exp(rng.uniform(1, 8.5)))
    rows = np.stack(list(varied_rows(vocab, seed).values())) * np.exp(rng.uniform(-3, 1))
    temperature = np.exp(rng.uniform(-2.5, 2))
    options = {
        "temperature": temperature,
        "softcap": sometimes(temperature * rng.uniform(1, 100)),
        "top_k": sometimes(int(np.exp(rng.uniform(0, np.log(vocab))))),
        "top_p": sometimes(1 - np.exp(rng.uniform(-7, -0.01))),
        "min_p": sometimes(np.exp(rng.uniform(-12, 0))),
        "repetition_penalty": rng.choice([0.5, 2]),  # Exact, so that it makes the oracle's ties.
        "recent_ids": rng.integers(0, vocab, 8).tolist(),
    }
    return to_mlx(rows, FLOAT_TYPES[seed % 3]), options


def test_random_options(backend):
    for seed in range(6 if backend.simulated else 24):
        logits, options = random_case(seed)
        print(seed, logits.shape, options)  # Shown if the case fails.
        check_cutoff(logits, **options)


def test_tokens_tied_at_a_cutoff_all_stay():
    row = [1, 3, 1, 0, 3, 1, 5]
    assert survivors(row, top_k=2) == [1, 4, 6]
    assert survivors(row, top_k=4) == [0, 1, 2, 4, 5, 6]
    assert survivors(row, top_p=0.8) == [1, 4, 6]
    assert survivors([2, 2, 1], min_p=1) == [0, 1]
    assert survivors([2, 2, 1], top_p=1e-30) == [0, 1]
    for options in ({"top_k": 1}, {"top_p": 0.1}, {"min_p": 1}):
        assert survivors([-0.0, -1, 0.0], **options) == [0, 2]


def test_top_k_ranks_logits_that_the_softcap_flattens():
    assert survivors([500, 900, 700, 600], top_k=2, softcap=5.0) == [1, 2]


def test_fewer_finite_logits_than_top_k():
    logits = np.full((8, 3000), -INF)
    for row in range(8):
        logits[row, np.arange(row + 1) * 401] = np.arange(row + 1)
    check_cutoff(to_mlx(logits), top_k=5)
    check_cutoff(to_mlx(logits), top_k=100, top_p=0.99, softcap=3.0)


def test_filters_that_are_off_change_nothing():
    logits, key = varied_logits(100), mx.random.key(0)
    off = {"top_p": 1, "min_p": 0, "suppress_ids": [], "repetition_penalty": 1, "recent_ids": [3]}
    for top_k in (0, 100, 2**40):
        assert_same(token_stats(logits, key=key, top_k=top_k, **off), token_stats(logits, key=key))


def test_unusable_positions_stay_unusable_under_cutoffs():
    logits = to_numpy(varied_logits(1500))
    logits[0, 700], logits[1, 1499], logits[2] = NAN, INF, -INF
    for options in ({"top_k": 3}, {"top_p": 1e-3}, {"min_p": 1.0}):
        stats = checked_stats(to_mlx(logits), **options)
        assert mx.isnan(stats.entropy).tolist() == [True] * 3 + [False] * 9


def test_cutoffs_follow_each_row_temperature():
    logits = mx.random.normal((4, 3, 500), key=mx.random.key(0)) * 2
    check_cutoff(logits, top_p=0.7, min_p=0.01, temperature=to_mlx([0.3, 0, 1, 4]))


def test_order_of_the_filters():
    row = np.log([0.4, 0.3, 0.2, 0.1])
    # Suppression and the penalty come before the ranking.
    assert survivors(row, suppress_ids=[0], top_k=2) == [1, 2]
    assert survivors(row, repetition_penalty=4, recent_ids=[0], top_k=2) == [1, 2]
    # top_p takes its share of what top_k left, at the temperature; min_p does not feed back.
    assert survivors(row, top_k=2, top_p=0.55) == [0]
    assert survivors(row, top_p=0.5, temperature=0.25) == [0]
    assert survivors(row, top_p=0.55, min_p=0.7) == [0, 1]
    # The softcap acts on the logit before the penalty does.
    options = {"repetition_penalty": 2, "recent_ids": [0], "softcap": 1.0}
    found = token_probabilities(to_mlx([80.0, np.arctanh(0.5)], mx.float32), **options)
    assert_values(found, [0.5] * 2, 1e-6)


def test_the_penalty_lowers_logits_of_either_sign():
    logits = to_mlx([[-2.0, 2.0]] * 8)
    stats = token_stats(logits, repetition_penalty=2, recent_ids=[0, 1], key=mx.random.key(0))
    assert_values(stats.log_normalizer, [math.log(math.exp(-4) + math.exp(1))] * 8, 1e-5)
    assert_describes(stats, expected_for(to_mlx([[-4.0, 1.0]] * 8)))


@each_float_type
def test_suppression_and_penalty_across_tiles(dtype):
    vocab = 8200
    logits = varied_logits(vocab, dtype)
    best = mx.argmax(logits, axis=-1).tolist()
    recent = [*best[1::2], 0, 15, 16, 17, 1023, 1024, 1024, vocab - 1, *range(4090, 4130)]
    suppressed = [*best[::2], 16, 31, 32, vocab - 2, *range(2040, 2100)]
    for penalty in (1.3, 0.5):
        edits = {"repetition_penalty": penalty, "recent_ids": recent, "suppress_ids": suppressed}
        checked_stats(logits, **edits)
    checked_stats(logits, suppress_ids=suppressed, softcap=30.0)


@pytest.mark.parametrize("batch", [1, 8])
def test_recent_ids_per_row_with_duplicates_and_padding(batch):
    rng = np.random.default_rng(batch)
    logits = to_mlx(rng.standard_normal((batch, 8, 37)) * 3)
    recent = rng.integers(-20, 37, (batch, 30), np.int32)
    recent[0, :4] = 36
    recent[1:2] = -1
    checked_stats(logits, repetition_penalty=1.7, recent_ids=to_mlx(recent))
    checked_stats(logits, repetition_penalty=1.7, recent_ids=to_mlx(recent[0]))


def test_ids_in_arrays_that_lie_outside_the_vocabulary_are_ignored():
    logits = varied_logits(37)
    ids = mx.array([37, 47, 48, 2**31 - 1, -1, -(2**31), 1000, 5])
    stats = token_stats(logits, repetition_penalty=2, recent_ids=ids, key=mx.random.key(0))
    assert_describes(stats, expected_for(logits, repetition_penalty=2, recent_ids=[5]))


def test_suppression_hides_a_nan_and_can_leave_nothing():
    logits = to_mlx([[NAN, 1, 2], [INF, 1, 2], [3, -INF, -INF], [1, NAN, 2]])
    stats = checked_stats(logits, suppress_ids=[0])
    assert mx.isnan(stats.entropy).tolist() == [False, False, True, True]


def test_all_filters_at_once():
    logits = varied_logits(5000, mx.bfloat16)
    best = mx.argsort(-logits, axis=-1)[:, :12].astype(mx.int32)
    edits = {"suppress_ids": best[:, 0].tolist(), "repetition_penalty": 2, "recent_ids": best}
    check_cutoff(logits, top_k=200, top_p=0.93, min_p=1e-3, softcap=30.0, temperature=0.8, **edits)


@pytest.mark.parametrize("temperature", [0, 0.5])
def test_a_score_temperature_rescores_the_same_draw(temperature):
    logits, key = varied_logits(600), mx.random.key(0)
    options = {"temperature": temperature, "min_p": 0.0123}
    stats = checked_stats(logits, score_temperature=2.0, **options)
    assert_same(stats.sampled_ids, token_stats(logits, key=key, **options).sampled_ids)


def test_a_given_token_that_a_filter_drops_has_no_probability():
    logits = to_mlx([[3.0, 2.0, 1.0, 0.0]] * 8)
    stats = token_stats(logits, token_ids=mx.arange(8) % 4, suppress_ids=[0], top_k=2)
    expected = [0, 1 / (1 + math.exp(-1)), 1 / (1 + math.exp(1)), 0] * 2
    assert_values(stats.sampled_confidence, expected, PROBABILITY_TOLERANCE)

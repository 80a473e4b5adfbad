"""The distribution of draws, and how keys govern them."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

from mlx_commit import token_stats, use_backend

from .arrays import INF, assert_same, to_mlx, to_numpy
from .backends import many_draws
from .frequencies import assert_frequencies, assert_independent
from .logits import LARGE_VOCAB, expected_for, varied_logits

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.numerics]

COIN = np.array([0.4, 0.3, 0.2, 0.1])


def draws(row, shape, key=0, **options):
    logits = mx.broadcast_to(to_mlx(row, mx.float32), (*shape, len(row)))
    key = mx.random.key(key) if isinstance(key, int) else key
    return to_numpy(token_stats(logits, key=key, **options).sampled_ids)


def probabilities(row, **options):
    return expected_for(to_mlx([row], mx.float32), **options).probabilities[0]


def is_slow(backend):
    return backend.emulated or not backend.fused


def affordable(backend, native, fallback, simulated):
    return simulated if backend.simulated else fallback if is_slow(backend) else native


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"softcap": 2.0, "temperature": 0.6},
        {"top_k": 12, "top_p": 0.9, "temperature": 1.5},
        {"suppress_ids": [3, 20], "repetition_penalty": 2.0, "recent_ids": [1, 7], "min_p": 0.02},
    ],
    ids=["plain", "softcap", "top-k-top-p", "edits-min-p"],
)
@many_draws
def test_draws_follow_the_distribution(backend, options):
    row = np.random.default_rng(0).standard_normal(37) * 1.5
    count = affordable(backend, 50_000, 3000, 1000)
    assert_frequencies(draws(row, (count,), **options), probabilities(row, **options))


def test_draws_follow_the_temperature_not_the_score_temperature():
    row = np.log(COIN)
    sampled = draws(row, (600,), temperature=0.5, score_temperature=3.0)
    assert_frequencies(sampled, probabilities(row, temperature=0.5))


def test_draws_weigh_tiles_with_different_maxima(backend):
    row = np.full(9001, -INF)
    spots = [0, 1, 15, 16, 255, 1023, 1024, 2500, 4095, 4096, 4097, 8191, 8192, 9000]
    row[spots] = np.random.default_rng(0).uniform(-1, 1, len(spots))
    count = affordable(backend, 10_000, 300, 300)
    assert_frequencies(draws(row, (count,)), probabilities(row))


@many_draws
def test_the_far_tail_gets_its_share(backend):
    # Half of the mass lies in tokens that each hold less than 2**-18 of it.
    vocab = 16384 if is_slow(backend) else LARGE_VOCAB
    row = np.full(vocab, -np.log(vocab))
    row[0] = 0
    sampled = draws(row, (affordable(backend, 1000, 200, 200),))
    assert_frequencies((sampled > 0).astype(int), [0.5, 0.5])
    tail = sampled[sampled > 0]
    for digit in (tail % 8, tail // 8 % 8, tail // 256 % 8, tail * 8 // vocab):
        assert_frequencies(digit, np.full(8, 1 / 8))


@many_draws
def test_rare_tokens_are_neither_starved_nor_favoured(backend):
    count = affordable(backend, 1_000_000, 20_000, 2000)
    row = np.log([20 / count, 1, 1e-12, 1e-12, 20 / count, 1e-12, 1e-30, 20 / count])
    sampled = draws(row, (count,))
    assert set(sampled.tolist()) == {0, 1, 4, 7}
    assert_frequencies(sampled, probabilities(row))


@many_draws
def test_the_choice_within_a_tile_is_independent_of_the_choice_of_tile(backend):
    row = np.full(8200, -INF)
    spots = np.add.outer([0, 4096, 8192], [0, 3, 7]).ravel()
    row[spots] = 0
    assert_frequencies(draws(row, (affordable(backend, 5000, 200, 200),)), probabilities(row))


@many_draws
def test_positions_rows_and_keys_draw_independently():
    row, shape = np.log(COIN), (16, 40)
    first = draws(row, shape, key=0)
    assert_independent(first[:, ::2], first[:, 1::2], COIN)
    assert_independent(first[::2], first[1::2], COIN)
    # Neighbouring seeds differ in one bit, of either word of the key.
    for seed in (1, 2**32):
        second = draws(row, shape, key=seed)
        assert_independent(first, second, COIN)
    assert_independent(first[:, 1:], draws(row, shape, key=1)[:, :-1], COIN)

    per_row = draws(row, shape, key=mx.stack([mx.random.key(seed) for seed in range(16)]))
    assert_independent(per_row[::2], per_row[1::2], COIN)
    assert_independent(per_row[:, ::2], per_row[:, 1::2], COIN)


def test_a_key_reproduces_its_draw():
    logits = varied_logits(3000)
    assert_same(*(token_stats(logits, key=mx.random.key(5)) for _ in range(2)))


@pytest.mark.parametrize(
    ("vocab", "positions", "options"),
    [(50, 3, {}), (20_001, 1, {}), (20_001, 5, {"softcap": 30.0}), (3000, 2, {"top_p": 0.9})],
)
def test_per_row_keys_make_a_row_independent_of_its_batch(vocab, positions, options):
    logits = mx.random.normal((8, positions, vocab), key=mx.random.key(0)) * 2
    keys = mx.random.split(mx.random.key(1), 8)
    whole = token_stats(logits, key=keys, **options)
    for rows in (mx.array([5]), mx.array([7, 2, 2])):
        part = token_stats(logits[rows], key=keys[rows], **options)
        assert_same(part, [field[rows] for field in whole])


@many_draws
def test_a_row_is_the_same_alone_as_in_a_batch_that_fills_the_machine(backend):
    batch, vocab = affordable(backend, (600, 70_001), (40, 9001), (150, 9001))
    row = varied_logits(vocab, names=["normal"])
    keys = mx.random.split(mx.random.key(1), batch)
    whole = token_stats(mx.broadcast_to(row, (batch, vocab)), key=keys)
    assert_same(token_stats(row, key=keys[-1:]), [field[-1:] for field in whole])


def test_without_a_key_the_random_state_is_used_and_advanced():
    logits = mx.zeros((32, 100))
    mx.random.seed(3)
    first, second = (token_stats(logits).sampled_ids.tolist() for _ in range(2))
    mx.random.seed(3)
    assert token_stats(logits).sampled_ids.tolist() == first != second


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"key": mx.random.key(0)}, {"token_ids": mx.zeros(32, mx.int32)}],
    ids=lambda options: next(iter(options)),
)
def test_the_random_state_is_left_alone_when_it_is_not_needed(options):
    mx.random.seed(3)
    expected = mx.random.uniform().item()
    mx.random.seed(3)
    mx.eval(token_stats(mx.zeros((32, 100)), **options))
    assert mx.random.uniform().item() == expected


def test_each_thread_has_its_own_random_state(backend):
    device = mx.default_device()

    def seeded_draw(seed):
        with mx.stream(device), use_backend(backend.name):
            mx.random.seed(seed)
            return token_stats(mx.zeros((32, 100))).sampled_ids.tolist()

    expected = [seeded_draw(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(seeded_draw, range(4))) == expected

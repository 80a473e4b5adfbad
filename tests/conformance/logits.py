"""Seeded logits, and the checks that hold the softmax ops to the oracle."""

import mlx.core as mx
import numpy as np

from mlx_commit import token_stats
from tests.oracle.softmax import distribution

from .arrays import INF, assert_values, on_host, to_numpy

LARGE_VOCAB = 262144
PROBABILITY_TOLERANCE = 2e-5
ENTROPY_TOLERANCE = 2e-4


def varied_rows(vocab, seed=0):
    """Twelve shapes of distribution, by name."""
    rng = np.random.default_rng([seed, vocab])

    def noise(scale=1.0):
        return scale * rng.standard_normal(vocab)

    ids = np.arange(vocab)
    return {
        "normal": noise(3),
        "flat": noise(0.01),
        "peaked": noise() + 15 * (ids == rng.integers(vocab)),
        "heavy-tailed": rng.permutation(-1.1 * np.log(ids + 1.0)),
        # Every tile raises the running maximum, or none does.
        "rising": np.linspace(-30, 30, vocab),
        "falling": np.linspace(30, -30, vocab),
        "last-is-best": noise() + 9 * (ids == vocab - 1),
        # Padding a tile with zeros would show.
        "all-negative": noise(2) - 200,
        "large": noise(2) + 200,
        "constant": np.full(vocab, 1.5),
        "few-values": rng.integers(-3, 3, vocab).astype(float),
        "mostly-masked": np.where((rng.random(vocab) < 0.9) & (ids != vocab // 2), -INF, noise(2)),
    }


def varied_logits(vocab, dtype=mx.float32, names=None, seed=0):
    rows = varied_rows(vocab, seed)
    return mx.array(np.stack([rows[name] for name in names or rows])).astype(dtype)


def expected_for(logits, **options):
    return distribution(to_numpy(logits), **on_host(options))


def assert_describes(stats, expected):
    shape, vocab = expected.logits.shape[:-1], expected.logits.shape[-1]
    for name, field in stats._asdict().items():
        assert field.shape == shape, name
        assert field.dtype == (mx.int32 if name.endswith("_ids") else mx.float32), name

    usable = expected.usable
    sampled, greedy = to_numpy(stats.sampled_ids), to_numpy(stats.greedy_ids)
    assert ((sampled >= 0) & (sampled < vocab) & (greedy >= 0) & (greedy < vocab)).all()
    np.testing.assert_array_equal(greedy[usable], expected.greedy_ids[usable], "greedy_ids")
    for name, ids in (("sampled_confidence", sampled), ("greedy_confidence", greedy)):
        field = getattr(stats, name)
        assert_values(field, expected.confidence(ids), PROBABILITY_TOLERANCE, name=name)
        assert not (field > 1).any(), name
    assert_values(stats.entropy, expected.entropy, ENTROPY_TOLERANCE, name="entropy")
    assert not (stats.entropy < 0).any()
    assert_values(stats.log_normalizer, expected.log_normalizer, 1e-4, 1e-6, "log_normalizer")


def assert_possible(ids, expected):
    assert not (expected.confidence(to_numpy(ids)) == 0).any(), "drew a token of probability 0"


def checked_stats(logits, **options):
    stats = token_stats(logits, key=mx.random.key(0), **options)
    expected = expected_for(logits, **options)
    assert_describes(stats, expected)
    assert_possible(stats.sampled_ids, expected)
    return stats

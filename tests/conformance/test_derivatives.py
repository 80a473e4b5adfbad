"""Forward and reverse derivatives against differences of the float64 oracle."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_commit as mc
from tests.oracle.softmax import distribution

from .arrays import FLOAT_TYPES, INF, NAN, assert_values, each_float_type, on_host, to_mlx, to_numpy
from .backends import about_types

# Under a transform the eager path gives way to the fallback.
pytestmark = pytest.mark.usefixtures("backend")
# Fused backends share the pure-MLX rule, so the slow simulator need not repeat every case of it.
shared_rule = pytest.mark.only_on("fallback", "native", "gpu")

VOCAB, KEY = 70, mx.random.key(0)
IDS = np.array([[1, 9, 1]] * 4)
TABLE = np.random.default_rng(0).integers(-4, 5, (VOCAB, 3)) / 4


def rows():
    """Ordinary, nearly certain, partly barred, and far from 0. Every float type holds them."""
    rng = np.random.default_rng(1)
    x = np.stack([rng.permutation(VOCAB) / 16 - 2 for _ in range(4)])
    x[:, 1], x[:, 9] = 3, 2.5
    x[1, 1], x[2, 20:50], x[3] = 12, -INF, x[3] * 2 - 16
    return x


def picked(values, ids):
    return np.take_along_axis(values, ids.reshape(len(values), -1), -1)


def statistics(x, **options):
    stats = mc.token_stats(x, key=KEY, **options)
    return mx.stack([stats.sampled_confidence, *stats[3:]], -1)


def exact_statistics(x, **options):
    sampled = to_numpy(mc.token_stats(x, key=KEY, **options).sampled_ids)
    return lambda d: np.c_[
        d.confidence(sampled), d.confidence(d.greedy_ids), d.entropy, d.log_normalizer
    ]


def drawn(x, **options):
    found = mc.sample_tokens(x, key=KEY, top=2, processed=True, **options)
    return mx.concatenate([found.logprobs[:, None], found.top_logprobs], -1)


def exact_drawn(x, **options):
    found = mc.sample_tokens(x, key=KEY, top=2, processed=True, **options)
    ids = np.c_[to_numpy(found.ids), to_numpy(found.top_ids)]
    return lambda d: picked(d.log_probabilities, ids)


def drawing_nothing(function):
    return lambda x, **options: function


# Each op's floats as [4, n]. Beside it, what gives the same of the oracle's distribution.
OPS = {
    "token_stats": (statistics, exact_statistics),
    "token_logprobs": (
        lambda x, **options: mc.token_logprobs(x, to_mlx(IDS), **options),
        drawing_nothing(lambda d: picked(d.log_probabilities, IDS)),
    ),
    "one_logprob": (
        lambda x, **options: mc.token_logprobs(x, to_mlx(IDS[:, 1:2]), **options),
        drawing_nothing(lambda d: picked(d.log_probabilities, IDS[:, 1:2])),
    ),
    "top_tokens": (
        lambda x, **options: mc.top_tokens(x, 2, **options).logprobs,
        drawing_nothing(lambda d: -np.sort(-d.log_probabilities)[:, :2]),
    ),
    "sample_tokens": (drawn, exact_drawn),
    "top_two_margin": (
        lambda x, **options: mc.top_two_margin(x, **options)[:, None],
        drawing_nothing(lambda d: d.margin[:, None]),
    ),
    "token_probabilities": (mc.token_probabilities, drawing_nothing(lambda d: d.probabilities)),
    "expected_embedding": (
        lambda x, **options: mc.expected_embedding(x, to_mlx(TABLE), **options),
        drawing_nothing(lambda d: d.probabilities @ TABLE),
    ),
}
EDITS = {
    "allowed": np.array([-1 - 8, -1, 31], np.int32),
    "suppress_ids": [0, 5],
    "logit_bias": {9: 0.3, 7: 1.1},
    "recent_ids": [1, 1, 6],
    "generated_ids": [6, 6, 8],
    "repetition_penalty": 1.3,
    "presence_penalty": -0.4,
    "frequency_penalty": 0.13,
}
OPTIONS = {
    "plain": {},
    "by-row": {"temperature": mx.array([0, 2, 0.5, 1])},
    "capped": {"softcap": 9.0, "temperature": 0.7},
    "edited": EDITS,
    "capped-edited": {"softcap": 9.0, **EDITS},
    "filtered": {"temperature": 6.0, "top_k": 30, "top_p": 0.9},
    "min_p": {"temperature": 4.0, "min_p": 0.08},
}


def differences(function, x, step=1e-5):
    """The Jacobian ``[4, n, vocab]`` of a function that treats each row by itself."""
    steps = np.eye(x.shape[-1]) * step
    return np.stack([(function(x + e) - function(x - e)) / (2 * step) for e in steps], -1)


def assert_derivatives(name, values, dtype, options, scale=1.0):
    ours, exact = OPS[name]
    x, rng = to_mlx(values, dtype), np.random.default_rng(2)
    values = to_numpy(x).astype(np.float64)
    describe = exact(x, **options)
    jacobian = differences(lambda y: describe(distribution(y, **on_host(options))), values)

    weights = rng.integers(1, 9, jacobian.shape[:2]) / 4 * scale
    _, (gradient,) = mx.vjp(lambda y: ours(y, **options), [x], [to_mlx(weights)])
    assert gradient.dtype == dtype
    # It is rounded once, after its parts have cancelled.
    rounding = mx.finfo(dtype).eps / 2 + 1e-4
    assert_values(gradient, np.einsum("rn,rnv->rv", weights, jacobian), 2e-6 * scale, rounding)

    direction = rng.integers(-4, 5, values.shape) / 4
    _, (tangent,) = mx.jvp(lambda y: ours(y, **options), [x], [to_mlx(direction, dtype)])
    assert_values(tangent, np.einsum("rnv,rv->rn", jacobian, direction), 1e-5, 1e-4)


@shared_rule
@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_each_op_under_each_option(name, options):
    assert_derivatives(name, rows(), mx.bfloat16, options)


@pytest.mark.only_on("simulated")
@pytest.mark.parametrize("name", ["token_logprobs", "sample_tokens"])
def test_the_gpu_launches_have_the_same_rules(name):
    for options in ("capped", "capped-edited"):
        assert_derivatives(name, rows(), mx.bfloat16, OPTIONS[options])


@shared_rule
@pytest.mark.parametrize("dtype", FLOAT_TYPES[:2], ids=str)
def test_each_op_in_the_other_types(dtype):
    for name in OPS:
        assert_derivatives(name, rows(), dtype, OPTIONS["capped"])


@shared_rule
@pytest.mark.parametrize("name", OPS)
def test_the_lowest_logits_under_a_large_cotangent(name):
    values = np.where(rows() == rows().min(axis=1, keepdims=True), -3e38, rows())
    assert_derivatives(name, values, mx.bfloat16, {"temperature": 0.5}, scale=1024)


@shared_rule
def test_the_models_own_logprobs_follow_the_softcap_alone():
    x, options = to_mlx(rows(), mx.bfloat16), OPTIONS["capped-edited"]
    ids = mc.sample_tokens(x, key=KEY, **options).ids
    found = mx.grad(lambda y: mc.sample_tokens(y, key=KEY, **options).logprobs.sum())(x)

    def exact(y):
        return picked(distribution(y, softcap=9.0).log_probabilities, to_numpy(ids))

    assert_values(found, differences(exact, rows())[:, 0], 2e-6, 2**-8 + 1e-4)


@shared_rule
@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("setting", ["temperature", "repetition_penalty", "logit_bias"])
def test_the_derivatives_of_settings(name, setting):
    (ours, exact), values = OPS[name], rows()
    values[2, 20] = -3e38
    x = to_mlx(values, mx.bfloat16)

    def options(value):
        if setting == "logit_bias":
            return {setting: (mx.array([9]), value) if isinstance(value, mx.array) else {9: value}}
        return {setting: value, "recent_ids": [1, 6, 30]}

    describe = exact(x, **options(0.75))
    low, high = (describe(distribution(values, **options(0.75 + e))) for e in (-1e-5, 1e-5))
    slopes, at = (high - low) / 2e-5, [mx.array([0.75])]
    _, (tangent,) = mx.jvp(lambda t: ours(x, **options(t)), at, [mx.ones(1)])
    assert_values(tangent, slopes, 2e-5, 1e-4)
    weights = np.random.default_rng(0).random(slopes.shape)
    _, (gradient,) = mx.vjp(lambda t: ours(x, **options(t)), at, [to_mlx(weights)])
    assert_values(gradient, [(slopes * weights).sum()], 1e-4, 1e-4)


@each_float_type
@about_types
def test_a_nearly_certain_token_has_the_gradient_of_its_rivals(dtype):
    leads = [6, 8, 9] if dtype == mx.float16 else [6, 8, 20, 60]
    x = to_mlx([[0, lead, 0] for lead in leads], dtype)
    rival = 1 / (np.exp(np.array(leads, float)) + 2)
    for logprobs in (
        lambda y: mc.token_logprobs(y, mx.ones(len(leads), mx.int32)),
        lambda y: mc.top_tokens(y, 1).logprobs,
    ):
        gradient = mx.grad(lambda y, logprobs=logprobs: logprobs(y).sum())(x)
        assert_values(gradient, np.outer(rival, [-1, 2, -1]), 0, mx.finfo(dtype).eps / 2 + 2e-5)


@shared_rule
def test_tied_best_tokens_have_the_derivatives_of_the_one_that_is_reported():
    x, e = to_mlx([1, 3, 3], mx.bfloat16), np.exp([1.0, 3, 3])
    p = e / e.sum()

    def confidence(y):
        return mc.token_stats(y, temperature=0).greedy_confidence

    expected = p[1] * (np.eye(3)[1] - p)
    assert_values(mx.grad(confidence)(x), expected, 0, 2**-8)
    assert_values(mx.jvp(confidence, [x], [to_mlx([0, 0, 1], x.dtype)])[1][0], expected[2], 1e-6)


@shared_rule
def test_the_sparse_embedding_moves_each_pick_with_its_probability():
    values, direction = rows(), np.random.default_rng(0).integers(-4, 5, (4, VOCAB)) / 4
    x, p = to_mlx(values, mx.bfloat16), distribution(values).probabilities

    def weights(y):
        return mc.expected_embedding(y, mx.eye(VOCAB), resolution=9)

    picks = to_numpy(weights(x))
    jacobian = picks[:, :, None] * (np.eye(VOCAB) - p[:, None])
    _, (tangent,) = mx.jvp(weights, [x], [to_mlx(direction, x.dtype)])
    assert_values(tangent, np.einsum("rnv,rv->rn", jacobian, direction), 1e-5)
    _, (gradient,) = mx.vjp(weights, [x], [to_mlx(direction)])
    assert_values(gradient, np.einsum("rnv,rn->rv", jacobian, direction), 2e-6, 2**-8 + 1e-4)


@shared_rule
@each_float_type
def test_the_derivatives_of_confidence(dtype):
    at = [to_mlx(x, dtype) for x in ([0.125, 0.5, 0.875, 0.984375, 0, 1], [3, 2, 1, 0.5, 1, 1])]
    p, entropy = (to_numpy(x).astype(np.float64) for x in at)

    def exact(p, entropy):
        p = np.clip(p, 1e-6, 1 - 1e-6)
        odds = p / (1 - p) / np.exp(entropy + p * np.log(p) + (1 - p) * np.log1p(-p))
        return np.clip((odds / (1 + odds)) ** 2, 1e-6, 1 - 1e-6)

    slopes = [
        (exact(p + a, entropy + b) - exact(p - a, entropy - b)) / 2e-7 for a, b in np.eye(2) * 1e-7
    ]
    for op, sign in ((mc.fused_commit_confidence, 1), (mc.fused_commit_failure_rate, -1)):
        for gradient, slope in zip(mx.vjp(op, at, [mx.ones(6)])[1], slopes, strict=True):
            assert_values(gradient, sign * slope, 1e-6, mx.finfo(dtype).eps / 2 + 1e-4)
        assert_values(mx.jvp(op, at, [mx.ones(6, dtype)] * 2)[1][0], sign * sum(slopes), 1e-6, 1e-4)


@shared_rule
@pytest.mark.parametrize("name", OPS)
def test_an_unusable_position_spoils_no_other(name):
    values, ours = rows(), OPS[name][0]
    clean = mx.grad(lambda y: (ours(y) ** 2).sum())(to_mlx(values, mx.bfloat16))
    values[0, 3], values[3] = NAN, -INF
    spoiled = mx.grad(lambda y: (ours(y) ** 2).sum())(to_mlx(values, mx.bfloat16))
    assert_values(spoiled[1:3], to_numpy(clean[1:3]))

"""``top_tokens`` and ``token_logprobs``."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_commit import token_logprobs, top_tokens

from .arrays import INF, NAN, assert_same, assert_values, each_float_type, to_mlx, to_numpy
from .logits import LARGE_VOCAB, expected_for, varied_logits
from .test_filters import label

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.numerics]

OPTIONS = [
    {},
    {"temperature": 0},
    {"softcap": 30.0, "temperature": 0.3},
    {"top_k": 7, "temperature": 2.0},
    {"suppress_ids": [0, 5], "logit_bias": {1: 4.0}, "recent_ids": [2, 2], "presence_penalty": -3},
]


def assert_logprobs(found, expected):
    assert found.dtype == mx.float32
    assert_values(found, expected, 2e-4, 2e-6)


def assert_leads(top, expected):
    n, vocab = top.ids.shape[-1], expected.logits.shape[-1]
    order = np.argsort(-expected.logits, axis=-1, kind="stable")[..., :n]
    padding = [(0, 0)] * (order.ndim - 1) + [(0, max(n - vocab, 0))]
    logprobs = np.take_along_axis(expected.log_probabilities, order, axis=-1)
    logprobs = np.pad(logprobs, padding, constant_values=-INF)
    usable = expected.usable[..., None]
    assert top.ids.dtype == mx.int32
    assert_values(top.ids, np.where(logprobs == -INF, -1, np.pad(order, padding)) * usable)
    assert_logprobs(top.logprobs, np.where(usable, logprobs, NAN))


@pytest.mark.parametrize("options", OPTIONS, ids=label)
@pytest.mark.parametrize("n", [1, 20, 256])
def test_top_tokens(n, options):
    logits = varied_logits(4500)
    assert_leads(top_tokens(logits, n, **options), expected_for(logits, **options))


@each_float_type
@pytest.mark.parametrize("vocab", [1, 9, 257])
def test_top_tokens_of_small_vocabularies(dtype, vocab):
    logits = varied_logits(vocab, dtype).reshape(3, 4, vocab)
    assert_leads(top_tokens(logits, 12), expected_for(logits))


def test_top_tokens_where_tiles_outnumber_them(backend):
    vocab = 40 * 1024 if backend.simulated else LARGE_VOCAB
    logits = varied_logits(vocab, mx.bfloat16, ["normal", "rising", "few-values", "mostly-masked"])
    assert_leads(top_tokens(logits, 20), expected_for(logits))


def test_more_tokens_than_a_kernel_finds_and_none(backend):
    logits = varied_logits(700)
    with backend.rare_form():
        assert_leads(top_tokens(logits, 257), expected_for(logits))
        assert [x.shape for x in top_tokens(logits, 0)] == [(12, 0)] * 2
    assert top_tokens(logits[:0], 3).ids.shape == (0, 3)


def test_the_far_tail_is_exact():
    logits = to_mlx([0, -300, -INF, -3e4], mx.float32)
    assert [x.tolist() for x in top_tokens(logits, 4)] == [[0, 1, 3, -1], [0, -300, -3e4, -INF]]
    assert token_logprobs(logits, mx.array([1, 2, 4, -1])).tolist() == [-300, -INF, -INF, -INF]
    assert token_logprobs(logits, mx.array(1), temperature=0.5).tolist() == -600


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_unusable_positions(softcap):
    logits = to_mlx([[1, NAN, 0], [INF, 1, INF], [-INF] * 3, [1, 2, 3]], mx.float32)
    expected = expected_for(logits, softcap=softcap)
    assert_leads(top_tokens(logits, 2, softcap=softcap), expected)
    found = token_logprobs(logits, mx.zeros(4, mx.int32), softcap=softcap)
    assert_logprobs(found, expected.log_probabilities[:, 0])


@pytest.mark.parametrize("options", OPTIONS, ids=label)
def test_token_logprobs(options):
    logits = varied_logits(2100).reshape(3, 4, -1)
    ids = np.random.default_rng(0).integers(0, 2100, (3, 4, 40))
    ids[..., :6], ids[..., 6] = np.arange(6), to_numpy(logits).argmax(axis=-1)
    expected = np.take_along_axis(expected_for(logits, **options).log_probabilities, ids, -1)
    found = token_logprobs(logits, to_mlx(ids), **options)
    assert_logprobs(found, expected)
    assert_same(token_logprobs(logits, to_mlx(ids[..., 6]), **options), found[..., 6])


def test_gradients(backend):
    logits = to_mlx([[1.0, 3, 2, -INF]])
    p = expected_for(logits).probabilities
    with backend.traced():
        by_top = mx.grad(lambda x: top_tokens(x, 2).logprobs[0, 1])(logits)
        by_id = mx.grad(lambda x: token_logprobs(x, mx.array([2]))[0])(logits)
    for gradient in (by_top, by_id):
        assert_values(gradient, np.eye(4)[2] - p, 1e-5)

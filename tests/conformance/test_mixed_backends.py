"""Backends round an adjusted logit differently, so none may read a cutoff that another found."""

from contextlib import contextmanager
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

import mlx_commit
from mlx_commit.backends.choice import BACKENDS

pytestmark = [pytest.mark.only_on("native", "simulated", "gpu"), pytest.mark.modes("fast")]

LOGITS = 2 * mx.random.normal((24, 300), key=mx.random.key(0))
BIAS = {"softcap": 30.0, "logit_bias": {2: 1.5}}
# Without a softcap, only a fused multiply-add tells the backends apart.
PENALTIES = {"recent_ids": range(300), "repetition_penalty": 1.3, "presence_penalty": 0.7}
CASES = {
    "top_k=1": (LOGITS, BIAS | {"top_k": 1}),
    "top_k=5": (LOGITS, BIAS | {"top_k": 5}),
    "top_p": (LOGITS, BIAS | {"top_p": 0.4}),
    "penalties": (LOGITS - 20, PENALTIES | {"top_k": 3}),
}
each_case = pytest.mark.parametrize(("logits", "options"), CASES.values(), ids=CASES)


def in_pure_mlx(function, *arguments):
    with mlx_commit.use_backend("fallback"):
        return function(*arguments)


def assert_as_in_pure_mlx(backend, function, *arguments):
    found = function(*arguments)
    assert backend.launches
    with backend.rare_form():
        wanted = in_pure_mlx(function, *arguments)
    assert not mx.isnan(wanted).any()
    np.testing.assert_allclose(found, wanted, atol=1e-4)


@contextmanager
def without(backend, name):
    """As if the kernel of this name had failed its first-use check."""
    fused = BACKENDS[backend.name]
    launch = fused.launch

    def others(kernel, *call):
        return None if kernel.name == name else launch(kernel, *call)

    with mock.patch.object(fused, "launch", others), backend.rare_form():
        yield


@each_case
def test_derivatives_keep_the_token_on_the_cutoff(backend, logits, options):
    def logprobs(x):
        return mlx_commit.token_logprobs(x, ids, **options)

    def entropy(x):
        return mlx_commit.token_stats(x, temperature=0, **options).entropy

    ids = mlx_commit.top_tokens(logits, 1, **options).ids[:, 0]
    assert_as_in_pure_mlx(backend, mx.grad(lambda x: logprobs(x).sum()), logits)
    assert_as_in_pure_mlx(backend, lambda x: mx.jvp(entropy, [x], [LOGITS])[1][0], logits)


def test_the_gradient_of_a_head_is_finite_where_its_loss_is(backend):
    options, head = CASES["top_k=1"][1], mx.eye(300)
    hidden = mx.tile(LOGITS, (11, 1))  # more than one chunk
    ids = mx.tile(mlx_commit.top_tokens(LOGITS, 1, **options).ids[:, 0], 11)
    gradient = mx.grad(lambda x: mlx_commit.head_logprobs(x, head, ids, **options).sum())
    assert_as_in_pure_mlx(backend, gradient, hidden)


@each_case
def test_more_leaders_than_a_kernel_lists(backend, logits, options):
    def listed(x):
        drawn = mlx_commit.sample_tokens(x, top=257, processed=True, temperature=0, **options)
        return mx.stack([mlx_commit.top_tokens(x, 257, **options).ids, drawn.top_ids])

    with backend.rare_form():
        assert_as_in_pure_mlx(backend, listed, logits)


@pytest.mark.parametrize("broken", ["find_cutoff", "token_stats", "settle_drafts"])
def test_one_kernel_that_is_left_to_pure_mlx(backend, broken):
    options = CASES["top_k=1"][1]
    greedy = mlx_commit.top_tokens(LOGITS, 1, **options).ids.reshape(12, 2)
    logits = LOGITS.reshape(12, 2, -1)
    with without(backend, broken):
        stats = mlx_commit.token_stats(logits, key=mx.random.key(0), **options)
        verified = mlx_commit.verify_drafts(
            logits, greedy[:, :1], logits[:, :1], key=mx.random.key(0), **options
        )
    assert stats.sampled_confidence.tolist() == [[1, 1]] * 12
    assert stats.sampled_ids.tolist() == verified.token_ids.tolist() == greedy.tolist()


@pytest.mark.parametrize(("top_k", "listed"), [(5, 257), (257, 256)])
def test_a_shard_that_ranks_on_one_backend_and_reports_on_another(backend, top_k, listed):
    options = BIAS | {"top_k": top_k, "group": mx.distributed.init()}
    with backend.rare_form():
        ids = mlx_commit.top_tokens(LOGITS, listed, **options).ids
        p = mlx_commit.token_stats(LOGITS, token_ids=last_kept(top_k), **options).sampled_confidence
    assert (ids >= 0).sum(axis=1).tolist() == [min(top_k, listed)] * len(LOGITS)
    assert (p > 0).all()


def last_kept(top_k):
    scores = 30 * np.tanh(np.array(LOGITS, np.float64) / 30) + 1.5 * (np.arange(300) == 2)
    return mx.array(np.argsort(-scores, axis=1)[:, top_k - 1])

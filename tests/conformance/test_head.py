"""``head_stats``, and Mk1's statistics of the vocabulary, which stand on it."""

import inspect

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn

from mlx_commit import TokenStats, head_stats, token_stats
from mlx_commit.benchmark.timing import peak_bytes
from mlx_commit.compat import mk1
from mlx_commit.ops import chunks

from .arrays import assert_same, assert_values, primitives, to_numpy
from .frequencies import assert_frequencies
from .logits import assert_describes, expected_for

pytestmark = pytest.mark.usefixtures("backend")

VOCAB, DIM = 70, 32


def whole_numbers(*shape, seed=0):
    """So that a matmul has no rounding, however it is cut up."""
    return mx.random.randint(-2, 3, shape, key=mx.random.key(seed)) / 2


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_POSITIONS", 6)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("shape", [(), (5,), (14,), (1, 13), (7, 2), (3, 7), (2, 2, 4)], ids=str)
@pytest.mark.parametrize("keys_by_row", [False, True])
def test_it_is_token_stats_of_the_logits_draws_included(shape, keys_by_row):
    hidden, weight = whole_numbers(*shape, DIM), whole_numbers(VOCAB, DIM, seed=1)
    batch, key = shape[0] if shape else 1, mx.random.key(2)
    options = {
        "key": mx.random.split(key, batch) if keys_by_row else key,
        "temperature": 1 + mx.arange(batch) / 4,
        "score_temperature": 3 - mx.arange(batch) / 8,
        "top_k": 20 + mx.arange(batch),
        "recent_ids": mx.random.randint(0, VOCAB, (*shape, 3), key=key),
        "presence_penalty": 2.0,
        "suppress_ids": [1],
    }
    assert_same(
        head_stats(hidden, weight, **options), token_stats(hidden @ weight.T, **options), 1e-6
    )


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("make", [lambda: nn.Embedding(VOCAB, DIM), lambda: nn.Linear(DIM, VOCAB)])
def test_layers_and_given_tokens(make, bits):
    mx.random.seed(0)
    module, hidden = make(), whole_numbers(2, 9, DIM)
    module = module.to_quantized(32, bits) if bits else module
    ids = mx.arange(18).reshape(2, 9)
    stats = head_stats(hidden, module, token_ids=ids, softcap=5.0)
    assert_same(stats.sampled_ids, ids)
    assert_describes(stats, expected_for(getattr(module, "as_linear", module)(hidden), softcap=5.0))


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.only_on("native", "fallback")
def test_chunks_are_lazy_and_pass_through_transforms(backend):
    hidden, weight = whole_numbers(2, 3, 5, DIM), whole_numbers(VOCAB, DIM, seed=1)

    def chunked(hidden):
        return head_stats(hidden, weight, temperature=0).entropy

    def whole(hidden):
        return token_stats(hidden @ weight.T, temperature=0).entropy

    assert primitives(chunked(hidden)).count("Matmul") == 6
    assert_values(mx.vmap(chunked)(hidden), expected_for(hidden @ weight.T).entropy, 2e-4)
    if backend.fused:
        assert_same(mx.compile(chunked)(hidden), whole(hidden))
    gradients = (mx.grad(lambda x, f=f: f(x).sum())(hidden) for f in (chunked, whole))
    assert_same(*gradients, atol=1e-5)


@pytest.mark.only_on("native", "eager")
@pytest.mark.skipif(mx.is_available(mx.Device(mx.gpu)), reason="beside a GPU, MLX alone paces it")
def test_many_positions_take_the_memory_of_one_chunk():
    weight = whole_numbers(16384, 4)

    def peak(positions):
        hidden = whole_numbers(1, positions, 4)
        mx.eval(hidden, weight)
        mx.synchronize()
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        mx.eval(head_stats(hidden, weight, top_k=5))
        return mx.get_peak_memory() - before

    assert peak(1024) <= 1.1 * peak(256)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.only_on("native", "fallback")
def test_every_float_has_its_gradient_at_the_tokens_that_were_drawn():
    at = [whole_numbers(2, 7, DIM), whole_numbers(VOCAB, DIM, seed=1) / 4, mx.array([0.7, 1.2])]

    def derivatives(op):
        def floats(hidden, weight, temperature):
            stats = op(hidden, weight, temperature=temperature, top_k=30, key=mx.random.key(0))
            return [x for x in stats if x.dtype == mx.float32]

        cotangents = [whole_numbers(2, 7, seed=i) for i in range(4)]
        return mx.vjp(floats, at, cotangents), mx.jvp(floats, at, at)

    expected = derivatives(lambda x, w, **options: token_stats(x @ w.T, **options))
    assert_same(derivatives(head_stats), expected, 2e-5, 1e-5)


@pytest.mark.only_on("native")
@pytest.mark.skipif(mx.is_available(mx.Device(mx.gpu)), reason="beside a GPU, MLX alone paces it")
def test_the_entropys_gradient_takes_no_more_memory_for_more_positions():
    weight = whole_numbers(2048, 4)
    gradients = mx.grad(lambda *x: head_stats(*x).entropy.sum(), (0, 1))

    def peak(positions):
        hidden = whole_numbers(positions, 4)
        mx.eval(hidden, weight)
        return peak_bytes(lambda: gradients(hidden, weight))

    assert peak(2048) <= 1.25 * peak(512)


def as_stats(found, expected):
    assert type(found) is mk1.VocabStatistics
    sampled, greedy = (found.proposal, found.proposal_confidence), found.greedy_proposal
    normalizer = mx.array(expected.log_normalizer)
    return TokenStats(*sampled, greedy, found.greedy_confidence, found.token_entropy, normalizer)


def test_mk1_statistics():
    hidden, weight = whole_numbers(2, 3, DIM), whole_numbers(VOCAB, DIM, seed=1)
    options = {"temperature": 0.8, "softcap": 30.0}

    def project(x):
        return x @ weight.T

    expected = expected_for(project(hidden), **options)
    for found in (
        mk1.canvas_vocab_statistics(hidden, weight, chunk_size=16, **options),
        mk1.canvas_vocab_statistics(hidden, weight * 0, embed_as_linear=project, **options),
        mk1.dense_vocab_statistics(hidden, project, **options),
    ):
        assert_describes(as_stats(found, expected), expected)
    expected = expected_for(project(hidden[0]), **options)
    for function in (mk1.oneshot_vocab_statistics, mk1.chunked_vocab_statistics):
        assert_describes(as_stats(function(hidden[0], weight, **options), expected), expected)

    noise = mx.random.gumbel((3, VOCAB), key=mx.random.key(0)) * 5
    found = mk1.chunked_vocab_statistics(hidden[0], weight, gumbel_noise=noise, **options)
    assert_values(found.proposal, (expected.log_probabilities + to_numpy(noise)).argmax(axis=-1))
    assert_describes(as_stats(found, expected), expected)


def test_mk1_draws_afresh_in_every_chunk():
    mx.random.seed(0)
    weight, hidden = mx.log(mx.array([[0.5], [0.3], [0.2]])), mx.ones((2, 256, 1))
    drawn = mk1.canvas_vocab_statistics(hidden, weight, temperature=1, softcap=1e4).proposal
    assert_frequencies(np.array(drawn), [0.5, 0.3, 0.2])
    assert drawn[0].tolist() != drawn[1].tolist()


@pytest.mark.only_on("fallback")
def test_mk1_has_the_names_and_errors_of_the_module_it_replaces():
    shared = ["temperature", "softcap"]
    assert {
        name: [*inspect.signature(getattr(mk1, f"{name}_vocab_statistics")).parameters]
        for name in ("canvas", "chunked", "dense", "oneshot")
    } == {
        "canvas": ["hidden", "weight", *shared, "chunk_size", "embed_as_linear"],
        "chunked": ["hidden", "weight", *shared, "chunk_size", "gumbel_noise"],
        "dense": ["hidden", "embed_as_linear", *shared],
        "oneshot": ["hidden", "weight", *shared],
    }
    valid = {"hidden": mx.ones((2, 4)), "weight": mx.ones((9, 4)), "temperature": 1, "softcap": 30}
    wrong = {"hidden": mx.ones(4), "weight": mx.ones((9, 5)), "temperature": 0, "softcap": 0}
    for name, value in wrong.items():
        for function in (mk1.oneshot_vocab_statistics, mk1.chunked_vocab_statistics):
            with pytest.raises(ValueError, match=name.replace("weight", "head")):
                function(**valid | {name: value})

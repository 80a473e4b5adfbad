"""The backward pass of ``token_logprobs``, ``ignore_index``, and ``head_logprobs``."""

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx.utils import tree_flatten

from mlx_commit import head_logprobs, head_stats, token_logprobs, token_stats
from mlx_commit.benchmark.timing import peak_bytes
from mlx_commit.contract.logprobs import LOGPROBS_GRADIENT, TOKEN_LOGPROBS
from mlx_commit.ops import chunks
from mlx_commit.ops.distribution import Distribution

from .arrays import (
    INF,
    NAN,
    assert_same,
    assert_values,
    each_float_type,
    primitives,
    to_mlx,
    to_numpy,
)
from .logits import expected_for, varied_logits

pytestmark = pytest.mark.usefixtures("backend")
# The chunks are the same on every backend, so the slow simulator need not repeat every case.
chunked = pytest.mark.only_on("fallback", "native", "gpu")

VOCAB, DIM = 70, 32


def pulled(logits, ids, cotangents, **options):
    return mx.vjp(lambda x: token_logprobs(x, ids, **options), [logits], [cotangents])[1][0]


def exact_gradient(logits, ids, cotangents, softcap=None, temperature=1.0):
    """One-hot less the softmax, times the slope, for ids and cotangents ``[positions, n]``."""
    x = to_numpy(logits).astype(np.float64)
    p = expected_for(logits, softcap=softcap, temperature=temperature).probabilities
    asked = np.zeros_like(x)
    np.add.at(asked, (np.arange(len(x))[:, None], ids), cotangents)
    asked[x == -INF] = 0
    slope = np.cosh(np.clip(x / softcap, -300, 300)) ** -2.0 if softcap else 1
    return (asked - asked.sum(axis=1, keepdims=True) * p) * slope / temperature


def launched(logits, ids, cotangents, **options):
    """The two kernels by hand, since the eager path leaves every transform to the fallback."""
    source = Distribution.of("test", logits, options, None).changed(token_ids=ids)
    _, peak, rivals = source.launch(TOKEN_LOGPROBS)
    return source.launch(
        LOGPROBS_GRADIENT, cotangents=cotangents, peak=peak, rivals=rivals
    ).gradient


@pytest.mark.only_on("native", "served", "simulated", "gpu")
@each_float_type
@pytest.mark.parametrize("options", [{}, {"softcap": 30.0, "temperature": 0.7}], ids=str)
@pytest.mark.numerics
def test_the_backward_kernel(backend, dtype, options):
    logits, rng = varied_logits(4500, dtype), np.random.default_rng(0)
    ids = np.c_[to_numpy(logits).argmax(axis=1), rng.integers(0, 4500, (12, 2)), [4499] * 12]
    ids[::2, 2] = ids[::2, 1]
    for count in (1, 4):
        cotangents = rng.standard_normal((12, count))
        backward = launched if backend.eager else pulled
        gradient = backward(logits, to_mlx(ids[:, :count]), to_mlx(cotangents), **options)
        assert not {"Exp", "AsType"} & set(primitives(gradient)), "pure MLX served"
        assert gradient.dtype == dtype
        expected = exact_gradient(logits, ids[:, :count], cotangents, **options)
        assert_values(gradient, expected, 2e-7, mx.finfo(dtype).eps / 2 + 1e-4)


def test_the_backward_pass_at_its_limits():
    x = to_mlx([[0, -300, -INF], [400, 352, INF]], mx.float16)
    ids, ones = np.array([[1], [1]]), np.ones((2, 1))
    # A token far in the tail has its whole gradient, and one that is impossible has none.
    assert pulled(x[:1], mx.array([1]), mx.ones(1)).tolist() == [[-1, 1, 0]]
    assert pulled(x[:1], mx.array([[2, 3, -1]]), mx.ones((1, 3))).tolist() == [[0, 0, 0]]
    assert pulled(x[:1], mx.array([1]), mx.array([1e5])).tolist() == [[-INF, INF, 0]]
    # Far past the softcap, the slope is small but not 0.
    found = pulled(x.astype(mx.float32), to_mlx(ids), to_mlx(ones), softcap=30.0)
    assert_values(found, exact_gradient(x, ids, ones, softcap=30.0), 1e-30, 1e-4)
    # One id more than the kernel takes.
    for count in (256, 257):
        found = pulled(x[:1], mx.ones((1, count), mx.int32), mx.ones((1, count)))
        assert found.tolist() == [[-count, count, 0]]
    assert mx.isnan(pulled(to_mlx([1, NAN, 0]), mx.array(0), mx.array(1.0))).all()


def test_the_gradient_may_take_the_memory_of_the_logits():
    logits, ids = varied_logits(4500), mx.full(12, 2250)
    mx.eval(logits)
    expected = pulled(logits, ids, mx.ones(12))
    value, gradient = mx.value_and_grad(lambda x: token_logprobs(x, ids).sum())(logits + 0)
    mx.eval(value)
    mx.synchronize()
    assert_same(gradient, expected)


@pytest.mark.parametrize("options", [{}, {"suppress_ids": [2]}], ids=str)
@pytest.mark.numerics
def test_ignored_ids_give_zero_and_no_gradient(backend, options):
    logits = to_mlx([[1, 2, -INF], [NAN, 0, 0], [-INF] * 3, [3, 1, 0]], mx.bfloat16)
    p = expected_for(logits).probabilities[0]
    for ids, ignored in (
        (mx.array([1, -100, -100, -100]), -100),
        (mx.array([1, 0, 0, 0], mx.uint8), 0),
    ):
        given = {"ignore_index": ignored, **options}
        assert_values(token_logprobs(logits, ids, **given), [np.log(p[1]), 0, 0, 0], 1e-5)
        with backend.traced():
            gradient = pulled(logits, ids, mx.ones(4), **given)
        assert_values(gradient, [np.eye(3)[1] - p, *np.zeros((3, 3))], 0, 2**-8)
    # Among several ids at a position, and with a type that cannot hold the ignored one.
    assert_values(
        token_logprobs(logits[0], mx.array([0, 1]), ignore_index=0), [0, np.log(p[1])], 1e-5
    )
    assert token_logprobs(logits[0], mx.array(156, mx.uint8), ignore_index=-100).item() == -INF


def test_the_gradient_has_derivatives_and_maps():
    values = np.random.default_rng(0).standard_normal((2, 3, 9))
    logits, ids = to_mlx(values), np.array([[4], [0], [8]])
    options = {"softcap": 2.0, "temperature": 0.5}

    def loss(x):
        # Not linear, so that the cotangents move too.
        return mx.exp(token_logprobs(x, to_mlx(ids), **options)).sum()

    def exact(x):
        p = expected_for(x, **options).probabilities
        return exact_gradient(x, ids, np.take_along_axis(p, ids, 1), **options)

    expected = np.stack([exact(x) for x in logits])
    assert_values(mx.vmap(mx.grad(loss))(logits), expected, 1e-5)
    assert_values(mx.grad(lambda x: mx.vmap(loss)(x).sum())(logits), expected, 1e-5)
    x, direction = logits
    curvature = (exact(x + direction / 256) - exact(x - direction / 256)) * 128
    assert_values(mx.grad(lambda y: (mx.grad(loss)(y) * direction).sum())(x), curvature, 1e-4)
    assert_values(mx.jvp(mx.grad(loss), [x], [direction])[1][0], curvature, 1e-4)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_POSITIONS", 6)


def normal(*shape, seed=0):
    return mx.random.normal(shape, key=mx.random.key(seed)) / 2


def some_ids(*shape):
    return mx.random.randint(0, VOCAB, shape, key=mx.random.key(3))


def whole(hidden, head, ids, **options):
    logits = (
        hidden @ head.T if isinstance(head, mx.array) else getattr(head, "as_linear", head)(hidden)
    )
    return token_logprobs(logits, ids, **options)


@chunked
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("shape", "several"), [((), ()), ((6,), (2,)), ((7,), ()), ((2, 7), (2,)), ((3, 1, 3), ())]
)
def test_the_head_gives_token_logprobs_of_its_logits(shape, several):
    ids, batch = some_ids(*shape, *several), shape[0] if shape else 1
    at = [normal(*shape, DIM), normal(VOCAB, DIM, seed=1), 1 + mx.arange(batch) / 4]
    options = {"softcap": 5.0, "recent_ids": some_ids(*shape, 3), "presence_penalty": 1.0}

    def results(op):
        def function(hidden, weight, temperature):
            return op(hidden, weight, ids, temperature=temperature, **options)

        return mx.vjp(function, at, [normal(*ids.shape)]), mx.jvp(function, at, at)

    assert_same(results(head_logprobs), results(whole), 2e-5, 1e-5)


class Tied(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.embedding, self.mix = nn.Embedding(VOCAB, DIM), nn.Linear(DIM, DIM)
        self.head = head

    def loss(self, op, ids, head):
        return op(self.mix(self.embedding(ids)), head(self), ids[:, ::-1], ignore_index=5).mean()


HEADS = {
    "linear": lambda model: model.head,
    "tied": lambda model: model.embedding,
    "method": lambda model: model.embedding.as_linear,
    "weight": lambda model: model.embedding.weight,
    "function": lambda model: lambda states: 2 * model.head(states),
}


@chunked
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("kind", "bits"), [*((x, None) for x in HEADS), ("linear", 4), ("tied", 8)]
)
def test_a_models_gradients_reach_its_head(kind, bits):
    mx.random.seed(0)
    model, ids = Tied(nn.Linear(DIM, VOCAB)), mx.arange(14).reshape(2, 7)
    if bits:
        nn.quantize(model, 32, bits, class_predicate=lambda path, _: path in ("head", "embedding"))
    before = dict(tree_flatten(model.parameters()))
    found, expected = (
        nn.value_and_grad(model, model.loss)(op, ids, HEADS[kind]) for op in (head_logprobs, whole)
    )
    assert_same(*([x for _, x in tree_flatten(y)] for y in (found, expected)), atol=1e-6)
    assert_same([x for _, x in tree_flatten(model.parameters())], list(before.values()))


class Borrowing(nn.Module):
    """A head with weights of its own, which also reaches the model's through `kept`."""

    def __init__(self, kept, use):
        super().__init__()
        self.bias, self._kept, self.use = normal(VOCAB), kept, use

    def __call__(self, states):
        return self.use(self._kept, states) + self.bias


# What the head keeps, how it uses that, and whether its logits can be computed again.
BORROWED = {
    "private layer": (lambda m: m.embedding, lambda kept, x: kept.as_linear(x), True),
    "private array": (lambda m: m.embedding.weight, lambda kept, x: x @ kept.T, True),
    "in a list": (lambda m: [{"w": m.embedding.weight}], lambda kept, x: x @ kept[0]["w"].T, True),
    "whole model": (lambda m: m, lambda kept, x: nn.gelu(kept.embedding.as_linear(x)), True),
    "in a tuple": (lambda m: (m.embedding,), lambda kept, x: kept[0].as_linear(x), False),
    "method": (lambda m: m.embedding.as_linear, lambda kept, x: kept(x), False),
    "compiled": (lambda m: mx.compile(m.embedding.as_linear), lambda kept, x: kept(x), False),
    "held and closed over": (
        lambda m: [m.embedding.weight, lambda: m.embedding.weight],
        lambda kept, x: x @ (kept[0] + kept[1]()).T,
        False,
    ),
    "scalar": (
        lambda m: [m.embedding, lambda: m.mix.bias[0]],
        lambda kept, x: kept[0].as_linear(x) * kept[1](),
        False,
    ),
    "for the last chunk": (
        lambda m: [m.embedding, m.embedding.as_linear],
        lambda kept, x: kept[1](x) if x.shape[1] == 3 else kept[0].as_linear(x),
        False,
    ),
}


@pytest.mark.only_on("native")
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("kind", BORROWED)
def test_gradients_reach_arrays_that_the_head_does_not_list(kind):
    keep, use, recomputes = BORROWED[kind]
    mx.random.seed(0)
    model, ids = Tied(None), mx.arange(14).reshape(2, 7)

    def gradients(op):
        found = nn.value_and_grad(model, model.loss)(op, ids, lambda m: Borrowing(keep(m), use))
        return [x for _, x in tree_flatten(found)]

    def entropy(hidden, head, *_, **__):
        return head_stats(hidden, head, temperature=0.5).entropy

    def whole_entropy(hidden, head, *_, **__):
        return token_stats(head(hidden), temperature=0.5).entropy

    for ours, plain in ((head_logprobs, whole), (entropy, whole_entropy)):
        found = gradients(ours)
        has_a_rule = "CustomTransforms" in primitives(found[0])
        assert_same(found, gradients(plain), atol=2e-6)
        assert has_a_rule == recomputes


@pytest.mark.only_on("native")
@pytest.mark.usefixtures("small_chunks")
def test_the_head_may_change_before_the_backward_pass():
    head, hidden, ids = Borrowing(normal(VOCAB, DIM), None), normal(9, DIM, seed=1), some_ids(9)

    def loss(x, op):
        head.use = lambda kept, x: x @ kept.T
        policy = op(x, head, ids)
        head.use = lambda kept, x: x @ kept.T / 2
        return (policy - mx.stop_gradient(op(x, head, ids))).sum()

    assert_same(mx.grad(loss)(hidden, head_logprobs), mx.grad(loss)(hidden, whole), 2e-6)


@pytest.mark.only_on("native", "simulated", "gpu")
@pytest.mark.usefixtures("small_chunks")
def test_the_head_under_compile_vmap_and_a_second_derivative():
    hidden, weight, ids = normal(2, 9, DIM), normal(VOCAB, DIM, seed=1), some_ids(9)

    def results(op, prepare):
        def loss(hidden, weight):
            return op(hidden, weight, ids).sum()

        both = mx.value_and_grad(loss, (0, 1))
        return [
            prepare(both)(hidden[0], weight),
            mx.vmap(both, (0, None))(hidden, weight),
            mx.grad(lambda w: mx.vmap(loss, (0, None))(hidden, w).sum())(weight),
            mx.grad(lambda w: (mx.grad(loss)(hidden[0], w) ** 2).sum())(weight),
        ]

    assert_same(results(head_logprobs, mx.compile), results(whole, lambda f: f), 1e-4, 1e-4)


@chunked
@pytest.mark.usefixtures("small_chunks")
def test_the_heads_gradient_adds_up_in_float32():
    """In bfloat16, a sum of 1 would not notice a 512th."""
    hidden = mx.array([[2.0]] + [[1 / 256 / 6]] * (6 * 17 - 1)).astype(mx.bfloat16)
    ids = mx.zeros(len(hidden), mx.int32)
    gradient = mx.grad(lambda w: head_logprobs(hidden, w, ids).sum())(mx.zeros((2, 1), mx.bfloat16))
    assert gradient.dtype == mx.bfloat16
    assert_values(gradient, np.array([[0.5], [-0.5]]) * to_numpy(hidden).sum(), 2**-7)


@chunked
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("length", [3, 9])
def test_ignored_padding_may_hold_anything(length):
    hidden, weight = normal(length, DIM), normal(VOCAB, DIM, seed=1)
    ids = mx.concatenate([some_ids(length - 1), mx.array([-100])])
    padded = mx.concatenate([hidden[:-1], mx.full((1, DIM), NAN)])
    both = mx.value_and_grad(lambda *x: head_logprobs(*x, ids, ignore_index=-100).sum(), (0, 1))
    expected = mx.value_and_grad(lambda x, w: whole(x[:-1], w, ids[:-1]).sum(), (0, 1))
    assert_same(both(padded, weight), expected(hidden, weight), 2e-5)


@pytest.mark.only_on("fallback")
@pytest.mark.usefixtures("small_chunks")
def test_dropout_in_the_head_is_not_drawn_again():
    head = nn.Sequential(nn.Dropout(0.5), nn.Linear(DIM, VOCAB))
    hidden, ids = normal(9, DIM), some_ids(9)

    def loss(x):
        mx.random.seed(0)
        return head_logprobs(x, head, ids).sum()

    slope = (loss(hidden * 1.01) - loss(hidden * 0.99)) / 0.02
    assert_same((mx.grad(loss)(hidden) * hidden).sum(), slope, 2e-3)


@pytest.mark.only_on("fallback")
@pytest.mark.usefixtures("small_chunks")
def test_only_the_gradients_that_are_wanted_are_computed():
    at, ids = (normal(18, DIM), normal(VOCAB, DIM, seed=1)), some_ids(18)
    for wanted, matmuls in ((0, 3), (1, 3), ((0, 1), 4)):
        found = mx.value_and_grad(lambda *x: head_logprobs(*x, ids).sum(), wanted)(*at)
        names = primitives(*(x for _, x in tree_flatten(found)))
        assert names.count("Matmul") + names.count("AddMM") == 3 * matmuls


@pytest.mark.only_on("native")
@pytest.mark.skipif(mx.is_available(mx.Device(mx.gpu)), reason="beside a GPU, MLX alone paces it")
def test_memory_does_not_grow_with_the_text():
    weight, ids = normal(8192, 4), mx.zeros(2048, mx.int32)
    hidden, logits = normal(2048, 4), mx.ones((256, 8192), mx.bfloat16)
    mx.eval(weight, ids, hidden, logits)

    def deep(x, w):
        # MLX would leave the head's gradient until the layers below it are done.
        for _ in range(200):
            x = x + 1 / 256
        return head_logprobs(x, w, ids).sum()

    chunk = 256 * len(weight) * 4
    assert peak_bytes(lambda: mx.value_and_grad(deep, (0, 1))(hidden, weight)) < 3 * chunk
    plain = mx.value_and_grad(lambda x: token_logprobs(x, ids[:256], softcap=30.0).sum())
    assert peak_bytes(lambda: plain(logits)) < 1.1 * logits.nbytes


@pytest.mark.only_on("fallback")
def test_bad_arguments_are_named_and_empty_ones_pass():
    valid = {"hidden": normal(2, DIM), "head": normal(VOCAB, DIM), "token_ids": some_ids(2)}
    wrong = {
        "hidden": [1.0],
        "head": normal(VOCAB, 3),
        "token_ids": some_ids(3),
        "ignore_index": 0.5,
    }
    for name, value in wrong.items():
        with pytest.raises(ValueError, match=rf"\[head_logprobs\] {name}"):
            head_logprobs(**valid | {name: value})
    assert head_logprobs(normal(0, 4, DIM), valid["head"], some_ids(0, 4)).shape == (0, 4)

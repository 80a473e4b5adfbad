"""Ops under ``mx.compile``, ``mx.vmap`` and differentiation."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_commit
from mlx_commit import CommitPolicy, CommitState, commit_step, token_stats
from tests.oracle.softmax import distribution

from .arrays import INF, assert_same, assert_values, to_mlx, to_numpy
from .backends import with_eager
from .canvases import random_step
from .catalogue import DRAWING_OPS, OPS, each_op
from .logits import assert_describes, expected_for, varied_logits


@pytest.fixture(autouse=True)
def _traced(backend):
    with backend.traced():
        yield


def assert_alike(result, expected):
    """MLX may fuse or reorder the fallback's arithmetic, so floats may differ by rounding."""
    assert_same(result, expected, atol=2e-6, rtol=1e-5)


def stacked(results):
    return [mx.stack(list(arrays)) for arrays in zip(*results, strict=True)]


@each_op
@pytest.mark.only_on("native", "simulated", "gpu")
def test_compile(op):
    compiled = mx.compile(lambda *arrays: op(*arrays))
    for seed in range(2):
        inputs = op.inputs(seed)
        assert_same(compiled(*inputs), op(*inputs))


@each_op
@pytest.mark.only_on("fallback")
def test_tracing_pure_mlx(op, tmp_path):
    # Exporting traces as mx.compile does, but spares a C++ build for each fused expression.
    path, inputs = str(tmp_path / "op.mlxfn"), op.inputs(seed=1)
    mx.export_function(path, lambda *arrays: op(*arrays), *op.inputs())
    assert_alike(mx.import_function(path)(*inputs), op(*inputs))


@pytest.mark.parametrize("name", sorted(OPS.keys() - DRAWING_OPS))
@pytest.mark.only_on("eager")
def test_pure_mlx_under_vmap_agrees_with_the_native_kernels(backend, name):
    op = OPS[name]
    cases = [op.inputs(seed) for seed in range(3)]
    with backend.rare_form(False):
        expected = stacked(op(*inputs) for inputs in cases)
    assert_same(mx.vmap(op)(*stacked(cases)), expected, atol=4e-5)


@pytest.mark.only_on("fallback", "eager")
def test_pure_mlx_under_vmap_describes_its_draws_as_the_oracle_does():
    logits, options = varied_logits(77).reshape(3, 4, 77), {"top_k": 9, "suppress_ids": [76]}
    keys = mx.random.split(mx.random.key(0), 3)
    stats = mx.vmap(lambda x, key: list(token_stats(x, key=key, **options)))(logits, keys)
    assert_describes(mlx_commit.TokenStats(*stats), expected_for(logits, **options))


@each_op
@pytest.mark.only_on("native")
def test_shapeless_compile(backend, op):
    compiled = mx.compile(lambda *arrays: op(*arrays), shapeless=True)
    cases = [op.inputs(0, batch, width) for batch, width in ((8, 9), (3, 40), (21, 4))]
    results = [compiled(*inputs) for inputs in cases]
    assert len(backend.launches) == op.launches, "traced more than once"
    assert_same(results, [op(*inputs) for inputs in cases])


@pytest.mark.only_on("native")
def test_shapeless_compile_refuses_another_vocabulary():
    compiled = mx.compile(lambda x: token_stats(x, temperature=0, suppress_ids=[3]), shapeless=True)
    mx.eval(compiled(varied_logits(64)))
    for vocab in (20, 5000):
        with pytest.raises(ValueError, match=f"vocabulary, from 64 to {vocab}"):
            compiled(varied_logits(vocab))


@pytest.mark.only_on("native")
def test_shapeless_compile_refuses_shapes_that_no_longer_fit():
    def prefix(rates, mask):
        return mlx_commit.prefix_failure_commit_lengths(rates, failure_budget=2, valid_mask=mask)

    prefix = mx.compile(prefix, shapeless=True)
    assert prefix(mx.zeros((2, 4)), mx.ones((2, 4), mx.bool_)).tolist() == [4, 4]
    for rates, mask in (((9, 64), (2, 4)), ((2, 0), (2, 0))):
        with pytest.raises(ValueError, match="shapeless"):
            prefix(mx.zeros(rates), mx.ones(mask, mx.bool_))

    keys = mx.arange(8, dtype=mx.uint32).reshape(4, 2)
    mx.eval(keys)
    draw = mx.compile(lambda x: token_stats(x, key=keys)[0], shapeless=True)
    mx.eval(draw(mx.zeros((4, 8))))
    with pytest.raises(ValueError, match="keys"):
        draw(mx.zeros((2, 8)))


def test_a_whole_step_compiles_with_its_named_tuples():
    policy = CommitPolicy(max_ponder_steps=2)

    def step(logits, state, key):
        return commit_step(token_stats(logits, key=key), state, policy)

    compiled, state = mx.compile(step), CommitState.initial(8, 9)
    for key in mx.random.split(mx.random.key(0), 3):
        logits = mx.random.normal((8, 9, 77), key=key) * 12
        expected = step(logits, state, key)
        decision, state = compiled(logits, state, key)
        assert type(decision) is mlx_commit.CommitDecision and type(state) is CommitState
        assert_alike((decision, state), expected)


@each_op
def test_vmap(op):
    cases = [op.inputs(seed) for seed in range(3)]
    assert_alike(mx.vmap(op)(*stacked(cases)), stacked(op(*inputs) for inputs in cases))


@each_op
def test_vmap_of_one_input_at_a_time(backend, op):
    shared, other = op.inputs(), op.inputs(seed=1)
    # Fused backends share one rule, so the slow simulator need not repeat every case of it.
    for index in range(1 if backend.simulated else len(shared)):
        changed = [*shared[:index], other[index], *shared[index + 1 :]]
        expected = stacked([op(*shared), op(*changed)])
        for axis in (0, shared[index].ndim):
            inputs = list(shared)
            inputs[index] = mx.stack([shared[index], other[index]], axis)
            axes = tuple(axis if i == index else None for i in range(len(shared)))
            assert_alike(mx.vmap(op, in_axes=axes)(*inputs), expected)


@each_op
def test_nested_vmap(op):
    grid = [[op.inputs(2 * row + column) for column in range(2)] for row in range(2)]
    expected = stacked(stacked(op(*inputs) for inputs in row) for row in grid)
    assert_alike(mx.vmap(mx.vmap(op))(*stacked(map(stacked, grid))), expected)


def test_vmap_over_keys_alone_and_over_single_rows():
    logits, keys = varied_logits(77), mx.random.split(mx.random.key(0), 12)

    def draw(logits, key):
        return list(token_stats(logits, key=key))

    over_keys = mx.vmap(draw, in_axes=(None, 0))(logits, keys[:4])
    assert_alike(over_keys, stacked(draw(logits, key) for key in keys[:4]))
    assert_alike(mx.vmap(draw)(logits, keys), draw(logits, keys))


@with_eager
def test_vmap_over_positions():
    tokens, lengths = OPS["first_stop"].inputs()
    positions = mx.stack([mx.arange(9), mx.arange(9)[::-1]])[:, None]

    def first_stop(positions):
        return [
            mlx_commit.first_committed_token_lengths(tokens % 3, lengths, 1, positions=positions)
        ]

    assert_same(mx.vmap(first_stop)(positions), stacked(map(first_stop, positions)))


@with_eager
def test_gradients_of_confidence_compose_with_vmap_and_grad():
    p, entropy = mx.linspace(0.1, 0.9, 9), mx.full(9, 1.5)

    def confidence(p):
        return mlx_commit.fused_commit_confidence(p, entropy[: p.size]).sum()

    # Where the excess is positive, the log-odds are logit(p) - entropy + H(p).
    q = np.linspace(0.1, 0.9, 9)

    def slope(q):
        s = 1 / (1 + (1 - q) / q * np.exp(1.5) * q**q * (1 - q) ** (1 - q))
        return 2 * s**2 * (1 - s) * (1 / (q * (1 - q)) - np.log(q / (1 - q)))

    assert_values(mx.grad(confidence)(p), slope(q), rtol=1e-4)
    assert_values(mx.vmap(mx.grad(confidence))(p), slope(q), rtol=1e-4)
    curvature = (slope(q + 1e-6) - slope(q - 1e-6)) / 2e-6
    assert_values(mx.grad(lambda p: mx.grad(confidence)(p).sum())(p), curvature, rtol=1e-3)


@with_eager
def test_a_loss_may_be_masked_by_a_decision():
    stats, state, limits = random_step(8, 9)
    policy = CommitPolicy(max_ponder_steps=2)

    def committed(p):
        decision, _ = commit_step(stats._replace(sampled_confidence=p), state, policy, **limits)
        rates = mlx_commit.fused_commit_failure_rate(p, stats.entropy)
        prefix = mlx_commit.prefix_failure_commit_lengths(rates, failure_budget=0.2)
        accepted = mlx_commit.TopK(5)(mlx_commit.Proposal(confidence=p))
        return accepted * (decision.commit_lengths + prefix)[:, None].astype(mx.float32)

    p = stats.sampled_confidence
    assert_same(mx.grad(lambda p: (p * committed(p)).sum())(p), committed(p))


@pytest.mark.parametrize("options", [{}, {"softcap": 5.0, "temperature": 0.7, "top_k": 9}], ids=str)
def test_derivatives_of_the_statistics(options):
    rng, key = np.random.default_rng(0), mx.random.key(0)
    logits = to_numpy(to_mlx(rng.standard_normal((8, 30)) * 2))
    logits[:, 4] = -INF
    direction = rng.standard_normal(logits.shape)
    sampled = to_numpy(token_stats(to_mlx(logits), key=key, **options).sampled_ids)

    def ours(x):
        stats = token_stats(x, key=key, **options)
        floats = [stats.sampled_confidence, *stats[3:], mlx_commit.top_two_margin(x, **options)]
        return mx.stack([*floats, mlx_commit.token_probabilities(x, **options)[:, 7]])

    def exact(x):
        d = distribution(x, **options)
        confidences = d.confidence(sampled), d.confidence(d.greedy_ids)
        return np.stack(
            [*confidences, d.entropy, d.log_normalizer, d.margin, d.probabilities[:, 7]]
        )

    slopes = (exact(logits + 1e-6 * direction) - exact(logits - 1e-6 * direction)) / 2e-6
    _, (tangent,) = mx.jvp(ours, [to_mlx(logits)], [to_mlx(direction)])
    assert_values(tangent, slopes, atol=1e-4)
    weights = rng.standard_normal(slopes.shape)
    gradient = mx.grad(lambda x: (ours(x) * to_mlx(weights)).sum())(to_mlx(logits))
    assert_values((gradient * to_mlx(direction)).sum(axis=1), (slopes * weights).sum(axis=0), 1e-4)

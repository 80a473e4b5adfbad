"""How ops run: launches, laziness, streams, threads and memory."""

import os
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest

import mlx_commit
from mlx_commit import CommitPolicy, commit_step, token_stats, use_backend
from mlx_commit.contract import KERNELS
from tests.gpu.simulated import simulated_metal

from .arrays import assert_same, primitives, to_numpy
from .backends import with_eager
from .canvases import random_step
from .catalogue import OPS, each_op
from .logits import LARGE_VOCAB, assert_describes, assert_possible, expected_for, varied_logits

pytestmark = pytest.mark.usefixtures("backend")

# Nodes that only describe memory or carry a transform's rules.
BOOKKEEPING = {
    "Broadcast",
    "Contiguous",  # which shares the memory of an array that is contiguous already
    "CustomTransforms",
    "ExpandDims",
    "Flatten",
    "Reshape",
    "Squeeze",
    "StopGradient",
}


@each_op
@with_eager
def test_an_op_is_dispatched_once(backend, op):
    op(*op.inputs())
    assert len(backend.launches) == op.launches


@pytest.mark.only_on("native", "simulated", "gpu")
@pytest.mark.parametrize("name", OPS)
def test_an_op_is_one_compute_primitive(backend, name):
    op = OPS[name]
    kernels = [node for node in primitives(*op(*op.inputs())) if node not in BOOKKEEPING]
    # A GPU reduces a long row in two kernels: its tiles, and then their summaries.
    prepared = sum(bool(KERNELS[launch].work.staged) for launch in backend.launches)
    prepared += 2 * name.startswith("verify")  # These spread a rejected draft's redraw.
    assert len(kernels) == op.launches + (0 if backend.name == "cpu" else prepared), kernels


@pytest.mark.only_on("native")
@pytest.mark.parametrize("shape", [(1, 256), (3, 5), (8, 256)])
def test_outputs_are_independent_even_where_they_share_a_buffer(shape):
    stats, state, limits = random_step(*shape)

    def step():
        decision, next_state = commit_step(stats, state, CommitPolicy(), **limits)
        return [*decision, next_state.failure_rate]

    expected = [to_numpy(x).copy() for x in step()]
    for index, values in enumerate(expected):
        outputs = step()
        outputs[index][:] = 1
        mx.eval(outputs)
        for other, kept in enumerate(expected):
            assert other == index or outputs[other].tolist() == kept.tolist()
        # Alone, it may be donated to the next op, and it is read by columns.
        assert mx.abs(step()[index]).T.flatten().tolist() == abs(values).T.flatten().tolist()


@pytest.mark.only_on("simulated")
def test_other_numbers_compile_no_new_kernel():
    stats, state, limits = random_step(8, 9)

    def run(number, ids):
        policy = CommitPolicy(failure_budget=number, stop_token_ids=ids, top_k=len(ids))
        options = {"temperature": number, "softcap": 9 * number, "top_p": number, "top_k": len(ids)}
        mx.eval(commit_step(stats, state, policy, **limits))
        mx.eval(token_stats(varied_logits(77), suppress_ids=ids, **options))

    with simulated_metal() as simulator:
        run(0.2, [1])
        known = set(simulator.sources)
        run(0.7, range(16))
        assert simulator.sources == known


@each_op
def test_an_op_evaluates_nothing(op):
    pending = [mx.maximum(x, x) for x in op.inputs()]
    outputs = op(*pending)
    assert all(primitives(x) for x in (*pending, *outputs))


@each_op
@with_eager
def test_an_op_on_another_stream_waits_for_its_inputs(op):
    inputs = op.inputs()
    delay = mx.exp(mx.zeros(100_000)).sum()
    late = [mx.where(delay > 0, x, mx.zeros_like(x)) for x in inputs]
    assert_same(op(*late, stream=mx.new_stream(mx.default_device())), op(*inputs))


@pytest.mark.only_on("native")
def test_a_small_op_waits_for_an_input_that_is_still_being_computed():
    slow = mx.sort(mx.random.uniform(shape=(1 << 20,), key=mx.random.key(0)))[-8:][None]
    mx.async_eval(slow)
    assert mlx_commit.prefix_failure_commit_lengths(slow, failure_budget=2.5).item() == 2


@pytest.mark.only_on("native")
def test_large_launches_from_several_threads_share_the_helpers():
    logits = mx.random.normal((16, 1 << 17), key=mx.random.key(0))
    expected = mlx_commit.token_stats(logits, temperature=0).entropy.tolist()

    def entropies(_):
        return mlx_commit.token_stats(logits, temperature=0, stream=mx.cpu).entropy.tolist()

    with ThreadPoolExecutor(4) as pool:
        assert all(result == expected for result in pool.map(entropies, range(40)))


@with_eager
def test_ops_from_several_threads(backend):
    device, ops = mx.default_device(), list(OPS.values())
    # Large enough that the native backend shares it among its own threads.
    shape = (16, LARGE_VOCAB // 4) if backend.name == "cpu" else (8, 77)

    def work(seed):
        with mx.stream(mx.new_stream(device)), use_backend(backend.name):
            key = mx.random.key(seed)
            logits = mx.broadcast_to(mx.random.normal(shape[1:], key=key), shape)
            outputs = [x for op in ops[seed::4] for x in op(*op.inputs(seed))]
            return [to_numpy(x).tobytes() for x in (*outputs, *token_stats(logits, key=key))]

    expected = [work(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, [0, 1, 2, 3] * 2)) == expected * 2


@pytest.mark.only_on("native", "eager", "gpu")
@pytest.mark.parametrize(
    "options",
    [{}, {"softcap": 30.0}, {"top_k": 50, "top_p": 0.9, "suppress_ids": [1]}],
    ids=["plain", "softcap", "filters"],
)
def test_extra_memory_is_under_two_percent_of_the_logits(backend, options):
    row = varied_logits(LARGE_VOCAB, mx.bfloat16, ["normal"])
    # Beside a GPU's two sets of tile summaries, the marks fit only when more positions share them.
    shape = 8 if backend.name == "cpu" else 32, 4, LARGE_VOCAB
    logits, key = mx.contiguous(mx.broadcast_to(row, shape)), mx.random.key(0)
    for view in (logits, logits[:, -1], logits[::2, 1:], logits[..., :-3].swapaxes(0, 1)):
        mx.eval(view, token_stats(view, key=key, **options))  # A first use may check the kernel.
        mx.synchronize()
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        mx.eval(token_stats(view, key=key, **options))
        assert mx.get_peak_memory() - before < 0.02 * view.nbytes


@pytest.mark.only_on("native")
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
@pytest.mark.parametrize("options", [{}, {"top_p": 0.9, "suppress_ids": [1, 40_000]}])
def test_probabilities_reuse_the_memory_of_logits_that_nothing_else_needs(dtype, options):
    logits = mx.tile(varied_logits(50_003, dtype, ["normal", "peaked", "rising"]), (16, 1))
    original = logits.astype(mx.float32) + 0
    expected = mlx_commit.token_probabilities(logits, dtype=dtype, **options)
    copy = logits + 0
    mx.eval(original, expected, copy)
    assert mx.array_equal(logits, original)

    found = mlx_commit.token_probabilities(copy, dtype=dtype, **options)
    del copy
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(found)
    extra = mx.get_peak_memory() - before
    assert mx.array_equal(found, expected)
    # A filter's own kernel may still be reading the logits.
    assert options or extra < 0.02 * logits.nbytes


@pytest.mark.only_on("native", "eager", "gpu")
@pytest.mark.skipif(
    os.environ.get("MLX_COMMIT_TEST_HUGE") != "1", reason="takes 4.4 GB: set MLX_COMMIT_TEST_HUGE=1"
)
def test_rows_past_two_to_the_31_elements():
    rows = varied_logits(LARGE_VOCAB, mx.bfloat16, ["normal", "peaked", "rising"])
    filler = mx.broadcast_to(rows[0], (33 * 256 - 2, LARGE_VOCAB))
    logits = mx.concatenate([filler, rows[1:]]).reshape(33, 256, LARGE_VOCAB)
    key = mx.random.key(0)
    for options in ({}, {"top_k": 1}):
        expected = expected_for(rows, **options)
        whole = token_stats(logits, key=key, **options)
        last = mlx_commit.TokenStats(*(field[-1, -3:] for field in whole))
        assert_describes(last, expected)
        assert_possible(last.sampled_ids, expected)
        assert_describes(token_stats(logits[-1, -3:], key=key, **options), expected)
    column = token_stats(logits[:, -1], key=key)
    assert column.greedy_ids[-2:].tolist() == expected.greedy_ids[::2].tolist()


@pytest.mark.only_on("native", "eager", "simulated", "gpu")
def test_the_suite_notices_a_silent_fallback(backend, monkeypatch):
    monkeypatch.setattr(
        mlx_commit.backends.choice.BACKENDS[backend.name], "launch", lambda *_: None
    )
    with pytest.raises(pytest.fail.Exception, match="fallback served token_stats"):
        token_stats(mx.zeros((8, 8)))

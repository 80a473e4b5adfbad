"""What depends only on shapes and types is built once, and never serves the wrong call."""

import io
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import mlx.core as mx
import pytest

import mlx_commit
from mlx_commit.backends.choice import BACKENDS
from mlx_commit.backends.gpu import METAL, GpuBackend, compiling, plans
from mlx_commit.backends.tracing import traced


class Marker:
    """Among a function's results, it lives as long as the trace."""


def test_a_new_number_is_obeyed_without_building_the_launches_again(simulator):
    logits = mx.array([[0.0, 1.0] * 7])

    def confidence(temperature):
        stats = mlx_commit.token_stats(logits, temperature=temperature, top_p=0.999)
        return stats.greedy_confidence

    mx.eval(confidence(1.0))
    with (
        mock.patch.object(plans, "_launcher", side_effect=AssertionError),
        mock.patch.object(simulator, "sources", None),  # which a call of a kernel adds to
    ):
        for temperature in (0.5, 2.0):
            wanted = mx.softmax(logits / temperature)[0, 1]
            assert mx.allclose(confidence(temperature), wanted, atol=1e-5)


def test_a_trace_does_not_outlive_its_backend(simulator):
    seen = []

    @traced
    def step(p):
        seen.append(mlx_commit.active_backend())
        return mlx_commit.fused_commit_confidence(p, p)

    p = mx.full((2, 9), 0.75)
    mx.eval(step(p))
    simulator.launches.clear()
    mx.eval(step(p))
    with mlx_commit.use_backend("cpu"):
        mx.eval(step(p))
    with BACKENDS["metal"].threadgroups(64):
        step(p)
    assert seen == ["metal", "cpu", "metal"]
    assert simulator.launches[0] == "mlx_commit_commit_confidence"


def test_a_threads_traces_end_before_the_thread_does():
    """Otherwise MLX frees them later, and aborts if Python is exiting by then."""
    markers = weakref.WeakSet()

    def marked(x):
        markers.add(marker := Marker())
        return x, marker

    backend = GpuBackend(METAL, mx.cpu)
    for _ in range(20):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: backend.trace(marked, (), False)(mx.array(0))).result()
            assert len(markers) == 1
        assert not markers


@pytest.fixture
def step(simulator):
    """A traced function with room for four traces, which it counts."""

    @traced
    def step(p, number=0):
        step.alive.add(marker := Marker())
        step.traced.append((len(p), number))
        return mlx_commit.fused_commit_confidence(p, p), marker

    step.alive, step.traced = weakref.WeakSet(), []
    with mock.patch.object(compiling, "_kept", weakref.WeakSet()) as kept:
        step(mx.zeros((1, 9)))
        (first,) = kept  # The launches inside have no trace of their own.
        assert first.size > max(map(len, simulator.sources)) / 2
        with mock.patch.object(compiling, "BUDGET", 4.5 * first.size):
            yield step


def test_the_traces_used_longest_ago_are_freed_and_come_back(step):
    p = mx.full((2, 9), 0.75)
    wanted, _ = step(p)
    for rows in range(3, 12):
        step(mx.zeros((rows, 9)))
        step(mx.zeros((1, 9)))
    assert len(step.alive) == 5  # with the marker above
    assert mx.array_equal(step(p)[0], wanted)
    assert (step.traced.count((1, 0)), step.traced.count((2, 0))) == (1, 2)


def test_one_shape_with_ever_new_numbers_stays_within_the_budget(step):
    for number in range(20):
        step(mx.zeros((1, 9)), number)
        assert len(step.alive) <= 4


def test_threads_and_streams_share_one_budget(step):
    def call():
        with mlx_commit.use_backend("metal"):
            step(mx.zeros((1, 9)))

    with ExitStack() as stack:
        for _ in range(6):
            stack.enter_context(ThreadPoolExecutor(1)).submit(call).result()
        assert len(step.alive) == 4
    for _ in range(6):
        with mx.stream(mx.new_stream(mx.cpu)):
            call()
        assert len(step.alive) <= 4
    assert len(step.traced) == 13


def test_a_launch_has_its_rules_under_a_transform_and_none_in_its_replay(simulator):
    def confidence(p):
        return mlx_commit.fused_commit_confidence(p, p)

    p, graph = mx.linspace(0.1, 0.9, 42).reshape(2, 3, 7), io.StringIO()
    mapped = mx.vmap(confidence)(p)  # The first call, which makes the trace.
    mx.export_to_dot(graph, plain := confidence(p.flatten(0, 1)[:3]))
    assert "CustomKernel" in graph.getvalue() and "CustomTransforms" not in graph.getvalue()
    assert mx.array_equal(mapped[0], plain)

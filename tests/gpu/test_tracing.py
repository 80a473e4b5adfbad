"""What depends only on shapes and types is built once, and never serves the wrong call."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import mlx.core as mx

import mlx_commit
from mlx_commit.backends.choice import BACKENDS
from mlx_commit.backends.gpu import METAL, GpuBackend, plans
from mlx_commit.backends.tracing import traced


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

    class Marker:
        pass

    markers = weakref.WeakSet()

    def marked(x):
        markers.add(marker := Marker())
        return x, marker

    backend = GpuBackend(METAL, mx.cpu)
    for _ in range(20):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: backend.trace(marked, False)(mx.array(0))).result()
            assert len(markers) == 1
        assert not markers

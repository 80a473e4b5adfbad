"""MLX has one default device for all threads, so nothing here may set it."""

import threading
from unittest import mock

import mlx.core as mx
import pytest

import mlx_commit
from mlx_commit.backends.choice import BACKENDS
from mlx_commit.backends.streams import on_stream
from tests.gpu.simulated import simulated_backend
from tests.metal_sim import Simulator, require_simulator


def calls_with_a_stream():
    """Each builds plain MLX ops as well as launches."""

    def proposal():
        return mlx_commit.Proposal(confidence=mx.ones((2, 9)))

    def confidence(p, stream):
        return mlx_commit.fused_commit_confidence(p, p, stream=stream).sum()

    rules = mlx_commit.Threshold() | mlx_commit.TopK(1) & (lambda _, candidates: candidates)
    return [
        lambda stream: mlx_commit.head_stats(mx.ones((1, 300, 4)), mx.ones((9, 4)), stream=stream),
        lambda stream: rules(proposal(), stream=stream),
        lambda stream: mlx_commit.warm_up("token_stats", stream=stream),
        lambda stream: mx.grad(confidence)(mx.full((2, 9), 0.5), stream),
    ]


@pytest.fixture
def unchecked_metal():
    """A backend that has yet to check any kernel, as the automatic choice."""
    require_simulator()
    backend = simulated_backend(Simulator(("fast",)).metal_kernel)
    with mx.stream(mx.cpu), mock.patch.dict(BACKENDS, {"metal": backend}, clear=True):
        yield


@pytest.mark.usefixtures("unchecked_metal")
@pytest.mark.parametrize("name", ["metal", "fallback"])
def test_no_op_and_no_check_sets_the_default_device(name):
    default = mx.default_stream(mx.cpu)
    with (
        mlx_commit.use_backend(name),
        mock.patch.multiple(mx, stream=pytest.fail, set_default_device=pytest.fail),
    ):
        for stream in (mx.cpu, mx.new_stream(mx.cpu), mx.new_thread_local_stream(mx.cpu)):
            mx.eval([call(stream) for call in calls_with_a_stream()])
    assert mx.default_stream(mx.cpu) == default


@pytest.mark.usefixtures("unchecked_metal")
def test_threads_that_make_their_first_calls_together_all_finish():
    calls = [lambda _: mlx_commit.token_stats(mx.ones((2, 9)), top_k=2), *calls_with_a_stream()]
    start, finished = threading.Barrier(len(calls)), []

    def work(call):
        start.wait()
        mx.eval(call(mx.new_stream(mx.cpu)))
        finished.append(call)

    threads = [threading.Thread(target=work, args=[call], daemon=True) for call in calls]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(timeout=120)
    assert len(finished) == len(calls)


def test_a_stream_is_the_default_of_the_calling_thread_alone():
    stream, seen = mx.new_stream(mx.cpu), []
    with on_stream(stream):
        assert mx.default_stream(mx.cpu) == stream
        other = threading.Thread(target=lambda: seen.append(mx.default_stream(mx.cpu)))
        other.start()
        other.join()
    assert stream not in (*seen, mx.default_stream(mx.cpu))

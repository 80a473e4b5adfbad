"""Which backend runs an op."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import mlx.core as mx
import pytest

from mlx_commit import active_backend, available_backends, fused_commit_confidence, use_backend
from mlx_commit.backends.choice import BACKENDS
from tests.conformance.arrays import primitives


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.delenv("MLX_COMMIT_BACKEND", raising=False)
    with mx.stream(mx.cpu):
        yield


def stand_in(monkeypatch, name, device, problem=None):
    monkeypatch.setitem(BACKENDS, name, SimpleNamespace(device=device, unavailable=lambda: problem))


def test_the_cpu_gets_the_native_backend():
    assert active_backend() == "cpu"
    assert {"cpu", "fallback"} <= set(available_backends()) <= {"metal", "cuda", "cpu", "fallback"}


def test_the_choice_follows_the_stream(monkeypatch):
    stand_in(monkeypatch, "metal", mx.gpu, "there is no Metal device.")
    stand_in(monkeypatch, "cuda", mx.gpu)
    assert active_backend(mx.gpu) == active_backend(mx.Device(mx.gpu)) == "cuda"
    for stream in (None, mx.cpu, mx.Device(mx.cpu), mx.new_stream(mx.cpu)):
        assert active_backend(stream) == "cpu"
    with pytest.raises(ValueError, match="stream"):
        active_backend("gpu")


def test_a_backend_that_cannot_run_is_passed_over_unless_it_is_forced(monkeypatch):
    stand_in(monkeypatch, "cpu", mx.cpu, "it was not built.")
    assert active_backend() == "fallback"
    assert "cpu" not in available_backends()
    with pytest.raises(RuntimeError, match=r"cpu .* it was not built"), use_backend("cpu"):
        pass
    monkeypatch.setenv("MLX_COMMIT_BACKEND", "cpu")
    with pytest.raises(RuntimeError, match=r"MLX_COMMIT_BACKEND.* it was not built"):
        fused_commit_confidence(mx.ones(2), mx.ones(2))


def test_an_unknown_name_lists_the_known_ones(monkeypatch):
    with pytest.raises(ValueError, match=r"'tpu'.*fallback"), use_backend("tpu"):
        pass
    monkeypatch.setenv("MLX_COMMIT_BACKEND", "tpu")
    with pytest.raises(ValueError, match=r"MLX_COMMIT_BACKEND.*'tpu'"):
        active_backend()


def test_use_backend_nests_and_outranks_the_environment(monkeypatch):
    monkeypatch.setenv("MLX_COMMIT_BACKEND", "fallback")
    assert active_backend() == "fallback"
    with use_backend("cpu"):
        with pytest.raises(KeyError), use_backend("fallback"):
            assert active_backend() == "fallback"
            raise KeyError
        assert active_backend() == "cpu"
    assert active_backend() == "fallback"
    monkeypatch.setenv("MLX_COMMIT_BACKEND", "")
    assert active_backend() == "cpu"


def test_a_forced_backend_refuses_a_stream_on_another_device():
    with use_backend("cpu"), pytest.raises(ValueError, match="stream"):
        fused_commit_confidence(mx.ones(2), mx.ones(2), stream=mx.gpu)


def test_use_backend_is_per_thread():
    both_inside = threading.Barrier(2, timeout=30)

    def forced(name):
        with use_backend(name):
            both_inside.wait()
            seen = active_backend()
            both_inside.wait()
            return seen

    with use_backend("fallback"), ThreadPoolExecutor(2) as pool:
        assert pool.submit(active_backend, mx.cpu).result() == "cpu"
        assert list(pool.map(forced, ["cpu", "fallback"])) == ["cpu", "fallback"]


def test_a_compiled_function_keeps_the_backend_that_traced_it():
    compiled, x = mx.compile(lambda x: fused_commit_confidence(x, x)), mx.array([0.5, 0.25])
    traced = primitives(compiled(x))
    with use_backend("fallback"):
        assert primitives(compiled(x)) == traced != primitives(fused_commit_confidence(x, x))

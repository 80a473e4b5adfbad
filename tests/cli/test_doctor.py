import json
from unittest import mock

import mlx.core as mx
import pytest

from mlx_commit.backends import cpu, native
from mlx_commit.backends.choice import BACKENDS, ENVIRONMENT_VARIABLE
from mlx_commit.backends.rebuilding import remedy
from mlx_commit.contract import KERNELS
from tests.cli.running import run


@pytest.fixture(autouse=True)
def only_the_cpu(monkeypatch):
    """A fresh native backend, beside a GPU that is absent."""
    monkeypatch.delenv(ENVIRONMENT_VARIABLE, raising=False)
    metal = mock.Mock(device=mx.gpu, unavailable=lambda: "there is no such device.")
    backends = {"metal": metal, "cpu": cpu.CpuBackend()}
    with mock.patch.dict(BACKENDS, backends, clear=True), mx.stream(mx.cpu):
        yield


def test_a_sound_install(capsys):
    findings = run(capsys, "doctor", "--json").json()
    assert findings["ok"] and findings["active_backend"] == "cpu"
    assert findings["versions"]["MLX"] == findings["native"]["built_for_mlx"] == mx.__version__
    assert findings["other_backends"].keys() == {"metal", "fallback"}
    assert findings["native"]["mode"] == "lazy" and findings["native"]["remedy"] is None
    assert findings["self_checks"] == {"cpu": dict.fromkeys(KERNELS)}

    text = run(capsys, "doctor").out
    assert "not metal: there is no such device." in text
    assert f"Native CPU kernels: {cpu.instruction_sets()[0]}" in text
    assert f"cpu: {len(KERNELS)} of {len(KERNELS)} kernels pass" in text


def test_a_wrong_kernel_fails(capsys, monkeypatch):
    launch = BACKENDS["cpu"].launch

    def off_by_one(kernel, *arguments):
        outputs = launch(kernel, *arguments)
        return [outputs[0] + 1] if kernel.name == "prefix_lengths" else outputs

    monkeypatch.setattr(BACKENDS["cpu"], "launch", off_by_one)
    status, out, _ = run(capsys, "doctor")
    assert status == 1
    assert out.count("FAILED") == 1 and "FAILED prefix_lengths" in out


@pytest.mark.filterwarnings("error")
def test_a_stale_primitive_is_explained_once(capsys, monkeypatch):
    monkeypatch.setattr(native, "primitive", lambda: native.Loaded(None, "it is stale."))
    status, out, err = run(capsys, "doctor")
    assert (status, err) == (0, "")
    assert "They run eagerly" in out and "it is stale." in out
    assert out.count(remedy()) == 1


def test_missing_kernels_are_explained(capsys, monkeypatch):
    cpu.instruction_sets()  # It is cached, and must not remember their absence.
    monkeypatch.setattr(native, "simd", lambda: native.Loaded(None, "no compiler."))
    status, out, _ = run(capsys, "doctor")
    assert status == 0
    assert "Active backend: fallback" in out and "not cpu: no compiler." in out
    assert remedy() in out and "none can run" in out


def test_a_forced_backend_is_the_reason_for_the_others(capsys, monkeypatch):
    monkeypatch.setenv(ENVIRONMENT_VARIABLE, "fallback")
    assert ENVIRONMENT_VARIABLE in run(capsys, "doctor", "--json").json()["other_backends"]["cpu"]


@pytest.mark.parametrize("name", ["metal", "tpu"])
def test_a_forced_backend_that_cannot_run_still_gets_a_report(capsys, monkeypatch, name):
    monkeypatch.setenv(ENVIRONMENT_VARIABLE, name)
    status, out, _ = run(capsys, "doctor", "--json")
    findings = json.loads(out)
    assert status == 1 and findings["active_backend"] is None
    assert name in findings["errors"][0] and "cpu" in findings["self_checks"]

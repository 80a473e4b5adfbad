import dataclasses
from unittest import mock

import mlx.core as mx
import pytest

from mlx_commit.backends.choice import BACKENDS
from mlx_commit.backends.gpu import THREADGROUP_SIZES
from mlx_commit.benchmark import survey, timing
from mlx_commit.benchmark.workloads import on_canvas, on_logits
from tests.cli.running import run
from tests.gpu.simulated import simulated_metal

RULE, STATS = on_canvas("Threshold", 1, 256), on_logits("token_stats", 2, 1000)


@pytest.fixture
def bench(capsys, monkeypatch):
    """The command, over small workloads. Compiling them would take most of the time."""
    monkeypatch.setattr(timing, "_BANDWIDTH_BYTES", dict.fromkeys([mx.cpu, mx.gpu], 1 << 20))
    monkeypatch.setattr(mx, "compile", lambda function: function)

    def command(*arguments, workloads=(RULE, STATS)):
        monkeypatch.setattr(survey, "workloads", lambda: workloads)
        return run(capsys, "bench", "--seconds", "0.001", *arguments)

    return command


def test_json(bench):
    report = bench("--json", "--backend", "cpu").json()
    assert (report["backend"], report["device"]["type"]) == ("cpu", "cpu")
    rule, stats = report["results"]
    assert rule["agrees"] and rule["bytes_per_second"] is rule["share_of_bandwidth"] is None
    assert stats["shape"] == [2, 1000] and stats["threadgroup_seconds"] == {}
    # The logits, the key and six outputs.
    assert stats["bytes_per_second"] * stats["seconds"] == pytest.approx(4000 + 8 + 48)
    assert stats["ratio_to_compiled"] == stats["compiled_seconds"] / stats["seconds"]
    bandwidth = report["floors"]["bytes_per_second"]
    assert stats["share_of_bandwidth"] == stats["bytes_per_second"] / bandwidth
    assert stats["peak_bytes"] < 4000 < stats["eager_peak_bytes"]


def test_table_and_plot(bench, tmp_path):
    status, out, _ = bench("--only", "TOKEN_stats", "--plot", tmp_path / "times.svg")
    assert status == 0
    assert "GB/s" in out and "token_stats, 2 x 1000" in out and "Threshold" not in out
    assert "token_stats, 2 x 1000" in (tmp_path / "times.svg").read_text()


def test_a_wrong_answer_fails(bench):
    wrong = dataclasses.replace(RULE, ours=lambda canvas: ~RULE.ours(canvas))
    status, out, err = bench(workloads=[wrong])
    assert status == 1 and "WRONG" in out and str(RULE) in err


def test_an_interrupted_run_keeps_its_rows(bench):
    def interrupt():
        raise KeyboardInterrupt

    status, out, _ = bench(workloads=[RULE, dataclasses.replace(STATS, make_input=interrupt)])
    assert status == 130 and str(RULE) in out


def test_a_gpu_compares_threadgroup_sizes(bench):
    with simulated_metal(["sanitize"]) as simulator:
        backend = BACKENDS["metal"]
        with mock.patch.object(backend, "threadgroups", wraps=backend.threadgroups) as resized:
            status, out, _ = bench("--backend", "metal", workloads=[RULE])
    assert status == 0 and simulator.launches
    assert {call.args[0] for call in resized.call_args_list} == set(THREADGROUP_SIZES)
    assert f"threads per group {' '.join(map(str, THREADGROUP_SIZES))} best" in " ".join(
        out.split()
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--backend", "tpu"], "'tpu' cannot run"),
        (["--only", "nothing"], "Threshold; token_stats"),
        (["--seconds", "nan"], "--seconds"),
        (["--seconds", "0"], "--seconds"),
        (["--plot", "times.txt"], ".png"),
        (["--plot", "no/such/folder/times.png"], "no folder"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(bench, arguments, cause):
    assert cause in bench(*arguments).error()


def test_the_real_workloads_have_names_of_their_own():
    names = [str(workload) for workload in survey.workloads()]
    assert len(set(names)) == len(names) and "commit_step, 1 x 256" in names

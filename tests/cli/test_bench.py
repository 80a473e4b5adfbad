import dataclasses
import re
from unittest import mock

import mlx.core as mx
import pytest

from mlx_commit.backends.choice import BACKENDS
from mlx_commit.backends.gpu import THREADGROUP_SIZES
from mlx_commit.benchmark import survey, timing
from mlx_commit.benchmark.workloads import on_canvas, on_logits
from mlx_commit.cli import doctor
from tests.cli.running import run
from tests.gpu.simulated import simulated_metal

RULE, STATS = on_canvas("EntropyBound", 1, 256), on_logits("token_stats", 2, 1000)


@pytest.fixture
def bench(capsys, monkeypatch):
    """The command, over small workloads. Compiling them would take most of the time."""
    monkeypatch.setattr(timing, "_BANDWIDTH_BYTES", dict.fromkeys([mx.cpu, mx.gpu], 1 << 20))
    monkeypatch.setattr(mx, "compile", lambda function: function)

    def command(*arguments, workloads=(RULE, STATS)):
        monkeypatch.setattr(survey, "workloads", lambda *_: workloads)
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


def test_markdown_names_the_machine_and_its_self_checks(bench):
    status, out, _ = bench("--markdown", "--backend", "cpu")
    assert status == 0 and f"MLX {mx.__version__}" in out
    assert re.search(r"^\| cpu \| (\d+) of \1 \|$", out, re.MULTILINE)
    table = out.strip().split("\n\n")[-1].splitlines()
    assert [line.count("|") for line in table] == [9] * 4
    assert table[-1].startswith("| token_stats, 2 x 1000 |")


def test_markdown_reports_a_failed_self_check_as_text(bench, monkeypatch):
    checks = {"metal": {"commit_step": "<b>a|b</b>\n_c_\x1b", "token_stats": None}}
    monkeypatch.setattr(doctor, "examine", lambda: {"self_checks": checks})
    status, out, _ = bench("--markdown")
    assert status == 1 and "| metal | 1 of 2 |" in out
    assert r"commit_step: \<b\>a\|b\</b\> \_c\_\\x1b" in out


@pytest.mark.parametrize(("each", "rows"), [(0.001, 32), (0.01, 4), (1, 1)])
def test_an_input_shrinks_until_its_baseline_fits(monkeypatch, each, rows):
    monkeypatch.setattr(survey, "workloads", lambda rows: [on_logits("token_stats", rows, 64)])
    monkeypatch.setattr(survey, "seconds_once", lambda _: each)
    assert survey.fitted(0, 0.1).shape == (rows, 64)


def test_rows_past_the_time_limit_are_named_and_not_run(bench, monkeypatch):
    monkeypatch.setattr(survey, "time_limit", lambda *_: 0)
    report = bench("--json").json()
    assert [row["name"] for row in report["results"]] == [RULE.name]
    assert report["skipped"] == [str(STATS)] and str(STATS) in bench().out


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
    with simulated_metal(["race"]) as simulator:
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
        (["--only", "nothing"], "EntropyBound; token_stats"),
        (["--seconds", "nan"], "--seconds"),
        (["--seconds", "0"], "--seconds"),
        (["--json", "--markdown"], "not allowed"),
        (["--whole-step"], "cannot shorten"),
        (["--model", "x", "--only", "step"], "for the ops"),
        (["--model", "x", "--prompt", " "], "--prompt is empty"),
        (["--model", ""], "name is empty"),
        (["--max-tokens", "4"], "need --model"),
        (["--plot", "times.txt"], ".png"),
        (["--plot", "no/such/folder/times.png"], "no folder"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(bench, arguments, cause):
    assert cause in bench(*arguments).error()


def test_the_real_workloads_have_names_of_their_own():
    names = [str(workload) for workload in survey.workloads()]
    assert len(set(names)) == len(names) and "commit_step, 1 x 256" in names

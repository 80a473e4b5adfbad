"""The scripts for a machine with a GPU, rehearsed without one."""

import dataclasses
import os
import subprocess
import sys
from argparse import Namespace
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import pytest

from bench import gpu_loops, gpu_ops, gpu_targets, gpu_visit
from bench.gpu_visit import Job
from mlx_commit import use_backend
from mlx_commit.backends.gpu import METAL
from mlx_commit.benchmark import timing, workloads
from tests.gpu.simulated import simulated_metal


@pytest.fixture(autouse=True)
def small(monkeypatch):
    """Compiling the baselines would take most of the time."""
    monkeypatch.setattr(timing, "_BANDWIDTH_BYTES", dict.fromkeys([mx.cpu, mx.gpu], 1 << 20))
    monkeypatch.setattr(workloads, "mx", SimpleNamespace(**vars(mx) | {"compile": lambda f: f}))


def test_the_kernels_own_targets_run_on_simulated_metal(capsys):
    with simulated_metal(("fast",)) as simulator, use_backend("metal"):

        def make_kernel(name, inputs, outputs, source):
            # The simulator refuses a kernel that leaves its outputs unwritten.
            kernel = simulator.metal_kernel(name, inputs, outputs, "thread_position_in_grid;")
            return lambda **launch: kernel(**launch, init_value=0)

        dialect = dataclasses.replace(METAL, make_kernel=make_kernel)
        with (
            mock.patch.dict(gpu_ops.DIALECTS, metal=dialect),
            mock.patch.object(gpu_ops, "torch_seconds", return_value=1.0),
        ):
            assert gpu_targets.main(["statistics", "steps", "--dry-run"]) == 0
    assert capsys.readouterr().out.count(" dry run\n") == 8
    assert {"empty_step", "mlx_commit_commit_step"} <= set(simulator.launches)


@pytest.mark.parametrize(
    ("section", "lines"),
    [("narrow", 5), ("fallback", 6), ("vocabulary", 7), ("whole-step", 9), ("loops", 10)],
)
def test_a_dry_run_checks_and_reports_every_other_target(capsys, section, lines):
    assert gpu_targets.main([section, "--dry-run"]) == 0
    assert capsys.readouterr().out.count(" dry run\n") == lines


def test_a_wrong_answer_fails_the_run_without_ending_it(capsys, monkeypatch):
    monkeypatch.setattr(gpu_loops.Counter, "causal", lambda self, _, count: self.table[[0] * count])
    assert gpu_targets.main(["loops", "--dry-run"]) == 1
    out = capsys.readouterr().out
    assert out.count("WRONG ANSWER") == 2 and out.count(" dry run\n") == 10


def test_a_missed_target_fails_a_real_run(capsys):
    run = gpu_targets.Run(None, is_dry=False)
    run.report("no target", 0.5)
    run.report("enough", 2, at_least=2)
    assert not run.has_failed
    run.report("too much", 2, at_most=1.5)
    assert run.has_failed
    verdicts = [line.split()[-1] for line in capsys.readouterr().out.splitlines()]
    assert verdicts == ["0.50", "met", "MISSED"]


@pytest.mark.parametrize(("script", "argv"), [(gpu_targets, []), (gpu_visit, ["check"])])
def test_another_backend_is_refused(capsys, script, argv):
    with use_backend("fallback"), pytest.raises(SystemExit):
        script.main(argv)
    assert "not a GPU" in capsys.readouterr().err


def test_the_script_runs_a_stage_from_any_folder(tmp_path):
    file = gpu_visit.CONFORMANCE / "test_probabilities.py"
    command = [gpu_visit.ROOT / "bench/gpu_visit.sh", "check", "--dry-run", "--logs", "logs"]
    done = subprocess.run(
        [*command, "--files", file],
        cwd=tmp_path,
        env=os.environ | {"PYTHON": sys.executable},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    summary = " ".join((tmp_path / "logs/check/summary.log").read_text().split())
    assert "dry run passed doctor" in summary and "passed test_probabilities" in summary


def test_a_stage_outlives_a_failure_and_ends_at_its_deadline(tmp_path):
    scripts = {
        "fails": "exit 1",
        "empty": "exit 5",
        "passes": "echo $MLX_ENABLE_CACHE_THRASHING_CHECK $MLX_PTX_CACHE_DIR",
        "hangs": "echo $MLX_PTX_CACHE_DIR; sleep 600",
        "late": "true",
    }
    jobs = [Job(name, ["sh", "-c", script], {}) for name, script in scripts.items()]
    verdicts = gpu_visit.run_jobs(jobs, tmp_path, at_once=1, seconds=2)
    assert list(verdicts.values()) == ["FAILED", "no tests", "passed", "CUT OFF", "NOT RUN"]
    check, cache = (tmp_path / "passes.log").read_text().split()
    (other_cache,) = (tmp_path / "hangs.log").read_text().split()
    assert check == "0" and cache != other_cache


def test_both_sanitizers_watch_files_that_exist(monkeypatch):
    monkeypatch.setattr(gpu_visit, "find_sanitizer", lambda: "compute-sanitizer")
    jobs = list(gpu_visit.sanitize_jobs(Namespace(files=None, k=None, dry_run=False), "cuda"))
    assert {tuple(job.command[:3]) for job in jobs} == {
        ("compute-sanitizer", "--tool", tool) for tool in ("memcheck", "racecheck")
    }
    assert all(job.command[job.command.index("-k") - 1].is_file() for job in jobs)

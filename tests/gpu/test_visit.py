"""The scripts for a machine with a GPU, rehearsed without one."""

import dataclasses
import os
import subprocess
import sys
from argparse import Namespace
from unittest import mock

import pytest

from bench import gpu_visit, test_statistics, test_steps
from bench.gpu_visit import Job
from bench.run import Run
from bench.targets import TARGETS
from mlx_commit import use_backend
from mlx_commit.backends.gpu import METAL
from tests.gpu.simulated import simulated_metal


def benchmarks(*arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    # Compiling would take most of the time.
    environment = os.environ | {"MLX_DISABLE_COMPILE": "1"}
    return subprocess.run(
        command, cwd=gpu_visit.ROOT, env=environment, capture_output=True, text=True
    )


def test_a_dry_run_reports_every_target_that_only_a_gpu_has():
    done = benchmarks(
        "bench", "--ignore", "bench/test_ops.py", "--dry-run", "-m", "on(device='gpu')"
    )
    assert done.returncode == 0, done.stdout
    only_on_a_gpu = [name for name, x in TARGETS.items() if x.cpu is None and x.gpu is not None]
    missing = [name for name in only_on_a_gpu if name not in done.stdout]
    assert [name for name in missing if "torch" not in name and "empty" not in name] == []


def test_the_gpus_own_targets_run_on_simulated_metal():
    with simulated_metal(("fast",)) as simulator, use_backend("metal"):

        def make_kernel(name, inputs, outputs, source):
            # The simulator refuses a kernel that leaves its outputs unwritten.
            kernel = simulator.metal_kernel(name, inputs, outputs, "thread_position_in_grid;")
            return lambda **launch: kernel(**launch, init_value=0)

        run, dialect = (
            Run("metal", is_dry=True),
            dataclasses.replace(METAL, make_kernel=make_kernel),
        )
        with mock.patch.dict(test_steps.DIALECTS, metal=dialect):
            test_steps.test_against_an_empty_kernel(run, 1)
        test_statistics.test_memory(run)
    assert [figure.target for figure in run.figures] == ["<= 1.5x", "<= 2%"]
    assert {"empty_step", "mlx_commit_commit_step"} <= set(simulator.launches)


def test_a_figure_is_held_to_the_limit_of_its_device():
    run = Run("cpu", is_dry=False)
    for measured in (150, 149):
        run.judge("token_stats, 32 x 262144: faster than compiled", measured)
    run.judge("ten times the size: time", 13)
    run.judge("commit_step: time over an empty kernel", 99)
    assert [figure.verdict for figure in run.figures] == ["met", "MISSED", "MISSED", ""]


def test_another_backend_is_refused(capsys):
    with use_backend("fallback"), pytest.raises(SystemExit):
        gpu_visit.main(["check"])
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

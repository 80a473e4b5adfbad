"""The three stages of a visit to a machine with a GPU. Each ends within ten minutes.

check runs the self-checks and the conformance suite, time measures the targets, and sanitize runs
conformance tests under CUDA's compute-sanitizer. A job that fails does not stop the others.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

import mlx_commit
from mlx_commit.benchmark import machine

ROOT = Path(__file__).resolve().parents[1]
CONFORMANCE = ROOT / "tests/conformance"
# Each file of benchmarks. That of `test_ops.py` has no targets, and would take the whole stage.
SECTIONS = {
    file.stem.removeprefix("test_").replace("_", "-"): file
    for file in sorted(ROOT.glob("bench/test_*.py"))
    if file.name != "test_ops.py"
}
# A file for each family of kernels. Under a sanitizer the whole suite would take too long.
SANITIZED = "commit_step drafts drop_in embedding filters layouts logprobs probabilities rules"
STAGE_SECONDS = 570
MOST_AT_ONCE = 16
NO_TESTS_SELECTED = 5  # pytest's exit status
QUIET = "-q", "--tb=short", "-p", "no:cacheprovider"
ENVIRONMENT = {
    "MLX_ENABLE_CACHE_THRASHING_CHECK": "0",  # Tests make more graphs than MLX allows a process.
    "PYTHONUNBUFFERED": "1",  # A job that is cut off still leaves its log.
}
# MLX's cache of buffers would hide an overrun.
UNCACHED_PYTEST = (
    "import sys, mlx.core, pytest; mlx.core.set_cache_limit(0); sys.exit(pytest.main())"
)


class Job(NamedTuple):
    name: str
    command: list
    environment: dict


def pytest_arguments(file, backend, selection):
    ours = f"{backend} and not metal-sim and not cpu-served"
    selection = f"{ours} and ({selection})" if selection else ours
    return [file, "-k", selection, "--maxfail=8", *QUIET]


def check_jobs(args, backend):
    yield Job("doctor", [sys.executable, "-m", "mlx_commit", "doctor"], {})
    environment = {"OPENBLAS_NUM_THREADS": "1", "MLX_COMMIT_TEST_HUGE": str(int(not args.dry_run))}
    for file in args.files or sorted(CONFORMANCE.glob("test_*.py")):
        command = [sys.executable, "-m", "pytest", *pytest_arguments(file, backend, args.k)]
        yield Job(file.stem, command, environment)


def time_jobs(args, _):
    for section in args.sections or SECTIONS:
        command = [sys.executable, "-m", "pytest", SECTIONS[section], *QUIET, "--fail-on-miss"]
        yield Job(section, [*command, "--dry-run"] if args.dry_run else command, {})


def sanitize_jobs(args, backend):
    environment = {"OPENBLAS_NUM_THREADS": "1", "MLX_USE_CUDA_GRAPHS": "0"}
    for tool in ("memcheck", "racecheck"):
        watcher = [find_sanitizer(), "--tool", tool, "--error-exitcode", "1"]
        watcher += ["--report-api-errors", "no", "--kernel-name", "kns=mlx_commit"]
        for file in args.files or [CONFORMANCE / f"test_{x}.py" for x in SANITIZED.split()]:
            tests = [
                sys.executable,
                "-c",
                UNCACHED_PYTEST,
                *pytest_arguments(file, backend, args.k),
            ]
            yield Job(
                f"{tool}-{file.stem}", tests if args.dry_run else watcher + tests, environment
            )


STAGES = {"check": check_jobs, "time": time_jobs, "sanitize": sanitize_jobs}


def find_sanitizer():
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def run_jobs(jobs, logs, at_once, seconds):
    """Each job's verdict by its name. Whatever still runs after `seconds` is killed."""
    deadline = time.monotonic() + seconds
    verdicts = {job.name: "NOT RUN" for job in jobs}
    waiting, running = deque(jobs), {}
    with tempfile.TemporaryDirectory() as caches:
        try:
            while (waiting or running) and time.monotonic() < deadline:
                while waiting and len(running) < at_once:
                    job = waiting.popleft()
                    running[job.name] = start(job, logs, Path(caches, job.name))
                    verdicts[job.name] = "CUT OFF"
                time.sleep(0.05)
                for name, process in list(running.items()):
                    if (status := process.poll()) is not None:
                        known = {0: "passed", NO_TESTS_SELECTED: "no tests"}
                        verdicts[name] = known.get(status, "FAILED")
                        del running[name]
        finally:
            for process in running.values():
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    return verdicts


def start(job, logs, cache):
    # MLX's cache of compiled kernels is not safe to share between processes.
    environment = os.environ | ENVIRONMENT | job.environment | {"MLX_PTX_CACHE_DIR": str(cache)}
    with (logs / f"{job.name}.log").open("w") as log:
        return subprocess.Popen(
            job.command, cwd=ROOT, env=environment, stdout=log, stderr=log, process_group=0
        )


def existing_file(text):
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {text}")
    return Path(text).resolve()


def main(argv=None):
    parser = argparse.ArgumentParser("bench/gpu_visit.sh", description=__doc__)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("--logs", type=Path, default=ROOT / "build/gpu-visit", metavar="FOLDER")
    parser.add_argument("--files", nargs="+", type=existing_file, help="only these test files")
    parser.add_argument("-k", metavar="EXPRESSION", help="only these tests, as in pytest")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, help="only these targets")
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="rehearse on the active backend, with tiny timings and no sanitizer",
    )
    args = parser.parse_args(argv)
    backend = mlx_commit.active_backend()
    if not args.dry_run:
        if backend not in ("metal", "cuda"):
            parser.error(f"the active backend is {backend}, not a GPU. Run `mlx-commit doctor`.")
        if args.stage == "sanitize" and not (backend == "cuda" and find_sanitizer()):
            parser.error("sanitize needs CUDA, and compute-sanitizer on PATH or in CUDA_HOME/bin")

    logs = args.logs / args.stage
    logs.mkdir(parents=True, exist_ok=True)
    jobs = list(STAGES[args.stage](args, backend))
    title = f"{machine.summary()}; backend {backend}{'; dry run' if args.dry_run else ''}"
    print(f"{title}\nRunning {len(jobs)} jobs, with logs in {logs}", flush=True)
    # Every process compiles its kernels anew, so test files run side by side. Timings run alone.
    at_once = 1 if args.stage == "time" else min(os.cpu_count(), MOST_AT_ONCE)
    verdicts = run_jobs(jobs, logs, at_once, STAGE_SECONDS)

    summary = []
    for name, verdict in verdicts.items():
        lines = [] if verdict == "NOT RUN" else read_lines(logs / f"{name}.log")
        shown = lines if args.stage == "time" else lines[-1:]
        summary += [f"{verdict:<9} {name}", *(f"    {line}" for line in shown)]
    (logs / "summary.log").write_text("\n".join([title, *summary, ""]))
    print(*summary, sep="\n")
    found = set(verdicts.values())
    return 0 if "passed" in found and found <= {"passed", "no tests"} else 1


def read_lines(log):
    return log.read_text(errors="replace").strip().splitlines()


if __name__ == "__main__":
    # The jobs have process groups of their own, so they must be stopped on the way out.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    sys.exit(main())

"""Runs the benchmarks on the active backend, and closes with the table of their targets."""

import mlx.core as mx
import pytest

from bench.run import Run
from mlx_commit import active_backend
from mlx_commit.benchmark import machine
from mlx_commit.benchmark.timing import on_backend, seconds_once

SECONDS = 0.2
MAX_ROUNDS = 2000
FIGURES = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--dry-run", action="store_true", help="rehearse with tiny inputs")
    parser.addoption("--fail-on-miss", action="store_true", help="a missed target fails the run")


def pytest_configure(config):
    config.stash[FIGURES] = []


@pytest.fixture
def timed(request):
    """Add a pytest-benchmark row for a call that returns lazy arrays. A slow call runs once."""

    def add(call, seconds=None, group=None):
        benchmark = request.getfixturevalue("benchmark")
        benchmark.group = group or request.path.stem
        rounds = min(max(int(SECONDS / (seconds or seconds_once(call))), 1), MAX_ROUNDS)
        benchmark.pedantic(lambda: mx.eval(call()), rounds=rounds)

    return add


@pytest.fixture
def run(request, timed):
    name = active_backend()
    if name == "fallback":
        pytest.skip("no fused backend can run here; see `mlx-commit doctor`")
    run = Run(name, request.config.getoption("--dry-run"), timed)
    only = request.node.get_closest_marker("on")
    if only and only.kwargs["device"] != run.device and not run.is_dry:
        pytest.skip(f"it has a target only on a {only.kwargs['device']}")
    if run.is_dry and request.node.get_closest_marker("models"):
        pytest.skip("a dry run loads no model")
    # Forced, so that a kernel which fails its check raises, and the fallback is not timed instead.
    with on_backend(name):
        yield run
    request.config.stash[FIGURES] += run.figures
    mx.clear_cache()


def pytest_sessionfinish(session):
    missed = any(figure.verdict == "MISSED" for figure in session.config.stash[FIGURES])
    if missed and session.config.getoption("--fail-on-miss"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_update_json(config, output_json):
    output_json["targets"] = [figure._asdict() for figure in config.stash[FIGURES]]


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if not (figures := config.stash[FIGURES]):
        return
    terminalreporter.section("speed targets")
    terminalreporter.line(f"{machine.summary()}; backend {active_backend()}")
    rows = [(x.work, f"{x.measured:.2f}{x.unit}", x.target, x.verdict) for x in figures]
    width = max(len(row[0]) for row in rows)
    for work, measured, target, verdict in [("work", "measured", "target", ""), *rows]:
        line = f"{work:<{width}}  {measured:>12}  {target:>9}  {verdict}"
        terminalreporter.line(line.rstrip(), red=verdict == "MISSED")
    verdicts = [x.verdict for x in figures if x.verdict]
    terminalreporter.line(f"{verdicts.count('met')} of {len(verdicts)} targets met")

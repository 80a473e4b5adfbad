"""Fixtures for timing, and the table of targets that closes a run."""

import mlx.core as mx
import pytest

from mlx_commit import available_backends
from mlx_commit.benchmark import machine
from mlx_commit.benchmark.timing import on_backend, seconds_once

SECONDS = 0.2
MAX_ROUNDS = 2000
TARGETS = pytest.StashKey[list]()


def pytest_configure(config):
    config.addinivalue_line("markers", "target: measures a ratio for the table of speed targets")
    config.stash[TARGETS] = []


@pytest.fixture
def native():
    if "cpu" not in available_backends():
        pytest.skip("the native CPU backend is not built; run `mlx-commit doctor`")
    with on_backend("cpu"):
        yield


@pytest.fixture
def timed(benchmark):
    """Add a pytest-benchmark row for a call that returns lazy arrays. A slow call runs once."""

    def run(call, group):
        benchmark.group = group
        rounds = min(max(int(SECONDS / seconds_once(call)), 1), MAX_ROUNDS)
        benchmark.pedantic(lambda: mx.eval(call()), rounds=rounds)

    return run


@pytest.fixture
def target(request):
    """Add a ratio to the closing table. A miss is reported, not failed: machines differ."""

    def record(work, ratio, *, at_least=None, at_most=None, unit="x"):
        goal = verdict = ""
        if at_least is not None:
            goal, verdict = f">= {at_least:g}{unit}", "met" if ratio >= at_least else "MISSED"
        elif at_most is not None:
            goal, verdict = f"<= {at_most:g}{unit}", "met" if ratio <= at_most else "MISSED"
        request.config.stash[TARGETS].append((work, f"{ratio:.2f}{unit}", goal, verdict))

    return record


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if not (rows := config.stash[TARGETS]):
        return
    terminalreporter.section("speed targets")
    terminalreporter.line(machine.summary())
    width = max(len(row[0]) for row in rows)
    for work, ratio, goal, verdict in [("work", "measured", "target", ""), *rows]:
        line = f"{work:<{width}}  {ratio:>9}  {goal:>8}  {verdict}"
        terminalreporter.line(line.rstrip(), red=verdict == "MISSED")
    verdicts = [row[3] for row in rows if row[3]]
    terminalreporter.line(f"{verdicts.count('met')} of {len(verdicts)} targets met")

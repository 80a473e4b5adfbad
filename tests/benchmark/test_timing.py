"""On a clock that the calls themselves advance, so nothing here depends on speed."""

from collections import Counter
from types import SimpleNamespace

import mlx.core as mx
import pytest

from mlx_commit.benchmark import timing


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, order=[])
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def taking(name, seconds, first=None):
        def call():
            clock.now += seconds if name in clock.order else first or seconds
            clock.order.append(name)

        return call

    clock.taking = taking
    return clock


def test_calls_take_turns_and_the_first_run_does_not_count(clock):
    calls = {"a": clock.taking("a", 0.25, first=100), "b": clock.taking("b", 0.5)}
    assert timing.median_seconds(calls, 1) == {"a": 0.25, "b": 0.5}
    assert clock.order == ["a", "b"] * 6


def test_a_slow_call_runs_once(clock):
    calls = {"slow": clock.taking("slow", 8), "fast": clock.taking("fast", 2**-10)}
    assert timing.median_seconds(calls, 1, warm_up=False) == {"slow": 8, "fast": 2**-10}
    runs = Counter(clock.order)
    assert runs["slow"] == 1 and runs["fast"] > 1000


def test_peak_memory_counts_what_the_call_allocates():
    held = mx.arange(1 << 20)
    mx.eval(held)
    assert held.nbytes <= timing.peak_bytes(lambda: (held + 1).sum()) < 1.1 * held.nbytes
    assert timing.peak_bytes(held.sum) < 0.1 * held.nbytes

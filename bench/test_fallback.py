"""Pure MLX against the eager baseline, on every row of `mlx-commit bench`."""

import pytest

from bench.answers import checked_calls
from mlx_commit.benchmark import survey
from mlx_commit.benchmark.timing import median_seconds, on_backend, peak_bytes

LIMIT = 1.25


@pytest.mark.target
@pytest.mark.parametrize("workload", survey.workloads(), ids=str)
def test_fallback(target, workload):
    with on_backend("fallback"):
        calls = checked_calls(workload, "ours", "eager")
        seconds = median_seconds(calls)
        # A peak depends on how far the thread that allocates runs ahead, so take the worst of two.
        peaks = {name: max(peak_bytes(call), peak_bytes(call)) for name, call in calls.items()}
    for figure, measured in (("time", seconds), ("peak memory", peaks)):
        ratio = measured["ours"] / measured["eager"]
        target(f"fallback, {workload}: {figure} over eager", ratio, at_most=LIMIT)

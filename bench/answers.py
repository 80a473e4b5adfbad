"""Nothing is timed before its answer has been checked."""

from mlx_commit.benchmark.workloads import arrays_in

# Rows of logits are independent, and the baseline takes seconds on a few hundred of them.
CHECKED_ROWS = 8


def checked_calls(workload, *names):
    """These of the workload's calls, once each has given the eager baseline's answer."""
    data = workload.make_input()
    rows = (slice(None), slice(-CHECKED_ROWS, None)) if workload.reads_logits else slice(None)
    expected = workload.plain((data[0][rows], data[1]) if workload.reads_logits else data)
    calls = {name: call for name, call in workload.calls(data).items() if name in names}
    for name, call in calls.items():
        answer = [array[rows] for array in arrays_in(call())]
        assert workload.agree(answer, expected), f"{workload}: {name} differs from the baseline"
    return calls

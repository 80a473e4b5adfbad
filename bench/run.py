"""What every benchmark measures with. `conftest.py` gives each a `Run`."""

from typing import NamedTuple

from bench.targets import TARGETS
from mlx_commit import use_backend
from mlx_commit.backends.choice import BACKENDS
from mlx_commit.backends.gpu import GpuBackend
from mlx_commit.benchmark.timing import median_seconds
from mlx_commit.benchmark.workloads import arrays_in

# Rows of logits are independent, and the baseline takes seconds and gigabytes on a few hundred.
CHECKED_ROWS = 8


class Figure(NamedTuple):
    work: str
    measured: float
    unit: str
    target: str = ""
    verdict: str = ""


class Run:
    """A dry run takes tiny inputs through the same steps, to check them. It measures nothing."""

    def __init__(self, backend, is_dry, add_row=None):
        self.backend = BACKENDS.get(backend)
        self.device = "gpu" if isinstance(self.backend, GpuBackend) else "cpu"
        self.is_dry = is_dry
        self.figures = []
        self._add_row = None if is_dry else add_row

    def shape(self, rows, vocab):
        return (min(rows, 8), vocab // 256) if self.is_dry else (rows, vocab)

    def seconds(self, calls, each=0.3, warm_up=True):
        """The median time of each call, by name. They take turns, for about `each` seconds."""
        seconds = median_seconds(calls, 0.001 if self.is_dry else each, warm_up=warm_up)
        if self._add_row:  # pytest-benchmark keeps one row for a test, to compare between runs.
            self._add_row(next(iter(calls.values())), next(iter(seconds.values())))
            self._add_row = None
        return seconds

    def ratio(self, call, other, each=0.3):
        """Of two calls that have run before."""
        seconds = self.seconds({"call": call, "other": other}, each, warm_up=False)
        return seconds["call"] / seconds["other"]

    def judge(self, name, measured, case=""):
        """Hold a figure to its row of `TARGETS`."""
        target = TARGETS[name]
        work, limit = f"{name} ({case})" if case else name, getattr(target, self.device)
        if limit is None:
            return self.note(work, measured, target.unit)
        met = measured >= limit if target.bound == ">=" else measured <= limit
        verdict = "dry run" if self.is_dry else "met" if met else "MISSED"
        goal = f"{target.bound} {limit:g}{target.unit}"
        self.figures.append(Figure(work, measured, target.unit, goal, verdict))

    def judge_against_plain_mlx(self, workload):
        """For a call that gives a GPU little to spread, where plain MLX could win."""
        seconds = self.seconds(checked_calls(workload, "ours", "eager", "compiled"))
        speedup = min(seconds["eager"], seconds["compiled"]) / seconds["ours"]
        self.judge("a narrow launch: faster than plain MLX at its best", speedup, str(workload))

    def note(self, work, measured, unit="x"):
        """Report a figure that has no target."""
        self.figures.append(Figure(work, measured, unit))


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


def ours(workload):
    return checked_calls(workload, "ours")["ours"]


def in_pure_mlx(call):
    with use_backend("fallback"):
        return call()

"""The short run of `mlx-commit bench`: the workloads that tell most about a machine."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_commit.backends.choice import BACKENDS
from mlx_commit.backends.gpu import THREADGROUP_SIZES, GpuBackend
from mlx_commit.benchmark import vocabulary
from mlx_commit.benchmark.timing import Call, median_seconds, peak_bytes, seconds_once
from mlx_commit.benchmark.workloads import Workload, arrays_in, on_canvas, on_logits

_POSITIONS = 32
_COMPILING_SECONDS = 10


@dataclass(frozen=True)
class Measurement:
    name: str
    shape: tuple[int, int]
    agrees: bool  # with the eager baseline, at every threadgroup size
    seconds: float
    eager_seconds: float
    compiled_seconds: float
    peak_bytes: int
    eager_peak_bytes: int
    # Of logits read and results written. A canvas is too small for the memory to matter.
    bytes_per_second: float | None
    threadgroup_seconds: dict[int, float]

    @property
    def label(self) -> str:
        return f"{self.name}, {self.shape[0]} x {self.shape[1]}"


def workloads(positions: int = _POSITIONS) -> list[Workload]:
    """For the default device. On a CPU the baselines would take minutes over a full canvas."""
    wide = partial(on_logits, rows=positions, vocab=262144)
    chosen = [
        on_canvas("drop-in ops chained", 1, 256),
        on_canvas("commit_step", 1, 256),
        on_canvas("commit_step", 2 * positions, 256),
        on_canvas("commit_step", 8 * positions, 1024),
        on_canvas("EntropyBound", 1, 256),
        *(wide("token_stats", vocab=vocab) for vocab in (131072, 157184, 262144)),
        *(wide("token_stats", variant=variant) for variant in ("softcap", "all filters")),
        *map(wide, ("token_probabilities", "top_two_margin", "top_tokens", "token_logprobs")),
        wide("token_stats", variant="request"),
        # Narrower than a real table, which would take 3 GB.
        vocabulary.embedding(positions, 262144, 64),
        vocabulary.head(16 * positions, 16384, 64),
    ]
    if mx.default_device().type == mx.gpu:
        chosen += [wide("token_stats", rows=8 * positions, variant=x) for x in ("", "softcap")]
    return chosen


def fitted(place: int, seconds: float) -> Workload:
    """`workloads()[place]`, halved until its eager baseline should run twice in `seconds`."""
    smallest, positions = workloads(1)[place], _POSITIONS
    baseline = partial(smallest.plain, smallest.make_input())
    each = min(seconds_once(baseline) for _ in range(2))
    while positions > 1 and 2 * positions * each > seconds:
        positions //= 2
    return workloads(positions)[place]


def time_limit(rows: int, backend: str, seconds: float) -> float:
    """How long a run of so many rows may take, with their inputs, checks and compilation."""
    contenders = 3 + len(THREADGROUP_SIZES) * isinstance(BACKENDS.get(backend), GpuBackend)
    return _COMPILING_SECONDS + rows * (contenders + 2) * seconds


def measure(workload: Workload, backend: str, seconds: float) -> Measurement:
    """Check, then time, under `on_backend(backend)`. Each contender gets about `seconds`."""
    data = workload.make_input()
    calls = workload.calls(data)
    by_size = _by_threadgroup_size(backend, calls["ours"])
    expected = calls["eager"]()
    agrees = all(workload.agree(call(), expected) for call in (calls["ours"], *by_size.values()))
    del expected

    peaks = peak_bytes(calls["ours"]), peak_bytes(calls["eager"])
    mx.eval(calls["compiled"]())
    times = median_seconds(calls, seconds, warm_up=False, patience=1)
    traffic = sum(array.nbytes for array in arrays_in([data, calls["ours"]()]))
    return Measurement(
        workload.name,
        workload.shape,
        agrees,
        times["ours"],
        times["eager"],
        times["compiled"],
        *peaks,
        traffic / times["ours"] if workload.reads_logits else None,
        median_seconds(by_size, seconds, patience=1),
    )


def _by_threadgroup_size(name: str, call: Call) -> dict[int, Call]:
    backend = BACKENDS.get(name)
    if not isinstance(backend, GpuBackend):
        return {}

    def sized(size: int) -> Any:
        with backend.threadgroups(size):
            return call()

    return {size: partial(sized, size) for size in THREADGROUP_SIZES}

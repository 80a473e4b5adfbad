"""Time, memory and the floors that a kernel cannot beat."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import mlx.core as mx

from mlx_commit import use_backend
from mlx_commit.backends import cpu
from mlx_commit.backends.choice import BACKENDS

# Builds some work and returns its lazy arrays, in any tree.
Call: TypeAlias = Callable[[], Any]
Name = TypeVar("Name")

_TURNS = 5
_BANDWIDTH_BYTES = {mx.cpu: 128 << 20, mx.gpu: 512 << 20}


@contextmanager
def on_backend(name: str) -> Iterator[None]:
    """Force a backend, and put plain MLX ops on its device so that a baseline runs there too."""
    with use_backend(name):
        device = mx.Device(BACKENDS[name].device) if name in BACKENDS else mx.default_device()
        with mx.stream(device):
            yield


def seconds_once(call: Call) -> float:
    """Building the graph, evaluating it and freeing it all count, as they do for a user."""
    start = time.perf_counter()
    mx.eval(call())
    return time.perf_counter() - start


def median_seconds(
    calls: Mapping[Name, Call], seconds: float = 0.3, *, warm_up: bool = True, patience: float = 4
) -> dict[Name, float]:
    """Give each call about `seconds`, in turns, so that drift in the machine hits all alike.

    A slow call runs at least once, and gets no new turn after `patience` times `seconds`. Leave out
    `warm_up` if they have just run.
    """
    if warm_up:
        for call in calls.values():
            mx.eval(call())
    samples: dict[Name, list[float]] = defaultdict(list)
    for _ in range(_TURNS):
        for name, call in calls.items():
            if sum(samples[name]) > patience * seconds:
                continue
            end = time.perf_counter() + seconds / _TURNS
            samples[name].append(seconds_once(call))
            while time.perf_counter() < end:
                samples[name].append(seconds_once(call))
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_bytes(call: Call) -> int:
    """The most that MLX's allocator held during a call, beyond what it held before."""
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(call())
    return max(mx.get_peak_memory() - before, 0)


def trivial_op() -> Call:
    """The floor for small inputs: one primitive on one element."""
    one = mx.ones(1)
    mx.eval(one)
    return lambda: -one


def single_read(array: mx.array) -> Call:
    """The floor for large inputs on a CPU: one thread reads them once, with SIMD loads."""
    return lambda: cpu.read_once(array)


def bandwidth(seconds: float) -> tuple[float, str]:
    """Bytes per second on the default device, and how they were measured."""
    device = mx.default_device().type
    size = _BANDWIDTH_BYTES[device]
    array = mx.contiguous(mx.ones(size // 4))
    mx.eval(array)
    # MLX's own CPU ops may be scalar, and would understate what the memory can do.
    if device == mx.cpu and not BACKENDS["cpu"].unavailable():
        moved, call, method = size, single_read(array), f"one thread reading {size >> 20} MiB"
    else:
        moved, call, method = 2 * size, lambda: -array, f"a copy of {size >> 20} MiB"
    return moved / median_seconds({method: call}, seconds)[method], method

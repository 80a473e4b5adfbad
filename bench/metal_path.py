"""Python's time to build work for Metal, measured without a GPU.

MLX lets a Metal kernel be called on any machine while a function is being exported, as long as
nothing is evaluated. The arrays that the work reads must be made beforehand.
"""

import dataclasses
import io
import re
import statistics
import time
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import mlx.core as mx

from mlx_commit import use_backend
from mlx_commit.backends import selfcheck
from mlx_commit.backends.choice import BACKENDS
from mlx_commit.backends.gpu import METAL, GpuBackend
from mlx_commit.benchmark.workloads import arrays_in


def _make_kernel(**declaration):
    kernel = mx.fast.metal_kernel(**declaration)
    return lambda *, stream, **launch: kernel(**launch, stream=mx.gpu)


@contextmanager
def metal_path():
    """Give the Metal backend the real `mx.fast.metal_kernel`, and no first-use check."""
    dialect = dataclasses.replace(METAL, is_available=lambda: True, make_kernel=_make_kernel)
    with (
        mx.stream(mx.cpu),
        mock.patch.dict(BACKENDS, metal=GpuBackend(dialect, mx.cpu)),
        mock.patch.object(selfcheck, "find_fault", return_value=None),
        mock.patch.object(mx, "async_eval", lambda *_: None),
    ):
        yield


def while_exporting(work):
    """Run `work` where this thread may call a Metal kernel."""

    def exported(x):
        work()
        return x

    with use_backend("metal"):
        mx.export_function(lambda record: None, exported, mx.array(0))


def build_seconds(calls, rounds=100, turns=15):
    """The median of this thread's processor time to build and free each call's graph, by name."""
    samples = {name: [] for name in calls}

    def work():
        for _ in range(turns):
            for name, call in calls.items():
                start = time.thread_time()
                for _ in range(rounds):
                    call()
                samples[name].append((time.thread_time() - start) / rounds)

    with metal_path():
        while_exporting(work)
    return {name: statistics.median(times) for name, times in samples.items()}


def graph_nodes(call):
    """How often each primitive occurs in a call's graph. Our launches are "CustomKernel"."""
    dot = io.StringIO()  # Unlike an export, it can name contiguous and compiled primitives.
    # A kernel's rules launch nothing.
    with metal_path(), mock.patch.object(mx, "custom_function", _WithoutRules):
        while_exporting(lambda: mx.export_to_dot(dot, *arrays_in(call())))
    return Counter(re.findall(r'label ?="(\w+)', dot.getvalue()))


class _WithoutRules:
    def __init__(self, function):
        self.function = function
        self.vmap = self.vjp = self.jvp = lambda rule: None

    def __call__(self, *arguments):
        return self.function(*arguments)

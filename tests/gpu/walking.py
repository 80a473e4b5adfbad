"""What a kernel's first-use check walks of the files under `kernels/`."""

import functools
import itertools
import re
from collections import Counter
from typing import NamedTuple

import mlx.core as mx

from mlx_commit.backends import selfcheck
from mlx_commit.backends.gpu.sources import KERNEL_FOLDER
from mlx_commit.contract import KERNELS
from mlx_commit.contract.logits import Scaling
from tests.gpu.simulated import simulated_backend
from tests.metal_sim import CountingSimulator, require_simulator

FUNCTION = re.compile(r"^MC_FUNCTION .*?(\w+)\(", re.MULTILINE)
ON_LOGITS = [name for name, kernel in KERNELS.items() if issubclass(kernel.settings, Scaling)]


class Step(NamedTuple):
    file: str
    line: int
    column: int
    code: str
    outcome: str

    @property
    def function(self):
        """The name of the function that it is in, or None in a body."""
        earlier = "\n".join(_lines(KERNEL_FOLDER / self.file)[: self.line])
        return [None, *FUNCTION.findall(earlier)][-1]

    def __str__(self):
        return f"{self.file}: {self.code} [{self.outcome}]"


@functools.cache
def walked(variant):
    """For each launch of the variant by its kernel's name, how often each step is taken."""
    require_simulator()
    with CountingSimulator() as simulator, mx.stream(mx.cpu):
        backend = simulated_backend(simulator.metal_kernel)
        # Forced, so it raises if the check fails. The launch itself is never evaluated.
        backend.launch(variant.kernel, *next(selfcheck.probes(variant)), mx.cpu, True)
        kernels = {name.removeprefix("mlx_commit_"): Counter() for name in simulator.launches}
        for source in simulator.sources:
            (name,) = (name for name in kernels if f"custom_kernel_mlx_commit_{name}_" in source)
            origins = _origins(source)
            for step, count in simulator.counts(source).items():
                if step.line in origins:
                    kernels[name][Step(*origins[step.line], *step[1:])] += count
    return kernels


def _origins(source):
    """The file and line that each line of a generated source came from, if any."""
    origins = {}
    for path in KERNEL_FOLDER.rglob("*.h"):
        file = path.relative_to(KERNEL_FOLDER).as_posix()
        for numbers, text in _passages(path):
            if (start := source.find(f"\n{text}\n")) >= 0:
                first = source.count("\n", 0, start) + 2
                origins |= {line: (file, number) for line, number in enumerate(numbers, first)}
    return origins


@functools.cache
def _lines(path):
    return [line.partition("//")[0].strip() for line in path.read_text().splitlines()]


@functools.cache
def _passages(path):
    """The code between a file's includes, which the loader keeps together, and its line numbers."""
    lines = [(number, code) for number, code in enumerate(_lines(path), 1) if code]
    runs = itertools.groupby(lines, lambda line: line[1].startswith("#include"))
    pairs = (zip(*run, strict=True) for is_include, run in runs if not is_include)
    return [(numbers, "\n".join(codes)) for numbers, codes in pairs]

"""The SIMD kernels in ``csrc/``: as lazy primitives, or eagerly when those cannot be loaded."""

import atexit
import os
import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import Structure
from functools import cache, cached_property
from typing import Any

import mlx.core as mx

from . import native, transforms
from .contract import KERNELS, Inputs, Kernel, Layout, StreamOrDevice
from .replay import check_replay
from .streams import on_stream

THREADS_VARIABLE = "MLX_COMMIT_THREADS"

# In the order of Type in csrc/kernel.h.
TYPES = (
    *(mx.bool_, mx.uint8, mx.uint16, mx.uint32, mx.uint64),
    *(mx.int8, mx.int16, mx.int32, mx.int64),
    *(mx.float16, mx.bfloat16, mx.float32, mx.float64),
)

_MOST_PLANS = 1024

_forced_instruction_set: str | None = None
_plans: dict[Hashable, Any] = {}
# nanobind reports objects that outlive the interpreter as leaks.
atexit.register(_plans.clear)


@cache
def instruction_sets() -> tuple[str, ...]:
    """Those that were built and that this processor runs, widest first."""
    module = native.simd().module
    return tuple(module.instruction_sets()) if module else ()


@contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    """Use narrower instructions than the best, on all threads, to test or to time them."""
    global _forced_instruction_set
    if name not in instruction_sets():
        raise ValueError(f"Cannot run {name!r} here. Choose from: {', '.join(instruction_sets())}.")
    outer, _forced_instruction_set = _forced_instruction_set, name
    try:
        yield
    finally:
        _forced_instruction_set = outer


@cache
def max_threads() -> int:
    """``MLX_COMMIT_THREADS``, or else the processors that this process may use."""
    if text := os.environ.get(THREADS_VARIABLE):
        if not text.isdecimal() or not 1 <= int(text) <= 4096:
            raise ValueError(f"{THREADS_VARIABLE} must be a number from 1 to 4096, not {text!r}.")
        return int(text)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def read_once(array: mx.array) -> None:
    """Read an evaluated, contiguous array on the calling thread: the floor for any kernel."""
    if not array.size or not memoryview(_buffer(array)[0]).c_contiguous:
        raise ValueError("[read_once] The array must be contiguous and not empty.")
    sink = memoryview(bytearray(4)).cast("I"), TYPES.index(mx.uint32)
    _simd().run(_find("read_once", _forced_instruction_set), b"", 1, [_buffer(array)], [sink])


class CpuBackend:
    device = mx.cpu

    def __init__(self, lazy: bool = True) -> None:
        self._lazy = lazy

    def unavailable(self) -> str | None:
        return native.simd().problem

    def launch(
        self,
        kernel: Kernel,
        inputs: Inputs,
        settings: Structure,
        stream: StreamOrDevice,
        forced: bool,
    ) -> Sequence[mx.array] | None:
        if self._primitive is None:
            return self._launch_now(kernel, inputs, settings, stream)
        return _launch_lazily(self._primitive, kernel, inputs, settings, stream)

    @cached_property
    def _primitive(self) -> Any:
        if not self._lazy:
            return None
        module, problem = native.primitive()
        if module is None:
            warnings.warn(
                f"mlx_commit cannot use its lazy CPU primitive: {problem} The SIMD kernels will "
                "run eagerly, and pure MLX will serve under mx.compile, mx.vmap and mx.grad. "
                + native.remedy(),
                RuntimeWarning,
                stacklevel=1,
            )
            return None
        module.set_rules(_Rules)
        return module

    def _launch_now(
        self, kernel: Kernel, inputs: Inputs, settings: Structure, stream: StreamOrDevice
    ) -> list[mx.array] | None:
        if any(x is not None and x.dtype not in TYPES for x in inputs):
            return None
        try:
            # Unlike mx.eval, this refuses a traced array under every transform, gradients too.
            mx.async_eval([mx.stop_gradient(x, stream=stream) for x in inputs if x is not None])
        except ValueError as error:
            if "transformation" not in str(error):
                raise
            return None
        return self.compute(kernel, inputs, settings, stream)

    def compute(
        self, kernel: Kernel, inputs: Inputs, settings: Structure, stream: StreamOrDevice
    ) -> list[mx.array]:
        """Run a kernel over the arrays' own memory."""
        outputs = _allocate(kernel.layout(inputs, settings), stream)
        _simd().run(
            _find(kernel.name, _forced_instruction_set),
            bytes(settings),
            max_threads(),
            [None if x is None else _buffer(x) for x in inputs],
            [_buffer(x) for x in outputs],
        )
        return outputs


def _simd() -> Any:
    module, problem = native.simd()
    if module is None:
        raise RuntimeError(f"The cpu backend cannot run: {problem}")
    return module


@cache
def _find(name: str, instruction_set: str | None) -> object:
    return _simd().find_kernel(name, instruction_set or instruction_sets()[0])


def _buffer(array: mx.array) -> tuple[Any, int]:
    # The buffer protocol has no bfloat16. A view of the same width shares the memory.
    exported = array.view(mx.uint16, stream=mx.cpu) if array.dtype == mx.bfloat16 else array
    return exported, TYPES.index(array.dtype)


def _allocate(layout: Layout, stream: StreamOrDevice) -> list[mx.array]:
    outputs = [mx.zeros(shape, dtype, stream=stream) for shape, dtype in zip(*layout, strict=True)]
    mx.eval(outputs)
    return outputs


def _launch_lazily(
    primitive: Any, kernel: Kernel, inputs: Inputs, settings: Structure, stream: StreamOrDevice
) -> list[mx.array]:
    inputs = tuple(inputs)
    key = kernel, bytes(settings), primitive.signature(inputs), _forced_instruction_set
    if (plan := _plans.get(key)) is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        function = _find(kernel.name, _forced_instruction_set)
        layout = kernel.layout(inputs, settings)
        plan = _plans[key] = primitive.Plan(function, key[1], max_threads(), inputs, *layout)
    outputs: list[mx.array] = plan(inputs, None if stream is mx.cpu else stream)
    return outputs


class _Rules:
    """What the primitive calls when MLX transforms it."""

    def __init__(self, name: str, settings: bytes, stream: mx.Stream) -> None:
        self.kernel = KERNELS[name]
        self.settings = self.kernel.settings.from_buffer_copy(settings)
        self.stream = stream

    def _launch(self, inputs: Inputs) -> list[mx.array]:
        module = native.primitive().module
        return _launch_lazily(module, self.kernel, inputs, self.settings, self.stream)

    def vmap(self, inputs: Inputs, axes: Sequence[int | None]) -> list[mx.array]:
        with on_stream(self.stream):
            return transforms.vmap(self._launch, self.kernel, inputs, axes)

    def vjp(self, inputs: Inputs, outputs: Inputs, cotangents: Inputs) -> list[mx.array | None]:
        with on_stream(self.stream):
            return transforms.vjp(self.kernel, self.settings, inputs, outputs, cotangents)

    def jvp(self, inputs: Inputs, tangents: Inputs) -> list[mx.array]:
        with on_stream(self.stream):
            return transforms.jvp(self._launch, self.kernel, self.settings, inputs, tangents)

    def output_shapes(self, inputs: Inputs) -> Sequence[tuple[int, ...]]:
        check_replay(self.kernel, inputs, self.settings)
        return self.kernel.layout(inputs, self.settings)[0]

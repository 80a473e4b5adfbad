"""The SIMD kernels in ``csrc/``: as lazy primitives, or eagerly when those cannot be loaded."""

import atexit
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import Structure
from functools import cache, cached_property, lru_cache
from typing import Any

import mlx.core as mx

from ..contract import KERNELS
from ..contract.schema import Kernel, Operands, Results, Shape
from . import native, transforms
from .rebuilding import remedy
from .signatures import TYPES, signature, specs
from .streams import StreamOrDevice, on_stream

THREADS_VARIABLE = "MLX_COMMIT_THREADS"

_forced_instruction_set: str | None = None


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


def after_queued_work(x: mx.array) -> mx.array:
    """``x``, but evaluation goes no further until the CPU has done all that came before it.

    MLX allocates an op's output when it queues the op, and may be a hundred ops ahead. Beside a
    GPU, the work waited for might not have been submitted yet, so nothing waits there.
    """
    module = native.primitive().module
    if module is None or mx.is_available(mx.Device(mx.gpu)):
        return x
    waited: mx.array = module.after_queued_work(x)
    return waited


def twin(x: mx.array, stream: StreamOrDevice) -> mx.array:
    """``x`` as a second result: ``mx.vmap`` garbles an array that is returned twice.

    That takes an op, which is spared where ``x`` is known not to be traced.
    """
    module = native.primitive().module
    if module is None or module.is_traced(x):
        return mx.stop_gradient(x, stream=stream)
    return x.__copy__()


class CpuBackend:
    device = mx.cpu

    def __init__(self, lazy: bool = True) -> None:
        self._lazy = lazy

    def unavailable(self) -> str | None:
        return native.simd().problem

    def launch(
        self,
        kernel: Kernel,
        operands: Operands,
        settings: Structure,
        stream: StreamOrDevice,
        forced: bool,
    ) -> Results | None:
        if self._is_lazy:
            return _launch_lazily(kernel, operands, settings, stream)
        return self._launch_now(kernel, operands, settings, stream)

    @cached_property
    def _is_lazy(self) -> bool:
        if not self._lazy:
            return False
        module, problem = native.primitive()
        if module is None:
            warnings.warn(
                f"mlx_commit cannot use its lazy CPU primitive: {problem} The SIMD kernels will "
                "run eagerly, and pure MLX will serve under mx.compile, mx.vmap and mx.grad. "
                + remedy(),
                RuntimeWarning,
                stacklevel=1,
            )
            return False
        module.set_rules(_Rules)
        return True

    def _launch_now(
        self, kernel: Kernel, operands: Operands, settings: Structure, stream: StreamOrDevice
    ) -> Results | None:
        arrays = [x for x in operands if x is not None]
        if any(x.dtype == mx.complex64 for x in arrays):
            return None
        try:
            # Unlike mx.eval, this refuses a traced array under every transform, gradients too.
            mx.async_eval([mx.stop_gradient(x, stream=stream) for x in arrays])
        except ValueError as error:
            if "transformation" not in str(error):
                raise
            return None
        return kernel.Results._make(self.compute(kernel, operands, settings, stream))

    def compute(
        self, kernel: Kernel, operands: Operands, settings: Structure, stream: StreamOrDevice
    ) -> list[mx.array]:
        """Run a kernel over the arrays' own memory."""
        outputs = [mx.zeros(*spec, stream=stream) for spec in kernel.layout(operands, settings)]
        mx.eval(outputs)
        _simd().run(
            _find(kernel.name, _forced_instruction_set),
            bytes(settings),
            max_threads(),
            [None if x is None else _buffer(x) for x in operands],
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


def _launch_lazily(
    kernel: Kernel, operands: Operands, settings: Structure, stream: StreamOrDevice
) -> Results:
    plan = _plan(kernel, bytes(settings), signature(operands), _forced_instruction_set)
    return plan(operands, None if stream is mx.cpu else stream)


@lru_cache(maxsize=1024)
def _plan(kernel: Kernel, record: bytes, operands: bytes, instruction_set: str | None) -> Any:
    given = specs(kernel, operands)
    if any(spec.dtype == mx.complex64 for _, spec in kernel.present(given)):
        raise ValueError("[mlx_commit] Arrays must be real, not complex.")
    layout = kernel.layout(given, kernel.settings.from_buffer_copy(record))
    primitive: Any = native.primitive().module
    function, present = _find(kernel.name, instruction_set), [x is not None for x in given]
    return primitive.Plan(function, record, max_threads(), present, layout, kernel.Results)


# nanobind reports objects that outlive the interpreter as leaks.
atexit.register(_plan.cache_clear)


class _Rules:
    """What the primitive calls when MLX transforms it."""

    def __init__(self, name: str, record: bytes, stream: mx.Stream, arrays: Sequence[Any]) -> None:
        self.kernel = KERNELS[name]
        self.settings = self.kernel.settings.from_buffer_copy(record)
        self.stream = stream
        self.operands = self.kernel.Operands._make(arrays)

    def _launch(self, kernel: Kernel, operands: Operands) -> Results:
        return _launch_lazily(kernel, operands, self.settings, self.stream)

    def vmap(self, axes: Sequence[int | None]) -> list[mx.array]:
        with on_stream(self.stream):
            return transforms.vmap(self._launch, self.kernel, self.operands, axes)

    def vjp(self, outputs: Sequence[mx.array], cotangents: Sequence[mx.array]) -> Operands:
        with on_stream(self.stream):
            return transforms.vjp(
                self._launch, self.kernel, self.settings, self.operands, outputs, cotangents
            )

    def jvp(self, tangents: Sequence[mx.array | None]) -> list[mx.array]:
        with on_stream(self.stream):
            return transforms.jvp(self._launch, self.kernel, self.settings, self.operands, tangents)

    def output_shapes(self) -> list[Shape]:
        return transforms.replayed_shapes(self.kernel, self.settings, self.operands)

"""A GPU backend: it checks each kernel variant on first use, and gives launches their rules."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import Structure
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from typing import Any, TypeAlias

import mlx.core as mx

from ...contract.schema import Kernel, Operands, Results, Shape
from .. import fallback, selfcheck, transforms
from ..selfcheck import Variant, variant_of
from ..signatures import signature, specs
from ..streams import StreamOrDevice, on_stream
from .compiling import Compiled, CompiledWithRules
from .dialects import Dialect
from .plans import Stage, Target, as_words, is_supported, make_plan, stages_of
from .sources import kernel_source

THREADGROUP_SIZES = (64, 128, 256)

Arrays: TypeAlias = Sequence[mx.array]


@dataclass(frozen=True)
class _NamedStream:
    """Equal streams do not hash alike, but their names do."""

    name: str
    stream: StreamOrDevice = field(compare=False)


class GpuBackend:
    def __init__(self, dialect: Dialect, device: mx.DeviceType = mx.gpu) -> None:
        self.device = device
        self._dialect = dialect
        self._group_size = max(THREADGROUP_SIZES)
        self._launcher = lru_cache(maxsize=1024)(self._make_launcher)
        self._plan = lru_cache(maxsize=1024)(self._make_plan)
        self._trace = lru_cache(maxsize=1024)(lambda function, *_: Compiled(function))
        self._fault = cache(self._find_fault)
        self._warned: set[Kernel] = set()
        self._checking = threading.RLock()

    def unavailable(self) -> str | None:
        if self._dialect.is_available():
            return None
        return f"this MLX has no {self._dialect.name} device."

    @contextmanager
    def threadgroups(self, size: int) -> Iterator[None]:
        """Build launches with threadgroups of at most ``size`` threads, to compare their speed."""
        if size not in THREADGROUP_SIZES:
            raise ValueError(f"[threadgroups] size must be one of {THREADGROUP_SIZES}, not {size}.")
        outer, self._group_size = self._group_size, size
        try:
            yield
        finally:
            self._group_size = outer

    def launch(
        self,
        kernel: Kernel,
        operands: Operands,
        settings: Structure,
        stream: StreamOrDevice,
        forced: bool,
    ) -> Results | None:
        where = None if stream is self.device else _NamedStream(repr(stream), stream)
        launcher = self._launcher(
            kernel, bytes(settings), signature(operands), self._group_size, where, forced
        )
        if launcher is None:
            return None
        plan, words = launcher
        return kernel.Results._make(plan(words, *[x for x in operands if x is not None]))

    def trace(self, function: Callable[..., Any], shape: Shape, forced: bool) -> Compiled:
        """`function` under ``mx.compile``, for this backend alone.

        Its traces for one `shape` are kept and dropped together, apart from those for others.
        """
        return self._trace(function, shape, self._group_size, forced)

    def _make_launcher(
        self,
        kernel: Kernel,
        record: bytes,
        encoded: bytes,
        group_size: int,
        where: _NamedStream | None,
        forced: bool,
    ) -> tuple[CompiledWithRules, mx.array] | None:
        """The plan and the words of the settings, or None if the fallback must serve."""
        given, settings = specs(kernel, encoded), kernel.settings.from_buffer_copy(record)
        if not is_supported(kernel, given, settings):
            return None
        variant = variant_of(kernel, given, settings)
        if not self._is_sound(variant, group_size, forced):
            return None
        stages = stages_of(kernel, given, settings)
        plan = self._plan(variant, given, stages, group_size, where, forced)
        return plan, self._words(settings)

    def _make_plan(
        self,
        variant: Variant,
        given: Operands,
        stages: tuple[Stage, ...],
        group_size: int,
        where: _NamedStream | None,
        forced: bool,
    ) -> CompiledWithRules:
        """The launches, as a function of the settings' words and the operands that are present."""
        kernel, stream = variant.kernel, where.stream if where else self.device
        plan = make_plan(Target(self._dialect, group_size, stream), variant, given, stages)

        # MLX misnumbers the axes of a custom function that is given None among its arrays.
        def spread(values: Sequence[Any]) -> Operands:
            remaining = iter(values[1:])
            return kernel.Operands._make(None if x is None else next(remaining) for x in given)

        def settings(arrays: Arrays) -> Structure:
            words: Any = arrays[0]
            return kernel.settings.from_buffer_copy(words)

        def relaunch(settings: Structure, kernel: Kernel, operands: Operands) -> Results:
            results = self.launch(kernel, operands, settings, stream, forced)
            return results or fallback.launch(kernel, operands, settings, stream)

        def vmap(arrays: Arrays, axes: Sequence[int | None]) -> tuple[Arrays, list[int]]:
            launch = partial(relaunch, settings(arrays))
            with on_stream(stream):
                outputs = transforms.vmap(launch, kernel, spread(arrays), spread(axes))
            return outputs, [0] * len(outputs)

        def vjp(arrays: Arrays, cotangents: Arrays, outputs: Arrays) -> Arrays:
            record = settings(arrays)
            with on_stream(stream):
                pulled = transforms.vjp(
                    partial(relaunch, record), kernel, record, spread(arrays), outputs, cotangents
                )
                return [mx.zeros_like(arrays[0]), *(x for x in pulled if x is not None)]

        def jvp(arrays: Arrays, tangents: Arrays) -> Arrays:
            record = settings(arrays)
            with on_stream(stream):
                return transforms.jvp(
                    partial(relaunch, record), kernel, record, spread(arrays), spread(tangents)
                )

        def function(arrays: Arrays) -> Arrays:
            return plan(spread(arrays), arrays[0])

        with_rules: Any = mx.custom_function(function)
        with_rules.vmap(vmap)
        with_rules.vjp(vjp)
        with_rules.jvp(jvp)
        sources = [kernel_source(stage.kernel, self._dialect.prelude) for stage in stages]
        return CompiledWithRules(function, with_rules, sum(len(x) + len(y) for x, y in sources))

    def _words(self, settings: Structure) -> mx.array:
        return as_words(self._dialect, memoryview(bytes(settings)).cast("I"))

    def _find_fault(self, variant: Variant, group_size: int) -> str | None:
        kernel, target = variant.kernel, Target(self._dialect, group_size, self.device)

        def launch(operands: Operands, settings: Structure) -> Results:
            given = specs(kernel, signature(operands))
            plan = make_plan(target, variant, given, stages_of(kernel, given, settings))
            return kernel.Results(*plan(operands, self._words(settings)))

        return selfcheck.find_fault(launch, variant, selfcheck.native_answer)

    def _is_sound(self, variant: Variant, group_size: int, forced: bool) -> bool:
        """Whether a variant passed its check. If not, raise when forced, or else warn once."""
        kernel = variant.kernel
        with self._checking:
            fault = self._fault(variant, group_size)
            if fault is None:
                return True
            failure = f"The {self._dialect.name} kernel {kernel.name} failed its first-use check"
            if forced:
                raise RuntimeError(f"[mlx_commit] {failure}: {fault}")
            if kernel not in self._warned:
                self._warned.add(kernel)
                message = f"[mlx_commit] {failure}, so pure MLX serves instead: {fault}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        return False

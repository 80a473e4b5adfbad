"""A GPU backend: it checks each kernel variant on first use, and gives launches their rules."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import Structure
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, TypeAlias

import mlx.core as mx

from ...contract.schema import Kernel, Operands, Results
from .. import fallback, selfcheck, transforms
from ..selfcheck import Variant, variant_of
from ..signatures import signature, specs
from ..streams import StreamOrDevice
from .dialects import Dialect
from .plans import Target, is_supported, make_plan

THREADGROUP_SIZES = (64, 128, 256)

Arrays: TypeAlias = Sequence[mx.array]
# From the operands that are present to the outputs.
Launcher: TypeAlias = Callable[[Arrays], Arrays]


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
        return kernel.Results._make(launcher([x for x in operands if x is not None]))

    def _make_launcher(
        self,
        kernel: Kernel,
        record: bytes,
        encoded: bytes,
        group_size: int,
        where: _NamedStream | None,
        forced: bool,
    ) -> Launcher | None:
        """None if the fallback must serve."""
        given, settings = specs(kernel, encoded), kernel.settings.from_buffer_copy(record)
        if not is_supported(kernel, given, settings):
            return None
        variant = variant_of(kernel, given, settings)
        if not self._is_sound(variant, group_size, forced):
            return None
        stream = where.stream if where else self.device
        plan = make_plan(Target(self._dialect, group_size, stream), variant, given, settings)

        # MLX misnumbers the axes of a custom function that is given None among its arrays.
        def spread(values: Sequence[Any]) -> Operands:
            remaining = iter(values)
            return kernel.Operands._make(None if x is None else next(remaining) for x in given)

        def relaunch(operands: Operands) -> Results:
            results = self.launch(kernel, operands, settings, stream, forced)
            return results or fallback.launch(kernel, operands, settings, stream)

        def vmap(arrays: Arrays, axes: Sequence[int | None]) -> tuple[Arrays, list[int]]:
            outputs = transforms.vmap(relaunch, kernel, spread(arrays), spread(axes))
            return outputs, [0] * len(outputs)

        def vjp(arrays: Arrays, cotangents: Arrays, outputs: Arrays) -> Arrays:
            pulled = transforms.vjp(kernel, settings, spread(arrays), outputs, cotangents)
            return [x for x in pulled if x is not None]

        def jvp(arrays: Arrays, tangents: Arrays) -> Arrays:
            return transforms.jvp(relaunch, kernel, settings, spread(arrays), spread(tangents))

        function: Any = mx.custom_function(lambda arrays: plan(spread(arrays)))
        function.vmap(vmap)
        function.vjp(vjp)
        function.jvp(jvp)
        launcher: Launcher = function
        return launcher

    def _find_fault(self, variant: Variant, group_size: int) -> str | None:
        target = Target(self._dialect, group_size, self.device)

        def launch(operands: Operands, settings: Structure) -> Results:
            return variant.kernel.Results(*make_plan(target, variant, operands, settings)(operands))

        return selfcheck.find_fault(launch, variant)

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

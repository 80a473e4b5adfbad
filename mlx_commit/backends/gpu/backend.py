"""A GPU backend: it checks each kernel variant on first use, and keeps its launchers."""

import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import Structure
from typing import Any, TypeAlias

import mlx.core as mx

from .. import fallback, selfcheck, transforms
from ..contract import Inputs, Kernel, StreamOrDevice
from ..native import signature
from ..probes import Variant, variant_of
from .dialects import Dialect
from .plans import is_supported, make_plan

THREADGROUP_SIZES = (64, 128, 256)
_MOST_LAUNCHERS = 1024

# From the inputs that are present to the outputs, or to None if the fallback must serve.
Launcher: TypeAlias = Callable[[list[mx.array]], Sequence[mx.array] | None]


class GpuBackend:
    def __init__(self, dialect: Dialect, device: mx.DeviceType = mx.gpu) -> None:
        self.device = device
        self._dialect = dialect
        self._group_size = max(THREADGROUP_SIZES)
        self._launchers: dict[Hashable, Launcher] = {}
        self._faults: dict[tuple[Variant, int], str | None] = {}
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
        inputs: Inputs,
        settings: Structure,
        stream: StreamOrDevice,
        forced: bool,
    ) -> Sequence[mx.array] | None:
        group_size = self._group_size
        # Equal streams do not hash alike.
        where = stream if stream is self.device else repr(stream)
        key = kernel, bytes(settings), group_size, where, forced, signature(tuple(inputs))
        launcher = self._launchers.get(key)
        if launcher is None:
            # The caller may go on to change its settings.
            settings = kernel.settings.from_buffer_copy(settings)
            launcher = self._launcher(kernel, inputs, settings, group_size, stream, forced)
            if len(self._launchers) >= _MOST_LAUNCHERS:
                self._launchers.clear()
            self._launchers[key] = launcher
        return launcher([x for x in inputs if x is not None])

    def _launcher(
        self,
        kernel: Kernel,
        inputs: Inputs,
        settings: Structure,
        group_size: int,
        stream: StreamOrDevice,
        forced: bool,
    ) -> Launcher:
        if not is_supported(kernel, inputs) or not self._is_sound(
            variant_of(kernel, inputs, settings), group_size, forced
        ):
            return lambda _: None
        plan = make_plan(self._dialect, kernel, inputs, settings, group_size, stream)
        present = [x is not None for x in inputs]

        # MLX misnumbers the axes of a custom function that is given None among its arrays.
        def spread(values: Sequence[Any]) -> list[Any]:
            remaining = iter(values)
            return [next(remaining) if is_present else None for is_present in present]

        def relaunch(arrays: Inputs) -> Sequence[mx.array]:
            outputs = self.launch(kernel, arrays, settings, stream, forced)
            return outputs or fallback.launch(kernel, arrays, settings, stream)

        def vmap(arrays: Inputs, axes: Sequence[int | None]) -> tuple[list[mx.array], list[int]]:
            outputs = transforms.vmap(relaunch, kernel, spread(arrays), spread(axes))
            return outputs, [0] * len(outputs)

        def vjp(arrays: Inputs, cotangents: Inputs, outputs: Inputs) -> list[mx.array | None]:
            return transforms.vjp(kernel, settings, spread(arrays), outputs, cotangents)

        def jvp(arrays: Inputs, tangents: Inputs) -> list[mx.array]:
            return transforms.jvp(relaunch, kernel, settings, spread(arrays), spread(tangents))

        function: Any = mx.custom_function(lambda arrays: plan(spread(arrays)))
        function.vmap(vmap)
        function.vjp(vjp)
        function.jvp(jvp)
        launcher: Launcher = function
        return launcher

    def _is_sound(self, variant: Variant, group_size: int, forced: bool) -> bool:
        """Whether a variant passed its check. If not, raise when forced, or else warn once."""
        kernel = variant.kernel

        def launch(inputs: Inputs, settings: Structure) -> Sequence[mx.array]:
            plan = make_plan(self._dialect, kernel, inputs, settings, group_size, self.device)
            return plan(inputs)

        with self._checking:
            if (variant, group_size) not in self._faults:
                self._faults[variant, group_size] = selfcheck.find_fault(launch, variant)
            fault = self._faults[variant, group_size]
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

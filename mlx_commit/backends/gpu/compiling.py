"""Replaying launches with ``mx.compile``, so that Python builds them only once.

MLX keeps a trace for each signature until the compiled function dies, and each launch in a trace
holds a copy of its source. So traces are weighed, and the functions used longest ago are dropped.
"""

import ctypes
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from operator import attrgetter
from typing import Any, TypeAlias
from weakref import WeakSet

import mlx.core as mx

Function: TypeAlias = Callable[..., Any]

BUDGET = 80 << 20  # bytes, for the traces of all threads together
_KEPT_SHARE = 0.9  # of the budget, once that is spent, so that traces are seldom dropped
_GRAPH_BYTES = 16 << 10  # what each function in a trace adds beside its sources, roughly


@dataclass(eq=False)
class _Traces:
    """What one thread has traced of one function."""

    compiled: Function | None = None
    size: int = 0
    last_used: int = 0


class _ThisThread(threading.local):
    traced_bytes: int | None = None  # in the outermost call of a `Compiled`, while that lasts
    on_stand_ins = False


_thread = _ThisThread()
_clock = count()
_kept: WeakSet[_Traces] = WeakSet()
_keeping = threading.RLock()
# glibc has a heap for each thread, and would keep what one has freed from all the others.
_trim_heaps = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)


class Compiled(threading.local):
    """``mx.compile``, once for each thread, and again after its traces have been dropped.

    MLX keeps traces by thread and by the function's address, and drops them on one thread only.
    One that is left behind may serve a later function, or abort the process as its thread ends.
    """

    def __init__(self, function: Function, source_bytes: int = 0) -> None:
        self._build = partial(_weighed, function, source_bytes + _GRAPH_BYTES)
        self._traces = _Traces()

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if _thread.traced_bytes is not None:  # It becomes part of the outer function's trace.
            return self._build(*arguments, **keywords)
        traces = self._traces
        traces.last_used, _thread.traced_bytes = next(_clock), 0
        try:
            if (compiled := traces.compiled) is None:
                compiled = traces.compiled = self._compile(arguments)
            return compiled(*arguments, **keywords)
        finally:
            added, _thread.traced_bytes = _thread.traced_bytes, None
            if added:
                _keep(traces, added)

    def _compile(self, arguments: Sequence[Any]) -> Function:
        return mx.compile(partial(self._build))  # An address that no earlier trace can still have.


class CompiledWithRules(Compiled):
    """The same, of a function of one signature, whose rules for transforms are in `with_rules`.

    The rules would double the graph, so the trace is made without them, on stand-ins that no
    transform can reach. MLX does not replay it for arrays that are being transformed, or on another
    stream, but runs the Python again. Those calls get the rules.
    """

    def __init__(self, plain: Function, with_rules: Function, source_bytes: int) -> None:
        def function(*arrays: mx.array) -> Any:
            return (plain if _thread.on_stand_ins else with_rules)(list(arrays))

        super().__init__(function, source_bytes)

    def _compile(self, arguments: Sequence[mx.array]) -> Function:
        compiled = super()._compile(arguments)
        _thread.on_stand_ins = True
        try:
            compiled(*(mx.zeros(x.shape, x.dtype) for x in arguments))
        finally:
            _thread.on_stand_ins = False
        return compiled


def _weighed(function: Function, size: int, /, *arguments: Any, **keywords: Any) -> Any:
    """Under a caller's transform MLX keeps nothing, so the weight may be too high, but not low."""
    _thread.traced_bytes = (_thread.traced_bytes or 0) + size
    return function(*arguments, **keywords)


def _keep(traces: _Traces, added: int) -> None:
    with _keeping:
        traces.size += added
        _kept.add(traces)
        if (total := sum(each.size for each in _kept)) <= BUDGET:
            return
        for oldest in sorted(_kept, key=attrgetter("last_used")):
            _kept.remove(oldest)
            total -= oldest.size
            oldest.compiled, oldest.size = None, 0
            if total <= _KEPT_SHARE * BUDGET:
                break
    _trim_heaps(0)

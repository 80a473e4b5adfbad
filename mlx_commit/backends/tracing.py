"""Building a whole step once, on the backends where Python's time to build it counts."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar

import mlx.core as mx

from ..contract.schema import Shape
from .choice import BACKENDS, choose
from .gpu import GpuBackend

Decorated = TypeVar("Decorated", bound=Callable[..., Any])


def traced(function: Decorated) -> Decorated:
    """Run `function` under ``mx.compile`` on a GPU backend, with a trace for each backend.

    It must be pure, with its random keys among its arguments. A Python number among them selects a
    trace, so whatever varies must be an array. On a CPU it runs as it is, since ``mx.compile``
    would call a C++ compiler there.
    """

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        name, forced = choose(None)
        backend = BACKENDS.get(name)
        if not isinstance(backend, GpuBackend):
            return function(*arguments, **keywords)
        shape = _first_shape(arguments)
        return backend.trace(function, shape, forced)(*arguments, **keywords)

    return call  # type: ignore[return-value]


def _first_shape(arguments: Sequence[Any]) -> Shape:
    for x in arguments:
        if isinstance(x, mx.array):
            return x.shape
    return ()

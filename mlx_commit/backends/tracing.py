"""Building a whole step once, on the backends where Python's time to build it counts."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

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
        if isinstance(backend, GpuBackend):
            return backend.trace(function, forced)(*arguments, **keywords)
        return function(*arguments, **keywords)

    return call  # type: ignore[return-value]

"""Replaying launches with ``mx.compile``, so that Python builds them only once."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx

from ...contract.schema import Spec


class Compiled(threading.local):
    """``mx.compile``, once for each thread.

    MLX keeps traces by thread and by the function's address, and drops them on one thread only.
    One that is left behind may serve a later function, or abort the process as its thread ends.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.call = mx.compile(partial(function))


class CompiledWithRules(threading.local):
    """The same, of a function whose rules for MLX's transforms are in `with_rules`.

    The rules would double the graph, so the trace is made without them, on stand-ins. After that,
    MLX runs the Python only for arrays that are being transformed, or to trace for another stream.
    """

    def __init__(
        self, function: Callable[..., Any], with_rules: Callable[..., Any], inputs: Sequence[Spec]
    ) -> None:
        chosen = function
        self.call = mx.compile(lambda *arrays: chosen(list(arrays)))
        self.call(*(mx.zeros(*spec) for spec in inputs))
        chosen = with_rules

"""What a pass gives to its convolutions and gated delta updates, which no cache is told."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
from mlx.nn.layers.convolution import Conv1d
from mlx_lm.models import gated_delta


@dataclass
class DeltaUpdate:
    """One layer's part in a pass. Each input has its tokens on axis 1."""

    function: Callable[..., tuple[mx.array, mx.array]]
    inputs: tuple[mx.array, ...]
    before: mx.array | None
    mask: mx.array | None
    after: mx.array
    convolved: list[mx.array]
    """The input of each convolution since the last update: its old state, then the new tokens."""


@dataclass
class _Recording:
    updates: list[DeltaUpdate] = field(default_factory=list)
    convolved: list[mx.array] = field(default_factory=list)


_current: ContextVar[_Recording | None] = ContextVar("recording", default=None)


def _watch_convolution(convolve: Callable[..., mx.array]) -> Callable[..., mx.array]:
    def watched(module: Conv1d, x: mx.array) -> mx.array:
        if recording := _current.get():
            recording.convolved.append(x)
        return convolve(module, x)

    return watched


def _watch_update(update: Callable[..., Any]) -> Callable[..., Any]:
    def watched(*arguments: Any, **options: Any) -> Any:
        output, after = update(*arguments, **options)
        if (recording := _current.get()) and len(arguments) == 7 and not options:
            *inputs, before, mask = arguments
            convolved, recording.convolved = recording.convolved, []
            recording.updates.append(
                DeltaUpdate(update, tuple(inputs), before, mask, after, convolved)
            )
        return output, after

    return watched


class _Watchers:
    """They are in place while any thread records, and pass every other thread's calls through."""

    _PLACES = (
        (Conv1d, "__call__", _watch_convolution),
        (gated_delta, "gated_delta_ops", _watch_update),
        (gated_delta, "gated_delta_kernel", _watch_update),
    )

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._originals: list[tuple[Any, str, Any]] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._originals = [(at, name, getattr(at, name)) for at, name, _ in self._PLACES]
                for at, name, watch in self._PLACES:
                    setattr(at, name, watch(getattr(at, name)))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for at, name, original in self._originals:
                    setattr(at, name, original)


_watchers = _Watchers()


@contextmanager
def recording() -> Iterator[list[DeltaUpdate]]:
    """Collect the updates that this thread makes."""
    record = _Recording()
    token = _current.set(record)
    try:
        with _watchers:
            yield record.updates
    finally:
        _current.reset(token)

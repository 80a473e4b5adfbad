"""Building plain MLX ops on a given stream."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

import mlx.core as mx

StreamOrDevice: TypeAlias = "mx.Stream | mx.ThreadLocalStream | mx.Device | mx.DeviceType | None"

_switching = threading.RLock()


@contextmanager
def on_stream(stream: StreamOrDevice) -> Iterator[None]:
    """``mx.stream``, one thread at a time.

    MLX has one default device for all threads. If two switched it at once, the later one would
    put back the other's device, and leave it the default for good.
    """
    if stream is None:
        yield
        return
    with _switching, mx.stream(stream):
        yield

"""Building plain MLX ops on a given stream."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

import mlx.core as mx

StreamOrDevice: TypeAlias = "mx.Stream | mx.ThreadLocalStream | mx.Device | mx.DeviceType | None"


@contextmanager
def on_stream(stream: StreamOrDevice) -> Iterator[None]:
    """Make `stream` this thread's default for its device.

    ``mx.stream`` would also change the default device, which all threads share. So an op that
    cannot be given a stream, such as ``a + b``, stays on the default device. MLX has no other way
    to make a `ThreadLocalStream` the default, so that changes nothing here.
    """
    if not isinstance(stream, mx.Stream):
        yield
        return
    outer = mx.default_stream(stream.device)
    mx.set_default_stream(stream)
    try:
        yield
    finally:
        mx.set_default_stream(outer)

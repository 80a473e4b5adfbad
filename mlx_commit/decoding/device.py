"""The loops' dealings with the device: wired memory, the one wait of a pass, and its timing."""

import contextlib
import time
from array import array as host_array
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx


@contextlib.contextmanager
def wired_memory() -> Iterator[None]:
    """Keep the model's weights from being paged out, as mlx-lm does. Only Metal has the limit."""
    limit = mx.device_info().get("max_recommended_working_set_size")
    if limit is None:
        yield
        return
    previous = mx.set_wired_limit(int(limit))
    try:
        yield
    finally:
        mx.synchronize()  # The limit must not change under a queued pass.
        mx.set_wired_limit(previous)


class Clock:
    """Adds up the time spent inside its `with` blocks."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def __enter__(self) -> None:
        self._start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter() - self._start


def read_back(decision: mx.array, *others: Any) -> Any:
    """Queue a pass's arrays together, and wait for its decision, which comes back as lists."""
    mx.async_eval(decision, others)
    return decision.tolist()


class Table:
    """An array `[..., width]` on the host, with no Python object per entry."""

    def __init__(self, array: mx.array) -> None:
        buffer = memoryview(array)  # type: ignore[arg-type]
        self._entries: Any = host_array(buffer.format.replace("?", "B"), buffer.tobytes())
        self._width = array.shape[-1]

    def __getitem__(self, place: int) -> Any:
        """A copy of one row, as an `array.array`."""
        return self._entries[place * self._width : (place + 1) * self._width]


def mask_of(rows: Sequence[bytes | bytearray], width: int) -> mx.array:
    """A bool array `[len(rows), width]` from a byte for each position. Short rows are padded."""
    flat = b"".join(row.ljust(width, b"\0") for row in rows)
    return mx.array(memoryview(flat).cast("?", (len(rows), width)))  # type: ignore[arg-type]


def padded_ids(rows: Sequence[Sequence[int]], width: int | None = None) -> mx.array:
    """Lists of ids as one array `[len(rows), width]`, padded with -1."""
    width = width or max(1, *map(len, rows))
    return mx.array([[*row, *[-1] * (width - len(row))] for row in rows], mx.int32)

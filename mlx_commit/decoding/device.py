"""The loops' dealings with the device: wired memory, timing, and arrays from lists."""

import threading
import time
from collections.abc import Sequence

import mlx.core as mx


class _WiredMemory:
    """Keeps a model's weights from being paged out, as mlx-lm does. Only Metal has the limit.

    The limit is one for the whole process, so the first decode raises it and the last restores it.
    """

    def __init__(self) -> None:
        # Collecting an abandoned decode ends it, which may happen while this thread has the lock.
        self._lock = threading.RLock()
        self._decodes = 0
        self._previous: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            self._decodes += 1
            limit = mx.device_info().get("max_recommended_working_set_size")
            if limit is not None and self._previous is None:
                self._previous = mx.set_wired_limit(int(limit))

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._decodes -= 1
            if self._previous is not None and not self._decodes:
                mx.synchronize()  # The limit must not change under a queued pass.
                mx.set_wired_limit(self._previous)
                self._previous = None


wired_memory = _WiredMemory()


class Clock:
    """Adds up the time spent inside its `with` blocks."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def __enter__(self) -> None:
        self._start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter() - self._start


def mask_of(rows: Sequence[bytes | bytearray], width: int) -> mx.array:
    """A bool array `[len(rows), width]` from a byte for each position. Short rows are padded."""
    flat = b"".join(row.ljust(width, b"\0") for row in rows)
    return mx.array(memoryview(flat).cast("?", (len(rows), width)))  # type: ignore[arg-type]


def padded_ids(rows: Sequence[Sequence[int]], width: int | None = None) -> mx.array:
    """Lists of ids as one array `[len(rows), width]`, padded with -1."""
    width = max(1, *map(len, rows)) if width is None else width
    return mx.array([[*row, *[-1] * (width - len(row))] for row in rows], mx.int32)

"""Which backend runs an op."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from .cpu import CpuBackend
from .gpu import CUDA, METAL, GpuBackend
from .protocol import Backend
from .streams import StreamOrDevice

FALLBACK = "fallback"
ENVIRONMENT_VARIABLE = "MLX_COMMIT_BACKEND"

BACKENDS: dict[str, Backend] = {
    "metal": GpuBackend(METAL),
    "cuda": GpuBackend(CUDA),
    "cpu": CpuBackend(),
}


class _Override(threading.local):
    name: str | None = None


_override = _Override()


def available_backends() -> tuple[str, ...]:
    """The names of the backends that can run on this machine."""
    return (*(name for name, backend in BACKENDS.items() if not backend.unavailable()), FALLBACK)


def active_backend(stream: StreamOrDevice = None) -> str:
    """The backend that an op on ``stream`` would use: metal, cuda, cpu or fallback."""
    return choose(stream)[0]


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force a backend on the calling thread. Raises ``RuntimeError`` if it cannot run."""
    _require(name, "use_backend")
    outer, _override.name = _override.name, name
    try:
        yield
    finally:
        _override.name = outer


def choose(stream: StreamOrDevice) -> tuple[str, bool]:
    """The name of the backend for ``stream``, and whether the user forced it."""
    name = _override.name
    if name is None and (name := os.environ.get(ENVIRONMENT_VARIABLE)):
        _require(name, ENVIRONMENT_VARIABLE)
    if name:
        if stream is not None and name != FALLBACK and _device(stream) != BACKENDS[name].device:
            raise ValueError(f"The {name} backend is forced, but stream={stream} is elsewhere.")
        return name, True

    device = mx.default_device().type if stream is None else _device(stream)
    for name, backend in BACKENDS.items():
        if backend.device is device and not backend.unavailable():
            return name, False
    return FALLBACK, False


def _require(name: str, source: str) -> None:
    if name == FALLBACK:
        return
    if name not in BACKENDS:
        choices = ", ".join([*BACKENDS, FALLBACK])
        raise ValueError(f"[{source}] Unknown backend {name!r}. Choose one of: {choices}.")
    if reason := BACKENDS[name].unavailable():
        raise RuntimeError(f"[{source}] The {name} backend cannot run: {reason}")


def _device(stream: StreamOrDevice) -> mx.DeviceType:
    if isinstance(stream, mx.DeviceType):
        return stream
    if isinstance(stream, mx.Device):
        return stream.type
    if isinstance(stream, mx.Stream | mx.ThreadLocalStream):
        return stream.device.type
    raise ValueError(f"stream must be an MLX stream or device, not {stream!r}.")

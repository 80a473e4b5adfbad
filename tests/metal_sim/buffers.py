"""The buffers that MLX's Metal backend would bind for a launch."""

import ctypes
import enum
import math
from typing import NamedTuple

import mlx.core as mx
import numpy as np

_INFINITY_BITS = {mx.float32: 0x7F800000, mx.float16: 0x7C00, mx.bfloat16: 0x7F80}


class Role(enum.IntEnum):
    INPUT = 0
    OUTPUT = 1
    INITIALISED_OUTPUT = 2


class Buffer(NamedTuple):
    role: Role
    size: int
    contents: bytes = b""
    padding: int = 0  # The address of the first byte, modulo 16.
    origin: int = 0  # The byte at which element 0 lies.


class Layout(NamedTuple):
    """Where an evaluated array lies in memory."""

    address: int
    offset: int  # Bytes from the start of its allocation, which Metal aligns and malloc may not.
    strides: list[int]
    row_contiguous: bool


def input_buffers(name, shape, dtype, layout, ensure_row_contiguous):
    """An input, and the descriptions of it that a kernel can ask for, by parameter name."""
    strides = layout.strides
    data = _extent(shape, dtype.size, layout)
    if ensure_row_contiguous and not layout.row_contiguous:
        byte_strides = [stride * dtype.size for stride in strides]
        view = np.ndarray(shape, f"u{dtype.size}", data.contents, data.origin, byte_strides)
        data = _input(view.tobytes())
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    descriptions = {
        f"{name}_shape": _input(np.array(shape, np.int32).tobytes()),
        f"{name}_strides": _input(np.array(strides, np.int64).tobytes()),
        f"{name}_ndim": _input(np.array(len(shape), np.int32).tobytes()),
    }
    return data, descriptions


def output_buffer(shape, dtype, init_value):
    count = math.prod(shape)
    if init_value is None:
        return Buffer(Role.OUTPUT, count * dtype.size)
    element = bytes(mx.array([init_value], dtype))
    return Buffer(Role.INITIALISED_OUTPUT, count * dtype.size, element * count)


def same_values(first, second, dtype):
    """Whether two outputs have the same bits, counting all NaNs as one."""
    if first == second:
        return True
    if (infinity := _INFINITY_BITS.get(dtype)) is None:
        return False
    magnitude = (1 << (8 * dtype.size - 1)) - 1
    a, b = (np.frombuffer(output, f"u{dtype.size}") for output in (first, second))
    return bool(np.all((a == b) | (np.minimum(a & magnitude, b & magnitude) > infinity)))


def _input(contents, padding=0, origin=0):
    return Buffer(Role.INPUT, len(contents), contents, padding, origin)


def _extent(shape, item_size, layout):
    """The bytes from an array's lowest element to its highest, and not one more."""
    if 0 in shape:
        return _input(b"")
    reaches = [(n - 1) * step * item_size for n, step in zip(shape, layout.strides, strict=True)]
    below = -sum(reach for reach in reaches if reach < 0)
    contents = ctypes.string_at(layout.address - below, sum(map(abs, reaches)) + item_size)
    return _input(contents, padding=(layout.offset - below) % 16, origin=below)

"""Checks and conversions that several ops share."""

import math
import sys
from collections.abc import Iterable
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, NamedTuple

import mlx.core as mx

from ..backends.contract import StreamOrDevice

INTEGER_TYPES = frozenset(
    (mx.int8, mx.int16, mx.int32, mx.int64, mx.uint8, mx.uint16, mx.uint32, mx.uint64)
)
_STOP_ID_PADDING = 16


def number(
    op: str, name: str, value: Any, low: float, high: float = math.inf, *, above: bool = False
) -> float:
    """A finite number from ``low`` to ``high``, or strictly ``above`` low."""
    real = isinstance(value, float | int | Real) and not isinstance(value, bool)
    if not (real and low <= value <= high and _is_finite(value) and not (above and value == low)):
        interval = f"{'(' if above else '['}{low:g}, {high:g}{')' if high == math.inf else ']'}"
        raise ValueError(f"[{op}] {name} must be a number in {interval}, not {value!r}.")
    return float(value)


def integer(op: str, name: str, value: Any, low: int) -> int:
    if not _is_integer(value) or value < low:
        raise ValueError(f"[{op}] {name} must be an integer of at least {low}, not {value!r}.")
    return int(value)


def id_tuple(op: str, name: str, ids: Any) -> tuple[int, ...]:
    """One host-side token id, or several."""
    values = tuple(ids) if isinstance(ids, Iterable) else (ids,)
    for value in values:
        if type(value) is not int and not _is_integer(value):
            raise ValueError(f"[{op}] {name} must hold integer token ids, not {value!r}.")
    return tuple(map(int, values))


def _is_finite(value: Any) -> bool:
    return value <= sys.float_info.max if isinstance(value, int) else math.isfinite(value)


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | Integral) and not isinstance(value, bool)


def require_shape(
    op: str, name: str, array: mx.array | None, shape: tuple[int, ...], *, optional: bool = False
) -> None:
    if array is None and optional:
        return
    if not isinstance(array, mx.array):
        raise ValueError(f"[{op}] {name} must be an mx.array, not {type(array).__name__}.")
    if array.shape != shape:
        raise ValueError(f"[{op}] {name} must have shape {shape}, not {array.shape}.")


def canvas_shape(op: str, name: str, array: mx.array) -> tuple[int, ...]:
    shape = getattr(array, "shape", None)
    if not isinstance(array, mx.array) or array.ndim != 2:
        found = shape if isinstance(array, mx.array) else type(array).__name__
        raise ValueError(f"[{op}] {name} must be an mx.array of [batch, canvas], not {found}.")
    return array.shape


def all_integers(*arrays: mx.array | None) -> bool:
    return INTEGER_TYPES.issuperset([x.dtype for x in arrays if x is not None])


def as_mask(mask: mx.array | None, stream: StreamOrDevice) -> mx.array | None:
    return mask if mask is None or mask.dtype == mx.bool_ else mask.astype(mx.bool_, stream=stream)


class StopIds(NamedTuple):
    padded: mx.array
    size: int


@lru_cache(maxsize=256)
def stop_id_array(ids: tuple[int, ...]) -> StopIds:
    """Stop ids as a kernel input. The padding lets any usual number of them share one kernel."""
    held = [value for value in dict.fromkeys(ids) if -(2**63) <= value < 2**63]
    padding = _STOP_ID_PADDING - len(held) % _STOP_ID_PADDING
    return StopIds(mx.array(held + [0] * padding, mx.int64), len(held))

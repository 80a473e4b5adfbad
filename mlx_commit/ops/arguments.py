"""Checks and conversions that several ops share."""

import math
import sys
from functools import lru_cache
from numbers import Integral, Real
from typing import Any

import mlx.core as mx

from ..backends.streams import StreamOrDevice

INTEGER_TYPES = frozenset(
    (mx.int8, mx.int16, mx.int32, mx.int64, mx.uint8, mx.uint16, mx.uint32, mx.uint64)
)
# What may be a cache's key. An array is hashed by its identity, and may change in place.
CONSTANT_TYPES = frozenset((int, float, type(None)))
_NO_TOKEN = -(2**63)


def number(
    op: str, name: str, value: Any, low: float, high: float = math.inf, *, above: bool = False
) -> float:
    """A finite number from ``low`` to ``high``, or strictly ``above`` low."""
    real = isinstance(value, float | int | Real) and not isinstance(value, bool)
    if not (real and low <= value <= high and _is_finite(value) and not (above and value == low)):
        interval = f"{'(' if above else '['}{low:g}, {high:g}{')' if high == math.inf else ']'}"
        raise ValueError(f"[{op}] {name} must be a number in {interval}, not {value!r}.")
    return float(value)


def integer(op: str, name: str, value: Any, low: int, high: float = math.inf) -> int:
    if not _is_integer(value) or not low <= value <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"[{op}] {name} must be an integer {bounds}, not {value!r}.")
    return int(value)


def id_tuple(op: str, name: str, ids: Any) -> tuple[int, ...]:
    """One host-side token id, or several."""
    values = tuple(ids) if is_several(ids) else (ids,)
    for value in values:
        if type(value) is not int and not _is_integer(value):
            raise ValueError(f"[{op}] {name} must hold integer token ids, not {value!r}.")
    return tuple(map(int, values))


def is_several(value: Any) -> bool:
    """Whether it can be iterated over. An array with no axis only claims that it can."""
    return hasattr(value, "__iter__") and getattr(value, "ndim", 1) > 0


def _is_finite(value: Any) -> bool:
    return value <= sys.float_info.max if isinstance(value, int) else math.isfinite(value)


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | Integral) and not isinstance(value, bool)


def from_numpy(value: Any, dtype: mx.Dtype | None = None) -> Any:
    """A NumPy array as an MLX one. Anything else stays as it is.

    MLX's own ops give it the type of the MLX array that it meets, so pass that as ``dtype``.
    """
    is_numpy = not isinstance(value, mx.array) and hasattr(value, "__array_interface__")
    return mx.array(value, dtype) if is_numpy else value


def dtype_of(value: Any, otherwise: mx.Dtype | None = None) -> mx.Dtype | None:
    return value.dtype if isinstance(value, mx.array) else otherwise


def scalar(value: Any) -> Any:
    """The Python number in an array of one element. Anything else stays as it is."""
    return value.item() if hasattr(value, "item") else value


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


def describe(value: Any) -> str:
    if isinstance(value, mx.array):
        return f"{value.dtype} of shape {value.shape}"
    return type(value).__name__


def by_row(
    op: str, name: str, values: mx.array, batch: int, stream: StreamOrDevice, integers: bool = False
) -> mx.array:
    """A setting that is given as an array, as ``[1 or batch]``. Floats become float32."""
    if values.shape not in ((), (1,), (batch,)):
        raise ValueError(
            f"[{op}] {name} must have one value per batch row, shape ({batch},), "
            f"not {values.shape}."
        )
    if not integers:
        values = values.astype(mx.float32, stream=stream)
    elif not all_integers(values):
        raise ValueError(f"[{op}] {name} must be integers, not {values.dtype}.")
    return mx.flatten(values, stream=stream)


@lru_cache(maxsize=256)
def stop_id_rows(rows: tuple[tuple[int, ...], ...]) -> mx.array | None:
    """Each row's stop ids as a kernel's operand, or None if there are none."""
    held = [[x for x in dict.fromkeys(ids) if _NO_TOKEN < x < 2**63] for ids in rows]
    width = max(map(len, held))
    padded = [ids + [_NO_TOKEN] * (width - len(ids)) for ids in held]
    return mx.array(padded, mx.int64) if width else None


def stop_ids_by_row(op: str, ids: Any, batch: int, stream: StreamOrDevice) -> mx.array | None:
    """The same, of a list for all rows, or of an array ``[n]`` or ``[batch, n]``."""
    if not isinstance(ids, mx.array):
        return stop_id_rows((id_tuple(op, "stop_token_ids", ids),))
    if ids.size == 0:
        return None
    if ids.shape[:-1] not in ((), (1,), (batch,)) or not all_integers(ids):
        raise ValueError(
            f"[{op}] stop_token_ids must be integers of shape (n,) or ({batch}, n), "
            f"not {describe(ids)}."
        )
    return ids if ids.ndim == 2 else ids.reshape(1, -1, stream=stream)

"""Settings that may be a number, or an array with a value for each row."""

from collections.abc import Callable, Iterator
from ctypes import Structure, c_float
from types import SimpleNamespace
from typing import Any, TypeAlias

import mlx.core as mx

from ...contract.schema import Kernel, Operands, fields_of

# A kernel's record of settings, in which a field may be an array `[rows]`.
Settings: TypeAlias = Any
Setting: TypeAlias = Any


def resolved(kernel: Kernel, operands: Operands, settings: Structure) -> Settings:
    """The settings, with the operands that give them a value for each row in their place."""
    if kernel.records_by_row and (records := getattr(operands, kernel.records_by_row)) is not None:
        return _unpacked(kernel.settings, iter(records.T))
    arrays = {name: getattr(operands, name) for name in kernel.settings_by_row}
    given = {name: x for name, x in arrays.items() if x is not None}
    if not given:
        return settings
    numbers = {name: getattr(settings, name) for name in fields_of(kernel.settings)}
    return SimpleNamespace(**numbers | given)


def _unpacked(record: Any, words: Iterator[mx.array]) -> Settings:
    return SimpleNamespace(
        **{
            name: _unpacked(kind, words)
            if issubclass(kind, Structure)
            else next(words).view(mx.float32 if kind is c_float else mx.int32)
            for name, kind in fields_of(record).items()
        }
    )


def varies(setting: Setting) -> bool:
    return isinstance(setting, mx.array)


def column(setting: Setting) -> Setting:
    """Ready to broadcast against `[rows, columns]`."""
    return setting[:, None] if varies(setting) else setting


def per_position(setting: Setting, positions: int) -> Setting:
    """Spread `[n]` over the positions, as `[positions or 1, 1]`."""
    if not varies(setting):
        return setting
    values = setting.reshape(-1, 1)
    return (
        values if len(values) in (1, positions) else mx.repeat(values, positions // len(values), 0)
    )


def where_on(switch: Setting, changed: Callable[[], mx.array], otherwise: mx.array) -> mx.array:
    """`changed()` in the rows whose switch is not 0. It is not built if a number turns it off."""
    if varies(switch):
        return mx.where(switch, changed(), otherwise)
    return changed() if switch else otherwise


def and_within(valid: Setting, setting: Setting, low: float, high: float) -> Setting:
    """Whether a row is still valid. Ops have checked the numbers, so only arrays are tested."""
    if not varies(setting):
        return valid
    inside = mx.logical_and(setting >= low, setting <= high)
    return mx.logical_and(valid, inside) if varies(valid) else inside

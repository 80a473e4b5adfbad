"""A canvas model's state: a tree of arrays that follows the rows and rolls with their canvases.

Its branches may be dicts, lists, tuples and dataclasses.
"""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx


@dataclass(frozen=True)
class Unshifted:
    """Marks arrays `[batch, ...]` that follow their rows but not the canvas.

    A row that joins a decode under way starts with `fill`.
    """

    fill: float | mx.array = 0


class Shift:
    """The move from one pass to the next.

    Row `i` of the next pass was row `places[i]` of `batch`, or is new if that is None, and its
    canvas has rolled by `lengths[i]`, which for a new row is the whole width.
    """

    def __init__(
        self, places: Sequence[int | None], lengths: Sequence[int], batch: int, width: int
    ) -> None:
        self._places, self._lengths, self._shape = places, lengths, (batch, width)
        self.keeps_rows = list(places) == list(range(batch))
        self._sources: tuple[mx.array, mx.array, mx.array] | None = None

    def __call__(self, state: Any, fill: Any = 0, path: str = "state") -> Any:
        """`state`, moved. `fill` is a tree like it, in which one value may stand for a branch."""
        if isinstance(state, mx.array):
            return self._moved(state, fill, path)
        branches = _branches(state)
        if branches is None:
            return state
        fills = _fills(fill, branches, path)
        moved = {key: self(x, fills[key], f"{path}[{key!r}]") for key, x in branches.items()}
        if isinstance(state, Mapping):
            return moved
        if isinstance(state, list | tuple):
            return getattr(state, "_make", type(state))(moved.values())
        state = copy.copy(state)
        for name, value in moved.items():
            object.__setattr__(state, name, value)
        return state

    def _moved(self, array: mx.array, fill: Any, path: str) -> mx.array:
        batch, width = self._shape
        rolls = not isinstance(fill, Unshifted)
        value = fill if rolls else fill.fill
        if not isinstance(value, int | float | mx.array):
            raise ValueError(f"state_fill for {path} must be a number, an array or Unshifted()")
        if not rolls and array.ndim == 0:
            return array
        leading = (batch, width) if rolls else (batch,)
        if array.shape[: len(leading)] != leading:
            raise ValueError(
                f"the model returned a {path} of shape {list(array.shape)}, not "
                f"[{', '.join(map(str, leading))}, ...]; see Canvas.state_fill"
            )
        if self.keeps_rows and not (rolls and any(self._lengths)):
            return array
        rows, positions, is_new = self._indices()
        if rolls:
            array = array[rows[:, None], positions]
        else:
            array, is_new = array[rows], mx.array([place is None for place in self._places])
        is_new = is_new.reshape(*is_new.shape, *[1] * (array.ndim - is_new.ndim))
        return mx.where(is_new, mx.array(value).astype(array.dtype), array)

    def _indices(self) -> tuple[mx.array, mx.array, mx.array]:
        if self._sources is None:
            _, width = self._shape
            positions = mx.arange(width) + mx.array(list(self._lengths))[:, None]
            rows = mx.array([place or 0 for place in self._places])
            self._sources = rows, mx.minimum(positions, width - 1), positions >= width
        return self._sources


def _branches(tree: Any) -> dict[Any, Any] | None:
    """A node's children by key, field name or index, or None for a leaf."""
    if isinstance(tree, Mapping):
        return dict(tree)
    if isinstance(tree, list | tuple):
        return dict(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, Unshifted | type):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def _fills(fill: Any, branches: dict[Any, Any], path: str) -> dict[Any, Any]:
    if isinstance(fill, list | tuple) and len(fill) == len(branches):
        return dict(zip(branches, fill, strict=True))
    given = _branches(fill)
    if given is None:
        return dict.fromkeys(branches, fill)
    if unknown := [key for key in given if key not in branches]:
        raise ValueError(f"state_fill names {unknown[0]!r}, but {path} has only {list(branches)}")
    return dict.fromkeys(branches, 0) | given

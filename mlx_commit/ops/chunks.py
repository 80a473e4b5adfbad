"""Taking the positions of an output head a chunk at a time, to bound the memory of its logits."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import mlx.core as mx

from ..backends.choice import active_backend
from ..backends.cpu import after_queued_work
from ..backends.streams import StreamOrDevice
from .arguments import describe

# Enough for a matmul to run at full speed, and DiffusionGemma's canvas.
CHUNK_POSITIONS = 256


def projection(
    op: str, head: Any, hidden: mx.array, stream: StreamOrDevice
) -> Callable[[mx.array], mx.array]:
    """The head as a function from hidden states to logits."""
    if not isinstance(hidden, mx.array) or hidden.ndim == 0:
        raise ValueError(f"[{op}] hidden must be an mx.array [..., dim], not {describe(hidden)}.")
    if isinstance(head, mx.array) and head.ndim == 2 and head.shape[1] == hidden.shape[-1]:
        return lambda states: mx.matmul(states, head.transpose(stream=stream), stream=stream)
    if not callable(head):
        raise ValueError(
            f"[{op}] head must be an array [vocab, {hidden.shape[-1]}], or an MLX embedding or "
            f"linear layer, not {describe(head)}."
        )
    project: Callable[[mx.array], mx.array] = getattr(head, "as_linear", head)
    return project


class Chunk(NamedTuple):
    """Some of the positions of a batch, which has `length` to a row."""

    rows: slice
    columns: slice
    batch: int
    length: int

    def positions(self, x: mx.array) -> mx.array:
        """Its part of an array with a vector for each position, as ``[rows, columns, n]``."""
        return x.reshape(self.batch, self.length, -1)[self.rows, self.columns]

    def setting(self, x: mx.array) -> mx.array:
        """Its part of an array for all rows, by row or by position."""
        if x.ndim > 2:
            return self.positions(x)
        return x[self.rows] if len(x) == self.batch else x


def chunks_of(shape: tuple[int, ...]) -> list[Chunk]:
    """Whole rows where they fit, and otherwise equal parts of one row. None if one holds all."""
    if math.prod(shape) <= CHUNK_POSITIONS:
        return []
    batch, length = shape[0], math.prod(shape[1:])
    rows = max(CHUNK_POSITIONS // length, 1)
    columns = math.ceil(length / math.ceil(length / CHUNK_POSITIONS))
    return [
        Chunk(slice(row, row + rows), slice(column, column + columns), batch, length)
        for row in range(0, batch, rows)
        for column in range(0, length, columns)
    ]


def joined(pieces: Iterable[mx.array], shape: tuple[int, ...]) -> mx.array:
    return mx.concatenate(list(pieces), axis=None).reshape(shape)


def after(earlier: list[mx.array], states: mx.array, stream: StreamOrDevice) -> mx.array:
    """The same states, which MLX cannot have until it is done with the earlier chunk's results."""
    if not earlier:
        return states
    done = mx.stack([mx.stop_gradient(x)[(0,) * x.ndim].astype(mx.bool_) for x in earlier]).any()
    if active_backend(stream) == "cpu":
        done = after_queued_work(done)
    return mx.where(done, states, states)

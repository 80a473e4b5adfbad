"""The statistics of an output head, which never holds the logits of all positions at once."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Unpack

import mlx.core as mx

from ..backends.choice import active_backend
from ..backends.cpu import after_queued_work
from ..backends.streams import StreamOrDevice, on_stream
from .arguments import describe
from .distribution import Distribution
from .drawing import Draw
from .options import Number, Options, lists_options
from .stats import TokenStats, statistics

# Enough for a matmul to run at full speed, and DiffusionGemma's canvas.
CHUNK_POSITIONS = 256
_OP = "head_stats"


@lists_options
def head_stats(
    hidden: mx.array,
    head: Any,
    *,
    key: mx.array | None = None,
    score_temperature: Number | None = None,
    score_unfiltered: bool = False,
    token_ids: mx.array | None = None,
    group: mx.distributed.Group | None = None,
    stream: StreamOrDevice = None,
    **options: Unpack[Options],
) -> TokenStats:
    """``token_stats(head(hidden))``, draws included, worked out 256 positions at a time.

    Args:
        hidden: ``[..., dim]``. Axis 0 holds the batch rows.
        head: An array ``[vocab, dim]``, an MLX embedding or linear layer, quantised or not, or any
            function from hidden states to logits that treats each position by itself.

    The keywords are those of :func:`token_stats`.
    """
    if not isinstance(hidden, mx.array) or hidden.ndim == 0:
        raise ValueError(f"[{_OP}] hidden must be an mx.array [..., dim], not {describe(hidden)}.")
    project, shape = _projection(head, hidden, stream), hidden.shape[:-1]
    with on_stream(stream):
        # Lazy, and unless it is small, only ever asked for its shape.
        logits = project(hidden)
    source = Distribution.of(_OP, logits, options, stream, sharded=group is not None)
    draw = Draw.of(_OP, source, shape, key, token_ids, score_temperature, score_unfiltered)
    if math.prod(shape) <= CHUNK_POSITIONS:
        return statistics(_OP, logits, source, draw, group)

    batch, length = shape[0], math.prod(shape[1:])
    pieces: list[TokenStats] = []
    with on_stream(stream):
        hidden = hidden.reshape(batch, length, -1)
        for rows, columns in _chunks(batch, length):
            states = hidden[rows, columns]
            logits = project(_after(pieces[-1], states, stream) if pieces else states)
            part = _part(source, draw, rows, columns, length)
            pieces.append(statistics(_OP, logits, part[0].changed(logits=logits), part[1], group))
        fields = zip(*pieces, strict=True)
        return TokenStats(*(mx.concatenate(list(x), axis=None).reshape(shape) for x in fields))


def _projection(
    head: Any, hidden: mx.array, stream: StreamOrDevice
) -> Callable[[mx.array], mx.array]:
    if isinstance(head, mx.array) and head.ndim == 2 and head.shape[1] == hidden.shape[-1]:
        return lambda states: mx.matmul(states, head.transpose(stream=stream), stream=stream)
    if not callable(head):
        raise ValueError(
            f"[{_OP}] head must be an array [vocab, {hidden.shape[-1]}], or an MLX embedding or "
            f"linear layer, not {describe(head)}."
        )
    project: Callable[[mx.array], mx.array] = getattr(head, "as_linear", head)
    return project


def _chunks(batch: int, length: int) -> Iterator[tuple[slice, slice]]:
    """Whole rows where they fit, and otherwise equal parts of one row."""
    rows = max(CHUNK_POSITIONS // length, 1)
    columns = math.ceil(length / math.ceil(length / CHUNK_POSITIONS))
    for row in range(0, batch, rows):
        for column in range(0, length, columns):
            yield slice(row, row + rows), slice(column, column + columns)


def _after(earlier: TokenStats, states: mx.array, stream: StreamOrDevice) -> mx.array:
    """The same states, which MLX cannot have until it is done with the earlier chunk's logits."""
    done = mx.stop_gradient(earlier.greedy_ids[0, 0])
    if active_backend(stream) == "cpu":
        done = after_queued_work(done)
    return mx.where(done >= 0, states, 0)


def _part(
    source: Distribution, draw: Draw, rows: slice, columns: slice, length: int
) -> tuple[Distribution, Draw]:
    """The options and the draw of one chunk."""
    batch = len(source.logits)

    def own(x: Any) -> Any:
        if not isinstance(x, mx.array):
            return x
        if x.ndim > 2:
            return x.reshape(batch, length, -1)[rows, columns]
        return x[rows] if len(x) == batch else x

    ids = draw.token_ids
    own_draw = draw._replace(
        keys=own(draw.keys),
        score_temperature=own(draw.score_temperature),
        token_ids=None if ids is None else ids.reshape(batch, length)[rows, columns],
    )
    shares_a_key = draw.keys is not None and len(draw.keys) == 1
    first_position = columns.start + (rows.start * length if shares_a_key else 0)
    arrays = {name: own(x) for name, x in source.arrays.items() if name != "logits"}
    return source.changed(first_position=first_position, **arrays), own_draw

"""The ops on an output head, which never hold the logits of all positions at once."""

from collections.abc import Callable, Sequence
from typing import Any, Unpack

import mlx.core as mx

from ..backends.streams import StreamOrDevice, on_stream
from .chunks import Chunk, chunks_of, projection
from .distribution import Distribution
from .drawing import Draw
from .logprobs import scored, with_tokens
from .options import Number, Options, lists_options
from .stats import TokenStats, statistics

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
            function from hidden states to logits that treats each position by itself. The backward
            pass computes the logits again where that of :func:`head_logprobs` would.

    The keywords are those of :func:`token_stats`.
    """
    project, shape = projection(_OP, head, hidden, stream), hidden.shape[:-1]
    with on_stream(stream):
        # Lazy, and unless it is small, only ever asked for its shape.
        logits = project(hidden)
    source = Distribution.of(_OP, logits, options, stream, sharded=group is not None)
    draw = Draw.of(_OP, source, shape, key, token_ids, score_temperature, score_unfiltered)
    if not (chunks := chunks_of(shape)):
        return statistics(_OP, logits, source, draw, group)

    def score(chunk: Chunk, own: dict[str, Any]) -> list[mx.array]:
        own_draw = draw._replace(**{name: own.pop(name) for name in drawn_with})
        if own_draw.token_ids is not None:
            own_draw = own_draw._replace(token_ids=own_draw.token_ids.squeeze(-1))
        first = chunk.columns.start + (chunk.rows.start * chunk.length if shares_a_key else 0)
        part = source.changed(first_position=first, **own)
        return [x[..., None] for x in statistics(_OP, part.logits, part, own_draw, group)]

    shares_a_key = draw.keys is not None and len(draw.keys) == 1
    drawn_with = {name: x for name, x in draw._asdict().items() if isinstance(x, mx.array)}
    with on_stream(stream):
        fields = _chunked(score, hidden, head, source.arrays | drawn_with, chunks, stream)
        return TokenStats._make(x.reshape(shape) for x in fields)


@lists_options
def head_logprobs(
    hidden: mx.array,
    head: Any,
    token_ids: mx.array,
    *,
    ignore_index: int | None = None,
    stream: StreamOrDevice = None,
    **options: Unpack[Options],
) -> mx.array:
    """``token_logprobs(head(hidden), token_ids)``, 256 positions at a time in both directions.

    Args:
        hidden: ``[..., dim]``. Axis 0 holds the batch rows.
        head: An array ``[vocab, dim]``, or an MLX layer, quantised or not. Its gradient is added
            up in float32. Any other function that treats each position by itself also serves, as
            does a layer that has dropout or reads an array that it does not hold, but the backward
            pass then keeps all of their logits.

    The other arguments are those of :func:`token_logprobs`.
    """

    def score(_: Chunk, own: dict[str, Any]) -> list[mx.array]:
        return [scored(source.changed(**own))]

    op = "head_logprobs"
    project, shape = projection(op, head, hidden, stream), hidden.shape[:-1]
    with on_stream(stream):
        # Lazy, and only ever asked for its shape.
        source = Distribution.of(op, project(hidden), options, stream)
        source = with_tokens(op, source, shape, token_ids, ignore_index)
        if token_ids.size == 0:
            return mx.zeros(token_ids.shape, stream=stream)
        if ignore_index is not None:
            # Padding may hold NaN, which would reach the head's gradient even when multiplied by 0.
            is_ignored = mx.equal(source["token_ids"].astype(mx.int64), source["ignore_index"])
            hidden = mx.where(is_ignored.all(axis=-1).reshape(*shape, 1), 0, hidden)
        if chunks := chunks_of(shape):
            (logprobs,) = _chunked(score, hidden, head, source.arrays, chunks, stream)
        else:
            logprobs = scored(source.changed(logits=project(hidden).reshape(source.logits.shape)))
        return logprobs.reshape(token_ids.shape)


def _chunked(
    score: Callable[[Chunk, dict[str, Any]], list[mx.array]],
    hidden: mx.array,
    head: Any,
    arrays: dict[str, mx.array],
    chunks: list[Chunk],
    stream: StreamOrDevice,
) -> list[mx.array]:
    """`score` gets each chunk's part of the arrays by name, with its own logits among them."""
    # Here, so that importing the package loads only MLX's core.
    from .recomputing import in_chunks

    others = {name: x for name, x in arrays.items() if name != "logits"}
    if "token_ids" in others:
        others["token_ids"] = others["token_ids"].reshape(chunks[0].batch, chunks[0].length, -1)

    def score_list(chunk: Chunk, arrays: Sequence[mx.array]) -> list[mx.array]:
        own = dict(zip(others, map(chunk.setting, arrays[1:]), strict=True))
        return score(chunk, {"logits": arrays[0], **own})

    return in_chunks(score_list, hidden, head, [*others.values()], chunks, stream)

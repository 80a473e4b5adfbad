"""The ops on an output head, which never hold the logits of all positions at once."""

from typing import Any, Unpack

import mlx.core as mx

from ..backends.streams import StreamOrDevice, on_stream
from .chunks import Chunk, after, chunks_of, joined, projection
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
            function from hidden states to logits that treats each position by itself.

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

    pieces: list[TokenStats] = []
    with on_stream(stream):
        for chunk in chunks:
            earlier = [piece.greedy_ids for piece in pieces[-1:]]
            logits = project(after(earlier, chunk.positions(hidden), stream))
            own, own_draw = _part(source, draw, chunk)
            pieces.append(statistics(_OP, logits, own.changed(logits=logits), own_draw, group))
        return TokenStats._make(joined(field, shape) for field in zip(*pieces, strict=True))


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
            does a layer with dropout, but the backward pass then keeps all of their logits.

    The other arguments are those of :func:`token_logprobs`.
    """
    # Here, so that importing the package loads only MLX's core.
    from .recomputing import chunked_logprobs

    op = "head_logprobs"
    project, shape = projection(op, head, hidden, stream), hidden.shape[:-1]
    random_state: Any = mx.random.state
    key = random_state[0]
    with on_stream(stream):
        # Lazy, and only ever asked for its shape.
        source = Distribution.of(op, project(hidden), options, stream)
        draws = random_state[0] is not key
        source = with_tokens(op, source, shape, token_ids, ignore_index)
        if token_ids.size == 0:
            return mx.zeros(token_ids.shape, stream=stream)
        if ignore_index is not None:
            # Padding may hold NaN, which would reach the head's gradient even when multiplied by 0.
            is_ignored = mx.equal(source["token_ids"].astype(mx.int64), source["ignore_index"])
            hidden = mx.where(is_ignored.all(axis=-1).reshape(*shape, 1), 0, hidden)
        if chunks := chunks_of(shape):
            logprobs = chunked_logprobs(hidden, head, source, chunks, draws)
        else:
            logprobs = scored(source.changed(logits=project(hidden).reshape(source.logits.shape)))
        return logprobs.reshape(token_ids.shape)


def _part(source: Distribution, draw: Draw, chunk: Chunk) -> tuple[Distribution, Draw]:
    """The options and the draw of one chunk."""
    ids = draw.token_ids
    own_draw = draw._replace(
        keys=chunk.setting(draw.keys),
        score_temperature=chunk.setting(draw.score_temperature),
        token_ids=None if ids is None else chunk.positions(ids).squeeze(-1),
    )
    shares_a_key = draw.keys is not None and len(draw.keys) == 1
    first_position = chunk.columns.start + (chunk.rows.start * chunk.length if shares_a_key else 0)
    return source.changed(first_position=first_position, **chunk.options(source.arrays)), own_draw

"""Everything that a decoder needs to know about its logits, from one read of them."""

from operator import attrgetter
from typing import NamedTuple, Unpack

import mlx.core as mx

from ..backends.streams import StreamOrDevice
from ..contract.constants import LOGIT_TYPES
from ..contract.logits import TOKEN_PROBABILITIES, TOP_TWO_MARGIN
from . import sharded
from .distribution import Distribution, shaped_like
from .drawing import Draw
from .options import Number, Options, lists_options


class TokenStats(NamedTuple):
    """Each field has shape ``logits.shape[:-1]``. Ids are int32, and the rest float32."""

    sampled_ids: mx.array
    sampled_confidence: mx.array
    greedy_ids: mx.array
    greedy_confidence: mx.array
    entropy: mx.array
    log_normalizer: mx.array


_statistics_in = attrgetter(*TokenStats._fields)


@lists_options
def token_stats(
    logits: mx.array,
    *,
    key: mx.array | None = None,
    score_temperature: Number | None = None,
    score_unfiltered: bool = False,
    token_ids: mx.array | None = None,
    group: mx.distributed.Group | None = None,
    stream: StreamOrDevice = None,
    **options: Unpack[Options],
) -> TokenStats:
    """Sample from ``softmax(softcap * tanh(logits / softcap) / temperature)`` and describe it.

    Tokens tied at a filter's cutoff all stay, and the statistics describe what is left.
    A position with a NaN, with ``+inf`` and no softcap, or with no finite logit has NaN floats.

    Args:
        logits: ``[..., vocab]``, in bfloat16, float16 or float32. Axis 0 holds the batch rows.
        key: A random key, or ``[batch, 2]`` keys to make a row independent of its batch. The
            default uses the thread's random state, so pass one under ``mx.compile`` or ``mx.vmap``.
        score_temperature: Report the floats at this temperature, of the same tokens.
        score_unfiltered: Report the floats as they are before ``top_k``, ``top_p`` and ``min_p``.
        token_ids: Report these as the sampled tokens, with their confidence, instead of drawing.
        group: The ranks over which the vocabulary is sharded, in order; ``logits`` is this
            rank's shard. Every rank gets the global result. Refuses ``top_p``.
        options: See :class:`Options`.
    """
    op = "token_stats"
    source = Distribution.of(op, logits, options, stream, sharded=group is not None)
    scoring = score_temperature, score_unfiltered
    draw = Draw.of(op, source, logits.shape[:-1], key, token_ids, *scoring)
    return statistics(op, logits, source, draw, group)


def statistics(
    op: str, logits: mx.array, source: Distribution, draw: Draw, group: mx.distributed.Group | None
) -> TokenStats:
    if group is not None:
        sharded.check_filters(op, source)
    if group is not None and logits.size:
        found = sharded.token_stats(source, draw, group)
    else:
        _, found = draw.statistics(source.filtered() if draw.rescores else source.ready())
    fields = _statistics_in(found)
    if logits.ndim == 1:
        fields = tuple(x.squeeze(0, stream=source.stream) for x in fields)
    return TokenStats._make(fields)


@lists_options
def token_probabilities(
    logits: mx.array,
    *,
    dtype: mx.Dtype = mx.float32,
    stream: StreamOrDevice = None,
    **options: Unpack[Options],
) -> mx.array:
    """The whole distribution that :func:`token_stats` describes, rounded once to ``dtype``."""
    op = "token_probabilities"
    if not isinstance(dtype, mx.Dtype) or dtype not in LOGIT_TYPES:
        raise ValueError(f"[{op}] dtype must be bfloat16, float16 or float32, not {dtype}.")
    source = Distribution.of(op, logits, options, stream).ready()
    found = source.launch(TOKEN_PROBABILITIES, output_type=LOGIT_TYPES.index(dtype))
    return shaped_like(logits, found.probabilities, stream)


@lists_options
def top_two_margin(
    logits: mx.array, *, stream: StreamOrDevice = None, **options: Unpack[Options]
) -> mx.array:
    """The best probability less the second best, under any :class:`Options`."""
    source = Distribution.of("top_two_margin", logits, options, stream).ready()
    return shaped_like(logits, source.launch(TOP_TWO_MARGIN).margin, stream)

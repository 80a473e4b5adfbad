"""One call for a serving step: a token, its log-probability and the best alternatives."""

import math
from typing import NamedTuple, Unpack

import mlx.core as mx

from ..backends.streams import StreamOrDevice
from ..contract.constants import Size
from ..contract.sampling import SAMPLE_TOKENS
from .arguments import integer
from .distribution import Distribution, shaped_like
from .drawing import checked_keys
from .options import Options, lists_options

_OP = "sample_tokens"


class SampledTokens(NamedTuple):
    """A token for each position, and ``[..., top]`` alternatives. Ids are int32."""

    ids: mx.array
    logprobs: mx.array
    top_ids: mx.array
    top_logprobs: mx.array


@lists_options
def sample_tokens(
    logits: mx.array,
    *,
    top: int = 0,
    key: mx.array | None = None,
    processed: bool = False,
    stream: StreamOrDevice = None,
    **options: Unpack[Options],
) -> SampledTokens:
    """Draw the token that :func:`token_stats` would, and report log-probabilities.

    Where nothing can be drawn, ids are -1 and log-probabilities NaN.

    Args:
        logits: ``[..., vocab]``. Axis 0 holds the batch rows.
        top: How many of the likeliest tokens to list, in the order of :func:`top_tokens`.
        key: As in :func:`token_stats`.
        processed: Report the distribution that was drawn from. By default the log-probabilities
            are the model's own, under the softcap and no other option.
        options: See :class:`Options`.
    """
    source = Distribution.of(_OP, logits, options, stream)
    top = integer(_OP, "top", top, 0, 2**24)
    found = sampled(source.ready(), checked_keys(_OP, source, key), top, processed)
    return SampledTokens._make(shaped_like(logits, x, stream) for x in found)


def sampled(
    source: Distribution, keys: mx.array | None, top: int = 0, processed: bool = False
) -> SampledTokens:
    """`sample_tokens` of a distribution whose edits and cutoff are prepared."""
    count = top if top <= Size.MOST_TOP_TOKENS else 0  # However many are wanted, the kernel draws.
    found = source.launch(SAMPLE_TOKENS, keys=keys, count=count, processed=bool(processed))
    ids, logprobs, stream = found.ids, found.logprobs, source.stream
    if not top:
        shape = (*ids.shape[:-1], 0)
        ids, logprobs = mx.zeros(shape, mx.int32, stream=stream), mx.zeros(shape, stream=stream)
    elif top > count:
        softcap = {"softcap": source["softcap"] or None}
        shown = source if processed else Distribution.of(_OP, source.logits, softcap, stream)
        best = shown.leaders(top)
        failed = mx.expand_dims(mx.isnan(found.sampled_logprobs, stream=stream), -1, stream=stream)
        ids = mx.where(failed, -1, best.ids, stream=stream)
        logprobs = mx.where(failed, math.nan, best.logprobs, stream=stream)
    return SampledTokens(found.sampled_ids, found.sampled_logprobs, ids, logprobs)

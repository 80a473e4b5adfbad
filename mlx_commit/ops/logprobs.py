"""The log-probabilities of a few tokens, with no sort of the vocabulary."""

from typing import NamedTuple, Unpack

import mlx.core as mx

from ..backends.streams import StreamOrDevice
from ..contract.logprobs import TOKEN_LOGPROBS
from . import sharded
from .arguments import all_integers, describe, integer
from .distribution import Distribution, shaped_like
from .options import Options, lists_options


class TopTokens(NamedTuple):
    """Each field has shape ``[..., n]``, best first. Ids are int32, and logprobs float32."""

    ids: mx.array
    logprobs: mx.array


@lists_options
def top_tokens(
    logits: mx.array,
    n: int,
    *,
    group: mx.distributed.Group | None = None,
    stream: StreamOrDevice = None,
    **options: Unpack[Options],
) -> TopTokens:
    """The ``n`` most likely tokens of the distribution that :func:`token_stats` describes.

    The lowest id wins a tie. Where fewer than ``n`` tokens are left, ids are -1 and
    log-probabilities ``-inf``. Up to 256 tokens are found by a fused kernel, and more by pure MLX.
    """
    op = "top_tokens"
    source = Distribution.of(op, logits, options, stream, sharded=group is not None)
    n = integer(op, "n", n, 0, 2**24)
    if group is not None:
        sharded.check_filters(op, source)
    if group is not None and logits.size and n:
        found = sharded.top_tokens(source, n, group)
    else:
        found = source.ready().leaders(n)
    return TopTokens(*(shaped_like(logits, x, stream) for x in (found.ids, found.logprobs)))


@lists_options
def token_logprobs(
    logits: mx.array,
    token_ids: mx.array,
    *,
    ignore_index: int | None = None,
    stream: StreamOrDevice = None,
    **options: Unpack[Options],
) -> mx.array:
    """The float32 log-probabilities of ``token_ids``, exact however far in the tail they lie.

    ``token_ids`` has the shape ``logits.shape[:-1]``, or one more axis for several tokens at each
    position. A token that is filtered out or outside the vocabulary gets ``-inf``, and an id equal
    to ``ignore_index`` gets 0. Neither has a gradient.
    """
    op = "token_logprobs"
    source = Distribution.of(op, logits, options, stream)
    source = with_tokens(op, source, logits.shape[:-1], token_ids, ignore_index)
    if token_ids.size == 0:
        return mx.zeros(token_ids.shape, stream=stream)
    logprobs, new_axes = scored(source), _new_axes(logits.shape[:-1], token_ids)
    return logprobs.squeeze(new_axes, stream=stream) if new_axes else logprobs


def scored(source: Distribution) -> mx.array:
    """The log-probabilities of the tokens that `with_tokens` added."""
    logprobs: mx.array = source.ready().launch(TOKEN_LOGPROBS).logprobs
    return logprobs


def with_tokens(
    op: str,
    source: Distribution,
    shape: tuple[int, ...],
    token_ids: mx.array,
    ignore_index: int | None,
) -> Distribution:
    """Add the tokens to score. ``shape`` is that of the positions, as the user gave them."""
    if not (
        isinstance(token_ids, mx.array)
        and all_integers(token_ids)
        and shape in (token_ids.shape, token_ids.shape[:-1])
    ):
        raise ValueError(
            f"[{op}] token_ids must be integers of shape {shape}, or with one more axis, "
            f"not {describe(token_ids)}."
        )
    if new_axes := _new_axes(shape, token_ids):
        token_ids = mx.expand_dims(token_ids, new_axes, stream=source.stream)
    if ignore_index is None:
        return source.changed(token_ids=token_ids)
    ignored = integer(op, "ignore_index", ignore_index, -(2**63), 2**63 - 1)
    return source.changed(token_ids=token_ids, ignore_index=mx.array([ignored], mx.int64))


def _new_axes(shape: tuple[int, ...], token_ids: mx.array) -> list[int]:
    """The kernel takes a batch axis, and an axis of tokens."""
    return [axis for axis, lacks in ((0, not shape), (-1, token_ids.shape == shape)) if lacks]

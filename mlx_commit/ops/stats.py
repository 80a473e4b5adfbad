"""Everything that a decoder needs to know about its logits, from one read of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from ..backends import contract
from ..backends.contract import StreamOrDevice
from ..backends.dispatch import dispatch
from ..backends.settings import LOGIT_TYPES
from . import sharded
from .arguments import all_integers, require_shape
from .distribution import Distribution, Temperature, TokenIds, distribution, temperature_rows


class TokenStats(NamedTuple):
    """Each field has shape ``logits.shape[:-1]``. Ids are int32, and the rest float32."""

    sampled_ids: mx.array
    sampled_confidence: mx.array
    greedy_ids: mx.array
    greedy_confidence: mx.array
    entropy: mx.array
    log_normalizer: mx.array


def token_stats(
    logits: mx.array,
    *,
    temperature: Temperature = 1.0,
    softcap: float | None = None,
    key: mx.array | None = None,
    suppress_ids: TokenIds | None = None,
    repetition_penalty: float | None = None,
    recent_ids: TokenIds | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    score_temperature: Temperature | None = None,
    token_ids: mx.array | None = None,
    group: mx.distributed.Group | None = None,
    stream: StreamOrDevice = None,
) -> TokenStats:
    """Sample from ``softmax(softcap * tanh(logits / softcap) / temperature)`` and describe it.

    Filters apply in the order of their arguments, with the softcap and the temperature before
    ``top_k``. Tokens tied at a cutoff all stay, and the statistics describe what is left.
    A position with a NaN, with ``+inf`` and no softcap, or with no finite logit has NaN floats.

    Args:
        logits: ``[..., vocab]``, in bfloat16, float16 or float32. Axis 0 holds the batch rows.
        temperature: A number, or an array with one per batch row. At 0 the sample is the greedy
            token, and the statistics are those of temperature 1.
        softcap: The bound that logits are squeezed within.
        key: A random key, or ``[batch, 2]`` keys to make a row independent of its batch. The
            default uses the thread's random state, so pass one under ``mx.compile`` or ``mx.vmap``.
        suppress_ids: Tokens that get probability 0.
        repetition_penalty: Divides the positive logits of ``recent_ids``, multiplies the negative.
        recent_ids: Ids for all rows, or a ``[batch, n]`` array. In an array, -1 is padding.
        top_k: Keep this many of the best tokens. 0 keeps all.
        top_p: Keep the fewest best tokens that hold this share of the probability.
        min_p: Keep the tokens at least this many times as likely as the best.
        score_temperature: Report the floats at this temperature, of the same tokens.
        token_ids: Report these as the sampled tokens, with their confidence, instead of drawing.
        group: The ranks over which the vocabulary is sharded, in order; ``logits`` is this
            rank's shard. Every rank gets the global result. Refuses ``top_k`` and ``top_p``.
    """
    op = "token_stats"
    edits, truncation = (suppress_ids, repetition_penalty, recent_ids), (top_k, top_p, min_p)
    is_sharded = group is not None
    source = distribution(
        op, logits, temperature, softcap, edits, truncation, stream, sharded=is_sharded
    )
    if is_sharded:
        sharded.check_filters(top_k, top_p)
    scoring = None
    if score_temperature is not None:
        batch = source.logits.shape[0]
        scoring = temperature_rows(op, "score_temperature", score_temperature, batch, stream)
    if token_ids is not None:
        require_shape(op, "token_ids", token_ids, logits.shape[:-1])
        if not all_integers(token_ids):
            raise ValueError(f"[{op}] token_ids must be integers, not {token_ids.dtype}.")
        token_ids = token_ids.reshape(source.logits.shape[:-1], stream=stream)
    draws = token_ids is None and (isinstance(temperature, mx.array) or temperature > 0)
    keys = _keys(source, key, draws)

    outputs: Sequence[mx.array]
    if group is not None and logits.size:
        outputs = sharded.token_stats(source, keys, token_ids, scoring, group)
    else:
        outputs = source.statistics(source.filtered(), keys, token_ids, scoring)[-1][:6]
    if logits.ndim == 1:
        outputs = [x.squeeze(0, stream=stream) for x in outputs]
    return TokenStats(*outputs)


def next_key(stream: StreamOrDevice = None) -> mx.array:
    """Take the key that ``mx.random`` would use next on this thread, as ``[1, 2]``."""
    state: Any = mx.random.state
    key = mx.random.split(state[0], stream=stream)[1:]
    # Never evaluated: building a draw advances the state, and running one costs more than sampling.
    mx.random.uniform(stream=stream)
    return key


def _keys(source: Distribution, key: mx.array | None, draws: bool) -> mx.array | None:
    """``[1 or batch, 2]``, or None if nothing is drawn."""
    batch, stream = source.logits.shape[0], source.stream
    if key is None:
        return next_key(stream) if draws else None
    if (
        not isinstance(key, mx.array)
        or key.dtype != mx.uint32
        or key.shape not in ((2,), (batch, 2))
    ):
        raise ValueError(
            f"[token_stats] key must come from mx.random.key, or from mx.random.split with one "
            f"key per batch row: uint32 of shape (2,) or ({batch}, 2)."
        )
    if not draws:
        return None
    return key if key.ndim == 2 else mx.expand_dims(key, 0, stream=stream)


def token_probabilities(
    logits: mx.array,
    *,
    dtype: mx.Dtype = mx.float32,
    temperature: Temperature = 1.0,
    softcap: float | None = None,
    suppress_ids: TokenIds | None = None,
    repetition_penalty: float | None = None,
    recent_ids: TokenIds | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    stream: StreamOrDevice = None,
) -> mx.array:
    """The whole distribution that :func:`token_stats` describes, rounded once to ``dtype``."""
    op = "token_probabilities"
    if not isinstance(dtype, mx.Dtype) or dtype not in LOGIT_TYPES:
        raise ValueError(f"[{op}] dtype must be bfloat16, float16 or float32, not {dtype}.")
    edits, truncation = (suppress_ids, repetition_penalty, recent_ids), (top_k, top_p, min_p)
    source = distribution(op, logits, temperature, softcap, edits, truncation, stream)
    source.settings.output_type = LOGIT_TYPES.index(dtype)
    (result,) = dispatch(contract.token_probabilities, source.filtered(), source.settings, stream)
    return result.squeeze(0, stream=stream) if logits.ndim == 1 else result


def top_two_margin(
    logits: mx.array,
    *,
    temperature: Temperature = 1.0,
    softcap: float | None = None,
    suppress_ids: TokenIds | None = None,
    repetition_penalty: float | None = None,
    recent_ids: TokenIds | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    stream: StreamOrDevice = None,
) -> mx.array:
    """The best probability less the second best. The options are those of :func:`token_stats`."""
    edits, truncation = (suppress_ids, repetition_penalty, recent_ids), (top_k, top_p, min_p)
    source = distribution("top_two_margin", logits, temperature, softcap, edits, truncation, stream)
    (result,) = dispatch(contract.top_two_margin, source.filtered(), source.settings, stream)
    return result.squeeze(0, stream=stream) if logits.ndim == 1 else result

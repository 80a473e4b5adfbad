"""The one draw that stands in for the hosts' samplers, with each row's own settings."""

import math
from functools import lru_cache
from typing import NamedTuple

import mlx.core as mx

from mlx_commit.backends.tracing import traced
from mlx_commit.contract.constants import Size
from mlx_commit.contract.logits import TOKEN_STATS
from mlx_commit.contract.schema import Results
from mlx_commit.ops.distribution import Distribution

MOST_TOP_TOKENS = int(Size.MOST_TOP_TOKENS)  # Beyond this, `top_tokens` is not fused.
_OP = "make_sampler"
_ALL_ALLOWED = 0xFFFFFFFF


class HostSampling(NamedTuple):
    """A request's settings, as the hosts read them.

    Each filter judges the whole distribution before the temperature, and ``top_k`` keeps exactly
    that many tokens, with the lowest ids in a tie. With ``top_p_last``, as in mlx-vlm's seeded
    samplers, ``top_p`` judges what ``top_k`` and the temperature have left.
    """

    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    min_tokens_to_keep: int = 1
    top_p_last: bool = False

    @property
    def sorts(self) -> bool:
        """Whether the host's sampler sorts the vocabulary."""
        return self.top_p < 1 or self.top_k > 0


class HostRows(NamedTuple):
    """Arrays with an entry for each row, or one for all. None stands for a filter that is off."""

    temperature: mx.array
    top_p: mx.array | None
    log_min_p: mx.array | None
    within_top_k: mx.array | None  # [rows, leaders]
    without_top_k: mx.array  # [rows, 1]
    leaders: int  # How many of the best tokens the filters look at.
    min_tokens_to_keep: int
    top_p_last: bool


@lru_cache(maxsize=256)
def row_settings(requests: tuple[HostSampling, ...]) -> HostRows:
    """The requests must agree on ``min_tokens_to_keep`` and ``top_p_last``."""
    temperature, top_p, min_p, top_k, fewest, top_p_last = zip(*requests, strict=True)
    leaders = max(*top_k, fewest[0] if any(min_p) else 0)
    # Made from lists, these arrays belong to no stream, so every thread can use them.
    return HostRows(
        mx.array(temperature, mx.float32),
        mx.array(top_p, mx.float32) if min(top_p) < 1 else None,
        mx.array([math.log(x) if x else -math.inf for x in min_p]) if any(min_p) else None,
        mx.array([[rank < k for rank in range(leaders)] for k in top_k]) if any(top_k) else None,
        mx.array([[not k] for k in top_k]),
        leaders,
        fewest[0],
        top_p_last[0],
    )


@traced
def draw(logits: mx.array, rows: HostRows, keys: mx.array) -> mx.array:
    """A uint32 token for each position. ``keys`` is ``[1 or batch, 2]``."""
    ids: mx.array = distribution(logits, rows).launch(TOKEN_STATS, keys=keys).sampled_ids
    return ids.reshape(logits.shape[:-1]).astype(mx.uint32)


def greedy(logits: mx.array) -> mx.array:
    """What ``mx.argmax`` gives."""
    found = Distribution.of(_OP, logits, {"temperature": 0}, None).launch(TOKEN_STATS)
    ids: mx.array = found.greedy_ids
    return ids.reshape(logits.shape[:-1]).astype(mx.uint32)


def distribution(logits: mx.array, rows: HostRows, masks: bool = True) -> Distribution:
    """What the rows draw from. Without ``masks``, ``top_k`` rewrites the logits instead."""
    whole = Distribution.of(_OP, logits, {}, None)
    kept, cutoff = whole.changed(temperature=rows.temperature), None
    if rows.top_p is not None and not rows.top_p_last:
        cutoff = whole.changed(top_p=rows.top_p).cut()["cutoff"]
    if rows.leaders:
        best = whole.leaders(rows.leaders)
        if rows.log_min_p is not None:
            least = _least_under_min_p(best, rows.log_min_p, rows.min_tokens_to_keep, logits.dtype)
            cutoff = least if cutoff is None else mx.maximum(cutoff, least)
        if rows.within_top_k is not None and masks:
            kept = kept.changed(allowed=_top_k_mask(whole, best, rows))
        elif rows.within_top_k is not None:
            kept = kept.changed(logits=only_leaders(whole.logits, best))
    if rows.top_p is not None and rows.top_p_last:
        return kept.changed(top_p=rows.top_p).cut()
    return kept.changed(cutoff=cutoff)


def only_leaders(logits: mx.array, best: Results) -> mx.array:
    """The logits, with ``-inf`` for all but these tokens."""
    # An id of -1 means that every finite token is in already, so any other id may stand in.
    ids = mx.maximum(best.ids, 0)
    rest = mx.where(_is_unusable(best), logits, -mx.inf)
    return mx.put_along_axis(rest, ids, mx.take_along_axis(logits, ids, axis=-1), axis=-1)


def _least_under_min_p(
    best: Results, log_min_p: mx.array, fewest: int, dtype: mx.Dtype
) -> mx.array:
    """Rounded as the hosts round it, which in 16 bits decides about whole groups of tokens."""
    least = best.leading_logits[..., 0].astype(dtype) + log_min_p.astype(dtype)
    return mx.minimum(least, best.leading_logits[..., fewest - 1])


def _top_k_mask(whole: Distribution, best: Results, rows: HostRows) -> mx.array:
    """A bitmask, because a cutoff would keep ties, which are common in 16 bits."""
    ids = mx.where(rows.within_top_k, best.ids, -1)  # type: ignore[arg-type]
    listed = whole.changed(suppress_ids=ids).edited()["suppressed"]  # One bit for each of the ids.
    words = listed.reshape(*ids.shape[:-1], -1)
    keeps_all = rows.without_top_k | _is_unusable(best)
    return mx.where(keeps_all, mx.array(_ALL_ALLOWED, mx.uint32), words)


def _is_unusable(best: Results) -> mx.array:
    """Such a position is left whole, so that a logit that has overflowed still wins."""
    return mx.isnan(best.logprobs[..., :1])

"""The one draw that stands in for the hosts' samplers, with each row's own settings."""

import math
from functools import cache, lru_cache, reduce
from typing import NamedTuple

import mlx.core as mx

from mlx_commit.backends.tracing import traced
from mlx_commit.contract.constants import Size
from mlx_commit.contract.logits import TOKEN_STATS
from mlx_commit.contract.logprobs import LEADERS_AND_CUTOFF
from mlx_commit.contract.schema import Results
from mlx_commit.ops.distribution import Distribution

MOST_TOP_TOKENS = int(Size.MOST_TOP_TOKENS)  # Beyond this, `top_tokens` is not fused.
_OP = "make_sampler"
_ALL_ALLOWED = 0xFFFFFFFF
# Each count of leaders is another trace on a GPU, so a top_k is rounded up to a power of two.
_FEWEST_LEADERS = 32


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
    top_p: mx.array | None  # of the rows that need a search of the vocabulary for it
    log_top_p: mx.array | None  # [rows, 1], of those whose top_k spares them the search
    log_min_p: mx.array | None
    top_k: mx.array | None  # [rows, 1]
    leaders: int  # How many of the best tokens the filters look at.
    min_tokens_to_keep: int
    top_p_last: bool


@lru_cache(maxsize=256)
def row_settings(requests: tuple[HostSampling, ...]) -> HostRows:
    """The requests must agree on ``min_tokens_to_keep`` and ``top_p_last``."""
    temperature, top_p, min_p, top_k, fewest, top_p_last = zip(*requests, strict=True)
    leaders = max(*top_k, fewest[0]) if any(min_p) or any(top_k) else 0
    if any(top_k):
        leaders = max(1 << (leaders - 1).bit_length(), _FEWEST_LEADERS)
    ranked = [bool(k) and not top_p_last[0] for k in top_k]
    searched_p = [1.0 if is_ranked else p for p, is_ranked in zip(top_p, ranked, strict=True)]
    ranked_p = [
        [math.log(p) if is_ranked and p < 1 else math.inf]
        for p, is_ranked in zip(top_p, ranked, strict=True)
    ]
    # Once the leaders are known these two cost little, and a batch's mix then selects no trace.
    is_batch = len(requests) > 1
    has_min_p = any(min_p) or (is_batch and any(top_k))
    has_ranked_p = any(ranked) and (is_batch or top_p[0] < 1)
    # Made from lists, these arrays belong to no stream, so every thread can use them.
    return HostRows(
        mx.array(temperature, mx.float32),
        mx.array(searched_p, mx.float32) if min(searched_p) < 1 else None,
        mx.array(ranked_p, mx.float32) if has_ranked_p else None,
        mx.array([math.log(x) if x else -math.inf for x in min_p]) if has_min_p else None,
        mx.array([[k] for k in top_k], mx.int32) if any(top_k) else None,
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
    kept = whole.changed(temperature=rows.temperature)
    best, cutoffs = _survey(whole, rows.leaders, None if rows.top_p_last else rows.top_p)
    if best is not None:
        if rows.log_top_p is not None:
            cutoffs.append(_least_in_nucleus(best, rows.log_top_p))
        if rows.log_min_p is not None:
            fewest = rows.min_tokens_to_keep
            cutoffs.append(_least_under_min_p(best, rows.log_min_p, fewest, logits.dtype))
        if rows.top_k is not None:
            top_k = _by_row(rows.top_k, best.ids)
            ids = mx.where(_ranks(rows.leaders) < top_k, best.ids, -1)
            keeps_all = (top_k == 0) | _is_unusable(best)
            if masks:
                kept = kept.changed(allowed=_mask_of(whole, ids, keeps_all))
            else:
                kept = kept.changed(logits=_only(whole.logits, ids, keeps_all))
    if rows.top_p is not None and rows.top_p_last:
        return kept.changed(top_p=rows.top_p).cut()
    return kept.changed(cutoff=reduce(mx.maximum, cutoffs) if cutoffs else None)


def _survey(
    whole: Distribution, count: int, top_p: mx.array | None
) -> tuple[Results | None, list[mx.array]]:
    """The best ``count`` tokens and the cutoff of ``top_p``, each only if it is wanted."""
    if top_p is None:
        return whole.leaders(count) if count else None, []
    if not count:
        return None, [whole.changed(top_p=top_p).cut()["cutoff"]]
    found = whole.launch(LEADERS_AND_CUTOFF, count <= MOST_TOP_TOKENS, top_p=top_p, count=count)
    return found, [found.least_kept]


@cache
def _ranks(count: int) -> mx.array:
    """Unlike ``mx.arange``, it is no launch."""
    return mx.array(list(range(count)))


def _only(logits: mx.array, ids: mx.array, keeps_all: mx.array) -> mx.array:
    ids = mx.where(ids < 0, mx.maximum(ids[..., :1], 0), ids)  # The best stands in for padding.
    rest = mx.where(keeps_all, logits, -mx.inf)
    return mx.put_along_axis(rest, ids, mx.take_along_axis(logits, ids, axis=-1), axis=-1)


def _mask_of(whole: Distribution, ids: mx.array, keeps_all: mx.array) -> mx.array:
    """A bitmask, because a cutoff would keep ties, which are common in 16 bits."""
    listed = whole.changed(suppress_ids=ids).edited()["suppressed"]  # One bit for each of the ids.
    words = listed.reshape(*ids.shape[:-1], -1)
    return mx.where(keeps_all, mx.array(_ALL_ALLOWED, mx.uint32), words)


def _least_in_nucleus(best: Results, log_top_p: mx.array) -> mx.array:
    """The cutoff of ``top_p``, or ``-inf`` if all the leaders together hold less than that."""
    reaches = mx.logcumsumexp(best.logprobs, axis=-1) >= _by_row(log_top_p, best.logprobs)
    return mx.where(reaches, best.leading_logits, -mx.inf).max(axis=-1)


def _least_under_min_p(
    best: Results, log_min_p: mx.array, fewest: int, dtype: mx.Dtype
) -> mx.array:
    """Rounded as the hosts round it, which in 16 bits decides about whole groups of tokens."""
    peak = best.leading_logits[..., 0]
    least = peak.astype(dtype) + _by_row(log_min_p, peak).astype(dtype)
    return mx.minimum(least, best.leading_logits[..., fewest - 1])


def _by_row(values: mx.array, like: mx.array) -> mx.array:
    """With an axis for each that ``like`` has between its rows and its tokens."""
    missing = like.ndim - values.ndim
    return mx.expand_dims(values, list(range(1, 1 + missing))) if missing else values


def _is_unusable(best: Results) -> mx.array:
    """Such a position is left whole, so that a logit that has overflowed still wins."""
    return mx.isnan(best.logprobs[..., :1])

"""A sampler for ``mlx_lm.generate(sampler=...)`` that never sorts the vocabulary."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import mlx.core as mx

from mlx_commit import active_backend, token_stats
from mlx_commit.contract.logits import TOKEN_STATS
from mlx_commit.ops.arguments import integer, number
from mlx_commit.ops.distribution import Distribution
from mlx_commit.ops.drawing import next_key

Sampler = Callable[[mx.array], mx.array]

_OP = "make_sampler"


def make_sampler(
    temp: float = 0.0,
    top_p: float = 0.0,
    min_p: float = 0.0,
    min_tokens_to_keep: int = 1,
    top_k: int = 0,
    xtc_probability: float = 0.0,
    xtc_threshold: float = 0.1,
    xtc_special_tokens: list[int] | None = None,
) -> Sampler:
    """Stand in for ``mlx_lm.sample_utils.make_sampler``: same arguments, same distribution.

    As in mlx-lm, and unlike in ``token_stats``, each filter judges the whole distribution before
    the temperature, and ``top_p=0`` is off. Tokens tied at the ``top_k`` cutoff all stay.
    XTC is not fused: with ``xtc_probability`` above 0 this returns mlx-lm's own sampler.

    Returns:
        A function from logits or log-probabilities, ``[..., vocab]``, to uint32 token ids.
    """
    number(_OP, "temp", temp, 0)
    number(_OP, "top_p", top_p, 0)
    number(_OP, "min_p", min_p, 0, 1)
    integer(_OP, "min_tokens_to_keep", min_tokens_to_keep, 1)
    top_k = max(integer(_OP, "top_k", top_k, -1), 0)
    if temp == 0:
        return _greedy
    if number(_OP, "xtc_probability", xtc_probability, 0, 1):
        from mlx_lm.sample_utils import make_sampler as make_unfused_sampler

        xtc = xtc_probability, xtc_threshold, xtc_special_tokens
        unfused: Sampler = make_unfused_sampler(temp, top_p, min_p, min_tokens_to_keep, top_k, *xtc)
        return unfused

    def sample(logits: mx.array) -> mx.array:
        cutoffs = [lowest_kept(logits, top_p=top_p)] if 0 < top_p < 1 else []
        if min_p and min_tokens_to_keep > 1:
            floor = lowest_kept(logits, top_k=min_tokens_to_keep)
            cutoffs += [
                mx.minimum(lowest_kept(logits, min_p=min_p), floor),
                lowest_kept(logits, top_k=top_k),
            ]
        elif min_p or top_k:
            cutoffs.append(lowest_kept(logits, top_k=top_k, min_p=min_p))
        cutoff = reduce(mx.maximum, cutoffs) if cutoffs else None
        source = Distribution.of(_OP, logits, {"temperature": temp}, None)
        drawn: mx.array = source.launch(TOKEN_STATS, cutoff=cutoff, keys=next_key()).sampled_ids
        return drawn.reshape(logits.shape[:-1]).astype(mx.uint32)

    return sample


def _greedy(logits: mx.array) -> mx.array:
    if active_backend() != "cpu":  # Elsewhere MLX's own argmax does less work.
        return mx.argmax(logits, axis=-1)
    return token_stats(logits, temperature=0).greedy_ids.astype(mx.uint32)


def lowest_kept(logits: mx.array, **filters: Any) -> mx.array:
    """The lowest logit that these filters keep at temperature 1."""
    source = Distribution.of(_OP, logits, filters, None)
    cutoff: mx.array | None = source.filtered()["cutoff"]
    return mx.full(source.logits.shape[:-1], -math.inf) if cutoff is None else cutoff

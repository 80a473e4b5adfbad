"""The steps from which both hosts build their samplers, with the hosts' argument names.

A host's sampler looks these up at each call. So it keeps its own order of filters, its rarer
filters still work, and a sampler made before the patch is covered.
"""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from mlx_commit import token_stats, top_tokens
from mlx_commit.integrations.lm_sampler import lowest_kept
from mlx_commit.integrations.patching import probes
from mlx_commit.integrations.patching.hook import Function
from mlx_commit.integrations.patching.payoff import can_read

MOST_TOP_TOKENS = 256  # Beyond this, `top_tokens` is not fused.


def apply_top_p(logprobs: mx.array, top_p: float) -> Any:
    if not (can_read(logprobs) and isinstance(top_p, float) and 0 < top_p < 1):
        return NotImplemented
    cutoff = lowest_kept(logprobs, top_p=top_p)
    cutoff = cutoff.reshape(*logprobs.shape[:-1], 1).astype(logprobs.dtype)
    return mx.where(logprobs < cutoff, -mx.inf, logprobs)


def apply_top_k(logprobs: mx.array, top_k: int) -> Any:
    """Exactly ``top_k`` tokens, as in the hosts. A cutoff would keep the ties of 16-bit floats."""
    if not (can_read(logprobs) and isinstance(top_k, int)):
        return NotImplemented
    if not 0 < top_k <= min(MOST_TOP_TOKENS, logprobs.shape[-1] - 1):
        return NotImplemented
    # An id of -1 means that every finite token is in already, so any other id may stand in.
    ids = mx.maximum(top_tokens(logprobs, top_k).ids, 0)
    nothing = mx.full(logprobs.shape, -mx.inf, logprobs.dtype)
    return mx.put_along_axis(nothing, ids, mx.take_along_axis(logprobs, ids, axis=-1), axis=-1)


def categorical_sampling(logits: mx.array, temp: float) -> Any:
    return draw(logits, temp)


def draw(logits: mx.array, temperature: float, key: mx.array | None = None, **filters: Any) -> Any:
    if not (can_read(logits) and isinstance(temperature, float | int) and temperature > 0):
        return NotImplemented
    stats = token_stats(logits, temperature=temperature, key=key, **filters)
    return stats.sampled_ids.astype(mx.uint32)


def probe_top_p(apply: Function) -> Iterator[mx.array]:
    for top_p in (0.55, 0.9):
        yield apply(probes.logprobs(), top_p)


def probe_top_k(apply: Function) -> Iterator[mx.array]:
    for top_k in (1, 3):
        yield apply(probes.logprobs(), top_k)


def probe_categorical(sample: Function) -> Iterator[probes.Draws]:
    for temperature in (0.25, 2.0):
        yield probes.Draws(sample(probes.repeated(temperature), temperature))

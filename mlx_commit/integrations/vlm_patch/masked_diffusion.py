"""Replacements for the samplers of LLaDA2 and Nemotron, with the host's argument names."""

from collections.abc import Callable
from typing import TypeVar

import mlx.core as mx

from mlx_commit import TokenStats, token_stats

Result = TypeVar("Result")


def _host_sampler(report: Callable[[TokenStats, mx.array, float], Result]) -> Callable[..., Result]:
    """A method that reads its options as these hosts do, and returns ``report`` of the draw."""

    def sample(
        self: object,
        logits: mx.array,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        rng: Callable[[], mx.array] | None = None,
    ) -> Result:
        if temperature == 0:
            top_k = top_p = rng = None
        elif top_p is not None and top_p <= 0:  # An empty nucleus still holds the best token.
            top_k, top_p = 1, None
        stats = token_stats(
            logits,
            temperature=temperature,
            top_k=None if top_k is None else max(top_k, 0),
            top_p=None if top_p is None else min(top_p, 1.0),
            key=None if rng is None else rng(),
        )
        return report(stats, logits, temperature)

    return sample


@_host_sampler
def llada2_sample(stats: TokenStats, *_: object) -> tuple[mx.array, mx.array]:
    return stats.sampled_ids.astype(mx.uint32), stats.sampled_confidence


@_host_sampler
def nemotron_sample(
    stats: TokenStats, logits: mx.array, temperature: float
) -> tuple[mx.array, mx.array]:
    score = _logit_of(stats.sampled_ids, logits)
    if temperature != 0:
        score = (score.astype(mx.float32) / temperature).astype(logits.dtype)
    # The host rounds the normalizer to the logits' dtype. In bfloat16 that moves a confidence by
    # several percent, so the exact one would commit other tokens.
    confidence = mx.exp(score - stats.log_normalizer.astype(logits.dtype))
    return stats.sampled_ids.astype(mx.uint32), confidence


@_host_sampler
def nemotron_sample_tokens(stats: TokenStats, *_: object) -> mx.array:
    return stats.sampled_ids.astype(mx.uint32)


def nemotron_score_in_chunks(
    weight: mx.array, x: mx.array, chunks: int, return_prob: bool
) -> mx.array | tuple[mx.array, mx.array] | None:
    """Greedy tokens from one slice of the head at a time. None declines, as in the host."""
    vocab_size, width = weight.shape
    if chunks <= 1 or vocab_size % chunks or x.shape[2:] != (width,) or x.dtype != weight.dtype:
        return None

    ids, peaks, normalizers = [], [], []
    for index, rows in enumerate(mx.split(weight, chunks)):
        logits = x @ rows.T
        stats = token_stats(logits, temperature=0)
        ids.append(stats.greedy_ids + index * len(rows))
        peaks.append(_logit_of(stats.greedy_ids, logits))
        normalizers.append(stats.log_normalizer)

    peak_by_chunk = mx.stack(peaks)
    winner = mx.argmax(peak_by_chunk, axis=0, keepdims=True)
    tokens = mx.take_along_axis(mx.stack(ids), winner, axis=0)[0]
    if not return_prob:
        return tokens
    log_confidence = peak_by_chunk.max(axis=0) - mx.logsumexp(mx.stack(normalizers), axis=0)
    return tokens, mx.exp(log_confidence).astype(x.dtype)


def _logit_of(ids: mx.array, logits: mx.array) -> mx.array:
    return mx.take_along_axis(logits, ids[..., None], axis=-1).squeeze(-1)

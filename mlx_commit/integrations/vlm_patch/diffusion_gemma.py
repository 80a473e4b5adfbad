"""Replacements for the helpers of DiffusionGemma's loop, with the host's argument names."""

import weakref
from collections.abc import Callable, Generator
from contextlib import closing
from contextvars import ContextVar
from typing import Any

import mlx.core as mx

from mlx_commit import (
    EntropyBound,
    Proposal,
    Threshold,
    TokenStats,
    token_probabilities,
    token_stats,
)


class _StepMemo:
    """The statistics of the logits that a denoising step is working on, kept while those live."""

    def __init__(self) -> None:
        self._entry: tuple[weakref.ref[mx.array], TokenStats, mx.array | None] | None = None

    def remember(self, logits: mx.array, stats: TokenStats, ids: mx.array | None) -> None:
        # Statistics that were never evaluated hold the logits' buffer, so they go when it does.
        self._entry = weakref.ref(logits, self._forget), stats, ids

    def recall(self, logits: mx.array, ids: mx.array | None) -> TokenStats | None:
        if self._entry is None:
            return None
        known_logits, stats, known_ids = self._entry
        return stats if known_logits() is logits and (ids is None or ids is known_ids) else None

    def _forget(self, _: object) -> None:
        self._entry = None


# An array can be overwritten in place, so being the same object proves nothing in general. It does
# inside the host's loop, whose code is fingerprinted, and a memo is set only while that code runs.
_memo: ContextVar[_StepMemo | None] = ContextVar("step_memo", default=None)


def stream_generate(
    original: Callable[..., Generator[Any, None, None]], /, *args: Any, **kwargs: Any
) -> Generator[Any, None, None]:
    """Run the host's loop, with one ``token_stats`` call a step serving all the helpers below."""
    memo = _StepMemo()
    with closing(original(*args, **kwargs)) as results:
        while True:
            token = _memo.set(memo)
            try:
                result = next(results)
            except StopIteration:
                return
            finally:
                _memo.reset(token)
            yield result


def sample_canvas(
    processed_logits: mx.array,
    dtype: mx.Dtype,
    temperature: float,
    rng: Callable[[], mx.array] | None = None,
) -> mx.array:
    from mlx_vlm.sample_utils import clamp_temperature

    temperature = max(clamp_temperature(temperature), 0.0)
    stats = token_stats(
        processed_logits,
        temperature=temperature,
        score_temperature=None if temperature in (0, 1) else 1.0,
        key=rng() if rng is not None and temperature > 0 else None,
    )
    ids = stats.sampled_ids.astype(dtype)
    if memo := _memo.get():
        memo.remember(processed_logits, stats, ids)
    return ids


def token_probability(processed_logits: mx.array, token_ids: mx.array) -> mx.array:
    return _step_stats(processed_logits, token_ids).sampled_confidence


def token_entropy(processed_logits: mx.array) -> mx.array:
    return _step_stats(processed_logits, None).entropy


def _step_stats(logits: mx.array, ids: mx.array | None) -> TokenStats:
    memo = _memo.get()
    if memo and (known := memo.recall(logits, ids)):
        return known
    stats = token_stats(logits, temperature=0, token_ids=ids)
    if memo:
        memo.remember(logits, stats, ids)
    return stats


def confidence_transfer_mask(
    confidence: mx.array, unrevealed_mask: mx.array, threshold: float, *, force_all: bool = False
) -> mx.array:
    if force_all:
        return unrevealed_mask
    return Threshold(threshold)(Proposal(confidence=confidence), unrevealed_mask)


def entropy_transfer_mask(entropy: mx.array, entropy_bound: float) -> mx.array:
    return EntropyBound(entropy_bound)(Proposal(entropy=entropy))


def self_conditioning(
    self: Any, processed_logits: mx.array, embedding_weight: mx.array | None
) -> mx.array:
    """The expected embedding. With a quantized table, ``embed_canvas`` works it out instead."""
    if self.prefers_logits_self_conditioning:
        return processed_logits
    assert embedding_weight is not None
    dtype = embedding_weight.dtype
    # The host rounds the logits before its softmax, and the model's next input depends on that.
    probabilities = token_probabilities(processed_logits.astype(dtype), dtype=dtype)
    scale: float = self.embed_scale
    return (probabilities @ embedding_weight) * scale


def embed_canvas(
    original: Callable[..., mx.array],
    /,
    self: Any,
    canvas_ids: mx.array,
    self_conditioning_logits: mx.array | None = None,
    self_conditioning_embeddings: mx.array | None = None,
) -> mx.array:
    """Turn logits into the expected embedding here, so that the host's own softmax is skipped."""
    if self_conditioning_logits is None or self_conditioning_embeddings is not None:
        return original(self, canvas_ids, self_conditioning_logits, self_conditioning_embeddings)

    table = self.embed_tokens
    dtype = table(canvas_ids).dtype
    if self.prefers_logits_self_conditioning:
        expected = mx.quantized_matmul(
            token_probabilities(self_conditioning_logits, dtype=dtype),
            table.weight,
            table.scales,
            table.biases,
            transpose=False,
            group_size=table.group_size,
            bits=table.bits,
            mode=table.mode,
        )
    else:
        logits_dtype = self_conditioning_logits.dtype
        expected = token_probabilities(self_conditioning_logits, dtype=logits_dtype) @ table.weight
    return original(self, canvas_ids, None, expected.astype(dtype) * self.embed_scale)

"""Mk1's statistics of the vocabulary, on `head_stats`. `compat.mk1` exports them.

Mk1 bounds its memory by chunks of the vocabulary, and `head_stats` by chunks of positions. So
`chunk_size` has no effect, and the four functions differ only in their arguments.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..ops.arguments import number
from ..ops.head import head_stats

VOCAB_CHUNK_SIZE = 262_144


@dataclass(frozen=True)
class VocabStatistics:
    """Each field has the shape of the hidden states without their last axis."""

    proposal: mx.array
    proposal_confidence: mx.array
    token_entropy: mx.array
    greedy_proposal: mx.array
    greedy_confidence: mx.array


def canvas_vocab_statistics(
    hidden: mx.array,
    weight: mx.array,
    *,
    temperature: float,
    softcap: float,
    chunk_size: int = VOCAB_CHUNK_SIZE,
    embed_as_linear: Callable[[mx.array], mx.array] | None = None,
) -> VocabStatistics:
    """Of hidden states ``[batch, canvas, dim]``. ``embed_as_linear`` stands in for ``weight``."""
    _require_axes(hidden, "batch", "canvas", "dim")
    return _statistics(
        hidden, weight if embed_as_linear is None else embed_as_linear, temperature, softcap
    )


def dense_vocab_statistics(
    hidden: mx.array,
    embed_as_linear: Callable[[mx.array], mx.array],
    *,
    temperature: float,
    softcap: float,
) -> VocabStatistics:
    """Of the logits ``embed_as_linear(hidden)``."""
    return _statistics(hidden, embed_as_linear, temperature, softcap)


def oneshot_vocab_statistics(
    hidden: mx.array, weight: mx.array, *, temperature: float, softcap: float
) -> VocabStatistics:
    """Of hidden states ``[rows, dim]`` under the head ``weight``, ``[vocab, dim]``."""
    _require_axes(hidden, "rows", "dim")
    return _statistics(hidden, weight, temperature, softcap)


def chunked_vocab_statistics(
    hidden: mx.array,
    weight: mx.array,
    *,
    temperature: float,
    softcap: float,
    chunk_size: int = VOCAB_CHUNK_SIZE,
    gumbel_noise: mx.array | None = None,
) -> VocabStatistics:
    """The same. With ``gumbel_noise``, ``[rows, vocab]``, pure MLX picks the best noisy score."""
    _require_axes(hidden, "rows", "dim")
    for name, value in (
        ("chunk_size", chunk_size),
        ("temperature", temperature),
        ("softcap", softcap),
    ):
        number("mk1", name, value, 0, above=True)
    proposal = None
    if gumbel_noise is not None:
        scores = softcap * mx.tanh((hidden @ weight.T).astype(mx.float32) / softcap) / temperature
        proposal = mx.argmax(scores + gumbel_noise, axis=-1).astype(mx.int32)
    return _statistics(hidden, weight, temperature, softcap, proposal)


def _require_axes(hidden: mx.array, *axes: str) -> None:
    if hidden.ndim != len(axes):
        raise ValueError(f"[mk1] hidden must be [{', '.join(axes)}], not of shape {hidden.shape}.")


def _statistics(
    hidden: mx.array, head: Any, temperature: float, softcap: float, ids: mx.array | None = None
) -> VocabStatistics:
    temperature = number("mk1", "temperature", temperature, 0, above=True)
    stats = head_stats(hidden, head, temperature=temperature, softcap=softcap, token_ids=ids)
    return VocabStatistics(
        proposal=stats.sampled_ids,
        proposal_confidence=stats.sampled_confidence,
        token_entropy=stats.entropy,
        greedy_proposal=stats.greedy_ids,
        greedy_confidence=stats.greedy_confidence,
    )

"""DiffusionGemma's self-conditioning: the expected embedding that a step hands to the next."""

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_commit import expected_embedding
from mlx_commit.integrations.patching import trials
from mlx_commit.integrations.patching.hook import Function, Hook

SPARSE_RESOLUTION = 4096
_TRIAL_WIDTH = 32


def from_dense_table(
    resolution: int | None, self: Any, processed_logits: mx.array, embedding_weight: mx.array | None
) -> Any:
    if self.prefers_logits_self_conditioning or embedding_weight is None:
        return NotImplemented  # The host passes the logits on, to `embed_canvas`.
    if resolution is None:
        # The host rounds the logits before its softmax, and the model's next input depends on that.
        processed_logits = processed_logits.astype(embedding_weight.dtype)
    expected = expected_embedding(processed_logits, embedding_weight, resolution=resolution)
    return expected * self.embed_scale


def embed_canvas(
    resolution: int | None,
    original: Function,
    /,
    self: Any,
    canvas_ids: mx.array,
    self_conditioning_logits: mx.array | None = None,
    self_conditioning_embeddings: mx.array | None = None,
) -> Any:
    """Turn logits into the expected embedding here, so that the host's own softmax is skipped."""
    if self_conditioning_logits is None or self_conditioning_embeddings is not None:
        return NotImplemented
    table = self.embed_tokens
    expected = expected_embedding(self_conditioning_logits, table, resolution=resolution)
    return original(self, canvas_ids, None, expected * self.embed_scale)


def _decoders() -> Iterator[Any]:
    """All that the two methods use of a decoder, with a dense and with a quantised table."""
    dense = nn.Embedding(trials.VOCAB, _TRIAL_WIDTH)  # type: ignore[attr-defined]
    for table in dense, dense.to_quantized(_TRIAL_WIDTH, 8):
        yield SimpleNamespace(
            embed_tokens=table,
            embed_scale=3.0,
            prefers_logits_self_conditioning=table is not dense,
            self_conditioning=lambda *embeddings: embeddings,
        )


def _try_dense(condition: Function) -> Iterator[mx.array]:
    for decoder in _decoders():
        weight = None if decoder.prefers_logits_self_conditioning else decoder.embed_tokens.weight
        yield condition(decoder, trials.logprobs()[None] / 2, weight)


def _try_canvas(embed: Function) -> Iterator[Any]:
    for decoder in _decoders():
        yield embed(decoder, mx.array([[1, 0, 6]]), trials.logprobs()[None] / 2)


def _hooks(resolution: int | None) -> tuple[Hook, ...]:
    decoder = "mlx_vlm.models.diffusion_gemma.language:DecoderModel."
    dense, canvas = partial(from_dense_table, resolution), partial(embed_canvas, resolution)
    return (
        Hook(decoder + "diffusion_self_conditioning", dense, _try_dense),
        Hook(decoder + "_embed_canvas", canvas, _try_canvas, wraps=True),
    )


HOOKS = _hooks(None)
SPARSE_HOOKS = _hooks(SPARSE_RESOLUTION)

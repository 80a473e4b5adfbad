"""mlx-vlm's DiffusionGemma on the rolling canvas, for text prompts.

Tested on a tiny model with random weights. Full-size weights have not been run.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_vlm.utils import load_config, load_model

from mlx_commit import token_probabilities
from mlx_commit.decoding import Canvas, CanvasRow
from mlx_commit.integrations.hub import (
    load_tokenizer,
    loading,
    model_folder,
    prepare_weights,
    require_kind,
    with_end_ids,
)
from mlx_commit.integrations.text import PREFILL_CHUNK, TextModel


class DiffusionGemmaCanvas:
    """DiffusionGemma as a `CanvasModel`, for one decode.

    Committed tokens go through the encoder once, into the row's own cache. The per-position state
    is the self-conditioning signal: the expected embedding under the logits divided by
    `temperature`. Its zeros at a new position are what the model gets in a first step.
    """

    def __init__(self, module: Any, temperature: float = 0.8) -> None:
        self.module = module
        self.temperature = temperature
        self._caches: dict[int, Any] = {}

    def __call__(
        self, rows: tuple[CanvasRow, ...], state: mx.array | None, /
    ) -> tuple[mx.array, mx.array]:
        # A call without state starts a decode. After that, only finished rows lose their cache.
        self._caches = {
            row.row: self.module.make_cache() if state is None else self._caches[row.row]
            for row in rows
        }
        # mlx-vlm's decoder takes one offset for a whole batch, and ours differ from row to row.
        outputs = [
            self._row_logits(row, None if state is None else state[place][None])
            for place, row in enumerate(rows)
        ]
        logits = outputs[0] if len(outputs) == 1 else mx.concatenate(outputs)
        return logits, self._expected_embedding(logits)

    def _row_logits(self, row: CanvasRow, signal: mx.array | None) -> mx.array:
        cache = self._caches[row.row]
        for start in range(cache[0].offset, len(row.context), PREFILL_CHUNK):
            end = start + PREFILL_CHUNK
            self.module.diffusion_update_cache(mx.array([row.context[start:end]]), cache=cache)
            if end < len(row.context):
                mx.eval([layer.state for layer in cache])
        output = self.module(
            canvas_ids=mx.array([row.canvas]), cache=cache, self_conditioning_embeddings=signal
        )
        logits: mx.array = output.logits
        return logits

    def _expected_embedding(self, logits: mx.array) -> mx.array:
        decoder = self.module.model.decoder
        table = decoder.embed_tokens
        dtype = decoder.norm.weight.dtype
        probabilities = token_probabilities(logits, dtype=dtype, temperature=self.temperature)
        if "scales" in table:
            embedding = mx.quantized_matmul(
                probabilities,
                table.weight,
                table.scales,
                table.get("biases"),
                transpose=False,
                group_size=table.group_size,
                bits=table.bits,
                mode=table.mode,
            )
        else:
            embedding = probabilities @ table.weight
        return embedding * float(decoder.embed_scale)


@dataclass
class DiffusionLM(TextModel):
    """A loaded DiffusionGemma."""

    def model(self) -> DiffusionGemmaCanvas:
        return DiffusionGemmaCanvas(self.module)

    def canvas(self, width: int | None = None) -> Canvas:
        """The canvas that the model was trained on, or a narrower one."""
        trained = self.module.config.canvas_length
        if width is not None and width > trained:
            raise ValueError(f"a width of {width} is past the model's canvas of {trained}")
        return Canvas(width or trained, vocab_size=self.module.config.text_config.vocab_size)


def load_diffusion(name: str | Path, *, trust_remote_code: bool = False) -> DiffusionLM:
    """Load DiffusionGemma from a hub name or a folder. `trust_remote_code` runs its own Python."""
    require_kind(name, "diffusion")
    tokenizer = load_tokenizer(name, trust_remote_code=trust_remote_code)
    folder = model_folder(name, trust_remote_code=trust_remote_code)
    with loading(name):
        module = load_model(folder, lazy=True, trust_remote_code=trust_remote_code)
        config = with_end_ids(load_config(folder), folder, tokenizer)
        return DiffusionLM(prepare_weights(module), tokenizer, config)

"""Decoding loops that drive a model with the fused ops. They need nothing but MLX."""

from mlx_commit.decoding.adapters import decode_causal_canvas, decode_masks
from mlx_commit.decoding.autoregressive import decode_tokens
from mlx_commit.decoding.canvas import Canvas, Commit, decode_canvas
from mlx_commit.decoding.lookup import PromptLookup
from mlx_commit.decoding.protocols import (
    CanvasModel,
    CanvasRow,
    CausalModel,
    Drafter,
    MaskedModel,
    TokenIds,
)
from mlx_commit.decoding.results import DecodeError, DecodeInterrupt, Decoding, Result, Step
from mlx_commit.decoding.settings import GREEDY, Sampling, Stopping

__all__ = [
    "GREEDY",
    "Canvas",
    "CanvasModel",
    "CanvasRow",
    "CausalModel",
    "Commit",
    "DecodeError",
    "DecodeInterrupt",
    "Decoding",
    "Drafter",
    "MaskedModel",
    "PromptLookup",
    "Result",
    "Sampling",
    "Step",
    "Stopping",
    "TokenIds",
    "decode_canvas",
    "decode_causal_canvas",
    "decode_masks",
    "decode_tokens",
]

"""Decoding loops that drive a model with the fused ops. They need nothing but MLX."""

from mlx_commit.decoding.drafts.lookup import PromptLookup
from mlx_commit.decoding.drafts.model import ModelDrafter
from mlx_commit.decoding.loops.adapters import (
    decode_causal_canvas,
    decode_masks,
    masked_block_model,
)
from mlx_commit.decoding.loops.autoregressive import decode_tokens
from mlx_commit.decoding.loops.blocks import Blocks, decode_blocks
from mlx_commit.decoding.loops.canvas import Canvas, decode_canvas
from mlx_commit.decoding.loops.decision import Commit
from mlx_commit.decoding.loops.schedules import EarlyStop, Progress, even_share, linear
from mlx_commit.decoding.loops.state import Unshifted
from mlx_commit.decoding.loops.stepping import BatchDecoding, Decoding
from mlx_commit.decoding.protocols import (
    BlockModel,
    BlockRow,
    CanvasModel,
    CanvasRow,
    CausalModel,
    Drafter,
    FeedbackModel,
    Grammar,
    LastStep,
    MaskedModel,
    TokenIds,
)
from mlx_commit.decoding.results import DecodeError, DecodeInterrupt, Result, Step
from mlx_commit.decoding.sampler.engine import BatchSampler
from mlx_commit.decoding.settings import GREEDY, Sampling, Stopping
from mlx_commit.decoding.views import TokenView

__all__ = [
    "GREEDY",
    "BatchDecoding",
    "BatchSampler",
    "BlockModel",
    "BlockRow",
    "Blocks",
    "Canvas",
    "CanvasModel",
    "CanvasRow",
    "CausalModel",
    "Commit",
    "DecodeError",
    "DecodeInterrupt",
    "Decoding",
    "Drafter",
    "EarlyStop",
    "FeedbackModel",
    "Grammar",
    "LastStep",
    "MaskedModel",
    "ModelDrafter",
    "Progress",
    "PromptLookup",
    "Result",
    "Sampling",
    "Step",
    "Stopping",
    "TokenIds",
    "TokenView",
    "Unshifted",
    "decode_blocks",
    "decode_canvas",
    "decode_causal_canvas",
    "decode_masks",
    "decode_tokens",
    "even_share",
    "linear",
    "masked_block_model",
]

"""The kernel of a serving step: a draw, its log-probability, and the likeliest tokens."""

from ctypes import c_int32
from dataclasses import replace

import mlx.core as mx

from .logits import EVERY_OPTION, FILTERED, KEYS, LOG_TOLERANCE, SUMMARIZE_TWICE
from .logprobs import TOP_TOKENS, Leaders
from .schema import Extent, Kernel, Operand, Operands, Output


class Reporting(Leaders):
    _fields_ = (("processed", c_int32),)  # describe the edited distribution, not the model's own


def _summarizing(given: Operands, settings: Reporting) -> list[Kernel]:
    """The model's own distribution has summaries of its own, unless it is the one drawn from."""
    first, *rest = TOP_TOKENS.work.stages(given, settings)
    has_arrays = any(getattr(given, name) is not None for name in EVERY_OPTION)
    differs = has_arrays or settings.min_p or settings.temperature not in (0, 1)
    return [SUMMARIZE_TWICE if differs and not settings.processed else first, *rest]


SAMPLE_TOKENS = Kernel(
    "sample_tokens",
    Reporting,
    inputs=(*FILTERED, KEYS),
    # Where nothing can be drawn, all ids are -1 and all log-probabilities NaN.
    outputs=(
        Output("sampled_ids", mx.int32, Extent.POSITION),
        Output("sampled_logprobs", mx.float32, Extent.POSITION, tolerance=LOG_TOLERANCE),
        # No output may be empty, so at a count of 0 these have one blank entry.
        *(replace(x, length=lambda _, settings: settings.count or 1) for x in TOP_TOKENS.outputs),
    ),
    work=replace(
        TOP_TOKENS.work,
        stages=_summarizing,
        staged=(
            *TOP_TOKENS.work.staged,
            Operand("own_summaries", mx.float32, Extent.POSITION, optional=True),
        ),
    ),
    differentiable=True,
)

"""The kernels that give the log-probabilities of a few tokens, and their backward pass."""

from ctypes import c_int32
from dataclasses import replace

import mlx.core as mx

from .constants import Size
from .logits import (
    FILTERED,
    FIND_CUTOFF,
    LOG_TOLERANCE,
    LOGIT_TOLERANCE,
    LOGITS,
    ON_LEADERS,
    ON_LOGITS,
    PROBABILITY_TOLERANCE,
    TEMPERATURE,
    Filters,
    Scaling,
)
from .schema import Extent, Kernel, Operand, Operands, Output, Threads, Unit, Work

_TOKEN_IDS = Operand("token_ids", mx.int32, Extent.POSITION)
_IGNORE_INDEX = Operand("ignore_index", mx.int64, Extent.SHARED, optional=True, exact=True)

# It reads the logits once and writes their gradient. A position has at most
# `Size.MOST_TOP_TOKENS` ids.
LOGPROBS_GRADIENT = Kernel(
    "logprobs_gradient",
    Scaling,
    inputs=(
        LOGITS,
        TEMPERATURE,
        _TOKEN_IDS,
        _IGNORE_INDEX,
        Operand("peak", mx.float32, Extent.POSITION, exact=True),
        Operand("rivals", mx.float32, Extent.POSITION, exact=True),
        Operand("cotangents", mx.float32, Extent.POSITION, exact=True),
    ),
    outputs=(
        Output(
            "gradient",
            lambda given, _: given.logits.dtype,
            Extent.POSITION,
            length=lambda given, _: given.logits.shape[-1],
            tolerance=PROBABILITY_TOLERANCE,
        ),
    ),
    work=Work(
        Unit.POSITION,
        Threads.SIMDGROUP_PER_TILE,
        grain=1 << 18,
        overwrites=True,
        suits_gpu=ON_LOGITS.suits_gpu,
    ),
    differentiable=True,
)


class Leaders(Scaling):
    _fields_ = (("count", c_int32),)


def _count(_: Operands, settings: Leaders) -> int:
    return int(settings.count)


TOP_TOKENS = Kernel(
    "top_tokens",
    Leaders,
    inputs=FILTERED,
    outputs=(
        Output("ids", mx.int32, Extent.POSITION, length=_count),
        Output("logprobs", mx.float32, Extent.POSITION, length=_count, tolerance=LOG_TOLERANCE),
        # Once edited. An unusable position has its peak throughout.
        Output(
            "leading_logits", mx.float32, Extent.POSITION, length=_count, tolerance=LOGIT_TOLERANCE
        ),
    ),
    work=ON_LEADERS,
    differentiable=True,
)


class FilteredLeaders(Filters):
    _fields_ = (("count", c_int32),)


# Both from one summary of the logits. The leaders are those before any filter.
LEADERS_AND_CUTOFF = replace(
    FIND_CUTOFF,
    name="leaders_and_cutoff",
    settings=FilteredLeaders,
    outputs=(*FIND_CUTOFF.outputs, *TOP_TOKENS.outputs),
)


def _backward(given: Operands, settings: Scaling) -> Kernel | None:
    """Edits and filters are rare in training, and are left to pure MLX."""
    names = {name for name, x in given._asdict().items() if x is not None}
    is_plain = names <= set(LOGPROBS_GRADIENT.Operands._fields) and not settings.min_p
    is_few = given.token_ids.shape[-1] <= Size.MOST_TOP_TOKENS
    return LOGPROBS_GRADIENT if is_plain and is_few else None


TOKEN_LOGPROBS = Kernel(
    "token_logprobs",
    Scaling,
    inputs=(*FILTERED, _TOKEN_IDS, _IGNORE_INDEX),
    outputs=(
        Output(
            "logprobs",
            mx.float32,
            Extent.POSITION,
            length=lambda given, _: given.token_ids.shape[-1],
            tolerance=LOG_TOLERANCE,
        ),
        # For the backward pass: the highest logit, and the mass of the other tokens beside its 1.
        # The mass is NaN at an unusable position, and may be where every id is ignored.
        Output("peak", mx.float32, Extent.POSITION, tolerance=LOGIT_TOLERANCE),
        Output("rivals", mx.float32, Extent.POSITION, tolerance=LOG_TOLERANCE),
    ),
    work=replace(ON_LOGITS, scratch=1),
    differentiable=True,
    backward=_backward,
)

"""The kernels that give the log-probabilities of a few tokens."""

from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx

from .gradient import IGNORE_INDEX, LOGPROBS_GRADIENT, asked_ids
from .logits import (
    EVERY_OPTION,
    FILTERED,
    LOG_TOLERANCE,
    LOGIT_TOLERANCE,
    ON_LOGITS,
    long_probe,
    odd_probes,
)
from .samples import (
    EARLY_TOKENS,
    LATE_TOKENS,
    LONG_VOCAB,
    LONGEST_VOCAB,
    VOCAB,
    in_pairs,
    longest_row,
)
from .schema import Extent, Kernel, Operand, Operands, Output, Probe, Results, Threads
from .settings import Leaders, Scaling, Size

POSITION = Extent.POSITION


def _count(_: Operands, settings: Leaders) -> int:
    return int(settings.count)


def _usable_logits(_: Operands, found: Results) -> Results:
    return found._replace(
        leading_logits=mx.where(mx.isnan(found.logprobs), 0, found.leading_logits)
    )


_TIED_VOCAB = 3 * VOCAB  # more tiles than a threadgroup has simdgroups


def _few_values(vocab: int) -> list[Any]:
    """Ties in every tile."""
    return [[float(token % period == 0) for token in range(vocab)] for period in (97, 89)]


TOP_TOKENS = Kernel(
    "top_tokens",
    Leaders,
    inputs=FILTERED,
    outputs=(
        Output("ids", mx.int32, POSITION, _count),
        Output("logprobs", mx.float32, POSITION, _count, LOG_TOLERANCE),
        # Once edited. An unusable position has its peak throughout.
        Output("leading_logits", mx.float32, POSITION, _count, LOGIT_TOLERANCE),
    ),
    work=replace(ON_LOGITS, threads=Threads.THREADGROUP, scratch=1),
    probes=(
        Probe(Leaders(VOCAB, 1, 0, count=3)),
        Probe(Leaders(VOCAB, 1, 30, count=9), EVERY_OPTION),
        Probe(Leaders(VOCAB, 0.5, 0, count=256), samples={"logits": partial(_few_values, VOCAB)}),
        Probe(
            Leaders(_TIED_VOCAB, 1, 0, count=3),
            samples={"logits": partial(_few_values, _TIED_VOCAB)},
        ),
        *odd_probes(Leaders(VOCAB, 1, 0, count=5)),
        long_probe(Leaders(LONG_VOCAB, 1, 0, count=7)),
        Probe(Leaders(LONGEST_VOCAB, 1, 0, count=4), samples={"logits": longest_row}),
    ),
    observe=_usable_logits,
    differentiable=True,
)


def _backward(given: Operands, settings: Scaling) -> Kernel | None:
    """Edits and filters are rare in training, and are left to pure MLX."""
    names = {name for name, x in given._asdict().items() if x is not None}
    is_plain = names <= set(LOGPROBS_GRADIENT.Operands._fields) and not settings.min_p
    is_few = given.token_ids.shape[-1] <= Size.MOST_TOP_TOKENS
    return LOGPROBS_GRADIENT if is_plain and is_few else None


def _usable_masses(_: Operands, found: Results) -> Results:
    peak = mx.where(mx.isnan(found.rivals, stream=mx.cpu), 0, found.peak, stream=mx.cpu)
    return found._replace(peak=peak, rivals=mx.log1p(found.rivals, stream=mx.cpu))


TOKEN_LOGPROBS = Kernel(
    "token_logprobs",
    Scaling,
    inputs=(*FILTERED, Operand("token_ids", mx.int32, POSITION, asked_ids), IGNORE_INDEX),
    outputs=(
        Output(
            "logprobs",
            mx.float32,
            POSITION,
            lambda given, _: given.token_ids.shape[-1],
            LOG_TOLERANCE,
        ),
        # For the backward pass: the highest logit, and the mass of the other tokens beside its 1.
        # The mass is NaN at an unusable position, and may be where every id is ignored.
        Output("peak", mx.float32, POSITION, tolerance=LOGIT_TOLERANCE),
        Output("rivals", mx.float32, POSITION, tolerance=LOG_TOLERANCE),
    ),
    work=replace(ON_LOGITS, scratch=1),
    probes=(
        Probe(Scaling(VOCAB, 0.1, 0), ["ignore_index"]),
        Probe(Scaling(VOCAB, 1, 30), EVERY_OPTION),
        *odd_probes(Scaling(VOCAB, 1, 0), token_ids=lambda: in_pairs(asked_ids())),
        long_probe(
            Scaling(LONG_VOCAB, 1, 0), token_ids=lambda: [[[[*EARLY_TOKENS, *LATE_TOKENS]]] * 2]
        ),
    ),
    observe=_usable_masses,
    differentiable=True,
    backward=_backward,
)

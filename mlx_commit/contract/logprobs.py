"""The kernels that give the log-probabilities of a few tokens."""

from dataclasses import replace
from typing import Any

import mlx.core as mx

from .logits import EVERY_OPTION, FILTERED, LOG_TOLERANCE, ON_LOGITS
from .samples import VOCAB, in_pairs, vocabulary
from .schema import Extent, Kernel, Operand, Operands, Output, Probe, Results, Threads
from .settings import Leaders, Scaling

POSITION = Extent.POSITION


def _count(_: Operands, settings: Leaders) -> int:
    return int(settings.count)


def _usable_logits(_: Operands, found: Results) -> Results:
    return found._replace(
        leading_logits=mx.where(mx.isnan(found.logprobs), 0, found.leading_logits)
    )


def _few_values() -> list[Any]:
    """Ties in every tile."""
    return [[float(token * (row + 3) % 97 == 0) for token in range(VOCAB)] for row in range(2)]


TOP_TOKENS = Kernel(
    "top_tokens",
    Leaders,
    inputs=FILTERED,
    outputs=(
        Output("ids", mx.int32, POSITION, _count),
        Output("logprobs", mx.float32, POSITION, _count, LOG_TOLERANCE),
        # Once edited. An unusable position has its peak throughout.
        Output("leading_logits", mx.float32, POSITION, _count, 4e-6),
    ),
    work=replace(ON_LOGITS, threads=Threads.THREADGROUP, scratch=1),
    probes=(
        Probe(Leaders(VOCAB, 1, 0, count=3)),
        Probe(Leaders(VOCAB, 1, 30, count=9), EVERY_OPTION),
        Probe(Leaders(VOCAB, 0.5, 0, count=256), samples={"logits": _few_values}),
    ),
    observe=_usable_logits,
    differentiable=True,
)


def _asked_ids() -> list[Any]:
    return in_pairs([[*tokens, -1, VOCAB, *range(20)] for tokens in vocabulary().likely])


TOKEN_LOGPROBS = Kernel(
    "token_logprobs",
    Scaling,
    inputs=(*FILTERED, Operand("token_ids", mx.int32, POSITION, _asked_ids)),
    outputs=(
        Output(
            "logprobs",
            mx.float32,
            POSITION,
            lambda given, _: given.token_ids.shape[-1],
            LOG_TOLERANCE,
        ),
    ),
    work=ON_LOGITS,
    probes=(Probe(Scaling(VOCAB, 0.1, 0)), Probe(Scaling(VOCAB, 1, 30), EVERY_OPTION)),
    differentiable=True,
)

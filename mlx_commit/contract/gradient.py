"""The backward pass of `token_logprobs`, which reads the logits once and writes their gradient."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import mlx.core as mx

from .logits import EDITED, PROBABILITY_TOLERANCE
from .samples import (
    EARLY_TOKENS,
    LATE_TOKENS,
    LONG_VOCAB,
    VOCAB,
    in_pairs,
    long_rows,
    odd_rows,
    vocabulary,
)
from .schema import Extent, Kernel, Operand, Operands, Output, Probe, Results, Threads, Unit, Work
from .settings import Scaling

POSITION = Extent.POSITION

IGNORE_INDEX = Operand(
    "ignore_index", mx.int64, Extent.SHARED, lambda: [3], optional=True, exact=True
)


def asked_ids() -> list[Any]:
    """Likely, barred and repeated tokens, and some outside the vocabulary."""
    return in_pairs([[*tokens, -1, VOCAB, *range(20), 0] for tokens in vocabulary().likely])


def _by_position(function: Callable[..., Any], *nested: list[Any]) -> Any:
    if isinstance(nested[0][0], list):
        return [_by_position(function, *parts) for parts in zip(*nested, strict=True)]
    return function(*nested)


def _probe(
    settings: Scaling, logits: Callable[[], list[Any]], ids: Callable[[], list[Any]], *given: str
) -> Probe:
    """With what the forward pass would find, so of logits that every float type holds exactly."""
    cap, temperature = settings.softcap, 1.5 if "temperature" in given else settings.temperature

    def score(x: float) -> float:
        return (cap * math.tanh(x / cap) if cap and x != -math.inf else x) / temperature

    def rivals(row: list[float]) -> float:
        best = score(max(row))
        return sum(math.exp(score(x) - best) for x in row) - 1

    def quarters(row: list[float]) -> list[float]:
        return [round(4 * x) / 4 if math.isfinite(x) else x for x in row]

    def cotangents(tokens: list[int]) -> list[float]:
        # A position whose first two tokens are odd has none.
        return [(i % 5 - 1) / 32 * (1 - tokens[0] * tokens[1] % 2) for i in range(len(tokens))]

    rows = cache(lambda: _by_position(quarters, logits()))
    samples: dict[str, Callable[[], Any]] = {
        "logits": rows,
        "temperature": lambda: [temperature],
        "token_ids": ids,
        "peak": lambda: _by_position(max, rows()),
        "rivals": lambda: _by_position(rivals, rows()),
        "cotangents": lambda: _by_position(cotangents, ids()),
    }
    return Probe(settings, given, samples)


def _usable_gradient(given: Operands, found: Results) -> Results:
    unusable = mx.expand_dims(mx.isnan(given.rivals, stream=mx.cpu), -1, stream=mx.cpu)
    return found._replace(gradient=mx.where(unusable, 0, found.gradient, stream=mx.cpu))


def _long_ids() -> list[Any]:
    return [[[[*EARLY_TOKENS, *LATE_TOKENS]], [[*LATE_TOKENS[::-1], *EARLY_TOKENS]]]]


_LOGITS, _TEMPERATURE = EDITED[:2]

# A position has at most `Size.MOST_TOP_TOKENS` ids.
LOGPROBS_GRADIENT = Kernel(
    "logprobs_gradient",
    Scaling,
    inputs=(
        _LOGITS,
        _TEMPERATURE,
        Operand("token_ids", mx.int32, POSITION, list),
        IGNORE_INDEX,
        *(
            Operand(name, mx.float32, POSITION, list, exact=True)
            for name in ("peak", "rivals", "cotangents")
        ),
    ),
    outputs=(
        Output(
            "gradient",
            lambda given, _: given.logits.dtype,
            POSITION,
            lambda given, _: given.logits.shape[-1],
            PROBABILITY_TOLERANCE,
        ),
    ),
    work=Work(
        Unit.POSITION,
        Threads.SIMDGROUP_PER_TILE,
        grain=1 << 18,
        overwrites=True,
        suits_gpu=lambda _, vocab: vocab <= 2**24,
    ),
    probes=(
        _probe(Scaling(VOCAB, 0.5, 0), _LOGITS.sample, asked_ids, "ignore_index"),
        replace(
            _probe(Scaling(VOCAB, 1, 30), odd_rows, lambda: in_pairs(asked_ids()), "temperature"),
            strided=True,
        ),
        _probe(Scaling(LONG_VOCAB, 1, 0), long_rows, _long_ids),
    ),
    observe=_usable_gradient,
    differentiable=True,
)

"""The kernel of a serving step: a draw, its log-probability, and the likeliest tokens."""

from dataclasses import replace

import mlx.core as mx

from .logits import (
    EVERY_OPTION,
    FILTERED,
    KEYS,
    LOG_TOLERANCE,
    SUMMARIZE_TWICE,
    long_probe,
    odd_probes,
    two_keys,
)
from .logprobs import TOP_TOKENS
from .samples import LONG_VOCAB, LONGEST_VOCAB, VOCAB, longest_row
from .schema import Extent, Kernel, Mismatch, Operand, Operands, Output, Probe, Results
from .settings import Reporting


def _summarizing(given: Operands, settings: Reporting) -> list[Kernel]:
    """The model's own distribution has summaries of its own, unless it is the one drawn from."""
    first, *rest = TOP_TOKENS.work.stages(given, settings)
    has_arrays = any(getattr(given, name) is not None for name in EVERY_OPTION)
    differs = has_arrays or settings.min_p or settings.temperature not in (0, 1)
    return [SUMMARIZE_TWICE if differs and not settings.processed else first, *rest]


def _explores(given: Operands, found: Results) -> Results:
    drawn, greedy = found.sampled_ids, found.ids[..., 0]
    if given.keys is not None and mx.all((drawn < 0) | mx.equal(drawn, greedy)):
        raise Mismatch("every draw is the greedy token.")
    return found._replace(leading_logits=mx.where(found.ids < 0, 0, found.leading_logits))


SAMPLE_TOKENS = Kernel(
    "sample_tokens",
    Reporting,
    inputs=(*FILTERED, KEYS),
    # Where nothing can be drawn, all ids are -1 and all log-probabilities NaN.
    outputs=(
        Output("sampled_ids", mx.int32, Extent.POSITION),
        Output("sampled_logprobs", mx.float32, Extent.POSITION, tolerance=LOG_TOLERANCE),
        *TOP_TOKENS.outputs,
    ),
    work=replace(
        TOP_TOKENS.work,
        stages=_summarizing,
        staged=(
            *TOP_TOKENS.work.staged,
            Operand("own_summaries", mx.float32, Extent.POSITION, list, optional=True),
        ),
    ),
    probes=(
        Probe(Reporting(VOCAB, 1, 0, count=3), ["keys"]),
        Probe(Reporting(VOCAB, 0.7, 0, count=256), ["keys"]),
        Probe(Reporting(VOCAB, 1, 30, count=9), [*EVERY_OPTION, "keys"]),
        Probe(Reporting(VOCAB, 1, 30, count=9, processed=True), EVERY_OPTION),
        *odd_probes(Reporting(VOCAB, 1, 0, count=5), keys=two_keys),
        long_probe(Reporting(LONG_VOCAB, 1, 0, count=7), keys=two_keys),
        *odd_probes(Reporting(VOCAB, 1, 0, count=2, processed=True))[:1],
        Probe(Reporting(LONGEST_VOCAB, 1, 0, count=4), samples={"logits": longest_row}),
    ),
    observe=_explores,
    draws=True,
    differentiable=True,
)

"""The kernels of speculative sampling, on the target's logits [batch, drafts + 1, vocab].

The target gives a token the probability p, and the drafter gave it q. Each position is settled by
itself: it keeps its draft with probability min(1, p / q), or else redraws from the target's excess,
max(p - q, 0). The excess never holds the draft, so a row ends at the first token that differs.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mlx.core as mx

from .logits import EVERY_OPTION, FILTERED, KEYS, ON_LOGITS, long_probe, odd_probes, two_keys
from .policy import LIGHT_ROWS, STOP_IDS, TOKEN_IDS
from .samples import LONG_VOCAB, ROWS, VOCAB, canvas, vocabulary
from .schema import Extent, Kernel, Mismatch, Operand, Operands, Output, Probe, Results, Sample
from .settings import Redrawing, Selection

POSITION, ROW, RUN, SHARED = Extent


def _drafts(given: Operands, _: object = None) -> int:
    return int(given.logits.shape[1] - 1)


def _of_drafts(name: str, dtype: mx.Dtype, sample: Callable[[], Any], **options: Any) -> Operand:
    usual = Operand(name, dtype, ROW, sample, optional=True, exact=True, length=_drafts)
    return replace(usual, **options)


def _draft_ids() -> list[list[int]]:
    """One that the target rules out, one that must be kept, one that may be, and none."""
    likely = vocabulary().likely
    return [[likely[0][1]], [likely[2][9]], [likely[4][8]], [-1]]


def _draft_logits() -> list[Any]:
    """The drafter doubts two of the target's likely tokens, and overrates the others."""
    rows = [[-20.0] * VOCAB for _ in range(0, ROWS, 2)]
    for row, tokens in zip(rows, vocabulary().likely[::2], strict=True):
        for token in {*tokens} - {*tokens[9:11]}:
            row[token] = 0.0
    return [[row] for row in rows]


def _explores(given: Operands, found: Results) -> Results:
    drawn, greedy = found.token_ids, mx.argmax(given.logits, axis=-1)
    if given.keys is not None and mx.all((drawn < 0) | mx.equal(drawn, greedy)):
        raise Mismatch("every draw is the greedy token.")
    return found


_DRAFTER = "draft_ids", "draft_logits", "draft_peak", "draft_confidence"
# A drafter that overrates every token, and in one row drafts past the vocabulary.
_NO_EXCESS: dict[str, Sample] = {
    "draft_logits": lambda: [[[0.5] * VOCAB]] * 4,
    "draft_ids": lambda: [*_draft_ids()[:3], [VOCAB]],
}

SETTLE_DRAFTS = Kernel(
    "settle_drafts",
    Redrawing,
    inputs=(
        *FILTERED,
        KEYS,
        _of_drafts("draft_ids", mx.int32, _draft_ids, exact=False),
        _of_drafts(
            "draft_logits",
            mx.bfloat16,
            _draft_logits,
            exact=False,
            in_place=True,
            length=lambda given, settings: _drafts(given) * settings.vocab,
        ),
        # The drafter's highest logit and its probability. Where that is NaN, the draft is certain.
        _of_drafts("draft_peak", mx.float32, lambda: [[0.5]] * 4),
        _of_drafts("draft_confidence", mx.float32, lambda: [[0.9], [0.9], [math.nan], [0.9]]),
        _of_drafts("draft_cutoff", mx.float32, lambda: [[-5.0]] * 4),
    ),
    outputs=(Output("token_ids", mx.int32, POSITION),),  # -1 at an unusable position
    work=replace(ON_LOGITS, scratch=1),
    probes=(
        Probe(Redrawing(VOCAB, 1, 0, attempts=32), ["keys", *_DRAFTER]),
        Probe(
            Redrawing(VOCAB, 1, 30, attempts=0),
            [*EVERY_OPTION, "keys", *_DRAFTER, "draft_cutoff"],
            strided=True,
        ),
        Probe(Redrawing(VOCAB, 1, 0, attempts=0), ["keys", "draft_ids"]),
        Probe(Redrawing(VOCAB, 1, 0, attempts=1), ["keys", *_DRAFTER], _NO_EXCESS),
        Probe(Redrawing(VOCAB, 0, 0)),
        *odd_probes(Redrawing(VOCAB, 1, 0), keys=two_keys),
        long_probe(Redrawing(LONG_VOCAB, 1, 0), keys=two_keys),
    ),
    observe=_explores,
    draws=True,
)


def _settled_ids() -> list[list[int]]:
    return [
        [*row[:20], -1 if number == 7 else 7, *row[21:]]
        for number, row in enumerate(canvas().sampled_ids)
    ]


DRAFT_LENGTHS = Kernel(
    "draft_lengths",
    Selection,
    inputs=(
        replace(TOKEN_IDS, sample=_settled_ids, exact=True),
        Operand(
            "draft_ids",
            mx.int32,
            ROW,
            lambda: [row[:-1] for row in _settled_ids()[:3] + canvas().draft_ids[3:]],
            optional=True,
            length=lambda given, _: given.token_ids.shape[1] - 1,
        ),
        STOP_IDS,
    ),
    outputs=(Output("lengths", mx.int32, ROW),),
    work=LIGHT_ROWS,
    probes=(Probe(Selection()), Probe(Selection(), ["draft_ids", "stop_ids"])),
)

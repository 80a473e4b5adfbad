"""The kernels of speculative sampling, on the target's logits [batch, drafts + 1, vocab].

The target gives a token the probability p, and the drafter gave it q. Each position is settled by
itself: it keeps its draft with probability min(1, p / q), or else redraws from the target's excess,
max(p - q, 0). The excess never holds the draft, so a row ends at the first token that differs.

Block verification (Sun and others, 2024) gives each prefix of the drafts a weight w: 1 if it is
empty, and then min(1, w * p / q). Its excess is max(w * p - q, 0) at the next position, with a mass
of m, and it passes with probability m / (m + 1 - w). The longest that passes is kept, and is
followed by a draw from its excess.
"""

import math
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mlx.core as mx

from .logits import EVERY_OPTION, FILTERED, KEYS, ON_LOGITS, long_probe, odd_probes, two_keys
from .policy import LIGHT_ROWS, STOP_IDS, TOKEN_IDS
from .samples import LONG_VOCAB, ROWS, VOCAB, canvas, vocabulary
from .schema import Extent, Kernel, Mismatch, Operand, Operands, Output, Probe, Results, Sample
from .settings import GpuSize, Redrawing, Trimming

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


def _redrawing(attempts: int, softcap: float = 0, vocab: int = VOCAB) -> Redrawing:
    return Redrawing(vocab, 1, softcap, attempts=attempts, draft_vocab=vocab, draft_temperature=1)


_WITHOUT_DRAFTS = (
    Probe(Redrawing(VOCAB, 0, 0)),
    *odd_probes(_redrawing(32), keys=two_keys),
    long_probe(_redrawing(32, vocab=LONG_VOCAB), keys=lambda: [[9, 0]]),
)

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
            length=lambda given, settings: _drafts(given) * settings.draft_vocab,
        ),
        # The drafter's highest logit and its probability. Where that is NaN, the draft is certain.
        _of_drafts("draft_peak", mx.float32, lambda: [[0.5]] * 4),
        _of_drafts("draft_confidence", mx.float32, lambda: [[0.9], [0.9], [math.nan], [0.9]]),
        _of_drafts("draft_cutoff", mx.float32, lambda: [[-5.0]] * 4),
        Operand("draft_temperature", mx.float32, RUN, lambda: [1, 0.5, 0, -1], True, exact=True),
    ),
    outputs=(Output("token_ids", mx.int32, POSITION),),  # -1 at an unusable position
    work=replace(ON_LOGITS, scratch=1),
    probes=(
        Probe(_redrawing(32), ["keys", *_DRAFTER, "draft_temperature"]),
        Probe(_redrawing(0, 30), [*EVERY_OPTION, "keys", *_DRAFTER, "draft_cutoff"], strided=True),
        Probe(_redrawing(0), ["keys", "draft_ids"]),
        Probe(_redrawing(1), ["keys", *_DRAFTER], _NO_EXCESS),
        *_WITHOUT_DRAFTS,
    ),
    observe=_explores,
    draws=True,
)

_CHAINS = 24


def _chain_logits() -> list[Any]:
    """Three drafts over six tokens. One position is unusable."""
    rng = random.Random(3)
    logits = [[[rng.randrange(8) / 4 for _ in range(6)] for _ in range(4)] for _ in range(_CHAINS)]
    logits[0][1][0] = logits[1][2][0] = logits[2][1][0] = math.nan
    return logits


# The drafter is uniform over the first five tokens.
_SHORT_CHAINS: dict[str, Sample] = {
    "logits": _chain_logits,
    "keys": lambda: [[5, 6]],
    "draft_ids": lambda: [[row % 5, row % 6 - 1, row % 4] for row in range(_CHAINS)],
    "draft_logits": lambda: [[[0.0] * 5] * 3] * _CHAINS,
    "draft_peak": lambda: [[0.0] * 3] * _CHAINS,
    "draft_confidence": lambda: [[0.2] * 3] * _CHAINS,
}
_BY_ROW: dict[str, Sample] = {"temperature": lambda: [0.8, 1, 1.5, 0]}

SETTLE_BLOCKS = replace(
    SETTLE_DRAFTS,
    name="settle_blocks",
    # A row that draws has -1 after its last token. `notes` is the kernel's own working space.
    outputs=(
        *SETTLE_DRAFTS.outputs,
        Output("notes", mx.float32, POSITION, lambda _, given: 5 + given.vocab // GpuSize.TILE),
    ),
    work=replace(SETTLE_DRAFTS.work, phases=2),
    probes=(
        *(
            Probe(
                Redrawing(6, 1, 0, attempts=attempts, draft_vocab=5, draft_temperature=1),
                [*_SHORT_CHAINS],
                _SHORT_CHAINS,
            )
            for attempts in (0, 32)
        ),
        *(replace(x, samples={**x.samples, **_BY_ROW}) for x in SETTLE_DRAFTS.probes[:2]),
        *_WITHOUT_DRAFTS,
    ),
    observe=lambda given, found: _explores(given, found)._replace(notes=mx.array(0)),
)


def _settled_ids() -> list[list[int]]:
    return [
        [*row[:20], -1 if number == 7 else 7, *row[21:]]
        for number, row in enumerate(canvas().sampled_ids)
    ]


DRAFT_LENGTHS = Kernel(
    "draft_lengths",
    Trimming,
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
        Operand("max_length", mx.int32, RUN, lambda: [99, 5, 0, 99, -1, 99, 1, 99], optional=True),
    ),
    outputs=(Output("lengths", mx.int32, ROW),),
    work=LIGHT_ROWS,
    probes=(
        Probe(Trimming(1)),
        Probe(Trimming(999), ["draft_ids", "stop_ids"]),
        Probe(Trimming(), ["draft_ids", "max_length"]),
    ),
)

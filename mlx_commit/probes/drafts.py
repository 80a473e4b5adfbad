"""The checks of the kernels of speculative sampling."""

import math
import random
from typing import Any

import mlx.core as mx

from ..contract.drafts import DRAFT_LENGTHS, SETTLE_BLOCKS, SETTLE_DRAFTS, Redrawing, Trimming
from ..contract.logits import EVERY_OPTION
from ..contract.schema import Mismatch, Operands, Results
from .logits import LEAST_LIKELY_DRAW, LOGIT_SAMPLES, TWO_KEYS, long_probe, odd_probes
from .logprobs import possible_draws
from .samples import CANVASES, LIKELY, LONG_VOCAB, ROWS, STOPS, VOCAB
from .schema import KernelCheck, Probe, Samples, Simd


def _draft_logits() -> list[Any]:
    """The drafter doubts two of the target's likely tokens, and overrates the others."""
    rows = [[-20.0] * VOCAB for _ in range(0, ROWS, 2)]
    for row, tokens in zip(rows, LIKELY[::2], strict=True):
        for token in {*tokens} - {*tokens[9:11]}:
            row[token] = 0.0
    return [[row] for row in rows]


def _explores(given: Operands, found: Results) -> Results:
    drawn, greedy = found.token_ids, mx.argmax(given.logits, axis=-1)
    if given.keys is not None and mx.all((drawn < 0) | mx.equal(drawn, greedy)):
        raise Mismatch("every draw is the greedy token.")
    return found


def _settled(simd: Simd, given: Operands, settings: Redrawing, found: Results) -> Results | None:
    """No SIMD kernel gives the excess over a drafter, so a probe with drafts is left out."""
    if given.draft_ids is not None:
        return None
    greedy = simd(SETTLE_DRAFTS, given._replace(keys=None), settings).token_ids
    floor = math.log(LEAST_LIKELY_DRAW)
    return found._replace(
        token_ids=possible_draws(simd, given, settings, found.token_ids, greedy, floor)
    )


def _redrawing(attempts: int, softcap: float = 0, vocab: int = VOCAB) -> Redrawing:
    return Redrawing(vocab, 1, softcap, attempts=attempts, draft_vocab=vocab, draft_temperature=1)


# One that the target rules out, one that must be kept, one that may be, and none.
_DRAFT_IDS = [[LIKELY[0][1]], [LIKELY[2][9]], [LIKELY[4][8]], [-1]]
_SAMPLES = LOGIT_SAMPLES | {
    "draft_ids": _DRAFT_IDS,
    "draft_logits": _draft_logits(),
    "draft_peak": [[0.5]] * 4,
    "draft_confidence": [[0.9], [0.9], [math.nan], [0.9]],
    "draft_cutoff": [[-5.0]] * 4,
    "draft_temperature": [1, 0.5, 0, -1],
}
_DRAFTER = "draft_ids", "draft_logits", "draft_peak", "draft_confidence"
# A drafter that overrates every token, and in one row drafts past the vocabulary.
_NO_EXCESS: Samples = {
    "draft_logits": [[[0.5] * VOCAB]] * 4,
    "draft_ids": [*_DRAFT_IDS[:3], [VOCAB]],
}

_PLAIN = Probe(_redrawing(32), ["keys", *_DRAFTER, "draft_temperature"])
_EDITED = Probe(_redrawing(0, 30), [*EVERY_OPTION, "keys", *_DRAFTER, "draft_cutoff"], strided=True)
_WITHOUT_DRAFTS = (
    Probe(Redrawing(VOCAB, 0, 0), strided=True),
    long_probe(Redrawing(LONG_VOCAB, 0, 0)),
    *odd_probes(_redrawing(32), keys=TWO_KEYS),
    long_probe(_redrawing(0, vocab=LONG_VOCAB), keys=[[9, 0]], temperature=[0, 0.8]),
)

_CHAINS = 24


def _chain_logits() -> list[Any]:
    """Three drafts over six tokens. One position is unusable."""
    rng = random.Random(3)
    logits = [[[rng.randrange(8) / 4 for _ in range(6)] for _ in range(4)] for _ in range(_CHAINS)]
    logits[0][1][0] = logits[1][2][0] = logits[2][1][0] = math.nan
    return logits


# The drafter is uniform over the first five tokens.
_SHORT_CHAINS: Samples = {
    "logits": _chain_logits(),
    "keys": [[5, 6]],
    "draft_ids": [[row % 5, row % 6 - 1, row % 4] for row in range(_CHAINS)],
    "draft_logits": [[[0.0] * 5] * 3] * _CHAINS,
    "draft_peak": [[0.0] * 3] * _CHAINS,
    "draft_confidence": [[0.2] * 3] * _CHAINS,
}
_OVER_CHAINS = [
    Probe(
        Redrawing(6, 1, 0, attempts=attempts, draft_vocab=5, draft_temperature=1),
        samples=_SHORT_CHAINS,
    )
    for attempts in (0, 32)
]

_SETTLED_IDS = [
    [*row[:20], -1 if number == 7 else 7, *row[21:]]
    for number, row in enumerate(CANVASES["sampled_ids"])
]

CHECKS = [
    KernelCheck(
        SETTLE_DRAFTS,
        _SAMPLES,
        [
            _PLAIN,
            _EDITED,
            Probe(_redrawing(0), ["keys", "draft_ids"]),
            Probe(_redrawing(1), ["keys", *_DRAFTER], _NO_EXCESS),
            *_WITHOUT_DRAFTS,
        ],
        observe=_explores,
        describe=_settled,
    ),
    KernelCheck(
        SETTLE_BLOCKS,
        _SAMPLES | {"temperature": [0.8, 1, 1.5, 0]},  # A row's positions share one.
        [*_OVER_CHAINS, _PLAIN, _EDITED, *_WITHOUT_DRAFTS],
        observe=lambda given, found: _explores(given, found)._replace(notes=mx.array(0)),
        describe=_settled,
    ),
    KernelCheck(
        DRAFT_LENGTHS,
        {
            "token_ids": _SETTLED_IDS,
            "draft_ids": [row[:-1] for row in _SETTLED_IDS[:3] + CANVASES["draft_ids"][3:]],
            "stop_ids": [STOPS],
            "max_length": [99, 5, 0, 99, -1, 99, 1, 99],
        },
        [
            Probe(Trimming(1)),
            Probe(Trimming(999), ["draft_ids", "stop_ids"]),
            Probe(Trimming(), ["draft_ids", "max_length"]),
        ],
    ),
]

"""The checks of the kernels that read logits, and the probes that all such kernels share."""

import math
from dataclasses import replace
from typing import Any

import mlx.core as mx

from ..contract import capping, logits
from ..contract.capping import Cap
from ..contract.constants import LOGIT_TYPES, Size
from ..contract.logits import EVERY_OPTION, Drawing, Edits, Filters, Rounding, Scaling
from ..contract.schema import Mismatch, Operands, Results
from .samples import (
    CROWDED_ROWS,
    LIKELY,
    LONG_ROWS,
    LONG_VOCAB,
    LONGEST_ROW,
    LONGEST_VOCAB,
    ODD_ROWS,
    ROWS,
    VOCAB,
    VOCABULARY,
    id_lists,
    in_pairs,
    token_mask,
)
from .schema import KernelCheck, Probe, Samples, Simd

LEAST_LIKELY_DRAW = 1e-9
TWO_KEYS = [[8, 0], [8, 1]]
LOGIT_SAMPLES = VOCABULARY | {
    "logits": in_pairs(VOCABULARY["logits"]),
    "temperature": [0.8, 1.0, 0.0, 1.5, 0.6, 1.0, 2.0, 1.0],
    "min_p": [0, 0.3, 0, 0.1, 0.5, 0, 2, 1],
    "top_k": [0, 1, 4, VOCAB, -1, 2, 0, 9],
    "top_p": [1, 0.5, 0.8, 0.3, 1, 1, 0, 1],
    "cutoff": in_pairs([-math.inf, 0.0, 7.5, -math.inf, 7.25, 0.0, math.nan, 7.0]),
    "token_ids": in_pairs([LIKELY[row][row] for row in range(ROWS)]),
}
_EVERY_EDIT = [name for name in EVERY_OPTION if name != "cutoff"]
_TABLE = "adjusted", "adjusted_ids", "adjustments"


def odd_probes(plain: Scaling, **samples: list[Any]) -> tuple[Probe, ...]:
    """Every kernel on logits has these: extreme values, one edit at a time, and a strided view.

    Args:
        plain: The kernel's settings, without a softcap.
        samples: Its further operands, for logits of the shape [2, 2, 2, vocab].
    """
    capped = type(plain).from_buffer_copy(plain)
    capped.softcap = 30
    usual: Samples = {
        "logits": ODD_ROWS,
        "temperature": [1, 1.5],  # Each serves several positions.
        "min_p": [0.3, 0, 0.3, 0.3, -1, 0.3, 1e-30, 0],
        **samples,
    }
    return Probe(capped, ["suppressed"], usual, strided=True), Probe(plain, _TABLE, usual)


def long_probe(settings: Scaling, **samples: list[Any]) -> Probe:
    """And this one, in which loops over tiles repeat, and a row has several threadgroups.

    Args:
        samples: The kernel's further operands, for logits of the shape [1, 2, 1, vocab].
    """
    usual: Samples = {"logits": LONG_ROWS, "temperature": [0, 1.25], "min_p": [0.2, 0.01]}
    return Probe(settings, samples={**usual, **samples})


def _adjustments_by_token(_: Operands, found: Results) -> Results:
    """Backends lay their tables out in different ways."""
    ids, end = found.adjusted_ids, found.adjusted.shape[1] * Size.MASK_WORD
    before = mx.pad(ids[:, :-1], [(0, 0), (1, 0)], constant_values=-1)
    if mx.any(ids < before):
        raise Mismatch("adjusted_ids is not sorted.")
    counts = mx.logical_and(ids > before, ids < end)
    table = mx.where(counts[..., None], found.adjustments.reshape(*ids.shape, -1), 0)
    blank = mx.zeros((len(ids), end, Size.ADJUSTMENT))
    dense = blank.at[mx.arange(len(ids))[:, None], counts * ids].add(table)
    return found._replace(adjusted_ids=ids[:, 0], adjustments=dense)


_LISTS: Samples = {
    "suppress_ids": id_lists(0, 300, rows=1),
    "recent_ids": id_lists(1, 300),
    "generated_ids": id_lists(3, 40),
    "bias_ids": id_lists(2, 9),
    "biases": [[n / 4 - 1 for n in range(9)]],
}
_LONG_LISTS = {
    "suppress_ids": [[2**14], [9000]],
    "recent_ids": [[*range(2100), 2**14, 5, 2**14], [-1] * 2103],
}
_PENALTIES: Samples = {
    "repetition_penalty": [1, 1.5, 0, 2, math.inf, 1, 1, 0.5],
    "presence_penalty": [0, 1, 0, -1, 0, math.nan, 0, 2],
    "frequency_penalty": [0, 0.25, 0, 1, 0, 0, -math.inf, 0],
}


def _tokens_kept(operands: Operands, found: Results) -> Results:
    """Two cutoffs are the same if they keep the same tokens."""
    reaches = operands.logits >= mx.maximum(found.least_kept[..., None], -1e30)
    return found._replace(least_kept=reaches.sum(axis=-1))


_EARLY_EDITS: Samples = {
    "min_p": [0.2, 2],  # The second position has nothing to search for.
    "suppressed": [token_mask([6], LONG_VOCAB)],
    "adjusted": [token_mask([5], LONG_VOCAB)],
    "adjusted_ids": [[5]],
    "adjustments": [[3.5, 1.125, 0.25]],
}


CUTOFF_CHECK = KernelCheck(
    logits.FIND_CUTOFF,
    LOGIT_SAMPLES,
    [
        Probe(Filters(VOCAB, 1, 0, top_k=3, top_p=1)),
        Probe(Filters(VOCAB, 1, 30, top_k=6, top_p=0.7), _EVERY_EDIT),
        Probe(Filters(VOCAB, 1, 0, top_p=0.6), _EVERY_EDIT),
        Probe(Filters(VOCAB, 1, 30, top_p=1, min_p=0.2), ["temperature"]),
        Probe(Filters(VOCAB, 1, 0), ["top_k", "top_p", "min_p"]),
        *odd_probes(Filters(VOCAB, 1, 0, top_k=20), top_p=[0.7, 0.7, 0.7, 0.7, 1, 1, 0.7, 1.5]),
        long_probe(Filters(LONG_VOCAB, 1, 0), top_p=[1, 0.8], top_k=[3, 0]),
        long_probe(Filters(LONG_VOCAB, 1, 0, top_p=0.8)),
        replace(long_probe(Filters(LONG_VOCAB, 1, 30, top_p=0.7), **_EARLY_EDITS), strided=True),
        Probe(Filters(LONG_VOCAB, 1, 0, top_k=256, top_p=0.7), samples={"logits": CROWDED_ROWS}),
        Probe(Filters(LONGEST_VOCAB, 1, 0, top_p=0.8), samples={"logits": LONGEST_ROW}),
        Probe(Filters(LONGEST_VOCAB, 1, 0, top_k=4, top_p=1), samples={"logits": LONGEST_ROW}),
    ],
    observe=_tokens_kept,
)


def _sound_draws(operands: Operands, found: Results) -> Results:
    """Checks what only the draws show, and hides the ids of unusable positions: any will do."""
    greedy, vocab = found.greedy_ids, operands.logits.shape[-1]
    if mx.any((greedy < 0) | (greedy >= vocab)):
        raise Mismatch(f"greedy_ids holds an id outside the vocabulary: {greedy.tolist()}.")
    unusable = mx.isnan(found.entropy)
    if operands.keys is not None:
        if mx.any(found.sampled_confidence < LEAST_LIKELY_DRAW):
            raise Mismatch("it drew a token with next to no probability.")
        if mx.all(unusable | mx.equal(found.sampled_ids, greedy)):
            raise Mismatch("every draw is the greedy token.")
    return found._replace(
        sampled_ids=mx.where(unusable, 0, found.sampled_ids),
        greedy_ids=mx.where(unusable, 0, greedy),
        peak=mx.where(unusable, 0, found.peak),
    )


def _drawn_stats(simd: Simd, given: Operands, settings: Drawing, found: Results) -> Results:
    if given.keys is not None:
        given = given._replace(token_ids=found.sampled_ids)
    return simd(logits.TOKEN_STATS, given, settings)


# Logits that a softcap of 30 rounds to one value.
_HIGH = {1100: 352, 1132: 400, 1164: 400, 2000: 400, 2100: 384}
_PAST_THE_SOFTCAP = [[_HIGH.get(token, 0.0) for token in range(VOCAB)]] * ROWS
# The best two share a tile, so the runner-up must be read from the row itself.
_NEIGHBOURS = in_pairs([[9, 8 - row / 4, *[0.0] * (VOCAB - 2)] for row in range(ROWS)])

CHECKS = [
    KernelCheck(
        logits.MARK_TOKENS,
        _LISTS,
        [
            Probe(Edits(VOCAB, 1.25, 0.5, 0.125), [*_LISTS]),
            Probe(Edits(VOCAB), ["recent_ids"], _PENALTIES),
            Probe(Edits(VOCAB, 1), ["suppress_ids"]),
            Probe(Edits(2**14 + 1, 1, 0, 0.5), samples=_LONG_LISTS),
        ],
        observe=_adjustments_by_token,
    ),
    CUTOFF_CHECK,
    KernelCheck(
        logits.TOKEN_STATS,
        LOGIT_SAMPLES,
        [
            Probe(Drawing(VOCAB, 1, 0), ["keys"]),
            Probe(Drawing(VOCAB, 1, 30), [*EVERY_OPTION, "keys"]),
            Probe(Drawing(VOCAB, 0.7, 0), [*EVERY_OPTION, "token_ids"]),
            Probe(Drawing(VOCAB, 0, 0, min_p=0.2)),
            Probe(Drawing(VOCAB, 0, 30), _TABLE, {"logits": _PAST_THE_SOFTCAP}),
            *odd_probes(Drawing(VOCAB, 1, 0), keys=TWO_KEYS),
            long_probe(Drawing(LONG_VOCAB, 1, 0), keys=TWO_KEYS),
        ],
        observe=_sound_draws,
        describe=_drawn_stats,
    ),
    KernelCheck(
        logits.TOKEN_PROBABILITIES,
        LOGIT_SAMPLES,
        [
            probe
            for output_type in range(len(LOGIT_TYPES))
            for probe in (
                Probe(Rounding(VOCAB, 1, 0, output_type=output_type)),
                Probe(Rounding(VOCAB, 1, 30, output_type=output_type), EVERY_OPTION),
                *odd_probes(Rounding(VOCAB, 1, 0, output_type=output_type)),
                long_probe(Rounding(LONG_VOCAB, 1, 0, output_type=output_type)),
            )
        ],
    ),
    KernelCheck(
        logits.TOP_TWO_MARGIN,
        LOGIT_SAMPLES,
        [
            Probe(Scaling(VOCAB, 1, 0)),
            Probe(Scaling(VOCAB, 1, 30), EVERY_OPTION),
            *odd_probes(Scaling(VOCAB, 1, 0)),
            long_probe(Scaling(LONG_VOCAB, 1, 0)),
            Probe(Scaling(VOCAB, 1, 0), samples={"logits": _NEIGHBOURS}, strided=True),
        ],
    ),
    KernelCheck(
        capping.CAP_LOGITS,
        {"logits": [math.inf, -math.inf, math.nan, *((step - 150) * 1.7 for step in range(300))]},
        [Probe(Cap(30))],
    ),
]

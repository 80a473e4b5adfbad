"""The kernels that read logits, [batch, ..., vocab], and the two that prepare their options.

Edits to single tokens become masks and a short table of adjustments. Filters become a cutoff for
each position: the lowest logit that is kept, or NaN where a row's own filter is out of range.

The softcap comes before the adjustments. So where the table lists any token, a kernel caps the
logits as it reads them, and its peaks and cutoffs are capped values. Elsewhere they are raw.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mlx.core as mx

from .samples import (
    LONG_VOCAB,
    LONGEST_VOCAB,
    ROWS,
    VOCAB,
    id_lists,
    in_pairs,
    long_rows,
    longest_row,
    odd_rows,
    token_mask,
    vocabulary,
)
from .schema import (
    Extent,
    Kernel,
    Mismatch,
    Operand,
    Operands,
    Output,
    Probe,
    Results,
    Sample,
    Threads,
    Unit,
    Work,
)
from .settings import LOGIT_TYPES, Drawing, Edits, Filters, GpuSize, Rounding, Scaling, Size

POSITION, ROW, RUN, SHARED = Extent

# Twice the documented errors, since the fallback has them too.
PROBABILITY_TOLERANCE = 4e-5
LOG_TOLERANCE = 4e-4
LOGIT_TOLERANCE = 2e-5  # of one that has been through a softcap
_LEAST_LIKELY_DRAW = 1e-9


def _by_row(name: str, dtype: mx.Dtype, sample: Callable[[], Any], exact: bool = True) -> Operand:
    return Operand(name, dtype, RUN, sample, optional=True, exact=exact)


def _mask_words(_: Operands, settings: Edits) -> int:
    return int(-(-settings.vocab // Size.MASK_WORD))


def _adjusted_count(operands: Operands, _: object = None) -> int:
    lists = operands.recent_ids, operands.generated_ids, operands.bias_ids
    return max(sum(ids.shape[-1] for ids in lists if ids is not None), 1)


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


_EDIT_LISTS = "suppress_ids", "recent_ids", "generated_ids", "bias_ids", "biases"
_LONG_LISTS: dict[str, Sample] = {
    "suppress_ids": lambda: [[2**14], [9000]],
    "recent_ids": lambda: [[*range(2100), 2**14, 5, 2**14], [-1] * 2103],
}
_PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty"

MARK_TOKENS = Kernel(
    "mark_tokens",
    Edits,
    inputs=(
        _by_row("suppress_ids", mx.int32, lambda: id_lists(0, 300, rows=1), exact=False),
        _by_row("recent_ids", mx.int32, lambda: id_lists(1, 300), exact=False),
        _by_row("generated_ids", mx.int32, lambda: id_lists(3, 40), exact=False),
        _by_row("bias_ids", mx.int32, lambda: id_lists(2, 9), exact=False),
        replace(
            _by_row("biases", mx.float32, lambda: [[n / 4 - 1 for n in range(9)]]),
            length=lambda given, _: given.bias_ids.shape[-1],
        ),
        _by_row("repetition_penalty", mx.float32, lambda: [1, 1.5, 0, 2, math.inf, 1, 1, 0.5]),
        _by_row("presence_penalty", mx.float32, lambda: [0, 1, 0, -1, 0, math.nan, 0, 2]),
        _by_row("frequency_penalty", mx.float32, lambda: [0, 0.25, 0, 1, 0, 0, -math.inf, 0]),
    ),
    outputs=(
        Output("suppressed", mx.uint32, ROW, _mask_words),
        Output("adjusted", mx.uint32, ROW, _mask_words),
        # The ids that have a bias or a penalty that is on, sorted, and then INT32_MAX. An id may
        # recur, and only its first entry counts. A row whose penalties are out of range lists
        # token 0, with a bias of NaN.
        Output("adjusted_ids", mx.int32, ROW, _adjusted_count),
        Output(
            "adjustments",
            mx.float32,
            ROW,
            lambda operands, _: Size.ADJUSTMENT * _adjusted_count(operands),
        ),
    ),
    work=Work(Unit.ROW, Threads.PER_COLUMN, grain=1 << 17, across="suppressed", scratch=4),
    probes=(
        Probe(Edits(VOCAB, 1.25, 0.5, 0.125), _EDIT_LISTS),
        Probe(Edits(VOCAB), ["recent_ids", *_PENALTIES]),
        Probe(Edits(VOCAB, 1), ["suppress_ids"]),
        Probe(Edits(2**14 + 1, 1, 0, 0.5), [*_LONG_LISTS], _LONG_LISTS),
    ),
    observe=_adjustments_by_token,
    differentiable=True,
)

# Every kernel on logits starts with these operands.
EDITED = (
    Operand("logits", mx.bfloat16, POSITION, lambda: in_pairs(vocabulary().logits), in_place=True),
    _by_row("temperature", mx.float32, lambda: [0.8, 1.0, 0.0, 1.5, 0.6, 1.0, 2.0, 1.0]),
    _by_row("min_p", mx.float32, lambda: [0, 0.3, 0, 0.1, 0.5, 0, 2, 1]),
    _by_row("allowed", mx.uint32, lambda: vocabulary().allowed),
    _by_row("suppressed", mx.uint32, lambda: vocabulary().suppressed),
    _by_row("adjusted", mx.uint32, lambda: vocabulary().adjusted),
    _by_row("adjusted_ids", mx.int32, lambda: vocabulary().adjusted_ids),
    _by_row("adjustments", mx.float32, lambda: vocabulary().adjustments),
)
_CUTOFFS = [-math.inf, 0.0, 7.5, -math.inf, 7.25, 0.0, math.nan, 7.0]
FILTERED = (
    *EDITED,
    Operand("cutoff", mx.float32, POSITION, lambda: in_pairs(_CUTOFFS), optional=True, exact=True),
)
EVERY_EDIT = tuple(operand.name for operand in EDITED if operand.optional)
_TABLE = "adjusted", "adjusted_ids", "adjustments"
EVERY_OPTION = (*EVERY_EDIT, "cutoff")


def odd_probes(plain: Scaling, **samples: Sample) -> tuple[Probe, ...]:
    """Every kernel on logits has these: extreme values, one edit at a time, and a strided view.

    Args:
        plain: The kernel's settings, without a softcap.
        samples: Its further operands, for logits of the shape [2, 2, 2, vocab].
    """
    capped = type(plain).from_buffer_copy(plain)
    capped.softcap = 30
    usual: dict[str, Sample] = {
        "logits": odd_rows,
        "temperature": lambda: [1, 1.5],  # Each serves several positions.
        "min_p": lambda: [0.3, 0, 0.3, 0.3, -1, 0.3, 1e-30, 0],
        **samples,
    }
    given = "temperature", "min_p", *samples
    return (
        Probe(capped, [*given, "suppressed"], usual, strided=True),
        Probe(plain, [*given, *_TABLE], usual),
    )


def long_probe(settings: Scaling, **samples: Sample) -> Probe:
    """And this one, in which loops over tiles repeat, and a row has several threadgroups.

    Args:
        samples: The kernel's further operands, for logits of the shape [1, 2, 1, vocab].
    """
    samples = {"temperature": lambda: [0, 1.25], "min_p": lambda: [0.2, 0.01], **samples}
    return Probe(settings, [*samples], {"logits": long_rows, **samples})


_RANK_FILTERS = (
    _by_row("top_k", mx.int32, lambda: [0, 1, 4, VOCAB, -1, 2, 0, 9], exact=False),
    _by_row("top_p", mx.float32, lambda: [1, 0.5, 0.8, 0.3, 1, 1, 0, 1]),
)

# On a GPU, one read of the logits reduces each tile to its peak, its mass and its moment.
_SUMMARIES = Operand("summaries", mx.float32, POSITION, list)
_PARTIALS = Operand("partials", mx.uint32, POSITION, list, optional=True)
_FEWEST_POSITIONS_THAT_FILL_A_GPU = 16


def _tiles(operands: Operands) -> int:
    return int(-(-operands.logits.shape[-1] // GpuSize.TILE))


_NEW_SUMMARIES = Output(
    "new_summaries", mx.float32, POSITION, lambda given, _: 3 * _tiles(given), feeds="summaries"
)
_BY_TILES = Work(Unit.POSITION, Threads.SIMDGROUP_PER_TWO_TILES, grain=0)

SUMMARIZE_TILES = Kernel("summarize_tiles", Scaling, FILTERED, (_NEW_SUMMARIES,), _BY_TILES)

# The same, and from the same read, the summaries of the model's own distribution.
SUMMARIZE_TWICE = replace(
    SUMMARIZE_TILES,
    name="summarize_twice",
    outputs=(_NEW_SUMMARIES, replace(_NEW_SUMMARIES, name="new_own", feeds="own_summaries")),
)

# Applies min_p, and reads again only the tiles that reach its cutoff.
CUT_TILES = Kernel(
    "cut_tiles",
    Scaling,
    inputs=FILTERED,
    outputs=(_NEW_SUMMARIES, Output("new_cutoff", mx.float32, POSITION, feeds="cutoff")),
    work=replace(_BY_TILES, staged=(_SUMMARIES,)),
)

# One pass of the search for top_p's cutoff, with a histogram for each part of the tiles.
NARROW_NUCLEUS = Kernel(
    "narrow_nucleus",
    Filters,
    inputs=(*EDITED, *_RANK_FILTERS),
    outputs=(
        Output(
            "new_partials",
            mx.uint32,
            POSITION,
            lambda *_: GpuSize.SEARCH_WORDS + 2 * GpuSize.PARTS * GpuSize.PART_BINS,
            feeds="partials",
        ),
    ),
    work=Work(Unit.POSITION, Threads.THREADGROUP_PER_PART, 0, staged=(_SUMMARIES, _PARTIALS)),
)


def _summarizing(operands: Operands, settings: Scaling) -> list[Kernel]:
    has_min_p = operands.min_p is not None or settings.min_p
    return [SUMMARIZE_TILES, CUT_TILES] if has_min_p else [SUMMARIZE_TILES]


def _searching(operands: Operands, settings: Filters) -> list[Kernel]:
    """Without top_k, the search reads most tiles, which is too much for one core of a GPU.

    Filters by row belong to a server, whose launches must not change with its batch.
    """
    by_row = operands.top_k is not None or operands.top_p is not None
    has_nucleus = settings.top_p < 1 and not settings.top_k and not by_row
    is_small = math.prod(operands.logits.shape[:-1]) < _FEWEST_POSITIONS_THAT_FILL_A_GPU
    if not (has_nucleus and is_small and _tiles(operands) >= GpuSize.PARTS):
        return [SUMMARIZE_TILES]
    # A pass settles 8 bits of the cutoff.
    dtype = mx.float32 if operands.adjusted is not None else operands.logits.dtype
    passes = {mx.bfloat16: 2, mx.float16: 3, mx.float32: 4}[dtype]
    return [SUMMARIZE_TILES, *[NARROW_NUCLEUS] * passes]


ON_LOGITS = Work(
    Unit.POSITION,
    Threads.SIMDGROUP,
    grain=1 << 19,
    suits_gpu=lambda _, vocab: vocab <= 2**24,
    stages=_summarizing,
    staged=(_SUMMARIES,),
)


def _tokens_kept(operands: Operands, found: Results) -> Results:
    """Two cutoffs are the same if they keep the same tokens."""
    reaches = operands.logits >= mx.maximum(found.least_kept[..., None], -1e30)
    return found._replace(least_kept=reaches.sum(axis=-1))


_EARLY_EDITS: dict[str, Sample] = {
    "min_p": lambda: [0.2, 2],  # The second position has nothing to search for.
    "suppressed": lambda: [token_mask([6], LONG_VOCAB)],
    "adjusted": lambda: [token_mask([5], LONG_VOCAB)],
    "adjusted_ids": lambda: [[5]],
    "adjustments": lambda: [[3.5, 1.125, 0.25]],
}

FIND_CUTOFF = Kernel(
    "find_cutoff",
    Filters,
    inputs=(*EDITED, *_RANK_FILTERS),
    outputs=(
        Output("least_kept", mx.float32, POSITION),
        # The cutoff of no filter at all: -inf, or NaN where `least_kept` is.
        Output("unfiltered", mx.float32, POSITION),
    ),
    work=replace(
        ON_LOGITS,
        threads=Threads.THREADGROUP,
        scratch=9,
        stages=_searching,
        staged=(_SUMMARIES, _PARTIALS),
    ),
    probes=(
        Probe(Filters(VOCAB, 1, 0, top_k=3, top_p=1)),
        Probe(Filters(VOCAB, 1, 30, top_k=6, top_p=0.7), EVERY_EDIT),
        Probe(Filters(VOCAB, 1, 0, top_p=0.6), EVERY_EDIT),
        Probe(Filters(VOCAB, 1, 30, top_p=1, min_p=0.2), ["temperature"]),
        Probe(Filters(VOCAB, 1, 0), ["top_k", "top_p", "min_p"]),
        *odd_probes(
            Filters(VOCAB, 1, 0, top_k=20), top_p=lambda: [0.7, 0.7, 0.7, 0.7, 1, 1, 0.7, 1.5]
        ),
        long_probe(Filters(LONG_VOCAB, 1, 0), top_p=lambda: [1, 0.8], top_k=lambda: [3, 0]),
        long_probe(Filters(LONG_VOCAB, 1, 0, top_p=0.8)),
        replace(long_probe(Filters(LONG_VOCAB, 1, 30, top_p=0.7), **_EARLY_EDITS), strided=True),
        Probe(Filters(LONGEST_VOCAB, 1, 0, top_p=0.8), samples={"logits": longest_row}),
        Probe(Filters(LONGEST_VOCAB, 1, 0, top_k=4, top_p=1), samples={"logits": longest_row}),
    ),
    observe=_tokens_kept,
)


def _sound_draws(operands: Operands, found: Results) -> Results:
    """Checks what only the draws show, and hides the ids of unusable positions: any will do."""
    greedy, vocab = found.greedy_ids, operands.logits.shape[-1]
    if mx.any((greedy < 0) | (greedy >= vocab)):
        raise Mismatch(f"greedy_ids holds an id outside the vocabulary: {greedy.tolist()}.")
    unusable = mx.isnan(found.entropy)
    if operands.keys is not None:
        if mx.any(found.sampled_confidence < _LEAST_LIKELY_DRAW):
            raise Mismatch("it drew a token with next to no probability.")
        if mx.all(unusable | mx.equal(found.sampled_ids, greedy)):
            raise Mismatch("every draw is the greedy token.")
    return found._replace(
        sampled_ids=mx.where(unusable, 0, found.sampled_ids),
        greedy_ids=mx.where(unusable, 0, greedy),
        peak=mx.where(unusable, 0, found.peak),
    )


def _with_drawn_ids(given: Operands, found: Results) -> Operands:
    draws = given.keys is not None and given.token_ids is None
    return given._replace(token_ids=found.sampled_ids) if draws else given


def _likely_ids() -> list[Any]:
    return in_pairs([vocabulary().likely[row][row] for row in range(ROWS)])


def _past_the_softcap() -> list[Any]:
    """Logits that a softcap of 30 rounds to one value."""
    high = {1100: 352, 1132: 400, 1164: 400, 2000: 400, 2100: 384}
    return [[high.get(token, 0.0) for token in range(VOCAB)]] * ROWS


def two_keys() -> list[Any]:
    return [[8, 0], [8, 1]]


KEYS = replace(_by_row("keys", mx.uint32, lambda: vocabulary().keys), length=lambda *_: 2)

TOKEN_STATS = Kernel(
    "token_stats",
    Drawing,
    inputs=(*FILTERED, KEYS, Operand("token_ids", mx.int32, POSITION, _likely_ids, optional=True)),
    outputs=(
        Output("sampled_ids", mx.int32, POSITION),
        Output("sampled_confidence", mx.float32, POSITION, tolerance=PROBABILITY_TOLERANCE),
        Output("greedy_ids", mx.int32, POSITION),
        Output("greedy_confidence", mx.float32, POSITION, tolerance=PROBABILITY_TOLERANCE),
        Output("entropy", mx.float32, POSITION, tolerance=LOG_TOLERANCE),
        Output("log_normalizer", mx.float32, POSITION, tolerance=LOG_TOLERANCE),
        Output("peak", mx.float32, POSITION, tolerance=LOGIT_TOLERANCE),  # once edited
    ),
    work=replace(ON_LOGITS, scratch=1),
    probes=(
        Probe(Drawing(VOCAB, 1, 0), ["keys"]),
        Probe(Drawing(VOCAB, 1, 30), [*EVERY_OPTION, "keys"]),
        Probe(Drawing(VOCAB, 0.7, 0), [*EVERY_OPTION, "token_ids"]),
        Probe(Drawing(VOCAB, 0, 0, min_p=0.2)),
        Probe(Drawing(VOCAB, 0, 30), _TABLE, {"logits": _past_the_softcap}),
        *odd_probes(Drawing(VOCAB, 1, 0), keys=two_keys),
        long_probe(Drawing(LONG_VOCAB, 1, 0), keys=two_keys),
    ),
    observe=_sound_draws,
    draws=True,
    describing=_with_drawn_ids,
    differentiable=True,
)

TOKEN_PROBABILITIES = Kernel(
    "token_probabilities",
    Rounding,
    inputs=FILTERED,
    outputs=(
        Output(
            "probabilities",
            lambda _, settings: LOGIT_TYPES[settings.output_type],
            POSITION,
            lambda operands, _: operands.logits.shape[-1],
            PROBABILITY_TOLERANCE,
        ),
    ),
    work=replace(ON_LOGITS, threads=Threads.SIMDGROUP_PER_TILE, grain=1 << 18, overwrites=True),
    probes=tuple(
        probe
        for output_type in range(len(LOGIT_TYPES))
        for probe in (
            Probe(Rounding(VOCAB, 1, 0, output_type=output_type)),
            Probe(Rounding(VOCAB, 1, 30, output_type=output_type), EVERY_OPTION),
            *odd_probes(Rounding(VOCAB, 1, 0, output_type=output_type)),
            long_probe(Rounding(LONG_VOCAB, 1, 0, output_type=output_type)),
        )
    ),
    differentiable=True,
)

TOP_TWO_MARGIN = Kernel(
    "top_two_margin",
    Scaling,
    inputs=FILTERED,
    outputs=(Output("margin", mx.float32, POSITION, tolerance=PROBABILITY_TOLERANCE),),
    work=ON_LOGITS,
    probes=(
        Probe(Scaling(VOCAB, 1, 0)),
        Probe(Scaling(VOCAB, 1, 30), EVERY_OPTION),
        *odd_probes(Scaling(VOCAB, 1, 0)),
        long_probe(Scaling(LONG_VOCAB, 1, 0)),
    ),
    differentiable=True,
)

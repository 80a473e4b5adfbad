"""The kernels that read logits, [batch, ..., vocab], and the two that prepare their options.

Edits to single tokens become masks and a short table of adjustments. Filters become a cutoff for
each position: the lowest logit that is kept, or NaN where a row's own filter is out of range.

The softcap comes before the adjustments. So where the table lists any token, a kernel caps the
logits as it reads them, and its peaks and cutoffs are capped values. Elsewhere they are raw.
"""

import math
from ctypes import Structure, c_float, c_int32
from dataclasses import replace
from typing import Any, ClassVar

import mlx.core as mx

from .constants import LOGIT_TYPES, GpuSize, Size
from .schema import Extent, Kernel, Operand, Operands, Output, Threads, Unit, Work, setting_by_row

# Twice the documented errors, since the fallback has them too.
PROBABILITY_TOLERANCE = 4e-5
LOG_TOLERANCE = 4e-4
LOGIT_TOLERANCE = 2e-5  # of one that has been through a softcap


class Edits(Structure):
    _fields_ = (
        ("vocab", c_int32),
        ("repetition_penalty", c_float),
        ("presence_penalty", c_float),
        ("frequency_penalty", c_float),
    )


def _list_by_row(name: str, dtype: mx.Dtype, exact: bool = True) -> Operand:
    return Operand(name, dtype, Extent.RUN, optional=True, exact=exact)


def _mask_words(_: Operands, settings: Edits) -> int:
    return int(-(-settings.vocab // Size.MASK_WORD))


def _adjusted_count(operands: Operands, _: object = None) -> int:
    lists = operands.recent_ids, operands.generated_ids, operands.bias_ids
    return max(sum(ids.shape[-1] for ids in lists if ids is not None), 1)


MARK_TOKENS = Kernel(
    "mark_tokens",
    Edits,
    inputs=(
        _list_by_row("suppress_ids", mx.int32, exact=False),
        _list_by_row("recent_ids", mx.int32, exact=False),
        _list_by_row("generated_ids", mx.int32, exact=False),
        _list_by_row("bias_ids", mx.int32, exact=False),
        replace(
            _list_by_row("biases", mx.float32), length=lambda given, _: given.bias_ids.shape[-1]
        ),
        setting_by_row("repetition_penalty", mx.float32),
        setting_by_row("presence_penalty", mx.float32),
        setting_by_row("frequency_penalty", mx.float32),
    ),
    outputs=(
        Output("suppressed", mx.uint32, Extent.ROW, length=_mask_words),
        Output("adjusted", mx.uint32, Extent.ROW, length=_mask_words),
        # The ids that have a bias or a penalty that is on, sorted, and then INT32_MAX. An id may
        # recur, and only its first entry counts. A row whose penalties are out of range lists
        # token 0, with a bias of NaN.
        Output("adjusted_ids", mx.int32, Extent.ROW, length=_adjusted_count),
        Output(
            "adjustments",
            mx.float32,
            Extent.ROW,
            length=lambda given, _: Size.ADJUSTMENT * _adjusted_count(given),
        ),
    ),
    work=Work(Unit.ROW, Threads.PER_COLUMN, grain=1 << 14, across="suppressed", scratch=4),
    differentiable=True,
)


class Scaling(Structure):
    """How logits become scores. Every kernel on logits has these settings, and some add more."""

    _fields_: ClassVar[Any] = (
        ("vocab", c_int32),
        ("temperature", c_float),
        ("softcap", c_float),  # 0 is off
        ("min_p", c_float),  # 0 is off. Its cutoff follows from the peak, so needs no search.
    )


class Filters(Scaling):
    _fields_: ClassVar[Any] = (("top_k", c_int32), ("top_p", c_float))  # off at 0 and 1


LOGITS = Operand("logits", mx.bfloat16, Extent.POSITION, in_place=True)
TEMPERATURE = setting_by_row("temperature", mx.float32)
KEYS = replace(_list_by_row("keys", mx.uint32), length=lambda *_: 2)
# Every kernel on logits starts with these operands.
EDITED = (
    LOGITS,
    TEMPERATURE,
    setting_by_row("min_p", mx.float32),
    _list_by_row("allowed", mx.uint32),
    _list_by_row("suppressed", mx.uint32),
    _list_by_row("adjusted", mx.uint32),
    _list_by_row("adjusted_ids", mx.int32),
    _list_by_row("adjustments", mx.float32),
)
FILTERED = (*EDITED, Operand("cutoff", mx.float32, Extent.POSITION, optional=True, exact=True))
EVERY_OPTION = tuple(operand.name for operand in FILTERED if operand.optional)
_RANK_FILTERS = setting_by_row("top_k", mx.int32, exact=False), setting_by_row("top_p", mx.float32)

# On a GPU, one read of the logits reduces each tile to its peak, its mass and its moment.
_SUMMARIES = Operand("summaries", mx.float32, Extent.POSITION)
# And for a kernel that seeks the best tokens, to the peaks that `kernels/shortlist.h` describes.
_PEAKS = Operand("peaks", mx.float32, Extent.POSITION)
_PARTIALS = Operand("partials", mx.uint32, Extent.POSITION, optional=True)
_FEWEST_POSITIONS_THAT_FILL_A_GPU = 16


def tiles_of(operands: Operands) -> int:
    return int(-(-operands.logits.shape[-1] // GpuSize.TILE))


def _is_narrow(operands: Operands) -> bool:
    """Whether a threadgroup to each position would leave long rows to a few cores of a GPU."""
    is_small = math.prod(operands.logits.shape[:-1]) < _FEWEST_POSITIONS_THAT_FILL_A_GPU
    return is_small and tiles_of(operands) >= GpuSize.PARTS


_NEW_SUMMARIES = Output(
    "new_summaries",
    mx.float32,
    Extent.POSITION,
    length=lambda given, _: 3 * tiles_of(given),
    feeds="summaries",
)
_NEW_PEAKS = Output(
    "new_peaks",
    mx.float32,
    Extent.POSITION,
    length=lambda given, _: tiles_of(given) * (GpuSize.LANES if _is_narrow(given) else 1),
    feeds="peaks",
)
_BY_TILES = Work(Unit.POSITION, Threads.SIMDGROUP_PER_TWO_TILES, grain=0)

SUMMARIZE_TILES = Kernel(
    "summarize_tiles", Scaling, FILTERED, (_NEW_SUMMARIES,), _BY_TILES, is_stage=True
)

SUMMARIZE_PEAKS = replace(
    SUMMARIZE_TILES, name="summarize_peaks", outputs=(_NEW_SUMMARIES, _NEW_PEAKS)
)

# From the same read, it adds the summaries and the peaks of the model's own distribution.
SUMMARIZE_TWICE = replace(
    SUMMARIZE_TILES,
    name="summarize_twice",
    outputs=(
        _NEW_SUMMARIES,
        replace(_NEW_SUMMARIES, name="new_own", feeds="own_summaries"),
        _NEW_PEAKS,
    ),
)

# Applies min_p, and reads again only the tiles that reach its cutoff.
CUT_TILES = Kernel(
    "cut_tiles",
    Scaling,
    inputs=FILTERED,
    outputs=(_NEW_SUMMARIES, Output("new_cutoff", mx.float32, Extent.POSITION, feeds="cutoff")),
    work=replace(_BY_TILES, staged=(_SUMMARIES,)),
    is_stage=True,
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
            Extent.POSITION,
            length=lambda *_: GpuSize.SEARCH_WORDS + 2 * GpuSize.PARTS * GpuSize.PART_BINS,
            feeds="partials",
        ),
    ),
    work=Work(Unit.POSITION, Threads.THREADGROUP_PER_PART, grain=0, staged=(_SUMMARIES, _PARTIALS)),
    is_stage=True,
)


def _summarizing(operands: Operands, settings: Scaling) -> list[Kernel]:
    has_min_p = operands.min_p is not None or settings.min_p
    return [SUMMARIZE_TILES, CUT_TILES] if has_min_p else [SUMMARIZE_TILES]


def _searching(operands: Operands, settings: Filters) -> list[Kernel]:
    """Without top_k, the search reads most tiles, which is too much for one core of a GPU.

    Beside a top_k by row, a setting above 0 says that every row with top_p has a top_k.
    """
    has_nucleus = (operands.top_p is not None or settings.top_p < 1) and not settings.top_k
    if not (has_nucleus and _is_narrow(operands)):
        return [SUMMARIZE_PEAKS]
    # A pass settles 8 bits of the cutoff.
    dtype = mx.float32 if operands.adjusted is not None else operands.logits.dtype
    passes = {mx.bfloat16: 2, mx.float16: 3, mx.float32: 4}[dtype]
    return [SUMMARIZE_PEAKS, *[NARROW_NUCLEUS] * passes]


ON_LOGITS = Work(
    Unit.POSITION,
    Threads.SIMDGROUP,
    grain=1 << 19,
    suits_gpu=lambda _, vocab: vocab <= 2**24,
    stages=_summarizing,
    staged=(_SUMMARIES,),
)
ON_LEADERS = replace(
    ON_LOGITS,
    threads=Threads.THREADGROUP,
    scratch=1,
    stages=lambda *call: [SUMMARIZE_PEAKS, *_summarizing(*call)[1:]],
    staged=(_SUMMARIES, _PEAKS),
)

FIND_CUTOFF = Kernel(
    "find_cutoff",
    Filters,
    inputs=(*EDITED, *_RANK_FILTERS),
    outputs=(
        Output("least_kept", mx.float32, Extent.POSITION),
        # The cutoff of no filter at all: -inf, or NaN where `least_kept` is.
        Output("unfiltered", mx.float32, Extent.POSITION),
    ),
    work=replace(ON_LEADERS, scratch=9, stages=_searching, staged=(_SUMMARIES, _PEAKS, _PARTIALS)),
)


class Drawing(Scaling):
    # The number that the first position under each key has. A piece of a larger call sets it.
    _fields_ = (("first_position", c_int32),)


TOKEN_STATS = Kernel(
    "token_stats",
    Drawing,
    inputs=(*FILTERED, KEYS, Operand("token_ids", mx.int32, Extent.POSITION, optional=True)),
    outputs=(
        Output("sampled_ids", mx.int32, Extent.POSITION),
        Output("sampled_confidence", mx.float32, Extent.POSITION, tolerance=PROBABILITY_TOLERANCE),
        Output("greedy_ids", mx.int32, Extent.POSITION),
        Output("greedy_confidence", mx.float32, Extent.POSITION, tolerance=PROBABILITY_TOLERANCE),
        Output("entropy", mx.float32, Extent.POSITION, tolerance=LOG_TOLERANCE),
        Output("log_normalizer", mx.float32, Extent.POSITION, tolerance=LOG_TOLERANCE),
        Output("peak", mx.float32, Extent.POSITION, tolerance=LOGIT_TOLERANCE),  # once edited
    ),
    work=replace(ON_LOGITS, scratch=1),
    differentiable=True,
)


class Rounding(Scaling):
    _fields_ = (("output_type", c_int32),)  # an index of LOGIT_TYPES


TOKEN_PROBABILITIES = Kernel(
    "token_probabilities",
    Rounding,
    inputs=FILTERED,
    outputs=(
        Output(
            "probabilities",
            lambda _, settings: LOGIT_TYPES[settings.output_type],
            Extent.POSITION,
            length=lambda given, _: given.logits.shape[-1],
            tolerance=PROBABILITY_TOLERANCE,
        ),
    ),
    work=replace(ON_LOGITS, threads=Threads.SIMDGROUP_PER_TILE, grain=1 << 18, overwrites=True),
    differentiable=True,
)

TOP_TWO_MARGIN = Kernel(
    "top_two_margin",
    Scaling,
    inputs=FILTERED,
    outputs=(Output("margin", mx.float32, Extent.POSITION, tolerance=PROBABILITY_TOLERANCE),),
    work=ON_LOGITS,
    differentiable=True,
)

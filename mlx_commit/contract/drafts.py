"""The kernels of speculative sampling, on the target's logits [batch, drafts + 1, vocab].

The target gives a token the probability p, and the drafter gave it q. Each position is settled by
itself: it keeps its draft with probability min(1, p / q), or else redraws from the target's excess,
max(p - q, 0). The excess never holds the draft, so a row ends at the first token that differs.

Block verification (Sun and others, 2024) gives each prefix of the drafts a weight w: 1 if it is
empty, and then min(1, w * p / q). Its excess is max(w * p - q, 0) at the next position, with a mass
of m, and it passes with probability m / (m + 1 - w). The longest that passes is kept, and is
followed by a draw from its excess.
"""

from ctypes import Structure, c_float, c_int32
from dataclasses import replace

import mlx.core as mx

from .constants import GpuSize
from .logits import FILTERED, KEYS, ON_LOGITS, Scaling, tiles_of
from .policy import LIGHT_ROWS, STOP_IDS, TOKEN_IDS
from .schema import Extent, Kernel, Operand, Operands, Output, Threads, Work, setting_by_row


class Redrawing(Scaling):
    _fields_ = (
        # How many draws from the target are tried, before a pass over all tiles finds its excess.
        ("attempts", c_int32),
        ("draft_vocab", c_int32),
        ("draft_temperature", c_float),  # At 0 the drafts are certain.
    )


def _drafts(given: Operands, _: object = None) -> int:
    return int(given.logits.shape[1] - 1)


def _of_drafts(name: str, dtype: mx.Dtype, exact: bool = True) -> Operand:
    return Operand(name, dtype, Extent.ROW, optional=True, exact=exact, length=_drafts)


_INPUTS = (
    *FILTERED,
    KEYS,
    _of_drafts("draft_ids", mx.int32, exact=False),
    replace(
        _of_drafts("draft_logits", mx.bfloat16, exact=False),
        in_place=True,
        length=lambda given, settings: _drafts(given) * settings.draft_vocab,
    ),
    # The drafter's highest logit and its probability. Where that is NaN, the draft is certain.
    _of_drafts("draft_peak", mx.float32),
    _of_drafts("draft_confidence", mx.float32),
    _of_drafts("draft_cutoff", mx.float32),
    setting_by_row("draft_temperature", mx.float32),
)

# On a GPU, a draw takes two stages. kernels/drafts.h has the records that they leave.
_TRIALS = Operand("trials", mx.uint32, Extent.POSITION, optional=True)
_EXCESSES = Operand("excesses", mx.uint32, Extent.POSITION, optional=True)

TRY_DRAFTS = Kernel(
    "try_drafts",
    Redrawing,
    _INPUTS,
    (Output("new_trials", mx.uint32, Extent.POSITION, length=lambda *_: 2, feeds="trials"),),
    ON_LOGITS,
    is_stage=True,
)
TRY_BLOCKS = replace(TRY_DRAFTS, name="try_blocks")

RACE_EXCESS = Kernel(
    "race_excess",
    Redrawing,
    _INPUTS,
    outputs=(
        Output(
            "new_excesses",
            mx.uint32,
            Extent.POSITION,
            length=lambda given, _: 3 * tiles_of(given),
            feeds="excesses",
        ),
    ),
    work=replace(
        ON_LOGITS, threads=Threads.SIMDGROUP_PER_TILE, staged=(*ON_LOGITS.staged, _TRIALS)
    ),
    is_stage=True,
)


def _settling(trying: Kernel, phases: int) -> Work:
    def stages(given: Operands, settings: Redrawing) -> list[Kernel]:
        drawing = [] if given.keys is None else [trying, RACE_EXCESS]
        return [*ON_LOGITS.stages(given, settings), *drawing]

    staged = *RACE_EXCESS.work.staged, _EXCESSES
    return replace(ON_LOGITS, scratch=1, phases=phases, stages=stages, staged=staged)


SETTLE_DRAFTS = Kernel(
    "settle_drafts",
    Redrawing,
    _INPUTS,
    outputs=(Output("token_ids", mx.int32, Extent.POSITION),),  # -1 at an unusable position
    work=_settling(TRY_DRAFTS, phases=1),
)


def _notes(_: Operands, settings: Redrawing) -> int:
    return int(5 + settings.vocab // GpuSize.TILE)


SETTLE_BLOCKS = replace(
    SETTLE_DRAFTS,
    name="settle_blocks",
    # A row that draws has -1 after its last token. `notes` is the kernel's own working space.
    outputs=(*SETTLE_DRAFTS.outputs, Output("notes", mx.float32, Extent.POSITION, length=_notes)),
    work=_settling(TRY_BLOCKS, phases=2),
)


class Trimming(Structure):
    _fields_ = (("max_length", c_int32),)


DRAFT_LENGTHS = Kernel(
    "draft_lengths",
    Trimming,
    inputs=(
        replace(TOKEN_IDS, exact=True),
        Operand(
            "draft_ids",
            mx.int32,
            Extent.ROW,
            optional=True,
            length=lambda given, _: given.token_ids.shape[1] - 1,
        ),
        STOP_IDS,
        setting_by_row("max_length", mx.int32, exact=False),
    ),
    outputs=(Output("lengths", mx.int32, Extent.ROW),),
    work=LIGHT_ROWS,
)

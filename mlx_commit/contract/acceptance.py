"""The kernels of the acceptance rules. Their arrays are [batch, canvas].

A row whose own threshold, factor or count is out of range accepts nothing.
"""

import math
from ctypes import Structure, c_float, c_int32
from dataclasses import replace

import mlx.core as mx

from .constants import GpuSize
from .policy import LIGHT_ROWS, STOP_IDS, TOKEN_IDS
from .schema import Extent, Kernel, Operand, Output, Threads, setting_by_row


class Acceptance(Structure):
    _fields_ = (
        ("ranking", c_int32),
        ("ascending", c_int32),
        ("strict", c_int32),
        ("at_least_one", c_int32),
        ("threshold", c_float),  # from 0 to 1, except that an entropy bound has no maximum
        ("factor", c_float),
        ("count", c_int32),  # top k, or the cap on a draft
    )


_SCORES = Operand("scores", mx.float32, Extent.POSITION)
_CANDIDATES = Operand("candidates", mx.bool_, Extent.POSITION, optional=True)
_THRESHOLD = setting_by_row("threshold", mx.float32)
_COUNT = setting_by_row("count", mx.int32, exact=False)
_ACCEPTED = (Output("accepted", mx.bool_, Extent.POSITION),)

ACCEPT_THRESHOLD = Kernel(
    "accept_threshold",
    Acceptance,
    inputs=(_SCORES, _CANDIDATES, _THRESHOLD),
    outputs=_ACCEPTED,
    work=LIGHT_ROWS,
)


def _counting_pays(rows: int, canvas: int) -> bool:
    """Whether counting ranks, with a row on each core, takes fewer instructions than pure MLX.

    These are estimates for a small Apple GPU, of 8 cores that each issue 128 a cycle at 1.3 GHz.
    """
    cores, per_pair, per_sorted_element = 8, 3, 600
    launches = 12_500_000  # about 15 of them, at 5 microseconds each
    ours = per_pair * canvas**2 * math.ceil(rows / cores)
    theirs = launches + per_sorted_element * canvas * rows / cores
    return canvas <= GpuSize.LARGEST_RANKED_CANVAS and ours <= theirs


ACCEPT_RANKED = Kernel(
    "accept_ranked",
    Acceptance,
    inputs=(_SCORES, _CANDIDATES, _THRESHOLD, setting_by_row("factor", mx.float32), _COUNT),
    outputs=_ACCEPTED,
    work=replace(LIGHT_ROWS, grain=1 << 15, scratch=8, suits_gpu=_counting_pays),
)

ACCEPT_DRAFT = Kernel(
    "accept_draft",
    Acceptance,
    inputs=(TOKEN_IDS, replace(TOKEN_IDS, name="draft_ids"), STOP_IDS, _CANDIDATES, _COUNT),
    outputs=_ACCEPTED,
    work=replace(LIGHT_ROWS, threads=Threads.SIMDGROUP),
)

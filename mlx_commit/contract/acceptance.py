"""The kernels of the acceptance rules. Their arrays are [batch, canvas].

A row whose own threshold, factor or count is out of range accepts nothing.
"""

import math
from dataclasses import replace

import mlx.core as mx

from .policy import LIGHT_ROWS, STOP_IDS, TOKEN_IDS
from .samples import CANVAS, canvas
from .schema import Extent, Kernel, Operand, Output, Probe, Threads
from .settings import INT32_MAX, Acceptance, GpuSize, Ranking

POSITION, ROW, RUN, SHARED = Extent

_SCORES = Operand("scores", mx.float32, POSITION, lambda: canvas().scores)
_CANDIDATES = Operand("candidates", mx.bool_, POSITION, lambda: canvas().candidates, optional=True)
_THRESHOLD = Operand(
    "threshold", mx.float32, RUN, lambda: [0.3, 1, 0.5, 0, 1.5, math.nan, -1, 0.7], True, exact=True
)
_FACTOR = replace(_THRESHOLD, name="factor", sample=lambda: [-1, 1.7, 0, 1, 1, 1, 1, 9])
_COUNT = Operand("count", mx.int32, RUN, lambda: [0, 5, 1, 2, -1, 99, 3, 1], optional=True)
_ACCEPTED = (Output("accepted", mx.bool_, POSITION),)

ACCEPT_THRESHOLD = Kernel(
    "accept_threshold",
    Acceptance,
    inputs=(_SCORES, _CANDIDATES, _THRESHOLD),
    outputs=_ACCEPTED,
    work=LIGHT_ROWS,
    probes=(
        Probe(Acceptance(threshold=0.5)),
        Probe(Acceptance(threshold=0.5, strict=True, at_least_one=True), ["candidates"]),
        Probe(Acceptance(at_least_one=True), ["threshold"]),
    ),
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
    inputs=(_SCORES, _CANDIDATES, _THRESHOLD, _FACTOR, _COUNT),
    outputs=_ACCEPTED,
    work=replace(LIGHT_ROWS, grain=1 << 15, scratch=8, suits_gpu=_counting_pays),
    probes=(
        Probe(Acceptance(Ranking.ENTROPY_BOUND, ascending=True), ["candidates", "threshold"]),
        Probe(Acceptance(Ranking.FACTOR), ["candidates", "threshold", "factor"]),
        Probe(Acceptance(Ranking.FACTOR, factor=0.77)),
        Probe(Acceptance(Ranking.PRODUCT, threshold=0.3)),
        Probe(Acceptance(Ranking.TOP_K), ["candidates", "count"]),
        Probe(Acceptance(Ranking.TOP_K, count=CANVAS)),
    ),
)

ACCEPT_DRAFT = Kernel(
    "accept_draft",
    Acceptance,
    inputs=(
        TOKEN_IDS,
        Operand("draft_ids", mx.int32, POSITION, lambda: canvas().draft_ids),
        STOP_IDS,
        _CANDIDATES,
        _COUNT,
    ),
    outputs=_ACCEPTED,
    work=replace(LIGHT_ROWS, threads=Threads.SIMDGROUP),
    probes=(
        Probe(Acceptance(), ["candidates", "count"]),
        Probe(
            Acceptance(count=INT32_MAX), ["stop_ids"], {"stop_ids": lambda: canvas().stops_by_row}
        ),
    ),
)

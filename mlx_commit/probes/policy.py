"""The checks of the kernels on a canvas: the failure-budget policy and the acceptance rules."""

import math

from ..contract import acceptance, policy
from ..contract.acceptance import Acceptance
from ..contract.constants import INT32_MAX, Ranking
from ..contract.policy import Confidence, Policy, Selection, record_words
from .samples import CANVAS, CANVASES, ROWS, STOPS, with_holes
from .schema import KernelCheck, Probe, Samples

_SAMPLES = CANVASES | {
    "token_ids": CANVASES["sampled_ids"],
    "confidence": CANVASES["sampled_confidence"],
    "failure_rate": CANVASES["normal_failure"],
    "stop_ids": [STOPS],
    "positions": [[*range(1, CANVAS + 1)]],
    "lengths": [CANVAS, 0, CANVAS - 1, 2, 3, 1, 0, 305],
    "remaining": [CANVAS, 99, 120, 2, 99, 99, 99, 99],
    "ponder": [1, 2, 3, 4, 20, 20, 63, 7],
    "stagnation": [1, 2, 3, 4, 11, 11, 2, 7],
    "active": [row < 7 for row in range(ROWS)],
    "jump_rows": [row in (4, 6) for row in range(ROWS)],
    "threshold": [0.3, 1, 0.5, 0, 1.5, math.nan, -1, 0.7],
    "factor": [-1, 1.7, 0, 1, 1, 1, 1, 9],
    "count": [0, 5, 1, 2, -1, 99, 3, 1],
}
_LIMITS = "stop_ids", "remaining", "active", "valid_mask"
_STOPS_BY_ROW = {"stop_ids": CANVASES["stops_by_row"]}
# Every row has holes, and one that must jump has no room left.
_OBSTACLES: Samples = {
    "greedy_confidence": with_holes(CANVASES["greedy_confidence"], math.nan, 280),
    "entropy": with_holes(CANVASES["entropy"], math.nan, 290),
    "valid_mask": with_holes(CANVASES["valid_mask"], False, 270),
    "remaining": [256, 99, CANVAS, CANVAS, 99, 99, 0, 99],
}

_PLAIN = Confidence(1e-6, 1 - 1e-6, 1.0, 2.0, complement=True)
_CAPPED = Confidence(1e-4, 1 - 1e-4, 0.7, 1.5, bias=0.3, top_k=4, min_p=0.05, keep_nan=True)
_USUAL = Selection(0.2, 2.0, 0.005, 12, 64)
_MK1 = Selection(0.1, 1.5, 0.005, 12, 0, progress_resets=True)
_WARY = Confidence(1e-4, 1 - 1e-4, 0.7, 1.5, bias=0.3, top_k=4, min_p=0.05, complement=True)
_POLICIES = [record_words(Policy(_PLAIN, _USUAL)), record_words(Policy(_WARY, _MK1))] * (ROWS // 2)

_PROBES = {
    policy.COMMIT_CONFIDENCE: [Probe(_PLAIN), Probe(_CAPPED), Probe(_PLAIN, samples=_OBSTACLES)],
    policy.PREFIX_LENGTHS: [Probe(_USUAL), Probe(_USUAL, ["valid_mask"])],
    policy.STOP_LENGTHS: [
        Probe(_USUAL),
        Probe(_USUAL, ["stop_ids"]),
        Probe(_USUAL, ["stop_ids", "positions"]),
        Probe(_USUAL, ["stop_ids"], {"positions": [[*range(-CANVAS // 2, CANVAS // 2)]]}),
    ],
    policy.BOUNDED_LENGTHS: [
        Probe(_USUAL),
        Probe(_USUAL, ["remaining", "stop_ids", "valid_mask", "positions"]),
    ],
    policy.SELECT_LENGTHS: [
        Probe(_USUAL, _LIMITS),
        Probe(_MK1),
        Probe(_USUAL, _LIMITS, _OBSTACLES),
    ],
    policy.COMMIT_REASONS: [Probe(_USUAL), Probe(_USUAL, ["stop_ids", "jump_rows", "token_ids"])],
    policy.COMMIT_STEP: [
        Probe(Policy(_PLAIN, _USUAL), _LIMITS),
        Probe(Policy(_PLAIN, _MK1)),
        Probe(Policy(_PLAIN, _USUAL), _LIMITS, _OBSTACLES),
        Probe(Policy(), samples={"row_settings": _POLICIES, **_STOPS_BY_ROW}),
    ],
    acceptance.ACCEPT_THRESHOLD: [
        Probe(Acceptance(threshold=0.5)),
        Probe(Acceptance(threshold=0.5, strict=True, at_least_one=True), ["candidates"]),
        Probe(Acceptance(at_least_one=True), ["threshold"]),
    ],
    acceptance.ACCEPT_RANKED: [
        Probe(Acceptance(Ranking.ENTROPY_BOUND, ascending=True), ["candidates", "threshold"]),
        Probe(Acceptance(Ranking.FACTOR), ["candidates", "threshold", "factor"]),
        Probe(Acceptance(Ranking.FACTOR, factor=0.77)),
        Probe(Acceptance(Ranking.PRODUCT, threshold=0.3)),
        Probe(Acceptance(Ranking.TOP_K), ["candidates", "count"]),
        Probe(Acceptance(Ranking.TOP_K, count=CANVAS)),
    ],
    acceptance.ACCEPT_DRAFT: [
        Probe(Acceptance(), ["candidates", "count"]),
        Probe(Acceptance(count=INT32_MAX), samples=_STOPS_BY_ROW),
    ],
}
CHECKS = [KernelCheck(kernel, _SAMPLES, probes) for kernel, probes in _PROBES.items()]

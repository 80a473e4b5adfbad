"""Small seeded values for the probes, in plain lists so that they owe nothing to any device."""

import math
import random
from typing import Any

from ..contract.constants import INT32_MAX, Size

ROWS = 8
CANVAS = 300  # more than a threadgroup
VOCAB = 3078  # three tiles of the GPU kernels and part of a fourth, in rows of varying alignment
LONG_VOCAB = 33 * 1024 + 6  # more tiles than a simdgroup has lanes
LONGEST_VOCAB = 257 * 1024 + 6  # more tiles than a threadgroup has threads
STOPS = [5, 3]


def _canvas() -> dict[str, Any]:
    """Rows that commit everything, run out of budget, stop, meet a NaN or a hole, jump for
    stagnation, wait because they progress, jump for pondering, and are inactive."""
    rng = random.Random(0)

    def rows(*ranges: tuple[float, float]) -> list[list[float]]:
        return [[rng.uniform(*bounds) for _ in range(CANVAS)] for bounds in ranges]

    def ids() -> list[list[int]]:
        return [[rng.randrange(10, 100) for _ in range(CANVAS)] for _ in range(ROWS)]

    def complement(rates: list[list[float]]) -> list[list[float]]:
        return [[1 - rate / 2 for rate in row] for row in rates]

    tiny, small, large = (0, 2e-4), (0.03, 0.06), (0.5, 0.7)
    normal = rows(tiny, small, tiny, tiny, large, large, large, small)
    normal[3][CANVAS // 2] = math.nan
    jump = rows(*[large] * ROWS)
    sampled, greedy = ids(), ids()
    sampled[2][CANVAS // 3], greedy[6][1] = STOPS
    scores = [[rng.randrange(1, 64) / 64 for _ in range(CANVAS)] for _ in range(ROWS)]
    scores[1][0], scores[2], scores[3] = math.nan, [0.25] * CANVAS, [math.nan] * CANVAS
    return {
        "sampled_ids": sampled,
        "greedy_ids": greedy,
        "draft_ids": [
            [-1 if i == 1 + row**2 else x for i, x in enumerate(sampled[row])]
            for row in range(ROWS)
        ],
        "normal_failure": normal,
        "jump_failure": jump,
        "previous_failure": [[0.0 if row == 4 else 1.0] * CANVAS for row in range(ROWS)],
        "sampled_confidence": complement(normal),
        "greedy_confidence": complement(jump),
        "entropy": [[0.0 if math.isnan(rate) else 3 * rate for rate in row] for row in normal],
        "valid_mask": [[(row, i) != (0, CANVAS - 2) for i in range(CANVAS)] for row in range(ROWS)],
        "scores": scores,
        "candidates": [
            [row < 7 and rng.random() < 0.8 for _ in range(CANVAS)] for row in range(ROWS)
        ],
        "stops_by_row": [[STOPS[0], sampled[row][2 * row]] for row in range(ROWS)],
    }


def with_holes(rows: list[list[Any]], hole: Any, column: int) -> list[list[Any]]:
    return [[*row[:column], hole, *row[column + 1 :]] for row in rows]


def _vocabulary() -> dict[str, Any]:
    """Rows with a few likely tokens all over the vocabulary, one with a tie and one with a NaN.

    In each, one likely token is suppressed and another not allowed. The first is adjusted too, as
    are two more and one past the vocabulary, except in the last row but one.
    """
    rng = random.Random(1)
    logits = [[rng.uniform(-14, -4) for _ in range(VOCAB)] for _ in range(ROWS)]
    likely = [[VOCAB - 1, *rng.sample(range(VOCAB - 1), 12)] for _ in range(ROWS)]
    for row, tokens in zip(logits, likely, strict=True):
        for token in tokens:
            row[token] = rng.uniform(7, 9)
        row[tokens[1]] = -math.inf
    logits[1][likely[1][5]] = logits[1][likely[1][6]] = 9.5
    logits[5][VOCAB // 2] = math.nan
    adjusted = [sorted([*tokens[2:5], tokens[3] ^ 1, VOCAB + 2]) for tokens in likely]
    adjusted[-2] = []
    return {
        "logits": logits,
        "likely": likely,
        "suppressed": [token_mask(tokens[2:3]) for tokens in likely],
        # A word short, which bars the last tokens.
        "allowed": [
            [word ^ 0xFFFFFFFF for word in token_mask(tokens[7:8])[:-1]] for tokens in likely
        ],
        "adjusted": [token_mask(tokens) for tokens in adjusted],
        "adjusted_ids": [tokens or [INT32_MAX] * 5 for tokens in adjusted],
        "adjustments": [[0.5, 1.25, 0, -1, 1, 0.25, 0, 0.875, 1.5, 0.25, 1.125, 0.5, 99, 1, 0]]
        * ROWS,
        "keys": [[rng.getrandbits(32), row] for row in range(ROWS // 2)],
    }


def _odd_rows() -> list[Any]:
    """Rows with no token, with +inf, all below 0, and past a softcap, under three leading axes."""
    rows = [list(row) for row in VOCABULARY["logits"]]
    likely = LIKELY
    rows[0] = [-math.inf] * VOCAB
    rows[1][likely[1][9]] = math.inf
    rows[2] = [logit - 20 for logit in rows[2]]
    rows[3][likely[3][9]], rows[3][likely[3][10]] = 400, 352
    return in_pairs(in_pairs(rows))


EARLY_TOKENS = (5, 6, 1500, 9000, 20000, 31000)
LATE_TOKENS = (*range(32770, 33700, 115), LONG_VOCAB - 3, LONG_VOCAB - 1)


def _long_row(vocab: int, likely: tuple[int, ...], best: dict[int, float]) -> list[float]:
    rng = random.Random(2)
    unlikely = [rng.uniform(-14, -8) for _ in range(1000)]
    row = (unlikely * math.ceil(vocab / len(unlikely)))[:vocab]
    for token, logit in ({token: rng.uniform(7, 9) for token in likely} | best).items():
        row[token] = logit
    return row


def _crowded_rows() -> list[list[float]]:
    """Their best tokens fill most of a shortlist, overflow it, and lie in too many strands."""
    heads = [strand // 32 * 1024 + strand % 32 * 8 for strand in range(300)]
    rows = [[-9.0] * LONG_VOCAB for _ in range(3)]
    for row, tokens in zip(rows, (heads, range(8192), range(0, LONG_VOCAB, 41)), strict=True):
        for place, token in enumerate(tokens):
            row[token] = 8 - place * 5 % 127 / 32
    return rows


def in_pairs(rows: list[Any]) -> list[Any]:
    """`[rows, ...]` as `[rows / 2, 2, ...]`, since real logits have a batch and a canvas."""
    return [rows[start : start + 2] for start in range(0, len(rows), 2)]


def id_lists(seed: int, count: int, rows: int = ROWS) -> list[list[int]]:
    """Ids with repeats, neighbours and padding, and some past the vocabulary."""
    rng = random.Random(seed)
    common = [-1, 0, 31, 32, 33, VOCAB - 1, VOCAB, VOCAB + 40]
    return [
        [rng.choice([rng.choice(common), rng.randrange(VOCAB)]) for _ in range(count)]
        for _ in range(rows)
    ]


def token_mask(tokens: list[int], vocab: int = VOCAB) -> list[int]:
    words = [0] * -(-vocab // Size.MASK_WORD)
    for token in tokens:
        words[token // Size.MASK_WORD] |= 1 << token % Size.MASK_WORD
    return words


CANVASES, VOCABULARY = _canvas(), _vocabulary()
LIKELY: list[list[int]] = VOCABULARY["likely"]
ODD_ROWS = _odd_rows()
# The best two tokens lie past the first 32 tiles. In the second row, all likely ones do.
LONG_ROWS = [
    [
        [_long_row(LONG_VOCAB, EARLY_TOKENS + LATE_TOKENS, {33000: 9.5, LONG_VOCAB - 1: 9.25})],
        [_long_row(LONG_VOCAB, LATE_TOKENS, {33000: 9.25, LONG_VOCAB - 1: 9.5})],
    ]
]
CROWDED_ROWS = _crowded_rows()
# The best two tokens lie past the first 256 tiles.
LONGEST_ROW = [_long_row(LONGEST_VOCAB, EARLY_TOKENS, {262200: 9.5, LONGEST_VOCAB - 1: 9.25})]

"""The constants that the kernels share. Each enumeration has namesakes in the C++ and GPU code."""

from enum import IntEnum

import mlx.core as mx

LOGIT_TYPES = (mx.float32, mx.float16, mx.bfloat16)
INT32_MAX = 2**31 - 1


class Reason(IntEnum):
    NO_COMMIT = 0
    NORMAL_COMMIT = 1
    FORCED_JUMP = 2
    TERMINAL_COMMIT = 3


class Ranking(IntEnum):
    ENTROPY_BOUND = 0
    FACTOR = 1
    PRODUCT = 2
    TOP_K = 3


class Size(IntEnum):
    # A mask has token i at bit i % 32 of word i // 32.
    MASK_WORD = 32
    # An adjustment is a bias to add, a penalty to scale by, and a deduction, in that order.
    ADJUSTMENT = 3
    MOST_TOP_TOKENS = 256


class GpuSize(IntEnum):
    LANES = 32
    LARGEST_GROUP = 256
    TILE = 1024  # twice this would overflow the registers
    LARGEST_RANKED_CANVAS = 2048
    MOST_PICKED_TILES = 2048
    # A search that is spread over the GPU: its threadgroups, their bins, and its state's words.
    PARTS = 32
    PART_BINS = 256
    SEARCH_WORDS = 4

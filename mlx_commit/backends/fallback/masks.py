"""Boolean operators and bit masks that survive ``mx.vmap``.

MLX's vmap rule for ``&``, ``|`` and the shifts gives wrong answers when only one operand is mapped,
and so does the rule for ``!=``. The fallback uses none of them.
"""

from functools import cache, reduce

import mlx.core as mx

from ...contract.constants import Size


def all_of(*masks: mx.array) -> mx.array:
    return reduce(mx.logical_and, masks)


def any_of(*masks: mx.array) -> mx.array:
    return reduce(mx.logical_or, masks)


@cache
def _bits_of_bytes() -> mx.array:
    return mx.array([[bool(byte >> bit & 1) for bit in range(8)] for byte in range(256)])


def unpacked(words: mx.array, vocab: int) -> mx.array:
    """A mask of words as `[rows, vocab]` flags. Tokens past its end are false."""
    words = mx.stop_gradient(words).reshape(-1, words.shape[-1], 1)
    octets = words // mx.array([1, 1 << 8, 1 << 16, 1 << 24], mx.uint32) % 256
    flags = _bits_of_bytes()[octets].reshape(len(words), -1)
    missing = vocab - flags.shape[1]
    return mx.pad(flags, [(0, 0), (0, missing)]) if missing > 0 else flags[:, :vocab]


def packed_flags(flags: mx.array) -> mx.array:
    """The reverse of `unpacked`, for flags of any leading shape."""
    flags = flags.reshape(-1, flags.shape[-1])
    flags = mx.pad(flags, [(0, 0), (0, -flags.shape[1] % Size.MASK_WORD)])
    return (flags.reshape(len(flags), -1, Size.MASK_WORD) * _bits()).sum(axis=2)


def _bits() -> mx.array:
    return mx.array([1 << bit for bit in range(Size.MASK_WORD)], mx.uint32)


def packed(ids: mx.array, vocab: int) -> mx.array:
    """The mask of each row's ids. Those outside the vocabulary are passed over."""
    words = -(-vocab // Size.MASK_WORD)
    ids = mx.sort(mx.where(all_of(ids >= 0, ids < vocab), ids, -1).astype(mx.int32), axis=1)
    is_new = ids > mx.pad(ids[:, :-1], [(0, 0), (1, 0)], constant_values=-1)
    ids = mx.maximum(ids, 0)
    bits = _bits()[ids % Size.MASK_WORD]
    places = ids // Size.MASK_WORD + words * mx.arange(len(ids))[:, None]
    blank = mx.zeros(len(ids) * words, mx.uint32)
    return blank.at[places].add(bits * is_new).reshape(-1, words)

"""Boolean operators that survive ``mx.vmap``.

MLX's vmap rule for ``&``, ``|`` and the shifts gives wrong answers when only one operand is mapped,
and so does the rule for ``!=``. The fallback uses none of them.
"""

from functools import reduce

import mlx.core as mx


def all_of(*masks: mx.array) -> mx.array:
    return reduce(mx.logical_and, masks)


def any_of(*masks: mx.array) -> mx.array:
    return reduce(mx.logical_or, masks)

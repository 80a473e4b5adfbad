"""A Mac, as nearly as Linux can be one: Metal serves every op, and models stay in bfloat16."""

from unittest import mock

import mlx.core as mx


def half_precision_experts():
    """On a CPU, MLX has the product of a mixture of experts in float32 alone."""
    product = mx.gather_mm

    def widened(a, b, *arguments, **options):
        wide = product(a.astype(mx.float32), b.astype(mx.float32), *arguments, **options)
        return wide.astype(mx.result_type(a, b))

    return mock.patch.object(mx, "gather_mm", widened)

"""Launches one-line kernels, for the simulator's own tests."""

import mlx.core as mx

from tests.metal_sim import Simulator


def launch(body, x=None, *, header="", modes=("sanitize", "race"), strided=False, **overrides):
    """The lazy output `y` of a kernel on `x`, in which `i` is the thread's place in the grid."""
    x = mx.arange(64, dtype=mx.float32) if x is None else x
    source = f"uint i = thread_position_in_grid.x;\n{body}"
    kernel = Simulator(modes).metal_kernel(
        "small", ["x"], ["y"], source, f"{header}\n", ensure_row_contiguous=not strided
    )
    arguments = {
        "output_shapes": [x.shape],
        "output_dtypes": [x.dtype],
        "grid": (x.size, 1, 1),
        "threadgroup": (64, 1, 1),
        "template": [("T", x.dtype)],
    }
    return kernel(inputs=[x], **arguments | overrides)[0]

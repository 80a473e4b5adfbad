"""A softcap by itself, for a host that wants the capped logits."""

import mlx.core as mx

from .schema import Extent, Kernel, Operand, Output, Threads, Unit, Work
from .settings import Cap

CAP_LOGITS = Kernel(
    "cap_logits",
    Cap,
    inputs=(Operand("logits", mx.bfloat16, Extent.POSITION),),
    outputs=(Output("capped", mx.float32, Extent.POSITION, tolerance=2e-5),),
    work=Work(Unit.ELEMENT, Threads.PER_COLUMN, grain=1 << 18, overwrites=True),
    differentiable=True,
)

"""A softcap by itself, for a host that wants the capped logits."""

import math

import mlx.core as mx

from .schema import Extent, Kernel, Operand, Output, Probe, Threads, Unit, Work
from .settings import Cap


def _logits() -> list[float]:
    return [math.inf, -math.inf, math.nan, *((step - 150) * 1.7 for step in range(300))]


CAP_LOGITS = Kernel(
    "cap_logits",
    Cap,
    inputs=(Operand("logits", mx.bfloat16, Extent.POSITION, _logits),),
    outputs=(Output("capped", mx.float32, Extent.POSITION, tolerance=2e-5),),
    work=Work(Unit.ELEMENT, Threads.PER_COLUMN, grain=1 << 18, overwrites=True),
    probes=(Probe(Cap(30)),),
    differentiable=True,
)

"""A softcap by itself, for a host that wants the capped logits."""

from ctypes import Structure, c_float

import mlx.core as mx

from .schema import Extent, Kernel, Operand, Output, Threads, Unit, Work


class Cap(Structure):
    _fields_ = (("softcap", c_float),)


CAP_LOGITS = Kernel(
    "cap_logits",
    Cap,
    inputs=(Operand("logits", mx.bfloat16, Extent.POSITION),),
    outputs=(Output("capped", mx.float32, Extent.POSITION, tolerance=2e-5),),
    work=Work(Unit.ELEMENT, Threads.PER_COLUMN, grain=1 << 18, overwrites=True),
    differentiable=True,
)

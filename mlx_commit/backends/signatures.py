"""Quick looks at the shapes and types of a launch's operands."""

from array import array
from collections.abc import Callable
from functools import cache
from itertools import islice

import mlx.core as mx

from ..contract.schema import Extent, Kernel, Operands, Spec
from . import native

# In the order of Type in csrc/kernel.h.
TYPES = (
    *(mx.bool_, mx.uint8, mx.uint16, mx.uint32, mx.uint64),
    *(mx.int8, mx.int16, mx.int32, mx.int64),
    *(mx.float16, mx.bfloat16, mx.float32, mx.float64, mx.complex64),
)
_CODES = {dtype: code for code, dtype in enumerate(TYPES)}
_ABSENT = -1


def python_signature(operands: Operands) -> bytes:
    numbers = array("i")
    for x in operands:
        numbers.extend((_ABSENT,) if x is None else (_CODES[x.dtype], x.ndim, *x.shape))
    return numbers.tobytes()


# The native one gives the same bytes in a tenth of the time.
signature: Callable[[Operands], bytes] = getattr(
    native.primitive().module, "signature", python_signature
)


def specs(kernel: Kernel, encoded: bytes) -> Operands:
    """The operands that had this signature, with a `Spec` in place of each array."""
    numbers = iter(array("i", encoded))
    return kernel.Operands._make(
        None if code == _ABSENT else Spec(tuple(islice(numbers, next(numbers))), TYPES[code])
        for code in numbers
    )


def is_ordinary(kernel: Kernel, operands: Operands) -> bool:
    """Whether the operands of a kernel on ``[batch, canvas]`` are arrays of the declared shapes and
    kinds. It is False if the native module is not there to look."""
    module = native.primitive().module
    return module is not None and module.is_ordinary(operands, _forms(kernel))


@cache
def _forms(kernel: Kernel) -> bytes:
    """As Form in csrc/forms.h."""
    axes = {Extent.POSITION: 2, Extent.ROW: 1}
    forms = ((_CODES[x.dtype], axes.get(x.extent, 0), x.optional) for x in kernel.inputs)
    return bytes(number for form in forms for number in form)

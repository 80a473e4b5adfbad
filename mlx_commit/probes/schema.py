"""The terms in which a kernel's check is written."""

from collections.abc import Callable, Mapping, Sequence
from ctypes import Structure
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ..contract.schema import Kernel, Operands, Results

# Values for operands by name, as nested lists.
Samples: TypeAlias = Mapping[str, list[Any]]
# Runs any kernel on the SIMD backend.
Simd: TypeAlias = Callable[[Kernel, Operands, Structure], Results]


@dataclass(frozen=True)
class Probe:
    """One call.

    Attributes:
        given: The optional operands that it has, with the check's usual samples.
        samples: The operands that it has with values of its own.
        strided: The operands that are read in place are views, with their strides reversed.
    """

    settings: Structure
    given: Sequence[str] = ()
    samples: Samples = field(default_factory=dict)
    strided: bool = False


@dataclass(frozen=True)
class KernelCheck:
    """A kernel's probes, and how their results are judged.

    Attributes:
        samples: The usual values of its operands.
        observe: Turns a probe's results into what backends must agree on, where that is not all
            of them as they are. It may raise `Mismatch`.
        describe: For a kernel that draws. Each backend draws in its own way, so the fallback is
            asked only to describe the tokens that were drawn. This does the same with the SIMD
            kernels, or gives None for a probe that they cannot describe.
    """

    kernel: Kernel
    samples: Samples
    probes: Sequence[Probe]
    observe: Callable[[Operands, Results], Results] = lambda operands, results: results
    describe: Callable[[Simd, Operands, Any, Results], Results | None] | None = None

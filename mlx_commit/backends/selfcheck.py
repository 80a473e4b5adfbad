"""Holds a fused kernel to another backend's answers, on its probes."""

from collections.abc import Callable, Iterator, Sequence
from ctypes import Structure
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import mlx.core as mx

from ..contract import KERNELS
from ..contract.schema import Kernel, Mismatch, Operand, Operands, Output, Results
from . import fallback
from .cpu import CpuBackend
from .protocol import Backend

if TYPE_CHECKING:
    from ..probes.schema import KernelCheck

Launch: TypeAlias = Callable[[Operands, Structure], Results | None]
# What a probe must give. It also takes what the kernel gave, for the tokens that were drawn.
Answer: TypeAlias = Callable[[Kernel, Operands, Structure, Results], Results]

_CPU = CpuBackend(lazy=False)


class Variant(NamedTuple):
    """All that selects the code which a call runs. An absent operand has its usual type."""

    kernel: Kernel
    input_types: tuple[mx.Dtype, ...]
    output_types: tuple[mx.Dtype, ...]


def variant_of(kernel: Kernel, operands: Operands, settings: Structure) -> Variant:
    pairs = zip(kernel.inputs, operands, strict=True)
    input_types = tuple((operand if x is None else x).dtype for operand, x in pairs)
    return Variant(kernel, input_types, tuple(x.dtype for x in kernel.layout(operands, settings)))


def check_of(kernel: Kernel) -> "KernelCheck":
    from ..probes import CHECKS  # Most programs on a CPU never need their samples built.

    return CHECKS[kernel.name]


def usual_variant(kernel: Kernel) -> Variant:
    return variant_of(kernel, *next(probe_calls(kernel, [x.dtype for x in kernel.inputs])))


def probes(variant: Variant) -> Iterator[tuple[Operands, Structure]]:
    """The kernel's probes that run this variant."""
    for call in probe_calls(variant.kernel, variant.input_types):
        if variant_of(variant.kernel, *call).output_types == variant.output_types:
            yield call


def probe_calls(kernel: Kernel, types: Sequence[mx.Dtype]) -> Iterator[tuple[Operands, Structure]]:
    """All of the kernel's probes, with operands of these types."""
    check = check_of(kernel)
    required = [operand.name for operand in kernel.inputs if not operand.optional]
    for probe in check.probes:
        names = {*required, *probe.given} - {*probe.samples}
        samples = {name: check.samples[name] for name in names} | {**probe.samples}
        arrays = {
            x.name: _array(x, samples[x.name], dtype, probe.strided)
            for x, dtype in zip(kernel.inputs, types, strict=True)
            if x.name in samples
        }
        yield kernel.Operands(**arrays), probe.settings


def _array(operand: Operand, values: list[Any], dtype: mx.Dtype, strided: bool) -> mx.array:
    x = mx.array(values, operand.dtype).astype(dtype, stream=mx.cpu)
    if strided and operand.in_place:
        stored = mx.contiguous(x.transpose(stream=mx.cpu), stream=mx.cpu)
        return stored.transpose(stream=mx.cpu)
    return x


def check_backend(backend: Backend) -> dict[str, str | None]:
    """For each kernel by name, what is wrong with its usual variant, or None if it passes."""

    def launch(kernel: Kernel, operands: Operands, settings: Structure) -> Results | None:
        return backend.launch(kernel, operands, settings, backend.device, True)

    return {
        name: find_fault(partial(launch, kernel), usual_variant(kernel))
        for name, kernel in KERNELS.items()
    }


def pure_answer(kernel: Kernel, operands: Operands, settings: Structure, found: Results) -> Results:
    return fallback.launch(
        kernel, operands, settings, chosen=found if check_of(kernel).describe else None
    )


def native_answer(
    kernel: Kernel, operands: Operands, settings: Structure, found: Results
) -> Results:
    """From the SIMD kernels where they can say, since pure MLX would run on the GPU under test."""
    if _CPU.unavailable():
        return pure_answer(kernel, operands, settings, found)
    if describe := check_of(kernel).describe:
        described = describe(_simd, operands, settings, found)
        return described or pure_answer(kernel, operands, settings, found)
    return _simd(kernel, operands, settings)


def _simd(kernel: Kernel, operands: Operands, settings: Structure) -> Results:
    return kernel.Results._make(_CPU.compute(kernel, operands, settings, mx.cpu))


def find_fault(launch: Launch, variant: Variant, answer: Answer = pure_answer) -> str | None:
    """What is wrong with a variant, or None. It leaves the random state alone."""
    try:
        calls = list(probes(variant))
        if not calls:
            raise Mismatch(f"no probe gives outputs of the types {variant.output_types}.")
        for operands, settings in calls:
            # A compile error abandons an evaluation, which must then hold no other stream's work.
            mx.eval(operands)
            found = launch(operands, settings)
            if found is None:
                raise Mismatch("the backend left the call to the fallback.")
            mx.eval(found)
            wanted = answer(variant.kernel, operands, settings, found)
            _check(variant.kernel, operands, found, wanted)
    except Mismatch as mismatch:
        return str(mismatch)
    except Exception as error:  # A GPU compiler's errors have no type of their own.
        return f"{type(error).__name__}: {error}"
    return None


def _check(kernel: Kernel, operands: Operands, found: Results, wanted: Results) -> None:
    observe = check_of(kernel).observe
    found, wanted = observe(operands, found), observe(operands, wanted)
    for output, ours, theirs in zip(kernel.outputs, found, wanted, strict=True):
        _compare(output, ours, theirs)


def _compare(output: Output, found: mx.array, wanted: mx.array) -> None:
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        raise Mismatch(
            f"{output.name} is {found.dtype} {found.shape}, not {wanted.dtype} {wanted.shape}."
        )
    is_float = mx.issubdtype(wanted.dtype, mx.floating)
    tolerance = output.tolerance + mx.finfo(wanted.dtype).eps / 2 if is_float else 0
    found, wanted = (mx.flatten(x, stream=mx.cpu) for x in (found, wanted))
    if is_float:
        found, wanted = (x.astype(mx.float32, stream=mx.cpu) for x in (found, wanted))
        agrees = mx.isclose(found, wanted, rtol=0, atol=tolerance, equal_nan=True, stream=mx.cpu)
    else:
        agrees = mx.equal(found, wanted, stream=mx.cpu)
    if not agrees.all(stream=mx.cpu):
        index = mx.argmin(agrees, stream=mx.cpu)
        raise Mismatch(
            f"element {index.item()} of {output.name} is {found[index].item()}, "
            f"where it should be {wanted[index].item()}."
        )

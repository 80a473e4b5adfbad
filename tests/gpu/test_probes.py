"""Every call has a probe of its own variant, and no probe is a near thing."""

import itertools
from ctypes import Structure

import mlx.core as mx
import pytest

from mlx_commit.backends import contract, fallback, selfcheck
from mlx_commit.backends.choice import BACKENDS
from mlx_commit.backends.probes import Operand, probes, usual_variant, variant_of
from mlx_commit.backends.settings import Scoring

PER_ROW = {"lengths", "remaining", "ponder", "stagnation", "active", "jump_rows"}


def shapes_of(kernel, name, batch, width):
    """The shapes that an input may have in a call of this size."""
    if kernel.settings is Scoring:
        return {
            "logits": [(batch, width)],
            "temperature": [(1,), (batch,)],
            "marks": [(rows, -(-width // 16)) for rows in (1, batch)],
            "keys": [(1, 2), (batch, 2)],
            "recent_ids": [(batch, width)],
            "suppress_ids": [(1,), (9,)],
        }.get(name, [(batch,)])
    special = {"stop_ids": (16,), "positions": (1, width)}
    return [special.get(name, (batch,) if name in PER_ROW else (batch, width))]


@pytest.mark.parametrize("kernel", contract.KERNELS.values(), ids=contract.KERNELS)
def test_every_binding_has_a_probe(kernel):
    usual = usual_variant(kernel).operands
    variants = set()
    for batch, width in itertools.product((1, 2, 3, 4, 7, 8), (1, 2, 7, 8, 64, 200)):
        choices = [
            [
                mx.zeros(shape, operand.dtype if operand else mx.int32)
                for shape in shapes_of(kernel, name, batch, width)
            ]
            + [None] * (name in kernel.optional)
            for name, operand in zip(kernel.inputs, usual, strict=True)
        ]
        variants |= {variant_of(kernel, x, kernel.settings()) for x in itertools.product(*choices)}
    assert len(variants) > 1
    for variant in variants:
        assert variant_of(kernel, *next(probes(variant))) == variant


def nudged(settings, factor):
    """The settings, with every threshold that meets a rounded sum moved a little."""
    copy = type(settings).from_buffer_copy(settings)
    for name, _ in copy._fields_:
        value = getattr(copy, name)
        if isinstance(value, Structure):
            setattr(copy, name, nudged(value, factor))
        elif name in ("failure_budget", "jump_budget", "min_progress", "top_p", "min_p"):
            setattr(copy, name, value if value == 1 else value * factor)
    return copy


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16], ids=str)
@pytest.mark.parametrize(
    "kernel", [contract.commit_step, contract.find_cutoff], ids=lambda k: k.name
)
def test_rounding_on_another_gpu_cannot_fail_a_sound_kernel(kernel, dtype):
    usual = usual_variant(kernel)
    operands = [
        Operand(dtype, False)
        if mx.issubdtype(operand.dtype, mx.floating) and name != "temperature"
        else operand
        for name, operand in zip(kernel.inputs, usual.operands, strict=True)
    ]
    for factor in (1 - 1e-4, 1 + 1e-4):

        def launch(inputs, settings, factor=factor):
            return fallback.launch(kernel, inputs, nudged(settings, factor))

        assert selfcheck.find_fault(launch, usual._replace(operands=tuple(operands))) is None


def test_the_checks_serve_any_backend():
    assert selfcheck.check_backend(BACKENDS["cpu"]) == dict.fromkeys(contract.KERNELS)

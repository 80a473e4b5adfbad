"""Every call has a probe of its own variant, and no probe is a near thing."""

from ctypes import Structure

import mlx.core as mx
import pytest

from mlx_commit.backends import fallback, selfcheck
from mlx_commit.backends.choice import BACKENDS
from mlx_commit.backends.selfcheck import check_of, probes, variant_of
from mlx_commit.contract import KERNELS
from mlx_commit.contract.schema import fields_of
from tests.gpu.recording import retyped_probes
from tests.gpu.walking import ON_LOGITS

each_kernel = pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)


@each_kernel
def test_every_optional_operand_is_probed_with_and_without(kernel):
    for operand in kernel.inputs:
        given = {
            operand.name in (*probe.given, *probe.samples) for probe in check_of(kernel).probes
        }
        assert not operand.optional or given == {True, False}, operand.name


@each_kernel
@pytest.mark.parametrize("integers", [mx.int8, mx.uint32, mx.int64, mx.uint64], ids=str)
def test_the_probes_serve_any_types(kernel, integers):
    def launch(operands, settings):
        return BACKENDS["cpu"].launch(kernel, operands, settings, mx.cpu, True)

    calls = retyped_probes(kernel, mx.float16, integers)
    for variant in {variant_of(kernel, *call) for call in calls}:
        assert next(probes(variant))
        assert selfcheck.find_fault(launch, variant) is None


THRESHOLDS = "failure_budget", "jump_budget", "min_progress", "top_p", "min_p"
ROUNDED = (*THRESHOLDS, "temperature", "softcap", "share", "factor")


def nudged(settings, factor, names=THRESHOLDS):
    """The settings, with every threshold that meets a rounded sum moved a little."""
    copy = type(settings).from_buffer_copy(settings)
    for name in fields_of(type(copy)):
        value = getattr(copy, name)
        if isinstance(value, Structure):
            setattr(copy, name, nudged(value, factor, names))
        elif name in names:
            setattr(copy, name, value if value == 1 and name in THRESHOLDS else value * factor)
    return copy


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["commit_step", "find_cutoff"])
def test_rounding_on_another_gpu_cannot_fail_a_sound_kernel(name, dtype):
    kernel = KERNELS[name]
    variant = variant_of(kernel, *next(retyped_probes(kernel, dtype, mx.int32)))
    for factor in (1 - 1e-4, 1 + 1e-4):

        def launch(inputs, settings, factor=factor):
            return fallback.launch(kernel, inputs, nudged(settings, factor))

        assert selfcheck.find_fault(launch, variant) is None


def discrete_results(kernel, operands, settings):
    """The tokens that are kept, picked or accepted."""
    results = fallback.launch(kernel, operands, settings)
    if kernel.name in ("find_cutoff", "leaders_and_cutoff"):
        results = check_of(kernel).observe(operands, results)
    if kernel.name == "token_probabilities":
        return results[0].dtype == mx.float32 and (results[0] > 0).tolist()
    if kernel.name == "token_logprobs":
        return mx.isfinite(results[0]).tolist()
    if kernel.name == "pick_tokens":
        return (check_of(kernel).observe(operands, results).weights > 1e-5).tolist()
    return [x.tolist() for x in results if not mx.issubdtype(x.dtype, mx.floating)]


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16], ids=str)
@pytest.mark.parametrize("name", [*ON_LOGITS, "accept_ranked", "select_lengths"])
def test_no_token_of_a_probe_is_near_a_boundary(name, dtype):
    kernel = KERNELS[name]
    for number, (operands, settings) in enumerate(retyped_probes(kernel, dtype, mx.int32)):
        wanted = discrete_results(kernel, operands, settings)
        for field in set(ROUNDED) & {*fields_of(kernel.settings), *operands._fields}:
            for factor in (1 - 1e-4, 1 + 1e-4):
                moved = operands
                if (x := getattr(operands, field, None)) is not None:
                    moved = operands._replace(
                        **{field: mx.where((x == 1) & (field in THRESHOLDS), x, x * factor)}
                    )
                found = discrete_results(kernel, moved, nudged(settings, factor, [field]))
                assert found == wanted, f"probe {number}, {field}"


def test_the_checks_serve_any_backend():
    assert selfcheck.check_backend(BACKENDS["cpu"]) == dict.fromkeys(KERNELS)

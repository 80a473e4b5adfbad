"""What follows from the kernels' declarations."""

from pathlib import Path

import mlx.core as mx
import pytest

from mlx_commit.backends import signatures
from mlx_commit.backends.selfcheck import probes, usual_variant
from mlx_commit.contract import KERNELS
from mlx_commit.contract.codegen import cpu_header
from mlx_commit.contract.policy import COMMIT_CONFIDENCE


def test_the_generated_header_is_current():
    header = Path(__file__).parents[2] / "csrc" / "simd" / "contract.h"
    assert header.read_text() == cpu_header(), "run `make generate`"


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
def test_the_probes_fit_their_declaration_and_survive_a_signature(kernel):
    for operands, settings in probes(usual_variant(kernel)):
        assert kernel.misfit(operands, settings) is None
        specs = signatures.specs(kernel, signatures.signature(operands))
        assert specs == tuple(None if x is None else (x.shape, x.dtype) for x in operands)


@pytest.mark.parametrize("dtype", signatures.TYPES, ids=str)
def test_the_native_signature_is_the_python_one(dtype):
    operands = COMMIT_CONFIDENCE.Operands(entropy=mx.zeros((2, 3), dtype, stream=mx.cpu))
    assert signatures.signature is not signatures.python_signature
    assert signatures.signature(operands) == signatures.python_signature(operands)

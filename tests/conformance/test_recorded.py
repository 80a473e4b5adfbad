"""The drop-in ops against what the modules that they replace returned and raised."""

import builtins

import mlx.core as mx
import pytest

import mlx_commit
from tests.recorded.calls import load

from .arrays import assert_same
from .backends import about_types, with_eager

CALLS = [
    pytest.param(module, call, outcome, id=f"{name}-{call.function}-{call.label}")
    for name, module in (("original", mlx_commit), ("mk1", mlx_commit.compat.mk1))
    for call, outcome in load(name)[1]
]


@pytest.mark.parametrize(("module", "call", "outcome"), CALLS)
@with_eager
@about_types
def test_recorded_call(backend, module, call, outcome):
    with backend.rare_form(call.rare or (backend.eager and call.transform is not None)):
        if isinstance(outcome, str):
            with pytest.raises(getattr(builtins, outcome)):
                call(module)
        elif not isinstance(outcome[0], mx.array):
            assert call(module) == pytest.approx(outcome, abs=1e-12)
        elif call.transform:
            is_narrow = outcome[0].dtype != mx.float32
            assert_same(call(module), outcome, atol=1e-5, rtol=1e-2 if is_narrow else 1e-4)
        else:
            assert_same(call(module), outcome, atol=2e-6)

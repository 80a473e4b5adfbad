"""Moving arrays between MLX and NumPy, and inspecting and comparing them."""

import dataclasses
import io
import re

import mlx.core as mx
import numpy as np
import pytest

INF, NAN = np.inf, np.nan
FLOAT_TYPES = (mx.float32, mx.float16, mx.bfloat16)


def type_name(dtype):
    return str(dtype).removeprefix("mlx.core.")


each_float_type = pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=type_name)


def to_numpy(array):
    return np.array(array.astype(mx.float32) if array.dtype == mx.bfloat16 else array)


def to_mlx(values, dtype=None):
    array = mx.array(np.asarray(values))
    return array if dtype is None else array.astype(dtype)


def on_host(options):
    return {name: to_numpy(x) if isinstance(x, mx.array) else x for name, x in options.items()}


def leaves(result):
    """The arrays in whatever an op returned."""
    if dataclasses.is_dataclass(result):
        result = list(vars(result).values())
    if isinstance(result, tuple | list):
        return [leaf for part in result for leaf in leaves(part)]
    return [result]


def primitives(*arrays):
    """The names of the primitives that evaluating ``arrays`` would run."""
    graph = io.StringIO()
    mx.export_to_dot(graph, *arrays)
    return re.findall(r'label ="([^"]+)", shape=rectangle', graph.getvalue())


def assert_values(array, expected, atol=0.0, rtol=0.0, name=""):
    actual, expected = to_numpy(array), np.asarray(expected)
    assert actual.shape == expected.shape, name
    if mx.issubdtype(array.dtype, mx.floating):
        np.testing.assert_allclose(actual.astype(np.float64), expected, rtol, atol, err_msg=name)
    else:
        np.testing.assert_array_equal(actual, expected, name)


def assert_same(result, expected, atol=0.0, rtol=0.0):
    """Two results have the same shapes, dtypes and values. Tolerances apply to floats only."""
    for index, (ours, theirs) in enumerate(zip(leaves(result), leaves(expected), strict=True)):
        assert ours.dtype == theirs.dtype, f"output {index}"
        assert_values(ours, to_numpy(theirs), atol, rtol, f"output {index}")


def assert_fields(result, expected):
    """Each field of a decision has the value of that name in ``expected``."""
    fields = vars(result) if dataclasses.is_dataclass(result) else result._asdict()
    for name, array in fields.items():
        assert_values(array, expected[name], name=name)

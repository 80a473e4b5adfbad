"""Making a call to a policy module, and writing its arguments and outcome as JSON."""

import dataclasses
import inspect
import json
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from tests.conformance.arrays import leaves, to_numpy, type_name


class Call(NamedTuple):
    label: str
    function: str
    args: list
    kwargs: dict
    transform: str | None = None  # "vjp" or "jvp", with respect to every positional argument
    rare: bool = False  # an argument form that need not be fused

    def __call__(self, module):
        def function(*args):
            return getattr(module, self.function)(*args, **self.kwargs)

        if self.transform is None:
            return leaves(function(*self.args))
        like = [function(*self.args)] if self.transform == "vjp" else self.args
        seeds = [(1 + mx.arange(x.size) % 3).reshape(x.shape).astype(x.dtype) for x in like]
        return list(getattr(mx, self.transform)(function, self.args, seeds)[1])


def interface(module, names):
    """Constants by value, and functions and classes by their parameters."""

    def describe(member):
        if not callable(member):
            return member
        parameters = inspect.signature(member).parameters.values()
        frozen = dataclasses.is_dataclass(member) and member.__dataclass_params__.frozen
        return {
            "frozen": frozen,
            "parameters": [[p.name, p.kind.name, repr(p.default)] for p in parameters],
        }

    return {name: describe(getattr(module, name)) for name in names}


def path_of(name):
    return Path(__file__).with_name(f"{name}.jsonl")


def dumps(value):
    return json.dumps(value, default=_encode, separators=(",", ":"))


def load(name):
    """The recorded interface, and each call with its outputs or the name of its exception."""
    lines = path_of(name).read_text(encoding="utf-8").splitlines()
    head, *records = (json.loads(line, object_hook=_decode) for line in lines)
    return head, [(Call(*call), outcome) for call, outcome in records]


def _encode(array):
    if isinstance(array, np.ndarray):
        return {"numpy": array.dtype.name, "values": array.tolist()}
    values = to_numpy(array).ravel()
    if values.dtype.kind == "f":  # The shortest digits that give the same float.
        values = values.astype(str).astype(float)
    return {"dtype": type_name(array.dtype), "shape": array.shape, "values": values.tolist()}


def _decode(fields):
    if "numpy" in fields:
        return np.array(fields["values"], fields["numpy"])
    if "dtype" not in fields:
        return fields
    dtype = getattr(mx, "bool_" if fields["dtype"] == "bool" else fields["dtype"])
    host_type = "float32" if dtype == mx.bfloat16 else fields["dtype"]
    return mx.array(np.array(fields["values"], host_type).reshape(fields["shape"]), dtype)

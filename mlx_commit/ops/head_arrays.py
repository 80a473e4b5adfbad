"""Finding every array that a head reads, so that its logits can be computed again.

MLX gives a custom gradient rule only the arrays that are passed to it. One that the head reaches
in another way, such as through a closure, would lose its gradient without an error.
"""

import copy
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any, NamedTuple, TypeAlias, TypeVar

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear

from ..backends.streams import StreamOrDevice
from .chunks import projection

Arrays: TypeAlias = Sequence[mx.array]
Project: TypeAlias = Callable[[mx.array], mx.array]
# A module, dict or list, and the key of an array in it.
Slot: TypeAlias = tuple[Any, Any]
T = TypeVar("T")


class PureHead(NamedTuple):
    """A head whose ``logits([states, *weights])`` reads no other array."""

    logits: Callable[[Arrays], mx.array]
    weights: list[mx.array]
    matrix: int | None = None  # Which weight a dense layer multiplies the states by.


def pure_head(head: Any, samples: Arrays, stream: StreamOrDevice = None) -> PureHead | None:
    """None for a plain function, and for a layer that draws or reads an array it does not hold.

    `samples` has hidden states of each shape that the head will be given.
    """
    if isinstance(head, mx.array):
        return PureHead(lambda x: projection("head", x[1], x[0], stream)(x[0]), [head], 0)
    method = projection("head", head, samples[0], stream)
    layer = method.__self__ if isinstance(method, MethodType) else method
    if not isinstance(layer, Module):
        return None
    # A copy, since the caller may change the layer before the backward pass.
    copies = replicate(layer)
    project = copies[0]
    if isinstance(method, MethodType):
        project = MethodType(method.__func__, project)
    slots = _slots_read(project, samples, slots_of(copies))
    if slots is None:
        return None
    # A subclass need not multiply by its weight as it stands.
    is_dense = type(layer) in (Linear, Embedding)
    matrix = [key for _, key in slots].index("weight") if is_dense else None
    return PureHead(partial(_logits, project, slots), [x[key] for x, key in slots], matrix)


def replicate(module: Module) -> list[Any]:
    """A copy of the module, and then of each module, dict and list in it. The arrays are shared."""
    copies: dict[int, Any] = {}
    pending: list[Any] = []

    def copy_of(x: Any) -> Any:
        if id(x) not in copies:
            copies[id(x)] = copy.copy(x)
            pending.append(copies[id(x)])
        return copies[id(x)]

    copy_of(module)
    while pending:
        owner = pending.pop()
        for key, x in _items(owner):
            if isinstance(x, dict | list):
                owner[key] = copy_of(x)
    return list(copies.values())


def slots_of(owners: list[Any]) -> list[Slot]:
    return [(x, key) for x in owners for key, value in _items(x) if isinstance(value, mx.array)]


@contextmanager
def draws_undone() -> Iterator[None]:
    """Put MLX's random state back afterwards. Unlike a seed, this works under ``mx.compile``."""
    state: Any = mx.random.state
    key = state[0]
    try:
        yield
    finally:
        if state[0] is not key:
            state[0][:] = key


def traced(function: Callable[..., T], *arrays: mx.array) -> T:
    """``function(*arrays)``, in which a compiled function of those arrays runs as it is written.

    So that function neither shares its constants between calls nor remembers these shapes.
    """
    results = []

    def run(*tracers: mx.array) -> Arrays:
        results.append(function(*tracers))
        return tracers

    mx.vjp(run, list(arrays), list(arrays))
    return results[0]


def _items(owner: Any) -> list[tuple[Any, Any]]:
    return list(dict.items(owner) if isinstance(owner, dict) else enumerate(owner))


@contextmanager
def _filled(slots: list[Slot], arrays: Arrays) -> Iterator[None]:
    own = [owner[key] for owner, key in slots]
    for (owner, key), x in zip(slots, arrays, strict=True):
        owner[key] = x
    try:
        yield
    finally:
        for (owner, key), x in zip(slots, own, strict=True):
            owner[key] = x


def _logits(project: Project, slots: list[Slot], arrays: Arrays) -> mx.array:
    with _filled(slots, arrays[1:]):
        return project(arrays[0])


def _slots_read(project: Project, samples: Arrays, slots: list[Slot]) -> list[Slot] | None:
    """The slots that the logits come from, or None if they also come from elsewhere.

    Build the logits twice. A constant that the head makes is in one of the two graphs, whereas an
    array that it finds somewhere, a random key included, is in both.
    """
    graph = io.StringIO()
    weights = {f"w{i}": mx.stop_gradient(owner[key]) for i, (owner, key) in enumerate(slots)}
    places = [f"x{i}" for i in range(len(samples))]

    def export(*states: mx.array) -> None:
        with _filled(slots, list(weights.values())), draws_undone():
            both = {y: mx.stack([project(x).sum() for x in states]) for y in ("first", "second")}
        mx.export_to_dot(graph, **both, **weights, **dict(zip(places, states, strict=True)))

    traced(export, *map(mx.zeros_like, samples))
    parents = defaultdict(list)
    for parent, child in re.findall(r'^"?(\w+)"? -> "?(\w+)"?$', graph.getvalue(), re.MULTILINE):
        if child not in weights and child not in places:
            parents[child].append(parent)
    shared = _ancestors("first", parents) & _ancestors("second", parents)
    if shared - weights.keys() != set(places):
        return None
    return [slot for name, slot in zip(weights, slots, strict=True) if name in shared]


def _ancestors(node: str, parents: dict[str, list[str]]) -> set[str]:
    found, pending = set(), [node]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += parents[node]
    return found

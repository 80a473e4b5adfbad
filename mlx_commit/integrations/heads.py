"""Scoring a whole language model, such as any of mlx-lm's, without holding its logits.

The head is everything that a model does after some module, usually its body. To run the head alone,
call a copy of the model in which that module returns the hidden states that it is given. So any
scale, bias or softcap is the model's own code.
"""

import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias, Unpack

import mlx.core as mx
from mlx.nn.layers.base import Module

from mlx_commit.backends.streams import StreamOrDevice
from mlx_commit.ops.arguments import all_integers, describe
from mlx_commit.ops.head import head_logprobs
from mlx_commit.ops.head_arrays import draws_undone, pure_head, replicate, slots_of, traced
from mlx_commit.ops.logprobs import token_logprobs
from mlx_commit.ops.options import Options, lists_options

# Stands in for a module's call, which it is given with the arguments bound.
_Interceptor: TypeAlias = Callable[[Callable[[], Any]], Any]

_PROBE_SHAPE = 3, 4
# Each try builds the model's graph twice, and a head has only a few modules.
_MOST_TRIES = 8
# Of the largest logit. A matmul of another shape may round differently, even in bfloat16.
_TOLERANCE = 2**-6
# A token that no layer holds, so that `pure_head` refuses logits that read the inputs.
_BLANK = mx.array(0)


@lists_options
def model_logprobs(
    model: Module,
    inputs: mx.array,
    labels: mx.array,
    *,
    ignore_index: int | None = None,
    stream: StreamOrDevice = None,
    **options: Unpack[Options],
) -> mx.array:
    """``token_logprobs(model(inputs), labels)``, 256 positions at a time in both directions.

    If the model's head cannot be found, it warns once and uses the model's own logits.

    Args:
        model: A module from token ids to logits. It is not changed.
        inputs: Token ids, ``[batch, positions]``.
        labels: The token that follows each of them, or several along one more axis.

    The keywords are those of :func:`head_logprobs`.
    """
    _check(model, inputs, labels)
    given: dict[str, Any] = {"ignore_index": ignore_index, "stream": stream, **options}
    if (ending := find_ending(model)) is None:
        return token_logprobs(model(inputs), labels, **given)
    head = _Head(model, ending.body)
    return head_logprobs(head.hidden_states(inputs), head, labels, **given)


class Ending(NamedTuple):
    body: int  # The module that gives the hidden states, by its place in `replicate(model)`.
    vocab: int


@dataclass
class _Findings:
    """What is known of one model. Adapters, quantising and dropout each give it a new layout."""

    endings: dict[tuple[Any, ...], Ending | None] = field(default_factory=dict)
    warned: bool = False


_findings: dict[int, _Findings] = {}  # By id, since a module cannot be hashed.


def find_ending(model: Module) -> Ending | None:
    """Where the model's head starts, or else None, with a warning the first time."""
    if id(model) not in _findings:
        _findings[id(model)] = _Findings()
        weakref.finalize(model, _findings.pop, id(model))
    known = _findings[id(model)]
    layout = tuple((type(x), getattr(x, "training", None)) for x in replicate(model))
    if layout not in known.endings:
        # Under a gradient, a shapeless compiled function would keep the shape of this probe.
        probe = mx.random.randint(1, 8, _PROBE_SHAPE, key=mx.random.key(0))
        with draws_undone():
            known.endings[layout] = traced(partial(_search, model), probe)
    if known.endings[layout] is None and not known.warned:
        known.warned = True
        warnings.warn(
            f"[model_logprobs] Found no head in {type(model).__module__}.{type(model).__name__} "
            "that makes each position's logits from its hidden state alone, with no dropout. "
            "Using the model's own logits, which saves less memory.",
            RuntimeWarning,
            stacklevel=3,
        )
    return known.endings[layout]


def _check(model: Module, inputs: mx.array, labels: mx.array) -> None:
    if not isinstance(model, Module):
        raise ValueError(
            f"[model_logprobs] model must be an mlx.nn.Module, not {type(model).__name__}."
        )
    if not (isinstance(inputs, mx.array) and inputs.ndim == 2 and all_integers(inputs)):
        raise ValueError(
            f"[model_logprobs] inputs must be token ids [batch, positions], not {describe(inputs)}."
        )
    is_ids = isinstance(labels, mx.array) and all_integers(labels)
    if not (is_ids and inputs.shape in (labels.shape, labels.shape[:-1])):
        raise ValueError(
            f"[model_logprobs] labels must be token ids of the inputs' shape {inputs.shape}, or "
            f"with one more axis, not {describe(labels)}."
        )


class _Head(Module):
    """A copy of a model, as a layer from the output of one of its modules to the logits."""

    def __init__(self, model: Module, body: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        copies = replicate(model)
        self.model, self.body = copies[0], copies[body]

    def __call__(self, states: mx.array) -> mx.array:
        # Traced if the states are. MLX is lazy, so what the model makes of them is never computed.
        inputs = mx.where(states[..., 0], _BLANK, _BLANK)
        with draws_undone():
            return self.logits(inputs, states)

    def logits(self, inputs: mx.array, states: mx.array) -> mx.array:
        # A new array, since the model may change it in place.
        with _intercepted(self.body, lambda _: mx.array(states)):
            logits: mx.array = self.model(inputs)
        return logits

    def hidden_states(self, inputs: mx.array) -> mx.array:
        _, outputs = _outputs(self.model, inputs, {0: self.body})
        states: mx.array = outputs[0][0]
        return states


def _search(model: Module, inputs: mx.array) -> Ending | None:
    """Try the modules that give a vector for each position, from the last one to finish."""
    copies = replicate(model)
    modules = {i: x for i, x in enumerate(copies) if i and isinstance(x, Module) and callable(x)}
    try:
        logits, outputs = _outputs(copies[0], inputs, modules)
        vocab = logits.shape[-1]
    except Exception:  # Code that we have never seen can raise anything, here and below.
        return None
    candidates = [
        (place, calls[0])
        for place, calls in reversed(outputs.items())
        if len(calls) == 1 and calls[0] is not None and calls[0].shape[:-1] == _PROBE_SHAPE
    ]
    for place, states in candidates[:_MOST_TRIES]:
        try:
            if _is_head(_Head(model, place), inputs, states, vocab):
                return Ending(place, vocab)
        except Exception:
            continue
    return None


def _is_head(head: _Head, inputs: mx.array, like: mx.array, vocab: int) -> bool:
    """Whether it makes the logits from a matrix, and gives a piece the model's own logits."""
    pure = pure_head(head, [like])
    if pure is None or not any(x.ndim == 2 and max(x.shape) >= vocab for x in pure.weights):
        return False
    try:
        mx.eval(pure.weights)
    except ValueError:  # Under `mx.compile` they have no values yet, so the check brings its own.
        head, *_ = copies = replicate(head)
        for owner, key in slots_of(copies):
            owner[key] = _made_up(owner[key])
    # Made from the inputs, so that they are traced too.
    noise = mx.random.normal(like.shape, key=mx.random.key(1))
    states = (noise + inputs[..., None] / 8).astype(like.dtype)
    middle = slice(1, 2), slice(1, 3)
    expected = head.logits(inputs, states)[middle].astype(mx.float32)
    size: Any = mx.where(mx.isinf(expected), 0, mx.abs(expected)).max().item()
    return bool(mx.allclose(head(states[middle]), expected, rtol=0, atol=size * _TOLERANCE))


def _made_up(like: mx.array) -> mx.array:
    """An array of this shape and type, with equal rows, since a head is too large to draw."""
    if not mx.issubdtype(like.dtype, mx.floating):
        return mx.ones(like.shape, like.dtype)
    row = mx.random.uniform(0.5, 1, like.shape[-1:], key=mx.random.key(2))
    return mx.full(like.shape, row / row.size**0.5, like.dtype)


def _outputs(
    model: Module, inputs: mx.array, modules: Mapping[int, Module]
) -> tuple[Any, dict[int, list[Any]]]:
    """The logits, and what each module returned, in the order that they first did."""
    outputs = defaultdict(list)

    def record(place: int, call: Callable[[], Any]) -> Any:
        result = call()
        outputs[place].append(mx.array(result) if isinstance(result, mx.array) else None)
        return result

    with ExitStack() as stack:
        for place, module in modules.items():
            stack.enter_context(_intercepted(module, partial(record, place)))
        return model(inputs), outputs


@contextmanager
def _intercepted(module: Module, interceptor: _Interceptor) -> Iterator[None]:
    """Python looks `__call__` up on the class, so a module changes class for the while."""
    kind = type(module)
    module.__class__, module._interceptor = _interceptable(kind), interceptor
    try:
        yield
    finally:
        module.__class__ = kind
        del module._interceptor


@cache
def _interceptable(kind: Any) -> Any:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._interceptor(partial(kind.__call__, self, *args, **kwargs))

    return type(kind.__name__, (kind,), {"__call__": call})

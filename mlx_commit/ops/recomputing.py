"""`head_logprobs` in chunks, whose backward pass computes each chunk's logits again."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.utils import tree_flatten, tree_unflatten

from ..backends.streams import on_stream
from .chunks import Chunk, after, joined, projection
from .distribution import Distribution
from .logprobs import scored

Arrays: TypeAlias = Sequence[mx.array]


def chunked_logprobs(
    hidden: mx.array, head: Any, source: Distribution, chunks: list[Chunk], draws: bool
) -> mx.array:
    """`draws` says that the head is random, so that its logits cannot be computed again."""
    weights = _weights(head)
    scorer = _Scorer(head, weights or {}, source, chunks)
    arrays = [hidden, *scorer.shared]
    return scorer.forward(arrays) if weights is None or draws else _recomputing(scorer, arrays)


def _layer(head: Any) -> Any:
    """The head, or the layer of a method such as ``embedding.as_linear``."""
    return getattr(head, "__self__", head)


def _weights(head: Any) -> dict[str, mx.array] | None:
    """The head's arrays by name. None for a function, which may close over any."""
    if isinstance(head, mx.array):
        return {"weight": head}
    layer = _layer(head)
    return dict(tree_flatten(layer.parameters())) if isinstance(layer, Module) else None


class _Scorer:
    """The op as a function of one list: the hidden states, the head's arrays and the options'."""

    def __init__(
        self, head: Any, weights: dict[str, mx.array], source: Distribution, chunks: list[Chunk]
    ) -> None:
        self._head, self._source, self._chunks = head, source, chunks
        ids = source["token_ids"].reshape(chunks[0].batch, chunks[0].length, -1)
        options = source.changed(logits=None, token_ids=ids).arrays
        self._weight_names, self._option_names = list(weights), list(options)
        self._first_option = 1 + len(weights)
        # A subclass need not multiply by its weight as it stands.
        is_dense = type(_layer(head)) in (mx.array, Linear, Embedding)
        self._matrix = 1 + self._weight_names.index("weight") if is_dense else None
        self.shared = [*weights.values(), *options.values()]

    def forward(self, arrays: Arrays) -> mx.array:
        pieces: list[mx.array] = []
        for chunk in self._chunks:
            states = after(pieces[-1:], chunk.positions(arrays[0]), self._source.stream)
            logits = self._logits([states, *arrays[1 : self._first_option]])
            pieces.append(self._score(chunk, [logits, *arrays[self._first_option :]]))
        return joined(pieces, (chunk.batch, chunk.length, -1))

    def backward(
        self, wanted: set[int], arrays: Arrays, cotangents: mx.array, logprobs: mx.array
    ) -> list[mx.array]:
        """Every gradient, lazily. A chunk waits for those that are `wanted` of the one before."""
        weights, options = arrays[1 : self._first_option], arrays[self._first_option :]
        sums = [_zeros(x, mx.float32) for x in arrays]
        pieces, earlier = [], [logprobs]
        with on_stream(self._source.stream):
            for chunk in self._chunks:
                states = after(earlier, chunk.positions(arrays[0]), self._source.stream)
                inputs = [self._logits([states, *weights]), *options]
                of_logits, *of_options = _pulled(
                    partial(self._score, chunk), inputs, chunk.positions(cotangents)
                )
                found = [*_pulled(self._logits, [states, *weights], of_logits), *of_options]
                pieces.append(found[0])
                for i in range(1, len(arrays)):
                    if i == self._matrix:  # Added as it is computed, so it is never held twice.
                        sums[i] = mx.addmm(sums[i], _matrix_of(of_logits).T, _matrix_of(states))
                    else:
                        sums[i] = sums[i] + found[i]
                earlier = [sums[i] if i else found[0] for i in sorted(wanted)]
            sums[0] = joined(pieces, arrays[0].shape)
            return [total.astype(x.dtype) for total, x in zip(sums, arrays, strict=True)]

    def tangents(self, arrays: Arrays, tangents: Sequence[mx.array | None]) -> mx.array:
        moving = {i: x for i, x in enumerate(tangents) if x is not None}
        forward = _of_some(self.forward, arrays, list(moving))
        with on_stream(self._source.stream):
            return mx.jvp(forward, [arrays[i] for i in moving], list(moving.values()))[1][0]

    def _score(self, chunk: Chunk, arrays: Arrays) -> mx.array:
        logits, *options = arrays
        own = chunk.options(dict(zip(self._option_names, options, strict=True)))
        return scored(self._source.changed(logits=logits, **own))

    def _logits(self, arrays: Arrays) -> mx.array:
        states, *weights = arrays
        head = weights[0] if isinstance(self._head, mx.array) else self._head
        project = projection("head_logprobs", head, states, self._source.stream)
        if isinstance(head, mx.array) or not weights:
            return project(states)
        layer = _layer(head)
        own = layer.parameters()
        layer.update(tree_unflatten(list(zip(self._weight_names, weights, strict=True))))
        try:
            return project(states)
        finally:
            layer.update(own)


def _matrix_of(x: mx.array) -> mx.array:
    return mx.flatten(x, 0, -2).astype(mx.float32)


def _pulled(
    function: Callable[[Arrays], mx.array], arrays: Arrays, cotangent: mx.array
) -> list[mx.array]:
    """A gradient for each array. Those of integers, such as packed weights, are 0."""
    floats = [i for i, x in enumerate(arrays) if _is_float(x)]
    _, gradients = mx.vjp(
        _of_some(function, arrays, floats), [arrays[i] for i in floats], [cotangent]
    )
    found = dict(zip(floats, gradients, strict=True))
    return [found.get(i, _zeros(x, x.dtype)) for i, x in enumerate(arrays)]


def _of_some(
    function: Callable[[Arrays], mx.array], arrays: Arrays, places: list[int]
) -> Callable[..., mx.array]:
    """`function` of the arrays at these places, with the others held."""

    def of_some(*some: mx.array) -> mx.array:
        given = dict(zip(places, some, strict=True))
        return function([given.get(i, x) for i, x in enumerate(arrays)])

    return of_some


def _is_float(x: mx.array) -> bool:
    return mx.issubdtype(x.dtype, mx.floating)


def _zeros(x: mx.array, dtype: mx.Dtype) -> mx.array:
    """Unlike ``mx.zeros_like``, they take no memory."""
    return mx.broadcast_to(mx.array(0, dtype), x.shape)


def _recomputing(scorer: _Scorer, arrays: list[mx.array]) -> mx.array:
    """`scorer.forward`, with the rules that compute the logits again instead of keeping them.

    MLX does not tell a rule which gradients are wanted, and waiting for a frozen head's would cost
    a matmul and its memory. So each array adds a 0 to the result, by a function whose rule MLX
    calls only if that array's gradient is wanted, and before the rule of the scores.
    """
    wanted: set[int] = set()
    function: Any = mx.custom_function(scorer.forward)
    function.vjp(partial(scorer.backward, wanted))
    function.jvp(scorer.tangents)
    logprobs: mx.array = function(arrays)

    def note(place: int, pair: Arrays, *_: mx.array) -> list[mx.array]:
        wanted.add(place)
        return [_zeros(x, x.dtype) for x in pair]

    for place, x in enumerate(arrays):
        if _is_float(x):
            zero: Any = mx.custom_function(lambda _: mx.array(0.0))
            zero.vjp(partial(note, place))
            logprobs = logprobs + zero([x, mx.stop_gradient(logprobs)])
    return logprobs

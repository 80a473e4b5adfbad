"""An op on a head, in chunks, whose backward pass computes each chunk's logits again."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import mlx.core as mx

from ..backends.streams import StreamOrDevice, on_stream
from .chunks import Chunk, after, joined, projection
from .head_arrays import Arrays, PureHead, pure_head

# From a chunk's logits, and the op's other arrays in whole, to results ``[rows, columns, n]``.
Score: TypeAlias = Callable[[Chunk, Arrays], list[mx.array]]


def in_chunks(
    score: Score,
    hidden: mx.array,
    head: Any,
    others: Arrays,
    chunks: list[Chunk],
    stream: StreamOrDevice,
) -> list[mx.array]:
    """The results of `score` for all positions, each as ``[batch, length, n]``."""
    samples = {x.shape: x for x in (chunk.positions(hidden) for chunk in chunks)}
    if pure := pure_head(head, list(samples.values()), stream):
        return _Chunked(pure, score, chunks, stream).recomputing([hidden, *pure.weights, *others])
    # MLX's own rules reach every array, at the price of keeping the logits.
    project = projection("head", head, hidden, stream)
    opaque = PureHead(lambda arrays: project(arrays[0]), [])
    return _Chunked(opaque, score, chunks, stream).forward([hidden, *others])


class _Chunked(NamedTuple):
    """The op as a function of one list: the hidden states, the head's arrays, and the op's own."""

    head: PureHead
    score: Score
    chunks: list[Chunk]
    stream: StreamOrDevice

    def forward(self, arrays: Arrays) -> list[mx.array]:
        hidden, weights, others = self._parts(arrays)
        pieces: list[list[mx.array]] = []
        for chunk in self.chunks:
            states = after(pieces[-1] if pieces else [], chunk.positions(hidden), self.stream)
            pieces.append(self.score(chunk, [self.head.logits([states, *weights]), *others]))
        shape = chunk.batch, chunk.length, -1
        return [joined(field, shape) for field in zip(*pieces, strict=True)]

    def recomputing(self, arrays: Arrays) -> list[mx.array]:
        """`forward`, with the rules that compute the logits again instead of keeping them.

        MLX does not tell a rule which gradients are wanted, and waiting for a frozen head's would
        cost a matmul and its memory. So each array adds a 0 to the results, by a function whose
        rule MLX calls only if that array's gradient is wanted, and before the rule of the op.
        """
        wanted: set[int] = set()
        function: Any = mx.custom_function(self.forward)
        function.vjp(partial(self._backward, wanted))
        function.jvp(self._tangents)
        results: list[mx.array] = function(arrays)

        def note(place: int, pair: Arrays, *_: mx.array) -> list[mx.array]:
            wanted.add(place)
            return [_zeros(x, x.dtype) for x in pair]

        zeros = []
        for place in _floats(arrays):
            zero: Any = mx.custom_function(lambda _: mx.array(0.0))
            zero.vjp(partial(note, place))
            zeros.append(zero([arrays[place], mx.stop_gradient(results[0])]))
        return [sum(zeros, x) if _is_float(x) else x for x in results]

    def _backward(
        self, wanted: set[int], arrays: Arrays, cotangents: Arrays, results: Arrays
    ) -> list[mx.array]:
        """Every gradient, lazily. A chunk waits for those that are `wanted` of the one before."""
        hidden, weights, others = self._parts(arrays)
        sums = [_zeros(x, mx.float32) for x in arrays]
        pieces, earlier = [], [results[0]]
        with on_stream(self.stream):
            for chunk in self.chunks:
                inputs = [after(earlier, chunk.positions(hidden), self.stream), *weights]
                of_logits, *of_others = _pulled(
                    partial(self.score, chunk),
                    [self.head.logits(inputs), *others],
                    [chunk.positions(x) for x in cotangents],
                )
                found = [*_pulled(lambda x: [self.head.logits(x)], inputs, [of_logits]), *of_others]
                pieces.append(found[0])
                for i in range(1, len(arrays)):
                    if i - 1 == self.head.matrix:  # Added as it is computed, and never held twice.
                        sums[i] = mx.addmm(sums[i], _matrix_of(of_logits).T, _matrix_of(inputs[0]))
                    else:
                        sums[i] = sums[i] + found[i]
                earlier = [sums[i] if i else found[0] for i in sorted(wanted)]
            sums[0] = joined(pieces, hidden.shape)
            return [total.astype(x.dtype) for total, x in zip(sums, arrays, strict=True)]

    def _tangents(self, arrays: Arrays, tangents: Sequence[mx.array | None]) -> list[mx.array]:
        moving = {i: x for i, x in enumerate(tangents) if x is not None}
        forward = _of_some(self.forward, arrays, list(moving))
        with on_stream(self.stream):
            return mx.jvp(forward, [arrays[i] for i in moving], list(moving.values()))[1]

    def _parts(self, arrays: Arrays) -> tuple[mx.array, Arrays, Arrays]:
        end = 1 + len(self.head.weights)
        return arrays[0], arrays[1:end], arrays[end:]


def _matrix_of(x: mx.array) -> mx.array:
    return mx.flatten(x, 0, -2).astype(mx.float32)


def _pulled(
    function: Callable[[Arrays], list[mx.array]], arrays: Arrays, cotangents: Arrays
) -> list[mx.array]:
    """A gradient for each array. Those of integers, such as packed weights, are 0."""
    floats, smooth = _floats(arrays), _floats(cotangents)
    of_floats = _of_some(lambda x: [y for y in function(x) if _is_float(y)], arrays, floats)
    _, gradients = mx.vjp(of_floats, [arrays[i] for i in floats], [cotangents[i] for i in smooth])
    found = dict(zip(floats, gradients, strict=True))
    return [found.get(i, _zeros(x, x.dtype)) for i, x in enumerate(arrays)]


def _of_some(
    function: Callable[[Arrays], list[mx.array]], arrays: Arrays, places: list[int]
) -> Callable[..., list[mx.array]]:
    """`function` of the arrays at these places, with the others held."""

    def of_some(*some: mx.array) -> list[mx.array]:
        given = dict(zip(places, some, strict=True))
        return function([given.get(i, x) for i, x in enumerate(arrays)])

    return of_some


def _floats(arrays: Arrays) -> list[int]:
    return [i for i, x in enumerate(arrays) if _is_float(x)]


def _is_float(x: mx.array) -> bool:
    return mx.issubdtype(x.dtype, mx.floating)


def _zeros(x: mx.array, dtype: mx.Dtype) -> mx.array:
    """Unlike ``mx.zeros_like``, they take no memory."""
    return mx.broadcast_to(mx.array(0, dtype), x.shape)

"""Passes whose tokens can be taken back, on any mixture of caches."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import accumulate, pairwise
from typing import Any

import mlx.core as mx
from mlx_lm.models import cache as host

from mlx_commit.integrations.caches import attention
from mlx_commit.integrations.caches.marks import Mark, layers_of
from mlx_commit.integrations.caches.recording import recording
from mlx_commit.integrations.caches.recurrent import Opaque, Recurrent

# By exact class, since a subclass may hold more.
MARKS: dict[type, type[Mark]] = {
    host.KVCache: attention.Plain,
    host.QuantizedKVCache: attention.Plain,
    host.ConcatenateKVCache: attention.Concatenating,
    host.ChunkedKVCache: attention.Chunked,
    host.BatchKVCache: attention.Batch,
    host.RotatingKVCache: attention.Window,
    host.BatchRotatingKVCache: attention.Window,
    host.ArraysCache: Recurrent,
}
_BY_ROW = (host.BatchKVCache, host.BatchRotatingKVCache, host.ArraysCache)


class Tentative:
    """Passes whose tokens can be taken back. Ask `draft_limit` first whether the model allows it.

    It marks where `cache` stands, and changes its layers in place. Nothing else may change them
    before `keep`.
    """

    def __init__(self, model: Any, cache: list[Any]) -> None:
        self._model, self._cache = model, cache
        self._marks = [MARKS.get(type(layer), Opaque)(layer) for layer in layers_of(cache)]
        self._recurrent = [mark for mark in self._marks if isinstance(mark, Recurrent)]
        self._inputs: list[mx.array] = []
        self._fed, self._is_open = 0, True

    def __call__(self, inputs: mx.array) -> mx.array:
        """The model's logits for `inputs`, which are `[rows, n]`. It does not wait for them."""
        self._require_open()
        width = inputs.shape[1]
        with ExitStack() as stack:
            for mark in self._marks:
                if finish := mark.before_pass(self._fed):
                    stack.callback(finish)
            # A pass of one token has no middle to go back to, and some models compile it.
            updates = stack.enter_context(recording()) if self._recurrent and width > 1 else []
            logits: mx.array = self._model(inputs, cache=self._cache)
        for mark in self._marks:
            mark.after_pass(self._fed, width)
        if by_result := {id(update.after): update for update in updates}:
            for recurrent in self._recurrent:
                recurrent.claim(by_result, width)
        self._inputs.append(inputs)
        self._fed += width
        return logits

    def keep(self, counts: Sequence[int]) -> None:
        """Each row keeps that many of the tokens fed since the mark. Call it once.

        If that takes work on the device, it waits for it.
        """
        self._require_open()
        rows = len(self._inputs[0]) if self._inputs else len(counts)
        if len(counts) != rows or not 0 <= min(counts) <= max(counts) <= self._fed:
            raise ValueError(
                f"each of {rows} rows keeps from 0 to {self._fed} tokens, not {list(counts)}"
            )
        if min(counts) < max(counts) and any(type(m.layer) not in _BY_ROW for m in self._marks):
            raise ValueError("rows keep different counts only in batched caches; merge them first")
        worked = self._take_back(counts) if min(counts) < self._fed else []
        self._marks, self._recurrent, self._is_open = [], [], False
        if worked:
            mx.eval([layer.state for layer in worked])

    def _take_back(self, counts: Sequence[int]) -> list[Any]:
        """Returns the layers that have work for the device."""
        if all(mark.reaches(counts) for mark in self._marks):
            return [mark.layer for mark in self._marks if mark.keep(self._fed, counts)]
        # Read the kept tokens again. Not every model heeds padding, so stop wherever a row does.
        starts = accumulate((inputs.shape[1] for inputs in self._inputs), initial=0)
        start = max(place for place in starts if place <= min(counts))
        self._take_back([start] * len(counts))
        again, inputs = Tentative(self._model, self._cache), mx.concatenate(self._inputs, axis=1)
        for first, last in pairwise(sorted({start, *counts})):
            again(inputs[:, first:last])
            # One graph for several passes would let the ranks of a pipeline order them differently.
            mx.async_eval([layer.state for layer in self._cache])
        again.keep([count - start for count in counts])
        return self._cache

    def _require_open(self) -> None:
        if not self._is_open:
            raise RuntimeError("keep() has been called; make a new Tentative for the next pass")

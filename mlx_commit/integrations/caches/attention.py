"""Marks in caches of keys and values, which are `[rows, heads, tokens, features]`."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask

from mlx_commit.integrations.caches.marks import Mark, restore, snapshot

Entries = tuple[mx.array, mx.array]
"""The keys and the values of some tokens."""


class Plain(Mark):
    def keep(self, fed: int, counts: Sequence[int]) -> bool:
        self.layer.trim(fed - counts[0])
        return False


class Concatenating(Mark):
    def keep(self, fed: int, counts: Sequence[int]) -> bool:
        # Its own `trim` moves the offset, but leaves the keys.
        if self.layer.keys is not None:
            self.layer.state = _entries(self.layer, 0, counts[0] - fed)
        return False


class Chunked(Mark):
    """Each pass drops what is more than a chunk behind it, so guesses may push out real tokens."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self._fronts: list[tuple[int, Entries]] = []

    def before_pass(self, fed: int) -> None:
        layer = self.layer
        excess = layer.offset - layer.start_position - layer.chunk_size
        if fed and excess > 0:
            self._fronts.append((layer.start_position, _entries(layer, 0, excess)))

    def keep(self, fed: int, counts: Sequence[int]) -> bool:
        layer = self.layer
        dropped = [front for start, front in self._fronts if start < layer.start_position]
        if dropped:
            layer.keys, layer.values = _joined([*dropped, (layer.keys, layer.values)])
            layer.start_position = self._fronts[0][0]
        layer.trim(fed - counts[0])
        return bool(dropped)


class Batch(Mark):
    def keep(self, fed: int, counts: Sequence[int]) -> bool:
        layer = self.layer
        if layer.empty():
            return False
        if min(counts) == max(counts):
            layer.trim(fed - counts[0])
            return False
        ends = [layer.size() - fed + count for count in counts]
        lengths = [end - pad for end, pad in zip(ends, layer.left_padding.tolist(), strict=True)]
        keys, values, padding = _aligned((layer.keys, layer.values), ends, lengths)
        layer.state = keys, values, mx.array(lengths), padding, max(lengths)
        return True


class Window(Mark):
    """A sliding window forgets, so this holds it as it was, and the entries of each pass."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self._saved = snapshot(layer)
        self._passes: list[Entries] = []

    def before_pass(self, fed: int) -> Callable[[], None]:
        self.layer.make_mask = self._stepwise_mask
        return partial(delattr, self.layer, "make_mask")

    def _stepwise_mask(self, width: int, window_size: int | None = None, **options: Any) -> Any:
        """Show each token what the cache would hold for it in a pass of its own.

        The cache's own mask for a wide pass hides the first `keep` tokens, lets a model ask for
        more than `max_size`, and misplaces the padding of a batch that has wrapped round.
        """
        layer, size = self.layer, self.layer.max_size
        if width > 1 and getattr(layer, "rotated", False):
            layer = copy.copy(layer)
            layer._idx = size  # where the pass will find it, once it has put the window in order
        window, first = min(window_size or size, size), getattr(layer, "keep", 0)
        if not first or width == 1 or window < size or layer.offset + width <= size:
            return type(layer).make_mask(layer, width, window_size=window, **options)
        before = min(layer.offset, size - 1)
        recent = create_causal_mask(width, before, window_size=size - first)
        return recent | (create_causal_mask(width, before) & (mx.arange(before + width) < first))

    def after_pass(self, fed: int, width: int) -> None:
        if not self.layer.empty():
            self._passes.append(_entries(self.layer, self.layer._idx - width, self.layer._idx))

    def keep(self, fed: int, counts: Sequence[int]) -> bool:
        layer, kept = self.layer, counts[0]
        if not self._passes:
            return False
        if min(counts) < max(counts):
            self._keep_unevenly(counts)
            return True
        if not kept:
            restore(layer, self._saved)
            return False
        # A wide pass leaves the window in order, with its own entries added at the end.
        if layer.is_trimmable() or fed - kept < self._passes[-1][0].shape[2]:
            layer.trim(fed - kept)
            layer.keys, layer.values = _entries(layer, 0, layer._idx)
            return False
        restore(layer, self._saved)
        layer.update_and_fetch(*(part[:, :, :kept] for part in _joined(self._passes)))
        return True

    def _keep_unevenly(self, counts: Sequence[int]) -> None:
        saved, size = self._saved, self.layer.max_size
        earlier = [] if saved.empty() else [_entries(saved, 0, saved._idx)]
        if saved.rotated:
            earlier.insert(0, _entries(saved, saved._idx, size))
        start = sum(keys.shape[2] for keys, _ in earlier)
        offsets = [old + count for old, count in zip(saved.offset.tolist(), counts, strict=True)]
        lengths = [min(offset, size) for offset in offsets]
        ends, width = [start + count for count in counts], max(lengths)
        keys, values, padding = _aligned(_joined(earlier + self._passes), ends, lengths)
        keys, values = keys[:, :, :width], values[:, :, :width]
        self.layer.state = keys, values, mx.array(offsets), padding, size, width, width, False


def _entries(layer: Any, start: int, stop: int) -> Entries:
    return layer.keys[:, :, start:stop], layer.values[:, :, start:stop]


def _joined(parts: Sequence[Entries]) -> Entries:
    keys, values = zip(*parts, strict=True)
    return mx.concatenate(list(keys), axis=2), mx.concatenate(list(values), axis=2)


def _aligned(
    entries: Entries, ends: Sequence[int], lengths: Sequence[int]
) -> tuple[mx.array, mx.array, mx.array]:
    """Move the rows to end together, with no padding before the longest. Also gives the padding."""
    width = max(lengths)
    keys, values = moved = [copy.copy(part) for part in entries]
    for row, (end, length) in enumerate(zip(ends, lengths, strict=True)):
        if length > 0 and end != width:
            for source, target in zip(entries, moved, strict=True):
                target[row, :, width - length : width] = source[row, :, end - length : end]
    return keys, values, mx.array([width - length for length in lengths])

"""Marks in state that sums up all earlier tokens, and so cannot be trimmed."""

import copy
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlx_commit.integrations.caches.marks import Mark, restore, snapshot
from mlx_commit.integrations.caches.recording import DeltaUpdate


class Opaque(Mark):
    """A cache of one row, of which we know nothing but how it stood between passes."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self.states: dict[int, Any] = {}

    def before_pass(self, fed: int) -> None:
        self.states[fed] = snapshot(self.layer)

    def reaches(self, counts: Sequence[int]) -> bool:
        return counts[0] in self.states

    def keep(self, fed: int, counts: Sequence[int]) -> bool:
        restore(self.layer, self.states[counts[0]])
        return False


class Recurrent(Opaque):
    """An `ArraysCache`. Under the gated delta rule, it can also stop in the middle of a pass."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self._fed = 0
        self._updates: dict[range, tuple[int, DeltaUpdate]] = {}

    def after_pass(self, fed: int, width: int) -> None:
        self._fed = fed + width

    def claim(self, updates: dict[int, DeltaUpdate], width: int) -> None:
        """Take the last pass's update, by the id of its result, if it explains the whole state."""
        slots = self.layer.cache
        for index, slot in enumerate(slots):
            if update := updates.get(id(slot)):
                others = [getattr(x, "shape", None) for x in slots if x is not slot]
                if others == [(len(x), x.shape[1] - width, x.shape[2]) for x in update.convolved]:
                    self._updates[range(self._fed - width, self._fed + 1)] = index, update

    def reaches(self, counts: Sequence[int]) -> bool:
        within = set(counts) - {*self.states, self._fed}
        return all(any(count in span for span in self._updates) for count in within)

    def keep(self, fed: int, counts: Sequence[int]) -> bool:
        states = self.states | {fed: copy.copy(self.layer)}
        spans = [span for span in self._updates if any(count in span[1:-1] for count in counts)]
        for span in spans:
            states |= dict.fromkeys(span, self._updated(span, counts))
        rows = [states[count] for count in counts]
        if all(row is rows[0] for row in rows):
            restore(self.layer, rows[0])
            return bool(spans)
        slots = zip(*(row.cache for row in rows), strict=True)
        self.layer.state = (
            [_by_row(slot) for slot in slots],
            _by_row([row.left_padding for row in rows]),
            _by_row([row.lengths for row in rows]),
        )
        return True

    def _updated(self, span: range, counts: Sequence[int]) -> Any:
        """The state after each row has taken its part of one pass."""
        (index, update), state = self._updates[span], snapshot(self.states[span.start])
        width = len(span) - 1
        taken = [min(max(count - span.start, 0), width) for count in counts]
        most, ends = max(taken), mx.array(taken)[:, None]
        mask = None if update.mask is None else update.mask[:, :most]
        if min(taken) < most:
            wanted = mx.arange(most) < ends
            mask = wanted if mask is None else mask & wanted
        _, summary = update.function(*(x[:, :most] for x in update.inputs), update.before, mask)
        state.cache = [
            mx.take_along_axis(x, (ends + mx.arange(x.shape[1] - width))[..., None], axis=1)
            for x in update.convolved
        ]
        state.cache.insert(index, summary)
        state.advance(ends[:, 0])
        return state


def _by_row(sources: Sequence[mx.array | None]) -> mx.array | None:
    """Row `i` of `sources[i]`. What a young state still lacks is zeros, as in the models."""
    known = [x for x in sources if x is not None]
    if not known:
        return None
    fullest = max(known, key=lambda x: x.size)
    rows = []
    for row, source in enumerate(sources):
        x = mx.zeros_like(fullest) if source is None else source
        if x.shape != fullest.shape:
            x = mx.pad(x, [(a - b, 0) for a, b in zip(fullest.shape, x.shape, strict=True)])
        rows.append(x[row : row + 1])
    return mx.concatenate(rows)

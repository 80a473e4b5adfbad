"""What a pass makes of each position: first on the device, then row by row on the host."""

import math
from array import array as host_array
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_map

from mlx_commit import TokenStats, TopTokens

Alternatives = tuple[tuple[int, float], ...]


class Draws(NamedTuple):
    """Each array is `[batch, positions, ...]`. What no row needs is None."""

    stats: TokenStats
    logprobs: mx.array | None
    """The model's own, of the sampled and of the greedy token."""
    top: TopTokens | None
    margin: mx.array | None

    def moved(self, move: Callable[[mx.array], mx.array]) -> "Draws":
        draws: Draws = tree_map(lambda array: None if array is None else move(array), self)
        return draws


class Guesses(NamedTuple):
    """A row's share of `Draws`. Each is a list or an `array.array`."""

    token_ids: Any
    confidence: Any
    entropy: Any
    logprobs: Any = None
    """None where they are the logarithms of the confidences."""
    top_logprobs: Any = None

    def between(self, start: int, end: int | None = None) -> "Guesses":
        return Guesses._make([column and column[start:end] for column in self])

    def restore(self, earlier: "Guesses", offsets: Iterable[int]) -> None:
        """Put back what an earlier pass fixed at these offsets."""
        offsets = list(offsets)
        for column, kept in zip(self, earlier, strict=True):
            for offset in offsets if column else ():
                column[offset] = kept[offset]


class Readout:
    """The one wait of a pass. `verdict` is the array that decides it, which comes back as lists."""

    def __init__(self, draws: Draws, verdict: mx.array, *others: Any) -> None:
        arrays = [*draws.stats[:5], draws.logprobs, *(draws.top or (None, None))]
        mx.async_eval(verdict, arrays, others)
        self.verdict: Any = verdict.tolist()
        self._columns: list[Any] = [None if array is None else on_host(array) for array in arrays]
        self._positions = draws.stats.entropy.shape[-1]
        self._top = draws.top.ids.shape[-1] if draws.top else 0

    def guesses(self, place: int, width: int, *, greedy: bool, logprobs: bool, top: int) -> Guesses:
        """A copy of the first `width` positions of a row, with what that row reports."""
        start = place * self._positions
        end, columns = start + width, self._columns
        ids, confidence = columns[2:4] if greedy else columns[:2]
        return Guesses(
            ids[start:end],
            confidence[start:end],
            columns[4][start:end],
            columns[5][2 * start + greedy : 2 * end : 2] if logprobs else None,
            [self._alternatives(position, top) for position in range(start, end)] if top else None,
        )

    def _alternatives(self, position: int, count: int) -> Alternatives:
        span = slice(position * self._top, position * self._top + count)
        pairs = zip(self._columns[6][span], self._columns[7][span], strict=True)
        return tuple((token, logprob) for token, logprob in pairs if logprob > -math.inf)


def on_host(array: mx.array) -> Any:
    """A flat copy, with no Python object for each entry."""
    buffer = memoryview(array)  # type: ignore[arg-type]
    return host_array(buffer.format.replace("?", "B"), buffer.tobytes())

"""What a pass costs at each width, over a pass without a draft: as told, or as measured."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from mlx_commit.ops.arguments import number

PassCost = Callable[[int], float]

# Costs have steps where MLX changes kernels, so each of these widths is timed on its own.
_WIDTHS = (2, 3, 4, 5, 6, *(base << shift for shift in range(8) for base in (8, 12)))
_BOLDEST_STEP = 4  # A new width is at most this many times one that has been timed.
_KEPT_TIMES = 3
_CHANGE = 1.75  # When one width changes by this factor, the others are forgotten.
_MOST_TRUST, _TRUST_HALF_LIFE = 8, 256  # in times taken, and in passes
_PLAIN_INTERVAL = 64  # All are judged by the plain pass, so it is timed again this often.
# What probes may lose. What they have in hand is counted in plain passes.
_SHARE_OF_TIME, _SHARE_OF_SAVINGS = 0.005, 0.05
_FIRST_ALLOWANCE, _LARGEST_ALLOWANCE, _LARGEST_DEBT = 1.5, 10.0, 2.0
_FIRST_IN_A_BATCH = 0.3  # There are many sizes of batch, and each is tried on its own.


def cautious_cost(tokens: int) -> float:
    """A little above the steepest curve that we have seen for a Mac, that of an M3 Ultra."""
    return min(0.1 + 0.9 * tokens, 8) * max(tokens / 32, 1)


class Price(NamedTuple):
    """The least and the most that a pass may cost. They differ until it has been measured."""

    width: int
    least: float
    most: float
    least_rewind: float = 0.0
    most_rewind: float = 0.0


class ToldCosts:
    """Costs that no clock changes."""

    def __init__(self, pass_cost: PassCost) -> None:
        self._cost = cache(
            lambda n: number("decode_tokens", f"pass_cost({n})", pass_cost(n), 0, above=True)
        )
        self._prices: dict[int, list[Price]] = defaultdict(list)

    def prices(self, rows: int, widest: int) -> list[Price]:
        known, rewind = self._prices[rows], float(rows > 1)  # Uneven rows move the whole cache.
        for width in range(len(known) + 2, widest + 1):
            cost = self._cost(rows * width) / self._cost(rows)
            known.append(Price(width, cost, cost, rewind, rewind))
        return known[: widest - 1]


class _Times:
    """The last few times of one kind of work. Noise and compiling only add, so the least counts."""

    def __init__(self) -> None:
        self._seconds: deque[float] = deque(maxlen=_KEPT_TIMES)
        self._trust = 0.0
        self.best, self.taken_at = 0.0, 0

    def __len__(self) -> int:
        return len(self._seconds)

    def add(self, seconds: float, now: int) -> None:
        self._seconds.append(seconds)
        self._trust = min(self.trust(now) + 1, _MOST_TRUST)
        self.best, self.taken_at = min(self._seconds), now

    def trust(self, now: int) -> float:
        """How many times it rests on, where old ones count for less."""
        return self._trust * math.exp2((self.taken_at - now) / _TRUST_HALF_LIFE)

    def hope(self, now: int) -> float:
        """What the work may turn out to take: anything after one time, and 0.9 of it after two."""
        trust = self.trust(now) ** 3 if len(self) > 1 else 0
        return self.best * trust / (trust + 1)


class Timings:
    """The passes of one model over one number of rows, at about one length of context."""

    def __init__(self, rows: int = 1, similar: "Timings | None" = None) -> None:
        # Until a width has been timed here, its cost at another length of context is the guess.
        self._hints: dict[int, float] = {}
        if similar and (plain := similar.by_width[1].best):
            self._hints = {x: t.best / plain for x, t in similar.by_width.items() if len(t) > 1}
        self.passes = 0
        self.allowance = _FIRST_ALLOWANCE if rows == 1 else _FIRST_IN_A_BATCH
        """The time that is left for trying widths that may not pay."""
        self.by_width: dict[int, _Times] = defaultdict(_Times)
        self._rewinds: dict[int, _Times] = defaultdict(_Times)
        self._building = _Times()

    @property
    def needs_plain_time(self) -> bool:
        plain = self.by_width[1]
        interval = max(_PLAIN_INTERVAL, self.stall / _SHARE_OF_TIME)
        return len(plain) < 2 or self.passes - plain.taken_at > interval

    @property
    def stall(self) -> float:
        """What it costs to wait for a token and then send no draft, in queued passes."""
        queued = self.plain_seconds(True)
        return self.plain_seconds(False) / queued - 1 if queued else 0

    def add(self, width: int, seconds: float, building: float, rewinding: float | None) -> None:
        if width == 1:
            self._building.add(building, self.passes)
        if width == 1 or width in _WIDTHS:
            times = self.by_width[width]
            before = times.best
            times.add(seconds, self.passes)
            if len(times) == _KEPT_TIMES and not 1 / _CHANGE < times.best / before < _CHANGE:
                self.by_width = defaultdict(_Times, {1: self.by_width[1], width: times})
                self._hints = {}
                if times.best > before:  # What was saved at the old costs is no longer a guide.
                    self.allowance = min(self.allowance, _FIRST_ALLOWANCE)
            if rewinding is not None:
                self._rewinds[width].add(rewinding, self.passes)

    def earn(self, spent: float, saved: float) -> None:
        self.spend(-_SHARE_OF_TIME * spent - _SHARE_OF_SAVINGS * saved)

    def spend(self, passes: float) -> None:
        self.allowance = min(max(self.allowance - passes, -_LARGEST_DEBT), _LARGEST_ALLOWANCE)

    def plain_seconds(self, is_queued: bool) -> float:
        """A pass that is queued ahead is built while the device works on the one before."""
        waited, building = self.by_width[1].best, self._building.best
        return max(waited - building, building) if is_queued else waited

    def prices(self, widest: int, plain: float) -> Iterator[Price]:
        """A width in doubt costs no less than a narrower one, and no more for each token.

        The stall, which is what a pass loses by not being queued, is the same at any width.
        """
        least = waited = self.by_width[1].best / plain
        stall, per_token, least_rewind, most_rewind = waited - 1, 1.0, 0.0, 0.0
        # The first width to try must be able to make up for the stall, or none would ever be tried.
        now, reach = self.passes, round(_WIDTHS[0] * waited)
        for width in _WIDTHS:
            times, rewinds = self.by_width[width], self._rewinds[width]
            found = times.best / plain or self._hints.get(width, 0) * waited
            in_proportion = stall + per_token * width
            most = found if times.trust(now) > 1 else min(found or math.inf, in_proportion)
            least = min(max(least, times.hope(now) / plain), most)
            if rewinds:
                least_rewind, most_rewind = rewinds.hope(now) / plain, rewinds.best / plain
            if width > widest and found:  # Its own time would not be kept, so it is no probe.
                yield Price(widest, found, found, most_rewind, most_rewind)
            elif width <= widest and (found or width <= reach):
                yield Price(width, least, most, least_rewind, min(most_rewind, most))
            if width >= widest:
                return
            per_token = max(most - stall, 0) / width
            reach = _BOLDEST_STEP * width if 0 < found < 2 * in_proportion else reach


class MeasuredCosts:
    """A model's timings."""

    def __init__(self) -> None:
        self._timings: dict[tuple[int, int], Timings] = {}
        self._alone: Timings | None = None

    def timings(self, rows: int, context: int) -> Timings:
        key = rows, int(math.log(max(context, 256), 4))
        if key not in self._timings:
            # A batch's costs grow too fast with its context for one length to tell of another.
            self._timings[key] = Timings(rows, self._alone if rows == 1 else None)
            self._alone = self._timings[key] if rows == 1 else self._alone
        return self._timings[key]

"""How much of the rows' guesses to send: the width with the most expected tokens for its cost."""

import contextlib
import math
import weakref
from collections.abc import Sequence
from itertools import accumulate, zip_longest
from typing import NamedTuple

from mlx_commit.decoding.drafts.costs import (
    MeasuredCosts,
    PassCost,
    Price,
    Timings,
    ToldCosts,
    cautious_cost,
)
from mlx_commit.decoding.drafts.lookup import Guess, Rates

_LEAST_GAIN = 1.05  # A smaller one is lost in the errors of the chances and the times.
_CHANCE_WORTH_TIMING = 0.2
_LEAST_STALL = 0.05  # what a wait is taken to cost, if no more has been measured
_MEMORY = 0.9  # of the running mean of what waiting would have gained

# By the model's id, since a module is a dict and cannot be hashed.
_experience: dict[int, tuple[Rates, MeasuredCosts]] = {}


class _Choice(NamedTuple):
    width: int = 1
    gain: float = 0.0
    """The plain passes that it should save. A probe is worth a wait, at least."""
    cost: float = 1.0
    risk: float = 0.0
    """What it may lose against the best width that is known."""


class Sizer:
    """Sizes the drafts of one decode or one batch, and learns from the passes that follow.

    Args:
        model: What the costs and the rates of success stay with, for as long as it lives.
        pass_cost: The cost of a pass over `n` tokens. Without it, costs are measured.
        is_repeatable: Lengths depend on no clock and on no other request.
        rereads: Taking a draft back costs a pass over its kept part.
        queues: The loop can queue a plain pass ahead, which a draft must make up for.
    """

    def __init__(
        self,
        model: object,
        pass_cost: PassCost | None = None,
        *,
        is_repeatable: bool = False,
        rereads: bool = False,
        queues: bool = True,
    ) -> None:
        self.rates, self._costs = _experience_of(None if is_repeatable else model)
        pass_cost = pass_cost or (cautious_cost if is_repeatable else None)
        self._told = pass_cost and ToldCosts(pass_cost)
        self._rereads, self._queues = rereads, queues
        self._timings = Timings()
        self._choice = _Choice()
        self._usual_gain = 0.0
        self.wants_time = False
        """Whether a plain pass should be waited for, so that it can be timed."""

    def width(self, guesses: Sequence[Guess], context: int) -> int:
        """The tokens that the next pass should have in each row: one, and the draft."""
        self._choice = choice = self._look(guesses, context)
        if not self._told:
            self._timings.spend(choice.risk)
        return choice.width

    def should_wait(self, guesses: Sequence[Guess], context: int, is_sized: bool) -> bool:
        """While a plain pass draws the guesses' first token: whether the next may have a draft.

        Otherwise the next is queued at once. `is_sized` says that `width` has seen these guesses.
        """
        if not is_sized:
            self._look(guesses, context)
        if self.wants_time or self._usual_gain > 0:
            return True
        return self._best([guess.chances[1:] for guess in guesses]).gain > 0

    def learn(self, width: int, seconds: float, building: float, rewinding: float | None) -> None:
        """From a pass that began on an idle device, and was waited for.

        `building` is the part before the device had any work. `rewinding` comes on top, if a draft
        was taken back.
        """
        if self._told:
            return
        is_first = not self._timings.by_width[width]
        self._timings.add(width, seconds, building, rewinding)
        self.wants_time = self.wants_time and self._timings.needs_plain_time
        if self._choice.risk and width == self._choice.width:  # It was charged at its worst.
            best = self._timings.by_width[width].best or seconds
            excess = best / self._timings.plain_seconds(self._queues) - self._choice.cost
            # The first pass of a width may compile kernels, which must not put off the second.
            self._timings.spend(min(excess, 0) if is_first else excess)

    def _look(self, guesses: Sequence[Guess], context: int) -> _Choice:
        chances = [guess.chances for guess in guesses]
        if not self._told:
            self._timings = timings = self._costs.timings(len(guesses), context)
            timings.passes += 1
            first = sum(row[0] for row in chances if row) / len(chances)
            has_hope = self.wants_time or first > _CHANCE_WORTH_TIMING
            self.wants_time = has_hope and timings.needs_plain_time
        choice = _Choice() if self.wants_time else self._best(chances)
        self._timings.earn(choice.cost, choice.gain)
        gain = choice.gain if choice.width > 1 else -max(self._timings.stall, _LEAST_STALL)
        self._usual_gain = _MEMORY * self._usual_gain + (1 - _MEMORY) * gain
        return choice

    def _best(self, chances: Sequence[Sequence[float]]) -> _Choice:
        rows, widest = len(chances), 1 + max(map(len, chances))
        if widest == 1 or not (prices := self._prices(rows, widest)):
            return _Choice()
        kept = whole = chances[0]
        if rows > 1:
            columns = list(zip_longest(*chances, fillvalue=0.0))
            kept, whole = [sum(each) / rows for each in columns], list(map(math.prod, columns))
        expected = list(accumulate(kept, initial=1.0))

        options, sure_rate = [], 1.0
        for width, least, most, least_rewind, most_rewind in prices:
            tokens, rejected = expected[width - 1], 1 - whole[width - 2]
            if self._told and self._rereads:
                least_rewind = most_rewind = prices[int(tokens) - 2].most if tokens >= 2 else 1.0
            least, worst = least + rejected * least_rewind, most + rejected * most_rewind
            if tokens > _LEAST_GAIN * least:
                options.append((tokens / least, width, tokens, least, most, worst))
                sure_rate = max(sure_rate, tokens / worst)
        for _, width, tokens, least, most, worst in sorted(options, reverse=True):
            risk = max(worst - tokens / sure_rate, 0.0) if least < worst else 0.0
            if risk < 1e-9 or risk <= self._timings.allowance:
                return _Choice(width, max(tokens - worst, _LEAST_STALL), most, risk)
        return _Choice()

    def _prices(self, rows: int, widest: int) -> list[Price]:
        if self._told:
            return self._told.prices(rows, widest)
        if not (plain := self._timings.plain_seconds(self._queues)):
            return []
        return list(self._timings.prices(widest, plain))


def _experience_of(model: object) -> tuple[Rates, MeasuredCosts]:
    if (found := _experience.get(id(model))) is None:
        found = Rates(), MeasuredCosts()
        with contextlib.suppress(TypeError):  # Without a weak reference, nothing is kept.
            weakref.finalize(model, _experience.pop, id(model), None)
            _experience[id(model)] = found
    return found

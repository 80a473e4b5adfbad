"""One pass of mlx-lm's loops over the rows of a cache, with drafts where they pay.

As in the host's loops, each row has a token that has been drawn, and that neither the cache nor
the caller has seen. A pass feeds it, and so gives it out together with the guesses that were kept.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import mlx.core as mx

from mlx_commit.decoding.drafts.lookup import Guess, Guesser, PromptLookup
from mlx_commit.decoding.drafts.passages import common_length
from mlx_commit.decoding.drafts.sizing import Sizer
from mlx_commit.integrations.patching import payoff, ranks
from mlx_commit.integrations.patching.lm.rows import Row, drawn, normalized

if TYPE_CHECKING:
    from mlx_commit.integrations.caches import Tentative

MOST_ROWS = 16  # A larger batch fills the device, and guessing for it would hold Python up.


class Turn(NamedTuple):
    """A row in one pass."""

    row: Row
    text: Sequence[int]
    """Its tokens so far, to guess from. Each later turn's text starts with this one's."""
    left: int
    """How many more tokens it may give out."""
    is_stop: Callable[[int], bool]
    """Called once for each token that it gives out, in order."""


class Output(NamedTuple):
    token_ids: list[int]
    logprobs: list[mx.array]
    """Of the tokens after the first, and then of the row's next."""
    has_stopped: bool


class Outcome(NamedTuple):
    outputs: list[Output]
    next_ids: mx.array
    keep: Callable[[Sequence[int]], None] | None = None
    """After a draft, it must be told how many of each row's tokens stay in the cache."""


def plain_pass(
    path: str, model: Any, cache: list[Any], rows: Sequence[Row], inputs: mx.array
) -> tuple[mx.array, list[mx.array]]:
    """Build the pass over one token of each row, which has been fed that token already."""
    logprobs = normalized(rows, model(inputs[:, None], cache=cache)[:, -1:])
    ids = drawn(path, rows, logprobs)
    for row in rows:
        row.drawn += 1
    return ids, list(logprobs)


def cached_length(cache: list[Any]) -> int:
    """Of its longest row. 0 for a cache that is all recurrent, where no limit depends on it."""
    from mlx_commit.integrations.caches.marks import layers_of

    offsets = ((layer, getattr(layer, "offset", 0)) for layer in layers_of(cache))
    return max((x if isinstance(x, int) else layer.size() for layer, x in offsets), default=0)


@contextmanager
def tentatively(model: Any, cache: list[Any], rows: int = 1) -> Iterator["Tentative"]:
    """After an error or an interrupt, no guess stays in the caller's cache."""
    from mlx_commit.integrations.caches import Tentative

    tentative = Tentative(model, cache)
    try:
        yield tentative
    except BaseException:
        tentative.keep([0] * rows)
        raise


def feed(rows: Sequence[Row], inputs: mx.array) -> None:
    for place, row in enumerate(rows):
        if row.processors:
            row.feed(inputs[place : place + 1])


def kept_until_stop(
    draft: list[int], chosen: list[int], is_stop: Callable[[int], bool]
) -> tuple[list[int], bool]:
    """The start of the draft that the model chose too, and whether that ends with a stop."""
    kept = draft[: common_length(draft, chosen)]
    for count, token in enumerate(kept, 1):
        if is_stop(token):
            return kept[:count], True
    return kept, False


class Stepper:
    """Takes the passes of one cache. A plain pass is queued before the last one is read."""

    def __init__(self, path: str, model: Any, cache: list[Any], is_seeded: bool = False) -> None:
        from mlx_commit.integrations.caches import rereads

        self._path, self._model = path, model
        # Ranks have their own clocks, and a trial must come out the same each time.
        is_repeatable = is_seeded or ranks.is_distributed()
        self._sizer = Sizer(
            model,
            None if payoff.on_trial.get() is None else lambda _: 1,
            is_repeatable=is_repeatable,
            rereads=rereads(model, cache),
        )
        self._guessers: WeakKeyDictionary[Row, Guesser] = WeakKeyDictionary()
        self._limits: dict[bool, float] = {}  # alone and in a batch, once a draft was wanted
        self._waits = False

    def step(
        self, cache: list[Any], turns: Sequence[Turn], inputs: mx.array, length: int, most: float
    ) -> Outcome:
        """The cache's longest row has `length` tokens, and no pass may be wider than `most`."""
        rows, waited, sizer = [turn.row for turn in turns], self._waits, self._sizer
        feed(rows, inputs)
        if waited:
            firsts, guesses = self._read(turns, inputs, length, most)
            if (width := self._width(cache, guesses, length)) > 1:
                drafts = [guess.token_ids[: width - 1] for guess in guesses]
                with tentatively(self._model, cache, len(rows)) as tentative:
                    return self._drafted(tentative, turns, firsts, drafts)
        start = time.perf_counter()
        next_ids, logprobs = plain_pass(self._path, self._model, cache, rows, inputs)
        building = time.perf_counter() - start
        mx.async_eval(next_ids, logprobs)
        if not waited:
            firsts, guesses = self._read(turns, inputs, length, most)
        elif sizer.wants_time:
            mx.eval(next_ids)
            sizer.learn(1, time.perf_counter() - start, building, None)
        self._waits = sizer.should_wait(guesses, length, is_sized=waited)
        for row in rows:
            row.count(self._path, passes=1)
        outputs = [x._replace(logprobs=[y]) for x, y in zip(firsts, logprobs, strict=True)]
        return Outcome(outputs, next_ids)

    def _read(
        self, turns: Sequence[Turn], inputs: mx.array, length: int, most: float
    ) -> tuple[list[Output], list[Guess]]:
        """Wait for each row's token, and guess what follows it."""
        token_ids: Any = inputs.tolist()
        most = min(most, self._limits.get(len(turns) > 1, most + length) - length)
        room = min(most - 1, PromptLookup.max_tokens) if len(turns) <= MOST_ROWS else 0
        firsts, guesses = [], []
        for turn, token in zip(turns, token_ids, strict=True):
            firsts.append(Output([token], [], turn.is_stop(token)))
            count = 0 if firsts[-1].has_stopped else int(min(room, turn.left - 1))
            can_guess = count > 0 and turn.row.may_draft
            guesses.append(self._guess(turn, token, count) if can_guess else Guess([], []))
        return firsts, guesses

    def _guess(self, turn: Turn, token: int, most: int) -> Guess:
        if (guesser := self._guessers.get(turn.row)) is None:
            guesser = self._guessers[turn.row] = Guesser((), self._sizer.rates)
        guesser.extend([*turn.text[len(guesser) :], token])
        if not (constraint := turn.row.constraint):
            return guesser.guess(most)
        constraint.read(turn.row.context)
        return guesser.guess(most, constraint.parser.forced(most))

    def _width(self, cache: list[Any], guesses: Sequence[Guess], length: int) -> int:
        from mlx_commit.integrations.caches import draft_limit

        if (width := self._sizer.width(guesses, length)) == 1:
            return 1
        limit = self._limits[len(guesses) > 1] = draft_limit(self._model, cache)
        return int(min(width, limit - length))

    def _drafted(
        self,
        tentative: "Tentative",
        turns: Sequence[Turn],
        firsts: list[Output],
        drafts: list[list[int]],
    ) -> Outcome:
        start, rows = time.perf_counter(), [turn.row for turn in turns]
        for row, draft in zip(rows, drafts, strict=True):
            if row.constraint and draft:
                del draft[row.constraint.parser.allowed_length(draft) :]
        lines = [first.token_ids + draft for first, draft in zip(firsts, drafts, strict=True)]
        width = max(map(len, lines))
        inputs = mx.array([line + line[-1:] * (width - len(line)) for line in lines], mx.uint32)
        logprobs = normalized(rows, tentative(inputs), drafts)
        building = time.perf_counter() - start
        chosen: Any = drawn(self._path, rows, logprobs).reshape(len(rows), width).tolist()

        outputs, next_ids = [], []
        for place, (turn, first, draft) in enumerate(zip(turns, firsts, drafts, strict=True)):
            kept, has_stopped = kept_until_stop(draft, chosen[place], turn.is_stop)
            turn.row.feed(mx.array(kept, mx.int32))
            turn.row.drawn += len(kept) + 1
            turn.row.count(self._path, passes=1, guessed=len(draft), kept=len(kept))
            own = [logprobs[place * width + offset] for offset in range(len(kept) + 1)]
            outputs.append(Output(first.token_ids + kept, own, has_stopped or first.has_stopped))
            next_ids.append(chosen[place][len(kept)])
        mx.eval([output.logprobs for output in outputs])  # Or they would wait for the next pass.
        seconds = time.perf_counter() - start

        def keep(counts: Sequence[int]) -> None:
            start = time.perf_counter()
            tentative.keep(counts)
            rewinding = time.perf_counter() - start if min(counts) < width else None
            self._sizer.learn(width, seconds, building, rewinding)

        return Outcome(outputs, mx.array(next_ids, mx.uint32), keep)

"""Guesses from a request's own text, each with a chance of being right that is learnt."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from mlx_commit.decoding.drafts.passages import Passages, common_length
from mlx_commit.decoding.protocols import TokenIds
from mlx_commit.decoding.views import TokenView
from mlx_commit.ops.arguments import integer

_MATCHES = 1, 2, 3, 4, 6, 8, 12, 16, 24, 48, 96, 1 << 62  # where each class of match ends
_LEAST_CHANCE = 0.1  # Later guesses would add too little to any draft.
_VOTED_TOKENS = 6  # After these, the best place is followed alone.
_RESUMED_BONUS = 2
_RECENT_TOKENS = 12
# A rate starts as if it had this many trials, and forgets old ones past the second number.
_PRIOR_TRIALS, _MOST_TRIALS = 6, 200
_SHORT_MATCH = 4  # Such matches come by chance in any text, and longer ones seldom do.
_FORCED, _FORCED_CHANCE = "forced", 0.99


@dataclass(frozen=True)
class PromptLookup:
    """Find the earlier passages most like the text's last tokens, and guess what followed them.

    The guesses resume after an edit. A loop sends as many of them as are worth their time, up to
    `max_tokens`. A call returns all that have some chance.
    """

    max_tokens: int = 63
    reads_views: ClassVar[bool] = True

    def __post_init__(self) -> None:
        integer("PromptLookup", "max_tokens", self.max_tokens, 1)

    def __call__(self, token_ids: Sequence[int], /) -> TokenIds:
        # Within a decode the text only grows, so only its new tokens need reading.
        notes = token_ids.notes if isinstance(token_ids, TokenView) else {}
        guesser = notes.setdefault(Guesser, Guesser((), Rates()))
        # The last few are read one by one, so that a copy is followed through an edit among them.
        first = max(len(token_ids) - _RECENT_TOKENS, len(guesser) + 1)
        for end in range(first, len(token_ids) + 1):
            guesser.guess(1)
            guesser.extend(token_ids[len(guesser) : end])
        return tuple(guesser.guess(self.max_tokens).token_ids)


class _Trials:
    """How many guesses were right, out of a count. Old ones fade."""

    def __init__(self) -> None:
        self.right = self.count = 0.0

    def add(self, right: float, count: float) -> None:
        kept = min(_MOST_TRIALS / (self.count + count or 1), 1)
        self.right, self.count = (self.right + right) * kept, (self.count + count) * kept


class _Rate:
    """Until it has trials of its own, it leans on a prior, and on how its kin's priors fared."""

    def __init__(self, prior: float, kin: _Trials) -> None:
        self._prior, self._kin, self._own = prior, kin, _Trials()

    @property
    def chance(self) -> float:
        prior = self._prior * min((self._kin.right + 1) / (self._kin.count + 1), 1)
        return (self._own.right + _PRIOR_TRIALS * prior) / (self._own.count + _PRIOR_TRIALS)

    def learn(self, right: int, wrong: int) -> None:
        self._own.add(right, right + wrong)
        self._kin.add(right, (right + wrong) * self._prior)


class Rates(dict[object, _Rate]):
    """How often each kind of evidence has been right. It holds nothing of any text."""

    def __init__(self) -> None:
        self._short, self._long = _Trials(), _Trials()

    def __missing__(self, evidence: object) -> _Rate:
        if not isinstance(evidence, tuple):
            return self.setdefault(evidence, _Rate(_FORCED_CHANCE, _Trials()))
        match_class, is_resumed, votes, rivals = evidence
        # Each token of the match and each vote is a success, and each rival a failure.
        match = (_MATCHES[match_class - 1] if match_class else 0) + is_resumed
        prior = (match + votes - 0.5) / (match + votes + rivals + 3)
        kin = self._short if match < _SHORT_MATCH else self._long
        return self.setdefault(evidence, _Rate(prior, kin))


class Guess(NamedTuple):
    token_ids: list[int]
    chances: list[float]
    """For each token, the chance that it and all before it are right."""


class Guesser:
    """Guesses for one request. It learns from each token that comes, whatever was drafted."""

    def __init__(self, prompt: Sequence[int], rates: Rates) -> None:
        self._passages, self._rates = Passages(), rates
        self._passages.extend(prompt)
        self._guessed: list[int] = []
        self._evidence: list[tuple[_Rate, int]] = []  # each with the tokens that it stands for

    def __len__(self) -> int:
        return len(self._passages.text)

    def extend(self, token_ids: Sequence[int]) -> None:
        self._passages.extend(token_ids)
        right = common_length(self._guessed[: len(token_ids)], list(token_ids))
        is_wrong = right < min(len(self._guessed), len(token_ids))
        for rate, count in self._evidence:
            if right < count:
                rate.learn(right, is_wrong)
                break
            rate.learn(count, 0)
            right -= count
        self._guessed, self._evidence = [], []

    def guess(self, most: int, forced: Sequence[int] = ()) -> Guess:
        """Up to `most` tokens, starting with those that a grammar has `forced`."""
        text, start = self._passages.text, len(self._passages.text)
        chances: list[float] = []
        self._evidence = []
        try:
            if forced:
                text += forced[:most]
                self._add(_FORCED, len(text) - start, chances)
            if text:
                self._look_up(most, chances)
            self._guessed = text[start:]
        finally:
            del text[start:]
        return Guess(self._guessed, chances)

    def _look_up(self, most: int, chances: list[float]) -> None:
        passages, text, forced = self._passages, self._passages.text, len(chances)
        places = passages.matches(ends_in_guesses=bool(forced))
        resumed, match = (0, 0) if forced else passages.resumed()
        if resumed:
            places = {resumed: match} | places
        if not places:
            return
        ahead, place = 0, max(places, key=places.__getitem__)
        while len(chances) < most and (not chances or chances[-1] > _LEAST_CHANCE):
            if len(places) > 1 and ahead < _VOTED_TOKENS:
                place, agreeing = _vote(text, places, ahead, resumed)
            else:
                agreeing = {place: places[place]}
                places = agreeing
            match = places[place] + ahead
            match_class = bisect_right(_MATCHES, match)
            # One place alone gives the same evidence until its match reaches the next class.
            left = min(_MATCHES[match_class] - match, most - len(chances))
            count = 1 if len(places) > 1 else left
            # A source that runs into the text's end repeats, since its guesses join the text.
            source = text[place + ahead : place + ahead + count]
            text += source if len(source) == count else (source * count)[:count]
            votes, rivals = len(agreeing).bit_length(), (len(places) - len(agreeing)).bit_length()
            evidence = match_class, resumed in agreeing, min(votes, 3), min(rivals, 3)
            self._add(evidence, count, chances)
            places, ahead = agreeing, ahead + count
        if not forced:
            passages.follow(place, places[place])

    def _add(self, evidence: object, count: int, chances: list[float]) -> None:
        rate = self._rates[evidence]
        chance, each = chances[-1] if chances else 1.0, rate.chance
        chances += [chance := chance * each for _ in range(count)]
        self._evidence.append((rate, count))


def _vote(
    text: list[int], places: dict[int, int], ahead: int, resumed: int
) -> tuple[int, dict[int, int]]:
    """The best place with the token that wins, and all the places with that token."""
    weights: dict[int, float] = {}
    best: dict[int, tuple[float, int]] = {}
    for place, match in places.items():
        token, weight = text[place + ahead], (match + _RESUMED_BONUS * (place == resumed)) ** 2
        weights[token] = weights.get(token, 0) + weight
        if token not in best or weight > best[token][0]:
            best[token] = weight, place
    winner = max(weights, key=weights.__getitem__)
    return best[winner][1], {x: match for x, match in places.items() if text[x + ahead] == winner}

"""A request's text, and the earlier places in it that look like its end."""

from collections.abc import Sequence

# Places are indexed by this many tokens before them. These bound the work, however long the text.
_ORDERS = 4, 2, 1
_MOST_PLACES = 8
_LONGEST_COMPARED = 24
# A copy of this many tokens is likely to go on after an edit, from about where it broke off.
_LONG_COPY = 6
_REACH_BACK, _REACH_AHEAD = 4, 96
_LONGEST_SWAP = 2


class Passages:
    """A *place* is an index into `text`. Its *match* counts the tokens before it that equal the
    text's last ones, so that the token at the place is a guess at the next.
    """

    def __init__(self) -> None:
        self.text: list[int] = []
        # For each order: the latest place after each run of tokens, and the one before each place.
        self._latest: list[dict[int, int]] = [{} for _ in _ORDERS]
        self._earlier: list[list[int]] = [[0] * order for order in _ORDERS]
        self._followed = self._match = 0
        self._broke_at = self._broke_after = 0  # in the source, and in the text

    def follow(self, place: int, match: int) -> None:
        """Name the place that is likeliest being copied."""
        self._followed, self._match = place, match

    def extend(self, token_ids: Sequence[int]) -> None:
        text, start = self.text, len(self.text)
        text += token_ids
        if source := self._followed:
            agreed = common_length(text[source : source + len(token_ids)], text[start:])
            self._followed, self._match = source + agreed, self._match + agreed
            if agreed < len(token_ids):
                if self._match >= _LONG_COPY:
                    self._broke_at, self._broke_after = self._followed, start + agreed
                self._followed = 0
        for order, latest, earlier in zip(_ORDERS, self._latest, self._earlier, strict=True):
            first = len(earlier)
            runs = zip(*(text[first - back : -back] for back in range(order, 0, -1)), strict=False)
            for place, key in enumerate(map(hash, runs), first):
                earlier.append(latest.get(key, 0))
                latest[key] = place

    def matches(self, ends_in_guesses: bool) -> dict[int, int]:
        """The best places with their matches, latest first."""
        text, found = self.text, {}
        if self._followed and not ends_in_guesses:
            found[self._followed] = self._match
            if self._match >= _LONGEST_COMPARED:
                return found
        for order, latest, earlier in zip(_ORDERS, self._latest, self._earlier, strict=True):
            if place := latest.get(hash(tuple(text[-order:])), 0):
                for _ in range(_MOST_PLACES):
                    if place not in found:
                        found[place] = self._match_at(place, order)
                    if not (place := earlier[place]):
                        break
                break
        return found

    def resumed(self) -> tuple[int, int]:
        """Where a long copy that broke off would go on, and the match there. 0 for nowhere."""
        text, broke_at = self.text, self._broke_at
        if not broke_at or (self._followed and self._match >= _LONG_COPY):
            return 0, 0
        place, end = max(broke_at - _REACH_BACK, 0), min(broke_at + _REACH_AHEAD, len(text) - 1)
        best = 0, 0
        for _ in range(min(text[place:end].count(text[-1]), _MOST_PLACES)):
            place = text.index(text[-1], place) + 1
            if (match := self._match_at(place, 1)) > best[1]:
                best = place, match
        if not best[0] and (swapped := len(text) - self._broke_after) <= _LONGEST_SWAP:
            return broke_at + swapped, 0
        return best

    def _match_at(self, place: int, known: int) -> int:
        text, most = self.text, min(place, _LONGEST_COMPARED)
        while known < most and text[place - known - 1] == text[-known - 1]:
            known += 1
        return known


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens they share at the start."""
    if first != second:
        for count, (one, other) in enumerate(zip(first, second, strict=False)):
            if one != other:
                return count
    return min(len(first), len(second))

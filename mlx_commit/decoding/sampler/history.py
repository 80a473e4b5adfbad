"""What a batch's rows have written, on the device: their random keys and their penalties' lists."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import mlx.core as mx

from mlx_commit.backends.tracing import traced
from mlx_commit.decoding.device import padded_ids
from mlx_commit.decoding.sampler.by_row import power_of_two
from mlx_commit.decoding.sampler.requests import Request

_LEAST_CAPACITY = 64


class Buffers(NamedTuple):
    """Each is `[batch, n]`. Lists are padded with -1, and have no columns if no row needs them."""

    keys: mx.array
    """The row's seed, and its *place*: how many tokens it has written."""
    generated: mx.array
    recent: mx.array
    """A ring with the last `windows` tokens of the prompt and the output."""
    windows: mx.array
    turns: mx.array
    """A slot of the ring takes the token whose place is this, modulo the window."""

    @property
    def places(self) -> mx.array:
        return self.keys[:, 1:]

    def with_token(self, token_ids: mx.array) -> Self:
        """After one more token in each row, `[batch, 1]`. Traced, this is three launches."""
        generated, recent = self.generated, self.recent
        if generated.size:
            generated = mx.put_along_axis(generated, self.places, token_ids, axis=1)
        if recent.size:
            recent = mx.where(mx.equal(self.turns, self.places % self.windows), token_ids, recent)
        keys = self.keys + mx.array([0, 1], mx.uint32)
        return self._replace(keys=keys, generated=generated, recent=recent)

    def with_tokens(self, token_ids: mx.array, lengths: mx.array) -> Self:
        """After the first `lengths`, `[batch, 1]`, of each row's `token_ids`."""
        keys = self.keys + lengths.astype(mx.uint32) * mx.array([0, 1], mx.uint32)
        after = self._replace(keys=keys)
        if self.generated.size:
            offsets = mx.arange(token_ids.shape[1])
            kept = mx.where(offsets < lengths, token_ids, -1)
            generated = mx.put_along_axis(self.generated, self.places + offsets, kept, axis=1)
            after = after._replace(generated=generated)
        if self.recent.size:
            sources = lengths - 1 - after._ages()
            newest = mx.take_along_axis(token_ids, mx.maximum(sources, 0), axis=1)
            is_new = (sources >= 0) & (self.turns >= 0)
            after = after._replace(recent=mx.where(is_new, newest, self.recent))
        return after

    def lists(self, pending: mx.array | None = None) -> dict[str, mx.array]:
        """The penalties' lists, as options.

        `pending` has tokens that count as if they had been appended, and -1 for none. It is
        `[batch, 1, n]`, or has a list for each position.
        """
        lists = {}
        if self.generated.size:
            lists["generated_ids"] = self.generated
            if pending is not None:
                lists["generated_ids"] = _joined(self.generated[:, None], pending)
        if self.recent.size:
            lists["recent_ids"] = self.recent
            if pending is not None:
                windows, from_end = self.windows[:, None], mx.cumsum(pending >= 0, 2, reverse=True)
                stays = self._ages()[:, None] + from_end[..., :1] < windows
                earlier = mx.where(stays, self.recent[:, None], -1)
                lists["recent_ids"] = _joined(earlier, mx.where(from_end <= windows, pending, -1))
        return lists

    def _ages(self) -> mx.array:
        """For each slot of the ring, how many tokens have come after its own."""
        return (self.places.astype(mx.int32) - 1 - self.turns) % self.windows


class History:
    """Keeps one table of `Buffers` in step with rows that come, go and grow. It never waits."""

    def __init__(self) -> None:
        self._requests: list[Request] = []
        self._table: Buffers | None = None
        self._places: dict[Request, int] = {}  # where each row is in the table
        self._capacity = 0  # or 0 when the rows have changed

    def add(self, request: Request) -> None:
        self._requests.append(request)
        self._capacity = 0

    def remove(self, request: Request) -> None:
        self._requests.remove(request)
        self._places.pop(request, None)
        self._capacity = 0
        if not self._places:
            self._table = None

    def buffers(self, requests: list[Request], room: int = 0) -> Buffers | None:
        """Of these rows, with room for this many more tokens. None if none of them needs any."""
        if not any(request.has_history for request in requests):
            return None
        everyone = self._requests
        unsent = max(len(request.unsent) for request in everyone)
        # Every row is sent as many tokens as the one with the most, some of them padding.
        needed = max(x.most_tokens + max(room, unsent - len(x.unsent), 1) for x in everyone)
        if self._table is None or needed > self._capacity:
            self._capacity = power_of_two(max(needed, _LEAST_CAPACITY))
            self._table = self._rebuilt()
        if unsent:
            token_ids = padded_ids([request.unsent for request in everyone])
            lengths = mx.array([[len(request.unsent)] for request in everyone])
            self._table = with_tokens(self._table, token_ids, lengths)
            for request in everyone:
                request.unsent = []
        if requests == everyone:
            return self._table
        places = self._places_of(requests)
        return Buffers._make(x[places] if x.size else x[: len(requests)] for x in self._table)

    def advance(self, requests: list[Request], buffers: Buffers, most_tokens: int) -> None:
        """Adopt these rows' buffers, to which the device has appended."""
        for request in requests:
            request.most_tokens += most_tokens
        if self._table is None or requests == self._requests:
            self._table = buffers
            return
        places = self._places_of(requests)
        for whole, part in zip(self._table[:3], buffers, strict=False):
            if whole.size:
                whole[places] = part

    def queue(self) -> None:
        """A lazy array could be used by this thread alone, and another may take the next step."""
        if self._table is not None:
            mx.async_eval(self._table)

    def _places_of(self, requests: Sequence[Request]) -> mx.array:
        return mx.array([self._places[request] for request in requests])

    def _rebuilt(self) -> Buffers:
        requests, capacity = self._requests, self._capacity
        output_width = capacity * any(r.sampling.penalizes_output for r in requests)
        ring_width = power_of_two(
            max(min(r.window, len(r.prompt_end) + capacity) for r in requests)
        )
        # Rows join at the end, so those that are in the table already come first.
        stayed = len(self._places)

        parts = []
        if (old := self._table) is not None:
            rows = self._places_of(requests[:stayed])
            lists = (
                _resized(old.generated, rows, output_width),
                _resized(old.recent, rows, ring_width),
            )
            parts.append((old.keys[rows], *lists))
        if joined := requests[stayed:]:
            keys = mx.pad(mx.stack([r.seed for r in joined])[:, None], [(0, 0), (0, 1)])
            recent = padded_ids([r.prompt_end for r in joined], ring_width)
            parts.append((keys, mx.full((len(joined), output_width), -1), recent))
        keys, generated, recent = (mx.concatenate(list(each)) for each in zip(*parts, strict=True))
        self._places = {request: place for place, request in enumerate(requests)}

        windows, slots = mx.array([[r.window or 1] for r in requests]), mx.arange(ring_width)
        filled = mx.array([[len(r.prompt_end)] for r in requests])
        turns = mx.where(slots < windows, (slots - filled) % windows, -1)
        return Buffers(keys, generated, recent, windows, turns)


with_tokens = traced(Buffers.with_tokens)


def _resized(lists: mx.array, rows: mx.array, width: int) -> mx.array:
    if not (shared := min(width, lists.shape[1])):
        return mx.full((len(rows), width), -1)
    return mx.pad(lists[rows, :shared], [(0, 0), (0, width - shared)], constant_values=-1)


def _joined(earlier: mx.array, pending: mx.array) -> mx.array:
    earlier = mx.broadcast_to(earlier, (*pending.shape[:2], earlier.shape[2]))
    joined = mx.concatenate([earlier, pending], axis=2)
    return joined.squeeze(1) if pending.shape[1] == 1 else joined

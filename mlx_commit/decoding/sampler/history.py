"""What a batch's rows have written, on the device: their random keys and their penalties' lists."""

import zlib
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import mlx.core as mx

from mlx_commit.backends.tracing import traced
from mlx_commit.contract.constants import INT32_MAX
from mlx_commit.decoding.device import padded_ids
from mlx_commit.decoding.protocols import TokenIds
from mlx_commit.decoding.sampler.by_row import power_of_two
from mlx_commit.decoding.settings import Sampling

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


@dataclass
class _Record:
    seed: mx.array
    window: int  # 0 without a repetition penalty
    prompt_end: TokenIds
    keeps_output: bool
    is_needed: bool
    most_tokens: int = 0  # an upper bound, since the device may know better
    unsent: list[int] = field(default_factory=list)


class History:
    """Keeps `Buffers` in step with rows that come, go and grow. It never waits for the device."""

    def __init__(self) -> None:
        self._records: dict[int, _Record] = {}
        self._buffers: Buffers | None = None
        self._places: dict[int, int] = {}  # where each row is in the buffers
        self._capacity = 0  # or 0 when the rows have changed

    def add(self, row: int, sampling: Sampling, prompt: TokenIds) -> None:
        if sampling.seed is None and not sampling.is_greedy:
            seed = mx.random.randint(0, INT32_MAX, dtype=mx.uint32)
            mx.async_eval(seed)  # A lazy array could be used by this thread alone.
        else:
            seed = mx.array(zlib.crc32(b"%d" % (sampling.seed or 0)), mx.uint32)
        window = min(sampling.repetition_window, INT32_MAX) if sampling.penalizes_recent else 0
        is_needed = bool(window) or sampling.penalizes_output or not sampling.is_greedy
        prompt_end = prompt[-window:] if window else ()
        self._records[row] = _Record(seed, window, prompt_end, sampling.penalizes_output, is_needed)
        self._capacity = 0

    def remove(self, row: int) -> None:
        del self._records[row]
        self._capacity = 0
        if not self._records:
            self._buffers, self._places = None, {}

    def append(self, row: int, token_ids: TokenIds) -> None:
        """Tokens that the host knows. Those of all rows go to the device together."""
        if (record := self._records[row]).is_needed:
            record.unsent += token_ids
            record.most_tokens += len(token_ids)

    def advance(self, buffers: Buffers, most_tokens: int) -> None:
        """Adopt buffers to which the device has appended."""
        self._buffers = buffers
        for record in self._records.values():
            record.most_tokens += most_tokens

    def queue(self) -> None:
        if self._buffers is not None:
            mx.async_eval(self._buffers)

    def buffers(self, room: int = 0) -> Buffers | None:
        """With room for this many more tokens. None if all rows are greedy and have no penalty."""
        records = self._records.values()
        if not any(record.is_needed for record in records):
            self._buffers, self._places = None, {}
            return None
        unsent = max(len(record.unsent) for record in records)
        needed = max(record.most_tokens for record in records) + max(room, unsent, 1)
        if self._buffers is None or needed > self._capacity:
            self._capacity = power_of_two(max(needed, _LEAST_CAPACITY))
            self._buffers = self._rebuilt()
        if unsent:
            token_ids = padded_ids([record.unsent for record in records])
            lengths = mx.array([[len(record.unsent)] for record in records])
            self._buffers = with_tokens(self._buffers, token_ids, lengths)
            for record in records:
                record.unsent = []
        return self._buffers

    def _rebuilt(self) -> Buffers:
        records, capacity = list(self._records.values()), self._capacity
        output_width = capacity if any(record.keeps_output for record in records) else 0
        ring_width = power_of_two(max(min(r.window, len(r.prompt_end) + capacity) for r in records))
        # Rows join at the end, so those that are in the buffers already come first.
        stayed = [self._places[row] for row in self._records if row in self._places]
        self._places = {row: place for place, row in enumerate(self._records)}

        parts = []
        if stayed and (old := self._buffers) is not None:
            rows = mx.array(stayed)
            lists = (
                _resized(old.generated, rows, output_width),
                _resized(old.recent, rows, ring_width),
            )
            parts.append((old.keys[rows], *lists))
        if joined := records[len(stayed) :]:
            keys = mx.pad(mx.stack([record.seed for record in joined])[:, None], [(0, 0), (0, 1)])
            recent = padded_ids([record.prompt_end for record in joined], ring_width)
            parts.append((keys, mx.full((len(joined), output_width), -1), recent))
        keys, generated, recent = (mx.concatenate(list(each)) for each in zip(*parts, strict=True))

        windows, slots = mx.array([[r.window or 1] for r in records]), mx.arange(ring_width)
        filled = mx.array([[len(record.prompt_end)] for record in records])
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

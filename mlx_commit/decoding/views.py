"""A row's tokens without a copy, so that a pass costs the same however long the context is."""

from collections.abc import Iterator, Sequence
from typing import Any, overload

import mlx.core as mx

from mlx_commit.decoding.protocols import TokenIds
from mlx_commit.decoding.rows import Row


class TokenView(Sequence[int]):
    """What `decode_tokens` passes in place of a tuple, if a model or drafter has `reads_views`.

    It holds the prompt, the tokens committed so far, and a tail. The tail is a draft, or one token
    that the device may still be working on: use `last` to take that without waiting for it.
    Slices are tuples.
    """

    def __init__(self, row: Row, tail: TokenIds | mx.array, notes: dict[Any, Any]) -> None:
        self._prompt, self._generated, self._count = row.prompt, row.generated, len(row.generated)
        self._tail = tail
        self.notes = notes
        """One dict for the whole decode, in which a reader may keep what it has worked out."""

    def follows(self, earlier: Sequence[int]) -> bool:
        """Whether `earlier` is from the same decode.

        A model has then seen all but the last `count` tokens, in the call before this one.
        """
        return isinstance(earlier, TokenView) and earlier.notes is self.notes

    def last(self, count: int) -> mx.array:
        """The last `count` tokens as an int32 array."""
        if not isinstance(self._tail, mx.array):
            return mx.array(self[-count:], mx.int32)
        if count == 1:
            return self._tail
        return mx.concatenate([mx.array(self[-count:-1], mx.int32), self._tail])

    def __len__(self) -> int:
        return len(self._prompt) + self._count + len(self._tail)

    def __iter__(self) -> Iterator[int]:
        return iter(self[:])

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> TokenIds: ...
    def __getitem__(self, index: int | slice) -> int | TokenIds:
        span = range(len(self))[index]
        if isinstance(span, int):
            return self[span : span + 1][0]
        if span.step != 1:
            return self[:][index]
        start, end = (max(place - len(self._prompt), 0) for place in (span.start, span.stop))
        after = self._generated[start : min(end, self._count)]
        if end > self._count:
            tail: Any = self._tail.tolist() if isinstance(self._tail, mx.array) else self._tail
            after += tail[max(start - self._count, 0) : end - self._count]
        return self._prompt[span.start : span.stop] + tuple(after)

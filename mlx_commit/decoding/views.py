"""A row's tokens without a copy, so that a pass costs the same however long the context is."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

import mlx.core as mx

from mlx_commit.decoding.protocols import BlockRow, CanvasRow, TokenIds


class TokenView(Sequence[int]):
    """What a loop passes in place of a tuple, if a model or drafter has `reads_views`.

    It holds the prompt, the first `count` tokens of a list that only grows, and a tail. The tail
    may be tokens that the device is still working on: use `last` to take them without waiting.
    Slices are tuples.
    """

    def __init__(
        self,
        prompt: TokenIds,
        generated: list[int],
        count: int,
        tail: TokenIds | mx.array = (),
        notes: dict[Any, Any] | None = None,
        guessed: int = 0,
    ) -> None:
        self._prompt, self._generated, self._count, self._tail = prompt, generated, count, tail
        self.notes = {} if notes is None else notes
        """One dict for the whole decode, in which a reader may keep what it has worked out."""
        self.guessed = guessed
        """How many of the last tokens are a draft, and may yet be taken back."""

    def follows(self, earlier: Sequence[int]) -> bool:
        """Whether `earlier` is from the same `decode_tokens`.

        A model has then seen all but the last `count` tokens, in the call before this one.
        """
        return isinstance(earlier, TokenView) and earlier.notes is self.notes

    def last(self, count: int) -> mx.array:
        """The last `count` tokens as an int32 array."""
        if not isinstance(self._tail, mx.array):
            return mx.array(self[-count:], mx.int32)
        unread = len(self._tail)
        if count <= unread:
            return self._tail if count == unread else self._tail[-count:]
        return mx.concatenate([mx.array(self[-count:-unread], mx.int32), self._tail])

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


def reads_views(reader: object) -> bool:
    return bool(getattr(reader, "reads_views", False))


def as_read_by(reader: object, view: TokenView) -> Any:
    return view if reads_views(reader) else view[:]


class _Deferring(tuple[Any, ...]):
    """A model's row that reads like a plain one, but holds a function in place of its context.

    A tuple cannot grow, so each new context is a whole copy. This makes it only when it is read.
    """

    @property
    def context(self) -> TokenIds:
        context: TokenIds | Callable[[], TokenIds] = super().__getitem__(1)
        return context() if callable(context) else context

    def __iter__(self) -> Iterator[Any]:
        row, _, *others = super().__iter__()
        return iter((row, self.context, *others))

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def __eq__(self, other: object) -> bool:
        return tuple(self) == other

    def __ne__(self, other: object) -> bool:
        return tuple(self) != other

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}{tuple(self)}"


class DeferredCanvasRow(_Deferring, CanvasRow):
    pass


class DeferredBlockRow(_Deferring, BlockRow):
    pass

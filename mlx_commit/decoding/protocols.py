"""What the loops ask of a model. Each protocol is one call, so a function will do."""

from typing import NamedTuple, Protocol

import mlx.core as mx

TokenIds = tuple[int, ...]


class CausalModel(Protocol):
    def __call__(self, token_ids: TokenIds, count: int, /) -> mx.array:
        """Logits `[count, vocab]` for the token after each of the last `count` tokens.

        `token_ids` is the whole sequence. A model with a KV cache keeps the part that the last
        call shares with this one, and trims the rest.
        """


class MaskedModel(Protocol):
    def __call__(self, token_ids: TokenIds, positions: tuple[int, ...], /) -> mx.array:
        """Logits `[len(positions), vocab]` for the tokens at `positions`."""


class CanvasRow(NamedTuple):
    """One unfinished row of a batch, as a canvas model sees it."""

    row: int
    """The row's place among the prompts."""
    context: TokenIds
    """The prompt and all that has been committed. It only ever grows."""
    canvas: TokenIds
    """The guesses for the positions after the context."""
    remaining: int
    """How many more tokens the row may commit. Logits past that are ignored."""


class CanvasModel(Protocol):
    def __call__(
        self, rows: tuple[CanvasRow, ...], state: mx.array | None, /
    ) -> tuple[mx.array, mx.array | None]:
        """Logits `[len(rows), width, vocab]`, and any per-position state `[len(rows), width, ...]`.

        The state comes back in the next call, shifted with each row's canvas and with zeros
        behind. It is `None` in the first call.
        """


class Drafter(Protocol):
    def __call__(self, token_ids: TokenIds, /) -> TokenIds:
        """A guess, possibly empty, at the tokens that follow."""

"""What the loops ask of a model. Each protocol is one call, so a function will do."""

from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import mlx.core as mx

from mlx_commit import TokenStats

TokenIds = tuple[int, ...]


class CausalModel(Protocol):
    def __call__(self, token_ids: TokenIds, count: int, /) -> mx.array:
        """Logits `[count, vocab]` for the token after each of the last `count` tokens.

        `token_ids` is the whole sequence. A model with a KV cache keeps the part that the last
        call shares with this one, and trims the rest. It may also have these members:

        - `rewind(length)` is called after a draft, when only the first `length` tokens stay.
        - `rereads` is true if that takes another pass over the kept part of the draft.
        - `trim_limit` is the longest sequence that a draft may reach.
        - `module` holds the weights, so that models which share them share their measured costs.
        """


def rewind(model: CausalModel, length: int) -> None:
    if take_back := getattr(model, "rewind", None):
        take_back(length)


class MaskedModel(Protocol):
    def __call__(self, token_ids: TokenIds, positions: tuple[int, ...], /) -> mx.array:
        """Logits `[len(positions), vocab]` for the tokens at `positions`."""


class CanvasRow(NamedTuple):
    """One unfinished row of a batch, as a canvas model sees it."""

    row: int
    """The row's number: its place among the prompts, or what `admit` returned."""
    context: TokenIds
    """The prompt and all that has been committed. It only ever grows."""
    canvas: TokenIds
    """The guesses for the positions after the context."""
    remaining: int
    """How many more tokens the row may commit. Logits past that are ignored."""


class CanvasModel(Protocol):
    def __call__(self, rows: tuple[CanvasRow, ...], state: Any, /) -> tuple[mx.array, Any]:
        """Logits `[len(rows), width, vocab]`, and a state: None, an array or a tree of arrays.

        The state comes back in the next call, with each `[len(rows), width, ...]` array shifted
        along with its row's canvas, as `Canvas.state_fill` says. It is `None` in the first call.
        """


class LastStep(NamedTuple):
    """What the previous step found, for the rows of this one."""

    stats: TokenStats
    """Each field `[batch, width]`, shifted with the canvas. New positions have id -1, and zeros."""
    lengths: mx.array
    """How many tokens each row committed. A row that has just joined has the canvas's width."""
    idle_steps: mx.array
    """For how many steps each row has accepted nothing."""


class FeedbackModel(Protocol):
    def __call__(
        self, rows: tuple[CanvasRow, ...], state: Any, last: LastStep | None, /
    ) -> tuple[mx.array, Any]:
        """A `CanvasModel` for a canvas with `feedback=True`. `last` is None in the first call."""


class BlockRow(NamedTuple):
    """One unfinished row of a batch, as a block model sees it."""

    row: int
    """The row's number: its place among the prompts, or what `admit` returned."""
    context: TokenIds
    """The prompt and the finished blocks. It only ever grows."""
    block: TokenIds
    """The block under way: accepted tokens, and masks or noise."""
    positions: tuple[int, ...]
    """The offsets into `block` whose logits are wanted."""
    remaining: int
    """How many tokens the row may have after `context`, this block's included."""
    step: int
    """The steps that this block has had so far."""
    temperature: float
    """The schedule's temperature for this step. The loop applies it to the logits."""


class BlockModel(Protocol):
    def __call__(self, rows: tuple[BlockRow, ...], /) -> mx.array:
        """Logits `[len(rows), n, vocab]` at each row's `positions`, padded to the most, `n`."""


class Drafter(Protocol):
    def __call__(self, token_ids: TokenIds, /) -> TokenIds:
        """A guess, possibly empty, at the tokens that follow."""


@runtime_checkable
class Grammar(Protocol):
    """A parser that says which tokens may come next. llguidance's `LLMatcher` is one."""

    def deep_copy(self) -> Self:
        """A parser in the same state, which advances on its own."""

    def compute_bitmask(self) -> bytes:
        """The tokens that may come next, with token `i` at bit `i % 8` of byte `i // 8`."""

    def consume_token(self, token: int, /) -> bool:
        """Advance by a token that the mask allows."""

    def is_stopped(self) -> bool:
        """Whether the text is complete, so that nothing but an end token can follow."""

    def get_error(self) -> str:
        """Why the parser cannot go on, or an empty string."""

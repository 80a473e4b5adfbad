"""Masked and causal models on the rolling canvas, and masked ones in blocks."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from mlx_commit import JUMP_FAILURE_BUDGET, CommitPolicy
from mlx_commit.decoding.checks import check_logits, checked_ids, require_function, require_type
from mlx_commit.decoding.loops.canvas import Canvas, Rolling, RollingRow, decode_canvas
from mlx_commit.decoding.loops.decision import Commit
from mlx_commit.decoding.loops.rows import RowSettings
from mlx_commit.decoding.loops.stepping import Decoding
from mlx_commit.decoding.protocols import (
    BlockModel,
    BlockRow,
    CanvasModel,
    CanvasRow,
    CausalModel,
    MaskedModel,
    TokenIds,
)
from mlx_commit.decoding.results import Step
from mlx_commit.decoding.sampler.guesses import Guesses
from mlx_commit.decoding.settings import GREEDY, Sampling, Stopping
from mlx_commit.ops.arguments import integer

FILL_WIDTH = 32
CAUSAL_WIDTH = 4


def decode_masks(
    model: MaskedModel,
    token_ids: Sequence[int],
    mask_id: int,
    *,
    commit: Commit | None = None,
    sampling: Sampling = GREEDY,
    width: int = FILL_WIDTH,
) -> Decoding:
    """Fill every `mask_id` in `token_ids`, with the next `width` holes as the canvas.

    The result has one token per hole, in order. Every pass fills at least one hole, so none is
    repeated on the same input. `width=1` fills one hole at a time from the left.

    A jump never fills two holes that touch, since neither guess would know of the other, unless
    the policy's `jump_failure_budget` is above its default.
    """
    require_function("model", model)
    require_type("sampling", sampling, Sampling)
    token_ids = checked_ids("token_ids", token_ids)
    holes = tuple(position for position, token in enumerate(token_ids) if token == mask_id)
    if not holes:
        raise ValueError(f"there is nothing to fill: no token is the mask id {mask_id!r}")
    canvas = Canvas(min(integer("decode_masks", "width", width, 1), len(holes)), mask_id=mask_id)

    text = _Text(token_ids, holes)

    def over_holes(rows: tuple[CanvasRow, ...], _: None) -> tuple[mx.array, None]:
        (row,) = rows
        positions = holes[len(row.context) :][: canvas.width]
        logits = model(text.filled(row.context + row.canvas), positions)
        return _as_batch(logits, len(positions)), None

    if isinstance(commit, CommitPolicy):
        commit = dataclasses.replace(commit, stop_token_ids=())
    return Decoding(
        _Filling(over_holes, canvas, text), [()], Stopping(len(holes)), sampling, commit
    )


class _Text(NamedTuple):
    token_ids: TokenIds
    holes: tuple[int, ...]

    def filled(self, fills: Sequence[int]) -> TokenIds:
        text = list(self.token_ids)
        for position, token in zip(self.holes, fills, strict=False):
            text[position] = token
        return tuple(text)


class _FillingRow(RollingRow):
    text: _Text

    def shown(self, tail: TokenIds, count: int | None = None) -> Sequence[int]:
        return self.text.filled((*self.generated, *tail))

    def follow_policy(self, guesses: Guesses, length: int, jumped: bool) -> Step:
        if jumped and self.policy.jump_failure_budget <= JUMP_FAILURE_BUDGET:
            holes = self.text.holes[len(self.generated) :]
            length = next((i for i in range(1, length) if holes[i] == holes[i - 1] + 1), length)
        return super().follow_policy(guesses, length, jumped)


class _Filling(Rolling):
    def __init__(self, model: CanvasModel, canvas: Canvas, text: _Text) -> None:
        super().__init__(model, canvas)
        self._text = text

    def new_row(self, index: int, settings: RowSettings) -> RollingRow:
        row = _FillingRow(index, settings, self.canvas)
        row.text = self._text
        return row


def decode_causal_canvas(
    model: CausalModel,
    prompt: Sequence[int],
    stopping: Stopping,
    vocab_size: int,
    *,
    commit: Commit | None = None,
    sampling: Sampling = GREEDY,
    width: int = CAUSAL_WIDTH,
) -> Decoding:
    """Continue `prompt` by Jacobi iteration, with the policy or rule as a further limit.

    Greedy tokens are those of `decode_tokens`, whose drafts usually need fewer passes. Sampled
    ones have the same distribution.
    """
    require_function("model", model)
    if not checked_ids("a prompt", prompt):
        raise ValueError("the prompt is empty; a causal model needs at least one start token")
    limit = require_type("stopping", stopping, Stopping).max_tokens
    width = min(integer("decode_causal_canvas", "width", width, 1), limit)
    canvas = Canvas(width, vocab_size=vocab_size, causal=True)

    def over_guesses(rows: tuple[CanvasRow, ...], _: None) -> tuple[mx.array, None]:
        (row,) = rows
        count = min(width, row.remaining)
        return _as_batch(model(row.context + row.canvas[: count - 1], count), count), None

    return decode_canvas(over_guesses, [prompt], canvas, stopping, commit=commit, sampling=sampling)


def masked_block_model(model: MaskedModel, *, later_mask_id: int | None = None) -> BlockModel:
    """A masked model as a block model, called once for each row.

    It sees the context and the block. With `later_mask_id` it also sees that mask at every later
    position up to the token limit, as LLaDA and Dream expect.
    """
    require_function("model", model)

    def row_logits(row: BlockRow) -> mx.array:
        later = () if later_mask_id is None else (later_mask_id,) * (row.remaining - len(row.block))
        positions = tuple(len(row.context) + offset for offset in row.positions)
        return _as_batch(model(row.context + row.block + later, positions), len(positions))

    return lambda rows: join_rows([row_logits(row) for row in rows])


def join_rows(rows: Sequence[mx.array]) -> mx.array:
    """Logits `[1, n, vocab]` of each row as one batch, padded to the largest `n`."""
    if len(rows) == 1:
        return rows[0]
    width = max(row.shape[1] for row in rows)
    return mx.concatenate(
        [
            row
            if row.shape[1] == width
            else mx.pad(row, [(0, 0), (0, width - row.shape[1]), (0, 0)])
            for row in rows
        ]
    )


def _as_batch(logits: mx.array, count: int) -> mx.array:
    check_logits(logits, count)
    return logits[None]

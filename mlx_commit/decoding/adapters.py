"""Masked and causal models on the rolling canvas."""

import dataclasses
from collections.abc import Sequence

import mlx.core as mx

from mlx_commit import CommitPolicy
from mlx_commit.decoding.canvas import Canvas, Commit, decode_canvas
from mlx_commit.decoding.protocols import CanvasRow, CausalModel, MaskedModel
from mlx_commit.decoding.results import Decoding
from mlx_commit.decoding.rows import check_logits
from mlx_commit.decoding.settings import GREEDY, Sampling, Stopping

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
    """
    holes = tuple(position for position, token in enumerate(token_ids) if token == mask_id)
    if not holes:
        raise ValueError(f"there is nothing to fill: no token is the mask id {mask_id}")
    canvas = Canvas(min(width, len(holes)), mask_id=mask_id)

    def over_holes(rows: tuple[CanvasRow, ...], _: mx.array | None) -> tuple[mx.array, None]:
        (row,) = rows
        text = list(token_ids)
        for position, token in zip(holes, row.context + row.canvas, strict=False):
            text[position] = token
        positions = holes[len(row.context) :][: canvas.width]
        return _as_canvas(model(tuple(text), positions), len(positions), canvas), None

    stopping = Stopping(len(holes), max_repeats=None)
    if isinstance(commit, CommitPolicy):
        commit = dataclasses.replace(commit, stop_token_ids=())
    sampling = dataclasses.replace(
        sampling, suppress_ids=tuple(sorted({mask_id, *sampling.suppress_ids}))
    )
    return decode_canvas(over_holes, [()], canvas, stopping, commit=commit, sampling=sampling)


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

    Greedy tokens are those of `decode_tokens`, whose drafts usually need fewer passes.
    """
    if len(prompt) == 0:
        raise ValueError("the prompt is empty; a causal model needs at least one start token")
    canvas = Canvas(width, vocab_size=vocab_size, causal=True)

    def over_guesses(rows: tuple[CanvasRow, ...], _: mx.array | None) -> tuple[mx.array, None]:
        (row,) = rows
        count = min(width, row.remaining)
        return _as_canvas(model(row.context + row.canvas[: count - 1], count), count, canvas), None

    return decode_canvas(over_guesses, [prompt], canvas, stopping, commit=commit, sampling=sampling)


def _as_canvas(logits: mx.array, count: int, canvas: Canvas) -> mx.array:
    """`[count, vocab]` as `[1, width, vocab]`. The padding lies past the row's end."""
    check_logits(logits, count)
    if count < canvas.width:
        logits = mx.pad(logits, [(0, canvas.width - count), (0, 0)])
    return logits[None]

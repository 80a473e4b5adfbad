"""One sampler for an engine's whole batch of requests, in launches that do not grow with it."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlx_commit import SampledTokens, VerifiedDrafts, sample_tokens, verify_drafts
from mlx_commit.backends.tracing import traced
from mlx_commit.decoding.checks import check_logits, checked_ids, require_type
from mlx_commit.decoding.sampler.batch import Batch
from mlx_commit.decoding.sampler.core import SamplerCore
from mlx_commit.decoding.sampler.history import Buffers, with_tokens
from mlx_commit.decoding.sampler.requests import Request
from mlx_commit.decoding.settings import GREEDY, Sampling
from mlx_commit.ops.arguments import all_integers, by_row, describe, integer, stop_ids_by_row
from mlx_commit.ops.distribution import Distribution
from mlx_commit.ops.drawing import checked_keys
from mlx_commit.ops.options import checked_options
from mlx_commit.ops.sampling import sampled


class BatchSampler(SamplerCore):
    """Keeps each row's settings, history, randomness and grammar, and draws for many rows at once.

    In each call, `rows` names the rows that the logits belong to, by default all in the order of
    `self.rows`. `allowed` has bitmasks for that call, which hold together with the rows' grammars.
    A row's tokens do not depend on its batch. Without a grammar, nothing waits for the device.
    Threads may take turns.
    """

    def __init__(self) -> None:
        super().__init__()

    def add(
        self,
        sampling: Sampling = GREEDY,
        prompt_ids: Sequence[int] = (),
        *,
        stop_token_ids: Sequence[int] = (),
    ) -> int:
        """Add a row after the others. Returns its number, which is never used again.

        Under a grammar, `stop_token_ids` are allowed just where the text may end. An id past the
        vocabulary is refused if that is known from earlier logits, and else becomes a `problem`.
        """
        self._check_softcap(require_type("sampling", sampling, Sampling))
        prompt = checked_ids("prompt_ids", prompt_ids)
        stop_ids = checked_ids("stop_token_ids", stop_token_ids, lowest=-1)
        return self._add(Request(sampling, prompt, stop_ids, self._vocab))

    def __call__(
        self, logits: mx.array, *, rows: Sequence[int] | None = None, allowed: Any = None
    ) -> SampledTokens:
        """Draw a token for each row from logits `[len(rows), vocab]`, and append it.

        The alternatives are as many as any of these rows asks for. A row that can draw nothing
        gets -1.
        """
        rows = self._checked_rows(rows)
        check_logits(logits, len(rows))
        if not rows:
            return sample_tokens(logits, temperature=0)
        allowed = _checked_masks(allowed, logits.shape)
        self._know_vocab(logits)
        top = max(self._requests[row].sampling.top_logprobs for row in rows)

        def step(batch: Batch, logits: mx.array, allowed: mx.array | None) -> SampledTokens:
            options = batch.options(logits.shape[-1], allowed=allowed)
            drawn, buffers = _draw(
                logits, options, batch.buffers(room=1), top, batch.is_under_top_k
            )
            batch.advance(buffers, drawn.ids, None)
            return drawn

        return self._run(rows, step, logits, allowed)

    def draft(
        self,
        draft_logits: mx.array,
        earlier: mx.array | None = None,
        *,
        rows: Sequence[int] | None = None,
        allowed: Any = None,
    ) -> mx.array:
        """Draw each row's next draft from a drafter's logits `[len(rows), vocab]`, for `verify`.

        `earlier`, `[len(rows), n]`, has the drafts of this round so far. Nothing is appended.
        """
        rows = self._checked_rows(rows)
        check_logits(draft_logits, len(rows))
        if not rows:
            return mx.zeros(0, mx.int32)
        earlier = None if earlier is None else _checked_drafts("earlier", earlier, len(rows))
        allowed = _checked_masks(allowed, (len(rows), 1, draft_logits.shape[-1]))
        return self._run(rows, Batch.draft, draft_logits, earlier, allowed)

    def verify(
        self,
        target_logits: mx.array,
        draft_ids: mx.array,
        draft_logits: mx.array | None = None,
        *,
        stop_token_ids: Sequence[int] | mx.array = (),
        max_length: int | mx.array | None = None,
        rows: Sequence[int] | None = None,
        allowed: Any = None,
    ) -> VerifiedDrafts:
        """`verify_drafts` by blocks, under each row's options at every position, and append that.

        With `draft_logits`, the drafts must have been drawn under the same options and masks, as
        `draft` does. Without them, the tokens are those that calling the sampler would give.
        """
        rows = self._checked_rows(rows)
        draft_ids = _checked_drafts("draft_ids", draft_ids, len(rows))
        count = draft_ids.shape[1] + 1
        check_logits(target_logits, len(rows), count)
        if draft_logits is not None:
            check_logits(draft_logits, len(rows), count - 1, who="drafter")
        if not rows:
            return verify_drafts(target_logits, draft_ids, temperature=0)
        allowed = _checked_masks(allowed, target_logits.shape)
        ends = _checked_ends(stop_token_ids, max_length, len(rows), count)
        self._know_vocab(target_logits)

        def step(batch: Batch, stops: Any, lengths: Any, *arrays: Any) -> VerifiedDrafts:
            verified = batch.verify(*arrays, stop_token_ids=stops, max_length=lengths)
            if (buffers := batch.buffers(room=count)) is not None:
                buffers = with_tokens(buffers, verified.token_ids, verified.lengths[:, None])
            batch.advance(buffers, *verified)
            return verified

        return self._run(rows, step, *ends, target_logits, draft_ids, draft_logits, allowed)

    def _checked_rows(self, rows: Sequence[int] | None) -> tuple[int, ...]:
        if rows is None:
            return tuple(self._requests)
        try:
            named = checked_ids("rows", rows)
        except ValueError:
            raise ValueError(f"rows must be a list of the rows' numbers, not {rows!r}") from None
        if len({self._request(row) for row in named}) < len(named):
            raise ValueError(f"rows names row {max(named, key=named.count)} more than once")
        return named


@traced
def _draw(
    logits: mx.array, options: dict[str, Any], buffers: Buffers | None, top: int, under_top_k: bool
) -> tuple[SampledTokens, Buffers | None]:
    lists, key = ({}, None) if buffers is None else (buffers.lists(), buffers.keys)
    source = Distribution.of("BatchSampler", logits, options | lists, None)
    source = source.under_top_k() if under_top_k else source
    drawn = sampled(source.ready(), checked_keys("BatchSampler", source, key), top)
    return drawn, None if buffers is None else buffers.with_token(drawn.ids[:, None])


def _checked_drafts(name: str, ids: mx.array, rows: int) -> mx.array:
    is_table = isinstance(ids, mx.array) and ids.ndim == 2 and len(ids) == rows
    if not is_table or (ids.size and not all_integers(ids)):
        raise ValueError(f"{name} must be an mx.array of integers [{rows}, n], not {describe(ids)}")
    return ids.astype(mx.int32)


def _checked_masks(allowed: Any, shape: tuple[int, ...]) -> mx.array | None:
    """For logits of this shape: `[rows, words]`, or `[rows, n, words]` for several positions."""
    if allowed is None:
        return None
    words = checked_options("BatchSampler", {"allowed": allowed}, shape, None, False)[1]["allowed"]
    words = words if words.ndim == 3 else words[:, None]
    words = mx.broadcast_to(words, (*shape[:-1], 1)[:2] + words.shape[2:])
    return words.squeeze(1) if words.shape[1] == 1 else words


def _checked_ends(stop_ids: Any, max_length: Any, rows: int, count: int) -> tuple[Any, Any]:
    """Each has an entry for each row, unless it is off."""
    stops = stop_ids_by_row("verify", stop_ids, rows, None)
    if isinstance(max_length, mx.array):
        max_length = by_row("verify", "max_length", max_length, rows, None, integers=True)
    elif max_length is not None:
        max_length = mx.array(min(integer("verify", "max_length", max_length, 0), count))
    return (
        () if stops is None else mx.broadcast_to(stops, (rows, stops.shape[1])),
        None if max_length is None else mx.broadcast_to(max_length, (rows,)),
    )

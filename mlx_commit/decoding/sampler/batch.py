"""Some of a sampler's rows, in one order: their options at each position, and what they draw."""

from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from mlx_commit import DraftMatch, Proposal, VerifiedDrafts, sample_tokens, verify_drafts
from mlx_commit.decoding.sampler.by_row import options_by_row
from mlx_commit.decoding.sampler.history import Buffers, History
from mlx_commit.decoding.sampler.parsers import bitmasks
from mlx_commit.decoding.sampler.requests import Request

# Draws at one place must be independent, so each adds its own multiple of this to the seed.
_STREAM_STRIDE = 0x9E3779B9
_VERIFYING, _DRAFTING = -1, -2  # Attempts count up from 0, and later drafts down.


class Batch:
    """It is made anew for other rows, or for another size of vocabulary."""

    def __init__(
        self, requests: list[Request], history: History, mask_id: int | None, vocab: int
    ) -> None:
        self.requests, self.history = requests, history
        self.samplings = [request.sampling for request in requests]
        self.has_penalties = any(x.penalizes_recent or x.penalizes_output for x in self.samplings)
        self._has_grammars = any(each.grammar is not None for each in self.samplings)
        self._misfits = {request for request in requests if request.misfit(vocab)}
        self._mask_id = mask_id

    def buffers(self, room: int = 0) -> Buffers | None:
        return self.history.buffers(self.requests, room)

    def options(
        self,
        vocab: int,
        after: mx.array | None = None,
        count: int = 1,
        allowed: mx.array | None = None,
    ) -> dict[str, Any]:
        """All but the history's options, for the last `count` places up to the one after `after`.

        `after`, `[rows, n]`, has tokens that are taken to follow the output. What differs by
        position is `[rows, count, ...]`.
        """
        if self._has_grammars or self._misfits:
            drafts: Any = [()] * len(self.requests) if after is None else after.tolist()
            masks = [
                mask
                for request, ids in zip(self.requests, drafts, strict=True)
                for mask in self._masks(request, ids)[-count:]
            ]
            own = bitmasks(masks, vocab)
            own = own if count == 1 else mx.unflatten(own, 0, (-1, count))
            if allowed is not None:
                words = min(own.shape[-1], allowed.shape[-1])
                own = own[..., :words] & allowed[..., :words]
            allowed = own
        return self._settings | ({} if allowed is None else {"allowed": allowed})

    def all_options(
        self, vocab: int, after: mx.array | None, count: int, allowed: mx.array | None = None
    ) -> dict[str, Any]:
        """`options`, with the keys and the penalties' lists of those places."""
        options, buffers = self.options(vocab, after, count, allowed), self.buffers()
        if buffers is None:
            return options
        if after is None or not after.size:
            return options | buffers.lists() | {"key": buffers.keys}
        seen = range(after.shape[1] + 1)[-count:]
        options |= buffers.lists(preceding(after, seen)) if self.has_penalties else {}
        return options | {
            "key": buffers.keys[:, None] + mx.array([[0, n] for n in seen], mx.uint32)
        }

    def keys(self, streams: Sequence[int]) -> mx.array | None:
        if (buffers := self.buffers()) is None:
            return None
        offsets = [[n * _STREAM_STRIDE % 2**32, 0] for n in streams]
        return buffers.keys + mx.array(offsets, mx.uint32) if any(streams) else buffers.keys

    def draft(
        self, logits: mx.array, earlier: mx.array | None, allowed: mx.array | None = None
    ) -> mx.array:
        options = by_position(self.all_options(logits.shape[-1], earlier, 1, allowed), 1)
        options["key"] = self.keys([_DRAFTING - (0 if earlier is None else earlier.shape[1])])
        return sample_tokens(logits, processed=True, **options).ids

    def verify(
        self,
        logits: mx.array,
        draft_ids: mx.array,
        draft_logits: mx.array | None,
        allowed: mx.array | None = None,
        **ends: Any,
    ) -> VerifiedDrafts:
        """By blocks. Without `draft_logits`, the tokens are those that plain steps would draw."""
        rows, count, vocab = logits.shape
        if draft_logits is None:
            options = by_position(self.all_options(vocab, draft_ids, count, allowed), count)
            drawn = sample_tokens(logits.flatten(0, 1), **options)
            return matched(drawn.ids.reshape(rows, count), draft_ids, **ends)
        # The masks must reach every token that the drafter could draw.
        options = self.all_options(max(vocab, draft_logits.shape[-1]), draft_ids, count, allowed)
        options |= ends | {"key": self.keys([_VERIFYING]), "method": "block"}
        return verify_drafts(logits, draft_ids, draft_logits, **options)

    def advance(self, buffers: Buffers | None, ids: mx.array, lengths: mx.array | None) -> None:
        """Note that the device has appended `ids`, or the first `lengths` of each row's."""
        if buffers is not None:
            self.history.advance(self.requests, buffers, ids.size // len(ids))
        if not self._has_grammars:
            return
        mx.async_eval(ids, lengths)

        @cache
        def written() -> Any:
            rows: Any = ids.tolist()
            if lengths is None:
                return [[token] for token in rows]
            counts: Any = lengths.tolist()
            return [row[:count] for row, count in zip(rows, counts, strict=True)]

        for place, request in enumerate(self.requests):
            if request.sampling.grammar is not None:
                request.unread = partial(lambda place: written()[place], place)

    @cached_property
    def is_under_top_k(self) -> bool:
        """Whether some rows have a top_p, and each of them has a top_k too."""
        nuclei = [x for x in self.samplings if not x.is_greedy and (x.top_p or 1) < 1]
        return bool(nuclei) and all(x.top_k for x in nuclei)

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return options_by_row(self.requests, self._mask_id)

    def _masks(self, request: Request, drafts: Sequence[int]) -> Sequence[bytes | None]:
        """What a row may draw before each draft, and after the last. None is anything."""
        if request in self._misfits:
            return [b""] * (len(drafts) + 1)
        parser = request.parser
        return parser.masks_after(drafts) if parser else [None] * (len(drafts) + 1)


def matched(token_ids: mx.array, draft_ids: mx.array, **ends: Any) -> VerifiedDrafts:
    """Keep drafts while the target drew them too, and one token more, up to an id of -1."""
    drafts = mx.pad(draft_ids, [(0, 0), (0, 1)], constant_values=-1)
    is_drawn = mx.cummin(token_ids, axis=1) >= 0
    kept = DraftMatch(**ends)(Proposal(token_ids, draft_ids=drafts), is_drawn)
    return VerifiedDrafts(token_ids, kept.sum(axis=1))


def preceding(token_ids: mx.array, counts: Sequence[int]) -> mx.array:
    """For each of `counts`, a list with that many of a row's first `token_ids`."""
    is_seen = mx.arange(token_ids.shape[1]) < mx.array(list(counts))[:, None]
    return mx.where(is_seen, token_ids[:, None], -1)


def by_position(options: dict[str, Any], count: int) -> dict[str, Any]:
    """The options for logits in which each of a row's `count` positions is a row of its own."""

    def spread(value: Any) -> Any:
        if not isinstance(value, mx.array):
            return value
        if value.ndim == 3:
            return value.flatten(0, 1)
        return value if len(value) == 1 or count == 1 else mx.repeat(value, count, axis=0)

    spread_options: dict[str, Any] = tree_map(spread, options)
    return spread_options

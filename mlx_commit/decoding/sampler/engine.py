"""One sampler for a whole batch of requests, in launches that do not grow with it."""

import itertools
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from mlx_commit import (
    DraftMatch,
    Proposal,
    SampledTokens,
    VerifiedDrafts,
    sample_tokens,
    verify_drafts,
)
from mlx_commit.backends.tracing import traced
from mlx_commit.contract.constants import INT32_MAX
from mlx_commit.decoding.checks import check_logits, checked_ids, require_type
from mlx_commit.decoding.sampler.batch import Batch, misfit
from mlx_commit.decoding.sampler.by_row import temperatures
from mlx_commit.decoding.sampler.guesses import Draws
from mlx_commit.decoding.sampler.history import Buffers, History, with_tokens
from mlx_commit.decoding.sampler.parsers import Parser
from mlx_commit.decoding.settings import GREEDY, Sampling
from mlx_commit.ops.arguments import all_integers, describe, integer

_WORD_BYTES = 4
_ALL_ALLOWED = 2**32 - 1
# Draws at one place must be independent, so each adds its own multiple of this to the seed.
_STREAM_STRIDE = 0x9E3779B9
_VERIFYING, _DRAFTING = -1, -2  # Attempts count up from 0, and later drafts down.


class BatchSampler:
    """Keeps each row's settings, history, randomness and grammar, and draws for all rows at once.

    A row's tokens do not depend on its batch. Without a grammar, nothing waits for the device.
    `mask_id` is a token that no row may draw.
    """

    def __init__(self, *, mask_id: int | None = None) -> None:
        self._mask_id = None if mask_id is None else integer("BatchSampler", "mask_id", mask_id, 0)
        self._numbers = itertools.count()
        self._samplings: dict[int, Sampling] = {}
        self._parsers: dict[int, Parser] = {}
        self._history = History()
        self._known: Batch | None = None
        self._softcap: float | None = None
        self._vocab = INT32_MAX  # until logits have come
        # Rows, tokens and lengths that the device has appended, and the parsers have yet to see.
        self._unread: tuple[tuple[int, ...], mx.array, mx.array | None] | None = None

    @property
    def rows(self) -> list[int]:
        """The rows' numbers, in the order in which their logits are expected."""
        return list(self._samplings)

    @property
    def has_penalties(self) -> bool:
        return self._batch.has_penalties

    def add(
        self, sampling: Sampling = GREEDY, prompt_ids: Sequence[int] = (), *, strict: bool = True
    ) -> int:
        """Add a row after the others. Returns its number, which is never used again.

        An id past the vocabulary is refused if that is known from earlier logits, and `strict` is
        set. Otherwise it becomes the row's `problem`.
        """
        require_type("sampling", sampling, Sampling)
        if strict and (problem := misfit(sampling, self._vocab)):
            raise ValueError(problem)
        prompt = checked_ids("prompt_ids", prompt_ids)
        if self._samplings and sampling.softcap != self._softcap:
            raise ValueError(
                "softcap belongs to the model, and must be the same in every row: "
                f"{self._softcap}, not {sampling.softcap}"
            )
        parser = None if sampling.grammar is None else Parser(sampling.grammar)
        if parser and parser.problem:
            raise ValueError(parser.problem)
        row = next(self._numbers)
        self._samplings[row], self._softcap, self._known = sampling, sampling.softcap, None
        self._history.add(row, sampling, prompt)
        if parser:
            self._parsers[row] = parser
        return row

    def remove(self, row: int) -> None:
        self._require(row)
        del self._samplings[row]
        self._parsers.pop(row, None)
        self._history.remove(row)
        self._known = None

    def __call__(self, logits: mx.array) -> SampledTokens:
        """Draw a token for each row from logits `[len(rows), vocab]`, and append it.

        The alternatives are as many as any row asks for. A row that can draw nothing gets -1.
        """
        check_logits(logits, len(self._samplings))
        if not self._samplings:
            return sample_tokens(logits, temperature=0)
        options, buffers = self._options(self._vocab_of(logits)), self._history.buffers(room=1)
        drawn, buffers = _draw(logits, options, buffers, self._batch.top)
        self._appended(buffers, drawn.ids, None)
        return drawn

    def draft(self, draft_logits: mx.array, earlier: mx.array | None = None) -> mx.array:
        """Draw each row's next draft from a drafter's logits `[len(rows), vocab]`, for `verify`.

        `earlier`, `[len(rows), n]`, has the drafts of this round so far. Nothing is appended.
        """
        check_logits(draft_logits, len(self._samplings))
        if not self._samplings:
            return mx.zeros(0, mx.int32)
        earlier = None if earlier is None else self._checked_drafts("earlier", earlier)
        count = 0 if earlier is None else earlier.shape[1]
        options = _by_position(self._options_after(earlier, 1, draft_logits.shape[-1]), 1)
        options["key"] = self._keys([_DRAFTING - count])
        return sample_tokens(draft_logits, processed=True, **options).ids

    def verify(
        self,
        target_logits: mx.array,
        draft_ids: mx.array,
        draft_logits: mx.array | None = None,
        *,
        stop_token_ids: Sequence[int] | mx.array = (),
        max_length: int | mx.array | None = None,
        append: bool = True,
    ) -> VerifiedDrafts:
        """`verify_drafts` by blocks, under each row's options at every position, and append that.

        With `draft_logits`, the drafts must have been drawn under the same options, as `draft`
        does. Without them, the tokens are the very ones that calling the sampler would give.
        """
        draft_ids = self._checked_drafts("draft_ids", draft_ids)
        rows, count = len(draft_ids), draft_ids.shape[1] + 1
        check_logits(target_logits, rows, count)
        if not rows:
            return verify_drafts(target_logits, draft_ids, temperature=0)
        # The masks must reach every token that the drafter could draw.
        vocab = max((self._vocab_of(target_logits), *getattr(draft_logits, "shape", ())[-1:]))
        options = self._options_after(draft_ids, count, vocab)
        if not isinstance(max_length, mx.array | None):
            max_length = mx.full(rows, min(integer("verify", "max_length", max_length, 0), count))
        ends: dict[str, Any] = {"stop_token_ids": stop_token_ids, "max_length": max_length}
        if draft_logits is None:
            drawn = sample_tokens(target_logits.flatten(0, 1), **_by_position(options, count))
            verified = _matched(drawn.ids.reshape(rows, count), draft_ids, DraftMatch(**ends))
        else:
            options |= ends | {"key": self._keys([_VERIFYING]), "method": "block"}
            verified = verify_drafts(target_logits, draft_ids, draft_logits, **options)
        if append:
            if (buffers := self._history.buffers(room=count)) is not None:
                buffers = with_tokens(buffers, verified.token_ids, verified.lengths[:, None])
            self._appended(buffers, *verified)
        return verified

    def append(self, row: int, token_ids: Sequence[int]) -> int:
        """Add tokens to a row's output, as far as its grammar allows. Returns how many it took."""
        self._require(row)
        taken = checked_ids("token_ids", token_ids)
        if parser := self._parser(row):
            taken = tuple(itertools.takewhile(parser.take, taken))
        self._history.append(row, taken)
        return len(taken)

    def is_complete(self, row: int) -> bool:
        """Whether the row has a grammar, and has written all that it allows."""
        parser = self._parser(row)
        return parser is not None and parser.is_complete

    def problem(self, row: int) -> str:
        """Why a row can draw nothing, if its request is at fault. Otherwise an empty string."""
        parser = self._parser(row)
        return (parser and parser.problem) or self._batch.misfits.get(row, "")

    def propose(
        self,
        logits: mx.array,
        *,
        attempts: Sequence[int] | None = None,
        pending: mx.array | None = None,
        firsts: Sequence[int] | None = None,
        scales: Sequence[float] | None = None,
        margin: bool = False,
    ) -> Draws:
        """Draw at all the positions of logits `[len(rows), n, vocab]` at once, and append nothing.

        Args:
            attempts: How often each row has drawn since it last appended a token.
            pending: Tokens that the penalties see as well, as in `Buffers.lists`.
            firsts: The position in each row that follows its output, and so is drawn under the
                grammar's mask. By default it is the first.
            scales: A factor on each row's two temperatures.
            margin: Whether to find the margin too.
        """
        options = self._options(self._vocab_of(logits))
        if "allowed" in options:
            # A row whose request is at fault draws nothing anywhere.
            masks = options["allowed"][:, None]
            is_first = mx.equal(mx.arange(logits.shape[1]), mx.array([*(firsts or [0])])[:, None])
            is_free = ~is_first[..., None] & masks.any(axis=2, keepdims=True)
            options["allowed"] = mx.where(is_free, mx.array(_ALL_ALLOWED, mx.uint32), masks)
        if (buffers := self._history.buffers()) is not None:
            options |= buffers.lists(pending)
            options["key"] = self._keys(attempts or [0])
        if scales is not None:
            options["temperature"] = temperatures(self._batch.samplings, scales)
        return self._batch.draws(logits, options, scales, margin)

    def propose_next(
        self, logits: mx.array, after: mx.array | None = None, token_ids: mx.array | None = None
    ) -> Draws:
        """What `self(logits)` would draw at `n` places in a row, `[len(rows), n, vocab]`.

        `after`, `[len(rows), m]`, has tokens that are taken to follow the output, and the logits
        are those for the last `n` places up to the one after them. `token_ids` are reported in
        place of draws. The results are flat, `[len(rows) * n, ...]`, and nothing is appended.
        """
        count = logits.shape[1]
        options = _by_position(self._options_after(after, count, self._vocab_of(logits)), count)
        if token_ids is not None:
            options["token_ids"] = token_ids.flatten()
        return self._batch.draws(logits.flatten(0, 1), options, repeats=count)

    def queue_history(self) -> None:
        """Send the history's pending work to the device, so that another thread can go on."""
        self._history.queue()

    @property
    def _batch(self) -> Batch:
        if self._known is None:
            self._known = Batch(self._samplings, self._mask_id, self._vocab)
        return self._known

    def _vocab_of(self, logits: mx.array) -> int:
        """The vocabulary's size, against which requests are then checked."""
        if logits.shape[-1] != self._vocab:
            self._vocab, self._known = logits.shape[-1], None
        return self._vocab

    def _keys(self, streams: Sequence[int]) -> mx.array | None:
        if (buffers := self._history.buffers()) is None:
            return None
        offsets = [[n * _STREAM_STRIDE % 2**32, 0] for n in streams]
        return buffers.keys + mx.array(offsets, mx.uint32) if any(streams) else buffers.keys

    def _options(self, vocab: int) -> dict[str, Any]:
        """The options for each row's next token, but for its key and its lists."""
        batch = self._batch
        if not self._parsers and not batch.misfits:
            return dict(batch.options)
        masks = [self._masks(row)[0] for row in batch.rows]
        return batch.options | {"allowed": _bitmasks(masks, vocab)}

    def _options_after(self, after: mx.array | None, count: int, vocab: int) -> dict[str, Any]:
        """All the options of `propose_next`. What differs by position is `[rows, n, ...]`."""
        options, buffers = self._options(vocab), self._history.buffers()
        if after is None or not after.size:
            return options if buffers is None else options | buffers.lists() | {"key": buffers.keys}
        seen = range(after.shape[1] + 1)[-count:]
        if self._parsers:
            drafts: Any = after.tolist()
            masks = [
                mask
                for row, ids in zip(self._batch.rows, drafts, strict=True)
                for mask in self._masks(row, ids)[-count:]
            ]
            options["allowed"] = mx.unflatten(_bitmasks(masks, vocab), 0, (-1, count))
        if buffers is not None:
            options |= buffers.lists(preceding(after, seen)) if self.has_penalties else {}
            options["key"] = buffers.keys[:, None] + mx.array([[0, n] for n in seen], mx.uint32)
        return options

    def _masks(self, row: int, drafts: Sequence[int] = ()) -> Sequence[bytes | None]:
        """What a row may draw before each draft, and after the last. None is anything."""
        if row in self._batch.misfits:
            return [b""] * (len(drafts) + 1)
        if (parser := self._parser(row)) is None:
            return [None] * (len(drafts) + 1)
        return parser.masks_after(drafts) if drafts else [parser.mask]

    def _parser(self, row: int) -> Parser | None:
        """A row's parser, once all have seen what the device appended."""
        if self._unread and row in self._parsers:
            (rows, token_ids, lengths), self._unread = self._unread, None
            written: Any = token_ids.reshape(len(rows), -1).tolist()
            counts: Any = [1] * len(rows) if lengths is None else lengths.tolist()
            for each, ids, count in zip(rows, written, counts, strict=True):
                for token in ids[:count] if each in self._parsers else ():
                    self._parsers[each].take(token)
        return self._parsers.get(row)

    def _appended(self, buffers: Buffers | None, ids: mx.array, lengths: mx.array | None) -> None:
        if buffers is not None:
            self._history.advance(buffers, ids.size // len(ids))
        self._unread = (self._batch.rows, ids, lengths) if self._parsers else None

    def _checked_drafts(self, name: str, ids: mx.array) -> mx.array:
        rows = len(self._samplings)
        is_table = isinstance(ids, mx.array) and ids.ndim == 2 and len(ids) == rows
        if not is_table or (ids.size and not all_integers(ids)):
            raise ValueError(
                f"{name} must be an mx.array of integers [{rows}, n], not {describe(ids)}"
            )
        return ids.astype(mx.int32)

    def _require(self, row: int) -> None:
        if row not in self._samplings:
            raise ValueError(f"there is no row {row!r} in the sampler")


def preceding(token_ids: mx.array, counts: Sequence[int]) -> mx.array:
    """For each of `counts`, a list with that many of a row's first `token_ids`."""
    is_seen = mx.arange(token_ids.shape[1]) < mx.array(list(counts))[:, None]
    return mx.where(is_seen, token_ids[:, None], -1)


@traced
def _draw(
    logits: mx.array, options: dict[str, Any], buffers: Buffers | None, top: int
) -> tuple[SampledTokens, Buffers | None]:
    if buffers is None:
        return sample_tokens(logits, top=top, **options), None
    options = options | buffers.lists()
    drawn = sample_tokens(logits, top=top, key=buffers.keys, **options)
    return drawn, buffers.with_token(drawn.ids[:, None])


def _matched(token_ids: mx.array, draft_ids: mx.array, rule: DraftMatch) -> VerifiedDrafts:
    drafts = mx.pad(draft_ids, [(0, 0), (0, 1)], constant_values=-1)
    kept = rule(Proposal(token_ids, draft_ids=drafts), mx.cummin(token_ids, axis=1) >= 0)
    return VerifiedDrafts(token_ids, kept.sum(axis=1))


def _bitmasks(masks: Sequence[bytes | None], vocab: int) -> mx.array:
    """`[len(masks), words]`. None allows every token."""
    size = -(-vocab // (8 * _WORD_BYTES)) * _WORD_BYTES
    everything = b"\xff" * size
    flat = b"".join(everything if x is None else x[:size].ljust(size, b"\0") for x in masks)
    return mx.array(memoryview(flat).cast("I", (len(masks), size // _WORD_BYTES)))  # type: ignore[arg-type]


def _by_position(options: dict[str, Any], count: int) -> dict[str, Any]:
    """The options for logits in which each of a row's `count` positions is a row of its own."""

    def spread(value: Any) -> Any:
        if not isinstance(value, mx.array):
            return value
        if value.ndim == 3:
            return value.flatten(0, 1)
        return value if len(value) == 1 or count == 1 else mx.repeat(value, count, axis=0)

    spread_options: dict[str, Any] = tree_map(spread, options)
    return spread_options

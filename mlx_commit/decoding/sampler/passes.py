"""The sampler of our own loops, which describes a whole pass and leaves the appending to them."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlx_commit import VerifiedDrafts, token_logprobs, token_stats, top_tokens, top_two_margin
from mlx_commit.decoding.protocols import TokenIds
from mlx_commit.decoding.sampler.batch import Batch, by_position
from mlx_commit.decoding.sampler.by_row import floats, temperatures
from mlx_commit.decoding.sampler.core import SamplerCore
from mlx_commit.decoding.sampler.guesses import Draws
from mlx_commit.decoding.sampler.parsers import Parser
from mlx_commit.decoding.sampler.requests import Request
from mlx_commit.decoding.settings import Sampling
from mlx_commit.ops.options import FILTERS

_ALL_ALLOWED = 2**32 - 1


class PassSampler(SamplerCore):
    """Every call is for all the rows, in order."""

    def add(self, sampling: Sampling, prompt: TokenIds, stop_ids: TokenIds) -> int:
        """An id past the vocabulary becomes the row's `problem`, whenever the row joins."""
        self._check_softcap(sampling)
        return self._add(Request(sampling, prompt, stop_ids))

    def parser(self, row: int) -> Parser | None:
        return self._request(row).parser

    @property
    def has_penalties(self) -> bool:
        _, batch, wide, _ = self._arranged(tuple(self._requests))
        return batch.has_penalties or (wide is not None and wide.has_penalties)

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
        """Draw at all the positions of logits `[rows, n, vocab]` at once.

        Args:
            attempts: How often each row has drawn since it last appended a token.
            pending: Tokens that the penalties see as well, as in `Buffers.lists`.
            firsts: The position in each row that follows its output, and so is drawn under the
                grammar's mask. By default it is the first.
            scales: A factor on each row's two temperatures.
            margin: Whether to find the margin too.
        """

        def step(
            batch: Batch, logits: mx.array, attempts: Any, pending: Any, firsts: Any, scales: Any
        ) -> Draws:
            options = batch.options(logits.shape[-1])
            if "allowed" in options:
                # A row whose request is at fault draws nothing anywhere.
                masks, first = options["allowed"][:, None], mx.array([*(firsts or [0])])[:, None]
                is_first = mx.equal(mx.arange(logits.shape[1]), first)
                is_free = ~is_first[..., None] & masks.any(axis=2, keepdims=True)
                options["allowed"] = mx.where(is_free, mx.array(_ALL_ALLOWED, mx.uint32), masks)
            if (buffers := batch.buffers()) is not None:
                options |= buffers.lists(pending)
                options["key"] = batch.keys(attempts or [0])
            if scales is not None:
                options["temperature"] = temperatures(batch.samplings, scales)
            return self._draws(batch, logits, options, scales, margin)

        self._know_vocab(logits)
        return self._run(tuple(self._requests), step, logits, attempts, pending, firsts, scales)

    def propose_next(
        self, logits: mx.array, after: mx.array | None = None, token_ids: mx.array | None = None
    ) -> Draws:
        """What plain steps would draw at `n` places of the only row, from `[1, n, vocab]`.

        `after`, `[1, m]`, has tokens that are taken to follow the output, and the logits are those
        for the last `n` places up to the one after them. `token_ids` are reported in place of
        draws. The results are `[n, ...]`.
        """
        self._know_vocab(logits)
        batch, (_, count, vocab) = self._only_row(), logits.shape
        options = by_position(batch.all_options(vocab, after, count), count)
        if token_ids is not None:
            options["token_ids"] = token_ids.flatten()
        return self._draws(batch, logits.flatten(0, 1), options)

    def draft(self, logits: mx.array, earlier: mx.array | None) -> mx.array:
        return self._only_row().draft(logits, earlier)

    def verify(self, logits: mx.array, drafts: mx.array, draft_logits: mx.array) -> VerifiedDrafts:
        self._know_vocab(logits)
        return self._only_row().verify(logits, drafts, draft_logits)

    def _only_row(self) -> Batch:
        _, batch, wide, _ = self._arranged(tuple(self._requests))
        batch = wide or batch
        batch.buffers()
        batch.history.queue()
        return batch

    def _draws(
        self,
        batch: Batch,
        logits: mx.array,
        options: dict[str, Any],
        scales: Sequence[float] | None = None,
        margin: bool = False,
    ) -> Draws:
        """Draw from what the filters leave, and judge the distribution before them."""
        scored_at = _score_temperatures(batch.samplings, scales)
        stats = token_stats(logits, score_temperature=scored_at, score_unfiltered=True, **options)
        softcap, logprobs, margins = options.get("softcap"), None, None
        samplings = [request.sampling for request in self._requests.values()]
        if self._mask_id is not None or scales is not None or not all(map(is_plain, samplings)):
            ids = mx.stack([stats.sampled_ids, stats.greedy_ids], axis=-1)
            logprobs = token_logprobs(logits, ids, softcap=softcap)
        if margin:
            edits = {name: x for name, x in options.items() if name not in ("key", *FILTERS)}
            if scored_at is not None:
                edits["temperature"] = scored_at
            margins = top_two_margin(logits, **edits)
        count = max(each.top_logprobs for each in samplings)
        top = top_tokens(logits, count, softcap=softcap) if count else None
        return Draws(stats, logprobs, top, margins)


def _score_temperatures(
    samplings: Sequence[Sampling], scales: Sequence[float] | None
) -> mx.array | None:
    """None if they are those of the draws, which spares a read of the logits."""
    pairs = list(zip(samplings, scales or [1.0] * len(samplings), strict=True))
    scored_at = [(each.score_temperature or 1.0) * scale for each, scale in pairs]
    drawn_at = [1.0 if each.is_greedy else each.temperature * scale for each, scale in pairs]
    return None if scored_at == drawn_at else floats(scored_at)


def is_plain(sampling: Sampling) -> bool:
    """Whether a token's confidence is the model's own probability, and too large to underflow."""
    is_edited = sampling.suppress_ids or sampling.logit_bias or sampling.grammar is not None
    is_penalized = sampling.penalizes_recent or sampling.penalizes_output
    is_heated = sampling.temperature > 1 or sampling.score_temperature not in (None, 1)
    return not (is_edited or is_penalized or is_heated)

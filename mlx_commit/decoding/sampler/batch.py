"""The settings of one set of rows, and the ops that describe a pass under them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import mlx.core as mx

from mlx_commit import token_logprobs, token_stats, top_tokens, top_two_margin
from mlx_commit.decoding.sampler.by_row import floats, options_by_row
from mlx_commit.decoding.sampler.guesses import Draws
from mlx_commit.decoding.settings import Sampling
from mlx_commit.ops.options import FILTERS


class Batch:
    """What follows from the rows' settings alone. It is made anew when rows come or go."""

    def __init__(self, samplings: dict[int, Sampling], mask_id: int | None, vocab: int) -> None:
        self.rows, self.samplings = tuple(samplings), list(samplings.values())
        self.top = max((each.top_logprobs for each in self.samplings), default=0)
        self.misfits = {row: x for row, each in samplings.items() if (x := misfit(each, vocab))}
        self.has_penalties = any(x.penalizes_recent or x.penalizes_output for x in self.samplings)
        self._mask_id = mask_id
        self._needs_logprobs = mask_id is not None or not all(map(is_plain, self.samplings))

    @cached_property
    def options(self) -> dict[str, Any]:
        return options_by_row(self.samplings, self._mask_id)

    def draws(
        self,
        logits: mx.array,
        options: dict[str, Any],
        scales: Sequence[float] | None = None,
        margin: bool = False,
        repeats: int = 1,
    ) -> Draws:
        """Draw from what the filters leave, and judge the distribution before them."""
        scored_at = self._score_temperature if scales is None else self._scored_at(scales)
        if scored_at is not None and repeats > 1 and len(scored_at) > 1:
            scored_at = mx.repeat(scored_at, repeats)
        stats = token_stats(logits, score_temperature=scored_at, score_unfiltered=True, **options)
        softcap, logprobs, margins = options.get("softcap"), None, None
        if self._needs_logprobs or scales is not None:
            ids = mx.stack([stats.sampled_ids, stats.greedy_ids], axis=-1)
            logprobs = token_logprobs(logits, ids, softcap=softcap)
        if margin:
            edits = {name: x for name, x in options.items() if name not in ("key", *FILTERS)}
            if scored_at is not None:
                edits["temperature"] = scored_at
            margins = top_two_margin(logits, **edits)
        top = top_tokens(logits, self.top, softcap=softcap) if self.top else None
        return Draws(stats, logprobs, top, margins)

    @cached_property
    def _score_temperature(self) -> mx.array | None:
        return self._scored_at([1.0] * len(self.rows))

    def _scored_at(self, scales: Sequence[float]) -> mx.array | None:
        """None if it is that of the draws, which spares a read of the logits."""
        pairs = list(zip(self.samplings, scales, strict=True))
        scored_at = [(each.score_temperature or 1.0) * scale for each, scale in pairs]
        drawn_at = [1.0 if each.is_greedy else each.temperature * scale for each, scale in pairs]
        return None if scored_at == drawn_at else floats(scored_at)


def misfit(sampling: Sampling, vocab: int) -> str:
    """The token, if any, that a request names and the logits lack."""
    for name, ids in ("suppress_ids", sampling.suppress_ids), ("logit_bias", sampling.logit_bias):
        if ids and max(ids) >= vocab:
            return f"{name} holds {max(ids)}, but ids run from 0 to {vocab - 1}"
    return ""


def is_plain(sampling: Sampling) -> bool:
    """Whether a token's confidence is the model's own probability, and too large to underflow."""
    is_edited = sampling.suppress_ids or sampling.logit_bias or sampling.grammar is not None
    is_penalized = sampling.penalizes_recent or sampling.penalizes_output
    is_heated = sampling.temperature > 1 or sampling.score_temperature not in (None, 1)
    return not (is_edited or is_penalized or is_heated)

"""Every op as a function of arrays alone, for the properties that all of them share."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import mlx.core as mx
import pytest

import mlx_commit
from mlx_commit import CommitPolicy, CommitState, Proposal, TokenStats
from tests.oracle.policy import Canvas

from .arrays import leaves
from .canvases import SETTINGS, STOP_IDS, arguments, random_canvas, random_step


class Op(NamedTuple):
    function: Callable
    make_inputs: Callable
    launches: int = 1

    def __call__(self, *arrays, **options):
        return leaves(self.function(*arrays, **options))

    def inputs(self, seed=0, batch=8, width=9):
        """Evaluated arrays, each with the batch as axis 0."""
        arrays = self.make_inputs(batch, width, seed)
        mx.eval(arrays)
        return arrays


def _canvas(*names):
    def make(batch, width, seed):
        given = arguments(random_canvas(batch, width, seed))
        return [given[name] for name in names or given]

    return make


def _step(batch, width, seed):
    stats, state, limits = random_step(batch, width, seed)
    return [*stats, *state, *limits.values()]


def _scores(batch, width, seed):
    stats, _, limits = random_step(batch, width, seed)
    return [stats.sampled_confidence, limits["valid_mask"]]


def _probabilities(batch, width, seed):
    stats, _, _ = random_step(batch, width, seed)
    return [stats.sampled_confidence, stats.entropy]


def _drafts(batch, width, seed):
    tokens, drafts, mask = _canvas("sampled_token_ids", "greedy_token_ids", "valid_mask")(
        batch, width, seed
    )
    return [tokens, mx.where(drafts % 4, tokens, drafts), mask]


def _logits(count):
    """The first ``count`` of logits, temperatures, keys and recent ids."""

    def make(batch, width, seed):
        keys = mx.random.split(mx.random.key(seed), batch + 3)
        return [
            mx.random.normal((batch, width // 4, 77), key=keys[0]) * 2,
            mx.random.uniform(0.5, 2, (batch,), key=keys[1]),
            keys[3:],
            mx.random.randint(-1, 77, (batch, 8), key=keys[2]),
        ][:count]

    return make


def _prefix(rates, mask, **options):
    return mlx_commit.prefix_failure_commit_lengths(
        rates, failure_budget=0.2, valid_mask=mask, **options
    )


def _first_stop(tokens, lengths, **options):
    return mlx_commit.first_committed_token_lengths(tokens, lengths, STOP_IDS, **options)


def _bounded(tokens, rates, remaining, mask, **options):
    limits = {"remaining_lengths": remaining, "stop_token_id": STOP_IDS, "valid_mask": mask}
    return mlx_commit.bounded_prefix_failure_commit_lengths(
        tokens, rates, failure_budget=0.2, **limits, **options
    )


def _select(*arrays, **options):
    given = dict(zip(Canvas._fields, arrays, strict=True))
    return mlx_commit.select_commit_lengths(**given, **SETTINGS, **options)


def _reasons(lengths, jumps, tokens, **options):
    return mlx_commit.infer_commit_reason(
        lengths, jump_rows=jumps, commit_token_ids=tokens, terminal_token_ids=STOP_IDS, **options
    )


def _commit_step(*arrays, **options):
    policy = CommitPolicy(stop_token_ids=STOP_IDS, stagnation_threshold=3, max_ponder_steps=6)
    limits = dict(zip(("remaining_lengths", "active_rows", "valid_mask"), arrays[9:], strict=True))
    stats, state = TokenStats(*arrays[:6]), CommitState(*arrays[6:9])
    return mlx_commit.commit_step(stats, state, policy, **limits, **options)


def _token_stats(logits, temperature, key, **options):
    return mlx_commit.token_stats(logits, temperature=temperature, key=key, softcap=8.0, **options)


def _sample(logits, temperature, key, **options):
    return mlx_commit.sample_tokens(logits, top=3, temperature=temperature, key=key, **options)


def _filtered_stats(logits, temperature, key, recent_ids, **options):
    edits = {"suppress_ids": [3], "repetition_penalty": 1.5, "recent_ids": recent_ids}
    return _token_stats(logits, temperature, key, top_k=20, top_p=0.9, **edits, **options)


def _request(batch, width, seed):
    logits, temperature, keys, ids = _logits(4)(batch, width, seed)
    allowed = mx.concatenate([keys, ~keys], axis=1)
    return [logits, keys, ids, temperature / 2, (temperature * 20).astype(mx.int32), allowed]


def _by_row(logits, key, ids, share, count, allowed, **options):
    return mlx_commit.token_stats(
        logits,
        key=key,
        allowed=allowed,
        suppress_ids=ids,
        top_k=count,
        top_p=share,
        **options,
    )


def _with_drafts(batch, width, seed):
    logits, temperature, keys, ids = _logits(4)(batch, width + 4, seed)
    return [
        logits,
        temperature,
        keys,
        ids[:, :1] + mx.zeros(logits.shape[1] - 1, mx.int32),
        logits[:, 1:] / 2,
    ]


def _verify(logits, temperature, key, ids, drafter, **options):
    return mlx_commit.verify_drafts(
        logits, ids, drafter, temperature=temperature, key=key, **options
    )


def _with_ids(batch, width, seed):
    logits, temperature = _logits(2)(batch, width, seed)
    return [logits, temperature, mx.argsort(logits, axis=-1)[..., ::30]]


def _logprobs(logits, temperature, ids, **options):
    return mlx_commit.token_logprobs(
        logits, ids, temperature=temperature, ignore_index=3, **options
    )


_TABLE = mx.array([[row * column % 7 / 8 for column in range(5)] for row in range(77)])


def _tempered(function):
    return lambda logits, temperature, **options: function(
        logits, temperature=temperature, **options
    )


def _rule(rule):
    def apply(*arrays, **options):
        proposal = Proposal(**dict(zip(rule.needs, arrays[:-1], strict=True)))
        return rule(proposal, arrays[-1], **options)

    return apply


OPS = {
    "confidence": Op(mlx_commit.fused_commit_confidence, _probabilities),
    "failure_rate": Op(mlx_commit.fused_commit_failure_rate, _probabilities),
    "prefix": Op(_prefix, _canvas("normal_failure_rate", "valid_mask")),
    "first_stop": Op(_first_stop, _canvas("sampled_token_ids", "remaining_lengths")),
    "bounded": Op(
        _bounded,
        _canvas("sampled_token_ids", "normal_failure_rate", "remaining_lengths", "valid_mask"),
    ),
    "select": Op(_select, _canvas()),
    "reasons": Op(_reasons, _canvas("remaining_lengths", "active_rows", "sampled_token_ids")),
    "commit_step": Op(_commit_step, _step),
    "token_stats": Op(_token_stats, _logits(3)),
    # One launch for the marks and one for the cutoff come first.
    "filtered_stats": Op(_filtered_stats, _logits(4), launches=3),
    "by_row": Op(_by_row, _request, launches=3),
    "probabilities": Op(_tempered(mlx_commit.token_probabilities), _logits(2)),
    "margin": Op(_tempered(mlx_commit.top_two_margin), _logits(2)),
    "top_tokens": Op(_tempered(partial(mlx_commit.top_tokens, n=5)), _logits(2)),
    "logprobs": Op(_logprobs, _with_ids),
    "sparse_embedding": Op(
        _tempered(partial(mlx_commit.expected_embedding, table=_TABLE, resolution=9)),
        _logits(2),
        launches=2,
    ),
    # The drafter's statistics, the tokens, and the lengths.
    "verify": Op(_verify, _with_drafts, launches=3),
    "verify_blocks": Op(partial(_verify, method="block"), _with_drafts, launches=3),
    "sample": Op(_sample, _logits(3)),
    "threshold": Op(_rule(mlx_commit.Threshold(0.99)), _scores),
    "top_k": Op(_rule(mlx_commit.TopK(3)), _scores),
    "draft_match": Op(_rule(mlx_commit.DraftMatch(STOP_IDS)), _drafts),
}

# Each backend draws in its own way.
DRAWING_OPS = {"token_stats", "filtered_stats", "by_row", "verify", "verify_blocks", "sample"}

each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)

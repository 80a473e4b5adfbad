"""The samplers of LLaDA2 and Nemotron, with the host's argument names."""

import pkgutil
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_commit import TokenStats, token_stats
from mlx_commit.contract.logits import TOKEN_STATS
from mlx_commit.integrations.patching import payoff, trials
from mlx_commit.integrations.patching.hook import Function, Hook
from mlx_commit.integrations.patching.host_draw import MOST_TOP_TOKENS
from mlx_commit.ops.distribution import Distribution, shaped_like
from mlx_commit.ops.drawing import checked_keys

_OP = "token_stats"


def _host_sampler(
    report: Callable[[TokenStats, mx.array, float], Any], scores: bool = True
) -> Function:
    """A method that reads its options as these hosts do, and returns ``report`` of the draw."""

    def sample(
        self: object,
        logits: mx.array,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        rng: Callable[[], mx.array] | None = None,
    ) -> Any:
        if not (payoff.can_read(logits) and temperature >= 0):
            return payoff.ODD_INPUT
        if temperature == 0:
            if not (scores or payoff.beats_a_reduction()):
                return payoff.PLAIN_ARGMAX
            top_k = top_p = rng = None
        elif top_p is not None and top_p <= 0:  # An empty nucleus still holds the best token.
            top_k, top_p = 1, None
        key = None if rng is None else rng()
        options: dict[str, Any] = {
            "temperature": temperature,
            "top_k": None if top_k is None else max(top_k, 0),
        }
        if top_p is None or top_p >= 1:
            return report(token_stats(logits, key=key, **options), logits, temperature)
        return report(_nucleus_stats(logits, top_p, key, options), logits, temperature)

    return sample


def _nucleus_stats(
    logits: mx.array, top_p: float, key: mx.array | None, options: dict[str, Any]
) -> TokenStats:
    """These hosts split a tie at the edge of the nucleus by id. So do we, among the best tokens."""
    source = Distribution.of(_OP, logits, options | {"top_p": top_p}, None)
    best = source.changed(top_p=1.0).cut().leaders(MOST_TOP_TOKENS)
    beyond = mx.cumsum(mx.exp(best.logprobs), axis=-1, inclusive=False) > top_p
    kept = source.cut().changed(suppress_ids=mx.where(beyond, best.ids, -1)).edited()
    found = kept.launch(TOKEN_STATS, keys=checked_keys(_OP, source, key))
    return TokenStats._make(
        shaped_like(logits, getattr(found, x), None) for x in TokenStats._fields
    )


@_host_sampler
def llada2_sample(stats: TokenStats, *_: object) -> tuple[mx.array, mx.array]:
    return stats.sampled_ids.astype(mx.uint32), stats.sampled_confidence


@_host_sampler
def nemotron_sample(
    stats: TokenStats, logits: mx.array, temperature: float
) -> tuple[mx.array, mx.array]:
    score = _logit_of(stats.sampled_ids, logits)
    if temperature != 0:
        score = (score.astype(mx.float32) / temperature).astype(logits.dtype)
    # The host rounds the normalizer to the logits' dtype. In bfloat16 that moves a confidence by
    # several percent, so the exact one would commit other tokens.
    confidence = mx.exp(score - stats.log_normalizer.astype(logits.dtype))
    return stats.sampled_ids.astype(mx.uint32), confidence


@partial(_host_sampler, scores=False)
def nemotron_sample_tokens(stats: TokenStats, *_: object) -> mx.array:
    return stats.sampled_ids.astype(mx.uint32)


def nemotron_score_in_chunks(weight: mx.array, x: mx.array, chunks: int, return_prob: bool) -> Any:
    """Greedy tokens from one slice of the head at a time. None declines, as in the host."""
    vocab_size, width = weight.shape
    if chunks <= 1 or vocab_size % chunks or x.shape[2:] != (width,) or x.dtype != weight.dtype:
        return None
    if not (return_prob or payoff.beats_a_reduction()):
        return payoff.PLAIN_ARGMAX

    ids, peaks, normalizers = [], [], []
    for index, rows in enumerate(mx.split(weight, chunks)):
        logits = x @ rows.T
        stats = token_stats(logits, temperature=0)
        ids.append(stats.greedy_ids + index * len(rows))
        peaks.append(_logit_of(stats.greedy_ids, logits))
        normalizers.append(stats.log_normalizer)

    peak_by_chunk = mx.stack(peaks)
    winner = mx.argmax(peak_by_chunk, axis=0, keepdims=True)
    tokens = mx.take_along_axis(mx.stack(ids), winner, axis=0)[0]
    if not return_prob:
        return tokens
    log_confidence = peak_by_chunk.max(axis=0) - mx.logsumexp(mx.stack(normalizers), axis=0)
    return tokens, mx.exp(log_confidence).astype(x.dtype)


def _logit_of(ids: mx.array, logits: mx.array) -> mx.array:
    return mx.take_along_axis(logits, ids[..., None], axis=-1).squeeze(-1)


def _try_sampler(model_class: str, sample: Function) -> Iterator[Any]:
    kind = pkgutil.resolve_name(model_class)
    sample = partial(sample, kind.__new__(kind))  # A sampler needs the methods, but no weights.
    yield sample(trials.logprobs()[None] + 1, 0.0, 2, 0.55)
    rng = trials.if_taken(sample, rng=lambda: mx.random.key(0))
    for temperature, top_k, top_p in (0.25, None, None), (2.0, 4, 0.8), (1.0, 2, 1.0):
        drawn = sample(trials.repeated(temperature)[None], temperature, top_k, top_p, **rng)
        yield trials.TrialDraws(*drawn) if isinstance(drawn, tuple) else trials.TrialDraws(drawn)


def _try_chunks(score: Function) -> Iterator[Any]:
    weight, hidden = trials.logprobs().T, mx.eye(3)[None]
    for chunks in (1, 2, 3):
        for return_prob in (False, True):
            yield score(weight, hidden, chunks, return_prob)


def _sampler_hook(model_class: str, method: str, replacement: Function) -> Hook:
    return Hook(f"{model_class}.{method}", replacement, partial(_try_sampler, model_class))


_LLADA2 = "mlx_vlm.models.llada2_moe.language:"
_NEMOTRON = "mlx_vlm.models.nemotron_labs_diffusion.language:"
_SAMPLE = "_sample_with_temperature_topk_topp"

LLADA2_HOOKS = (_sampler_hook(_LLADA2 + "LanguageModel", _SAMPLE, llada2_sample),)
NEMOTRON_HOOKS = (
    _sampler_hook(_NEMOTRON + "LanguageModel", _SAMPLE, nemotron_sample),
    _sampler_hook(_NEMOTRON + "LanguageModel", "_sample_tokens", nemotron_sample_tokens),
    Hook(
        _NEMOTRON + "_chunked_greedy_score_weight",
        nemotron_score_in_chunks,
        _try_chunks,
        optional=True,
        gain="faster chunked scoring",
    ),
)

"""The steps from which both hosts build their samplers, with the hosts' argument names.

A host's sampler looks these up at each call. So they serve the samplers that we cannot replace
whole: those with a rarer filter, and those made before the patch.
"""

import math
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import mlx.core as mx

from mlx_commit.backends.tracing import traced
from mlx_commit.integrations.patching import host_draw, payoff, trials
from mlx_commit.integrations.patching.hook import Declined, Function, Hook
from mlx_commit.integrations.patching.host_draw import (
    MOST_TOP_TOKENS,
    HostRows,
    HostSampling,
    row_settings,
)
from mlx_commit.ops.distribution import Distribution
from mlx_commit.ops.drawing import next_key

# Whether the sampler that is running was called by one of mlx-vlm's own speculative rounds.
shares_noise = ContextVar("shares_noise", default=False)
_SHARED_NOISE = Declined("speculative rounds that keep more drafts with MLX's draw")
# On fewer logits, MLX's argmax is done before our op has been set up.
FEWEST_GREEDY_LOGITS = 1 << 16


def draw(logits: mx.array, request: HostSampling, keys: mx.array | None = None) -> Any:
    """Every row of the logits under one request's settings."""
    if not (payoff.can_read(logits) and request.top_k < logits.shape[-1]):
        return payoff.ODD_INPUT
    if shares_noise.get():
        return _SHARED_NOISE
    if not (request.sorts or payoff.beats_a_reduction()):
        return payoff.PLAIN_DRAW
    return host_draw.draw(logits, row_settings((request,)), next_key() if keys is None else keys)


def greedy_sampler(logprobs: mx.array) -> Any:
    if logprobs.size < FEWEST_GREEDY_LOGITS or not payoff.beats_a_reduction():
        return payoff.PLAIN_ARGMAX
    return host_draw.greedy(logprobs) if payoff.can_read(logprobs) else payoff.ODD_INPUT


def categorical_sampling(logits: mx.array, temp: float) -> Any:
    return draw(logits, HostSampling(temp)) if is_temperature(temp) else payoff.ODD_INPUT


def is_temperature(value: object) -> bool:
    return isinstance(value, float | int) and 0 < value < math.inf


def apply_top_p(logprobs: mx.array, top_p: float) -> Any:
    if not (payoff.can_read(logprobs) and isinstance(top_p, float) and 0 < top_p < 1):
        return payoff.ODD_INPUT
    return _nucleus(logprobs, mx.array([top_p]))


def apply_top_k(logprobs: mx.array, top_k: int) -> Any:
    if not (
        payoff.can_read(logprobs) and isinstance(top_k, int) and 0 < top_k < logprobs.shape[-1]
    ):
        return payoff.ODD_INPUT
    if top_k > MOST_TOP_TOKENS:
        return payoff.TOO_MANY
    return _best(logprobs, row_settings((HostSampling(1.0, top_k=top_k),)))


@traced
def _nucleus(logprobs: mx.array, top_p: mx.array) -> mx.array:
    cutoff = Distribution.of("apply_top_p", logprobs, {}, None).changed(top_p=top_p).cut()["cutoff"]
    cutoff = cutoff.reshape(*logprobs.shape[:-1], 1).astype(logprobs.dtype)
    return mx.where(logprobs < cutoff, -mx.inf, logprobs)


@traced
def _best(logprobs: mx.array, rows: HostRows) -> mx.array:
    return host_draw.distribution(logprobs, rows, masks=False).logits.reshape(logprobs.shape)


def _try_top_p(apply: Function) -> Iterator[mx.array]:
    for top_p in (0.55, 0.9):
        yield apply(trials.logprobs(), top_p)


def _try_top_k(apply: Function) -> Iterator[mx.array]:
    for top_k in (1, 3):
        yield apply(trials.logprobs(), top_k)


def _try_categorical(sample: Function) -> Iterator[trials.TrialDraws]:
    for temperature in (0.25, 2.0):
        yield trials.TrialDraws(sample(trials.repeated(temperature), temperature))


def hooks(host: str) -> tuple[Hook, ...]:
    module = f"{host}.sample_utils:"
    return (
        Hook(module + "apply_top_p", apply_top_p, _try_top_p),
        Hook(module + "apply_top_k", apply_top_k, _try_top_k),
        Hook(module + "categorical_sampling", categorical_sampling, _try_categorical),
    )

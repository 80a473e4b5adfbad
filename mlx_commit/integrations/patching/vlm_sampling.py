"""mlx-vlm's general samplers, for every model that writes one token at a time."""

import pkgutil
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from mlx_commit import token_stats
from mlx_commit.integrations.patching import probes, sampling
from mlx_commit.integrations.patching.hook import Function, Hook
from mlx_commit.integrations.patching.payoff import (
    beats_a_reduction,
    can_read,
    is_fused_under_vmap,
)
from mlx_commit.integrations.patching.vlm_speculation import shares_noise

# Some releases raise a lower temperature to this one, so those calls are left to the host.
LOWEST_TEMPERATURE = 0.01


def categorical_sampling(logits: mx.array, temp: float) -> Any:
    return _draw(logits, temp)


def top_p_sampling(
    logits: mx.array, top_p: float, temperature: float, *, key: mx.array | None = None
) -> Any:
    if temperature < LOWEST_TEMPERATURE or not 0 < top_p < 1:
        return NotImplemented
    return _draw(logits, temperature, key, top_p=top_p)


def greedy_argmax(logits: mx.array) -> Any:
    """The host normalises first, and in 16 bits that rounding decides between close tokens."""
    if not (can_read(logits) and beats_a_reduction()):
        return NotImplemented
    scores = logits if logits.dtype == mx.float32 else _normalized(logits)
    return token_stats(scores, temperature=0).greedy_ids.astype(mx.uint32)


def sample_batch_tokens(
    logits: mx.array,
    sampler: Function,
    *,
    greedy: bool,
    compute_logprobs: bool,
    top_logprobs_k: int,
    positions: list[int],
) -> Any:
    """Without the host's logsumexp, unless it goes on to report the log-probabilities."""
    from mlx_vlm.generate.ar import _sample_with_positions

    is_reported = compute_logprobs or top_logprobs_k
    if greedy or is_reported or not (can_read(logits) and beats_a_reduction()):
        return NotImplemented
    logprobs, row_ids = _normalized(logits), [0] * len(logits)
    return _sample_with_positions(sampler, logprobs, row_ids=row_ids, positions=positions), logprobs


def sample_one(self: Any, logprobs: mx.array, key: mx.array) -> Any:
    return _draw(logprobs, self.temperature, key)


def sample_without_key(filters: str, self: Any, logprobs: mx.array) -> Any:
    if 0 < self.top_p < 1:  # The host calls `top_p_sampling`.
        return NotImplemented
    return _draw(getattr(self, filters)(logprobs), self.temperature)


def _normalized(logits: mx.array) -> mx.array:
    normalizer = token_stats(logits, temperature=0).log_normalizer
    return logits - normalizer[..., None].astype(logits.dtype)


def _draw(logits: mx.array, temperature: float, key: mx.array | None = None, **filters: Any) -> Any:
    # The host passes a key under `mx.vmap`.
    if shares_noise() or (key is not None and not is_fused_under_vmap()):
        return NotImplemented
    return sampling.draw(logits, temperature, key, **filters)


def _probe_top_p_sampling(sample: Function) -> Iterator[probes.Draws]:
    key = probes.if_taken(sample, key=mx.random.key(0))
    yield probes.Draws(sample(probes.repeated(0.25), 0.55, 0.25))
    yield probes.Draws(sample(probes.repeated(2.0), 0.9, 2.0, **key))


def _probe_greedy(choose: Function) -> Iterator[mx.array]:
    yield choose(probes.logprobs())
    yield choose(mx.array([[0.0, 2**-10, -1.0]], mx.bfloat16))  # Tied once it is normalised.


def _probe_batch(sample: Function) -> Iterator[Any]:
    echo = SimpleNamespace(sample_target=lambda logprobs, **rows: (logprobs, rows))
    unreported = {"greedy": False, "compute_logprobs": False, "top_logprobs_k": 0}
    yield sample(probes.logprobs() + 1, echo, positions=[4, 0, 7], **unreported)


def _seeded_sampler_hooks(module: str, filters: str) -> tuple[Hook, ...]:
    """The library and the server each have a class whose draws depend on a seed and a position."""
    path = f"{module}:_PositionedTargetSampler"

    def sampler(**settings: Any) -> Any:
        return pkgutil.resolve_name(path)(temperature=0.25, top_p=1.0, seed=0, **settings)

    def probe_one(sample: Function) -> Iterator[probes.Draws]:
        yield probes.Draws(sample(sampler(), probes.repeated(0.25), mx.random.key(0)))

    def probe_call(sample: Function) -> Iterator[probes.Draws]:
        for top_k in (0, 3):
            yield probes.Draws(sample(sampler(top_k=top_k), probes.repeated(0.25)))

    return (
        Hook(f"{path}._sample_one", sample_one, probe_one, optional=True),
        Hook(f"{path}.__call__", partial(sample_without_key, filters), probe_call, optional=True),
    )


_MODULE = "mlx_vlm.sample_utils:"
HOOKS = (
    Hook(_MODULE + "apply_top_p", sampling.apply_top_p, sampling.probe_top_p),
    Hook(_MODULE + "apply_top_k", sampling.apply_top_k, sampling.probe_top_k),
    Hook(_MODULE + "categorical_sampling", categorical_sampling, sampling.probe_categorical),
    Hook(_MODULE + "top_p_sampling", top_p_sampling, _probe_top_p_sampling),
    Hook(_MODULE + "greedy_argmax", greedy_argmax, _probe_greedy, optional=True),
    Hook(
        "mlx_vlm.generate.ar:_sample_batch_tokens", sample_batch_tokens, _probe_batch, optional=True
    ),
    *_seeded_sampler_hooks("mlx_vlm.generate.ar", "_apply_top_k"),
    *_seeded_sampler_hooks("mlx_vlm.server.generation", "_apply_filters"),
)

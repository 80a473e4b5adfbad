"""mlx-vlm's general samplers, for every model that writes one token at a time."""

import pkgutil
import sys
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from mlx_commit.contract.logits import TOKEN_STATS
from mlx_commit.integrations.patching import host_draw, payoff, samplers, sampling, trials
from mlx_commit.integrations.patching.hook import Function, Hook
from mlx_commit.integrations.patching.host_draw import HostSampling
from mlx_commit.ops.distribution import Distribution

# Some releases raise a lower temperature to this one, so those calls are left to the host.
LOWEST_TEMPERATURE = 0.01
# The library and the server each have a class whose draws depend on a seed and a position.
_SEEDED_MODULES = "mlx_vlm.generate.ar", "mlx_vlm.server.generation"
_SEEDED = "_PositionedTargetSampler"
_TOP_P_LAST = "_top_p_after_temperature"
_FIELDS = {"temperature", "top_p", "top_k", "seed", _TOP_P_LAST, *samplers.RARER_FILTERS}


def seeded_settings(sampler: Any) -> HostSampling | None:
    """None unless it is one of those, and our draw does all that it does."""
    kind = type(sampler)
    if kind.__module__ not in _SEEDED_MODULES or kind.__name__ != _SEEDED:
        return None
    fields = vars(sampler)  # A class that lacks one of these also lacks what it would turn on.
    if fields.keys() - _FIELDS or samplers.has_rarer_filter(fields):
        return None
    if not fields.get(_TOP_P_LAST, True):
        return None
    request = samplers.checked(sampler.temperature, sampler.top_p, top_k=fields.get("top_k", 0))
    return request and request._replace(top_p_last=True)


def sample_target(
    self: Any, logprobs: mx.array, *, row_ids: list[int], positions: list[int]
) -> Any:
    if (request := seeded_settings(self)) is None:
        return samplers.UNKNOWN_SAMPLER
    if not (logprobs.ndim > 1 and 0 < len(logprobs) == len(row_ids) == len(positions)):
        return payoff.ODD_INPUT
    keys = sys.modules[type(self).__module__]._position_keys(self.seed, row_ids, positions)
    return sampling.draw(logprobs, request, keys)


def top_p_sampling(
    logits: mx.array, top_p: float, temperature: float, *, key: mx.array | None = None
) -> Any:
    if key is not None:  # `sample_target` has declined, and the host is under `mx.vmap`.
        return NotImplemented
    if temperature < LOWEST_TEMPERATURE or not (request := samplers.checked(temperature, top_p)):
        return payoff.ODD_INPUT
    return sampling.draw(logits, request._replace(top_p_last=True))


def greedy_argmax(logits: mx.array) -> Any:
    """The host normalises first, and in 16 bits that rounding decides between close tokens."""
    if not payoff.beats_a_reduction():
        return payoff.PLAIN_ARGMAX
    if not payoff.can_read(logits):
        return payoff.ODD_INPUT
    return host_draw.greedy(logits if logits.dtype == mx.float32 else _normalized(logits))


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
    if greedy or is_reported or not (payoff.can_read(logits) and payoff.beats_a_reduction()):
        return NotImplemented
    logprobs, row_ids = _normalized(logits), [0] * len(logits)
    return _sample_with_positions(sampler, logprobs, row_ids=row_ids, positions=positions), logprobs


def _normalized(logits: mx.array) -> mx.array:
    found = Distribution.of("logsumexp", logits, {"temperature": 0}, None).launch(TOKEN_STATS)
    # Of a position that is unusable to us, MLX's logsumexp is the highest logit.
    normalizer = mx.where(mx.isnan(found.log_normalizer), found.peak, found.log_normalizer)
    return logits - normalizer.reshape(*logits.shape[:-1], 1).astype(logits.dtype)


def _try_top_p_sampling(sample: Function) -> Iterator[trials.TrialDraws]:
    yield trials.TrialDraws(sample(trials.repeated(0.25), 0.55, 0.25))
    yield trials.TrialDraws(sample(trials.repeated(2.0), 0.9, 2.0))


def _try_greedy(choose: Function) -> Iterator[mx.array]:
    yield choose(trials.logprobs())
    yield choose(mx.array([[0.0, 2**-10, -1.0]], mx.bfloat16))  # Tied once it is normalised.


def _try_batch(sample: Function) -> Iterator[Any]:
    echo = SimpleNamespace(sample_target=lambda logprobs, **rows: (logprobs, rows))
    unreported = {"greedy": False, "compute_logprobs": False, "top_logprobs_k": 0}
    yield sample(trials.logprobs() + 1, echo, positions=[4, 0, 7], **unreported)


def _try_seeded(module: str, sample: Function) -> Iterator[trials.TrialDraws]:
    kind = pkgutil.resolve_name(f"{module}:{_SEEDED}")
    sampler = kind(temperature=0.25, top_p=0.8, seed=0, **trials.if_taken(kind, top_k=4))
    yield trials.TrialDraws(
        sample(sampler, trials.repeated(0.25)[None], row_ids=[0], positions=[3])
    )


_MODULE = "mlx_vlm.sample_utils:"
MAKE_SAMPLER = samplers.hook("mlx_vlm", LOWEST_TEMPERATURE)
HOOKS = (
    *sampling.hooks("mlx_vlm"),
    Hook(_MODULE + "top_p_sampling", top_p_sampling, _try_top_p_sampling),
    Hook(
        _MODULE + "greedy_argmax",
        greedy_argmax,
        _try_greedy,
        optional=True,
        gain="a faster argmax on a CPU",
    ),
    MAKE_SAMPLER,
    Hook(
        "mlx_vlm.generate.ar:_sample_batch_tokens",
        sample_batch_tokens,
        _try_batch,
        optional=True,
        gain="a faster logsumexp on a CPU",
        counted=False,
    ),
    *(
        Hook(
            f"{x}:{_SEEDED}.sample_target",
            sample_target,
            partial(_try_seeded, x),
            optional=True,
            gain="one draw for requests with a seed",
        )
        for x in _SEEDED_MODULES
    ),
)

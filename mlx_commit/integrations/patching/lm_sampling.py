"""mlx-lm's samplers, which its single, batched and speculative generation all call."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from mlx_commit import token_stats
from mlx_commit.integrations.patching import probes, sampling
from mlx_commit.integrations.patching.hook import Function, Hook
from mlx_commit.integrations.patching.payoff import beats_a_reduction, can_read

# On fewer logits, MLX's argmax is done before our op has been set up.
_FEWEST_GREEDY_LOGITS = 1 << 16


def greedy_sampler(logprobs: mx.array) -> Any:
    if not (logprobs.size >= _FEWEST_GREEDY_LOGITS and can_read(logprobs) and beats_a_reduction()):
        return NotImplemented
    return token_stats(logprobs, temperature=0).greedy_ids.astype(mx.uint32)


def _probe_greedy(sample: Function) -> Iterator[mx.array]:
    yield sample(mx.tile(probes.logprobs(), (1, _FEWEST_GREEDY_LOGITS // probes.VOCAB)))


_MODULE = "mlx_lm.sample_utils:"
HOOKS = (
    Hook(_MODULE + "apply_top_p", sampling.apply_top_p, sampling.probe_top_p),
    Hook(_MODULE + "apply_top_k", sampling.apply_top_k, sampling.probe_top_k),
    Hook(
        _MODULE + "categorical_sampling", sampling.categorical_sampling, sampling.probe_categorical
    ),
    Hook(_MODULE + "greedy_sampler", greedy_sampler, _probe_greedy, optional=True),
)

"""mlx-lm's samplers."""

from collections.abc import Iterator

import mlx.core as mx

from mlx_commit.integrations.patching import samplers, sampling, trials
from mlx_commit.integrations.patching.hook import Function, Hook


def _try_greedy(sample: Function) -> Iterator[mx.array]:
    yield sample(mx.tile(trials.logprobs(), (1, sampling.FEWEST_GREEDY_LOGITS // trials.VOCAB)))


MAKE_SAMPLER = samplers.hook("mlx_lm", coldest=1e-4)
HOOKS = (
    *sampling.hooks("mlx_lm"),
    Hook(
        "mlx_lm.sample_utils:greedy_sampler",
        sampling.greedy_sampler,
        _try_greedy,
        optional=True,
        gain="a faster argmax on a CPU where no sampler is given",
    ),
    MAKE_SAMPLER,
)

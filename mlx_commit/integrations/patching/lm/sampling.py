"""mlx-lm's samplers, and one call of them for a whole batch."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_commit.integrations.patching import host_draw, payoff, samplers, sampling, swaps, trials
from mlx_commit.integrations.patching.hook import Function, Hook
from mlx_commit.integrations.patching.host_draw import HostSampling, row_settings
from mlx_commit.integrations.patching.lm import toy
from mlx_commit.ops.drawing import next_key

_STEP = "mlx_lm.generate:GenerationBatch._step"
_GREEDY = HostSampling()


def step(original: Function, /, self: Any) -> Any:
    """The host makes one call if no row has a sampler of its own, so lend it one for a step."""
    own, fallback = self.samplers, self.fallback_sampler
    each = [fallback if x is None else x for x in own or ()]
    if all(x is each[0] for x in each):
        return NotImplemented
    requests = [samplers.settings_of(x) for x in each]
    if not any(x and x.temperature for x in requests):
        return samplers.UNKNOWN_SAMPLER if None in requests else NotImplemented
    self.samplers, self.fallback_sampler = [None] * len(each), partial(_draw_rows, each, requests)
    try:
        return original(self)
    finally:
        self.samplers, self.fallback_sampler = own, fallback


def _draw_rows(
    each: Sequence[Function], requests: Sequence[HostSampling | None], logprobs: mx.array
) -> mx.array:
    """Rows that we cannot serve get their own sampler's token, or its error."""
    vocab = logprobs.shape[-1] if payoff.can_read(logprobs) else 0
    ours = [x if x and x.top_k < vocab else None for x in requests]
    if any(ours):
        ids = host_draw.draw(logprobs, row_settings(tuple(x or _GREEDY for x in ours)), next_key())
    else:
        ids = mx.zeros(len(each), mx.uint32)
    for row, request in enumerate(ours):
        if request is None:
            swaps.count(_STEP, samplers.UNKNOWN_SAMPLER)
            ids[row : row + 1] = each[row](logprobs[row : row + 1])
    return ids


def _try_greedy(sample: Function) -> Iterator[mx.array]:
    yield sample(mx.tile(trials.logprobs(), (1, sampling.FEWEST_GREEDY_LOGITS // trials.VOCAB)))


def _try_step(_: Function) -> Iterator[list[list[int]]]:
    from mlx_lm.sample_utils import make_logits_processors, make_sampler

    each = [make_sampler(2.0, top_k=1), partial(mx.argmin, axis=-1), None]
    penalties: list[list[Function]] = [make_logits_processors(repetition_penalty=3.0), [], []]
    yield toy.run_batch([5, 3, 3], samplers=each, logits_processors=penalties)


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
    Hook(
        _STEP,
        step,
        _try_step,
        needs=MAKE_SAMPLER,
        wraps=True,
        optional=True,
        gain="one draw for a batch of different requests",
    ),
)

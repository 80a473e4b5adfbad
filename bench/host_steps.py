"""Timing the hosts' batches in turns, patched and not."""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import mlx.core as mx

from mlx_commit import patch
from mlx_commit.benchmark.batches import NextTokens, Settings, vlm_step

_WARM_UP_STEPS = 3
_STEPS_A_TURN = 5  # Each `patch` tries its hooks, which takes longer than a step.


def vlm_batch(
    model: Any, processor: Any, prompt: list[int], requests: Sequence[Settings], **options: Any
) -> NextTokens:
    """One batch of mlx-vlm. It takes a single sampler, so that one calls each row's own."""
    from mlx_vlm.sample_utils import make_sampler

    samplers = [make_sampler(**settings) for settings in requests]

    def by_row(logprobs: mx.array) -> mx.array:
        return mx.concatenate([draw(logprobs[i : i + 1]) for i, draw in enumerate(samplers)])

    sampler = by_row if any(settings["temp"] for settings in requests) else None
    return vlm_step(model, processor, prompt, len(requests), sampler=sampler, **options)


def step_seconds(
    host: str, builders: Mapping[str, Callable[[], NextTokens]], steps: int
) -> tuple[dict[tuple[str, bool], float], dict[tuple[str, bool], list[list[int]]]]:
    """The median seconds of a step and the tokens of all, by name and by whether it is patched.

    The batches take turns, so that all have the same context and the same machine.
    """
    batches = {
        (name, patched): build() for patched in (False, True) for name, build in builders.items()
    }
    seconds, tokens = defaultdict(list), defaultdict(list)
    # The step right after the patch's trials is slower, so the batches take it in turn.
    orders = [[*builders][:: 1 if step % 2 else -1] for step in range(_WARM_UP_STEPS + steps)]
    for first in range(0, len(orders), _STEPS_A_TURN):
        for patched in (False, True):
            with patch(host) if patched else nullcontext():
                for name in itertools.chain(*orders[first : first + _STEPS_A_TURN]):
                    start = time.perf_counter()
                    tokens[name, patched].append(batches[name, patched]())
                    mx.synchronize()  # The hosts return while their next step runs.
                    seconds[name, patched].append(time.perf_counter() - start)
    return {key: statistics.median(x[_WARM_UP_STEPS:]) for key, x in seconds.items()}, dict(tokens)

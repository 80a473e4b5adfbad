"""Steps of the hosts' batched generation, model included, for eight requests that differ.

Needs the ``models`` extra.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, TypeAlias

import mlx.core as mx
from mlx_lm import sample_utils
from mlx_lm.generate import BatchGenerator as LMBatchGenerator
from mlx_vlm.generate import BatchGenerator as VLMBatchGenerator

from mlx_commit import patch

# Advances every request by one token, and returns those tokens.
NextTokens: TypeAlias = Callable[[], list[int]]
Settings: TypeAlias = Mapping[str, Any]

GREEDY: tuple[Settings, ...] = ({"temp": 0.0},) * 8
SAMPLED: tuple[Settings, ...] = (
    {"temp": 0.7, "top_p": 0.9},
    {"temp": 1.0, "top_p": 0.95},
    {"temp": 0.8, "top_k": 40},
    {"temp": 0.6, "top_p": 0.95, "top_k": 20},
    {"temp": 1.0},
    {"temp": 0.9, "min_p": 0.05},
    {"temp": 1.0, "top_p": 0.95, "top_k": 50},
    {"temp": 0.7, "top_p": 0.8, "top_k": 20, "min_p": 0.02},
)
_ENDLESS = 1 << 20
_WARM_UP_STEPS = 3


def lm_batch(model: Any, prompt: list[int], requests: Sequence[Settings]) -> NextTokens:
    """One batch with a sampler for each row, as mlx-lm's server builds it."""
    batch = LMBatchGenerator(model, max_tokens=_ENDLESS, stream=_stream())
    samplers = [sample_utils.make_sampler(**settings) for settings in requests]
    batch.insert([prompt] * len(requests), samplers=samplers)
    return lambda: [response.token for response in batch.next_generated()]


def vlm_batch(
    model: Any, processor: Any, prompt: list[int], requests: Sequence[Settings], **options: Any
) -> NextTokens:
    """One batch of mlx-vlm. It takes a single sampler, so that one calls each row's own."""
    from mlx_vlm.sample_utils import make_sampler

    samplers = [make_sampler(**settings) for settings in requests]

    def by_row(logprobs: mx.array) -> mx.array:
        return mx.concatenate([draw(logprobs[i : i + 1]) for i, draw in enumerate(samplers)])

    sampler = by_row if any(settings["temp"] for settings in requests) else None
    return _vlm_step(model, processor, prompt, len(requests), sampler=sampler, **options)


def vlm_server_batches(
    model: Any, processor: Any, prompt: list[int], requests: Sequence[Settings], rows: int = 1
) -> NextTokens:
    """A batch of `rows` copies for each request: mlx-vlm's server batches only equal settings."""
    from mlx_vlm.server.generation import _PositionedTargetSampler

    def sampler(temp: float, top_p: float = 1.0, top_k: int = 0, min_p: float = 0.0) -> Any:
        # The server has no min_p.
        settings = {"temperature": temp, "top_p": top_p, "top_k": top_k, "seed": 0}
        return _PositionedTargetSampler(**settings) if temp else None

    steps = [_vlm_step(model, processor, prompt, rows, sampler=sampler(**x)) for x in requests]
    return lambda: [token for step in steps for token in step()]


def _vlm_step(
    model: Any, processor: Any, prompt: list[int], rows: int, **options: Any
) -> NextTokens:
    batch = VLMBatchGenerator(
        *(model.language_model, processor),
        max_tokens=_ENDLESS,
        prefill_batch_size=rows,
        stream=_stream(),
        **{"compute_logprobs": False} | options,
    )
    inputs = model.get_input_embeddings(mx.array([prompt]), None).to_dict()
    inputs = {name: value for name, value in inputs.items() if value is not None}
    batch.insert([prompt] * rows, prompt_kwargs=[inputs] * rows)

    def step() -> list[int]:
        while not (responses := batch.next()[1]):  # The prompts come first.
            if not batch.has_work:
                raise RuntimeError("The requests have ended. Take the processor's end tokens away.")
        return [response.token for response in responses]

    return step


def step_seconds(
    host: str, builders: Mapping[str, Callable[[], NextTokens]], steps: int
) -> tuple[dict[tuple[str, bool], float], dict[tuple[str, bool], list[list[int]]]]:
    """The median seconds of a step and the tokens of all, by name and by whether it is patched.

    Every batch takes one step in turn, so that all have the same context and the same machine.
    """
    batches = {
        (name, patched): build() for patched in (False, True) for name, build in builders.items()
    }
    seconds, tokens = defaultdict(list), defaultdict(list)
    for step in range(_WARM_UP_STEPS + steps):
        for patched in (False, True):
            with patch(host) if patched else nullcontext():
                # The step right after the patch's trials is slower, so the batches take it in turn.
                for name in [*builders][:: 1 if step % 2 else -1]:
                    start = time.perf_counter()
                    tokens[name, patched].append(batches[name, patched]())
                    mx.synchronize()  # The hosts return while their next step runs.
                    seconds[name, patched].append(time.perf_counter() - start)
    return {key: statistics.median(x[_WARM_UP_STEPS:]) for key, x in seconds.items()}, dict(tokens)


def _stream() -> mx.Stream:
    return mx.default_stream(mx.default_device())

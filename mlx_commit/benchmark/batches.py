"""Steps of the hosts' batched generation, model included, for eight requests that differ.

Needs the ``models`` extra.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import mlx.core as mx
from mlx_lm import sample_utils
from mlx_lm.generate import BatchGenerator as LMBatchGenerator
from mlx_vlm.generate import BatchGenerator as VLMBatchGenerator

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


def lm_batch(model: Any, prompt: list[int], requests: Sequence[Settings]) -> NextTokens:
    """One batch with a sampler for each row, as mlx-lm's server builds it."""
    batch = LMBatchGenerator(model, max_tokens=_ENDLESS, stream=_stream())
    samplers = [sample_utils.make_sampler(**settings) for settings in requests]
    batch.insert([prompt] * len(requests), samplers=samplers)
    return lambda: [response.token for response in batch.next_generated()]


def vlm_server_batches(
    model: Any, processor: Any, prompt: list[int], requests: Sequence[Settings], rows: int = 1
) -> NextTokens:
    """A batch of `rows` copies for each request: mlx-vlm's server batches only equal settings."""
    from mlx_vlm.server.generation import _PositionedTargetSampler

    def sampler(temp: float, top_p: float = 1.0, top_k: int = 0, min_p: float = 0.0) -> Any:
        # The server has no min_p.
        settings = {"temperature": temp, "top_p": top_p, "top_k": top_k, "seed": 0}
        return _PositionedTargetSampler(**settings) if temp else None

    steps = [vlm_step(model, processor, prompt, rows, sampler=sampler(**x)) for x in requests]
    return lambda: [token for step in steps for token in step()]


def vlm_step(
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


def _stream() -> mx.Stream:
    return mx.default_stream(mx.default_device())

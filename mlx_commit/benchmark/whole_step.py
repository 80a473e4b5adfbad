"""A whole denoising step of DiffusionGemma through ``mlx_vlm.generate``, patched and not.

The model has the real head's shape, random weights and a body of two small layers. So a step is
nearly all vocabulary stage, and the head's matmul is its floor. Needs the ``models`` extra.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple
from unittest import mock

import mlx.core as mx
import mlx_vlm
from mlx_vlm.models import diffusion_gemma
from mlx_vlm.tokenizer_utils import NaiveStreamingDetokenizer
from mlx_vlm.utils import StoppingCriteria
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mlx_commit import patch, token_stats
from mlx_commit.benchmark.timing import peak_bytes, seconds_once

CANVAS, WIDTH, VOCAB = 256, 2816, 262144
SIDES: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "host": nullcontext,
    "exact": lambda: patch("diffusion_gemma"),
    "sparse": lambda: patch("diffusion_gemma", self_conditioning="sparse"),
}
_PROMPT = "<5> <9> <20> <33>"
_RANDOM_ROWS = 4096
_FIRST_TEMPERATURE = 0.8


class StepCost(NamedTuple):
    seconds: float
    peak_bytes: int  # Of the whole generation, beyond the weights.
    token_ids: list[int]  # What the generation wrote, to compare the sides by.


class WholeStep(NamedTuple):
    head_seconds: float
    entropy: float  # In nats, of a typical position. The sparse form's work grows with it.
    sides: dict[str, StepCost]

    def agreement(self, side: str, other: str = "host") -> float:
        """The share of positions at which two sides wrote the same token."""
        pairs = zip(self.sides[side].token_ids, self.sides[other].token_ids, strict=True)
        return statistics.mean(a == b for a, b in pairs)


def build_model(canvas: int = CANVAS, width: int = WIDTH, vocab: int = VOCAB) -> Any:
    """In float32. At the default shape its table takes 3 GB."""
    body = {
        "vocab_size": vocab,
        "hidden_size": width,
        "num_hidden_layers": 2,
        "intermediate_size": 64,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "num_global_key_value_heads": 1,
        "head_dim": 16,
        "global_head_dim": 16,
    }
    config = {"model_type": "diffusion_gemma", "text_config": body, "canvas_length": canvas}
    mx.random.seed(0)
    model = diffusion_gemma.Model(diffusion_gemma.ModelConfig.from_dict(config))
    decoder = model.model.decoder
    decoder.embed_tokens.weight = _random_table(vocab, width)
    # Without random signs the tied head echoes its input, and every distribution is a spike.
    decoder.norm.weight = 3 * _random_signs(width)
    model.eval()
    mx.eval(model.parameters())
    return model


def measure(
    model: Any, sides: Sequence[str] = tuple(SIDES), steps: int = 1, turns: int = 1
) -> WholeStep:
    """Each side's median step, over ``turns`` generations of ``steps`` steps.

    The sides and the head's matmul take turns, so that drift in the machine hits all alike.
    """
    table = model.model.decoder.embed_tokens
    vocab, width = table.weight.shape
    tokenizer = _numbered_words(vocab)
    hidden = 3 * mx.random.normal((1, model.config.canvas_length, width), key=mx.random.key(0))
    # This also warms up the matmul.
    stats = token_stats(table.as_linear(hidden), temperature=_FIRST_TEMPERATURE, softcap=30.0)
    entropy = float(stats.entropy.mean())
    del stats

    head = partial(table.as_linear, hidden)
    head_seconds = [seconds_once(head)]
    runs: dict[str, list[StepCost]] = {side: [] for side in sides}
    for side in [*sides] * turns:
        with SIDES[side]():
            runs[side].append(_generate(model, tokenizer, steps))
        head_seconds.append(seconds_once(head))
    costs = {side: sorted(each)[turns // 2] for side, each in runs.items()}
    return WholeStep(statistics.median(head_seconds), entropy, costs)


def _generate(model: Any, tokenizer: Any, steps: int) -> StepCost:
    starts, texts = [], []
    decoder_logits = model.diffusion_decoder_logits

    def start_step(*args: Any, **kwargs: Any) -> Any:
        starts.append(time.perf_counter())  # The host has just waited for the step before.
        return decoder_logits(*args, **kwargs)

    def generate() -> list[mx.array]:
        result = mlx_vlm.generate(
            *(model, tokenizer, _PROMPT),
            max_tokens=model.config.canvas_length,
            # The first step has no self-conditioning, and the last takes only an argmax.
            max_denoising_steps=steps + 2,
            diffusion_sampler="confidence-threshold",
            stopping_criteria=lambda _: False,
            temperature=0.0,
            seed=0,
        )
        texts.append(result.text)
        return []

    with mock.patch.object(type(model), "diffusion_decoder_logits", staticmethod(start_step)):
        peak = peak_bytes(generate)
    seconds = statistics.median(end - start for start, end in pairwise(starts[1:]))
    return StepCost(seconds, peak, [int(word.strip("<>")) for word in texts[0].split()])


def _random_table(vocab: int, width: int) -> mx.array:
    """Copies of one random block, each with its own signs: drawing it all would take a minute."""
    block = mx.random.normal((_RANDOM_ROWS, width), scale=width**-0.5)
    copies = block * _random_signs(-(-vocab // _RANDOM_ROWS), 1, width)
    return copies.reshape(-1, width)[:vocab]


def _random_signs(*shape: int) -> mx.array:
    return mx.where(mx.random.bernoulli(shape=shape), 1.0, -1.0)


def _numbered_words(vocab: int) -> Any:
    """A tokenizer in which token ``i`` is the word "<i>"."""
    words = Tokenizer(models.WordLevel({f"<{i}>": i for i in range(vocab)}, unk_token="<2>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<0>", eos_token="<1>")
    tokenizer.stopping_criteria = StoppingCriteria([1], tokenizer)
    tokenizer.detokenizer = NaiveStreamingDetokenizer(tokenizer)
    return tokenizer

"""Tokens for each pass of SmolLM2 360M, with the 135M drafting. These are counts, not times."""

import os
from functools import cache

import mlx.core as mx
import mlx_lm
from mlx_lm import sample_utils

from mlx_commit.integrations.causal import load_causal
from tests.requirements import require_model

DRAFTS, TEMPERATURE = 6, 1.0
PROMPTS = (
    "Write a story about a lighthouse keeper.",
    "Explain how a hash table works.",
    "Write a Python function that merges two sorted lists.",
    "Give me some advice for a first job interview.",
    "Why is the sky blue?",
    "Plan a weekend in Rome.",
)
TOKENS = int(os.environ.get("BENCH_DRAFT_TOKENS", "80"))  # for each prompt


@cache
def models():
    """The target and the drafter."""
    names = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
    return tuple(load_causal(require_model(name)) for name in names)


def through_mlx_lm():
    """Tokens a pass through `mlx_lm.stream_generate`, under whatever patch is in force."""
    target, drafter = models()
    options = {"draft_model": drafter.module, "num_draft_tokens": DRAFTS}
    mx.random.seed(0)
    tokens = passes = 0
    for prompt in PROMPTS:
        options["sampler"] = sample_utils.make_sampler(TEMPERATURE)
        ids = list(target.encode(prompt))
        responses = mlx_lm.stream_generate(target.module, target.tokenizer, ids, TOKENS, **options)
        drafted = [response.from_draft for response in responses]
        tokens += len(drafted)
        passes += drafted[:-1].count(False) + 1
    return tokens / passes

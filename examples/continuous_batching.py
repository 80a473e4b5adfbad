"""A small serving engine. Requests join and leave one batch, and one call samples for them all."""

import sys
from collections import deque

import mlx.core as mx
from mlx_lm.models.cache import BatchKVCache, make_prompt_cache

from mlx_commit.decoding import BatchSampler, Sampling
from mlx_commit.integrations import grammars
from mlx_commit.integrations.causal import load_causal

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE, MAX_TOKENS = 3, 16

lm = load_causal(MODEL)
year = grammars.matcher(lm, grammars.from_regex("[0-9]{4}"))
waiting = deque(
    [
        ("What is the capital of France?", Sampling()),
        ("In which year did people first land on the Moon?", Sampling(grammar=year)),
        ("Name a fruit.", Sampling(0.8, top_p=0.9, seed=1)),
        ("Write a line about the sea.", Sampling(1.0, min_p=0.1, frequency_penalty=0.5, seed=2)),
    ]
)


def prefilled(prompt):
    """A batch cache of one row, with all of the prompt but its last token."""
    cache = make_prompt_cache(lm.module)
    lm.module(mx.array([prompt[:-1]]), cache=cache)
    return [BatchKVCache.merge([layer]) for layer in cache]


sampler, cache = BatchSampler(), []
questions, answers, newest = {}, {}, {}
while waiting or sampler.rows:
    while waiting and len(sampler.rows) < BATCH_SIZE:
        question, sampling = waiting.popleft()
        prompt = lm.encode(question)
        if sampler.rows:
            for layer, joining in zip(cache, prefilled(prompt), strict=True):
                layer.extend(joining)
        else:
            cache = prefilled(prompt)
        row = sampler.add(sampling, prompt)
        questions[row], answers[row], newest[row] = question, [], prompt[-1]

    rows = sampler.rows
    logits = lm.module(mx.array([[newest[row]] for row in rows]), cache=cache)
    for row, token in zip(rows, sampler(logits[:, -1]).ids.tolist(), strict=True):
        newest[row] = token
        if token >= 0:  # A row that can draw nothing gets -1, and ends alone.
            answers[row].append(token)
        if token in (-1, *lm.stop_token_ids) or len(answers[row]) == MAX_TOKENS:
            print(f"{questions.pop(row)} -> {lm.decode(answers.pop(row))!r}")
            sampler.remove(row)
            del newest[row]

    if 0 < len(sampler.rows) < len(rows):
        for layer in cache:
            layer.filter([rows.index(row) for row in sampler.rows])

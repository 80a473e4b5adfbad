"""A small engine. Requests join and leave one batch, and one call verifies all their drafts."""

import sys
from collections import deque
from types import SimpleNamespace

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from mlx_commit import token_logprobs
from mlx_commit.decoding import BatchSampler, PromptLookup, Sampling
from mlx_commit.integrations import grammars
from mlx_commit.integrations.caches import Tentative, draft_limit
from mlx_commit.integrations.causal import load_causal

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE, MAX_TOKENS, DRAFT_TOKENS = 3, 16, 3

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
    return [layer.merge([layer]) for layer in cache]


sampler, lookup, cache = BatchSampler(), PromptLookup(DRAFT_TOKENS), []
requests = {}
while waiting or sampler.rows:
    while waiting and len(sampler.rows) < BATCH_SIZE:
        question, sampling = waiting.popleft()
        prompt = lm.encode(question)
        if sampler.rows:
            for layer, joining in zip(cache, prefilled(prompt), strict=True):
                layer.extend(joining)
        else:
            cache = prefilled(prompt)
        row = sampler.add(sampling, prompt, stop_token_ids=lm.stop_token_ids)
        requests[row] = SimpleNamespace(
            question=question, prompt=prompt, answer=[], logprob=0, passes=0
        )

    # A pass reads each row's newest token and its draft, which -1 pads.
    rows = sampler.rows
    texts = [[*requests[row].prompt, *requests[row].answer] for row in rows]
    room = (
        DRAFT_TOKENS if max(map(len, texts)) + DRAFT_TOKENS <= draft_limit(lm.module, cache) else 0
    )
    inputs = mx.array([[text[-1], *lookup(text), *[-1] * room][: 1 + room] for text in texts])
    tentative = Tentative(lm.module, cache)
    logits = tentative(mx.maximum(inputs, 0))
    token_ids, lengths = sampler.verify(
        logits,
        inputs[:, 1:],
        stop_token_ids=lm.stop_token_ids,
        max_length=mx.array([MAX_TOKENS - len(requests[row].answer) for row in rows]),
    )
    logprobs = token_logprobs(logits, mx.maximum(token_ids, 0))
    tentative.keep(lengths.tolist())  # The cache gives the rejected drafts back.

    for place, (row, length) in enumerate(zip(rows, lengths.tolist(), strict=True)):
        request = requests[row]
        request.answer += token_ids[place].tolist()[:length]
        request.logprob += sum(logprobs[place].tolist()[:length])
        request.passes += 1
        # A row that can draw nothing has the length 0, and ends alone.
        has_ended = (
            not length or request.answer[-1] in lm.stop_token_ids or sampler.is_complete(row)
        )
        if has_ended or len(request.answer) == MAX_TOKENS:
            figures = f"{len(request.answer)} tokens in {request.passes} passes"
            print(f"{request.question} -> {lm.decode(request.answer)!r}")
            print(f"    {figures}, log-probability {request.logprob:.1f}")
            sampler.remove(row)
            del requests[row]

    if 0 < len(sampler.rows) < len(rows):
        for layer in cache:
            layer.filter([rows.index(row) for row in sampler.rows])

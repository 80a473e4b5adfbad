"""`decode_tokens` with SmolLM2 135M drafting for 360M, beside mlx-lm's own speculation.

Passes are counted over at least 2,000 tokens a side, or `BENCH_DRAFT_TOKENS` in a trial. On a CPU
that takes minutes. A speed is that count over the time of a pass of one decode by itself.
"""

import dataclasses
import itertools
import json
import os
import time
from functools import partial

import mlx.core as mx
import pytest

from bench.together import logits_of, together
from mlx_commit.decoding import ModelDrafter, Sampling, decode_tokens

drafting = pytest.importorskip("bench.drafting")
causal = pytest.importorskip("mlx_commit.integrations.causal")
grammars = pytest.importorskip("mlx_commit.integrations.grammars")
generate = pytest.importorskip("mlx_lm.generate")
sample_utils = pytest.importorskip("mlx_lm.sample_utils")

pytestmark = pytest.mark.models

TOKENS = int(os.environ.get("BENCH_DRAFT_TOKENS", "2000"))
LONGEST_ANSWER = min(140, TOKENS // 3)
TIMED_PASSES = 3
SHORT_TEXT = {"type": "string", "maxLength": 100}
SCHEMA = {
    "type": "object",
    "properties": {
        "title": SHORT_TEXT,
        "points": {"type": "array", "items": SHORT_TEXT, "minItems": 3, "maxItems": 4},
    },
    "required": ["title", "points"],
    "additionalProperties": False,
}


def ours(sampling, prompt, stopping, seed, target, drafter):
    """The tokens of each pass."""
    model = causal.CachedModel(target, vocab_size=drafting.models()[0].vocab_size)
    drafter = drafter and ModelDrafter(causal.CachedModel(drafter), drafting.DRAFTS)
    sampling = dataclasses.replace(sampling, seed=seed)
    for step in decode_tokens(model, prompt, stopping, sampling=sampling, drafter=drafter):
        yield step.token_ids


def theirs(sampling, prompt, stopping, seed, target, drafter):
    mx.random.seed(seed)
    options = {"num_draft_tokens": drafting.DRAFTS, "max_tokens": stopping.max_tokens}
    options["sampler"] = sample_utils.make_sampler(sampling.temperature, sampling.top_p)
    kept, steps = (
        [],
        generate.speculative_generate_step(mx.array(prompt), target, drafter, **options),
    )
    for token, _, is_draft in steps:
        kept.append(token)
        if token in stopping.stop_token_ids:
            break
        if not is_draft:
            yield kept
            kept = []
    if kept:
        yield kept


def decodes(loop, sampling, suffix=""):
    """Any number of answers, each a function of the two modules."""
    lm, _ = drafting.models()
    for seed, text in enumerate(itertools.cycle(drafting.PROMPTS)):
        prompt = lm.encode(text + suffix)
        yield partial(loop, sampling, prompt, lm.stopping(prompt, LONGEST_ANSWER), seed)


def seconds_a_pass(passes):
    next(passes)  # The first reads the prompt.
    start = time.perf_counter()
    count = len(list(itertools.islice(passes, TIMED_PASSES)))
    return (time.perf_counter() - start) / count


def measure(run, work, source):
    """Report a side's figures. Returns its tokens a pass, and the tokens of each answer."""
    modules, answers, tokens = [lm.module for lm in drafting.models()], [], 0
    while tokens < TOKENS:
        count = int(1.2 * (TOKENS - tokens) / LONGEST_ANSWER) + 1  # Some will end early.
        wave = [lambda *pair, run=run: list(run(*pair)) for run in itertools.islice(source, count)]
        answers += together(wave, *modules)
        tokens = sum(len(kept) for passes in answers for kept in passes)
    per_pass = tokens / sum(map(len, answers))
    run.note(f"{work}: tokens a pass", per_pass, "")
    run.note(f"{work}: tokens a second", per_pass / seconds_a_pass(next(source)(*modules)), "")
    return per_pass, [[token for kept in passes for token in kept] for passes in answers]


def test_sharing_the_matmuls_changes_no_logits(run):
    module = drafting.models()[1].module
    first, second = (generate.make_prompt_cache(module) for _ in range(2))
    logits_of(module, [([5, 6], first)])
    shared = logits_of(module, [([7, 8], first), ([9], second)])
    assert mx.allclose(shared[0], module(mx.array([[5, 6, 7, 8]]))[:, 2:], atol=1e-3)
    assert mx.allclose(shared[1], module(mx.array([[9]])), atol=1e-3)


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 0.95), (0.7, 0.9)])
def test_against_mlx_lm(run, temperature, top_p):
    sampling = Sampling(temperature, top_p=top_p)
    work = f"temperature {temperature:g}, top_p {top_p:g}"
    with_blocks, _ = measure(run, f"{work}, decode_tokens", decodes(ours, sampling))
    with_matches, _ = measure(run, f"{work}, mlx-lm", decodes(theirs, sampling))
    run.judge(f"tokens a pass over mlx-lm's, {work}", with_blocks / with_matches)


def test_a_schema_and_a_penalty(run):
    lm, _ = drafting.models()
    grammar = grammars.matcher(lm, grammars.from_json_schema(SCHEMA))
    sampling = Sampling(0.7, top_p=0.9, presence_penalty=0.5, grammar=grammar)
    work = "a JSON schema and a presence penalty"
    _, answers = measure(run, work, decodes(ours, sampling, " Give a title and points, in JSON."))
    ended = [json.loads(lm.decode(ids)) for ids in answers if len(ids) < LONGEST_ANSWER]
    assert all(list(answer) == ["title", "points"] for answer in ended)
    run.note(f"{work}: answers that ended, all of which parse", len(ended), "")


def test_without_drafts(run):
    passes = next(decodes(ours, Sampling(0.7, top_p=0.9)))(drafting.models()[0].module, None)
    run.note("SmolLM2 360M without drafts: tokens a second", 1 / seconds_a_pass(passes), "")

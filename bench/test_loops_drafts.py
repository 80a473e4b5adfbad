"""`decode_tokens` with SmolLM2 135M drafting for 360M, beside mlx-lm's own speculation.

Each side writes 2,000 tokens, or `BENCH_DRAFT_TOKENS` in a trial. On a CPU that takes minutes.
"""

import itertools
import json
import os
import time

import mlx.core as mx
import pytest

from mlx_commit.decoding import Sampling, decode_tokens

drafting = pytest.importorskip("bench.drafting")
grammars = pytest.importorskip("mlx_commit.integrations.grammars")
mlx_lm = pytest.importorskip("mlx_lm")

pytestmark = [pytest.mark.target, pytest.mark.usefixtures("native")]

TOKENS = int(os.environ.get("BENCH_DRAFT_TOKENS", "2000"))
LONGEST_ANSWER = 170
WORK = f"SmolLM2 135M for 360M, {drafting.DRAFTS} drafts"
SHORT_TEXT = {"type": "string", "maxLength": 120}
SCHEMA = {
    "type": "object",
    "properties": {
        "title": SHORT_TEXT,
        "points": {"type": "array", "items": SHORT_TEXT, "minItems": 1, "maxItems": 3},
    },
    "required": ["title", "points"],
    "additionalProperties": False,
}


def rates(answer, suffix=""):
    """Tokens a pass and a second. `answer(prompt, limit)` gives its tokens and its passes."""
    lm, _ = drafting.models()
    prompts = itertools.cycle(lm.encode(text + suffix) for text in drafting.PROMPTS)
    mx.random.seed(0)
    tokens, passes, start = 0, 0, time.perf_counter()
    while tokens < TOKENS:
        written, taken = answer(next(prompts), min(LONGEST_ANSWER, TOKENS - tokens))
        tokens, passes = tokens + written, passes + taken
    return tokens / passes, tokens / (time.perf_counter() - start)


def ours(sampling, check=lambda result: None, drafts=drafting.DRAFTS):
    lm, small = drafting.models()

    def answer(prompt, limit):
        stopping, drafter = lm.stopping(prompt, limit), small.drafter(drafts) if drafts else None
        decoding = decode_tokens(lm.model(), prompt, stopping, sampling=sampling, drafter=drafter)
        check(result := decoding.finish().result)
        return len(result.token_ids), result.forward_passes

    return answer


def theirs(temperature, top_p):
    lm, small = drafting.models()
    options = {"draft_model": small.module, "num_draft_tokens": drafting.DRAFTS}
    options["sampler"] = mlx_lm.sample_utils.make_sampler(temperature, top_p)

    def answer(prompt, limit):
        responses = mlx_lm.stream_generate(lm.module, lm.tokenizer, [*prompt], limit, **options)
        drafted = [response.from_draft for response in responses]
        return len(drafted), drafted[:-1].count(False) + 1

    return answer


@pytest.mark.parametrize(("temperature", "top_p", "gain"), [(1.0, 0.95, 1.55), (0.7, 0.9, 1.3)])
def test_against_mlx_lm(target, temperature, top_p, gain):
    sides = {
        "decode_tokens": rates(ours(Sampling(temperature, top_p=top_p))),
        "mlx-lm": rates(theirs(temperature, top_p)),
    }
    work = f"{WORK}, temperature {temperature:g}, top_p {top_p:g}"
    for name, (per_pass, per_second) in sides.items():
        target(f"{work}, {name}: tokens a pass", per_pass, unit="")
        target(f"{work}, {name}: tokens a second", per_second, unit="")
    ratio = sides["decode_tokens"][0] / sides["mlx-lm"][0]
    target(f"{work}: tokens a pass, over mlx-lm's", ratio, at_least=gain)


def test_a_schema_and_a_penalty(target):
    lm, _ = drafting.models()
    grammar, ended = grammars.matcher(lm, grammars.from_json_schema(SCHEMA)), []

    def check(result):
        if result.stop_reason != "length":
            ended.append(json.loads(lm.decode(result.token_ids)))

    sampling = Sampling(0.7, top_p=0.9, presence_penalty=0.5, grammar=grammar)
    per_pass, per_second = rates(ours(sampling, check), " Answer in JSON, with a title and points.")
    assert {tuple(answer) for answer in ended} == {("title", "points")}
    work = f"{WORK}, a JSON schema and a presence penalty"
    target(f"{work}: tokens a pass", per_pass, unit="")
    target(f"{work}: tokens a second", per_second, unit="")
    target(f"{work}: answers that ended, all of which parse", len(ended), unit="")


def test_without_drafts(target):
    """One answer is enough for a speed."""
    lm, _ = drafting.models()
    answer, start = ours(Sampling(0.7, top_p=0.9, seed=0), drafts=0), time.perf_counter()
    tokens, _ = answer(lm.encode(drafting.PROMPTS[0]), min(LONGEST_ANSWER, TOKENS))
    speed = tokens / (time.perf_counter() - start)
    target("SmolLM2 360M without drafts: tokens a second", speed, unit="")

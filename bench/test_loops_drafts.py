"""`decode_tokens` with SmolLM2 135M drafting for 360M, beside mlx-lm's own speculation.

Passes are counted over many answers at once. A speed is that count over the time of a pass of one
decode by itself.
"""

import itertools
import json
import time

import mlx.core as mx
import pytest

from mlx_commit.decoding import GREEDY, Sampling

drafting = pytest.importorskip("bench.drafting")
together = pytest.importorskip("bench.together")
grammars = pytest.importorskip("mlx_commit.integrations.grammars")

pytestmark = pytest.mark.models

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


def seconds_a_pass(loop, sampling, suffix="", with_drafts=True):
    lm, small = drafting.models()
    prompt, drafter = lm.encode(drafting.PROMPTS[0] + suffix), small.module if with_drafts else None
    passes = loop(sampling, prompt, lm.stopping(prompt, 64), 0, lm.module, drafter)
    next(passes)  # The first reads the prompt.
    start = time.perf_counter()
    count = len(list(itertools.islice(passes, TIMED_PASSES)))
    return (time.perf_counter() - start) / count


def note(run, work, answers, seconds):
    per_pass = drafting.tokens_a_pass(answers)
    run.note(f"{work}: tokens a pass", per_pass, "")
    run.note(f"{work}: tokens a second", per_pass / seconds, "")


def test_sharing_the_matmuls_changes_no_logits(run):
    for lm in drafting.models():
        model = together.Llama(lm.module)
        first, second = model.new_memory(), model.new_memory()
        model.logits([([5, 6, 11], 0, first)])  # The last of these is taken back.
        shared = map(mx.array, model.logits([([7, 8], 2, first), ([9], 0, second)]))
        assert mx.allclose(next(shared), lm.module(mx.array([[5, 6, 7, 8]]))[0, 2:], atol=1e-3)
        assert mx.allclose(next(shared), lm.module(mx.array([[9]]))[0], atol=1e-3)


def test_a_replay_has_the_passes_of_a_real_run(run):
    real = drafting.answers(drafting.through_mlx_lm, GREEDY, count=2, longest=20)
    assert drafting.replayed_by_mlx_lm(real, GREEDY) == real


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 0.95), (0.7, 0.9)])
def test_against_mlx_lm(run, temperature, top_p):
    sampling = Sampling(temperature, top_p=top_p)
    work = f"temperature {temperature:g}, top_p {top_p:g}"
    ours = drafting.answers(drafting.through_decode_tokens, sampling)
    theirs = drafting.replayed_by_mlx_lm(ours, sampling)
    seconds = seconds_a_pass(drafting.through_decode_tokens, sampling)
    note(run, f"{work}, decode_tokens", ours, seconds)
    note(run, f"{work}, mlx-lm", theirs, seconds_a_pass(drafting.through_mlx_lm, sampling))
    gain, error = drafting.gain(ours, theirs)
    run.judge(f"tokens a pass over mlx-lm's, {work}", gain)
    run.note("its standard error", error)


def test_a_schema_and_a_penalty(run):
    lm, _ = drafting.models()
    grammar = grammars.matcher(lm, grammars.from_json_schema(SCHEMA))
    sampling = Sampling(0.7, top_p=0.9, presence_penalty=0.5, grammar=grammar)
    request = drafting.through_decode_tokens, sampling, " Give a title and points, in JSON."
    work, longest = "a JSON schema and a presence penalty", 140
    answers = drafting.answers(*request, count=2 * len(drafting.PROMPTS), longest=longest)
    note(run, work, answers, seconds_a_pass(*request))
    ended = [json.loads(lm.decode(x.token_ids)) for x in answers if len(x.token_ids) < longest]
    assert ended and all(list(answer) == ["title", "points"] for answer in ended)
    run.note(f"{work}: answers that ended, all of which parse", len(ended), "")


def test_without_drafts(run):
    sampling = Sampling(0.7, top_p=0.9)
    seconds = seconds_a_pass(drafting.through_decode_tokens, sampling, with_drafts=False)
    run.note("SmolLM2 360M without drafts: tokens a second", 1 / seconds, "")

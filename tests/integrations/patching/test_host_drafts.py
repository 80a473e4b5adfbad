"""mlx-lm's own loops with our drafts: the host's tokens, and caches that the host can reuse."""

import copy
import importlib
import itertools
import logging
import random
from contextlib import closing
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import sample_utils
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_commit import patch
from mlx_commit.decoding.drafts import sizing
from mlx_commit.decoding.drafts.passages import common_length
from mlx_commit.integrations import caches
from mlx_commit.integrations.patching.lm import steps, toy
from mlx_commit.integrations.patching.lm.constraint import Constraint
from tests.decoding.toys import END, digits
from tests.integrations import architectures
from tests.integrations.patching.test_host_speculation import TARGET, assert_follows

pytestmark = pytest.mark.usefixtures("native")

host = importlib.import_module("mlx_lm.generate")
build = cache(architectures.build)
# A plain cache, a sliding window, gated delta beside attention, and a state that is read again.
KINDS = "llama", "gemma3_text", "qwen3_next", "mamba2"
PROMPT = [3, 4, 5, 6, 3, 4, 5, 7, 3, 4]


def narrowed(**penalties):
    """A bias leaves a random model few tokens, and a penalty keeps it from repeating one."""
    penalties |= {"frequency_penalty": 0.7, "frequency_context_size": 5}
    return sample_utils.make_logits_processors(dict.fromkeys(range(3, 8), 30.0), **penalties)


class Eager(sizing.Sizer):
    """Sends guesses whatever they cost, but queues a plain pass now and then."""

    def width(self, guesses, context):
        return 1 if context % 7 == 0 else 1 + min(max(len(x.token_ids) for x in guesses), 12)

    def should_wait(self, guesses, context, is_sized):
        return context % 2 == 0

    def learn(self, *_):
        pass


@pytest.fixture
def drafting(monkeypatch):
    monkeypatch.setattr(steps, "Sizer", lambda *_, **__: Eager(None))
    return partial(patch, "mlx_lm", drafts=True)


def assert_holds(model, prompt_cache, token_ids):
    """The next token's logits are those after a fresh reading of these tokens."""
    fresh = make_prompt_cache(model)
    model(mx.array([token_ids]), cache=fresh)
    expected, found = (
        model(mx.array([[9]]), cache=x) for x in (fresh, copy.deepcopy(prompt_cache))
    )
    assert mx.allclose(found, expected, atol=2e-3)


def alone(model, count=40, **options):
    options = {"max_tokens": count, "logits_processors": narrowed()} | options
    return list(host.generate_step(mx.array(PROMPT), model, **options))


def assert_same(found, expected):
    assert [pair[0] for pair in found] == [pair[0] for pair in expected]
    assert all(mx.allclose(x[1], y[1], atol=2e-3) for x, y in zip(found, expected, strict=True))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in KINDS),
        ("llama", {"max_kv_size": 12}),
        ("llama", {"logits_processors": narrowed(repetition_penalty=1.02)}),
    ],
)
def test_one_request_has_the_hosts_tokens_and_logprobs(name, options, drafting):
    expected = alone(build(name), **options)
    with drafting() as applied:
        assert_same(alone(build(name), **options), expected)
    assert 0 < applied.drafted["kept"] < applied.drafted["guessed"]
    assert applied.drafted["passes"] + applied.drafted["kept"] >= 31


def test_a_cache_is_quantised_at_the_same_token(drafting):
    model = architectures.build("llama", head_dim=32)
    options = {"kv_bits": 4, "kv_group_size": 32, "quantized_kv_start": 27}
    expected = alone(model, **options)
    with drafting() as applied:
        assert_same(alone(model, **options), expected)
    assert applied.drafted["kept"]


@pytest.mark.parametrize("name", KINDS)
def test_a_caller_that_stops_inside_a_draft_gets_a_cache_of_what_it_saw(name, drafting):
    model = build(name)
    with drafting():
        for count in range(14, 18):
            options = {"prompt_cache": make_prompt_cache(model), "logits_processors": narrowed()}
            with closing(host.generate_step(mx.array(PROMPT), model, **options)) as pairs:
                seen = [token for token, _ in itertools.islice(pairs, count)]
            assert_holds(model, options["prompt_cache"], PROMPT + seen)


def test_no_draft_passes_an_end_token(drafting):
    model = toy.ToyModel(period=10**6)
    prompt_cache, prompt = make_prompt_cache(model), [*range(8), *range(8), 0]
    with drafting() as applied:
        tokenizer = mock.Mock(TokenizerWrapper, eos_token_ids={6})
        responses = host.stream_generate(model, tokenizer, prompt, prompt_cache=prompt_cache)
        assert [next(responses).token for _ in range(6)] == [1, 2, 3, 4, 5, 6]
        assert prompt_cache[0].offset == len(prompt) + 6  # The loop has not been closed.
    assert applied.drafted["kept"] >= 3


def batch(model, requests, cancelled=()):
    """Each request's responses. One joins at every other step."""
    found, waiting = {}, list(requests)
    with closing(
        host.BatchGenerator(model, completion_batch_size=3, prefill_batch_size=2)
    ) as engine:
        for step in itertools.count():
            if waiting and step % 2 == 0:
                (uid,) = engine.insert(**{name: [x] for name, x in waiting.pop(0).items()})
                found[uid] = []
            reading, responses = engine.next()
            for response in responses:
                found[response.uid].append(response)
            engine.remove([uid for uid in cancelled if len(found.get(uid, ())) > 5])
            if not (waiting or reading or responses):
                return [responses for uid, responses in found.items() if uid not in cancelled]


def requests(**shared):
    source = random.Random(0)
    plain = [
        {
            "prompts": source.choices(range(3, 8), k=source.randint(1, 20)),
            "max_tokens": source.randint(15, 30),
            "logits_processors": narrowed(presence_penalty=0.1 * (number % 2)),
        }
        | shared
        for number in range(6)
    ]
    plain[2]["stop_sequences"] = host.StopSequences([(x, x) for x in range(3, 8)])
    return plain


@pytest.mark.parametrize("name", KINDS)
def test_a_batch_has_the_hosts_responses_while_requests_come_and_go(name, drafting):
    model, asked = build(name), requests()
    expected = batch(model, copy.deepcopy(asked), cancelled=[1])
    with drafting() as applied:
        found = batch(model, copy.deepcopy(asked), cancelled=[1])
    assert 10 < applied.drafted["kept"] < applied.drafted["guessed"]
    for ours, theirs in zip(found, expected, strict=True):
        assert_same(*([(x.token, x.logprobs) for x in side] for side in (ours, theirs)))
        assert [x.finish_reason for x in ours] == [x.finish_reason for x in theirs]
        assert ours[-1].all_tokens == theirs[-1].all_tokens
        assert_holds(model, ours[-1].prompt_cache, ours[-1].all_tokens)


def test_a_seed_repeats_a_run_whatever_the_drafts(drafting):
    def run():
        mx.random.seed(1)
        sampler = sample_utils.make_sampler(0.5, top_p=0.9, min_p=0.01, top_k=4)
        together = batch(build("llama"), requests(samplers=sampler))
        pairs = alone(build("llama"), sampler=sampler)
        return [[x.token for x in each] for each in together], [token for token, _ in pairs]

    with drafting() as applied:
        drafted = run()
        with pytest.MonkeyPatch.context() as change:
            change.setattr(steps, "MOST_ROWS", 0)
            kept = applied.drafted["kept"]
            assert run() == drafted
    assert applied.drafted["kept"] == kept > 10


class Chain:
    layers = (None,)

    def __call__(self, ids, cache):
        cache[0].update_and_fetch(*[mx.zeros((len(ids), 1, ids.shape[1], 1))] * 2)
        return mx.log(mx.array(np.tile(TARGET, (4, 1))))[ids]


def test_sampled_tokens_follow_the_hosts_distribution(drafting):
    mx.random.seed(0)
    with drafting() as applied:
        sampler = sample_utils.make_sampler(2.0, top_k=3)
        pairs = host.generate_step(mx.array([0]), Chain(), max_tokens=1500, sampler=sampler)
        tokens = [token for token, _ in pairs]
    assert applied.drafted["kept"] > 300
    assert_follows(tokens, TARGET**0.5 * [[1, 1, 1, 0], [1, 0, 1, 1], [1, 1, 1, 0], [1, 1, 0, 1]])


@pytest.mark.parametrize("kind", ["samplers", "logits_processors"])
def test_code_that_we_do_not_know_sees_each_token_once(kind, drafting):
    def run():
        calls, asked = [], requests()

        def sampler(logprobs):
            calls.append(logprobs.shape)
            return mx.argmax(logprobs, axis=-1)

        def processor(tokens, logits):
            calls.append(tokens.tolist())
            return logits

        asked[0][kind] = sampler if kind == "samplers" else [*narrowed(), processor]
        return [[x.token for x in each] for each in batch(build("llama"), asked)], calls

    expected = run()
    with drafting() as applied:
        assert run() == expected
    assert applied.drafted["kept"]


@pytest.mark.parametrize("loop", ["alone", "batch", "draft model"])
def test_a_grammar_holds_and_its_forced_tokens_are_drafted(loop, drafting):
    model, processors = build("llama"), [Constraint(digits("[12]9876543210[34]"), [END])]
    options = {"logits_processors": processors, "max_tokens": 13}
    with drafting() as applied:
        if loop == "batch":
            (responses, _) = batch(model, [{"prompts": PROMPT} | options, requests()[0]])
            tokens = [x.token for x in responses]
        elif loop == "alone":
            tokens = [x[0] for x in alone(model, **options)]
        else:
            tokens = [x[0] for x in speculated(model, build("mamba2"), **options)]
    assert tokens[0] in (1, 2) and tokens[11] in (3, 4)
    assert (tokens[1:11], tokens[12]) == ([*range(9, -1, -1)], END)
    assert applied.drafted["kept"] >= 6


def speculated(model, drafter, **options):
    options = {"max_tokens": 40, "logits_processors": narrowed(), "num_draft_tokens": 3} | options
    return host.speculative_generate_step(mx.array(PROMPT), model, drafter, **options)


@pytest.mark.parametrize("name", KINDS)
def test_a_draft_model_changes_no_greedy_token_on_any_cache(name):
    # No penalty, since the host's two loops show theirs different parts of the prompt.
    model, options = build(name), {"logits_processors": narrowed()[:1]}
    expected = alone(model, **options)
    with patch("mlx_lm") as applied:
        for seed in 0, 1:
            assert_same(list(speculated(model, build(name, seed=seed), **options)), expected)
    assert 0 < applied.drafted["kept"] < applied.drafted["guessed"]


@pytest.mark.parametrize("seed", [0, 1], ids=["always right", "often wrong"])
@pytest.mark.parametrize("is_closed", [False, True])
def test_both_caches_hold_what_was_given_out(seed, is_closed):
    model, drafter = build("gemma3_text"), build("gemma3_text", seed=seed)
    with patch("mlx_lm"):
        for count in 1, 3, 4, 5, 13:
            both = make_prompt_cache(model) + make_prompt_cache(drafter)
            tokens = speculated(model, drafter, prompt_cache=both, max_tokens=count + 9 * is_closed)
            seen = [next(tokens)[0] for _ in range(count)]
            if is_closed:
                tokens.close()
            assert_holds(model, both[: len(both) // 2], PROMPT + seen)
            assert_holds(drafter, both[len(both) // 2 :], PROMPT + seen)


@pytest.mark.parametrize("temperature", [0, 1.0])
@pytest.mark.parametrize("extra", [-20, 4000])
def test_no_model_or_processor_gets_an_id_past_its_vocabulary(extra, temperature):
    def watched(model, vocab):
        def call(ids, cache):
            assert ids.max() < vocab
            return model(ids, cache=cache)

        return type("Watched", (SimpleNamespace,), {"__call__": staticmethod(call)})(
            layers=model.layers
        )

    def processor(tokens, logits):
        assert tokens.max() < logits.shape[-1] == architectures.VOCAB_SIZE
        return logits

    vocab = architectures.VOCAB_SIZE
    drafter = watched(architectures.build("llama", vocab_size=vocab + extra), vocab + extra)
    with patch("mlx_lm"):
        options = {
            "sampler": sample_utils.make_sampler(temperature),
            "logits_processors": [processor],
        }
        assert len(list(speculated(watched(build("llama"), vocab), drafter, **options))) == 40


def test_each_request_is_logged_once_without_its_text(drafting, caplog):
    with drafting(), caplog.at_level(logging.INFO, "mlx_commit"):
        answers = batch(build("llama"), requests(), cancelled=[1])
    assert len(caplog.messages) == 6
    for answer in answers:
        assert any(f"had {len(answer)} tokens in" in line for line in caplog.messages)


def test_ranks_take_no_length_from_a_clock(monkeypatch):
    def guessed(clock):
        monkeypatch.setattr(steps.time, "perf_counter", clock.__next__)
        with patch("mlx_lm", drafts=True) as applied:
            monkeypatch.setenv("MLX_RANK", "0")
            prompt = mx.array([*range(8)] * 9)
            list(host.generate_step(prompt, toy.ToyModel(period=10**6), max_tokens=200))
            monkeypatch.delenv("MLX_RANK")
        return applied.drafted

    steady = guessed(itertools.count())
    assert steady == guessed(2.0**n for n in itertools.count())
    assert steady["kept"] > 150


def test_drafts_are_off_by_default_and_only_for_mlx_lm():
    with patch("mlx_lm") as applied:
        alone(build("llama"))
    assert not applied.drafted
    with pytest.raises(ValueError, match='drafts is for "mlx_lm"'):
        patch("mlx_vlm", drafts=True)


def test_a_seed_repeats_a_run_in_whatever_order_the_prompts_end(drafting):
    """Drafts decide when a place comes free, and so whether a short prompt overtakes a long one."""

    def run(places):
        mx.random.seed(1)
        sizes = {"completion_batch_size": places, "prefill_batch_size": places}
        sampler, found = sample_utils.make_sampler(5.0), {}
        engine = host.BatchGenerator(build("llama"), sampler=sampler, prefill_step_size=4, **sizes)
        engine.insert([PROMPT, PROMPT[:2], PROMPT[:6]], [4] * 3)
        while responses := engine.next_generated():
            for response in responses:
                found.setdefault(response.uid, []).append(response.token)
        return found

    with drafting():
        assert run(1) == run(3)


def test_logits_that_no_kernel_reads_are_drawn_at_each_position(drafting):
    class Exact(toy.ToyModel):
        def __call__(self, inputs, cache):
            return super().__call__(inputs, cache).astype(mx.float64, stream=mx.cpu)

    def run():
        pairs = host.generate_step(mx.array(toy.PROMPTS[0]), Exact(), mx.cpu, max_tokens=30)
        return [token for token, _ in pairs]

    expected = run()
    with drafting() as applied:
        assert run() == expected
    assert applied.drafted["kept"]


def either_loop(model, drafter, both, **options):
    if drafter:
        return speculated(model, drafter, prompt_cache=both, **options)
    options = {"prompt_cache": both, "logits_processors": narrowed()} | options
    return host.generate_step(mx.array(PROMPT), model, **options)


def assert_all_hold(models, both, token_ids):
    size = len(both) // len(models)
    for place, model in enumerate(models):
        assert_holds(model, both[place * size :][:size], token_ids)


@pytest.mark.parametrize("has_drafter", [False, True])
@pytest.mark.parametrize("name", ["gemma3_text", "mamba2"])
def test_an_interrupt_inside_a_draft_leaves_what_was_given_out(name, has_drafter, drafting):
    models = [build(name), build(name, seed=1)][: 1 + has_drafter]
    both, seen = [layer for model in models for layer in make_prompt_cache(model)], []

    def interrupting(draft, *rest):
        if draft and len(seen) > 8:
            raise KeyboardInterrupt
        return common_length(draft, *rest)

    with drafting(), mock.patch.object(steps, "common_length", interrupting):
        tokens = either_loop(models[0], has_drafter and models[1], both)
        with pytest.raises(KeyboardInterrupt):
            seen.extend(token for token, _, *_ in tokens)
    assert_all_hold(models, both, PROMPT + seen)


@pytest.mark.parametrize("has_drafter", [False, True])
def test_a_loop_that_was_left_open_does_not_harm_the_next_turn(has_drafter, drafting):
    models = [build("llama")] * (1 + has_drafter)
    with drafting():
        for count in range(14, 24, 3):
            both = [layer for model in models for layer in make_prompt_cache(model)]
            turn = partial(either_loop, models[0], has_drafter and models[1], both)
            first = turn()
            text = PROMPT + [next(first)[0] for _ in range(count)]
            text += PROMPT + [each[0] for each in turn(max_tokens=2)]
            del first
            assert_all_hold(models, both, text)


def test_a_limit_counts_a_cache_whose_tokens_were_not_given(drafting, monkeypatch):
    monkeypatch.setattr(caches, "draft_limit", lambda *_: 45)
    model = toy.ToyModel(period=10**6)
    model(mx.array([[*range(8)] * 5]), prompt_cache := make_prompt_cache(model))
    with drafting() as applied:
        batch(model, [{"prompts": [*range(8), 0], "caches": prompt_cache, "max_tokens": 20}])
    assert (applied.drafted["tokens"], applied.drafted["guessed"]) == (20, 0)

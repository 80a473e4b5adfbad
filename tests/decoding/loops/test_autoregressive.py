import math

import mlx.core as mx
import pytest

from mlx_commit.decoding import DecodeError, PromptLookup, Sampling, Stopping, decode_tokens
from tests.decoding.toys import VOCAB, Recorded, host_reads, markov, peaked, reciting


def run(model, prompt, stopping, **keywords):
    return decode_tokens(model, prompt, stopping, **keywords).finish().result


def knowing(text):
    """A drafter that is always right."""
    return lambda token_ids: text[len(token_ids) : len(token_ids) + 8]


@pytest.mark.parametrize("drafted", [False, True])
@pytest.mark.parametrize(
    ("stopping", "expected", "reason"),
    [
        (Stopping(12, stop_token_ids=(9, 3)), [2, 3], "stop"),
        (Stopping(2, stop_token_ids=(3,)), [2, 3], "stop"),
        (Stopping(3), [2, 3, 7], "length"),
        (Stopping(1), [2], "length"),
        (Stopping(9), [2, 3, *[7] * 6, 4], "length"),
        (Stopping(12, max_repeats=5), [2, 3, *[7] * 5], "loop"),
        (Stopping(12, max_repeats=1), [2, 3, 7], "loop"),
        (Stopping(9, max_repeats=None), [2, 3, *[7] * 6, 4], "length"),
        (Stopping(9, max_repeats=5, repeatable_ids=frozenset({7})), [2, 3, *[7] * 6, 4], "length"),
    ],
)
def test_reasons_for_stopping(stopping, expected, reason, drafted):
    text = (0, 1, 2, 3, *[7] * 6, 4, 5, 6, 8, 9)
    result = run(reciting(text), text[:2], stopping, drafter=knowing(text) if drafted else None)
    assert (result.token_ids, result.stop_reason) == (expected, reason)
    if drafted:
        assert result.forward_passes == 1


def test_the_guard_counts_only_generated_tokens():
    assert run(reciting((7,) * 20), (7,) * 8, Stopping(10, max_repeats=5)).token_ids == [7] * 5


@pytest.mark.parametrize(("keywords", "period"), [({}, 11), ({"repetition_window": 3}, 4)])
def test_the_penalty_covers_a_window(keywords, period):
    def model(token_ids, count):
        return mx.broadcast_to(2 - mx.arange(VOCAB) / 100, (count, VOCAB))

    sampling = Sampling(repetition_penalty=2.0, **keywords)
    result = run(model, [0], Stopping(15), sampling=sampling)
    assert result.token_ids == [i % period for i in range(1, 16)]


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(),
        Sampling(repetition_penalty=1.5, repetition_window=3),
        Sampling(0.7, top_p=0.9, repetition_penalty=1.1, seed=3),
    ],
    ids=["greedy", "penalty", "sampled"],
)
def test_drafts_change_the_passes_and_never_the_tokens(sampling):
    saved = rejected = 0
    for seed in range(16):
        model = markov(seed, order=1 + seed % 2)
        prompt, stopping = (1, 2, 3, 1, 2), Stopping(10 + 2 * seed, (0,) if seed % 3 else ())
        plain = run(model, prompt, stopping, sampling=sampling)
        drafted = run(
            model,
            prompt,
            stopping,
            sampling=sampling,
            drafter=PromptLookup(),
            pass_cost=lambda _: 1,
        )
        assert (drafted.token_ids, drafted.stop_reason) == (plain.token_ids, plain.stop_reason)
        saved += plain.forward_passes - drafted.forward_passes
        rejected += sum(len(step.proposal) - step.length for step in drafted.steps)
    assert saved > 20
    assert rejected > 20


def test_sampling_follows_the_seed():
    def sample(seed):
        sampling = Sampling(1.0, seed=seed)
        return run(markov(0, scale=0.1), [1], Stopping(20), sampling=sampling).token_ids

    assert sample(1) == sample(1) != sample(2)
    assert sample(None) != sample(None)


def test_one_read_back_per_pass():
    run(markov(1), (1, 2, 1), Stopping(20), drafter=PromptLookup())
    model = Recorded(markov(1))
    with host_reads() as reads:
        run(model, (1, 2, 1), Stopping(20), drafter=PromptLookup())
    assert reads == ["tolist"] * len(model.calls)


@pytest.mark.parametrize("drafter", [None, knowing((1, 2, 3, 0, 0, 0))], ids=["plain", "drafted"])
def test_unusable_logits_raise_after_the_good_tokens(drafter):
    def model(token_ids, count):
        positions = range(len(token_ids) - count + 1, len(token_ids) + 1)
        return peaked([i + 1 for i in positions], [0.9 if i < 3 else math.nan for i in positions])

    with pytest.raises(DecodeError, match="token 3 are unusable") as caught:
        run(model, [1], Stopping(6), drafter=drafter)
    assert caught.value.results[0].token_ids == [2, 3]


def test_an_empty_prompt_is_refused():
    with pytest.raises(ValueError, match="prompt is empty"):
        decode_tokens(markov(0), [], Stopping())

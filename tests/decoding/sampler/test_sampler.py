"""`BatchSampler`, as an engine with its own loop uses it."""

import math
import random

import mlx.core as mx
import pytest

from mlx_commit import sample_tokens
from mlx_commit.decoding import BatchSampler, Sampling, Stopping, decode_tokens
from tests.decoding.toys import END, VOCAB, digits, host_reads, markov

EVERY_OPTION = Sampling(
    0.9,
    top_k=9,
    top_p=0.95,
    min_p=0.01,
    suppress_ids=(3,),
    repetition_penalty=1.5,
    repetition_window=3,
    seed=1,
    logit_bias={2: 1.0},
    presence_penalty=0.5,
    frequency_penalty=0.25,
    top_logprobs=2,
)
SAMPLINGS = [
    Sampling(),
    EVERY_OPTION,
    Sampling(1.2, seed=-5),
    Sampling(repetition_penalty=3, repetition_window=100),
    Sampling(0.7, frequency_penalty=1, seed=2**70),
    Sampling(1.0, seed=3, grammar=digits("([0-4][5-9])+")),
]
MODEL = markov(0, scale=2.0)


def next_logits(texts):
    return mx.concatenate([MODEL(tuple(text), 1) for text in texts])


def test_rows_that_come_and_go_draw_what_decode_tokens_does():
    sampler, source, texts, requests = BatchSampler(), random.Random(0), {}, {}
    logprobs = {}
    for step in range(90):  # past the first doubling of the history
        if step % 5 == 0 and step < 60:
            request = SAMPLINGS[step // 5 % len(SAMPLINGS)], (step % 7, 1, 2, 1)
            row = sampler.add(*request)
            requests[row], texts[row], logprobs[row] = request, list(request[1]), []
        if step % 13 == 12:
            sampler.remove(source.choice(sampler.rows[2:]))
        drawn = sampler(next_logits(texts[row] for row in sampler.rows))
        for place, row in enumerate(sampler.rows):
            texts[row].append(drawn.ids[place].item())
            logprobs[row].append(drawn.logprobs[place].item())
    assert list(requests) == list(range(12))
    for row, (sampling, prompt) in requests.items():
        stopping = Stopping(len(logprobs[row]))
        result = decode_tokens(MODEL, prompt, stopping, sampling=sampling).finish().result
        count = len(result.token_ids)
        assert result.token_ids == texts[row][len(prompt) :][:count]
        assert result.logprobs == pytest.approx(logprobs[row][:count], abs=1e-5)
        assert count == stopping.max_tokens or result.token_ids[-1] == END


@pytest.mark.only_on("simulated", "gpu")
def test_a_traced_step_keeps_the_history(backend):
    test_the_penalties_see_their_own_lists(2)


@pytest.mark.parametrize("window", [2, 10**12])
def test_the_penalties_see_their_own_lists(window):
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.2, "frequency_penalty": 0.3}
    sampler, text = BatchSampler(), [5, 5, 9]
    row = sampler.add(Sampling(repetition_window=window, **penalties), text)
    logits = mx.linspace(1, 2, VOCAB)[None]
    for step in range(12):
        if step == 5:
            text += [15, 14, 14]
            sampler.append(row, text[-3:])
        lists = {"recent_ids": text[-window:], "generated_ids": text[3:]}
        text += sample_tokens(logits, temperature=0, **lists, **penalties).ids.tolist()
        assert sampler(logits).ids.tolist() == text[-1:]


def test_nothing_waits_for_the_device():
    def run():
        sampler = BatchSampler()
        for sampling in (Sampling(1.0), *SAMPLINGS[:-1]):
            sampler.add(sampling, (1, 2))
            for _ in range(20):
                sampler(mx.zeros((len(sampler.rows), VOCAB)))
        sampler.remove(0)
        return sampler(mx.zeros((len(sampler.rows), VOCAB)))

    run()
    with host_reads() as reads:
        drawn = run()
    assert reads == []
    assert drawn.top_ids.tolist() == [[0, 1]] * 5


def test_a_bad_row_gets_no_token_and_harms_no_other():
    sampler = BatchSampler()
    for sampling in Sampling(logit_bias={VOCAB: 1}), Sampling(), Sampling(1e-60, top_p=1e-60):
        sampler.add(sampling)
    logits = mx.arange(VOCAB) * mx.array([[1], [math.nan], [1e-3]])
    assert sampler(logits).ids.tolist() == [-1, -1, VOCAB - 1]
    sampler.remove(1)
    assert [sampler.problem(row)[:19] for row in sampler.rows] == ["logit_bias holds 16", ""]


def test_each_row_follows_its_own_copy_of_a_grammar():
    sampler, sampling = BatchSampler(), Sampling(grammar=digits("[12][34]"))
    logits = mx.arange(float(VOCAB))[None]
    first = sampler.add(sampling)
    assert sampler(logits).ids.tolist() == [2]
    second = sampler.add(sampling)
    assert sampler(mx.concatenate([logits, -logits])).ids.tolist() == [4, 1]
    assert (sampler.is_complete(first), sampler.is_complete(second)) == (True, False)
    assert sampler(mx.concatenate([logits, -logits])).ids.tolist() == [END, 3]


def test_bad_calls_are_refused_and_change_nothing():
    sampler = BatchSampler()
    assert sampler(mx.zeros((0, VOCAB))).ids.shape == (0,)
    row = sampler.add(Sampling(softcap=30), ())
    for call, message in [
        (lambda: sampler.add(0.7), "sampling must be a Sampling"),
        (lambda: sampler.add(Sampling(softcap=30), "text"), "prompt_ids"),
        (lambda: sampler.add(Sampling()), "softcap"),
        (lambda: sampler.remove(5), "no row 5"),
        (lambda: sampler.append(row, [1.5]), "token_ids"),
        (lambda: sampler.draft(mx.zeros((1, VOCAB)), mx.array([3])), "earlier"),
        (lambda: sampler.verify(mx.zeros((1, 2, VOCAB)), [[3]]), "draft_ids"),
        (lambda: sampler.verify(mx.zeros((1, 3, VOCAB)), mx.array([[3]])), r"\[1, 2, vocab\]"),
        (lambda: sampler(mx.zeros((2, VOCAB))), r"not \[1, vocab\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert sampler.rows == [row]
    sampler.remove(row)
    assert sampler.add(Sampling()) == row + 1


def test_add_refuses_an_id_past_a_vocabulary_that_it_knows():
    sampler = BatchSampler()
    row = sampler.add()
    sampler(mx.zeros((1, VOCAB)))
    with pytest.raises(ValueError, match="suppress_ids holds 900"):
        sampler.add(Sampling(suppress_ids=(900,)))
    assert sampler.rows == [row]

"""`BatchSampler`, as an engine with its own loop uses it."""

import dataclasses
import functools
import itertools
import math
import operator
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

from mlx_commit import sample_tokens
from mlx_commit.decoding import BatchSampler, Sampling, Stopping, decode_tokens
from mlx_commit.decoding.sampler import engine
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


def test_a_refused_add_leaves_no_trace():
    def tokens(refusals):
        mx.random.seed(0)
        sampler = BatchSampler()
        sampler.add(Sampling(1.0))
        sampler(mx.zeros((1, VOCAB)))
        for sampling, message in refusals:
            with pytest.raises(ValueError, match=message):
                sampler.add(sampling)
        assert sampler.add(Sampling(1.0)) == 1
        return [sampler(mx.zeros((2, VOCAB))).ids.tolist() for _ in range(8)]

    refusals = [
        (Sampling(1.0, seed=10**5000), "seed has more than"),
        (Sampling(1.0, logit_bias={VOCAB: 1}), "logit_bias holds"),
        (Sampling(1.0, grammar=Breaking("deep_copy", 0)), "deep_copy broke"),
    ]
    assert tokens(refusals) == tokens([])


class Breaking:
    """A grammar of digits, one of whose methods raises once the text is `length` long."""

    def __init__(self, method, length, grammar=None):
        self.method, self.length, self.grammar = method, length, grammar or digits("[0-9]+")

    def _call(self, name, *arguments):
        if name == self.method and self.length <= 0:
            raise RuntimeError(f"{name} broke")
        return getattr(self.grammar, name)(*arguments)

    def deep_copy(self):
        return Breaking(self.method, self.length, self._call("deep_copy"))

    def consume_token(self, token):
        self.length -= 1
        return self._call("consume_token", token)

    compute_bitmask = functools.partialmethod(_call, "compute_bitmask")
    is_stopped = functools.partialmethod(_call, "is_stopped")
    is_accepting = functools.partialmethod(_call, "is_accepting")
    get_error = functools.partialmethod(_call, "get_error")


@pytest.mark.parametrize(
    "method",
    ["deep_copy", "consume_token", "compute_bitmask", "is_stopped", "is_accepting", "get_error"],
)
def test_a_grammar_that_raises_fails_only_its_own_row(method):
    sampler, logits = BatchSampler(), mx.zeros((2, 2, VOCAB))
    bad = sampler.add(Sampling(grammar=Breaking(method, 2)), stop_token_ids=[END])
    good = sampler.add(Sampling(grammar=digits("0+")))
    for _ in range(3):
        drafts = sampler.draft(logits[:, 0])[:, None]
        _, lengths = sampler.verify(logits, drafts, logits[:, :1])
        assert lengths[good] == 2
    assert lengths[bad] == 0
    assert f"{method} broke" in sampler.problem(bad)
    assert not sampler.problem(good)


LONG_LISTS = [
    Sampling(0.9, seed=4, logit_bias={x: x % 7 / 3 for x in range(1500)}, presence_penalty=1),
    Sampling(suppress_ids=range(1200), top_logprobs=1),
    Sampling(1.0, seed=5, repetition_penalty=9, repetition_window=10**6),
]


def test_a_row_draws_the_same_among_any_rows_in_any_order():
    vocab, source, prompt = 1600, random.Random(0), range(1100)
    samplings = [*SAMPLINGS, *LONG_LISTS]
    logits = mx.random.normal((len(samplings), 80, 3, vocab), key=mx.random.key(0))
    masks = mx.array(np.random.default_rng(0).integers(2**32, size=(9, 80, 3, 50), dtype=np.uint32))
    masks[..., 0] = 2**32 - 1  # The grammar needs its digits.

    def step(sampler, rows, numbers, turns):
        """Each row's tokens. Plain steps, drafts that are drawn, and guesses take turns."""
        target, allowed = logits[mx.array(numbers), turns], masks[mx.array(numbers), turns]
        if (kind := turns[0].item() % 3) == 0:
            return sampler(target[:, 0], rows=rows, allowed=allowed[:, 0]).ids[:, None].tolist()
        drafter, drafts = target[:, :2] / 2, mx.zeros((len(rows), 0), mx.int32)
        for place in range(2):
            drawn = sampler.draft(drafter[:, place], drafts, rows=rows, allowed=allowed[:, place])
            drafts = mx.concatenate([drafts, drawn[:, None]], axis=1)
        given = drafter if kind == 1 else None
        ids, lengths = sampler.verify(target, drafts, given, rows=rows, allowed=allowed)
        return [row[:length] for row, length in zip(ids.tolist(), lengths.tolist(), strict=True)]

    together, alone = BatchSampler(), [BatchSampler() for _ in samplings]
    for sampling, sampler in zip(samplings, alone, strict=True):
        sampler.add(sampling, prompt)
    for turn in range(60):
        if turn < len(samplings):
            together.add(samplings[turn], prompt)
        if turn == 40:
            together.remove(1)
        rows = source.sample(together.rows, source.randint(1, len(together.rows)))
        expected = [step(alone[row], [0], [row], mx.array([turn]))[0] for row in rows]
        assert step(together, rows, rows, mx.full(len(rows), turn)) == expected
        for row, tokens in zip(rows, expected, strict=True):
            for place, token in enumerate(tokens):
                assert masks[row, turn, place, token // 32].item() >> token % 32 & 1


@pytest.mark.parametrize("sampling", LONG_LISTS)
def test_long_lists_hold_and_are_not_given_to_other_rows(sampling):
    sampler, logits = BatchSampler(), mx.linspace(1, 0, 1600)[None]
    rows = [sampler.add(Sampling(logit_bias={1: 5})), sampler.add(sampling, range(1100))]
    greedy = dataclasses.replace(sampling, temperature=0)
    rows.append(sampler.add(greedy, range(1100)))
    with mock.patch.object(engine, "_draw", wraps=engine._draw) as calls:
        ids = sampler(mx.repeat(logits, 3, axis=0)).ids.tolist()
    assert (ids[0], ids[2]) == (1, [6, 1200, 1100][LONG_LISTS.index(sampling)])
    shared = tree_flatten(calls.call_args_list[0].args[1:])
    assert max(getattr(value, "size", 0) for _, value in shared) < 1000


def test_masks_hold_with_a_grammar_and_for_one_call():
    sampler, logits = BatchSampler(), mx.arange(float(VOCAB))[None]
    sampler.add(Sampling(grammar=digits("[1-5]+")))
    assert sampler(logits, allowed=np.array([[0b1000_0110]], np.int32)).ids.tolist() == [2]
    assert sampler(-logits).ids.tolist() == [1]


@pytest.mark.parametrize(
    ("rows", "message"),
    [([0, 7], "no row 7"), ([1, 1], "row 1 more than once"), (3, "a list"), ([0.5, 1], "a list")],
)
def test_bad_rows_are_refused(rows, message):
    sampler = BatchSampler()
    for _ in range(2):
        sampler.add(Sampling(1.0))
    with pytest.raises(ValueError, match=message):
        sampler(mx.zeros((2, VOCAB)), rows=rows)


def test_threads_take_turns():
    def tokens(on_thread):
        sampler, found = BatchSampler(), []
        for sampling in SAMPLINGS:
            on_thread(sampler.add, sampling, (1, 2))
            rows = sampler.rows[::-2]
            # Nothing is read here, so only the sampler can have sent its work to the device.
            on_thread(lambda: sampler(mx.zeros((len(sampler.rows), VOCAB))))
            on_thread(sampler.append, 0, [1])
            on_thread(lambda rows: sampler.draft(mx.zeros((len(rows), VOCAB)), rows=rows), rows)
            found += on_thread(lambda: sampler(mx.ones((len(sampler.rows), VOCAB))).ids.tolist())
        return found

    pools = itertools.cycle([ThreadPoolExecutor(1) for _ in range(3)])
    assert tokens(lambda *call: next(pools).submit(*call).result()) == tokens(operator.call)


@pytest.mark.parametrize(
    "bad", [{"stop_token_ids": "end"}, {"max_length": mx.array([1.5, 2, 3])}], ids=str
)
def test_a_refused_call_leaves_no_trace_for_the_next_thread(bad):
    sampler, drafts = BatchSampler(), mx.array([[1], [2]])
    for _ in range(2):
        sampler.add(Sampling(1.0, seed=0, presence_penalty=1))
    with ThreadPoolExecutor(1) as pool, pytest.raises((TypeError, ValueError)):
        pool.submit(lambda: sampler.verify(mx.zeros((2, 2, 4)), drafts, **bad)).result()
    sampler.add(Sampling(suppress_ids=(VOCAB - 1,)))  # Those logits were never drawn from.
    assert sampler(mx.zeros((3, VOCAB))).ids.min() >= 0


@pytest.mark.parametrize(
    ("ends", "lengths"),
    [
        ({"stop_token_ids": [1300]}, [1, 1, 1]),
        ({"stop_token_ids": mx.array([[1300, -1], [9, 1301], [-1, -1]])}, [1, 2, 3]),
        ({"stop_token_ids": mx.array([1301, 8, 9]), "max_length": mx.array([3, 1, 3])}, [2, 1, 2]),
        ({"max_length": 0}, [0, 0, 0]),
    ],
)
def test_stops_and_limits_reach_rows_with_long_lists(ends, lengths):
    sampler, wanted = BatchSampler(), mx.array([[1300, 1301, 1302]] * 3)
    for sampling in Sampling(), LONG_LISTS[1], LONG_LISTS[1]:
        sampler.add(sampling)
    logits = 9.0 * (wanted[..., None] == mx.arange(1600))
    assert sampler.verify(logits, wanted[:, :2], **ends).lengths.tolist() == lengths


def test_appended_tokens_take_their_room_once_and_the_padding_of_others_fits():
    sampler = BatchSampler()
    early, late = (sampler.add(Sampling(presence_penalty=1.0)) for _ in range(2))

    def generated():
        return sampler._history.buffers(list(sampler._requests.values())).generated

    sampler.append(early, [1] * 120)
    assert generated().shape == (2, 128)
    sampler.append(late, [2] * 20)
    assert generated().tolist() == [[1] * 120 + [-1] * 136, [2] * 20 + [-1] * 236]

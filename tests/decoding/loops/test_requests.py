"""Rows with their own settings, which join and leave a batch under way."""

import functools
import gc
import math
import pickle
import random
import tracemalloc

import mlx.core as mx
import pytest

from mlx_commit import (
    CommitPolicy,
    CumulativeProduct,
    DraftMatch,
    EntropyBound,
    Factor,
    Threshold,
    TopK,
)
from mlx_commit.decoding import (
    Blocks,
    Canvas,
    DecodeError,
    Sampling,
    Stopping,
    decode_blocks,
    decode_canvas,
)
from tests.decoding.toys import MASK, VOCAB, Recorded, chaotic, chaotic_blocks, digits

REQUESTS = [
    ((1, 2), Stopping(13), Sampling(), CommitPolicy(stagnation_threshold=2)),
    ((3,), Stopping(6), Sampling(0.9, top_k=4, seed=1), Threshold(0.7)),
    (
        (4, 5, 6),
        Stopping(17, (0, 9)),
        Sampling(1.2, top_p=0.8, suppress_ids=(2, 3), seed=2, score_temperature=0.5),
        CommitPolicy(failure_budget=0.9, stagnation_threshold=1),
    ),
    ((7,), Stopping(11), Sampling(repetition_penalty=2, repetition_window=2), TopK(2, "margin")),
    ((8,), Stopping(9), Sampling(0.7, min_p=0.1, repetition_penalty=1.5, seed=3), EntropyBound(1)),
]
LOOPS = {
    "noisy canvas": (decode_canvas, chaotic, Canvas(4, VOCAB)),
    "masked canvas": (decode_canvas, chaotic, Canvas(4, mask_id=MASK)),
    "noisy blocks": (decode_blocks, chaotic_blocks, Blocks(5, VOCAB, steps=3, keep_accepted=False)),
    "masked blocks": (decode_blocks, chaotic_blocks, Blocks(5, mask_id=MASK)),
    "edited blocks": (
        decode_blocks,
        chaotic_blocks,
        Blocks(4, mask_id=MASK, edit=Threshold(0.99), aligned=True),
    ),
}
pytestmark = pytest.mark.parametrize("loop", LOOPS)


def start(loop, requests, model=None):
    decode, own_model, shape = LOOPS[loop]
    prompts, stopping, sampling, commit = ([each[i] for each in requests] for i in range(4))
    return decode(model or own_model, prompts, shape, stopping, sampling=sampling, commit=commit)


def outcomes(decoding):
    return [(r.token_ids, r.forward_passes, r.stop_reason) for r in decoding.finish().results]


@functools.cache
def alone(loop):
    return [outcomes(start(loop, [request]))[0] for request in REQUESTS]


POISON = 13  # A prompt that begins with this has NaN logits once three tokens follow it.


def poisoned(model):
    def call(rows, *state):
        output = model(rows, *state)
        is_bad = [row.context[0] == POISON and len(row.context) > 3 for row in rows]
        factor = mx.where(mx.array(is_bad), math.nan, 1)[:, None, None]
        return (output[0] * factor, output[1]) if state else output * factor

    return call


def broken(proposal, candidates):
    raise KeyError("a rule with a bug")


def random_request(source):
    options = {
        "top_k": source.choice([1, 3]),
        "top_p": 0.8,
        "min_p": 0.1,
        "suppress_ids": source.choice([(2, 3), (4,), (900,)]),
        "logit_bias": {source.randrange(VOCAB + 2): 5.0},
        "repetition_penalty": 2.0,
        "repetition_window": source.choice([1, 3, 10**12]),
        "presence_penalty": 3.0,
        "frequency_penalty": 2.0,
        "score_temperature": 0.5,
        "top_logprobs": source.randint(1, 3),
        "grammar": digits(source.choice(["[0-4]{3}[5-9]+", "[1-8]{5}", "[0-9]{2}[a-c]"])),
    }
    chosen = {name: x for name, x in options.items() if source.random() < 0.3}
    share = source.uniform(0.3, 1)
    rules = Threshold(share), EntropyBound(share), Factor(share), CumulativeProduct(share)
    count = source.randint(1, 3)
    commit = source.choice(
        [
            *rules,
            TopK(count, "margin"),
            Threshold(share) | TopK(count),
            DraftMatch((0, 1)[:count], count),
            CommitPolicy(failure_budget=share, stagnation_threshold=count),
            CommitPolicy(failure_budget=share / 2, stagnation_threshold=1),
            source.choice([broken, lambda proposal, _: proposal.entropy < -1]),
        ]
    )
    return (
        (source.choice([1, 2, 3, POISON]), *source.choices(range(9), k=source.randint(0, 2))),
        Stopping(source.randint(1, 12), source.choice([(), (0,)])),
        Sampling(source.choice([0, 0.7, 1, 1.5]), seed=source.randrange(99), **chosen),
        commit,
    )


def figures(result):
    """Each step's decision, and its numbers."""
    decisions = [(s.proposal, s.accepted, s.length, s.reason, s.stop_reason) for s in result.steps]
    best = [[token for token, _ in pairs] for pairs in result.top_logprobs]
    entropy = [x for step in result.steps for x in step.entropy[: step.length]]
    return (decisions, best), [*result.confidence, *result.logprobs, *entropy]


@pytest.mark.parametrize("seed", range(3))
def test_requests_come_go_and_fail_and_each_gets_what_it_gets_alone(loop, seed):
    source, model = random.Random(f"{loop} {seed}"), poisoned(LOOPS[loop][1])
    requests = [random_request(source) for _ in range(16)]
    decoding, results, errors, live, cancelled = start(loop, [], model), {}, {}, [], set()
    while len(results) < len(requests):
        row, chance = len(results) + len(live), source.random()
        if row < len(requests) and chance < 0.3:
            prompt, stopping, sampling, commit = requests[row]
            assert decoding.admit(prompt, stopping, sampling=sampling, commit=commit) == row
            live.append(row)
        elif live and chance > 0.98:
            cancelled.add(leaving := source.choice(live))
            decoding.cancel(leaving)
        try:
            next(decoding, None)
        except DecodeError as error:
            errors[error.row] = error.step, error.problem
            decoding.cancel(error.row)
        assert [result.row for result in decoding.results] == live
        for result in [each for each in decoding.results if each.stop_reason]:
            results[result.row] = decoding.release(result.row)
            live.remove(result.row)

    assert 0 < len(errors) < len(requests)
    for row, request in enumerate(requests):
        solo, error = start(loop, [request], model), None
        try:
            solo.finish()
        except DecodeError as caught:
            error = caught.step, caught.problem
        if row in cancelled:
            del solo.result.steps[len(results[row].steps) :]
        else:
            assert errors.get(row) == error
        (found, numbers), (expected, expected_numbers) = figures(results[row]), figures(solo.result)
        assert found == expected
        assert numbers == pytest.approx(expected_numbers, abs=1e-5)


def test_a_failed_row_raises_after_the_others_have_advanced_until_it_is_cancelled(loop):
    bad = ((1,), Stopping(9), Sampling(suppress_ids=(900,)), None)
    decoding = start(loop, [bad, *REQUESTS[:2]])
    for _ in range(2):
        with pytest.raises(DecodeError, match="row 0, step 1: suppress_ids holds 900"):
            decoding.finish()
    assert [result.forward_passes for result in decoding.results] == [0, 1, 1]
    prompt, stopping, sampling, commit = REQUESTS[2]
    assert decoding.admit(prompt, stopping, sampling=sampling, commit=commit) == 3
    with pytest.raises(ValueError, match="cancel it first"):
        decoding.release(0)
    decoding.cancel(0)
    assert outcomes(decoding) == [([], 0, "cancelled"), *alone(loop)[:3]]


def test_results_are_indexed_by_row_after_a_release(loop):
    decoding = start(loop, REQUESTS[:4]).finish()
    first, second, third, fourth = decoding.results
    assert (decoding.release(0), decoding.release(2)) == (first, third)
    decoding.admit((1,), Stopping(9), sampling=Sampling(suppress_ids=(900,)))
    with pytest.raises(DecodeError) as caught:
        decoding.finish()
    failed = decoding.results[4]
    assert decoding.result is second and failed.row == 4
    for results in (decoding.results, pickle.loads(pickle.dumps(caught.value)).results):
        assert results == [*results] == [second, fourth, failed] and len(results) == 3
        assert (results[1], results[3], results[-1]) == (second, fourth, failed)
        assert results[:2] == [second, fourth]
        for row in (0, 2, 5):
            with pytest.raises(IndexError, match=f"row {row} has been released, or"):
                results[row]


def test_copies_of_a_prompt_differ_without_a_seed(loop):
    decode, model, shape = LOOPS[loop]
    mx.random.seed(0)
    decoding = decode(model, [(1,)] * 4, shape, Stopping(16), commit=TopK(4), sampling=Sampling(3))
    assert len({tuple(result.token_ids) for result in decoding.finish().results}) == 4


def test_a_released_row_leaves_nothing_behind(loop):
    decode, _, shape = LOOPS[loop]
    logits = mx.zeros((1, shape.width, VOCAB))

    def model(rows, *state):
        return (logits, None) if state else logits[:, : len(rows[0].positions)]

    decoding = decode(model, [], shape, Stopping(1), sampling=Sampling(1, presence_penalty=1))

    def held_after(requests):
        for _ in range(requests):
            row = decoding.admit(range(1000), commit=TopK(5))
            assert len(decoding.finish().release(row).token_ids) == 1
        gc.collect()
        return tracemalloc.get_traced_memory()[0] + mx.get_active_memory()

    held_after(2)
    tracemalloc.start()
    try:
        before = held_after(0)
        assert held_after(20) - before < 8000  # One prompt alone takes 32,000.
    finally:
        tracemalloc.stop()
    assert decoding.results == []
    with pytest.raises(ValueError, match="row 0 has been released"):
        decoding.release(0)


@pytest.mark.only_on("fallback")
def test_rows_with_their_own_numbers_share_a_launch(loop, backend):
    def launches(rows):
        backend.launches.clear()
        rules = [Threshold(1 / (i + 2)) | TopK(i + 1) for i in range(rows)]
        rules += [CommitPolicy(failure_budget=1 / (i + 2)) for i in range(rows)]
        next(start(loop, [((1,), Stopping(9), Sampling(), rule) for rule in rules]))
        return list(backend.launches)

    assert launches(1) == launches(6)


@pytest.mark.parametrize("after", [0, 1, 7])
def test_a_cancelled_row_keeps_its_tokens_and_disturbs_no_other(loop, after):
    model = Recorded(LOOPS[loop][1])
    decoding = start(loop, REQUESTS, model)
    for _ in range(after):
        next(decoding)
    before, calls = decoding.results[3].token_ids, len(model.calls)
    decoding.cancel(3)
    found = outcomes(decoding)
    assert (found[3][0], found[3][2]) == (before, "cancelled")
    assert found[:3] + found[4:] == alone(loop)[:3] + alone(loop)[4:]
    assert all(row.row != 3 for rows, *_ in model.calls[calls:] for row in rows)
    decoding.cancel(0)
    assert decoding.result.stop_reason == "length"


def test_a_rules_numbers_by_row_stay_with_their_rows(loop):
    def run(commit):
        decode, model, shape = LOOPS[loop]
        return outcomes(
            decode(model, [(1,), (2,)], shape, [Stopping(2), Stopping(9)], commit=commit)
        )

    assert run(Threshold(0.99) | TopK(mx.array([3, 2]))) == run(
        [Threshold(0.99) | TopK(k) for k in (3, 2)]
    )


def test_an_admitted_row_inherits_the_shared_settings(loop):
    decode, model, shape = LOOPS[loop]
    decoding = decode(
        model, [(1,)], shape, Stopping(7), commit=TopK(2), sampling=Sampling(1, seed=4)
    )
    next(decoding)
    decoding.admit((1,))
    first, second = outcomes(decoding)
    assert first == second


def test_a_bad_request_is_refused_and_the_batch_goes_on(loop):
    decoding = start(loop, REQUESTS)
    next(decoding)
    for call, message in [
        (lambda: decoding.admit((1,)), "stopping must be a Stopping"),
        (lambda: decoding.admit("text", Stopping()), "a prompt must be a sequence of token ids"),
        (lambda: decoding.admit((1,), Stopping(), commit=0.9), "commit must be"),
        (lambda: decoding.admit((1,), Stopping(), sampling=Sampling(softcap=3)), "softcap"),
        (lambda: decoding.cancel(9), "no row 9"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert outcomes(decoding) == alone(loop)

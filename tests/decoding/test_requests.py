"""Rows with their own settings, which join and leave a batch under way."""

import functools

import mlx.core as mx
import pytest

from mlx_commit import CommitPolicy, EntropyBound, Threshold, TopK
from mlx_commit.decoding import Blocks, Canvas, Sampling, Stopping, decode_blocks, decode_canvas
from tests.decoding.toys import MASK, VOCAB, Recorded, chaotic, chaotic_blocks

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


def test_each_row_follows_its_own_settings(loop):
    assert outcomes(start(loop, REQUESTS)) == alone(loop)


@pytest.mark.parametrize("gap", [0, 1, 3, 1000])
def test_a_row_gives_the_same_tokens_whenever_it_joins(loop, gap):
    decoding = start(loop, [])
    for index, (prompt, stopping, sampling, commit) in enumerate(REQUESTS):
        assert decoding.admit(prompt, stopping, sampling=sampling, commit=commit) == index
        for _ in zip(range(gap), decoding, strict=False):
            pass
    assert outcomes(decoding) == alone(loop)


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

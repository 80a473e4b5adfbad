import math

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
    Canvas,
    DecodeError,
    Sampling,
    Stopping,
    decode_canvas,
)
from tests.decoding.toys import MASK, VOCAB, Recorded, chaotic, host_reads, peaked

NOISY = Canvas(4, vocab_size=VOCAB)
MASKED = Canvas(4, mask_id=MASK)
COMMITS = [
    CommitPolicy(stagnation_threshold=2),
    Threshold(),
    EntropyBound(),
    Factor(),
    CumulativeProduct(),
    TopK(2, by="margin"),
    DraftMatch(),
]


def counting(confidence):
    """Position `i` of a row is the token `i % 10`, with probability `confidence(row, i)`."""

    def model(rows, state):
        spans = [range(len(row.context), len(row.context) + len(row.canvas)) for row in rows]
        chances = [[confidence(row.row, i) for i in s] for row, s in zip(rows, spans, strict=True)]
        return peaked([[i % 10 for i in span] for span in spans], chances), None

    return model


SURE = counting(lambda row, i: 0.999)
UNSURE = counting(lambda row, i: 0.3)


@pytest.mark.parametrize("commit", COMMITS, ids=lambda commit: type(commit).__name__)
@pytest.mark.parametrize("canvas", [NOISY, MASKED], ids=["noisy", "masked"])
@pytest.mark.parametrize("temperature", [0, 0.9])
def test_a_row_is_the_same_alone_as_in_a_batch(commit, canvas, temperature):
    prompts = [(1, 2), (3,), (4, 5, 6), (7,)]
    sampling = Sampling(temperature, top_k=8, repetition_penalty=1.3, seed=5)

    def run(prompts):
        stopping = Stopping(14, stop_token_ids=(0,))
        decoding = decode_canvas(
            chaotic, prompts, canvas, stopping, commit=commit, sampling=sampling
        )
        return [(r.token_ids, r.forward_passes, r.stop_reason) for r in decoding.finish().results]

    together = run(prompts)
    assert together == [run([prompt])[0] for prompt in prompts]
    assert len({passes for _, passes, _ in together}) > 1


def test_seeds_tell_copies_of_a_prompt_apart():
    seeded = [Sampling(seed=seed) for seed in (1, 2, 1)]
    decoding = decode_canvas(
        chaotic, [(1,)] * 3, NOISY, Stopping(8), commit=TopK(4), sampling=seeded
    )
    first, second, third = (result.token_ids for result in decoding.finish().results)
    assert first == third != second


@pytest.mark.parametrize("commit", COMMITS, ids=lambda commit: type(commit).__name__)
def test_one_read_back_per_step(commit):
    model = Recorded(chaotic)
    sampling = Sampling(0.8, top_p=0.9, repetition_penalty=1.2, seed=0)

    def run():
        prompts, stopping = [(1,), (2,), (3,)], Stopping(10, (0,))
        decode_canvas(model, prompts, NOISY, stopping, commit=commit, sampling=sampling).finish()

    run()  # a kernel's first use may check itself
    model.calls.clear()
    with host_reads() as reads:
        run()
    assert reads == ["tolist"] * len(model.calls)


def test_the_canvas_and_the_state_shift_by_each_rows_own_length():
    weak = {0: 1, 1: 3}  # each row's first unsure position
    logits = counting(lambda row, i: 0.3 if i == weak[row] else 0.999)
    state = mx.arange(1, 17).reshape(2, 4, 2)
    model = Recorded(lambda rows, _: (logits(rows, None)[0], state))
    decoding = decode_canvas(model, [(), ()], NOISY, Stopping(9))
    assert [next(decoding).length for _ in range(3)][:2] == [1, 3]

    (first, second), shifted = model.calls[1]
    assert (first.context, first.canvas[:3], first.remaining) == ((0,), (1, 2, 3), 8)
    assert (second.context, second.canvas[:1], len(second.canvas)) == ((0, 1, 2), (3,), 4)
    assert shifted.tolist() == [
        [[3, 4], [5, 6], [7, 8], [0, 0]],
        [[15, 16], [0, 0], [0, 0], [0, 0]],
    ]


def test_rows_finish_independently_and_leave_the_batch():
    model = Recorded(SURE)
    decoding = decode_canvas(model, [(0,) * 7, (), (0,) * 4], NOISY, Stopping(7, (8,))).finish()
    assert [(result.token_ids, result.stop_reason) for result in decoding.results] == [
        ([7, 8], "stop"),
        ([0, 1, 2, 3, 4, 5, 6], "length"),
        ([4, 5, 6, 7, 8], "stop"),
    ]
    assert [[row.row for row in rows] for rows, _ in model.calls] == [[0, 1, 2], [1, 2]]


def test_a_policys_own_stop_ids_end_a_row():
    commit = CommitPolicy(stop_token_ids=(2,))
    result = decode_canvas(SURE, [()], NOISY, Stopping(9), commit=commit).finish().result
    assert (result.token_ids, result.stop_reason) == ([0, 1, 2], "stop")


def test_a_policy_waits_on_a_noisy_canvas_and_jumps_at_once_on_a_masked_one():
    def run(canvas):
        commit = CommitPolicy(stagnation_threshold=3)
        return decode_canvas(UNSURE, [()], canvas, Stopping(2), commit=commit).finish().result

    waited = run(NOISY)
    assert [step.reason for step in waited.steps] == ["wait", "wait", "jump"]
    assert (waited.idle_passes, waited.jump_share, waited.tokens_per_pass) == (2, 1.0, 2 / 3)
    assert [step.reason for step in run(MASKED).steps] == ["jump"]


def test_a_position_that_a_rule_accepts_stays_until_the_prefix_reaches_it():
    proposals = iter(
        [
            peaked([[1, 2, 3, 4]], [[0.3, 0.3, 0.95, 0.3]]),
            peaked([[5, 6, 7, 8]], [[0.95, 0.3, 0.99, 0.3]]),
            peaked([[9, 10, 11, 12]], [[0.95, 0.99, 0.95, 0.99]]),
        ]
    )
    model = Recorded(lambda rows, state: (next(proposals), None))
    result = decode_canvas(model, [()], MASKED, Stopping(4), commit=Threshold()).finish().result
    assert result.token_ids == [5, 9, 3, 11]
    assert result.confidence == pytest.approx([0.95] * 4, abs=1e-4)
    assert [step.accepted for step in result.steps] == [(2,), (0,), (0, 2)]
    assert [rows[0].canvas for rows, _ in model.calls[1:]] == [
        (MASK, MASK, 3, MASK),
        (MASK, 3, MASK, MASK),
    ]


@pytest.mark.parametrize(
    ("stopping", "length", "reason"),
    [(Stopping(99), 99, "length"), (Stopping(99, max_repeats="auto"), 64, "loop")],
)
def test_the_loop_guard_ends_a_row_only_if_asked(stopping, length, reason):
    def model(rows, state):
        return peaked([[7] * 4]), None

    result = decode_canvas(model, [()], NOISY, stopping).finish().result
    assert (result.token_ids, result.stop_reason) == ([7] * length, reason)


@pytest.mark.parametrize("commit", [CommitPolicy(), Threshold()], ids=["policy", "rule"])
def test_unusable_logits_name_the_row_and_step_and_keep_the_tokens(commit):
    model = counting(lambda row, i: math.nan if (row, i) == (1, 6) else 0.999)
    with pytest.raises(DecodeError, match="row 1, step 3: the logits for token 7") as caught:
        decode_canvas(model, [(), ()], NOISY, Stopping(10), commit=commit).finish()
    assert (caught.value.row, caught.value.step) == (1, 3)
    assert [result.token_ids for result in caught.value.results] == [[*range(10)], [*range(6)]]


@pytest.mark.parametrize(("canvas", "step"), [(MASKED, 2), (NOISY, 257)])
def test_a_row_that_cannot_advance_raises(canvas, step):
    model = counting(lambda row, i: 0.999 if i < 2 else 0.3)
    commit = CommitPolicy(jump_failure_budget=0.1)
    with pytest.raises(DecodeError, match=f"row 0, step {step}: the row cannot advance") as caught:
        decode_canvas(model, [()], canvas, Stopping(8), commit=commit).finish()
    assert caught.value.results[0].token_ids == [0, 1]


def test_ctrl_c_keeps_the_tokens():
    def model(rows, state):
        if rows[0].context:
            raise KeyboardInterrupt
        return SURE(rows, state)

    decoding = decode_canvas(model, [()], NOISY, Stopping(9))
    with pytest.raises(KeyboardInterrupt) as caught:
        decoding.finish()
    assert caught.value.results[0].token_ids == decoding.result.token_ids == [0, 1, 2, 3]
    assert decoding.result.stop_reason is None


def test_an_empty_batch_needs_no_pass():
    assert decode_canvas(None, [], NOISY, Stopping()).finish().results == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Canvas(0, mask_id=1), "width"),
        (lambda: Canvas(4), "exactly one"),
        (lambda: Canvas(4, vocab_size=0), "vocab_size"),
        (lambda: Stopping(0), "max_tokens"),
        (lambda: Stopping(max_repeats=0), "max_repeats"),
        (lambda: Sampling(repetition_window=0), "repetition_window"),
        (
            lambda: next(decode_canvas(lambda *_: (peaked([1]), None), [()], NOISY, Stopping())),
            r"shape \[1, 16\], not \[1, 4, vocab\]",
        ),
        (
            lambda: next(
                decode_canvas(lambda *_: peaked([[1] * 4] * 2), [(), ()], NOISY, Stopping())
            ),
            "logits and a state",
        ),
        (
            lambda: next(
                decode_canvas(
                    lambda *_: (peaked([[1] * 4]), mx.zeros((1, 3))), [()], NOISY, Stopping()
                )
            ),
            r"state of shape \[1, 3\]",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

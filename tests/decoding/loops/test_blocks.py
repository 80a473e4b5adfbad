import math

import mlx.core as mx
import pytest

from mlx_commit import CommitPolicy, EntropyBound, Threshold, TopK
from mlx_commit.decoding import (
    Blocks,
    DecodeError,
    EarlyStop,
    Sampling,
    Stopping,
    decode_blocks,
    linear,
    masked_block_model,
)
from tests.decoding.toys import MASK, VOCAB, Recorded, chaotic_blocks, host_reads, peaked


def scripted(*passes):
    """A block model whose passes give these tokens and confidences, for the whole block."""
    logits = (peaked([ids], [chances]) for ids, chances in passes)
    return Recorded(lambda rows: next(logits)[:, list(rows[0].positions)])


def run(model, blocks, max_tokens=4, **keywords):
    return decode_blocks(model, [(1,)], blocks, Stopping(max_tokens), **keywords).finish().result


def test_a_masked_model_is_asked_for_open_positions_and_the_prefix_streams():
    model = scripted(
        ([1, 2, 3, 4], [0.95, 0.3, 0.95, 0.3]),
        ([5, 6, 7, 8], [0.99, 0.95, 0.99, 0.3]),
        ([9, 9, 9, 9], [0.5] * 4),
        ([2, 3], [0.99] * 2),
    )
    result = run(model, Blocks(4, mask_id=MASK), max_tokens=6)
    assert [step.token_ids for step in result.steps] == [(1,), (6, 3), (9,), (2, 3)]
    assert result.confidence == pytest.approx([0.95, 0.95, 0.95, 0.5, 0.99, 0.99], abs=1e-4)
    assert [step.accepted for step in result.steps] == [(0, 2), (0,), (0,), (0, 1)]
    assert [(row.context, row.block, row.positions) for ((row,),) in model.calls] == [
        ((1,), (MASK,) * 4, (0, 1, 2, 3)),
        ((1,), (1, MASK, 3, MASK), (1, 3)),
        ((1,), (1, 6, 3, MASK), (3,)),
        ((1, 1, 6, 3, 9), (MASK, MASK), (0, 1)),
    ]


def test_open_positions_get_fresh_noise_and_never_the_guess():
    model = Recorded(lambda rows: peaked([[7] * 32], [[0.5] + [0.3] * 31]))
    run(model, Blocks(32, 1000, steps=3), max_tokens=32, commit=TopK(1))
    first, second, third = (row.block for ((row,),) in model.calls)
    assert (second[:1], third[:2]) == ((7,), (7, 7))
    assert len({*first[2:], *second[2:], *third[2:]}) > 80


def test_aligned_blocks_are_counted_from_the_start_of_the_sequence():
    model = Recorded(lambda rows: peaked([[7] * len(rows[0].positions)]))
    decode_blocks(model, [(1,) * 5], Blocks(4, mask_id=MASK, aligned=True), Stopping(11)).finish()
    assert [len(row.context + row.block) for ((row,),) in model.calls] == [8, 12, 16]


def test_a_token_that_is_judged_again_does_not_penalise_itself():
    model = Recorded(lambda rows: peaked([[1, 2, 3, 3]], [[0.9, 0.9, 0.9, 0.8]]))
    blocks, sampling = Blocks(4, VOCAB, ends_greedy=True), Sampling(presence_penalty=50)
    assert run(model, blocks, sampling=sampling).token_ids == [1, 2, 3, 0]


def test_the_last_step_takes_what_is_open():
    model = scripted(*[([i] * 4, [0.3] * 4) for i in range(3)])
    result = run(model, Blocks(4, mask_id=MASK, steps=3), commit=Threshold(at_least_one=False))
    assert [step.reason for step in result.steps] == ["wait", "wait", "block"]
    assert (result.token_ids, result.idle_passes) == ([2] * 4, 2)


@pytest.mark.parametrize(
    ("stop", "passes"), [(EarlyStop(1, 0.1), 3), (EarlyStop(2, 0.1), 4), (EarlyStop(1, 1e-6), 6)]
)
def test_an_early_stop_needs_a_stable_and_confident_block(stop, passes):
    model = scripted(([1] * 4, [0.999] * 4), *[([2] * 4, [0.999] * 4)] * 5)
    blocks = Blocks(4, VOCAB, steps=6, early_stop=stop, keep_accepted=False)
    result = run(model, blocks, commit=EntropyBound(0))
    assert (result.token_ids, result.forward_passes) == ([2] * 4, passes)


def test_editing_replaces_sure_changes_until_the_block_is_stable():
    model = scripted(
        ([1, 2, 3, 4], [0.95] * 4),
        ([5, 6, 3, 4], [0.99, 0.6, 0.99, 0.99]),
        ([5, 6, 3, 4], [0.99, 0.6, 0.99, 0.99]),
    )
    result = run(model, Blocks(4, mask_id=MASK, edit=Threshold(0.9, at_least_one=False)))
    assert [step.token_ids for step in result.steps] == [(), (), (5, 2, 3, 4)]
    assert [step.accepted for step in result.steps] == [(0, 1, 2, 3), (0,), ()]


def test_endless_edits_end_with_the_steps():
    model = Recorded(lambda rows: peaked([[rows[0].step] * 4]))
    assert run(model, Blocks(4, mask_id=MASK, edit=Threshold())).forward_passes == 8


@pytest.mark.parametrize("rank_by", ["confidence", "margin", "entropy"])
def test_end_tokens_are_held_back_under_any_ranking(rank_by):
    model = scripted(*[([1, 0, 2, 3], [0.5, 0.99, 0.6, 0.7])] * 4)
    blocks = Blocks(4, mask_id=MASK, tokens=1, rank_by=rank_by, end_confidence=0)
    result = decode_blocks(model, [()], blocks, Stopping(4, (0,))).finish().result
    assert [row.positions for ((row,),) in model.calls][-1] == (1,)
    assert (result.token_ids, result.stop_reason) == ([1, 0], "stop")
    assert result.confidence[1] == pytest.approx(0.99, abs=1e-4)


def test_the_schedule_and_the_softcap_apply_before_anything_is_judged():
    logits = mx.random.normal((1, 4, VOCAB), key=mx.random.key(0)) * 3
    blocks = Blocks(4, VOCAB, steps=2, temperature=linear(0.8, 0.4), softcap=5, keep_accepted=False)
    result = run(lambda rows: logits, blocks, sampling=Sampling(2.0, score_temperature=1, seed=0))
    for step, temperature in zip(result.steps, (0.8, 0.6), strict=True):
        chances = mx.softmax(5 * mx.tanh(logits[0] / 5) / temperature, axis=-1)
        expected = chances[mx.arange(4), mx.array(step.proposal)].tolist()
        assert step.confidence == pytest.approx(expected, rel=1e-4)


def test_a_policy_takes_the_first_open_positions_that_fit_or_jumps():
    model = scripted(*[([1, 2, 3, 4], [0.999, 0.999, 0.3, 0.3])] * 3)
    result = run(model, Blocks(4, mask_id=MASK), commit=CommitPolicy(jump_failure_budget=1))
    assert [step.token_ids for step in result.steps] == [(1, 2), (3,), (4,)]
    assert [step.reason for step in result.steps] == ["budget", "jump", "jump"]
    assert result.jump_share == 2 / 3


def test_a_policy_passes_over_what_is_already_accepted():
    model = scripted(([1, 2, 3, 4], [0.3, 0.3, 0.999, 0.3]), ([5, 6, 7, 8], [0.3, 0.99, 0.3, 0.99]))
    blocks = Blocks(4, mask_id=MASK, tokens=1, early_stop=EarlyStop())
    result = run(model, blocks, commit=CommitPolicy(jump_failure_budget=1))
    steps = [(step.token_ids, step.reason) for step in result.steps]
    assert steps == [((1,), "jump"), ((6, 3, 8), "budget")]


def test_unusable_logits_name_the_token_and_keep_the_others():
    model = scripted(([1] * 4, [0.95, 0.3, 0.3, 0.3]), ([2] * 4, [0.95, 0.95, math.nan, 0.95]))
    with pytest.raises(DecodeError, match="row 0, step 2: the logits for token 3") as caught:
        run(model, Blocks(4, mask_id=MASK))
    assert caught.value.results[0].token_ids == [1]


@pytest.mark.parametrize("blocks", [Blocks(4, VOCAB, tokens=1), Blocks(4, mask_id=MASK)])
def test_one_read_back_per_step(blocks):
    model = Recorded(chaotic_blocks)
    run(model, blocks, 10)
    model.calls.clear()
    with host_reads() as reads:
        run(model, blocks, 10)
    assert reads == ["tolist"] * len(model.calls)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Blocks(4), "exactly one"),
        (lambda: Blocks(4.5, VOCAB), "width"),
        (lambda: Blocks(4, VOCAB, steps=0), "steps"),
        (lambda: Blocks(4, VOCAB, tokens=-1), "tokens"),
        (lambda: Blocks(4, VOCAB, temperature=0), "temperature"),
        (lambda: Blocks(4, VOCAB, end_confidence=2), "end_confidence"),
        (lambda: Blocks(4, VOCAB, rank_by="luck"), "rank_by"),
        (lambda: Blocks(4, VOCAB, edit=0.9), "edit"),
        (lambda: Blocks(4, VOCAB, early_stop=True), "early_stop"),
        (lambda: EarlyStop(-1), "stable_steps"),
        (lambda: decode_blocks(chaotic_blocks, [()], 4, Stopping()), "blocks must be"),
        (lambda: run(chaotic_blocks, Blocks(4, VOCAB), noise=lambda *_: [1]), "1 ids, not 4"),
        (lambda: run(chaotic_blocks, Blocks(4, VOCAB, tokens=lambda at: 0.5)), "number of tokens"),
        (lambda: run(lambda rows: (chaotic_blocks(rows), None), Blocks(4, VOCAB)), "a tuple"),
        (lambda: masked_block_model(None), "model"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

"""What all the loops promise: honest confidence, wired memory, and plain errors."""

import dataclasses
import gc
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

from mlx_commit import CommitPolicy, Threshold, TopK
from mlx_commit.decoding import (
    BlockRow,
    Blocks,
    Canvas,
    CanvasRow,
    DecodeError,
    DecodeInterrupt,
    PromptLookup,
    Sampling,
    Stopping,
    TokenView,
    decode_blocks,
    decode_canvas,
    decode_causal_canvas,
    decode_masks,
    decode_tokens,
    masked_block_model,
)
from tests.decoding.toys import (
    MASK,
    VOCAB,
    Recorded,
    chaotic,
    chaotic_blocks,
    digits,
    markov,
    peaked,
)

# Each takes a function from a number of positions to their logits.
LOOPS = {
    "tokens": lambda f, **k: decode_tokens(lambda _, n: f(n), (1,), Stopping(4), **k),
    "jacobi": lambda f, **k: decode_causal_canvas(lambda _, n: f(n), (1,), Stopping(4), VOCAB, **k),
    "masks": lambda f, **k: decode_masks(lambda _, p: f(len(p)), (MASK,) * 4, MASK, **k),
    "canvas": lambda f, **k: decode_canvas(
        lambda *_: (f(4)[None], None), [()], Canvas(4, mask_id=MASK), Stopping(4), **k
    ),
    "blocks": lambda f, **k: decode_blocks(
        masked_block_model(lambda _, p: f(len(p))), [()], Blocks(4, mask_id=MASK), Stopping(4), **k
    ),
}
every_loop = pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)


def unsure(count):
    return peaked([7] * count, 0.3)


@every_loop
@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(top_k=1),
        Sampling(1.0, top_k=1),
        Sampling(1.0, top_p=0.1),
        Sampling(1.0, min_p=0.9),
        Sampling(0.01),
    ],
)
def test_confidence_is_judged_before_the_filters(loop, sampling):
    result = loop(unsure, sampling=sampling).finish().result
    assert result.token_ids == [7] * 4
    assert result.confidence == pytest.approx([0.3] * 4, abs=1e-4)
    assert "budget" not in {step.reason for step in result.steps}


def flat(count):
    return mx.zeros((count, MASK), mx.bfloat16)  # The mask's id lies past this head.


def tokens_of(decoding):
    return decoding.finish().result.token_ids


@every_loop
def test_top_k_of_one_takes_the_lowest_id_in_a_tie(loop):
    assert tokens_of(loop(flat, sampling=Sampling(1.0, top_k=1))) == [0] * 4


@every_loop
def test_without_a_seed_mlxs_random_state_decides(loop):
    def run(seed):
        mx.random.seed(seed)
        rule = {} if loop is LOOPS["tokens"] else {"commit": Threshold()}
        return [tokens_of(loop(flat, sampling=Sampling(1.0), **rule)) for _ in range(2)]

    first, second = run(0)
    assert first != second
    assert run(0) == [first, second] != run(1)


@pytest.mark.parametrize("name", ["masks", "canvas", "blocks"])
def test_the_mask_is_never_committed(name):
    def favours_the_mask(count):
        return mx.broadcast_to(mx.arange(VOCAB) * 10.0, (count, VOCAB))

    assert tokens_of(LOOPS[name](favours_the_mask)) == [MASK - 1] * 4


@every_loop
@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(softcap=3),
        Sampling(softcap=3, top_logprobs=2, logit_bias={0: 1e3}),
        Sampling(2.0, top_p=0.9, softcap=3, top_logprobs=VOCAB + 1, seed=0),
    ],
)
def test_log_probabilities_are_the_models_own(loop, sampling):
    logits = mx.random.normal((VOCAB,), key=mx.random.key(0)) * 3
    capped = 3 * mx.tanh(logits / 3)
    expected = (capped - mx.logsumexp(capped)).tolist()
    result = loop(lambda n: mx.stack([logits] * n), sampling=sampling).finish().result
    assert result.logprobs == pytest.approx([expected[x] for x in result.token_ids], abs=1e-5)
    best = sorted(range(VOCAB), key=lambda x: -expected[x])[: sampling.top_logprobs]
    assert [[token for token, _ in pairs] for pairs in result.top_logprobs] == [best] * 4
    assert dict(result.top_logprobs[0]) == pytest.approx({x: expected[x] for x in best}, abs=1e-5)


@every_loop
@pytest.mark.parametrize("penalty", [{"presence_penalty": 1}, {"repetition_penalty": 2}])
def test_penalties_see_every_accepted_token(loop, penalty):
    def later_is_surer(count):
        return (2 - mx.arange(2, VOCAB + 2) / 100) * (1 + mx.arange(count)[:, None])

    rule = {} if loop is LOOPS["tokens"] else {"commit": TopK(1)}
    sampling = Sampling(suppress_ids=(1,), **penalty)
    assert sorted(tokens_of(loop(later_is_surer, sampling=sampling, **rule))) == [0, 2, 3, 4]


@every_loop
@pytest.mark.parametrize("temperature", [0, 1])
def test_each_step_may_run_on_another_thread(loop, temperature):
    sampling = Sampling(temperature, seed=0, presence_penalty=1, repetition_penalty=2)
    decoding = loop(unsure, sampling=sampling)
    while not decoding.result.stop_reason:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(next, decoding).result()
    assert decoding.result.token_ids == tokens_of(loop(unsure, sampling=sampling))


def test_a_step_has_the_input_that_the_model_saw():
    seen = []

    def model(token_ids, wanted):
        seen.append(token_ids)
        return unsure(wanted if isinstance(wanted, int) else len(wanted))

    def on_a_canvas(rows, _):
        return model(rows[0].context + rows[0].canvas, 4)[None], None

    for decoding in (
        decode_tokens(model, (7, 7), Stopping(9), drafter=PromptLookup(2)),
        decode_masks(model, (1, MASK, 2, MASK, MASK), MASK),
        decode_canvas(on_a_canvas, [(1,)], Canvas(4, VOCAB), Stopping(9), commit=TopK(1)),
        decode_blocks(masked_block_model(model), [(1,)], Blocks(4, mask_id=MASK), Stopping(9)),
    ):
        seen.clear()
        assert [step.input_ids for step in decoding.finish().result.steps] == seen


def test_a_sampling_is_a_value():
    biases = {3: 1.0, 4: -math.inf}
    sampling = Sampling(logit_bias=biases)
    assert {sampling, Sampling(logit_bias={4: -math.inf, 3: 1})} == {sampling}
    assert pickle.loads(pickle.dumps(sampling)) == dataclasses.replace(sampling) == sampling
    biases.clear()
    assert sampling.logit_bias == {3: 1.0, 4: -math.inf}


def test_a_margin_is_judged_like_the_confidence():
    def rule(proposal, candidates):
        assert proposal.margin[0, 0].item() == pytest.approx(0.25, abs=1e-4)
        return candidates

    sampling = Sampling(0.1, top_k=1, score_temperature=1.0)
    assert LOOPS["canvas"](unsure, sampling=sampling, commit=rule).finish().result.token_ids


@pytest.mark.parametrize(
    ("commit", "lengths"), [(None, [1, 2, 1]), (CommitPolicy(jump_failure_budget=2.5), [2, 2])]
)
def test_a_jump_fills_no_holes_that_touch(commit, lengths):
    text = (MASK, MASK, 1, MASK, 2, MASK)
    decoding = decode_masks(lambda _, holes: unsure(len(holes)), text, MASK, commit=commit)
    assert [step.length for step in decoding] == lengths


@pytest.fixture
def limits(monkeypatch):
    """Each value that the wired limit has had."""
    gc.collect()  # Other tests have abandoned decodes.
    limits = [5]

    def set_wired_limit(limit):
        limits.append(limit)
        return limits[-2]

    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 99})
    monkeypatch.setattr(mx, "set_wired_limit", set_wired_limit)
    return limits


def test_memory_stays_wired_until_the_last_decode_ends(limits):
    first, second = LOOPS["tokens"](unsure), LOOPS["blocks"](unsure)
    next(first), next(second)
    first.finish()
    assert limits == [5, 99]
    second.finish()
    assert limits == [5, 99, 5]


@every_loop
def test_memory_is_wired_while_a_loop_runs(loop, limits):
    decoding = loop(unsure)
    next(decoding)
    assert limits == [5, 99]
    decoding.finish()
    with pytest.raises(DecodeError):
        loop(lambda count: unsure(count) * math.nan).finish()
    assert limits == [5, 99, 5, 99, 5]


@every_loop
@pytest.mark.parametrize(
    ("raised", "again"),
    [(None, DecodeError), (OSError, OSError), (KeyboardInterrupt, DecodeError)],
)
def test_a_failed_decode_never_passes_for_a_whole_one(loop, raised, again):
    def logits(count):
        if not decoding.result.steps:
            return unsure(count)
        if raised:
            raise raised
        return unsure(count) * math.nan

    decoding = loop(logits)
    with pytest.raises(raised or DecodeError) as caught:
        decoding.finish()
    with pytest.raises(again):
        decoding.finish()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (type(caught.value), str(caught.value))
    if isinstance(copy, DecodeError | DecodeInterrupt):
        assert copy.results[0].token_ids == decoding.result.token_ids != []


@pytest.mark.parametrize("name", ["tokens", "jacobi", "masks", "blocks"])
def test_a_model_that_returns_a_tuple_is_told_so(name):
    with pytest.raises(ValueError, match="the model returned a tuple"):
        next(LOOPS[name](lambda count: (unsure(count), None)))


def test_a_wide_canvas_pads_no_logits():
    def model(token_ids, count):
        return mx.zeros((count, 50_000))

    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    decode_causal_canvas(model, (1,), Stopping(4), 50_000, width=8000).finish()
    assert mx.get_peak_memory() - before < 20 << 20


@pytest.mark.parametrize("tail", [(), (8, 9), mx.array([8, 9])])
def test_a_view_reads_like_its_tuple(tail):
    view = TokenView((1, 2, 3), [4, 5, 6], 2, tail)
    expected = (1, 2, 3, 4, 5, *map(int, tail))
    assert (tuple(view), view[-1], view[::-2]) == (expected, expected[-1], expected[::-2])
    assert [view.last(n).tolist() for n in (1, 2, 4)] == [[*expected[-n:]] for n in (1, 2, 4)]
    for start in range(-9, 9):
        assert [view[start:end] for end in range(-9, 9)] == [
            expected[start:e] for e in range(-9, 9)
        ]


def test_numpy_numbers_and_arrays_are_welcome():
    stopping = Stopping(np.int64(3), np.array([0]))
    expected = decode_tokens(markov(0), (1, 2), Stopping(3, (0,))).finish().result.token_ids
    for prompt in (np.array([1, 2]), mx.array([1, 2])):
        assert decode_tokens(markov(0), prompt, stopping).finish().result.token_ids == expected


def on_canvas(prompts=((1,),), stopping=None, **keywords):
    return decode_canvas(chaotic, prompts, Canvas(4, VOCAB), stopping or Stopping(), **keywords)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Stopping(7.5), "max_tokens"),
        (lambda: Stopping(stop_token_ids=2), "stop_token_ids"),
        (lambda: Stopping(stop_token_ids=["</s>"]), "stop_token_ids"),
        (lambda: Stopping(max_repeats=2.5), "max_repeats"),
        (lambda: Stopping(repeatable_ids=3), "repeatable_ids"),
        (lambda: Sampling(-1), "temperature"),
        (lambda: Sampling(math.nan), "temperature"),
        (lambda: Sampling(top_k=1.5), "top_k"),
        (lambda: Sampling(top_p=2), "top_p"),
        (lambda: Sampling(suppress_ids=3), "suppress_ids"),
        (lambda: Sampling(seed="x"), "seed"),
        (lambda: Sampling(score_temperature=0), "score_temperature"),
        (lambda: Sampling(logit_bias=[1]), "logit_bias"),
        (lambda: Sampling(logit_bias={"1": 2}), "logit_bias"),
        (lambda: Sampling(logit_bias={1: math.nan}), "logit_bias"),
        (lambda: Sampling(presence_penalty=math.inf), "presence_penalty"),
        (lambda: Sampling(top_logprobs=257), "top_logprobs"),
        (lambda: Sampling(grammar="[0-9]+"), "grammar"),
        (lambda: on_canvas(sampling=Sampling(grammar=digits("("))), "unclosed group"),
        (lambda: Canvas(2.5, VOCAB), "width"),
        (lambda: PromptLookup(2.5), "max_tokens"),
        (lambda: decode_tokens(None, (1,), Stopping()), "model"),
        (lambda: decode_tokens(markov(0), "12", Stopping()), "prompt"),
        (lambda: decode_tokens(markov(0), (1.5,), Stopping()), "prompt"),
        (lambda: decode_tokens(markov(0), (-1,), Stopping()), "prompt"),
        (lambda: decode_tokens(markov(0), (1,), 8), "stopping"),
        (lambda: decode_tokens(markov(0), (1,), Stopping(), sampling=0.7), "sampling"),
        (lambda: decode_tokens(markov(0), (1,), Stopping(), drafter=True), "drafter"),
        (lambda: decode_masks(markov(0), (MASK,), MASK, width=0.5), "width"),
        (lambda: on_canvas([1, 2]), "a prompt must be a sequence"),
        (lambda: on_canvas(stopping=[Stopping()] * 2), "2 values of stopping for 1"),
        (lambda: on_canvas(commit=Threshold), "commit"),
        (lambda: on_canvas(commit=Threshold(mx.ones(3))), "3 values of threshold for 1"),
    ],
)
def test_bad_arguments_raise_at_the_call_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("loop", "model", "shape", "kind"),
    [
        (decode_canvas, chaotic, Canvas, CanvasRow),
        (decode_blocks, chaotic_blocks, Blocks, BlockRow),
    ],
)
def test_a_models_rows_read_as_plain_tuples_even_later(loop, model, shape, kind):
    model = Recorded(model)
    result = loop(model, [(1, 2)], shape(3, VOCAB), Stopping(9)).finish().result
    for ((row,), *_), step in zip(model.calls, result.steps, strict=True):
        plain = kind(*row)
        assert isinstance(row, kind)
        assert type(row.context) is tuple
        assert row.context == row[1] == plain.context == step.input_ids[: -len(row[2])]
        assert plain == row == row._replace(row=0) == pickle.loads(pickle.dumps(row))
        assert hash(row) == hash(plain)
        assert str(row.context) in repr(row)

"""A grammar holds in every loop."""

import re
import sys

import mlx.core as mx
import pytest

from mlx_commit import CommitPolicy, EntropyBound, Threshold, TopK
from mlx_commit.decoding import (
    Blocks,
    Canvas,
    DecodeError,
    ModelDrafter,
    PromptLookup,
    Sampling,
    Stopping,
    decode_blocks,
    decode_canvas,
    decode_causal_canvas,
    decode_tokens,
)
from tests.decoding.toys import END, MASK, VOCAB, chaotic, chaotic_blocks, digits, markov, peaked

STOPPING = Stopping(40, (END,))


def causal(drafter):
    return lambda **k: decode_tokens(markov(0), (1, 2, 1), STOPPING, drafter=drafter, **k)


def on_canvas(canvas, commit):
    return lambda **k: decode_canvas(chaotic, [(1,)], canvas, STOPPING, commit=commit, **k)


def in_blocks(blocks, commit=None):
    return lambda **k: decode_blocks(chaotic_blocks, [(1,)], blocks, STOPPING, commit=commit, **k)


LOOPS = {
    "tokens": causal(None),
    "lookup": causal(PromptLookup()),
    "model drafter": causal(ModelDrafter(markov(1))),
    "jacobi": lambda **k: decode_causal_canvas(markov(0), (1, 2, 1), STOPPING, VOCAB, **k),
    "policy": on_canvas(Canvas(4, VOCAB), CommitPolicy(failure_budget=1, stagnation_threshold=2)),
    "rule on noise": on_canvas(Canvas(4, VOCAB), Threshold(0.7)),
    "rule on masks": on_canvas(Canvas(4, mask_id=MASK), TopK(1)),
    "masked blocks": in_blocks(Blocks(5, mask_id=MASK)),
    "few steps": in_blocks(Blocks(5, mask_id=MASK, steps=2, tokens=1)),
    "edits": in_blocks(Blocks(5, mask_id=MASK, edit=Threshold(0.9))),
    "as in Gemma": in_blocks(
        Blocks(5, VOCAB, steps=3, keep_accepted=False, ends_greedy=True), EntropyBound()
    ),
}
every_loop = pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)


@every_loop
@pytest.mark.parametrize("temperature", [0, 1.5])
def test_the_text_matches_and_the_row_ends_with_it(loop, temperature):
    pattern = "([0-4][5-9]){4}7[0-9]{3}"
    sampling = Sampling(temperature, seed=0, grammar=digits(pattern))
    for _ in range(2):  # The request's own grammar is not used up.
        result = loop(sampling=sampling).finish().result
        assert re.fullmatch(pattern, "".join(map(str, result.token_ids)))
        assert result.stop_reason == "grammar"


@every_loop
def test_an_end_token_comes_only_where_the_grammar_allows_it(loop):
    sampling = Sampling(logit_bias={END: 1e3}, grammar=digits("[0-9]{6,}"))
    result = loop(sampling=sampling).finish().result
    assert (len(result.token_ids), result.token_ids[-1], result.stop_reason) == (7, END, "stop")


@every_loop
@pytest.mark.parametrize(
    ("sampling", "message"),
    [
        (Sampling(grammar=digits("[0-9]{2}[a-c]")), "the grammar cannot go on"),
        (Sampling(suppress_ids=(7, 8), grammar=digits("[0-6]{2}[78]")), "leave a token"),
    ],
)
def test_a_dead_end_fails_and_keeps_the_tokens_before_it(loop, sampling, message):
    with pytest.raises(DecodeError, match=message) as caught:
        loop(sampling=sampling).finish()
    assert len(caught.value.results[0].token_ids) == 2


@every_loop
def test_a_grammar_that_refuses_nothing_changes_nothing(loop):
    def steps(**grammar):
        sampling = Sampling(1.0, suppress_ids=tuple(range(END, VOCAB)), seed=0, **grammar)
        return [step.token_ids for step in loop(sampling=sampling)]

    assert steps(grammar=digits("[0-9]+")) == steps()


def test_a_causal_model_gives_one_greedy_text_in_all_its_loops():
    sampling = Sampling(frequency_penalty=2, grammar=digits("([0-4][5-9]){8}"))
    results = [LOOPS[name](sampling=sampling).finish().result for name in list(LOOPS)[:4]]
    assert len({tuple(result.token_ids) for result in results}) == 1


@pytest.mark.parametrize("decode", [decode_canvas, decode_blocks])
def test_a_pass_commits_the_prefix_that_the_grammar_accepts(decode):
    def model(rows, *state):
        (row,) = rows
        places = [len(row.context) + i for i in (range(6) if state else row.positions)]
        logits = peaked([[[1, 2, 9, 4, 5, 6, 0, 0][i] for i in places]]) + (mx.arange(VOCAB) == 3)
        return (logits, None) if state else logits

    shape = (Canvas if decode is decode_canvas else Blocks)(6, mask_id=MASK)
    sampling = Sampling(grammar=digits("[1-6]{6}"))
    decoding = decode(model, [()], shape, STOPPING, commit=Threshold(), sampling=sampling)
    assert [(s.token_ids, s.accepted) for s in decoding] == [
        ((1, 2), (0, 1)),
        ((3, 4, 5, 6), (0, 1, 2, 3)),
    ]


@every_loop
@pytest.mark.parametrize("stop", [12, 7], ids=["unknown to the grammar", "a digit"])
def test_a_stop_token_comes_just_where_the_grammar_may_end(loop, stop, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "STOPPING", Stopping(40, (END, stop)))
    result = (
        loop(sampling=Sampling(logit_bias={stop: 1000}, grammar=digits("[0-9]{3,}")))
        .finish()
        .result
    )
    assert (result.token_ids[3:], result.stop_reason) == ([stop], "stop")
    assert stop not in result.token_ids[:3]

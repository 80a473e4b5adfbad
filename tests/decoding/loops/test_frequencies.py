"""Where a loop never waits, sampled sequences come as often as the model says."""

import itertools

import mlx.core as mx
import numpy as np
import pytest

from mlx_commit import CommitPolicy, DraftMatch, Threshold, TopK
from mlx_commit.decoding import (
    Blocks,
    Canvas,
    Sampling,
    Stopping,
    decode_blocks,
    decode_canvas,
    decode_causal_canvas,
    decode_masks,
)
from tests.conformance.frequencies import assert_frequencies

SEEDED = [Sampling(1, seed=seed) for seed in range(1500)]
FLAT = np.array([0.4, 0.3, 0.2, 0.1])
MASK = len(FLAT)
# The chances of each token after each. After 0, only a likely draw fits the default budget.
CHAIN = np.array([[0.93, 0.07], [0.35, 0.65]])
WIDE_BUDGET = CommitPolicy(failure_budget=0.9, jump_failure_budget=1.5)


def logits_of(probabilities, *shape):
    padded = mx.array(np.pad(probabilities, (0, MASK + 1 - len(probabilities))))
    return mx.broadcast_to(mx.log(padded), (*shape, MASK + 1))


def assert_sequences(results, tokens, chance):
    drawn = np.array([result.token_ids for result in results])
    shape = (tokens,) * drawn.shape[1]
    expected = [chance(sequence) for sequence in itertools.product(*map(range, shape))]
    assert_frequencies(np.ravel_multi_index(drawn.T, shape), expected)


@pytest.mark.parametrize("commit", [None, WIDE_BUDGET, Threshold(0.5), TopK(2), DraftMatch()])
def test_a_causal_canvas_has_the_models_distribution(commit):
    def model(rows, _):
        before = [(row.context[-1], *row.canvas[:-1]) for row in rows]
        return mx.log(mx.array(CHAIN[np.array(before)])), None

    canvas, prompts = Canvas(3, vocab_size=2, causal=True), [(1,)] * len(SEEDED)
    decoding = decode_canvas(model, prompts, canvas, Stopping(4), commit=commit, sampling=SEEDED)
    results = decoding.finish().results
    assert_sequences(results, 2, lambda ids: CHAIN[(1, *ids[:-1]), ids].prod())
    assert max(result.tokens_per_pass for result in results) > 1


@pytest.mark.parametrize("probabilities", [FLAT, np.array([0.7, 0.3]), CHAIN[0]], ids=str)
@pytest.mark.parametrize(
    "shape", [Canvas(3, mask_id=MASK), Blocks(3, mask_id=MASK)], ids=["canvas", "blocks"]
)
def test_a_policy_over_masks_keeps_the_draws(shape, probabilities):
    def model(rows, *state):
        if state:
            return logits_of(probabilities, len(rows), 3), None
        return logits_of(probabilities, len(rows), max(len(row.positions) for row in rows))

    decode = decode_canvas if isinstance(shape, Canvas) else decode_blocks
    prompts, policy = [()] * len(SEEDED), CommitPolicy(0.3)
    decoding = decode(model, prompts, shape, Stopping(3), commit=policy, sampling=SEEDED)
    results = decoding.finish().results
    assert_sequences(results, len(probabilities), lambda ids: probabilities[[*ids]].prod())


@pytest.mark.parametrize("loop", ["holes", "causal"])
def test_a_jump_reports_the_token_that_it_drew(loop):
    if loop == "holes":
        text, model = (MASK, 0) * 300, lambda _, holes: logits_of(FLAT, len(holes))
        decoding = decode_masks(model, text, MASK, sampling=SEEDED[0])
    else:
        decoding = decode_causal_canvas(
            lambda _, count: logits_of(FLAT, count), [0], Stopping(300), MASK, sampling=SEEDED[0]
        )
    result = decoding.finish().result
    assert result.jump_share == 1
    assert_frequencies(result.token_ids, FLAT)
    assert result.confidence == pytest.approx(FLAT[result.token_ids], abs=1e-5)
    assert result.logprobs == pytest.approx(np.log(FLAT[result.token_ids]), abs=1e-5)


def test_on_a_canvas_of_noise_a_jump_takes_the_likeliest_tokens():
    decoding = decode_canvas(
        lambda *_: (logits_of(FLAT, 1, 3), None),
        [()],
        Canvas(3, vocab_size=MASK),
        Stopping(12),
        commit=CommitPolicy(max_ponder_steps=1),
        sampling=SEEDED[0],
    )
    assert decoding.finish().result.token_ids == [0] * 12

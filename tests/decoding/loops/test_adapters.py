import mlx.core as mx
import pytest

from mlx_commit import CommitPolicy, Threshold, TopK
from mlx_commit.decoding import Stopping, decode_causal_canvas, decode_masks, decode_tokens
from tests.decoding.toys import MASK, VOCAB, Recorded, markov, noise, peaked, reciting


def contextual(token_ids, positions):
    return mx.array([noise((token_ids, position), 5.0) for position in positions])


@pytest.mark.parametrize("commit", [None, Threshold(), TopK(1)], ids=["policy", "threshold", "one"])
@pytest.mark.parametrize("width", [1, 3, 32])
def test_fill_never_repeats_an_input_and_asks_only_for_the_next_holes(commit, width):
    text = (1, MASK, MASK, 2, MASK, 3, 4, MASK, MASK, MASK, 5, MASK)
    holes = [position for position, token in enumerate(text) if token == MASK]
    model = Recorded(contextual)
    result = decode_masks(model, text, MASK, commit=commit, width=width).finish().result

    assert len(result.token_ids) == len(holes)
    assert MASK not in result.token_ids
    assert len({token_ids for token_ids, _ in model.calls}) == len(model.calls)
    for step, (token_ids, positions) in zip(result.steps, model.calls, strict=True):
        assert list(positions) == holes[step.start : step.start + width]
        assert [token_ids[hole] for hole in holes[: step.start]] == result.token_ids[: step.start]
        assert [token_ids[i] for i in (0, 3, 5, 6, 10)] == [1, 2, 3, 4, 5]


def test_fill_takes_sure_holes_in_one_pass_whatever_they_hold():
    commit = CommitPolicy(stop_token_ids=(7,))
    decoding = decode_masks(lambda _, holes: peaked([7] * 8), (MASK,) * 8, MASK, commit=commit)
    assert [(step.token_ids, step.reason) for step in decoding] == [((7,) * 8, "budget")]


def test_fill_needs_a_mask():
    with pytest.raises(ValueError, match="nothing to fill"):
        decode_masks(contextual, (1, 2), MASK)


@pytest.mark.parametrize(
    "commit", [None, Threshold(0.5), TopK(3)], ids=["policy", "threshold", "top"]
)
def test_a_causal_canvas_gives_the_greedy_tokens(commit):
    for seed in range(8):
        model, stopping = markov(seed), Stopping(15, (0,))
        greedy = decode_tokens(model, [1], stopping).finish().result
        canvas = decode_causal_canvas(model, [1], stopping, VOCAB, commit=commit).finish().result
        assert (canvas.token_ids, canvas.stop_reason) == (greedy.token_ids, greedy.stop_reason)
        assert canvas.idle_passes == 0


def test_a_causal_canvas_commits_guesses_that_hold():
    text = (*range(13),)
    result = decode_causal_canvas(reciting(text), [0], Stopping(12), VOCAB).finish().result
    assert result.token_ids == [*text[1:]]
    assert result.forward_passes <= 6

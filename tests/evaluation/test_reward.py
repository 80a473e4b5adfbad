import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_commit.evaluation.reward import (
    CommittedToken,
    Episode,
    RewardStep,
    RewardWeights,
    score_episode,
)

STEP_COMPONENTS = ("progress", "confidence", "idle", "jump_runs", "over_budget", "step_cap")
IDLE = RewardStep()


def step(positions, confidence=0.95, budget=0.2, jumped=False):
    return RewardStep(
        [CommittedToken(position, confidence) for position in positions], budget, jumped
    )


def score(token_ids, steps, reference, **weights):
    episode = Episode(token_ids, steps)
    return score_episode(episode, reference, len(reference), RewardWeights(**weights))


def sound(length):
    reference = list(range(length))
    return score(reference, [step([i, i + 1]) for i in range(0, length, 2)], reference)


def test_every_component_of_a_worked_example():
    steps = [step([0, 1], 0.9), IDLE, step([2, 3], 0.8, budget=0.3)]
    reward = score([0, 1, 2, 9], steps, [0, 1, 2, 3, 4])
    expected = {
        "progress": 0.4 * 4 / 5,
        "confidence": 0.2 * 3.4 / 5,
        "idle": -0.3 / 5,
        "jump_runs": 0,
        "over_budget": 0,
        "step_cap": 0,
        "agreement": 5 * 0.55 * 0.6,
        "stopping": 5 * 0.1 * 0.8,
        "calibration": 5 * 0.1 * (1 - (0.01 + 0.01 + 0.04 + 0.64) / 4),
        "passes_saved": 5 * 0.25 * 0.6 * 0.4,
        "confident_errors": -5 * 0.5 / 5,
        "excess_errors": -5 * 0.5 * (1 - 0.5) / 5,
        "empty_output": 0,
    }
    assert reward.components == pytest.approx(expected)
    assert reward.total == pytest.approx(sum(expected.values()))


@pytest.mark.parametrize("length", [4, 20, 400])
@pytest.mark.parametrize("confidence", [0.1, 0.6, 0.99])
def test_degenerate_policies_lose_to_a_sound_one(length, confidence):
    reference = list(range(length))
    guessed = [token if token % 4 else -1 for token in reference]
    everything = score(guessed, [step(reference, confidence, budget=1e9)], reference)
    nothing = score([], [IDLE] * length, reference)
    stop_at_once = score([], [step([0], confidence)], reference)
    stop_after_one = score([0], [step([0, 1], confidence)], reference)
    for reward in (everything, nothing, stop_at_once, stop_after_one):
        assert reward.total < sound(length).total


def test_length_does_not_change_the_scale():
    assert sound(4).components == pytest.approx(sound(1000).components)


def test_a_position_is_paid_once():
    once = score([0], [step([0], 0.5)], [0, 1, 2]).components
    again = score([0], [step([0], 0.5), step([0], 1.0)], [0, 1, 2]).components
    assert (again["progress"], again["confidence"]) == (once["progress"], once["confidence"])
    assert again["idle"] == pytest.approx(-0.1)


@pytest.mark.parametrize(
    ("pattern", "cost"),
    [("jj", 0), ("jjj", 1), ("jjjj", 3), ("jjjjj", 6), ("jjnjj", 0), ("j.j.j", 1)],
)
def test_jump_runs_grow_from_the_third(pattern, cost):
    steps = [IDLE if c == "." else step([i], jumped=c == "j") for i, c in enumerate(pattern)]
    reward = score([0] * 10, steps, [0] * 10)
    assert reward.components["jump_runs"] == pytest.approx(-0.05 * cost / 10)


def test_passes_over_the_budget():
    reward = score([0, 1], [IDLE, step([0]), step([1])], [0, 1], pass_budget=0.5)
    assert reward.components["over_budget"] == pytest.approx(-0.5 * 2 / 2)
    assert reward.components["passes_saved"] == 0


def test_only_confident_errors_are_penalised_as_such():
    assert score([9], [step([0], 0.79)], [0]).components["confident_errors"] == 0
    assert score([9], [step([0], 0.8)], [0]).components["confident_errors"] == -2.5


def test_an_empty_output_earns_nothing_even_when_it_is_right():
    assert score([], [step([0], 1.0)], []).total == 0


tokens = st.lists(st.integers(0, 2), max_size=6)
any_step = st.builds(
    step, st.lists(st.integers(0, 7), max_size=4), st.floats(0, 1), st.floats(0, 3), st.booleans()
)


@settings(derandomize=True, deadline=None)
@given(tokens, st.lists(any_step, max_size=30), tokens, st.floats(0, 9))
def test_bounds(token_ids, steps, reference, progress):
    reward = score(token_ids, steps, reference, progress=progress)
    from_steps = sum(reward.components[name] for name in STEP_COMPONENTS)
    assert abs(from_steps) <= 0.75 + 1e-9
    assert abs(reward.total - from_steps) <= 5 + 1e-9
    assert token_ids or reward.total <= 0

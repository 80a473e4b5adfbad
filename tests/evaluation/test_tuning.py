import dataclasses

import mlx.core as mx
import pytest

from mlx_commit import CommitPolicy
from mlx_commit.evaluation import Decoder, Prompt, RewardWeights, plot_tuning, tune
from mlx_commit.evaluation.memo import PassMemo
from mlx_commit.evaluation.tuning import sample_policies
from mlx_commit.integrations.diffusion_gemma import DiffusionLM
from tests.evaluation.scripted import counting_masked_lm, holes_prompt
from tests.integrations import tiny_models

PROMPTS = [holes_prompt(start) for start in (10, 30, 50, 70)]
SOUND = CommitPolicy(failure_budget=1.2)
EVERYTHING = CommitPolicy(failure_budget=99)
NOTHING = CommitPolicy(failure_budget=1e-3, jump_failure_budget=1e-3)


@pytest.fixture(scope="module")
def report():
    return tune(counting_masked_lm(), PROMPTS, policies=[EVERYTHING, NOTHING, SOUND])


def test_committing_everything_or_nothing_loses(report):
    trials = {trial.policy: trial for trial in report.trials}
    assert report.policy == SOUND
    assert (trials[SOUND].token_match, trials[SOUND].tokens_per_pass) == (1, 4)
    assert (trials[EVERYTHING].token_match, trials[EVERYTHING].tokens_per_pass) == (7 / 8, 8)
    assert trials[NOTHING].reward.total <= 0 < trials[EVERYTHING].reward.total
    assert report.held_out.winner.reward.total > report.held_out.defaults.reward.total


def test_the_reward_sees_the_policy_s_own_confidence(report):
    # With one rival there is no excess entropy, so the confidence is 0.93 squared.
    components = report.tuning.winner.reward.components
    assert components["confidence"] == pytest.approx(0.2 * 0.93**2, abs=1e-4)


def test_held_out_prompts_do_not_choose_the_winner():
    independent = Prompt("independent", "<10> [MASK] <20> [MASK] <30> [MASK]")
    chained = Prompt("chained", "<10> [MASK] [MASK] [MASK]")
    report = tune(counting_masked_lm(), [independent, chained], policies=[EVERYTHING])
    assert (report.tuning.prompts, report.held_out.prompts) == ([independent], [chained])
    assert report.policy == EVERYTHING
    assert report.held_out.winner.reward.total < report.held_out.defaults.reward.total


def test_the_defaults_win_a_tie():
    twin = CommitPolicy(min_progress=0.5)
    assert tune(counting_masked_lm(), PROMPTS, policies=[twin]).policy == CommitPolicy()


def test_weights_steer_the_search():
    hurried = RewardWeights(passes_saved=50)
    chosen = tune(counting_masked_lm(), PROMPTS, policies=[SOUND, EVERYTHING], weights=hurried)
    assert chosen.policy == EVERYTHING


def test_no_pass_is_computed_twice():
    lm = counting_masked_lm()
    report = tune(lm, PROMPTS, policies=sample_policies(lm, 20))
    assert len(lm.module.calls) == len(set(lm.module.calls)) == report.passes_computed
    assert report.passes_needed > 2 * report.passes_computed


def test_sampled_policies():
    lm = counting_masked_lm()
    policies = sample_policies(lm, 10, seed=1)
    assert policies[0] == CommitPolicy()
    assert len(set(policies)) == 10
    assert policies == sample_policies(lm, 10, seed=1) != sample_policies(lm, 10, seed=2)
    assert len(sample_policies(lm, 10**6)) == 7 * 4 * 3 * 3


def test_a_full_memo_still_answers():
    memo = PassMemo(max_bytes=4)
    model = memo.wrap(lambda value: mx.array(value))
    assert [model(value).item() for value in (1, 2, 1, 2)] == [1, 2, 1, 2]
    assert memo.computed == 3


def test_a_diffusion_model_decodes_the_same_from_the_memo():
    config = {"vocab_size": tiny_models.VOCAB_SIZE}
    lm = DiffusionLM(tiny_models.diffusion_gemma(sharpness=4), tiny_models.tokenizer(), config)
    prompt, memo = Prompt("p", tiny_models.PROMPT), PassMemo()
    policies = [CommitPolicy(failure_budget=1e-5, max_ponder_steps=steps) for steps in (2, 3, 2)]
    needed = 0
    for policy in policies:
        decoder = Decoder(lm, "canvas", policy, max_tokens=10)
        direct = decoder.start(prompt).finish().result
        shared = decoder.start(prompt, memo.wrap_canvas(lm.model())).finish().result
        assert shared.token_ids == direct.token_ids
        assert shared.confidence == pytest.approx(direct.confidence, abs=1e-4)
        needed += direct.forward_passes
    assert memo.computed <= needed - direct.forward_passes - 2

    prompts = [prompt, dataclasses.replace(prompt, id="q", text="<7> <8>")]
    report = tune(lm, prompts, policies=sample_policies(lm, 3), max_tokens=6)
    assert len({trial.policy.stagnation_threshold for trial in report.trials}) > 1


def test_plot(report, tmp_path):
    (axes,) = plot_tuning(report, tmp_path / "plot.png").axes
    points = {tuple(point) for point in axes.collections[0].get_offsets().tolist()}
    assert points == {(1, 4), (7 / 8, 8), (0, 0), (1, 1)}
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

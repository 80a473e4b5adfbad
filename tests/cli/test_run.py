import sys

import pytest
from mlx_lm import sample_utils
from mlx_vlm.models.llada2_moe.language import LanguageModel

from mlx_commit import use_backend
from tests.cli.running import run
from tests.integrations import saved_models


@pytest.fixture
def generation(tmp_path):
    return "--model", saved_models.save_llama(tmp_path), "--prompt", "<5> <9>", "--max-tokens", 4


def test_it_says_in_one_line_what_it_patched_and_runs_the_command(capsys, generation):
    before = sys.argv, sample_utils.apply_top_p
    outcome = run(capsys, "run", "mlx_lm.generate", *generation, "--temp", 1, "--verbose", "false")
    assert (outcome.status, len(outcome.out.split())) == (0, 4)
    assert outcome.err.startswith("mlx-commit: patched mlx-lm 0.")
    assert outcome.err.count("\n") == 1
    assert (sys.argv, sample_utils.apply_top_p) == before


def test_flags_after_the_module_are_the_commands_own(capsys):
    outcome = run(capsys, "run", "--self-conditioning", "sparse", "mlx_vlm", "server", "--help")
    assert outcome.status == 0
    assert "--draft-model" in outcome.out
    assert "sampling, DiffusionGemma, LLaDA2, Nemotron" in outcome.err
    assert "sparse self-conditioning" in outcome.err


def test_a_changed_model_does_not_stop_the_command(capsys, monkeypatch):
    monkeypatch.delattr(LanguageModel, "_top_p_logits")
    outcome = run(capsys, "run", "mlx_vlm.server", "--help")
    warning, summary = outcome.err.splitlines()
    assert "Left llada2_moe unpatched" in warning
    assert "sampling, DiffusionGemma, Nemotron" in summary
    assert outcome.status == 0


def test_without_a_fused_backend_it_claims_nothing(capsys):
    with use_backend("fallback"):
        assert "runs its own code" in run(capsys, "run", "mlx_lm.server", "--help").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "required: MODULE ("),
        (("json.tool",), "mlx_commit.patch()"),
        (("mlx_lm.serve",), "mlx_lm.server"),
        (("--self-conditioning", "sparse", "mlx_lm.server"), "DiffusionGemma"),
    ],
)
def test_a_wrong_command_is_one_line(capsys, arguments, message):
    assert message in run(capsys, "run", *arguments).error()

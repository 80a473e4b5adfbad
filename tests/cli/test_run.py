import re
import sys

import mlx.core as mx
import pytest
from mlx_lm import sample_utils
from mlx_vlm.models.llada2_moe.language import LanguageModel

from mlx_commit import use_backend
from mlx_commit.integrations.patching.lm.serving import serving
from tests.cli.running import run
from tests.integrations import saved_models


@pytest.fixture
def generation(tmp_path):
    return "--model", saved_models.save_llama(tmp_path), "--prompt", "<5> <9>", "--max-tokens", 4


def test_it_says_what_it_patched_and_then_what_it_served(capsys, generation):
    before = sys.argv, sample_utils.apply_top_p
    outcome = run(
        capsys,
        "run",
        "mlx_lm.generate",
        *generation,
        "--temp",
        1,
        "--top-p",
        0.9,
        "--verbose",
        "false",
    )
    assert (outcome.status, len(outcome.out.split())) == (0, 4)
    patched, served = outcome.err.splitlines()
    assert patched.startswith("mlx-commit: patched mlx-lm 0.") and "with drafts" in patched
    assert re.fullmatch(
        r"mlx-commit: calls served by our kernels: [45]\. Left to the host: 0\. "
        r"In all, 4 tokens in \d passes, with \d of \d guesses kept\.",
        served,
    )
    assert (sys.argv, sample_utils.apply_top_p) == before


def test_no_drafts_leaves_the_loop_to_the_host(capsys, generation):
    outcome = run(capsys, "run", "--no-drafts", "mlx_lm.generate", *generation)
    assert outcome.status == 0
    assert "drafts" not in outcome.err and "guesses" not in outcome.err


@pytest.mark.parametrize("seed", [(), ("--seed", 1), ("--seed=1",)])
def test_the_loops_are_told_of_a_seed(capsys, generation, monkeypatch, seed):
    seen = []
    monkeypatch.setattr(
        sys.modules["mlx_lm.generate"], "generate", lambda *_, **__: seen.append(serving.get())
    )
    run(capsys, "run", "mlx_lm.generate", *generation, *seed)
    assert [each.is_seeded for each in seen] == [bool(seed)]


def test_ctrl_c_still_says_why_calls_were_left_to_the_host(capsys, generation, monkeypatch):
    def interrupted(*_, **__):
        sample_utils.make_sampler()(mx.zeros((1, 8)))
        raise KeyboardInterrupt

    monkeypatch.setattr(sys.modules["mlx_lm.generate"], "generate", interrupted)
    outcome = run(capsys, "run", "mlx_lm.generate", *generation)
    assert outcome.status == 130
    assert "our kernels: 0. Left to the host: 1, for a greedy token" in outcome.err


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


@pytest.mark.parametrize("command", [("mlx_lm.fuse",), ("mlx_lm", "convert"), ("mlx_vlm.convert",)])
def test_a_command_that_we_cannot_help_is_told_so_and_still_runs(capsys, command):
    outcome = run(capsys, "run", *command, "--help")
    (line,) = outcome.err.splitlines()
    assert line.startswith(f"mlx-commit: cannot help {'.'.join(command)}, which runs unpatched")
    assert (outcome.status, "usage:" in outcome.out) == (0, True)


def test_lora_is_helped(capsys):
    assert "patched mlx-lm" in run(capsys, "run", "mlx_lm.lora", "--help").err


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

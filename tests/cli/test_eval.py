import json

import mlx.core as mx
import pytest

from mlx_commit import CommitPolicy
from mlx_commit.cli.main import build_parser, main
from mlx_commit.evaluation import decoders
from tests.evaluation.checkpoints import write_causal_model, write_masked_model, write_suite
from tests.evaluation.scripted import counting_causal_lm
from tests.integrations.gemma_spies import record_resolutions
from tests.integrations.saved_models import save_diffusion_gemma
from tests.requirements import require_model


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eval")
    suite = write_suite(folder / "suite.jsonl", ["<5> <6> <5>", "<9> <20>", "<30> <31>"])
    model = write_causal_model(folder / "model")
    return ["eval", "--model", str(model), "--suite", str(suite), "--max-tokens", "8"]


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """The candidate stops early: it matches 40%, 0% and 100% of three prompts, and passes one."""

    def interrupt():
        raise KeyboardInterrupt

    models = {
        "reference": counting_causal_lm(),
        "early": counting_causal_lm(last=14),
        "interrupted": counting_causal_lm(exceptions={50: interrupt}),
    }
    monkeypatch.setattr(decoders, "load_model", lambda name, **_: models[name])
    suite = write_suite(tmp_path / "suite.jsonl", ["<10>", "<16>", "<50>"])
    return ["eval", "--model", "reference", "--suite", str(suite), "--candidate"]


def run_json(capsys, *arguments, status=0):
    assert main([*map(str, arguments), "--json"]) == status
    return json.loads(capsys.readouterr().out)


def test_the_default_candidate_is_drafting(tiny, capsys):
    report = run_json(capsys, *tiny)
    assert (report["setting"], report["token_match"]) == ("draft mode", 1)
    assert (report["verdict"], report["pass_rate"], report["partial"]) == ("excellent", 1, False)
    assert report["candidate"]["passes"] < report["reference"]["passes"] == 24
    assert [level["level"] for level in report["levels"]] == [1, 2, 3]


def test_a_saved_policy_runs_on_the_canvas(tiny, capsys, tmp_path):
    CommitPolicy(failure_budget=3).save(tmp_path / "policy.json")
    report = run_json(capsys, *tiny, "--policy", tmp_path / "policy.json", "--levels", "1,3")
    assert (report["setting"], report["token_match"]) == ("canvas mode", 1)
    assert [prompt["id"] for prompt in report["prompts"]] == ["p0", "p2"]


@pytest.mark.parametrize(("flag", "count"), [("--mlp-bits", 4 * 3), ("--bits", 4 * 7 + 2)])
def test_quantised_weights(tiny, capsys, tmp_path, flag, count):
    model = write_causal_model(tmp_path, tie_word_embeddings=False)
    report = run_json(capsys, *tiny, "--model", model, flag, 2)
    assert len(report["tensors"]) == count
    assert all(t["mean_error"] > 0 and t["non_finite"] == 0 for t in report["tensors"])
    assert report["token_match"] < 1


def test_non_finite_weights_are_reported(tiny, capsys, tmp_path):
    file = str(write_causal_model(tmp_path) / "model.safetensors")
    weights = mx.load(file)
    weights["model.layers.0.mlp.up_proj.weight"][0, 0] = float("inf")
    mx.eval(weights)
    mx.save_safetensors(file, weights)
    arguments = [*tiny, "--candidate", str(tmp_path), "--mlp-bits", "8"]
    assert run_json(capsys, *arguments)["verdict"] == "insufficient"
    assert main(arguments) == 0
    text = capsys.readouterr().out
    assert "non-finite values" in text
    assert "p0 broke off" in text


def test_a_masked_model_gets_the_infilling_suite(capsys, tmp_path):
    report = run_json(capsys, "eval", "--model", write_masked_model(tmp_path), "--levels", 1)
    assert report["prompts"][0]["id"] == "capital"
    assert report["candidate"]["passes"] < report["reference"]["passes"] == 20


def test_sparse_self_conditioning_is_compared_with_exact(tiny, capsys, tmp_path, monkeypatch):
    resolutions = record_resolutions(monkeypatch)
    arguments = [*tiny, "--levels", "1", "--self-conditioning", "sparse"]
    assert main(arguments) == 1
    assert "is for DiffusionGemma" in capsys.readouterr().err

    arguments += ["--model", str(save_diffusion_gemma(tmp_path))]
    report = run_json(capsys, *arguments)
    assert report["setting"] == "sparse self-conditioning, blocks mode"
    assert report["token_match"] == 1
    assert resolutions.count(None) == report["reference"]["passes"] == 48
    assert resolutions.count(4096) == report["candidate"]["passes"] == 48
    assert main(arguments) == 0
    assert "exact self-conditioning -> sparse" in capsys.readouterr().out


def test_diffusion_gemmas_blocks_are_compared_with_one_token_a_pass(tiny, capsys, tmp_path):
    model = save_diffusion_gemma(tmp_path)
    report = run_json(capsys, *tiny, "--levels", 1, "--model", model, "--rule", "top-k:4")
    assert report["setting"] == "blocks mode"
    assert (report["reference"]["passes"], report["candidate"]["passes"]) == (8, 2)


def test_the_table(scripted, capsys):
    assert main([*scripted, "early"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[1][:8] == ["p0", "1", "40.0%", "4", "FAIL", "11", "->", "5"]
    assert " ".join(lines[-1]) == "Verdict: insufficient (pass rate 33%, token match 46.7%)"


def test_ids_cannot_drive_the_terminal(tiny, capsys, tmp_path):
    (tmp_path / "suite").write_text(json.dumps({"id": "\x1b[2J\nx", "prompt": "<5>"}))
    assert main([*tiny, "--suite", str(tmp_path / "suite")]) == 0
    assert "\\x1b[2J x" in capsys.readouterr().out


@pytest.mark.parametrize(("rate", "status"), [("33%", 0), ("0.34", 1), ("marginal", 1), ("0", 0)])
def test_fail_under(scripted, capsys, rate, status):
    report = run_json(capsys, *scripted, "early", "--fail-under", rate, status=status)
    assert report["pass_rate"] == 1 / 3


@pytest.mark.parametrize(
    ("text", "rate"),
    [("80%", 0.8), ("80", 0.8), (".8", 0.8), ("good", 0.8), ("1%", 0.01), ("1.0", 1), ("100", 1)],
)
def test_pass_rates(text, rate):
    assert build_parser().parse_args(["eval", "--fail-under", text]).fail_under == rate


def test_an_interrupted_run_prints_the_finished_prompts(scripted, capsys):
    report = run_json(capsys, *scripted, "interrupted", status=130)
    assert (report["partial"], report["finished"], report["planned"]) == (True, 2, 3)
    assert main([*scripted, "interrupted"]) == 130
    assert "Partial: interrupted after 2 of 3" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--fail-under 1", "could be a share or a percentage"),
        ("--fail-under 1.5", "could be a share or a percentage"),
        ("--fail-under 101", "expected a pass rate"),
        ("--fail-under nan", "expected a pass rate"),
        ("--levels 6", "levels from 1 to 5"),
        ("--levels 3-1", "levels from 1 to 5"),
        ("--mlp-bits 7", "invalid choice"),
        ("--mlp-bits 4 --bits 4", "not allowed with"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["eval", *arguments.split()])
    assert message in capsys.readouterr().err


def test_bad_input_is_refused_before_the_model_loads(capsys, tmp_path):
    suite = tmp_path / "suite.jsonl"
    suite.write_text('{"prompt": "fine"}\n{"prompt": oops}\n')
    for arguments, message in [
        (["--suite", str(suite)], "line 2"),
        (["--suite", "coding", "--plan", str(suite)], "Cannot read the precision plan"),
        (["--mode", "draft", "--failure-budget", "1"], "needs --mode canvas"),
    ]:
        assert main(["eval", "--model", str(tmp_path / "absent"), *arguments]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line


def test_weights_too_narrow_to_quantise(tiny, capsys, tmp_path):
    narrow = write_causal_model(tmp_path, hidden_size=32, intermediate_size=48)
    assert main([*tiny, "--model", str(narrow), "--mlp-bits", "4"]) == 1
    assert "multiple of 64" in capsys.readouterr().err


@pytest.mark.models
def test_a_real_masked_model(capsys, tmp_path):
    model = require_model("answerdotai/ModernBERT-base")
    suite = write_suite(tmp_path / "suite.jsonl", ["The capital [MASK] France is [MASK]."])
    (prompt,) = run_json(capsys, "eval", "--model", model, "--suite", suite)["prompts"]
    assert prompt["reference"]["text"] == "The capital of France is Paris."
    assert (prompt["token_match"], prompt["reference"]["passes"]) == (1, 2)


def test_a_draft_model_keeps_the_text_in_fewer_passes(capsys, tiny):
    output = run_json(capsys, *tiny, "--draft-model", tiny[2], "--num-draft-tokens", 7)
    assert "drafts from" in output["setting"]
    assert {(x["token_match"], x["candidate"]["passes"]) for x in output["prompts"]} == {(1, 1)}

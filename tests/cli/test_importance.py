import json

import pytest

from mlx_commit.cli.main import main
from tests.cli.test_eval import run_json
from tests.evaluation.checkpoints import write_causal_model, write_suite
from tests.requirements import require_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_causal_model(tmp_path_factory.mktemp("importance"))


def test_ranking(model, capsys):
    report = run_json(capsys, "importance", model)
    scores = [tensor["score"] for tensor in report["tensors"]]
    assert len(scores) == 4 * 9 + 2
    assert scores == sorted(scores, reverse=True)
    assert report["nbytes"] == sum(tensor["nbytes"] for tensor in report["tensors"])
    measured = run_json(capsys, "importance", model, "--measure", "--top", 3)["tensors"]
    assert [tensor["sensitivity"] > 0.8 for tensor in measured] == [True] * 3


def test_the_table(model, capsys):
    assert main(["importance", str(model), "--budget", "100 kb", "--top", "1"]) == 0
    heading, first, _, stored, plan, uniform = capsys.readouterr().out.splitlines()
    assert (heading.split()[-1], first.split()[1]) == ("bits", "embedding")
    assert stored == "38 tensors, 308.4KB as stored."
    assert "of 100.0KB" in plan
    assert uniform == "Uniform within the budget: 87.6KB, at 4 bits."


def test_the_comparison_agrees_with_eval_on_the_saved_plan(model, capsys, tmp_path):
    suite = write_suite(tmp_path / "suite.jsonl", ["<5> <6>", "<9> <20>", "<30> <31>"])
    prompts, plan = ["--suite", suite, "--max-tokens", 8], tmp_path / "plan.json"
    arguments = ["importance", model, "--budget", "65KB", "-o", plan, "--compare", *prompts]
    report = run_json(capsys, *arguments)
    assert report["uniform"]["nbytes"] < report["plan"]["nbytes"] <= 65_000
    planned = run_json(capsys, "eval", "--model", model, "--plan", plan, *prompts)
    uniform = run_json(capsys, "eval", "--model", model, "--bits", 2, *prompts)
    assert {t["name"]: t["bits"] for t in planned["tensors"]} == {
        t["name"]: t["bits"] for t in report["tensors"] if t["bits"]
    }
    comparison = report["comparison"]
    assert comparison["plan"]["token_match"] == planned["token_match"]
    assert comparison["uniform"]["token_match"] == uniform["token_match"]
    assert main(list(map(str, arguments))) == 0
    assert f"A {comparison['outcome']} for the plan" in capsys.readouterr().out
    assert json.loads(plan.read_text()) == report["plan"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--budget 1KB", "Allow at least 49.2KB"),
        ("--budget lots", "is not a size"),
        ("--compare", "add a --budget"),
        ("--levels 1", "--compare"),
        ("--budget 1GB -o absent/plan.json", "no folder"),
    ],
)
def test_refusals(model, capsys, arguments, message):
    assert main(["importance", str(model), *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.models
def test_a_real_model_fits_its_budget_under_mlx_lm(capsys, tmp_path):
    import mlx_lm
    from mlx_lm.utils import quantize_model

    from mlx_commit.evaluation import PrecisionPlan
    from tests.evaluation.checkpoints import parameter_bytes

    folder = require_model("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M")
    run_json(capsys, "importance", folder, "--budget", "150MB", "-o", tmp_path / "plan.json")
    plan = PrecisionPlan.load(tmp_path / "plan.json")
    module, _, config = mlx_lm.load(folder, lazy=True, return_config=True)
    quantize_model(module, config, None, None, quant_predicate=plan)
    assert parameter_bytes(module) == plan.nbytes <= 150_000_000


def test_the_plan_may_not_overwrite_the_model(tmp_path, capsys):
    file = write_causal_model(tmp_path) / "model.safetensors"
    assert main(["importance", str(file), "--budget", "1GB", "-o", str(file)]) == 1
    assert "would overwrite" in capsys.readouterr().err


def test_ctrl_c_in_the_comparison_keeps_the_ranking(tmp_path, capsys, monkeypatch):
    def interrupted(*arguments, **keywords):
        raise KeyboardInterrupt

    monkeypatch.setattr("mlx_commit.evaluation.comparison.compare_with_uniform", interrupted)
    command = ["importance", str(write_causal_model(tmp_path)), "--budget", "1GB", "--compare"]
    assert main(command) == 130
    assert "Plan: " in capsys.readouterr().out

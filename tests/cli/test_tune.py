import dataclasses

import pytest

from mlx_commit import CommitPolicy
from mlx_commit.cli.main import main
from mlx_commit.evaluation import decoders
from tests.cli.test_eval import run_json
from tests.evaluation.checkpoints import write_causal_model, write_suite
from tests.evaluation.scripted import counting_masked_lm, holes_prompt


@pytest.fixture
def suite(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_suite(tmp_path / "suite.jsonl", [holes_prompt(n).text for n in (10, 30, 50)])


@pytest.fixture
def scripted(suite, monkeypatch):
    monkeypatch.setattr(decoders, "load_model", lambda name: counting_masked_lm())
    return ["--model", "scripted", "--suite", str(suite)]


def test_the_written_winner_repeats_its_result_through_eval(scripted, capsys, tmp_path):
    report = run_json(capsys, "tune", *scripted, "--trials", 12, "--plot", "plot.svg")
    policy = CommitPolicy.load("tuned-policy.json")
    assert dataclasses.asdict(policy) == report["policy"] | {"stop_token_ids": ()}
    assert policy != CommitPolicy()
    assert (report["tuning"]["prompts"], report["held_out"]["prompts"]) == (["p0", "p2"], ["p1"])
    assert "<svg" in (tmp_path / "plot.svg").read_text()

    winner = report["held_out"]["winner"]
    assert winner["reward"] == pytest.approx(sum(winner["components"].values()))
    check = run_json(capsys, "eval", *scripted, "--policy", "tuned-policy.json", "--levels", 2)
    assert check["token_match"] == winner["token_match"]
    assert check["candidate"]["passes"] == winner["passes"]


@pytest.mark.parametrize(
    ("trials", "closing"), [("12", "the winner beats the defaults"), ("1", "No policy beat")]
)
def test_the_table(scripted, capsys, trials, closing):
    assert main(["tune", *scripted, "--trials", trials]) == 0
    text = capsys.readouterr().out
    assert "reward: calibration" in text
    assert closing in text.splitlines()[-1]


def test_a_causal_model_keeps_its_text_under_every_policy(suite, capsys, tmp_path):
    model = write_causal_model(tmp_path / "model")
    report = run_json(capsys, "tune", "--model", model, "--suite", suite, "--trials", 4, "-m", 6)
    assert [trial["token_match"] for trial in report["trials"]] == [1] * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o absent/policy.json", "no folder"),
        ("--plot plot.doc", "image format"),
        ("-o suite.jsonl", "different files"),
        ("--levels 1", "at least two prompts"),
    ],
)
def test_refusals_come_before_the_model_loads(suite, capsys, arguments, message):
    assert main(["tune", "--model", "./absent", "--suite", str(suite), *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line

import dataclasses
import itertools
import json

import pytest

from mlx_commit import CommitPolicy
from mlx_commit.cli.main import main
from mlx_commit.evaluation import decoders, tuning
from tests.cli.running import run
from tests.cli.test_eval import run_json
from tests.evaluation.checkpoints import write_causal_model, write_masked_model, write_suite
from tests.evaluation.scripted import counting_masked_lm, holes_prompt


@pytest.fixture
def suite(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_suite(tmp_path / "suite.jsonl", [holes_prompt(n).text for n in (10, 30, 50)])


@pytest.fixture
def scripted(suite, monkeypatch):
    monkeypatch.setattr(decoders, "load_model", lambda name, **_: counting_masked_lm())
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
        ("-o suite.jsonl", "a different file"),
        ("--levels 1", "at least two prompts"),
    ],
)
def test_refusals_come_before_the_model_loads(suite, capsys, arguments, message):
    assert main(["tune", "--model", "./absent", "--suite", str(suite), *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def interrupt_after(decodes, monkeypatch):
    score, calls = tuning.score_episode, itertools.count()

    def interrupted(*arguments):
        if next(calls) == decodes:
            raise KeyboardInterrupt
        return score(*arguments)

    monkeypatch.setattr(tuning, "score_episode", interrupted)


@pytest.mark.parametrize(
    ("decodes", "trials", "prompts"),
    [(5, 5, ["p0"]), (12, 12, ["p0"]), (17, 12, ["p0"]), (25, 12, ["p0", "p2"])],
)
def test_ctrl_c_keeps_the_finished_trials(scripted, capsys, monkeypatch, decodes, trials, prompts):
    interrupt_after(decodes, monkeypatch)
    outcome = run(capsys, "tune", *scripted, "--trials", 12, "--json")
    report = json.loads(outcome.out)
    assert (outcome.status, report["partial"], report["held_out"]) == (130, True, None)
    assert (len(report["trials"]), report["tuning"]["prompts"]) == (trials, prompts)
    saved = dataclasses.asdict(CommitPolicy.load("tuned-policy.json"))
    assert saved == report["trials"][0]["policy"] | {"stop_token_ids": ()}


def test_a_partial_winner_replaces_no_file(scripted, capsys, monkeypatch, tmp_path):
    earlier = [tmp_path / "mine.json", tmp_path / "mine.partial.json"]
    for path in earlier:
        path.write_text("earlier")
    interrupt_after(12, monkeypatch)
    outcome = run(capsys, "tune", *scripted, "--trials", 12, "--plot", "a.svg", "-o", "mine.json")
    assert "Partial: interrupted after 1 of" in outcome.out
    assert [path.read_text() for path in earlier] == ["earlier"] * 2
    assert CommitPolicy.load("mine.partial2.json") != CommitPolicy()


def test_the_winner_is_printed_though_it_cannot_be_saved(scripted, capsys, monkeypatch):
    def full(self, path):
        raise OSError("No space left on device")

    monkeypatch.setattr(CommitPolicy, "save", full)
    outcome = run(capsys, "tune", *scripted, "--trials", 12)
    assert outcome.status == 1
    assert "failure_budget" in outcome.out


@pytest.mark.parametrize("command", ["tune", "eval"])
def test_a_prompt_with_no_mask_is_refused_before_the_weights(suite, capsys, tmp_path, command):
    model = write_masked_model(tmp_path / "model")
    (model / "model.safetensors").unlink()
    write_suite(suite, ["<5> [MASK]", "<5> <6>"])
    message = run(capsys, command, "--model", model, "--suite", suite).error()
    assert "Prompt p1: the text has no mask" in message

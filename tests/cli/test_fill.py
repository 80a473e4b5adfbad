import pytest

from mlx_commit import active_backend
from mlx_commit.integrations import masked
from tests.cli.running import run
from tests.integrations.saved_models import modernbert, save_bert, save_llama

SENTENCE = "The capital [MASK] France is [MASK]."


@pytest.fixture
def lm(monkeypatch):
    """The default model, loaded once for all tests."""
    monkeypatch.setattr(masked, "load_masked", lambda name, **_: modernbert())
    return modernbert()


@pytest.mark.models
def test_the_text_and_the_reasons(lm, capsys, tmp_path):
    outcome = run(capsys, "fill", SENTENCE, "--trace", tmp_path / "trace.html")
    text, _, step, *_ = outcome.out.splitlines()
    assert (outcome.status, text) == (0, "The capital of France is Paris.")
    assert step == "step 1: hole 1 'of' (99.8%), hole 2 'Paris' (95.6%): within the failure budget"
    assert "> Paris</span>" in (tmp_path / "trace.html").read_text()


@pytest.mark.models
@pytest.mark.parametrize(
    ("flags", "reasons"),
    [(("--failure-budget", "0.0001"), ["jump"]), (("--rule", "top-k"), ["rule", "rule"])],
)
def test_json(lm, capsys, flags, reasons):
    output = run(capsys, "fill", SENTENCE, "--json", *flags).json()
    assert output["text"] == "The capital of France is Paris."
    assert (output["backend"], output["forward_passes"]) == (active_backend(), len(reasons))
    assert [step["reason"] for step in output["steps"]] == reasons
    tokens = [token for step in output["steps"] for token in step["tokens"]]
    assert [(token["hole"], token["text"]) for token in tokens] == [(1, " of"), (2, " Paris")]


FOOD = "My favourite food is [MASK] [MASK] and [MASK]."


@pytest.mark.models
def test_confidence_is_the_models_own_and_a_jump_skips_no_neighbour(lm, capsys):
    steps = run(capsys, "fill", FOOD, "--json", "--top-k", 1).json()["steps"]
    (first,) = steps[0]["tokens"]
    assert steps[0]["reason"] == "jump"
    assert first["confidence"] < 0.2


@pytest.mark.parametrize("rule", [(), ("--rule", "threshold:0.9")])
def test_neither_a_filter_nor_the_temperature_makes_a_guess_sure(capsys, tmp_path, rule):
    command = (
        "fill",
        "a [MASK] a [MASK] a [MASK]",
        "--model",
        save_bert(tmp_path),
        "--json",
        *rule,
    )

    def confidence(*flags):
        steps = run(capsys, *command, *flags).json()["steps"]
        return [token["confidence"] for step in steps for token in step["tokens"]]

    plain = confidence()
    assert max(plain) < 0.9
    assert confidence("--top-k", 1) == confidence("--top-k", 1, "--temp", 0.1) == plain
    assert confidence("--temp", 1e-4) == plain
    assert min(confidence("--score-temp", 1e-4)) > 0.9


@pytest.mark.models
def test_too_long_a_text(lm, capsys):
    message = run(capsys, "fill", "a " * 9000 + "[MASK]").error()
    assert "9003 tokens" in message
    assert "8192" in message


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("no holes",), "no mask"),
        (("",), "no mask"),
        (("-[MASK]",), "put -- before it"),
        (("--", "-x"), "no mask"),
        ((SENTENCE, "--model", ""), "name is empty"),
        (("caf\udce9 [MASK]",), "not valid UTF-8"),
        ((SENTENCE, "--model", "./no/such/folder"), "neither a folder nor a hub name"),
        ((SENTENCE, "--trace", "no/such/trace.html"), "there is no folder no/such"),
        ((SENTENCE, "--trace", "."), "it is a folder"),
        ((SENTENCE, "--policy", "no-such-policy.json"), "no-such-policy.json"),
        ((SENTENCE, "--failure-budget", "0"), "failure_budget"),
        ((SENTENCE, "--top-p", "2"), "top_p"),
        ((SENTENCE, "--rule", "best"), "unknown rule 'best'"),
        ((SENTENCE, "--rule", "top-k:1.5"), "top-k:1.5"),
        ((SENTENCE, "--rule", "factor", "--failure-budget", "1"), "--rule replaces the policy"),
    ],
)
def test_bad_input_is_one_line(capsys, arguments, message):
    assert message in run(capsys, "fill", *arguments).error()


def test_a_model_of_another_kind(capsys, tmp_path):
    outcome = run(capsys, "fill", SENTENCE, "--model", save_llama(tmp_path))
    assert "is a causal language model" in outcome.error()


@pytest.mark.parametrize(
    ("text", "message"), [("a <mask>", "no mask"), ("a " * 700 + "[MASK]", "703 tokens")]
)
def test_a_text_is_refused_before_the_weights_are_read(capsys, tmp_path, text, message):
    (save_bert(tmp_path) / "model.safetensors").unlink()
    assert message in run(capsys, "fill", text, "--model", tmp_path).error()


def test_a_long_text_shows_progress(capsys, tmp_path):
    command = ("--model", save_bert(tmp_path), "--json")
    assert run(capsys, "fill", "a [MASK]", *command).err == ""
    outcome = run(capsys, "fill", "a " * 550 + "[MASK]", *command)
    assert outcome.json()["tokens"] == 1
    assert "filling 1 hole; every pass reads all 553 tokens" in outcome.err


def test_line_ends_come_back_as_typed(capsys, tmp_path, monkeypatch):
    def fill(content):
        (tmp_path / "input").write_bytes(content)
        with (tmp_path / "input").open() as stream:
            monkeypatch.setattr("sys.stdin", stream)
            return run(capsys, "fill", "-", "--model", save_bert(tmp_path / "bert")).out

    text, _ = fill(b"a [MASK]\nb\n").split("\nstep 1")
    assert fill(b"a [MASK]\r\nb\r\n").startswith(text.replace("\n", "\r\n") + "\nstep 1")

import os
import subprocess
import sys

import huggingface_hub
import pytest

from mlx_commit import CommitPolicy
from tests.cli.running import run
from tests.integrations.saved_models import save_bert, save_llama


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Gives the content of every file that a command could destroy."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    save_llama(tmp_path / "llama")
    save_bert(tmp_path / "bert")
    CommitPolicy().save("tuned-policy.json")
    (tmp_path / "llama/vision").mkdir()
    (tmp_path / "llama/vision/config.json").write_text("{}")
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/blob").write_text("weights")
    (tmp_path / "link").symlink_to("llama/config.json")
    os.link("llama/tokenizer.json", "twin")
    return lambda: {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        "importance llama --budget 1MB -o llama/model.safetensors",
        "importance llama --budget 1MB -o llama/model-2.safetensors",
        "importance llama/model.safetensors --budget 1MB -o llama/config.json",
        "importance llama --budget 1MB -o llama/vision/config.json",
        "importance llama --budget 1MB -o link",
        "importance llama --budget 1MB -o twin",
        "importance llama --budget 1MB -o cache/blob",
        "tune --model bert",
        "tune --model bert -o bert/tokenizer_config.json",
        "tune --model bert -o both.svg --plot both.svg",
        "fill [MASK] --model bert --trace bert/config.json",
        "generate a --model llama --trace llama/../llama/config.json",
        "generate a --model llama --policy tuned-policy.json --trace tuned-policy.json",
    ],
)
def test_no_command_destroys_a_file(files, capsys, command):
    before = files()
    message = run(capsys, *command.split()).error()
    assert "cannot write" in message or "tuned-policy.json exists" in message
    assert files() == before


def test_an_earlier_output_beside_the_model_may_be_replaced(files, capsys):
    for budget in ("1MB", "2MB"):
        command = ("importance", "llama", "--budget", budget, "-o", "llama/plan.json")
        assert run(capsys, *command).status == 0


def test_the_file_on_standard_input_is_not_replaced(tmp_path):
    path = tmp_path / "text"
    path.write_text("a [MASK]")
    command = [
        sys.executable,
        "-m",
        "mlx_commit",
        "fill",
        "-",
        "--model",
        tmp_path,
        "--trace",
        path,
    ]
    with path.open() as text:
        error = subprocess.run(
            command, stdin=text, capture_output=True, text=True, check=False
        ).stderr
    assert "this command also uses it" in error

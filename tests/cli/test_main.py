import subprocess
import sys
from importlib import metadata

import pytest

import mlx_commit
from mlx_commit.cli import fill
from mlx_commit.cli.terminal import printable
from tests.cli.running import run


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "mlx_commit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "transcribe" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "mlx.core" in imported
    assert not imported & {"numpy", "transformers", "huggingface_hub", "matplotlib"}


def test_the_version_has_one_source(capsys):
    assert metadata.version("mlx-commit") == mlx_commit.__version__, "run `make setup`"
    assert run(capsys, "--version").out == f"mlx-commit {mlx_commit.__version__}\n"


@pytest.mark.parametrize("arguments", [(), ("nonsense",), ("fill",), ("fill", "a", "--width", "0")])
def test_a_usage_error_is_one_line(capsys, arguments):
    assert "--help" in run(capsys, *arguments).error()


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (ValueError("two\nlines \x1b[2J"), 1, r"two lines \x1b[2J"),
        (OSError("disk full"), 1, "disk full"),
        (RuntimeError("the metal backend cannot run"), 1, "metal backend"),
        (ModuleNotFoundError("No module named 'mlx_lm'", name="mlx_lm"), 1, "[models]"),
        (ModuleNotFoundError("No module named 'matplotlib'", name="matplotlib"), 1, "[plot]"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_a_failure_is_one_line(capsys, monkeypatch, error, status, message):
    def fail(args):
        raise error

    monkeypatch.setattr(fill, "run", fail)
    outcome = run(capsys, "fill", "a [MASK]")
    assert message in outcome.error()
    assert outcome.status == status


def test_control_characters_stay_text():
    assert (
        printable("é\t你\r\n\x1b]0;x\x07\x9b\rb\udcff") == "é\t你\r\n\\x1b]0;x\\x07\\x9b\\rb\\udcff"
    )

import numpy as np
import pytest

from tests.cli.running import run
from tests.integrations.saved_models import WHISPER
from tests.integrations.speech import speak, write_wav
from tests.requirements import require_model


@pytest.mark.models
def test_speech(capsys, tmp_path):
    speak("Please open the door and close the window.", tmp_path / "speech.wav")
    outcome = run(capsys, "transcribe", tmp_path / "speech.wav", "--model", require_model(WHISPER))
    assert outcome == (0, "Please open the door and close the window.\n", "")


@pytest.mark.models
@pytest.mark.parametrize("frames", [0, 16_000])
def test_no_speech(capsys, tmp_path, frames):
    path = write_wav(tmp_path / "silence.wav", np.zeros(frames))
    outcome = run(capsys, "transcribe", path, "--model", require_model(WHISPER), "--json")
    assert (outcome.json()["text"], outcome.json()["forward_passes"]) == ("", 0)
    assert "no speech" in outcome.err


def test_the_audio_is_read_before_the_model_is_fetched(capsys, tmp_path):
    (tmp_path / "notes.wav").write_text("not audio")
    outcome = run(capsys, "transcribe", tmp_path / "notes.wav", "--model", "./no/such/folder")
    assert "cannot read" in outcome.error()

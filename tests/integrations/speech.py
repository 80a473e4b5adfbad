"""Audio for the speech tests."""

import subprocess
import wave

import numpy as np

from mlx_commit.integrations.audio import read_audio
from tests.requirements import require_program


def speak(text, path, words_per_minute=140):
    """Have espeak-ng say `text` into a WAV file, and return its 16 kHz samples."""
    command = [require_program("espeak-ng"), "-s", str(words_per_minute), "-w", path, text]
    subprocess.run(command, check=True)
    return read_audio(path)


def write_wav(path, samples, rate=16_000):
    """`samples` is `[frames]` or `[frames, channels]`, in [-1, 1]."""
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1] if samples.ndim == 2 else 1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype(np.int16).tobytes())
    return path

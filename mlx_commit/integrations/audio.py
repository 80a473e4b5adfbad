"""Audio files as Whisper wants them: 16 kHz mono, in windows that end between words."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from mlx_audio import audio_io
from numpy.typing import NDArray

Samples = NDArray[np.float32]

SAMPLE_RATE = 16_000
WINDOW = 30 * SAMPLE_RATE

_SEARCH = 10 * SAMPLE_RATE  # how far before a window's end its cut may fall
_PAUSE = SAMPLE_RATE // 4  # longer than the closure of a stop consonant inside a word


def read_audio(path: str | Path) -> Samples:
    """A file's samples, mixed to one channel and resampled."""
    path = Path(path)
    if not path.is_file():
        raise ValueError(f"there is no audio file at {path}")
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty")
    try:
        # The decoder's own mix to one channel overflows with three or six of them.
        channels, _ = audio_io.read(path, always_2d=True, dtype="float32", sample_rate=SAMPLE_RATE)
    except ImportError:
        raise
    except Exception as error:  # each of the decoders has exception types of its own
        raise ValueError(
            f"cannot read {path} as audio; use WAV, FLAC or MP3, "
            "or install ffmpeg for other formats"
        ) from error
    return _mix(channels)


def _mix(channels: Samples) -> Samples:
    """The mean of `[frames, channels]`, or the loudest channel where the others cancel it."""
    total: Samples = channels.sum(axis=1)
    energies = np.einsum("fc,fc->c", channels, channels)
    if total @ total < energies.max() / 4:
        return channels[:, energies.argmax()].copy()
    total /= channels.shape[1]
    return total


def windows(samples: Samples) -> Iterator[tuple[int, int]]:
    """Bounds of at most `WINDOW` samples that cover the audio, each cut at a quiet moment."""
    start = 0
    while len(samples) - start > WINDOW:
        first = start + WINDOW - _SEARCH
        energy = np.cumsum(np.square(samples[first : start + WINDOW], dtype=np.float64))
        end = first + int(np.argmin(energy[_PAUSE:] - energy[:-_PAUSE])) + _PAUSE // 2
        yield start, end
        start = end
    if start < len(samples):
        yield start, len(samples)

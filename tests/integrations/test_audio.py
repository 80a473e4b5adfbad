import itertools

import numpy as np
import pytest

from mlx_commit.integrations.audio import SAMPLE_RATE, WINDOW, read_audio, windows
from tests.integrations.speech import write_wav


@pytest.mark.parametrize("rate", [8_000, 16_000, 44_100])
@pytest.mark.parametrize("stereo", [False, True])
def test_any_rate_and_stereo_become_16_khz_mono(tmp_path, rate, stereo):
    tone = np.sin(2 * np.pi * 440 * np.arange(rate) / rate) / 2
    channels = np.stack([0 * tone, tone], axis=1) if stereo else tone
    samples = read_audio(write_wav(tmp_path / "tone.wav", channels, rate))
    assert samples.shape == (SAMPLE_RATE,)
    assert np.abs(np.fft.rfft(samples)).argmax() == 440


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.wav", None, "no audio file"),
        ("empty.wav", b"", "is empty"),
        ("text.wav", b"not audio at all", "cannot read"),
        ("cut.wav", b"RIFF\x24\x00\x00\x00WAVEfmt ", "cannot read"),
        ("notes.txt", b"not audio at all", "cannot read"),
    ],
)
def test_a_file_that_is_not_audio(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_audio(tmp_path / name)


@pytest.mark.parametrize("length", [1, WINDOW, WINDOW + 1, 5 * WINDOW + 77])
def test_windows_cover_the_audio_and_end_in_pauses(length):
    seconds = np.arange(length) / SAMPLE_RATE
    in_pause = seconds % 7 > 6.6
    in_consonant = seconds % 1 > 0.95
    samples = np.where(in_pause, 0.01, np.where(in_consonant, 0, 0.5)).astype(np.float32)
    bounds = list(windows(samples))
    assert (bounds[0][0], bounds[-1][1]) == (0, length)
    assert all(0 < end - start <= WINDOW for start, end in bounds)
    for (_, end), (start, _) in itertools.pairwise(bounds):
        assert end == start
        assert in_pause[end]


@pytest.mark.parametrize("rate", [16_000, 48_000])
@pytest.mark.parametrize(
    "gains", [(1, 1, 1), (0, 0, 1), (1,) * 6, (0, 0, 1, 0, 0, 0), (0,) * 7 + (1,), (1, -1)]
)
def test_any_layout_of_channels_is_heard_undistorted(tmp_path, rate, gains):
    def tone(rate):
        return 0.9 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    samples = read_audio(write_wav(tmp_path / "tone.wav", np.outer(tone(rate), gains), rate))
    assert abs(np.corrcoef(samples, tone(SAMPLE_RATE))[0, 1]) > 0.999
    assert np.abs(samples).max() > 0.1

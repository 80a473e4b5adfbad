import re

import mlx.core as mx
import numpy as np
import pytest
from mlx_audio.stt.models.whisper import audio, whisper

from mlx_commit.integrations.audio import SAMPLE_RATE
from mlx_commit.integrations.whisper import AudioDecoder, Whisper, _Attempt, load_whisper
from tests.integrations.saved_models import WHISPER
from tests.integrations.speech import speak
from tests.requirements import require_model


@pytest.fixture(scope="module")
def tiny():
    return load_whisper(require_model(WHISPER))


def test_the_cache_matches_a_full_pass_and_cross_attention_runs_once():
    module = whisper.Model(whisper.ModelDimensions(80, 1500, 8, 1, 1, 20, 16, 8, 1, 1), mx.float32)
    module.decoder.positional_embedding = mx.random.normal((16, 8), key=mx.random.key(0))
    samples = np.sin(np.arange(8000, dtype=np.float32))
    mel, frames = module._prepare_audio(samples)
    mel = audio.pad_or_trim(mel[:frames], audio.N_FRAMES, axis=-2)[None]
    calls = [((1, 2, 3), 1), ((1, 2, 3, 4, 5), 2), ((1, 2, 3, 9), 1), ((7, 8), 2)]
    expected = [module(mel, mx.array([token_ids]))[0, -count:] for token_ids, count in calls]

    attention, projections = module.decoder.blocks[0].cross_attn, []
    project = attention.key
    attention.key = lambda features: projections.append(features) or project(features)
    decoder = AudioDecoder(module, samples)
    for arguments, logits in zip(calls, expected, strict=True):
        assert mx.allclose(decoder(*arguments), logits, atol=1e-4)
    assert len(projections) == 1


@pytest.mark.models
def test_words_across_the_30_second_mark_survive(tiny, tmp_path):
    first = speak("Good morning, how are you today?", tmp_path / "first.wav")
    second = speak("Please open the door and close the window.", tmp_path / "second.wav")
    gap = np.zeros(int(28.8 * SAMPLE_RATE) - len(first), np.float32)
    segments = list(tiny.transcribe(np.concatenate([first, gap, second])))
    assert [" ".join(re.findall(r"\w+", segment.text.lower())) for segment in segments] == [
        "good morning how are you today",
        "please open the door and close the window",
    ]
    assert {(segment.language, segment.stop_reason) for segment in segments} == {("en", "stop")}


@pytest.mark.models
def test_silence_and_hiss_give_no_words(tiny):
    silent = list(tiny.transcribe(np.zeros(40 * SAMPLE_RATE, np.float32)))
    assert [(segment.text, segment.forward_passes) for segment in silent] == [("", 0)] * 2
    hiss = np.random.default_rng(0).normal(0, 0.01, 10 * SAMPLE_RATE).astype(np.float32)
    assert [(part.text, part.stop_reason) for part in tiny.transcribe(hiss)] == [("", "silence")]
    assert [part.text for part in tiny.transcribe(hiss[:100])] == [""]


@pytest.mark.models
def test_an_unknown_language_lists_the_known(tiny):
    with pytest.raises(ValueError, match=r"unknown language 'english'.* en, "):
        next(tiny.transcribe(np.zeros(1, np.float32), language="english"))


@pytest.mark.models
@pytest.mark.parametrize("max_repeats", ["auto", None])
def test_a_text_that_repeats_itself_is_drawn_again(tiny, monkeypatch, max_repeats):
    no, door = (tiny.tokenizer.encode(t, add_special_tokens=False) for t in (" no", " A door."))
    end = tiny.tokenizer.eos_token_id

    def scripted(token_ids, count):
        """Prefers "no" by a hair, so that only a draw gets to the sentence."""
        said, logits = list(token_ids[4:]), mx.full((1, tiny.module.dims.n_vocab), -50.0)
        if door[0] in said:
            logits[0, [*door, end][len(said) - said.index(door[0])]] = 0
        else:
            logits[0, no[0] if len(said) < 70 else end] = 0
            logits[0, door[0]] = -0.01
        return logits

    monkeypatch.setattr("mlx_commit.integrations.whisper.AudioDecoder", lambda *_: scripted)
    samples = np.ones(SAMPLE_RATE, np.float32)
    first, again = (next(tiny.transcribe(samples, max_repeats=max_repeats)) for _ in range(2))
    assert re.fullmatch(r"(no ){0,8}A door\.", first.text)
    assert first.forward_passes > 64
    assert first == again


@pytest.mark.models
def test_the_sentence_after_a_repeated_word_survives(tiny, tmp_path):
    text = "No, no, no, no, no, no, no, no. Please close the door."
    speech = speak(text, tmp_path / "speech.wav", words_per_minute=120)
    # With silence after it, the greedy text is "no" for ever.
    (segment,) = tiny.transcribe(np.pad(speech, (0, audio.N_SAMPLES - len(speech))))
    assert "please close the door" in segment.text.lower()


@pytest.mark.models
def test_a_sentence_that_is_spoken_four_times_is_kept(tiny, tmp_path):
    sentence = "Please open the door and close the window."
    (segment,) = tiny.transcribe(speak(" ".join([sentence] * 4), tmp_path / "speech.wav"))
    assert re.findall(r"\w+", segment.text.lower()) == re.findall(r"\w+", sentence.lower()) * 4
    assert (segment.stop_reason, segment.doubt) == ("stop", "repetitive")


@pytest.mark.models
@pytest.mark.parametrize(("copies", "kept", "stop_reason"), [(30, 30, "stop"), (999, 21, "loop")])
def test_only_a_repetition_that_never_ends_is_cut(tiny, monkeypatch, copies, kept, stop_reason):
    phrase = tiny.tokenizer.encode(" A door.", add_special_tokens=False)
    script = [*phrase * copies, tiny.tokenizer.eos_token_id]

    def scripted(token_ids, count):
        logits = mx.full((1, tiny.module.dims.n_vocab), -50.0)
        return logits.at[0, script[max(len(token_ids) - 4, 0)]].add(50)

    monkeypatch.setattr("mlx_commit.integrations.whisper.AudioDecoder", lambda *_: scripted)
    monkeypatch.setattr("mlx_commit.integrations.whisper._RETRY_TEMPERATURES", (1.0,))
    (segment,) = tiny.transcribe(np.ones(30 * SAMPLE_RATE, np.float32))
    assert (segment.text.count("A door."), segment.stop_reason) == (kept, stop_reason)
    assert segment.doubt == "repetitive"


ROOMS, FAIR = "Room. " * 20, "The door is open. " * 5
ATTEMPTS = {
    "fair": (FAIR, "stop", -0.3),
    "rooms": (ROOMS, "stop", -0.1),
    "unsure": ("A door.", "stop", -2.0),
    "less unsure": ("A floor.", "stop", -1.5),
    "good": ("The door.", "stop", -0.2),
    "endless": (ROOMS * 2, "length", -0.01),
}


@pytest.mark.models
@pytest.mark.parametrize(
    ("names", "kept"),
    [
        (["fair", "rooms", "endless"], "fair"),
        (["unsure", "rooms", "less unsure"], "unsure"),
        (["fair", "rooms", "good"], "good"),
        (["endless", "fair", "rooms"], "fair"),
    ],
)
def test_a_retry_that_fails_a_check_replaces_only_a_loop(tiny, monkeypatch, names, kept):
    attempts = iter([ATTEMPTS[name] for name in names])

    def attempt(self, decoder, prompt, stopping, sampling):
        text, stop_reason, log_probability = next(attempts)
        return _Attempt(text, stop_reason, 1, log_probability, sampling)

    logits = mx.zeros((1, tiny.module.dims.n_vocab))
    monkeypatch.setattr(Whisper, "_attempt", attempt)
    monkeypatch.setattr(
        "mlx_commit.integrations.whisper.AudioDecoder", lambda *_: lambda *_: logits
    )
    monkeypatch.setattr("mlx_commit.integrations.whisper._RETRY_TEMPERATURES", (0.5, 1.0))
    (segment,) = tiny.transcribe(np.ones(10 * SAMPLE_RATE, np.float32))
    assert (segment.text, segment.forward_passes) == (ATTEMPTS[kept][0], 4)

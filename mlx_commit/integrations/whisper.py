"""Whisper, through mlx-audio, on the autoregressive loop."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_audio.stt.models.whisper import audio, whisper
from mlx_audio.stt.models.whisper.decoding import compression_ratio
from mlx_audio.utils import apply_quantization

from mlx_commit import token_stats
from mlx_commit.decoding import GREEDY, Sampling, Stopping, TokenIds, decode_tokens
from mlx_commit.decoding.settings import MaxRepeats
from mlx_commit.integrations.audio import SAMPLE_RATE, Samples, windows
from mlx_commit.integrations.detokenizer import decode_text
from mlx_commit.integrations.hub.loading import (
    load_tokenizer,
    loading,
    model_folder,
    on_cpu,
    read_settings,
    read_weights,
    require_kind,
    tokenizer_folder,
)
from mlx_commit.integrations.text import digit_ids, end_ids

# Whisper invents words for silence. A window below about -70 dB, or too short for a word, never
# reaches it. Another is dropped when the model both expects no speech and is unsure of its words.
_SILENT_PEAK = 3e-4
_SHORTEST_WORD = SAMPLE_RATE // 10
_NO_SPEECH_PROBABILITY = 0.6
_UNSURE_LOG_PROBABILITY = -1.0
# As in OpenAI's reference, a text that is unsure or repeats itself is drawn again, ever hotter.
_REPETITIVE_COMPRESSION = 2.4
_RETRY_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
_MAX_CHARACTERS_PER_SECOND = 40  # twice the rate of quick speech


class Segment(NamedTuple):
    """One window of a transcript. Times are in seconds."""

    start: float
    end: float
    text: str
    language: str | None
    stop_reason: str
    """That of the loop, or `silence`."""
    forward_passes: int
    doubt: Literal["unsure", "repetitive"] | None = None
    """The check that the text failed, if no better attempt passed."""


class _Attempt(NamedTuple):
    text: str
    stop_reason: str
    forward_passes: int
    log_probability: float
    """The mean over its tokens."""
    sampling: Sampling

    @property
    def is_unsure(self) -> bool:
        return self.log_probability < _UNSURE_LOG_PROBABILITY

    @property
    def is_repetitive(self) -> bool:
        return self.stop_reason == "loop" or compression_ratio(self.text) > _REPETITIVE_COMPRESSION

    @property
    def passes_checks(self) -> bool:
        return not self.is_unsure and not self.is_repetitive

    def is_loop(self, seconds: float) -> bool:
        """Speech may repeat itself too, but it ends, and it fits in the time that there was."""
        fits = len(self.text) <= _MAX_CHARACTERS_PER_SECOND * seconds
        return self.is_repetitive and not (self.stop_reason == "stop" and fits)

    def replaces(self, earlier: "_Attempt", seconds: float) -> bool:
        """A model is very sure of any repetition, so being surer is not enough."""
        is_surer = self.log_probability > earlier.log_probability
        if earlier.is_loop(seconds):
            return is_surer or not self.is_loop(seconds)
        return is_surer and self.passes_checks


class AudioDecoder:
    """Whisper's decoder over one window, as a `CausalModel`.

    The encoder runs once, and so do the keys and values of the cross-attention.
    """

    def __init__(self, module: Any, samples: Samples) -> None:
        self.module = module
        # The reference pads the spectrogram with zeros. Padded with silence, hiss becomes words.
        mel = audio.log_mel_spectrogram(mx.array(samples), module.dims.n_mels, audio.N_SAMPLES)
        mel = audio.pad_or_trim(mel[: -audio.N_FRAMES], audio.N_FRAMES, axis=-2)
        self._features = module.encoder(mel[None].astype(module.dtype))
        self._cache: Any = None  # per layer: self-attention's (keys, values), cross-attention's
        self._cached: TokenIds = ()

    def __call__(self, token_ids: TokenIds, count: int, /) -> mx.array:
        kept = min(len(self._cached), len(token_ids) - count)
        if self._cached[:kept] != token_ids[:kept]:
            kept = 0
        cache = self._cache and [
            ((keys[:, :kept], values[:, :kept]), cross) for (keys, values), cross in self._cache
        ]
        logits = []
        # mlx-audio's mask fits only one new token once there is a cache.
        for token in token_ids[kept:]:
            output, cache, _ = self.module.decoder(mx.array([[token]]), self._features, cache)
            logits.append(output[0])
        self._cache, self._cached = cache, token_ids
        return mx.concatenate(logits[-count:])


@dataclass
class Whisper:
    """A loaded Whisper model, with its tokenizer and its `generation_config.json`."""

    module: Any
    tokenizer: Any
    generation_config: dict[str, Any]

    @property
    def languages(self) -> dict[str, int]:
        """Each language's token, by its code. An English-only model has none."""
        tokens = self.generation_config.get("lang_to_id") or {}
        return {token.strip("<|>"): token_id for token, token_id in tokens.items()}

    def transcribe(
        self,
        samples: Samples,
        *,
        language: str | None = None,
        sampling: Sampling = GREEDY,
        max_repeats: MaxRepeats = None,
    ) -> Iterator[Segment]:
        """Transcribe 16 kHz mono samples. With no `language`, the first speech decides it.

        The loop guard would cut speech that really repeats, so unless `max_repeats` asks for it,
        it serves only in a window that has already looped.
        """
        known = self.languages or ["en"]
        if language is not None and language not in known:
            raise ValueError(f"unknown language {language!r}; this model has {', '.join(known)}")
        for start, end in windows(samples):
            segment = Segment(start / SAMPLE_RATE, end / SAMPLE_RATE, "", None, "silence", 0)
            if end - start >= _SHORTEST_WORD and np.abs(samples[start:end]).max() >= _SILENT_PEAK:
                decoder = AudioDecoder(self.module, samples[start:end])
                segment = self._listen(decoder, segment, language, sampling, max_repeats)
                language = language or segment.language
            yield segment

    def _listen(
        self,
        decoder: AudioDecoder,
        silent: Segment,
        language: str | None,
        sampling: Sampling,
        max_repeats: MaxRepeats,
    ) -> Segment:
        config = self.generation_config
        prompt = [config["decoder_start_token_id"]]
        # The first position predicts the language, or that there is no speech.
        (logits,) = decoder(tuple(prompt), 1)
        no_speech_id = mx.array(config["no_timestamps_token_id"] - 1)
        no_speech = token_stats(logits, temperature=0, token_ids=no_speech_id).sampled_confidence
        if languages := self.languages:
            likeliest = int(mx.argmax(logits[mx.array(list(languages.values()))]))
            language = language or list(languages)[likeliest]
            prompt += [languages[language], config["task_to_id"]["transcribe"]]
        prompt.append(config["no_timestamps_token_id"])

        stop_ids = tuple(sorted(end_ids(config) | {self.tokenizer.eos_token_id}))
        room = self.module.dims.n_text_ctx - len(prompt)
        stopping = Stopping(room, stop_ids, max_repeats, digit_ids(self.tokenizer))
        # Every id after the end token is a control token or a timestamp.
        banned = {*(config.get("suppress_tokens") or ()), *sampling.suppress_ids}
        banned |= set(range(self.tokenizer.eos_token_id + 1, len(logits))).difference(stop_ids)
        sampling = dataclasses.replace(
            sampling, suppress_ids=tuple(sorted(banned)), seed=sampling.pick_seed()
        )

        seconds, passes, best = silent.end - silent.start, 1, None
        expects_silence = float(no_speech) > _NO_SPEECH_PROBABILITY
        guarded = dataclasses.replace(stopping, max_repeats=max_repeats or "auto")
        hotter = [value for value in _RETRY_TEMPERATURES if value > sampling.temperature]
        for temperature in (sampling.temperature, *hotter):
            heated = dataclasses.replace(sampling, temperature=temperature)
            attempt = self._attempt(decoder, prompt, stopping, heated)
            passes += attempt.forward_passes
            if best is None or attempt.replaces(best, seconds):
                best = attempt
            if best.passes_checks or (best.is_unsure and expects_silence):
                break
            if best.is_loop(seconds):  # Further loops need not run to the end of the context.
                stopping = guarded

        assert best is not None
        if expects_silence and (best.is_unsure or best.is_loop(seconds)):
            return silent._replace(forward_passes=passes)
        if best.is_loop(seconds) and best.stop_reason != "loop":
            # Every attempt looped. The guard ends the best one soon after its loop begins.
            best = self._attempt(decoder, prompt, guarded, best.sampling)
            passes += best.forward_passes
        return silent._replace(
            text=best.text,
            language=language or "en",
            stop_reason=best.stop_reason,
            forward_passes=passes,
            doubt="repetitive" if best.is_repetitive else "unsure" if best.is_unsure else None,
        )

    def _attempt(
        self, decoder: AudioDecoder, prompt: list[int], stopping: Stopping, sampling: Sampling
    ) -> _Attempt:
        blanks = mx.array(self.generation_config.get("begin_suppress_tokens") or [], mx.int32)
        seen = []

        def model(token_ids: TokenIds, count: int, /) -> mx.array:
            logits = decoder(token_ids, count)
            if len(token_ids) == len(prompt):
                logits = logits.at[:, blanks].add(-mx.inf)
            seen.append(logits)
            return logits

        result = decode_tokens(model, prompt, stopping, sampling=sampling).finish().result
        # The result's own confidences include any penalty, and its logprobs no suppression.
        confidence = token_stats(
            mx.concatenate(seen[: len(result.token_ids)]),
            temperature=0,
            token_ids=mx.array(result.token_ids),
            suppress_ids=sampling.suppress_ids,
        ).sampled_confidence
        words = [token for token in result.token_ids if token not in stopping.stop_token_ids]
        return _Attempt(
            decode_text(self.tokenizer, words).strip(),
            str(result.stop_reason),
            result.forward_passes,
            float(mx.log(confidence).mean()),
            sampling,
        )


def load_whisper(name: str | Path, *, trust_remote_code: bool = False) -> Whisper:
    """Load a Whisper checkpoint that has its tokenizer and generation config beside it."""
    _, config = require_kind(name, "speech")
    folder = tokenizer_folder(name, trust_remote_code=trust_remote_code)
    generation = read_settings(folder / "generation_config.json")
    if "no_timestamps_token_id" not in generation:
        raise ValueError(
            f"{name} has no generation_config.json that names Whisper's control tokens; "
            "copy it from the model that this one was made from, such as openai/whisper-tiny"
        )
    if not end_ids(config) <= end_ids(generation):
        generation["eos_token_id"] = sorted(end_ids(generation) | end_ids(config))
    tokenizer = load_tokenizer(name, trust_remote_code=trust_remote_code)
    folder = model_folder(name, trust_remote_code=trust_remote_code)
    with loading(name):
        dtype = mx.float32 if on_cpu() else mx.float16
        module = whisper.Model(whisper.ModelDimensions.from_dict(config), dtype)
        weights = module.sanitize(read_weights(folder))
        weights.pop("alignment_heads", None)
        weights.pop("proj_out.weight", None)
        apply_quantization(module, config, weights)
        module.load_weights(list(weights.items()))
        mx.eval(module.parameters())
        return Whisper(module, tokenizer, generation)

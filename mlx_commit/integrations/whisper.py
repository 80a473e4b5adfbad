"""Whisper, through mlx-audio, on the autoregressive loop."""

import dataclasses
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_audio.stt.models.whisper import audio, whisper
from mlx_audio.utils import apply_quantization
from transformers import AutoTokenizer

from mlx_commit import token_stats
from mlx_commit.decoding import GREEDY, Sampling, Stopping, TokenIds, decode_tokens
from mlx_commit.decoding.settings import MaxRepeats
from mlx_commit.integrations.audio import SAMPLE_RATE, Samples, windows
from mlx_commit.integrations.hub import loading, model_folder, on_cpu, read_weights, require_kind
from mlx_commit.integrations.text import decode_text, digit_ids

# Whisper invents words for silence. A window below about -70 dB never reaches it, and a louder
# one is dropped when the model both expects no speech and is unsure of its words.
_SILENT_PEAK = 3e-4
_NO_SPEECH_PROBABILITY = 0.6
_UNSURE_LOG_PROBABILITY = -1.0


class Segment(NamedTuple):
    """One window of a transcript. Times are in seconds."""

    start: float
    end: float
    text: str
    language: str | None
    stop_reason: str
    """That of the loop, or `silence`."""
    forward_passes: int


class AudioDecoder:
    """Whisper's decoder over one window, as a `CausalModel`.

    The encoder runs once, and so do the keys and values of the cross-attention.
    """

    def __init__(self, module: Any, samples: Samples) -> None:
        self.module = module
        mel = audio.log_mel_spectrogram(audio.pad_or_trim(mx.array(samples)), module.dims.n_mels)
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
        max_repeats: MaxRepeats = Stopping.max_repeats,
    ) -> Iterator[Segment]:
        """Transcribe 16 kHz mono samples. With no `language`, the first speech decides it."""
        known = self.languages or ["en"]
        if language is not None and language not in known:
            raise ValueError(f"unknown language {language!r}; this model has {', '.join(known)}")
        for start, end in windows(samples):
            segment = Segment(start / SAMPLE_RATE, end / SAMPLE_RATE, "", None, "silence", 0)
            if np.abs(samples[start:end]).max() >= _SILENT_PEAK:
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
        prompt, end_id = [config["decoder_start_token_id"]], config["eos_token_id"]
        # The first position predicts the language, or that there is no speech.
        (logits,) = decoder(tuple(prompt), 1)
        no_speech_id = mx.array(config["no_timestamps_token_id"] - 1)
        no_speech = token_stats(logits, temperature=0, token_ids=no_speech_id).sampled_confidence
        if languages := self.languages:
            likeliest = int(mx.argmax(logits[mx.array(list(languages.values()))]))
            language = language or list(languages)[likeliest]
            prompt += [languages[language], config["task_to_id"]["transcribe"]]
        prompt.append(config["no_timestamps_token_id"])

        # Every id after the end token is a control token or a timestamp.
        banned = (*(config.get("suppress_tokens") or ()), *range(end_id + 1, len(logits)))
        sampling = dataclasses.replace(sampling, suppress_ids=(*banned, *sampling.suppress_ids))
        room = self.module.dims.n_text_ctx - len(prompt)
        stopping = Stopping(room, (end_id,), max_repeats, digit_ids(self.tokenizer))
        result = decode_tokens(decoder, prompt, stopping, sampling=sampling).finish().result

        silent = silent._replace(forward_passes=result.forward_passes + 1)
        unsure = fmean(map(math.log, result.confidence)) < _UNSURE_LOG_PROBABILITY
        if unsure and float(no_speech) > _NO_SPEECH_PROBABILITY:
            return silent
        text = decode_text(self.tokenizer, [token for token in result.token_ids if token != end_id])
        return silent._replace(
            text=text.strip(), language=language or "en", stop_reason=str(result.stop_reason)
        )


def load_whisper(name: str | Path) -> Whisper:
    """Load a Whisper checkpoint that has its tokenizer and generation config beside it."""
    _, config = require_kind(name, "speech")
    folder = model_folder(name)
    with loading(name):
        generation = json.loads((folder / "generation_config.json").read_text("utf-8-sig"))
        if "no_timestamps_token_id" not in generation:
            raise ValueError("generation_config.json does not name Whisper's control tokens")
        dtype = mx.float32 if on_cpu() else mx.float16
        module = whisper.Model(whisper.ModelDimensions.from_dict(config), dtype)
        weights = module.sanitize(read_weights(folder))
        weights.pop("alignment_heads", None)
        weights.pop("proj_out.weight", None)
        apply_quantization(module, config, weights)
        module.load_weights(list(weights.items()))
        mx.eval(module.parameters())
        return Whisper(module, AutoTokenizer.from_pretrained(folder), generation)

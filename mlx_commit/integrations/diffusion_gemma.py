"""mlx-vlm's DiffusionGemma for text prompts: in blocks, as it was trained, or on a rolling canvas.

Tested on a tiny model with random weights. Full-size weights have not been run.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import mlx.core as mx
from mlx_vlm.generate.common import (
    DEFAULT_DIFFUSION_MAX_DENOISING_STEPS,
    DEFAULT_DIFFUSION_MIN_CANVAS_LENGTH,
)
from mlx_vlm.utils import load_config, load_model

from mlx_commit import EntropyBound, TopK, expected_embedding
from mlx_commit.decoding import (
    GREEDY,
    BatchDecoding,
    BlockModel,
    BlockRow,
    Blocks,
    Canvas,
    CanvasRow,
    Commit,
    EarlyStop,
    Sampling,
    Stopping,
    TokenIds,
    decode_blocks,
    decode_canvas,
    linear,
)
from mlx_commit.decoding.loops.adapters import join_rows
from mlx_commit.decoding.loops.blocks import Noise
from mlx_commit.integrations.detokenizer import TextStream
from mlx_commit.integrations.hub.loading import (
    load_tokenizer,
    loading,
    model_folder,
    prepare_weights,
    require_kind,
    with_generation_settings,
)
from mlx_commit.integrations.hub.weights import without_strays
from mlx_commit.integrations.request import Mode, Request, Run, SelfConditioning
from mlx_commit.integrations.text import PREFILL_CHUNK, TextModel, suppressed
from mlx_commit.integrations.thoughts import AnswerStream, without_thoughts

_RESOLUTIONS = {"exact": None, "sparse": 4096}
# mlx-vlm's schedule, for a config that has none.
_FIRST_TEMPERATURE, _LAST_TEMPERATURE = 0.8, 0.4


class _Denoiser:
    """The module with an encoder cache for each row, through which committed tokens go once."""

    reads_views = True

    def __init__(
        self, module: Any, self_conditioning: SelfConditioning, suppress_ids: Sequence[int]
    ) -> None:
        self.module, self._suppress_ids = module, suppress_ids
        self.encoder_passes = 0
        self._resolution = _resolution(self_conditioning)
        self._caches: dict[int, Any] = {}

    def forget_row(self, row: int) -> None:
        self._caches.pop(row, None)

    def _keep_caches(self, rows: Iterable[int]) -> None:
        self._caches = {row: self._caches.get(row) or self.module.make_cache() for row in rows}

    def _raw_logits(
        self, row: int, context: TokenIds, canvas: TokenIds, signal: mx.array | None
    ) -> mx.array:
        """One row's logits, before the softcap. mlx-vlm takes one offset for a whole batch."""
        cache = self._caches[row]
        self.encoder_passes += cache[0].offset < len(context)
        for start in range(cache[0].offset, len(context), PREFILL_CHUNK):
            end = start + PREFILL_CHUNK
            self.module.diffusion_update_cache(mx.array([context[start:end]]), cache=cache)
            if end < len(context):
                mx.eval([layer.state for layer in cache])
        decoder = self.module.model.decoder
        hidden = decoder(mx.array([canvas]), cache=cache, self_conditioning_embeddings=signal)
        logits: mx.array = decoder.embed_tokens.as_linear(hidden)
        return logits

    def _signal(self, raw_logits: mx.array, temperature: float) -> mx.array:
        """The self-conditioning input of the next step: the expected embedding of each position."""
        decoder = self.module.model.decoder
        embedding = expected_embedding(
            raw_logits,
            decoder.embed_tokens,
            resolution=self._resolution,
            softcap=self.module.final_logit_softcapping,
            temperature=temperature,
        )
        return embedding * float(decoder.embed_scale)


class DiffusionGemmaBlocks(_Denoiser):
    """DiffusionGemma as a `BlockModel`, for one decode. Its logits come without their softcap."""

    def __init__(
        self,
        module: Any,
        self_conditioning: SelfConditioning = "exact",
        suppress_ids: Sequence[int] = (),
    ) -> None:
        super().__init__(module, self_conditioning, suppress_ids)
        self._signals: dict[int, mx.array] = {}

    def forget_row(self, row: int) -> None:
        super().forget_row(row)
        self._signals.pop(row, None)

    def __call__(self, rows: tuple[BlockRow, ...], /) -> mx.array:
        self._keep_caches(row.row for row in rows)
        outputs, signals = [], {}
        for row in rows:
            signal = self._signals[row.row] if row.step else None
            outputs.append(self._raw_logits(row.row, row.context, row.block, signal))
            signals[row.row] = self._signal(outputs[-1], row.temperature)
        self._signals = signals
        # Left lazy, a signal would keep these logits in memory beside the next step's.
        mx.async_eval(signals)
        return suppressed(join_rows(outputs), self._suppress_ids)


class DiffusionGemmaCanvas(_Denoiser):
    """DiffusionGemma as a `CanvasModel`, for one decode.

    The per-position state is the self-conditioning signal under the logits divided by
    `temperature`. Its zeros at a new position are what the model gets in a first step.
    """

    def __init__(
        self,
        module: Any,
        temperature: float = _FIRST_TEMPERATURE,
        self_conditioning: SelfConditioning = "exact",
        suppress_ids: Sequence[int] = (),
    ) -> None:
        super().__init__(module, self_conditioning, suppress_ids)
        self.temperature = temperature

    def __call__(
        self, rows: tuple[CanvasRow, ...], state: mx.array | None, /
    ) -> tuple[mx.array, mx.array]:
        if state is None:  # a call without state starts a decode
            self._caches = {}
        self._keep_caches(row.row for row in rows)
        signals = [None] * len(rows) if state is None else [signal[None] for signal in state]
        raw = join_rows(
            [
                self._raw_logits(row.row, row.context, row.canvas, signal)
                for row, signal in zip(rows, signals, strict=True)
            ]
        )
        logits = _softcapped(raw, self.module.final_logit_softcapping)
        return suppressed(logits, self._suppress_ids), self._signal(raw, self.temperature)


@mx.compile
def _softcapped(logits: mx.array, softcap: float) -> mx.array:
    return softcap * mx.tanh(logits.astype(mx.float32) / softcap)


@dataclass
class DiffusionLM(TextModel):
    """A loaded DiffusionGemma. Its `self_conditioning` is "exact", or "sparse" to save time."""

    self_conditioning: SelfConditioning = "exact"

    has_canvas_state = True

    def __post_init__(self) -> None:
        _resolution(self.self_conditioning)

    def model(self) -> DiffusionGemmaCanvas:
        """The model for `decode_canvas`."""
        return DiffusionGemmaCanvas(
            self.module, _FIRST_TEMPERATURE, self.self_conditioning, self.suppress_ids
        )

    def block_model(self) -> DiffusionGemmaBlocks:
        """The model for `decode_blocks`."""
        return DiffusionGemmaBlocks(self.module, self.self_conditioning, self.suppress_ids)

    def canvas(self, width: int | None = None) -> Canvas:
        """A rolling canvas as wide as the model's blocks, or a narrower one."""
        return Canvas(self._width(width), vocab_size=self.module.config.text_config.vocab_size)

    def rule(self) -> EntropyBound:
        """The sampler that the model's generation config names."""
        sampler = self._generation.get("sampler_config") or {}
        if (name := sampler.get("_cls_name")) not in (None, "EntropyBoundSamplerConfig"):
            raise ValueError(f"the model's sampler {name!r} is not supported; choose a rule")
        return EntropyBound(sampler.get("entropy_bound", EntropyBound.bound))

    def blocks(self, width: int | None = None, commit: Commit | None = None) -> Blocks:
        """The blocks, schedule and early stop of the model's generation config.

        As in mlx-vlm, the entropy bound chooses afresh in each step, and what any other rule
        accepts stays accepted.
        """
        config = self._generation
        schedule = config.get("linear_temperature_schedule_config") or config
        stop = config.get("diffusion_stopping_config") or config
        names = {"stability_threshold": "stable_steps", "confidence_threshold": "mean_entropy"}
        early_stop = {ours: stop[theirs] for theirs, ours in names.items() if theirs in stop}
        return Blocks(
            self._width(width),
            vocab_size=self.module.config.text_config.vocab_size,
            steps=config.get("max_denoising_steps") or DEFAULT_DIFFUSION_MAX_DENOISING_STEPS,
            temperature=linear(
                schedule.get("t_max", _FIRST_TEMPERATURE), schedule.get("t_min", _LAST_TEMPERATURE)
            ),
            softcap=self.module.final_logit_softcapping,
            early_stop=EarlyStop(**early_stop) if early_stop else None,
            keep_accepted=not isinstance(commit, EntropyBound | None),
            ends_greedy=True,
            min_width=DEFAULT_DIFFUSION_MIN_CANVAS_LENGTH,
        )

    def decode_blocks(
        self,
        prompts: Sequence[Sequence[int]],
        stopping: Stopping | Sequence[Stopping],
        *,
        commit: Commit | None = None,
        sampling: Sampling | Sequence[Sampling] = GREEDY,
        width: int | None = None,
        noise: Noise | None = None,
        model: BlockModel | None = None,
    ) -> BatchDecoding:
        """`decode_blocks` as the model was trained. `model` stands in for `self.block_model()`."""
        return decode_blocks(
            model or self.block_model(),
            prompts,
            self.blocks(width, commit),
            stopping,
            commit=self.rule() if commit is None else commit,
            sampling=sampling,
            noise=noise,
        )

    def mode_for(self, request: Request) -> Mode:
        if request.mode == "draft":
            raise ValueError("mode draft needs a causal model; use blocks or canvas for this one")
        return request.mode or ("canvas" if request.has_policy else "blocks")

    def start(self, request: Request, model: Any = None) -> Run:
        """Without a `model`, the greedy mode fixes the surest position of a block in each pass."""
        mode = self.mode_for(request)
        prompt, stopping, continues = self._prepare(request)
        commit, sampling, width = request.commit, request.sampling, request.width
        if mode == "blocks":
            model = model or self.block_model()
            decoding = self.decode_blocks(
                [prompt], stopping, commit=commit, sampling=sampling, width=width, model=model
            )
        elif mode == "greedy" and model is None:
            model, blocks = self.block_model(), self.blocks(commit=TopK(1))
            blocks = dataclasses.replace(blocks, steps=None, early_stop=None, ends_greedy=False)
            decoding = decode_blocks(
                model, [prompt], blocks, stopping, commit=TopK(1), sampling=sampling
            )
        else:
            model = model or self.model()
            judged_at = _FIRST_TEMPERATURE * (sampling.score_temperature or 1.0)
            decoding = decode_canvas(
                model,
                [prompt],
                self.canvas(width),
                stopping,
                commit=TopK(1) if mode == "greedy" else commit,
                sampling=dataclasses.replace(sampling, score_temperature=judged_at),
            )
        encoder = model if isinstance(model, _Denoiser) else None
        return Run(mode, decoding, continues, encoder=encoder)

    def with_self_conditioning(self, kind: SelfConditioning) -> Self:
        return dataclasses.replace(self, self_conditioning=kind)

    def decode(self, token_ids: Iterable[int], after: Sequence[int] = ()) -> str:
        """The text of generated tokens, less any stop ids and the thought channel."""
        return without_thoughts(super().decode(token_ids, after))

    def text_stream(self, after: Sequence[int] = ()) -> TextStream:
        return AnswerStream(self.tokenizer, after)

    @property
    def _generation(self) -> dict[str, Any]:
        return self.module.config.generation_config or {}

    def _width(self, width: int | None) -> int:
        trained: int = self.module.config.canvas_length
        if width is not None and width > trained:
            raise ValueError(f"a width of {width} is past the model's canvas of {trained}")
        return trained if width is None else width


def _resolution(self_conditioning: str) -> int | None:
    if self_conditioning not in _RESOLUTIONS:
        raise ValueError(
            f'self_conditioning must be "exact" or "sparse", not {self_conditioning!r}'
        )
    return _RESOLUTIONS[self_conditioning]


def load_diffusion(
    name: str | Path,
    *,
    trust_remote_code: bool = False,
    self_conditioning: SelfConditioning = "exact",
) -> DiffusionLM:
    """Load DiffusionGemma from a hub name or a folder. `trust_remote_code` runs its own Python."""
    _resolution(self_conditioning)
    require_kind(name, "diffusion")
    tokenizer = load_tokenizer(name, trust_remote_code=trust_remote_code)
    folder = model_folder(name, trust_remote_code=trust_remote_code)
    with loading(name), without_strays(folder) as checked:
        module = load_model(checked, lazy=True, trust_remote_code=trust_remote_code)
        config = with_generation_settings(load_config(folder), folder, tokenizer)
        return DiffusionLM(prepare_weights(module), tokenizer, config, self_conditioning)

"""Generation with a real model through its host, patched and not. Needs the ``models`` extra."""

import math
import statistics
import time
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import mlx.core as mx

from mlx_commit import patch
from mlx_commit.benchmark import batches, prompts
from mlx_commit.integrations.hub import loading, weights
from mlx_commit.integrations.patching.parts import DIFFUSION_MODELS

TEMPERATURE, TOP_P = 0.8, 0.9
BATCH = len(batches.SAMPLED)
_DRAFTS = 3  # As in mlx-lm's commands.
_ROUNDS = 3
_WARM_UP_TOKENS, _WARM_UP_TOKENS_WITH_DRAFTS = 2, 48  # Wider passes have other kernels.

# Takes the most tokens and whether to sample, and yields the host's own responses.
Stream = Callable[[int, bool], Generator[Any, None, None]]
Side = Callable[[], AbstractContextManager[Any]]


class Host(NamedTuple):
    """A library with a model and a prompt loaded, and the ways to run it."""

    name: str
    stream: Stream
    sides: dict[str, Side]
    requests: int = 1
    sampled: tuple[bool, ...] = False, True
    warm_up_tokens: int = _WARM_UP_TOKENS


@dataclass(frozen=True)
class Speed:
    side: str
    sampled: bool
    tokens: int  # Of one request.
    tokens_per_second: float  # Of all.
    peak_bytes: int  # The weights included.
    text: str
    agrees: bool | None  # With the unpatched text. None for that text itself, and when sampled.
    spread: float | None = None  # The range of several runs' speeds, over their median.


class _Generation(NamedTuple):
    text: str
    tokens: int
    seconds: float
    peak_bytes: int


def load(
    name: str, prompt: str, *, drafter: str | None = None, trust_remote_code: bool = False
) -> dict[str, Host]:
    """Ways to run a model: "alone", and where they apply, "batch", "drafted", "edit" and "chat".

    mlx-vlm runs diffusion and vision models, and mlx-lm the others.
    """
    config = loading.read_config(name)
    if config["model_type"] not in DIFFUSION_MODELS:
        loading.require_kind(name, "causal", "diffusion")
        if not config.get("vision_config"):
            return _load_with_mlx_lm(name, prompt, drafter, trust_remote_code)
    elif drafter is not None:
        raise ValueError(f"{name} is a diffusion model, which takes no draft model.")
    return _load_with_mlx_vlm(name, prompt, drafter, trust_remote_code, config["model_type"])


def measure(host: Host, max_tokens: int, seconds: float | None = None) -> list[Speed]:
    """Each side greedy and sampled, in turns. `seconds` shortens the text to what fits in it."""
    cases = [(side, sampled) for sampled in host.sampled for side in host.sides]

    def generate(side: str, sampled: bool, tokens: int, limit: float = math.inf) -> _Generation:
        with host.sides[side]():
            return _generate(host.stream, tokens, sampled, limit)

    for case in cases:
        generate(*case, _WARM_UP_TOKENS if seconds else min(host.warm_up_tokens, max_tokens))
    rounds = _ROUNDS
    if seconds is not None:
        trial = generate(*cases[0], max_tokens, seconds / _ROUNDS)
        max_tokens = max(trial.tokens, 1)
        rounds = min(math.ceil(seconds / trial.seconds), _ROUNDS)
    runs: dict[tuple[str, bool], list[_Generation]] = {case: [] for case in cases}
    for case in cases * rounds:
        runs[case].append(generate(*case, max_tokens))

    reference = runs[cases[0]][0].text
    rates = {case: [host.requests * x.tokens / x.seconds for x in runs[case]] for case in cases}
    return [
        Speed(
            side,
            sampled,
            found[0].tokens,
            statistics.median(rates[side, sampled]),
            max(run.peak_bytes for run in found),
            found[0].text,
            None if sampled or side == "unpatched" else found[0].text == reference,
            _spread(rates[side, sampled]),
        )
        for (side, sampled), found in runs.items()
    ]


def _spread(rates: list[float]) -> float | None:
    middle = statistics.median(rates)
    return (max(rates) - min(rates)) / middle if middle and len(rates) > 1 else None


def _generate(stream: Stream, max_tokens: int, sampled: bool, limit: float) -> _Generation:
    mx.random.seed(0)  # Even a greedy diffusion model starts from noise.
    mx.synchronize()
    mx.reset_peak_memory()
    text, tokens, start = "", 0, time.perf_counter()
    with closing(stream(max_tokens, sampled)) as responses:
        for response in responses:
            text += response.text
            tokens = response.generation_tokens
            if tokens and time.perf_counter() - start > limit:
                break
    return _Generation(text, tokens, time.perf_counter() - start, mx.get_peak_memory())


def _responses(step: batches.NextTokens, tokenizer: Any, steps: int) -> Generator[Any, None, None]:
    """One for each step of a batch, with the text of its first request."""
    for count in range(1, steps + 1):
        yield SimpleNamespace(text=tokenizer.decode(step()[:1]), generation_tokens=count)


def _load_with_mlx_lm(
    name: str, prompt: str, drafter: str | None, trust_remote_code: bool
) -> dict[str, Host]:
    from mlx_lm import sample_utils, stream_generate

    from mlx_commit.integrations.causal import load_causal

    lm = load_causal(name, trust_remote_code=trust_remote_code)
    token_ids = list(lm.encode(prompt))

    def stream(
        max_tokens: int, sampled: bool, token_ids: list[int] = token_ids, **drafting: Any
    ) -> Generator[Any, None, None]:
        sampler = sample_utils.make_sampler(*((TEMPERATURE, TOP_P) if sampled else ()))
        yield from stream_generate(
            lm.module, lm.tokenizer, token_ids, max_tokens, sampler=sampler, **drafting
        )

    def batch(max_tokens: int, sampled: bool) -> Generator[Any, None, None]:
        requests = batches.SAMPLED if sampled else batches.GREEDY
        step = batches.lm_batch(lm.module, token_ids, requests)
        return _responses(step, lm.tokenizer, max_tokens)

    alone = Host("mlx-lm", stream, {"unpatched": nullcontext, "patched": partial(patch, "mlx_lm")})
    ways = {"alone": alone, "batch": alone._replace(stream=batch, requests=BATCH)}
    if drafter is not None:
        small = load_causal(drafter, trust_remote_code=trust_remote_code)
        if small.tokenizer.vocab_size != lm.tokenizer.vocab_size:
            raise ValueError(f"{drafter} cannot draft for {name}: their tokenizers differ.")
        drafting = {"draft_model": small.module, "num_draft_tokens": _DRAFTS}
        ways["drafted"] = alone._replace(stream=partial(stream, **drafting))
    sides = alone.sides | {"patched": partial(patch, "mlx_lm", drafts=True)}
    for way, text in ("edit", prompts.EDITS[0]), ("chat", prompts.CHATS[0]):
        answer = partial(stream, token_ids=list(lm.encode(text)))
        ways[way] = Host(
            "mlx-lm", answer, sides, sampled=(False,), warm_up_tokens=_WARM_UP_TOKENS_WITH_DRAFTS
        )
    return ways


def _load_with_mlx_vlm(
    name: str, prompt: str, drafter: str | None, trust_remote_code: bool, model_type: str
) -> dict[str, Host]:
    import mlx_vlm

    folder = loading.model_folder(name, trust_remote_code=trust_remote_code)
    with loading.loading(name), weights.without_strays(folder) as checked:
        model, processor = mlx_vlm.load(
            str(checked), lazy=True, trust_remote_code=trust_remote_code
        )
        loading.prepare_weights(model)
        text = mlx_vlm.apply_chat_template(processor, model.config, prompt)
    # Nemotron can also write one token at a time, and does unless told otherwise.
    mode = {"generation_mode": "diffusion"} if model_type == "nemotron_labs_diffusion" else {}

    def stream(max_tokens: int, sampled: bool, **drafting: Any) -> Generator[Any, None, None]:
        options = {"temperature": TEMPERATURE, "top_p": TOP_P} if sampled else {"temperature": 0.0}
        yield from mlx_vlm.stream_generate(
            model, processor, text, max_tokens=max_tokens, **options, **mode, **drafting
        )

    def batch(max_tokens: int, sampled: bool) -> Generator[Any, None, None]:
        tokenizer = getattr(processor, "tokenizer", processor)
        request = {"temp": TEMPERATURE, "top_p": TOP_P} if sampled else {"temp": 0.0}
        with mock.patch.object(tokenizer.stopping_criteria, "eos_token_ids", []):
            token_ids = tokenizer.encode(text)
            step = batches.vlm_server_batches(model, processor, token_ids, [request], BATCH)
            yield from _responses(step, tokenizer, max_tokens)

    part = model_type if model_type in DIFFUSION_MODELS else "mlx_vlm.sampling"
    sides: dict[str, Side] = {"unpatched": nullcontext, "patched": partial(patch, part)}
    if model_type == "diffusion_gemma":
        sides["patched, sparse"] = partial(patch, part, self_conditioning="sparse")
    alone = Host("mlx-vlm", stream, sides)
    if model_type in DIFFUSION_MODELS:
        return {"alone": alone}
    ways = {"alone": alone, "batch": alone._replace(stream=batch, requests=BATCH)}
    if drafter is not None:
        from mlx_vlm.speculative.drafters import load_drafter, validate_drafter_compatibility

        with loading.loading(drafter):
            small, kind = load_drafter(drafter, trust_remote_code=trust_remote_code)
            validate_drafter_compatibility(model, loading.prepare_weights(small), kind)
        ways["drafted"] = alone._replace(stream=partial(stream, draft_model=small, draft_kind=kind))
    return ways

"""One way to run a model on a suite's prompts, whatever kind of model it is."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

from mlx_commit import TopK
from mlx_commit.decoding import (
    Commit,
    DecodeError,
    Decoding,
    PromptLookup,
    Result,
    Stopping,
    TokenIds,
    decode_canvas,
    decode_causal_canvas,
    decode_tokens,
)
from mlx_commit.decoding.adapters import FILL_WIDTH
from mlx_commit.integrations.causal import CausalLM, load_causal
from mlx_commit.integrations.diffusion_gemma import DiffusionLM, load_diffusion
from mlx_commit.integrations.hub import load_tokenizer, require_kind
from mlx_commit.integrations.masked import MaskedLM, load_masked

from .agreement import Output
from .checkpoint import stored_dtype
from .defaults import DEFAULT_MAX_TOKENS
from .quantization import QuantPredicate, TensorError, copy_model, quantize_weights
from .suites import Prompt

LanguageModel = CausalLM | MaskedLM | DiffusionLM
Mode = Literal["greedy", "draft", "canvas"]


def load_model(
    name: str | Path, *, trust_remote_code: bool = False, prompts: Sequence[Prompt] = ()
) -> LanguageModel:
    """Load a causal, masked or diffusion model from a hub name or a folder.

    A masked model refuses any of `prompts` that it could not fill before it fetches its weights.
    """
    kind, config = require_kind(name, "causal", "masked", "diffusion")
    if kind == "masked" and prompts:
        tokenizer = load_tokenizer(name, trust_remote_code=trust_remote_code)
        if tokenizer.mask_token is not None:
            Decoder(MaskedLM(None, tokenizer, config)).check(prompts)
    if kind == "causal":
        return load_causal(name, trust_remote_code=trust_remote_code)
    load = load_masked if kind == "masked" else load_diffusion
    return load(name, trust_remote_code=trust_remote_code)


def quantized_copy(
    lm: LanguageModel, checkpoint: str | Path, predicate: QuantPredicate
) -> tuple[LanguageModel, list[TensorError]]:
    """`lm`, which was loaded from `checkpoint`, with the chosen weights quantised."""
    module = copy_model(lm.module)
    errors = quantize_weights(module, predicate, stored_dtype(checkpoint))
    return dataclasses.replace(lm, module=module), errors


def parallel_mode(lm: LanguageModel) -> Mode:
    """The mode that commits several tokens a pass on this model, if it has one."""
    if isinstance(lm, CausalLM):
        return "draft" if lm.model().can_trim else "greedy"
    return "canvas"


@dataclasses.dataclass(frozen=True)
class Decoder:
    """A model and how to decode with it. The default mode, one token a pass, is the reference.

    Every mode takes the likeliest tokens, with no loop guard. A masked model fills all of a
    prompt's holes, whatever `max_tokens` is.
    """

    lm: LanguageModel
    mode: Mode = "greedy"
    commit: Commit | None = None
    max_tokens: int = DEFAULT_MAX_TOKENS

    def __post_init__(self) -> None:
        if self.mode not in ("greedy", "draft", "canvas"):
            raise ValueError(f"The mode must be greedy, draft or canvas, not {self.mode!r}.")
        if self.commit is not None and self.mode != "canvas":
            raise ValueError(f"A policy or rule needs the canvas mode, not {self.mode}.")
        if self.mode == "draft" and not isinstance(self.lm, CausalLM):
            raise ValueError("The draft mode needs a causal model. Use the canvas mode.")
        if self.mode != "greedy" and parallel_mode(self.lm) == "greedy":
            raise ValueError(
                f"The {self.mode} mode takes back tokens, which this model's cache cannot do. "
                "Use the greedy mode."
            )

    def under(self, commit: Commit) -> Self:
        """The same model on a canvas, under a policy or rule."""
        return dataclasses.replace(self, mode="canvas", commit=commit)

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Refuse now a prompt that would fail after others have been decoded."""
        if not prompts:
            raise ValueError("There are no prompts to decode.")
        for prompt in prompts:
            try:
                self.start(prompt)
            except ValueError as error:
                raise ValueError(f"Prompt {prompt.id}: {error}") from None

    def start(self, prompt: Prompt, model: Any = None) -> Decoding:
        """A decode that has not run yet. `model` stands in for `self.lm.model()`."""
        lm, model, is_greedy = self.lm, model or self.lm.model(), self.mode == "greedy"
        if isinstance(lm, MaskedLM):
            width = 1 if is_greedy else FILL_WIDTH
            return lm.fill(prompt.text, commit=self.commit, width=width, model=model)
        token_ids, stopping = self._encode(prompt)
        if isinstance(lm, DiffusionLM):
            commit = TopK(1) if is_greedy else self.commit
            return decode_canvas(model, [token_ids], lm.canvas(), stopping, commit=commit)
        if self.mode == "canvas":
            return decode_causal_canvas(
                model, token_ids, stopping, lm.vocab_size, commit=self.commit
            )
        drafter = None if is_greedy else PromptLookup()
        return decode_tokens(model, token_ids, stopping, drafter=drafter)

    def run(self, prompt: Prompt) -> Output:
        """Decode a prompt. A decode that breaks off keeps its tokens, and says why."""
        decoding, problem = self.start(prompt), None
        start = time.perf_counter()
        try:
            decoding.finish()
        except DecodeError as error:
            problem = str(error)
        seconds = time.perf_counter() - start
        token_ids = output_ids(decoding.result)
        if isinstance(self.lm, MaskedLM):
            text = self.lm.render(prompt.text, token_ids)
        else:
            text = self.lm.decode(token_ids)
        return Output(token_ids, text, decoding.result.forward_passes, seconds, problem)

    def _encode(self, prompt: Prompt) -> tuple[TokenIds, Stopping]:
        token_ids = self.lm.encode(prompt.text)
        return token_ids, self.lm.stopping(token_ids, self.max_tokens, max_repeats=None)


def output_ids(result: Result) -> list[int]:
    """A decode's tokens, less the stop token."""
    return result.token_ids[:-1] if result.stop_reason == "stop" else result.token_ids

"""One way to run a model on a suite's prompts, whatever kind of model it is."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from mlx_commit.decoding import Commit, DecodeError, Decoding, ModelDrafter, Result
from mlx_commit.integrations.families import load_language_model
from mlx_commit.integrations.request import MODES, Mode, Request
from mlx_commit.integrations.text import TextModel

from .agreement import Decoded
from .checkpoint import stored_dtype
from .defaults import DEFAULT_MAX_TOKENS
from .quantization import QuantPredicate, TensorError, copy_model, quantize_weights
from .suites import Prompt


def load_model(
    name: str | Path, *, trust_remote_code: bool = False, prompts: Sequence[Prompt] = ()
) -> TextModel:
    """Load a causal, masked or diffusion model from a hub name or a folder.

    A masked model refuses any of `prompts` that it could not fill before it fetches its weights.
    """
    check = (lambda lm: Decoder(lm).check(prompts)) if prompts else None
    return load_language_model(name, trust_remote_code=trust_remote_code, check=check)


def quantized_copy(
    lm: TextModel, checkpoint: str | Path, predicate: QuantPredicate
) -> tuple[TextModel, list[TensorError]]:
    """`lm`, which was loaded from `checkpoint`, with the chosen weights quantised."""
    module = copy_model(lm.module)
    errors = quantize_weights(module, predicate, stored_dtype(checkpoint))
    return dataclasses.replace(lm, module=module), errors


@dataclasses.dataclass(frozen=True)
class Decoder:
    """A model and how to decode with it. The default mode, one token a pass, is the reference.

    Every mode takes the likeliest tokens, with no loop guard. A masked model fills all of a
    prompt's holes, whatever `max_tokens` is.
    """

    lm: TextModel
    mode: Mode = "greedy"
    commit: Commit | None = None
    max_tokens: int = DEFAULT_MAX_TOKENS
    draft_tokens: int | None = None
    drafter: ModelDrafter | None = None

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise ValueError(
                f"The mode must be greedy, draft, canvas or blocks, not {self.mode!r}."
            )
        if self.commit is not None and self.mode in ("greedy", "draft"):
            raise ValueError(f"A policy or rule needs the canvas mode or blocks, not {self.mode}.")
        self.lm.mode_for(self._request(""))

    def under(self, commit: Commit) -> Self:
        """The same model on a canvas, under a policy or rule."""
        return dataclasses.replace(self, mode="canvas", commit=commit, drafter=None)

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
        """A decode that has not run yet. `model` stands in for the one that the mode would use."""
        return self.lm.start(self._request(prompt.text), model).decoding

    def run(self, prompt: Prompt) -> Decoded:
        """Decode a prompt. A decode that breaks off keeps its tokens, and says why."""
        run, problem = self.lm.start(self._request(prompt.text)), None
        decoding = run.decoding
        start = time.perf_counter()
        try:
            decoding.finish()
        except DecodeError as error:
            problem = str(error)
        seconds = time.perf_counter() - start
        token_ids = output_ids(decoding.result)
        passes = decoding.result.forward_passes
        if run.encoder:  # The pass over the prompt counts as one with the first step's.
            passes += max(run.encoder.encoder_passes - 1, 0)
        return Decoded(
            token_ids, self.lm.output_text(prompt.text, token_ids), passes, seconds, problem
        )

    def _request(self, text: str) -> Request:
        return Request(
            text,
            self.mode,
            self.commit,
            max_tokens=self.max_tokens,
            draft_tokens=self.draft_tokens,
            fills_holes=True,
            drafter=self.drafter,
        )


def output_ids(result: Result) -> list[int]:
    """A decode's tokens, less the stop token."""
    return result.token_ids[:-1] if result.stop_reason == "stop" else result.token_ids

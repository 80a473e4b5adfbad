"""What every loaded language model offers: prompts in, limits, and text out."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import mlx.core as mx
from jinja2 import TemplateError

from mlx_commit.decoding import Stopping, TokenIds
from mlx_commit.decoding.checks import checked_ids
from mlx_commit.decoding.settings import MaxRepeats
from mlx_commit.integrations.detokenizer import TextStream, decode_text, token_text
from mlx_commit.integrations.request import Mode, Request, Run, SelfConditioning

PREFILL_CHUNK = 2048

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
# Prose has about four. A text far past the context is refused without the wait for its tokens.
_MAX_CHARACTERS_PER_TOKEN = 64


@dataclass
class TextModel:
    """A module with its Hugging Face tokenizer and its `config.json`.

    A family's subclass chooses the loop, in `mode_for` and `start`.
    """

    module: Any
    tokenizer: Any
    config: dict[str, Any]

    has_canvas_state: ClassVar[bool] = False
    """Whether a pass on the canvas depends on those before it, so that waiting can pay."""

    @property
    def vocab_size(self) -> int:
        return int(self._setting("vocab_size") or self.tokenizer.vocab_size)

    @property
    def context_length(self) -> int | None:
        """How many tokens the model can see, if its config says."""
        return next(filter(None, map(self._setting, _CONTEXT_KEYS)), None)

    @property
    def stop_token_ids(self) -> TokenIds:
        named = {"eos_token_id": self.tokenizer.eos_token_ids}
        return tuple(sorted(end_ids(self.config) | end_ids(named)))

    @property
    def suppress_ids(self) -> TokenIds:
        """The tokens that the model's generation config bans. Its logits for them are `-inf`."""
        named = checked_ids("suppress_tokens", self.config.get("suppress_tokens") or ())
        return tuple(token for token in named if token < self.vocab_size)

    @property
    def has_chat_template(self) -> bool:
        # mlx-lm's tokenizer also knows of templates that are written in Python.
        return bool(getattr(self.tokenizer, "has_chat_template", self.tokenizer.chat_template))

    def encode(
        self, prompt: str, *, system_prompt: str | None = None, chat: bool = True
    ) -> TokenIds:
        """A prompt's tokens, in the chat template if the model has one and `chat` is set."""
        self._check_size(len(prompt) + len(system_prompt or ""))
        if chat and self.has_chat_template:
            messages = [{"role": "user", "content": prompt}]
            if system_prompt is not None:
                messages.insert(0, {"role": "system", "content": system_prompt})
            try:
                prompt = self.tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=True
                )
            except TemplateError as error:
                raise ValueError(f"the model's chat template failed: {error}") from error
            return tuple(self.tokenizer.encode(prompt, add_special_tokens=False))
        if system_prompt is not None:
            raise ValueError("a system prompt needs a chat template, and none is in use")
        has_start = bool(self.tokenizer.bos_token) and prompt.startswith(self.tokenizer.bos_token)
        return tuple(self.tokenizer.encode(prompt, add_special_tokens=not has_start))

    def token_id(self, name: str) -> int:
        """The token that `name` stands for: an id, a vocabulary entry, or one token's text."""
        if name.removeprefix("-").isdecimal():
            if not 0 <= int(name) < self.vocab_size:
                raise ValueError(f"{name} is not a token id from 0 to {self.vocab_size - 1}")
            return int(name)
        if (entry := self.tokenizer.get_vocab().get(name)) is not None:
            return int(entry)
        token_ids = self.tokenizer.encode(name, add_special_tokens=False)
        if len(token_ids) != 1:
            raise ValueError(f"{name!r} is {len(token_ids)} tokens, not one")
        if self.token_text(token_ids).strip().lower() != name.strip().lower():
            raise ValueError(f"{name!r} is not in the model's vocabulary")
        return int(token_ids[0])

    def decode(self, token_ids: Iterable[int], after: Sequence[int] = ()) -> str:
        """The text of generated tokens, less any stop ids. `after` is a prompt they continue."""
        stop_ids = self.stop_token_ids
        kept = [token for token in token_ids if token not in stop_ids]
        return decode_text(self.tokenizer, kept, after)

    def token_text(self, token_ids: Sequence[int]) -> str:
        """The text of tokens as they read in the middle of a sentence."""
        return token_text(self.tokenizer, token_ids)

    def stopping(
        self, prompt: Sequence[int], max_tokens: int, max_repeats: MaxRepeats = Stopping.max_repeats
    ) -> Stopping:
        """Stop at the model's end tokens, at `max_tokens`, or where its context is full."""
        if (limit := self.context_length) is not None:
            if len(prompt) >= limit:
                raise ValueError(
                    f"the prompt has {len(prompt)} tokens and the model's context holds {limit}, "
                    "the answer included; shorten the prompt"
                )
            max_tokens = min(max_tokens, limit - len(prompt))
        digits, text = digit_ids(self.tokenizer), functools.partial(decode_text, self.tokenizer)
        return Stopping(max_tokens, self.stop_token_ids, max_repeats, digits, text)

    def mode_for(self, request: Request) -> Mode:
        """The request's mode, or else the one that suits it. Raises if the model lacks it."""
        raise NotImplementedError

    def start(self, request: Request, model: Any = None) -> Run:
        """A decode that has not run yet. `model` stands in for the one that the mode would use."""
        raise NotImplementedError

    def output_text(self, prompt: str, token_ids: Sequence[int]) -> str:
        """The text of a finished answer to `prompt`."""
        return self.decode(token_ids)

    def text_stream(self, after: Sequence[int] = ()) -> TextStream:
        """Turns an answer into text as it arrives. `after` is a prompt that it continues."""
        return TextStream(self.tokenizer, after)

    def with_self_conditioning(self, kind: SelfConditioning) -> Self:
        """The same weights, with exact or sparse self-conditioning."""
        raise ValueError("this model has no self-conditioning; only DiffusionGemma does")

    def _prepare(self, request: Request) -> tuple[TokenIds, Stopping, TokenIds]:
        """A request's prompt, when to stop, and the tokens that the output carries on from."""
        prompt = self.encode(request.text, system_prompt=request.system_prompt, chat=request.chat)
        limit = Stopping.max_tokens if request.max_tokens is None else request.max_tokens
        stopping = self.stopping(prompt, limit, request.max_repeats)
        try:
            stop_ids = (*stopping.stop_token_ids, *map(self.token_id, request.extra_stops))
        except ValueError as error:
            raise ValueError(f"the extra stop token {error}") from error
        # A grammar describes its text as that reads alone.
        is_answer = self.has_chat_template and request.chat
        continues = () if is_answer or request.sampling.grammar is not None else prompt
        return prompt, dataclasses.replace(stopping, stop_token_ids=stop_ids), continues

    def _check_size(self, characters: int) -> None:
        limit = self.context_length
        if limit is not None and characters > limit * _MAX_CHARACTERS_PER_TOKEN:
            raise ValueError(
                f"the text has {characters:,} characters and the model's context holds {limit} "
                "tokens; shorten the text"
            )

    def _setting(self, key: str) -> Any:
        return self.config.get(key, (self.config.get("text_config") or {}).get(key))


def suppressed(logits: mx.array, token_ids: Sequence[int]) -> mx.array:
    """Set the logits of these tokens to `-inf`, which holds under a softcap too."""
    if token_ids:
        logits[..., mx.array(list(token_ids))] = -mx.inf
    return logits


def digit_ids(tokenizer: Any) -> frozenset[int]:
    """The tokens of single digits. A number such as 1000000 repeats one and is no loop."""
    found = tokenizer.convert_tokens_to_ids(list("0123456789"))
    return frozenset(found) - {None, tokenizer.unk_token_id}


def end_ids(config: dict[str, Any]) -> set[int]:
    """The ids that a config, or a config inside it, gives as `eos_token_id`: one or several."""
    named = config.get("eos_token_id")
    found = {named} if isinstance(named, int) else set(named or ())
    for key in ("text_config", "generation_config"):
        if isinstance(config.get(key), dict):
            found |= end_ids(config[key])
    return {token for token in found if isinstance(token, int) and token >= 0}

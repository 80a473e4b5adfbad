"""What every loaded language model offers: prompts in, limits, and text out."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from mlx_commit.decoding import Stopping, TokenIds

PREFILL_CHUNK = 2048

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


@dataclass
class TextModel:
    """A module with its Hugging Face tokenizer and its `config.json`."""

    module: Any
    tokenizer: Any
    config: dict[str, Any]

    @property
    def vocab_size(self) -> int:
        return int(self._setting("vocab_size") or self.tokenizer.vocab_size)

    @property
    def context_length(self) -> int | None:
        """How many tokens the model can see, if its config says."""
        return next(filter(None, map(self._setting, _CONTEXT_KEYS)), None)

    @property
    def stop_token_ids(self) -> TokenIds:
        # Either may be one id or several: mlx-lm's tokenizer has a set, and transformers' an int.
        token_ids: set[int] = set()
        for found in (self._setting("eos_token_id"), self.tokenizer.eos_token_ids):
            token_ids.update([found] if isinstance(found, int) else found or ())
        return tuple(sorted(token_ids))

    def encode(
        self, prompt: str, *, system_prompt: str | None = None, chat: bool = True
    ) -> TokenIds:
        """A prompt's tokens, in the chat template if the model has one and `chat` is set."""
        if chat and self.tokenizer.chat_template:
            messages = [{"role": "user", "content": prompt}]
            if system_prompt is not None:
                messages.insert(0, {"role": "system", "content": system_prompt})
            prompt = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
            return tuple(self.tokenizer.encode(prompt, add_special_tokens=False))
        if system_prompt is not None:
            raise ValueError("a system prompt needs a chat template, and none is in use")
        has_start = bool(self.tokenizer.bos_token) and prompt.startswith(self.tokenizer.bos_token)
        return tuple(self.tokenizer.encode(prompt, add_special_tokens=not has_start))

    def decode(self, token_ids: Iterable[int]) -> str:
        """The text of generated tokens, less any stop ids."""
        stop_ids = self.stop_token_ids
        return decode_text(self.tokenizer, [token for token in token_ids if token not in stop_ids])

    def token_text(self, token_ids: Sequence[int]) -> str:
        """The text of tokens as they read in the middle of a sentence."""
        word = self.tokenizer.encode("a", add_special_tokens=False)
        return decode_text(self.tokenizer, token_ids, after=word)

    def stopping(
        self, prompt: Sequence[int], max_tokens: int, max_repeats: int | None = Stopping.max_repeats
    ) -> Stopping:
        """Stop at the model's end tokens, at `max_tokens`, or where its context is full."""
        if (limit := self.context_length) is not None:
            if len(prompt) >= limit:
                raise ValueError(
                    f"the prompt has {len(prompt)} tokens and the model's context holds {limit}, "
                    "the answer included; shorten the prompt"
                )
            max_tokens = min(max_tokens, limit - len(prompt))
        return Stopping(max_tokens, self.stop_token_ids, max_repeats, digit_ids(self.tokenizer))

    def _setting(self, key: str) -> Any:
        return self.config.get(key, (self.config.get("text_config") or {}).get(key))


def digit_ids(tokenizer: Any) -> frozenset[int]:
    """The tokens of single digits. A number such as 1000000 repeats one and is no loop."""
    found = tokenizer.convert_tokens_to_ids(list("0123456789"))
    return frozenset(found) - {None, tokenizer.unk_token_id}


def decode_text(tokenizer: Any, token_ids: Sequence[int], after: Sequence[int] = ()) -> str:
    """The text that `token_ids` add to the tokens `after`, on which a leading space can depend."""
    decode = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    return str(decode([*after, *token_ids]))[len(decode(list(after))) :]


class TextStream:
    """Turns tokens into text as they arrive, holding back a character until it is whole."""

    def __init__(self, tokenizer: Any, after: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._shown = list(after)
        self._pending: list[int] = []

    def add(self, token_ids: Iterable[int]) -> str:
        self._pending += token_ids
        text = self.rest()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._shown, self._pending = self._pending, []
        return text

    def rest(self) -> str:
        """The text that is being held back."""
        return decode_text(self._tokenizer, self._pending, self._shown)

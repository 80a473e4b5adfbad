"""Masked language models: from a text with holes to tokens, and back."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_commit.decoding import (
    GREEDY,
    Commit,
    Decoding,
    MaskedModel,
    Sampling,
    TokenIds,
    decode_masks,
)
from mlx_commit.decoding.loops.adapters import FILL_WIDTH
from mlx_commit.integrations.encoders import MaskedEncoder, encoder_family
from mlx_commit.integrations.hub.loading import (
    load_tokenizer,
    loading,
    model_folder,
    prepare_weights,
    read_weights,
    require_kind,
    tokenizer_folder,
    with_generation_settings,
)
from mlx_commit.integrations.request import Mode, Request, Run
from mlx_commit.integrations.text import TextModel, suppressed

MASK = "[MASK]"

_CONTINUATION_TOKENS = 16


@dataclass
class MaskedLM(TextModel):
    """A loaded masked model. In a text, `[MASK]` and the model's own mask token are holes."""

    @property
    def mask_id(self) -> int:
        return int(self.tokenizer.mask_token_id)

    @property
    def context_length(self) -> int:
        # RoBERTa's positions start after its padding id.
        skipped = self.config["pad_token_id"] + 1 if "roberta" in self.config["model_type"] else 0
        return int(self.config["max_position_embeddings"] - skipped)

    @functools.cached_property
    def special_ids(self) -> TokenIds:
        """The ids that are never filled in: special tokens, and those that stand for no text."""
        vocabulary = self.tokenizer.get_vocab()
        words = {i for token, i in vocabulary.items() if not re.fullmatch(r"\[unused\d+\]", token)}
        special = {i for i, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        return tuple(sorted(set(range(self.vocab_size)) - words | special))

    def model(self) -> MaskedModel:
        suppress_ids = self.suppress_ids

        def predict(token_ids: TokenIds, positions: tuple[int, ...]) -> mx.array:
            return suppressed(self.module(mx.array(token_ids), mx.array(positions)), suppress_ids)

        return predict

    def encode_holes(self, text: str) -> TokenIds:
        """The tokens of a text that has at least one hole and fits the model."""
        self._check_size(len(text))
        # Line ends of either kind give the same words.
        pieces = self._pieces(text.replace("\r\n", "\n"))
        if len(pieces) == 1:
            raise ValueError(f"the text has no mask; write {MASK} for each token to fill")
        token_ids = tuple(self.tokenizer.encode(self.tokenizer.mask_token.join(pieces)))
        if token_ids.count(self.mask_id) != len(pieces) - 1:
            raise ValueError("the tokenizer does not read each mask as one token")
        if len(token_ids) > self.context_length:
            raise ValueError(
                f"the text has {len(token_ids)} tokens and the model's context holds "
                f"{self.context_length}; shorten the text"
            )
        return token_ids

    def fill(
        self,
        text: str,
        *,
        commit: Commit | None = None,
        sampling: Sampling = GREEDY,
        width: int = FILL_WIDTH,
        model: MaskedModel | None = None,
    ) -> Decoding:
        """`decode_masks` on a text. `model` stands in for `self.model()`, to wrap or record it."""
        suppress_ids = (*self.special_ids, *sampling.suppress_ids)
        return decode_masks(
            model or self.model(),
            self.encode_holes(text),
            self.mask_id,
            commit=commit,
            sampling=dataclasses.replace(sampling, suppress_ids=suppress_ids),
            width=width,
        )

    def mode_for(self, request: Request) -> Mode:
        if request.mode in ("draft", "blocks"):
            kind = "causal" if request.mode == "draft" else "diffusion"
            raise ValueError(f"mode {request.mode} needs a {kind} model; use canvas for this one")
        return request.mode or "canvas"

    def start(self, request: Request, model: Any = None) -> Run:
        """The greedy mode fills one hole in each pass, from the left."""
        mode, text = self.mode_for(request), request.text
        decoding = self.fill(
            text if request.fills_holes else self._with_masks_after(request),
            commit=request.commit,
            sampling=request.sampling,
            width=1 if mode == "greedy" else request.width or FILL_WIDTH,
            model=model,
        )
        if request.fills_holes:
            return Run(mode, decoding)
        return Run(
            mode,
            decoding,
            continues=tuple(self.tokenizer.encode(text, add_special_tokens=False)),
            has_space=text[-1:].isspace(),
            warning="A masked model writes free text poorly; "
            "`mlx-commit fill` is what it is good at.",
        )

    def output_text(self, prompt: str, token_ids: Sequence[int]) -> str:
        return self.render(prompt, token_ids)

    def render(self, text: str, token_ids: Sequence[int]) -> str:
        """`text` with its first holes replaced by `token_ids`, and the rest just as it was."""
        filled, *pieces = self._pieces(text)
        run: list[int] = []  # adjacent holes are decoded together: they may share a character
        for hole, piece in enumerate(pieces):
            run += token_ids[hole : hole + 1]
            if not piece and hole + 1 < len(token_ids):
                continue
            filled += self._joined(filled[-1:], self.token_text(run))
            filled += piece if run else MASK + piece
            run = []
        return filled

    def _with_masks_after(self, request: Request) -> str:
        if request.system_prompt or request.extra_stops:
            raise ValueError("a masked model takes no system prompt and no extra stop token")
        if len(self._pieces(request.text)) > 1:
            raise ValueError("the prompt has masks of its own; use `mlx-commit fill` for those")
        prompt = self.encode(request.text, chat=False)
        holes = self.stopping(prompt, request.max_tokens or _CONTINUATION_TOKENS).max_tokens
        return request.text + MASK * holes

    def _joined(self, before: str, words: str) -> str:
        """`words` without their leading space, where the character before makes it needless."""
        tight = words.removeprefix(" ")
        if not before.strip():
            return tight
        # WordPiece reads "(a" and "( a" alike, so there the space is not the model's choice.
        encode = functools.partial(self.tokenizer.encode, add_special_tokens=False)
        return tight if encode(before + tight) == encode(before + words) else words

    def _pieces(self, text: str) -> list[str]:
        return text.replace(self.tokenizer.mask_token, MASK).split(MASK)


def masked_without_weights(name: str | Path, *, trust_remote_code: bool = False) -> MaskedLM:
    """A model that can check a text, but not fill it."""
    _, config = require_kind(name, "masked")
    encoder_family(config)
    folder = tokenizer_folder(name, trust_remote_code=trust_remote_code)
    tokenizer = load_tokenizer(name, trust_remote_code=trust_remote_code)
    lm = MaskedLM(None, tokenizer, with_generation_settings(config, folder, tokenizer))
    if lm.tokenizer.mask_token is None:
        raise ValueError(f"{name} names no mask token; is its tokenizer_config.json missing?")
    return lm


def load_masked(
    name: str | Path, *, trust_remote_code: bool = False, texts: Sequence[str] = ()
) -> MaskedLM:
    """Load ModernBERT, BERT, RoBERTa or XLM-RoBERTa from a hub name or a folder.

    Any of `texts` that could not be filled is refused before the weights are fetched.
    """
    lm = masked_without_weights(name, trust_remote_code=trust_remote_code)
    for text in texts:
        lm.encode_holes(text)
    folder = model_folder(name, trust_remote_code=trust_remote_code)
    with loading(name):
        lm.module = prepare_weights(MaskedEncoder(lm.config, read_weights(folder)))
    return lm

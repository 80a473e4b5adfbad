"""Models whose every answer is known, in the wrappers that real ones get."""

import math

import mlx.core as mx

from mlx_commit.evaluation.suites import Prompt
from mlx_commit.integrations.causal import CausalLM
from mlx_commit.integrations.masked import MaskedLM
from tests.evaluation.checkpoints import LLAMA, MASK_ID, word_tokenizer

VOCAB = LLAMA["vocab_size"]
STOP_ID = 1
CONFIG = {"model_type": "scripted", "vocab_size": VOCAB, "max_position_embeddings": 64}


def logits_for(token, probability):
    """`token` has `probability`, and one rival has the rest."""
    row = [-math.inf] * VOCAB
    row[token], row[VOCAB - 1] = math.log(probability), math.log(1 - probability)
    return row


class CountingOn:
    """Fills a hole with the token before it plus one. After another hole it guesses, wrongly."""

    def __init__(self):
        self.calls = []

    def __call__(self, token_ids, positions):
        text, holes = token_ids.tolist(), positions.tolist()
        self.calls.append((*text, None, *holes))
        before = [text[hole - 1] for hole in holes]
        return mx.array(
            [logits_for(90, 0.55) if t == MASK_ID else logits_for(t + 1, 0.93) for t in before]
        )


def counting_masked_lm():
    return MaskedLM(CountingOn(), word_tokenizer(), CONFIG)


def holes_prompt(start):
    """Eight holes. Only the last depends on another, so two passes fill them all rightly."""
    text = " ".join(f"<{start + 2 * i}> [MASK]" for i in range(7)) + " [MASK]"
    return Prompt(f"from-{start}", text)


class ScriptedCausalLM(CausalLM):
    """`module` maps a token to the next one's logits."""

    def model(self):
        return lambda token_ids, count: mx.array([self.module(t) for t in token_ids[-count:]])


def counting_causal_lm(last=20, exceptions=None):
    """Counts up to `last` and stops. `exceptions` has calls that replace some tokens' logits."""

    def module(token):
        if exceptions and token in exceptions:
            return exceptions[token]()
        return logits_for(token + 1 if token < last else STOP_ID, 0.9)

    return ScriptedCausalLM(module, word_tokenizer(), CONFIG)

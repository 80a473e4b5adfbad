"""Models small enough to reason about."""

import contextlib
import random
from unittest import mock

import llguidance
import mlx.core as mx

VOCAB = 16
MASK = VOCAB - 1
END = 10


def peaked(token_ids, confidence=0.999):
    """Logits that give each id that probability, and share the rest among all but the mask."""
    confidence = mx.array(confidence)[..., None]
    chosen = mx.arange(VOCAB) == mx.array(token_ids)[..., None]
    others = mx.where(mx.arange(VOCAB) == MASK, 0, (1 - confidence) / (VOCAB - 2))
    return mx.log(mx.where(chosen, confidence, others))


def noise(seed, scale):
    source = random.Random(str(seed))
    return [source.gauss(0, scale) for _ in range(VOCAB)]


def markov(seed, order=2, scale=4.0):
    """A causal model with random logits for each `order` last tokens, so that it loops."""

    def model(token_ids, count):
        ends = range(len(token_ids) - count + 1, len(token_ids) + 1)
        return mx.array([noise((seed, token_ids[:end][-order:]), scale) for end in ends])

    return model


def reciting(text):
    """A causal model that is sure of `text[i]` at position `i`."""
    return lambda token_ids, count: peaked(text[len(token_ids) - count + 1 : len(token_ids) + 1])


def chaotic(rows, state):
    """A canvas model whose logits hang on all of a row's input: context, canvas and state."""
    logits = mx.array(
        [[noise((row.context, row.canvas, i), 6.0) for i in range(len(row.canvas))] for row in rows]
    )
    logits = logits if state is None else logits + state
    return logits, logits / 2


def chaotic_blocks(rows):
    """A block model whose logits hang on a row's context and block."""
    most = max(len(row.positions) for row in rows)
    padded = [[*row.positions, *[-1] * (most - len(row.positions))] for row in rows]
    return mx.array(
        [
            [noise((row.context, row.block, i), 6.0) for i in positions]
            for row, positions in zip(rows, padded, strict=True)
        ]
    )


def digits(pattern):
    """A grammar for a regular expression. Ids below 10 are the digits, and `END` follows them."""
    return llguidance.LLMatcher(_DIGITS, llguidance.LLMatcher.grammar_from_regex(pattern))


class _Digits:
    eos_token_id, bos_token_id, special_token_ids = END, None, (END,)
    tokens = (*(b"%d" % digit for digit in range(10)), b"\xff<end>")

    def __call__(self, text):
        return [int(x) for x in (text.decode() if isinstance(text, bytes) else text)]


_DIGITS = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Digits()))


class Recorded:
    """A model that remembers its arguments."""

    def __init__(self, model):
        self.model = model
        self.calls = []

    def __call__(self, *arguments):
        self.calls.append(arguments)
        return self.model(*arguments)


@contextlib.contextmanager
def host_reads():
    """Collects the name of each call that makes the host wait for an array."""
    reads = []

    def counted(owner, name):
        original = getattr(owner, name)

        def call(*arguments, **keywords):
            reads.append(name)
            return original(*arguments, **keywords)

        return mock.patch.object(owner, name, call)

    with contextlib.ExitStack() as stack:
        for name in ("tolist", "item", "__bool__", "__int__", "__float__"):
            stack.enter_context(counted(mx.array, name))
        for name in ("eval", "synchronize"):
            stack.enter_context(counted(mx, name))
        yield reads

"""Random rounds of guessing and taking back, against each row read alone."""

import itertools
import random

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from mlx_commit.integrations.caches import Tentative
from tests.integrations.architectures import VOCAB_SIZE


class Counted(nn.Module):
    """A model that logs the width of each pass, and may have another cache."""

    def __init__(self, model, new_layer=None):
        super().__init__()
        self.model, self.new_layer = model, new_layer
        vars(self)["widths"] = []

    def make_cache(self):
        if self.new_layer is None:
            return make_prompt_cache(self.model)
        return [self.new_layer() for _ in self.model.layers]

    def __call__(self, inputs, cache):
        self.widths.append(inputs.shape[1])
        return self.model(inputs, cache=cache)


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCAB_SIZE - 1), k=length)


def prefilled(model, prompt):
    cache = make_prompt_cache(model)
    if prompt:
        model(mx.array([prompt]), cache=cache)
    return cache


def merged(caches):
    return [layers[0].merge(list(layers)) for layers in zip(*caches, strict=True)]


def assert_close(actual, expected):
    assert mx.allclose(actual, expected, atol=2e-4, rtol=2e-4), abs(actual - expected).max()


class Rows:
    """Texts in one cache, with the logits that each of their tokens must get."""

    def __init__(self, model, prompt_lengths, length, *, batched=True, stepwise=True):
        self.model, self._starts, self._batched = model, prompt_lengths, batched
        self.texts = [text(length, seed) for seed in range(len(prompt_lengths))]
        self.expected = [
            self._stepwise(ids, start) if stepwise else self._at_once(ids)
            for ids, start in zip(self.texts, prompt_lengths, strict=True)
        ]
        self.restart()

    def restart(self):
        self.places = list(self._starts)
        prompts = [ids[:place] for ids, place in zip(self.texts, self.places, strict=True)]
        caches = [prefilled(self.model, prompt) for prompt in prompts]
        self.cache = merged(caches) if self._batched else caches[0]

    def _at_once(self, token_ids):
        return self.model(mx.array([token_ids]), cache=make_prompt_cache(self.model))[0]

    def _stepwise(self, token_ids, start):
        cache = prefilled(self.model, token_ids[:start])
        steps = [self.model(mx.array([[x]]), cache=cache)[0] for x in token_ids[start:]]
        return mx.pad(mx.concatenate(steps), [(start, 0), (0, 0)])

    def guess(self, widths, counts):
        """Passes of these widths, in which each row is right for its count of tokens."""
        inputs = mx.array(
            [
                ids[place : place + count] + text(sum(widths) - count, seed=99 + place)
                for ids, place, count in zip(self.texts, self.places, counts, strict=True)
            ]
        )
        tentative, logits, fed = Tentative(self.model, self.cache), [], 0
        for width in widths:
            logits.append(tentative(inputs[:, fed : fed + width]))
            fed += width
        tentative.keep(counts)
        self._check(mx.concatenate(logits, axis=1), counts)

    def step(self):
        """One pass as the host makes it."""
        inputs = [[ids[place]] for ids, place in zip(self.texts, self.places, strict=True)]
        self._check(self.model(mx.array(inputs), cache=self.cache), [1] * len(inputs))

    def _check(self, logits, counts):
        for row, (place, count) in enumerate(zip(self.places, counts, strict=True)):
            assert_close(logits[row, :count], self.expected[row][place : place + count])
            self.places[row] += count


def scripted_drafter(token_ids, right_counts):
    """Drafts of four tokens, which follow `token_ids` for each of these counts in turn."""
    counts = itertools.cycle(right_counts)

    def draft(context):
        right, ahead = next(counts), token_ids[len(context) : len(context) + 4]
        return [*ahead[:right], *((x + 1) % VOCAB_SIZE for x in ahead[right:])]

    return draft

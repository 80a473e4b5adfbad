"""Tokens for each pass of SmolLM2 360M, with the 135M drafting. These are counts, not times."""

import dataclasses
import importlib
import itertools
import os
from functools import cache, partial
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm import sample_utils

from bench.together import Llama, StandIn, together
from mlx_commit.decoding import GREEDY, ModelDrafter, Stopping, decode_tokens
from mlx_commit.integrations.causal import CachedModel, load_causal
from tests.requirements import require_model

generate = importlib.import_module("mlx_lm.generate")  # The package has a function of that name.

DRAFTS = 6
PROMPTS = (
    "Write a story about a lighthouse keeper.",
    "Explain how a hash table works.",
    "Write a Python function that merges two sorted lists.",
    "Give me some advice for a first job interview.",
    "Why is the sky blue?",
    "Plan a weekend in Rome.",
)
ANSWERS = 3 * len(PROMPTS)
LONGEST_ANSWER = int(os.environ.get("BENCH_DRAFT_TOKENS", "80"))


class Answer(NamedTuple):
    prompt: list[int]
    passes: list[list[int]]  # the tokens of each

    @property
    def token_ids(self):
        return [token for kept in self.passes for token in kept]


@cache
def models():
    """The target and the drafter."""
    names = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
    return tuple(load_causal(require_model(name)) for name in names)


def through_decode_tokens(sampling, prompt, stopping, seed, target, drafter):
    """The tokens of each pass."""
    model = CachedModel(target, vocab_size=models()[0].vocab_size)
    drafter = drafter and ModelDrafter(CachedModel(drafter), DRAFTS)
    sampling = dataclasses.replace(sampling, seed=seed)
    for step in decode_tokens(model, prompt, stopping, sampling=sampling, drafter=drafter):
        yield step.token_ids


def through_mlx_lm(sampling, prompt, stopping, seed, target, drafter):
    """The same, under whatever patch is in force."""
    mx.random.seed(seed)
    options = {"num_draft_tokens": DRAFTS, "max_tokens": stopping.max_tokens}
    options["sampler"] = _host_sampler(sampling)
    steps = generate.speculative_generate_step(mx.array(prompt), target, drafter, **options)
    kept = []
    for token, _, is_draft in steps:
        kept.append(token)
        if token in stopping.stop_token_ids:
            break
        if not is_draft:
            yield kept
            kept = []
    if kept:
        yield kept


def _host_sampler(sampling):
    """For the distribution of `sampling`. By itself, mlx-lm cuts before the temperature."""
    if not sampling.top_p:
        return sample_utils.make_sampler(sampling.temperature)
    sampler = sample_utils.make_sampler(1.0, sampling.top_p)
    return lambda logprobs: sampler(nn.log_softmax(logprobs / sampling.temperature))


def answers(loop, sampling, suffix="", count=ANSWERS, longest=LONGEST_ANSWER):
    """What `loop` makes of the prompts, with a seed for each answer."""
    lm, _ = models()

    def answer(seed, prompt, *pair):
        return Answer(
            prompt, list(loop(sampling, prompt, lm.stopping(prompt, longest), seed, *pair))
        )

    prompts = itertools.cycle(list(lm.encode(text + suffix)) for text in PROMPTS)
    decodes = [partial(answer, seed, next(prompts)) for seed in range(count)]
    return together(decodes, *(Llama(each.module) for each in models()))


def replayed_by_mlx_lm(answers, sampling):
    """The passes in which unpatched mlx-lm writes the same texts, which must be the target's.

    It keeps a draft only if the target happens to draw the same token, and no later one after a
    miss. So a text, and one draw from the drafter at each of its places, settle every pass.
    """
    drafter, sampler, replays = Llama(models()[1].module), _host_sampler(sampling), []
    mx.random.seed(len(answers))  # No answer had this seed.
    for answer in answers:
        text = answer.prompt + answer.token_ids[:-1]
        (logits,) = drafter.logits([(text, 0, drafter.new_memory())])
        logits = mx.array(logits[len(answer.prompt) - 1 :])
        drafts = sampler(nn.log_softmax(logits))
        replays.append((answer, np.equal(drafts.tolist(), answer.token_ids)))
    return [Answer(answer.prompt, _passes(answer.token_ids, hits)) for answer, hits in replays]


def _passes(token_ids, hits):
    """mlx-lm's loop on two tokens: the target always writes 1, and the drafter where it hit."""

    def writing(script):
        logits = np.eye(2, dtype=np.float32)[np.pad(script, (0, DRAFTS)).astype(int)]
        return StandIn(lambda ids, start, _: logits[start : start + len(ids)])

    pair, rest = (writing(np.ones_like(hits)), writing(hits)), iter(token_ids)
    passes = through_mlx_lm(GREEDY, [1], Stopping(max_tokens=len(hits)), 0, *pair)
    return [[next(rest) for _ in kept] for kept in passes]


def tokens_a_pass(answers):
    return sum(len(x.token_ids) for x in answers) / sum(len(x.passes) for x in answers)


def gain(ours, theirs):
    """The ratio of tokens a pass on the same texts, and its standard error over the answers."""
    ours, theirs = (np.array([len(x.passes) for x in side]) for side in (ours, theirs))
    ratio = theirs.sum() / ours.sum()
    return ratio, (theirs - ratio * ours).std(ddof=1) / ours.mean() / len(ours) ** 0.5

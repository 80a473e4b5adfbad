"""The loops' speed targets: what they add to their ops, and to a model."""

import functools
import random

import mlx.core as mx
import pytest
from mlx_lm.models.cache import KVCache

from mlx_commit import CommitPolicy, CommitState, Threshold, commit_step, token_stats
from mlx_commit.benchmark.timing import median_seconds, peak_bytes
from mlx_commit.decoding import (
    Blocks,
    Canvas,
    PromptLookup,
    Stopping,
    decode_blocks,
    decode_canvas,
    decode_tokens,
)
from mlx_commit.integrations.causal import CachedModel
from mlx_commit.integrations.diffusion_gemma import DiffusionLM
from tests.integrations import tiny_models

pytestmark = [pytest.mark.target, pytest.mark.usefixtures("native")]

BATCH, WIDTH, VOCAB = 8, 256, 1024
PASSES, TOKENS = 64, 2048
PROMPTS = [(row,) for row in range(BATCH)]
ENDLESS = Stopping(10**9)
HEAD_VOCAB, HEAD_DIM = 262144, 2816


def next_pass(start, rows=1):
    """A call that takes one pass. It starts anew every so often, so that no decode grows long."""

    def passes():
        while True:
            decoding, committed = start(), 0
            while decoding.result.forward_passes < PASSES and committed < TOKENS:
                lengths = [next(decoding).length for _ in range(rows)]
                committed += lengths[0]
                yield lengths

    return functools.partial(next, passes())


def free_logits(sure):
    """Logits that are sure of their first `sure` positions."""
    scale = mx.where(mx.arange(WIDTH) < sure, 1e5, 1)[:, None]
    logits = mx.random.normal((BATCH, WIDTH, VOCAB), key=mx.random.key(0)) * scale
    mx.eval(logits)
    return logits


def ratio(step, ops):
    seconds = median_seconds({"step": step, "ops": ops}, seconds=0.5)
    return seconds["step"] / seconds["ops"]


@pytest.mark.parametrize("sure", [0, 16, WIDTH])
def test_a_canvas_step_against_its_ops(target, sure):
    logits, policy, state = free_logits(sure), CommitPolicy(), CommitState.initial(BATCH, WIDTH)

    def ops():
        return commit_step(token_stats(logits, temperature=0), state, policy)

    def floor():
        """The ops, and what the model's next call needs as ints: the proposal and fresh noise."""
        decision, _ = ops()
        decision.commit_token_ids.tolist()
        mx.random.randint(0, VOCAB, (BATCH, sure)).tolist()

    def start():
        return decode_canvas(lambda *_: (logits, None), PROMPTS, Canvas(WIDTH, VOCAB), ENDLESS)

    step = next_pass(start, BATCH)
    assert step() == ops()[0].commit_lengths.tolist() == [sure] * BATCH
    work = f"decode_canvas, {BATCH} x {WIDTH}, committing {sure} a row: a step over its floor"
    target(work, ratio(step, floor), at_most=1.5)


@pytest.mark.parametrize("loop", [decode_canvas, decode_blocks])
def test_a_step_under_a_rule_against_its_ops(target, loop):
    logits, rule = free_logits(16), Threshold()

    def ops():
        return rule(token_stats(logits, temperature=0))

    def start():
        if loop is decode_canvas:
            return loop(
                lambda *_: (logits, None), PROMPTS, Canvas(WIDTH, VOCAB), ENDLESS, commit=rule
            )
        return loop(lambda _: logits, PROMPTS, Blocks(WIDTH, VOCAB), ENDLESS, commit=rule)

    step = next_pass(start, BATCH)
    assert step() == ops().sum(axis=1).tolist()
    target(f"{loop.__name__}, {BATCH} x {WIDTH}, a rule: a step over its ops", ratio(step, ops))


class FreeModule:
    """An mlx-lm module that costs next to nothing, and goes round the vocabulary."""

    def __init__(self):
        self.table = mx.roll(mx.eye(VOCAB), 1, axis=1) * 20

    def make_cache(self):
        return [KVCache()]

    def __call__(self, token_ids, cache):
        cache[0].offset += token_ids.shape[1]
        return self.table[token_ids]


@pytest.mark.parametrize("drafts", ["hold", "fail"])
def test_a_drafted_pass_is_flat_in_the_context(target, drafts, monkeypatch):
    monkeypatch.setattr(KVCache, "state", ())

    def drafted_pass(length):
        source = random.Random(0)
        prompt = [i % VOCAB if drafts == "hold" else source.randrange(VOCAB) for i in range(length)]
        model = CachedModel(FreeModule())
        decoding = decode_tokens(model, prompt, Stopping(10**9), drafter=PromptLookup())
        first = next(decoding).token_ids
        assert first == tuple((prompt[-1] + 1 + i) % VOCAB for i in range(len(first)))
        return lambda: next(decoding).length

    # The lookup weighs up to 32 earlier copies of a token, which takes 32,000 of these to reach.
    # From there on, nothing in a pass may grow.
    seconds = median_seconds({length: drafted_pass(length) for length in (32_000, 320_000)})
    work = f"a pass with drafts that {drafts}"
    target(f"{work}, 32,000 tokens of context", seconds[32_000] * 1e3, at_most=0.5, unit=" ms")
    target(f"{work}, ten times that context", seconds[320_000] / seconds[32_000], at_most=1.2)


def test_a_diffusion_gemma_step_against_its_head(target):
    text_config = vars(tiny_models.diffusion_gemma().config.text_config)
    text_config |= {"vocab_size": HEAD_VOCAB // 32, "hidden_size": HEAD_DIM}
    module = tiny_models.diffusion_gemma(text_config=text_config, canvas_length=WIDTH)
    decoder = module.model.decoder
    # Rolled copies of a small table are as good as random rows, and far quicker to make.
    rows = decoder.embed_tokens.weight
    decoder.embed_tokens.weight = mx.concatenate([mx.roll(rows, i, axis=1) for i in range(32)])
    # With these signs the tied head does not echo its input, and the entropy is about 7 nats.
    decoder.norm.weight = 3 * mx.sign(mx.random.normal((HEAD_DIM,)))
    hidden = mx.random.normal((1, WIDTH, HEAD_DIM))
    mx.eval(hidden, module.parameters())
    lm = DiffusionLM(module, None, {}, "sparse")
    decoding = lm.decode_blocks([(5, 9)], Stopping(WIDTH))

    def step():
        next(decoding)
        mx.synchronize()

    step()
    calls = {"step": step, "head": lambda: decoder.embed_tokens.as_linear(hidden)}
    seconds = median_seconds(calls, seconds=2.5, warm_up=False)
    work = f"a DiffusionGemma step, sparse, {WIDTH} x {HEAD_DIM} x {HEAD_VOCAB}"
    target(f"{work}: time over the head's matmul", seconds["step"] / seconds["head"], at_most=1.2)
    target(f"{work}: peak memory over the logits", peak_bytes(step) / (4 * WIDTH * HEAD_VOCAB))

"""The loops' speed targets: what they add to their ops, and to a model."""

import functools
import random

import mlx.core as mx
import pytest

from bench.run import in_pure_mlx
from mlx_commit import CommitPolicy, CommitState, Threshold, commit_step, token_stats
from mlx_commit.decoding import (
    Blocks,
    Canvas,
    PromptLookup,
    Stopping,
    decode_blocks,
    decode_canvas,
    decode_masks,
    decode_tokens,
)

KVCache = pytest.importorskip("mlx_lm.models.cache").KVCache
CachedModel = pytest.importorskip("mlx_commit.integrations.causal").CachedModel

BATCH, WIDTH, VOCAB = 8, 256, 1024
PASSES, TOKENS = 64, 2048
PROMPTS = [(row,) for row in range(BATCH)]
ENDLESS = Stopping(10**9)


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


@pytest.mark.parametrize("sure", [0, 16, WIDTH])
def test_a_canvas_step_against_its_ops(run, sure):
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
    measured = run.ratio(step, floor, 0.5)
    run.judge("a decode_canvas step: time over its floor", measured, f"committing {sure} a row")


@pytest.mark.parametrize("loop", [decode_canvas, decode_blocks])
def test_a_step_under_a_rule_against_its_ops(run, loop):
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
    run.note(f"a {loop.__name__} step under a rule: time over its ops", run.ratio(step, ops, 0.5))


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
def test_a_drafted_pass_is_flat_in_the_context(run, drafts, monkeypatch):
    monkeypatch.setattr(KVCache, "state", ())

    def drafted_pass(length):
        source = random.Random(0)
        prompt = [i % VOCAB if drafts == "hold" else source.randrange(VOCAB) for i in range(length)]
        model = CachedModel(FreeModule())
        options = {"drafter": PromptLookup(), "pass_cost": lambda _: 1}
        decoding = decode_tokens(model, prompt, Stopping(10**9), **options)
        first = next(decoding).token_ids
        assert first == tuple((prompt[-1] + 1 + i) % VOCAB for i in range(len(first)))
        return lambda: next(decoding).length

    seconds = run.seconds({length: drafted_pass(length) for length in (32_000, 320_000)})
    case = f"drafts that {drafts}"
    run.note(f"a drafted pass at 32,000 tokens of context ({case})", seconds[32_000] * 1e3, " ms")
    growth = seconds[320_000] / seconds[32_000]
    run.judge("a drafted pass: time at 320,000 tokens of context over 32,000", growth, case)


PERIOD = 7
PROMPT, MASK = tuple(range(PERIOD)), PERIOD


class Counter:
    """Counts from 0 to 6 for ever, as each kind of model. It is sure of a few positions a pass."""

    def __init__(self, vocab, sure):
        self.sure = sure
        self.table = mx.eye(PERIOD, vocab, dtype=mx.bfloat16)
        mx.eval(self.table)

    def masked(self, _, positions):
        leads = mx.where(mx.arange(len(positions)) < self.sure, 40, 1).astype(mx.bfloat16)
        return self.table[mx.array(positions) % PERIOD] * leads[:, None]

    def causal(self, token_ids, count):
        return 40 * self.table[(mx.arange(count) + len(token_ids) - count + 1) % PERIOD]

    def canvas(self, rows, _):
        (row,) = rows
        return self.masked((), [len(row.context) + i for i in range(len(row.canvas))])[None], None

    def blocks(self, rows):
        (row,) = rows
        return self.masked((), [len(row.context) + i for i in row.positions])[None]


@pytest.mark.on(device="gpu")
def test_each_loop_against_pure_mlx(run):
    width, vocab = run.shape(256, 262144)
    model, count = Counter(vocab, max(width // 16, 2)), 2 * width
    stopping = Stopping(count)
    starts = {
        "decode_canvas": lambda: decode_canvas(
            model.canvas, [PROMPT], Canvas(width, vocab), stopping
        ),
        "decode_blocks": lambda: decode_blocks(
            model.blocks, [PROMPT], Blocks(width, mask_id=MASK), stopping
        ),
        "decode_masks": lambda: decode_masks(model.masked, PROMPT + (MASK,) * count, MASK),
        "decode_tokens": lambda: decode_tokens(model.causal, PROMPT, stopping),
        "decode_tokens with drafts": lambda: decode_tokens(
            model.causal, PROMPT, stopping, drafter=PromptLookup()
        ),
    }
    for name, start in starts.items():
        ours = functools.partial(lambda start: start().finish().result, start)
        pure = functools.partial(in_pure_mlx, ours)
        assert ours().token_ids == pure().token_ids == [i % PERIOD for i in range(count)]
        run.judge("our kernels: faster than pure MLX", 1 / run.ratio(ours, pure, 1), name)

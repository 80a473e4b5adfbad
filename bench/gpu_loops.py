"""A decode through each loop, on our kernels and on pure MLX, with a model that costs nothing."""

from functools import partial

import mlx.core as mx

from bench.gpu_ops import in_pure_mlx
from mlx_commit.benchmark.timing import median_seconds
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

PERIOD = 7
PROMPT = tuple(range(PERIOD))
MASK = PERIOD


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


def time_loops(run):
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
        title = f"{name}, {count} tokens of {vocab}"
        ours = partial(decoded, start)
        calls = {"ours": ours, "pure": partial(in_pure_mlx, ours)}
        results = {side: call() for side, call in calls.items()}
        expected = [position % PERIOD for position in range(count)]
        run.check(title, all(result.token_ids == expected for result in results.values()))
        seconds = median_seconds(calls, run.seconds, warm_up=False)
        run.report(f"{title}: ms a pass", 1e3 * seconds["ours"] / results["ours"].forward_passes)
        speedup = seconds["pure"] / seconds["ours"]
        run.report(f"{title}: faster than the pure-MLX backend", speedup, at_least=1)


def decoded(start):
    return start().finish().result

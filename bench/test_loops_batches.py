"""What a batch of requests costs: in `BatchSampler`, and in the loops that use it."""

import gc
import io
import random
import re
import tracemalloc
from dataclasses import replace

import mlx.core as mx
import pytest

from bench.metal_path import build_seconds
from mlx_commit import Threshold
from mlx_commit.decoding import (
    BatchSampler,
    Blocks,
    Canvas,
    Sampling,
    Stopping,
    decode_blocks,
    decode_canvas,
)

VOCAB = 151936
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.1}
EVERY_OPTION = PENALTIES | {
    "min_p": 0.01,
    "softcap": 30.0,
    "suppress_ids": (1, 2),
    "logit_bias": {3: 1.0},
    "top_logprobs": 5,
}
# Views, and the marks of a kernel's rules. `Contiguous` copies no operand that is so already.
NO_LAUNCH = {"Broadcast", "Contiguous", "CustomTransforms", "ExpandDims", "Slice"}
SMALL_VOCAB, WIDTH = 64, 16
SHAPES = {decode_canvas: Canvas, decode_blocks: Blocks}
both_loops = pytest.mark.parametrize("loop", SHAPES)


def filters(row):
    return 0.6 + row / 100, 20 + row, 0.9 + row / 1000


def under_way(rows, written=0, first_has_top_k=True, **options):
    """A sampler whose rows each have their own filters, and its logits."""
    sampler, source = BatchSampler(), random.Random(0)
    logits = (3 * mx.random.normal((rows, VOCAB), key=mx.random.key(0))).astype(mx.bfloat16)
    for row in range(rows):
        sampling = Sampling(*filters(row), seed=row, **options)
        sampler.add(sampling if row or first_has_top_k else replace(sampling, top_k=None), (4, 5))
        # Words recur about as they do in prose, where the nth commonest has a share of 1 / n.
        sampler.append(row, [int(VOCAB ** source.random()) * 7919 % VOCAB for _ in range(written)])
    for _ in range(2):
        mx.eval(sampler(logits))
    return sampler, logits


def launches(rows, first_has_top_k):
    """Those that one more step adds to the graph: our kernels, and MLX's work on the history."""

    def count(steps):
        sampler, logits = under_way(rows, first_has_top_k=first_has_top_k, **EVERY_OPTION)
        dot = io.StringIO()

        def draw():
            mx.export_to_dot(dot, [sampler(logits) for _ in range(steps)])

        build_seconds({"graph": draw}, rounds=1, turns=1)
        primitives = re.findall(r'label ="(\w+)", shape=rectangle', dot.getvalue())
        assert "CustomKernel" in primitives
        return sum(name not in NO_LAUNCH for name in primitives)

    return count(3) - count(2)


@pytest.mark.parametrize("has_top_k", [True, False])
def test_launches(run, has_top_k):
    counts = [launches(rows, has_top_k) for rows in (1, 8, 64)]
    work = "launches in a BatchSampler step with every option"
    case = "top_k in every row" if has_top_k else "top_p without top_k in one row"
    run.judge(work, max(counts), case)
    run.judge(
        f"{work}: the most over the fewest", max(counts) / min(counts), f"1, 8 and 64 rows, {case}"
    )


def test_pythons_time_on_the_metal_path(run):
    make_sampler = pytest.importorskip("mlx_lm.sample_utils").make_sampler
    hosts = [
        make_sampler(temp, top_p, top_k=top_k) for temp, top_k, top_p in map(filters, range(8))
    ]
    (plain, logits), (full, _) = under_way(8), under_way(8, **EVERY_OPTION)
    seconds = build_seconds(
        {
            "host": lambda: mx.concatenate([f(logits[i : i + 1]) for i, f in enumerate(hosts)]),
            "their filters": lambda: plain(logits),
            "every option": lambda: full(logits),
        },
        rounds=20,
    )
    for name in ("their filters", "every option"):
        work = "building a BatchSampler step: time over mlx-lm's 8 samplers"
        run.judge(work, seconds[name] / seconds["host"], name)


def test_a_long_history(run):
    def step(written):
        sampler, logits = under_way(8, written, **PENALTIES)
        return lambda: sampler(logits)

    # Each step adds a token, so the sides start afresh before they have grown much.
    rounds = [run.seconds({n: step(n) for n in (100, 8000)}, 0.03) for _ in range(5)]
    ratios = sorted(seconds[8000] / seconds[100] for seconds in rounds)
    work = "a BatchSampler step with penalties: time at 8,000 tokens over 100"
    run.judge(work, ratios[2])
    building = build_seconds({n: step(n) for n in (100, 8000)}, rounds=5, turns=5)
    run.judge(f"building {work}", building[8000] / building[100])


def test_a_row_with_a_long_bias_slows_no_other(run):
    rows, vocab = 64, 49152
    logits = 3 * mx.random.normal((rows, vocab), key=mx.random.key(0))

    def one_leaves_and_one_joins(first):
        sampler = BatchSampler()
        for sampling in (first, *(Sampling(0.8, seed=row) for row in range(rows - 1))):
            sampler.add(sampling)

        def step():
            sampler.remove(sampler.rows[1])
            sampler.add(Sampling(0.8, seed=0))
            return sampler(logits)

        return step

    biased = Sampling(0.8, logit_bias=dict.fromkeys(range(49_000), -1.0))
    steps = one_leaves_and_one_joins(biased), one_leaves_and_one_joins(Sampling(0.8))
    work = "a BatchSampler step beside a bias of 49,000 entries: time over one without"
    run.judge(work, run.ratio(*steps))


def free(loop, rows, stopping, reads_views=False, **settings):
    """A decode whose model costs nothing, and is sure of every position."""
    logits = 1e5 * mx.random.normal((rows or 1, WIDTH, SMALL_VOCAB), key=mx.random.key(0))
    mx.eval(logits)

    def model(_, *state):
        return (logits, None) if state else logits

    model.reads_views = reads_views
    return loop(model, [(1,)] * rows, SHAPES[loop](WIDTH, SMALL_VOCAB), stopping, **settings)


@both_loops
def test_rows_with_their_own_thresholds(run, loop):
    def one_pass(commit):
        decoding = free(loop, 1024, Stopping(10**9), commit=commit)
        return lambda: sum(next(decoding).length for _ in range(1024))

    own = [Threshold(0.5 + row / 4096) for row in range(1024)]
    calls = {"own": one_pass(own), "shared": one_pass(own[0])}
    assert calls["own"]() == calls["shared"]() == 1024 * WIDTH
    seconds = run.seconds(calls)
    work = "1,024 rows with their own thresholds: time over one rule"
    run.judge(work, seconds["own"] / seconds["shared"], loop.__name__)


def growth(run, work, size):
    size //= 100 if run.is_dry else 1
    seconds = run.seconds({n: lambda n=n: work(n) for n in (size, 10 * size)}, warm_up=False)
    return seconds[10 * size] / seconds[size]


def test_ten_times_the_requests(run):
    def come_and_go(count):
        decoding = free(decode_blocks, 0, Stopping())
        for _ in range(count):
            decoding.cancel(decoding.admit((1,)))
        assert len(decoding.finish().results) == count

    run.judge(
        "ten times the size: time", growth(run, come_and_go, 1000), "10,000 admits and cancels"
    )


@both_loops
def test_ten_times_the_text(run, loop):
    def write(reads_views):
        def work(count):
            decoding = free(loop, 1, Stopping(count), reads_views, commit=Threshold())
            assert len(decoding.finish().result.token_ids) == count

        return growth(run, work, 12_800)

    case = f"{loop.__name__}, 128,000 tokens"
    run.judge("ten times the size: time", write(reads_views=True), case)
    run.judge("ten times the size: time", write(reads_views=False), f"{case} as tuples")


def test_memory_after_release(run):
    decoding = free(decode_blocks, 0, Stopping(64), sampling=Sampling(1.0, **PENALTIES))

    def held_after(requests):
        for _ in range(requests):
            row = decoding.admit(range(1000))
            assert len(decoding.finish().release(row).token_ids) == 64
        gc.collect()
        return tracemalloc.get_traced_memory()[0] + mx.get_active_memory()

    tracemalloc.start()
    before, after = held_after(20), held_after(200)
    tracemalloc.stop()
    kept = max(after - before, 0) // 200
    run.judge("memory kept for a released request", kept)

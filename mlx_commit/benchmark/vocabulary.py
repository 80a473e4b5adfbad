"""The workloads that involve an embedding table."""

import mlx.core as mx

import mlx_commit as mc
from mlx_commit.benchmark import baseline, inputs
from mlx_commit.benchmark.workloads import Workload

RESOLUTION = 4096
# Normal logits of this spread have an entropy of about 7 nats, over 262144 tokens.
UNSURE_SPREAD = 3.45
_DISTINCT_ROWS = 1021


def table(vocab: int, dim: int, dtype: mx.Dtype = mx.float32) -> mx.array:
    """Rows of about unit length."""
    block = mx.random.normal((_DISTINCT_ROWS, dim), key=mx.random.key(2)) / dim**0.5
    return inputs.repeated(block.astype(dtype), vocab)


def independent_logits(rows: int, vocab: int, sure: bool, dtype: mx.Dtype = mx.float32) -> mx.array:
    """`[1, rows, vocab]`, where no two positions favour the same tokens but by chance."""
    step = 1009
    noise = UNSURE_SPREAD * mx.random.normal((vocab + rows * step,), key=mx.random.key(3))
    if sure:
        noise = mx.where(mx.arange(len(noise)) % vocab == vocab - 1, 30, noise)
    result = mx.contiguous(mx.as_strided(noise.astype(dtype), (1, rows, vocab), (0, step, 1)))
    mx.eval(result)
    return result


def embedding(rows: int, vocab: int, dim: int, *, sure: bool = False) -> Workload:
    """The sparse form, against the dense product that it stands in for."""
    return Workload(
        f"expected_embedding, sparse, {dim} wide, {'sure' if sure else 'unsure'}",
        (rows, vocab),
        lambda: (independent_logits(rows, vocab, sure), table(vocab, dim)),
        lambda data: mc.expected_embedding(*data, resolution=RESOLUTION),
        lambda data: mx.softmax(data[0], axis=-1) @ data[1],
        tolerance=1e-2,
        sampling_error=5 / (RESOLUTION * dim) ** 0.5,  # five standard deviations, at most
    )


def head(rows: int, vocab: int, dim: int) -> Workload:
    def make_input() -> tuple[mx.array, mx.array, mx.array]:
        hidden = UNSURE_SPREAD * mx.random.normal((1, rows, dim), key=mx.random.key(4))
        mx.eval(hidden)
        return hidden, table(vocab, dim), mx.random.key(0)

    def floats(stats: mc.TokenStats) -> list[mx.array]:
        """The table repeats its rows, so rounding decides which copy is the greedy token."""
        return [stats.sampled_confidence, stats.greedy_confidence, stats.entropy]

    return Workload(
        f"head_stats, {dim} wide",
        (rows, vocab),
        make_input,
        lambda data: floats(mc.head_stats(data[0], data[1], key=data[2])),
        lambda data: floats(baseline.token_stats(data[0] @ data[1].T, data[2])),
        tolerance=1e-2,
        random_outputs=1,
    )

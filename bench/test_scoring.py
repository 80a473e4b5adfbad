"""The targets of scoring and training: a loss and its gradients, by our ops and by plain MLX."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn

from mlx_commit import head_logprobs, head_stats, token_logprobs, token_stats
from mlx_commit.benchmark.timing import peak_bytes

VOCAB = 131072


def normal(shape, dtype, scale=1.0):
    """Evaluated. Its rows repeat, since drawing them all would take longer than the benchmark."""
    rows = scale * mx.random.normal((64, shape[1]), key=mx.random.key(shape[0]))
    x = mx.contiguous(mx.tile(rows.astype(dtype), (-(-shape[0] // 64), 1))[: shape[0]])
    mx.eval(x)
    return x


def labels(positions, vocab):
    ids = mx.random.randint(0, vocab, (positions,), key=mx.random.key(0))
    mx.eval(ids)
    return ids


def losses_of_logits(logits, cross_entropy=nn.losses.cross_entropy):
    ids = labels(*logits.shape)
    ours = mx.value_and_grad(lambda x: -token_logprobs(x, ids).sum())
    plain = mx.compile(mx.value_and_grad(lambda x: cross_entropy(x, ids).sum()))
    return partial(ours, logits), partial(plain, logits)


def losses_of_head(hidden, weight):
    ids = labels(len(hidden), len(weight))
    ours = mx.value_and_grad(lambda x, w: -head_logprobs(x, w, ids).sum(), (0, 1))
    plain = mx.value_and_grad(lambda x, w: nn.losses.cross_entropy(x @ w.T, ids).sum(), (0, 1))
    return partial(ours, hidden, weight), partial(plain, hidden, weight)


def three_matmuls(hidden, weight):
    """The logits, and the two products of their gradient."""
    logits = hidden @ weight.T
    return logits @ weight, hidden.T @ logits


def agree(found, expected, tolerance):
    """Whether a loss and its gradients are the same, to this share of each one's size."""

    def floats(loss, gradients):
        parts = gradients if isinstance(gradients, tuple) else (gradients,)
        return [x.astype(mx.float32) for x in (loss, *parts)]

    pairs = zip(floats(*found), floats(*expected), strict=True)
    return all(mx.abs(x - y).max() <= tolerance * mx.abs(y).max() for x, y in pairs)


LOSS = "token_logprobs and its gradient"
HEAD = "head_logprobs and its gradients"


@pytest.mark.on(device="cpu")
@pytest.mark.parametrize("kind", ["float32", "bfloat16"])
def test_token_logprobs(run, kind):
    logits = normal(run.shape(64, VOCAB), getattr(mx, kind), 3)
    ours, plain = losses_of_logits(logits)
    # On a CPU, plain MLX adds up in the logits' type, which is no answer to check against.
    assert agree(ours(), losses_of_logits(logits.astype(mx.float32))[1](), 2**-8)
    run.judge(f"{LOSS}: memory over the logits", peak_bytes(ours) / logits.nbytes, kind)

    copy = np.asarray(logits.view(mx.uint8)).copy  # NumPy's is faster than MLX's own.
    seconds = run.seconds({"ours": ours, "plain": plain, "copy": copy})
    speedup = seconds["plain"] / seconds["ours"]
    run.judge(f"{LOSS}: faster than compiled cross_entropy", speedup, kind)
    run.judge(f"{LOSS}: time over one copy", seconds["ours"] / seconds["copy"], kind)


@pytest.mark.on(device="gpu")
def test_token_logprobs_against_the_fused_loss(run):
    logits = normal(run.shape(2048, VOCAB), mx.float32 if run.is_dry else mx.bfloat16, 3)
    ours, fused = losses_of_logits(logits, mx.fast.cross_entropy)
    assert agree(ours(), fused(), 2**-6)
    run.judge(f"{LOSS}: memory over the logits", peak_bytes(ours) / logits.nbytes)
    run.judge(f"{LOSS}: time over mx.fast.cross_entropy", run.ratio(ours, fused))


def test_memory_of_the_head(run):
    weight = normal((run.shape(1, VOCAB)[1], 16), mx.float32)
    (long, _), (short, plain) = (
        losses_of_head(normal((positions, 16), mx.float32), weight) for positions in (4096, 512)
    )
    answers = {}
    peaks = {
        call: peak_bytes(lambda call=call: answers.setdefault(call, call()))
        for call in (long, short, plain)
    }
    assert agree(answers[short], answers[plain], 1e-3)
    # Plain MLX's grows with the positions, and at 4096 it takes 8 GB and half a minute.
    saving = 8 * peaks[plain] / peaks[long]
    run.judge(f"{HEAD}, 4096 positions: less memory than plain MLX", saving, "8 times its 512")
    run.judge(f"{HEAD}, 4096 positions: memory over 512 positions'", peaks[long] / peaks[short])


def test_memory_of_an_entropy_bonus(run):
    weight = normal((run.shape(1, 32768)[1], 16), mx.float32)
    long, short = (normal((positions, 16), mx.float32) for positions in (2048, 512))
    ours = mx.value_and_grad(lambda *x: head_stats(*x).entropy.sum(), (0, 1))
    whole = mx.value_and_grad(lambda x, w: token_stats(x @ w.T).entropy.sum(), (0, 1))
    assert agree(ours(short, weight), whole(short, weight), 1e-3)
    peaks = [peak_bytes(partial(ours, hidden, weight)) for hidden in (long, short)]
    run.note("the gradient of head_stats' entropy, 2048 x 32768: memory", peaks[0] / 1e6, " MB")
    name = "the gradient of head_stats' entropy, 2048 positions: memory over 512's"
    run.judge(name, peaks[0] / peaks[1])


def test_time_of_the_head(run):
    positions, vocab = run.shape(1024, 8192)
    hidden, weight = normal((positions, 2048), mx.float32), normal((vocab, 2048), mx.float32, 0.05)
    ours, plain = losses_of_head(hidden, weight)
    assert agree(ours(), plain(), 1e-3)
    measured = run.ratio(ours, partial(three_matmuls, hidden, weight), 1.5)
    run.judge(f"{HEAD}: time over three matmuls", measured)

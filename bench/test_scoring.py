"""The targets of scoring and training: a loss and its gradients, by our ops and by plain MLX."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn

from mlx_commit import active_backend, head_logprobs, token_logprobs
from mlx_commit.benchmark.timing import median_seconds, on_backend, peak_bytes

pytestmark = pytest.mark.target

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


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=["float32", "bfloat16"])
def test_token_logprobs(request, native, target, dtype):
    logits = normal((64, VOCAB), dtype, 3)
    ours, plain = losses_of_logits(logits)
    # On a CPU, plain MLX adds up in the logits' type, which is no answer to check against.
    assert agree(ours(), losses_of_logits(logits.astype(mx.float32))[1](), 2**-8)
    name = f"token_logprobs and its gradient, 64 x {VOCAB} {request.node.callspec.id}"
    target(f"{name}: peak memory over the logits", peak_bytes(ours) / logits.nbytes, at_most=1.1)

    copy = np.asarray(logits.view(mx.uint8)).copy  # NumPy's is faster than MLX's own.
    seconds = median_seconds({"ours": ours, "plain": plain, "copy": copy})
    speedup = seconds["plain"] / seconds["ours"]
    target(f"{name}: faster than compiled cross_entropy", speedup, at_least=10)
    target(f"{name}: time over one copy", seconds["ours"] / seconds["copy"], at_most=3)


def test_token_logprobs_on_a_gpu(target):
    if not mx.is_available(mx.Device(mx.gpu)):
        pytest.skip("MLX's cross entropy is fused only on a GPU")
    with on_backend(active_backend(mx.gpu)):
        logits = normal((2048, VOCAB), mx.bfloat16, 3)
        ours, fused = losses_of_logits(logits, mx.fast.cross_entropy)
        assert agree(ours(), fused(), 2**-6)
        seconds, peak = median_seconds({"ours": ours, "fused": fused}), peak_bytes(ours)
    name = f"token_logprobs and its gradient, 2048 x {VOCAB} bfloat16"
    target(f"{name}: peak memory over the logits", peak / logits.nbytes, at_most=1.1)
    slowdown = seconds["ours"] / seconds["fused"]
    target(f"{name}: time over mx.fast.cross_entropy", slowdown, at_most=1.2)


def test_memory_of_the_head(native, target):
    weight = normal((VOCAB, 16), mx.float32)
    (long, _), (short, plain) = (
        losses_of_head(normal((positions, 16), mx.float32), weight) for positions in (4096, 512)
    )
    answers = {}
    peaks = {
        call: peak_bytes(lambda call=call: answers.setdefault(call, call()))
        for call in (long, short, plain)
    }
    assert agree(answers[short], answers[plain], 1e-3)
    name = f"head_logprobs and its gradients, 4096 x 16 x {VOCAB}: peak memory"
    # Plain MLX's grows with the positions, and at 4096 it takes 8 GB and half a minute.
    saving = 8 * peaks[plain] / peaks[long]
    target(f"{name}, less than 8 times plain MLX's at 512", saving, at_least=8)
    target(f"{name} over 512 positions'", peaks[long] / peaks[short], at_most=1.25)


def test_time_of_the_head(native, target):
    hidden, weight = normal((1024, 2048), mx.float32), normal((8192, 2048), mx.float32, 0.05)
    ours, plain = losses_of_head(hidden, weight)
    assert agree(ours(), plain(), 1e-3)
    calls = {"ours": ours, "matmuls": partial(three_matmuls, hidden, weight)}
    seconds = median_seconds(calls, 1.5, warm_up=False)
    name = "head_logprobs and its gradients, 1024 x 2048 x 8192: time over three matmuls"
    target(name, seconds["ours"] / seconds["matmuls"], at_most=1.4)

"""Every op on every available backend, beside the op-by-op baseline, eager and compiled."""

from contextlib import nullcontext
from math import prod

import mlx.core as mx
import pytest

from bench.more_workloads import CANVAS_OPS, on_canvas
from bench.run import checked_calls
from mlx_commit import available_backends
from mlx_commit.benchmark import vocabulary
from mlx_commit.benchmark.timing import on_backend
from mlx_commit.benchmark.workloads import FILTERS, on_logits

BASELINES = ("eager", "compiled")
NEMOTRON, LLADA2, GEMMA = 131072, 157184, 262144

# One sequence, a served batch, and enough work to hide the launch.
CANVASES = [(1, 256), (64, 256), (256, 1024)]


def cases(workloads, unfused_limit):
    """MLX's own CPU ops take seconds on large logits, so there they stop at `unfused_limit`."""
    for workload in workloads:
        too_large = mx.default_device() == mx.cpu and prod(workload.shape) > unfused_limit
        for contender in (*available_backends(), *BASELINES):
            if not (too_large and contender in ("fallback", *BASELINES)):
                yield pytest.param(workload, contender, id=f"{workload}-{contender}")


CASES = [
    *cases([on_canvas(op, *shape) for op in CANVAS_OPS for shape in CANVASES], 256 * 1024),
    *cases([on_canvas("commit_step", *shape) for shape in [(1, 32), (8, 32), (1, 4096)]], 4096),
    *cases(
        [
            *(on_logits("token_stats", 32, vocab) for vocab in (NEMOTRON, LLADA2, GEMMA)),
            *(on_logits("token_stats", rows, GEMMA) for rows in (1, 256)),
            *(on_logits("token_stats", rows, GEMMA, "softcap") for rows in (32, 256)),
            *(on_logits("token_stats", rows, GEMMA, dtype=mx.float32) for rows in (32, 256)),
            on_logits("token_stats", 32, GEMMA, dtype=mx.float16),
            *(on_logits("token_probabilities", rows, GEMMA) for rows in (32, 256)),
            *(on_logits(op, 32, GEMMA) for op in ("top_tokens", "token_logprobs")),
            on_logits("token_stats", 32, GEMMA, "request"),
            vocabulary.embedding(32, GEMMA, 256),
            vocabulary.head(512, 16384, 256),
            *(on_logits("top_two_margin", 32, vocab) for vocab in (LLADA2, GEMMA)),
        ],
        32 * GEMMA,
    ),
    *cases(
        [
            on_logits("token_stats", rows, GEMMA, name, flat=flat)
            for name in FILTERS
            for rows, flat in [(1, False), (32, False), (32, True)]
        ],
        GEMMA,
    ),
]


@pytest.mark.parametrize(("workload", "contender"), CASES)
def test_op(timed, workload, contender):
    name = contender if contender in BASELINES else "ours"
    with on_backend(contender) if name == "ours" else nullcontext():
        timed(checked_calls(workload, name)[name], group=str(workload))

"""Run in an installed environment: uses the core ops on the CPU, and prints which path served."""

import io
import math
from unittest import mock

import mlx.core as mx

import mlx_commit
from mlx_commit.backends import fallback

mx.set_default_device(mx.cpu)
LOGITS = mx.array([[[20, 0, 0], [0, 20, 0], [0, 0, 0]]], mx.bfloat16)
POLICY = mlx_commit.CommitPolicy()


def step(logits):
    stats = mlx_commit.token_stats(logits, key=mx.random.key(0))
    decision, _ = mlx_commit.commit_step(stats, mlx_commit.CommitState.initial(1, 3), POLICY)
    return decision.commit_lengths, stats.entropy


with mock.patch.object(fallback, "launch", wraps=fallback.launch) as pure_mlx:
    graph = io.StringIO()
    mx.export_to_dot(graph, *step(LOGITS))
path = "fallback" if pure_mlx.called else "lazy" if "commit_step" in graph.getvalue() else "eager"

mapped = [output[0] for output in mx.vmap(step)(LOGITS[None])]
for lengths, entropy in (step(LOGITS), mx.compile(step)(LOGITS), mapped):
    assert lengths.tolist() == [2]
    assert abs(entropy[0, 2].item() - math.log(3)) < 2e-4

# With no excess entropy the confidence is p ** 2.
slope = mx.grad(lambda p: mlx_commit.fused_commit_confidence(p, mx.zeros(1)).sum())(mx.array([0.4]))
assert abs(slope.item() - 0.8) < 1e-4

print(path)

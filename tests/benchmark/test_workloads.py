import dataclasses

import mlx.core as mx
import pytest

from bench.more_workloads import CANVAS_OPS, on_canvas
from mlx_commit.benchmark import inputs, vocabulary
from mlx_commit.benchmark.workloads import (
    FILTERS,
    GRAMMARS,
    LOGIT_OPS,
    on_logits,
)

WORKLOADS = [
    *(on_canvas(op, 16, 64) for op in CANVAS_OPS),
    *(on_logits(op, 3, 1000, variant) for op in LOGIT_OPS for variant in ("", "softcap")),
    *(on_logits("token_stats", 3, 1000, name, flat=flat) for name in FILTERS for flat in (0, 1)),
    on_logits("token_stats", 9, 1000, dtype=mx.float32),
    *(on_logits("token_stats", 3, 32768, name, flat=True) for name in GRAMMARS),
    *(vocabulary.embedding(3, 20000, 8, sure=sure) for sure in (False, True)),
    vocabulary.head(300, 1100, 8),
]


@pytest.mark.parametrize("workload", WORKLOADS, ids=str)
def test_the_baseline_does_the_same_work(workload):
    data = workload.make_input()
    assert workload.agree(workload.ours(data), workload.plain(data))


@pytest.mark.parametrize("variant", ["softcap", *FILTERS])
def test_ignoring_an_option_would_be_noticed(variant):
    workload, plain = (on_logits("token_stats", 8, 1000, name, flat=True) for name in (variant, ""))
    logits, key = workload.make_input()
    logits[..., 0] = 6  # a suppressed id
    assert not workload.agree(plain.ours((logits, key)), workload.plain((logits, key)))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda answer: answer._replace(reasons=answer.reasons + 1),
        lambda answer: answer._replace(commit_lengths=answer.commit_lengths[None]),
        lambda answer: (),
    ],
)
def test_a_wrong_answer_is_noticed(spoil):
    workload = on_canvas("commit_step", 2, 8)
    answer = workload.plain(workload.make_input())
    assert not workload.agree(spoil(answer), answer)


def test_floats_are_compared_within_the_tolerance():
    workload = dataclasses.replace(on_canvas("commit_step", 1, 1), tolerance=1e-3)
    assert workload.agree(mx.array([0.5004]), mx.array([0.5]))
    assert not workload.agree(mx.array([0.503]), mx.array([0.5]))
    assert not workload.agree(mx.array([mx.nan]), mx.array([0.5]))


def test_the_canvas_reaches_every_kind_of_decision():
    workload = on_canvas("commit_step", 8, 256)
    decision = workload.plain(workload.make_input())
    assert set(decision.reasons.tolist()) == {0, 1, 2, 3}
    assert decision.commit_lengths[0].item() > 8


def test_logits_are_peaked_unless_flat():
    peaked, flat = (mx.softmax(inputs.logits(10, 32000, mx.float32, f), axis=-1) for f in (0, 1))
    assert peaked.shape == flat.shape == (1, 10, 32000)
    assert peaked.max(axis=-1).min().item() > 0.1
    assert flat.max().item() < 0.01

"""Settings by row: a mixed batch against one whose rows all have its costliest setting."""

import dataclasses
from functools import partial

import mlx.core as mx
import pytest

from mlx_commit import EntropyBound, commit_step, token_stats
from mlx_commit.benchmark import inputs
from mlx_commit.benchmark.workloads import arrays_in

REQUESTS = [
    {"temperature": 0.0},
    {"temperature": 0.7, "top_k": 50},
    {"top_p": 0.95},
    {"min_p": 0.05},
    {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.02},
    {"repetition_penalty": 1.3},
    {"temperature": 1.2, "top_p": 0.9, "repetition_penalty": 1.1},
    {},
]
OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


def compare(run, name, mixed, uniform):
    """`uniform` has a call for each setting. The rows of the mixed batch take them in turn."""
    for first, call in enumerate(uniform):
        for ours, alone in zip(arrays_in(mixed()), arrays_in(call()), strict=True):
            assert mx.allclose(ours[first :: len(uniform)], alone[first :: len(uniform)], atol=1e-6)
    seconds = run.seconds({"mixed": mixed, **dict(enumerate(uniform))})
    ratio = seconds.pop("mixed") / max(seconds.values())
    run.judge("mixed rows: time over the costliest setting", ratio, name)


@pytest.mark.parametrize(("batch", "flat"), [(8, False), (32, True)])
def test_sampling(run, batch, flat):
    batch, vocab = run.shape(batch, 262144)
    logits, keys = (
        inputs.logits(batch, vocab, flat=flat)[0],
        mx.random.split(mx.random.key(0), batch),
    )
    by_row = {
        name: mx.array([request.get(name, off) for request in REQUESTS] * (batch // 8))
        for name, off in OFF.items()
    }
    stats = partial(token_stats, logits, key=keys, recent_ids=range(9, 999, 50))
    name = f"token_stats, {'flat, ' * flat}{batch} x {vocab}"
    compare(run, name, partial(stats, **by_row), [partial(stats, **x) for x in REQUESTS])


@pytest.mark.parametrize("batch", [8, 64])
def test_policies(run, batch):
    given = inputs.canvas(batch, 256)
    changes = [{}, {"failure_budget": 0.5}, {"top_k": 40, "min_p": 0.05}, {"confidence_power": 1.5}]
    policies = [dataclasses.replace(inputs.POLICY, **change) for change in changes]
    step = partial(commit_step, given.stats, given.state)
    mixed = partial(step, policies * (batch // 4))
    compare(run, f"commit_step, {batch} x 256", mixed, [partial(step, x) for x in policies])


def test_rules(run):
    proposal, bounds = inputs.canvas(8, 256).proposal, [0.1, 0.5, 2.0, 8.0]
    mixed = partial(EntropyBound(mx.array(bounds * 2)), proposal)
    uniform = [partial(EntropyBound(bound), proposal) for bound in bounds]
    compare(run, "EntropyBound, 8 x 256", mixed, uniform)

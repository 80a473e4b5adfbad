"""The draw that stands in for the hosts' samplers, with no host."""

import random

import mlx.core as mx
import numpy as np
import pytest

from mlx_commit import use_backend
from mlx_commit.contract.logits import TOKEN_PROBABILITIES
from mlx_commit.integrations.patching.host_draw import (
    HostSampling,
    distribution,
    draw,
    row_settings,
)
from tests.gpu.simulated import simulated_metal

MIXED = (
    HostSampling(0.7, top_k=3),
    HostSampling(1.0, top_p=0.5, top_k=40),
    HostSampling(1.5, top_p=0.99, top_k=5),
    HostSampling(1.0, top_p=0.6),
    HostSampling(2.0, min_p=0.2, top_k=33),
    HostSampling(),
)


def kept_by_the_hosts(logits, request):
    p = np.exp(logits - logits.max())
    order = np.argsort(-logits, kind="stable")
    before = np.cumsum(p[order]) - p[order]
    kept = order[(before < request.top_p * p.sum()) & (p[order] >= request.min_p)]
    return set(kept[: request.top_k or None].tolist())


@pytest.mark.modes("race")
@pytest.mark.parametrize("masks", [True, False])
def test_each_row_keeps_its_own_tokens_at_every_position(backend, masks):
    logits = 1.5 * mx.random.normal((len(MIXED), 2, 70), key=mx.random.key(0))
    for rows in (slice(None), slice(1, 2)):
        found = distribution(logits[rows], row_settings(MIXED[rows]), masks)
        p = found.launch(TOKEN_PROBABILITIES, output_type=0).probabilities
        for request, own, row in zip(MIXED[rows], np.array(p), np.array(logits[rows]), strict=True):
            for position in range(2):
                kept = set(np.flatnonzero(own[position]).tolist())
                assert kept == kept_by_the_hosts(row[position].astype(np.float64), request)


@pytest.mark.only_on("fallback", "native")
def test_a_logit_that_has_overflowed_wins_in_every_row_of_a_batch(backend):
    logits = mx.zeros((len(MIXED), 70))
    logits[:, 50] = mx.inf
    assert draw(logits, row_settings(MIXED), mx.random.key(0)[None]).tolist() == [50] * len(MIXED)


@pytest.mark.only_on("native")
def test_top_p_under_top_k_needs_no_search_of_its_own(backend):
    distribution(mx.zeros((3, 70)), row_settings(MIXED[:3]))
    assert backend.launches == ["top_tokens", "mark_tokens"]


@pytest.mark.parametrize("requests", [MIXED[2:4], (HostSampling(1.0, top_p=0.6, min_p=0.1),) * 2])
def test_the_leaders_and_a_search_for_top_p_share_one_summary(requests):
    with simulated_metal(("fast",)) as simulator, use_backend("metal"):
        found = distribution(mx.zeros((2, 70), mx.bfloat16), row_settings(requests))
        mx.eval(found.arrays)
    assert sum("summarize" in name for name in simulator.launches) == 1


def test_mixed_requests_make_few_traces_for_a_batch_size():
    rng = random.Random(0)

    def request():
        top_k = rng.choice([0, rng.randint(2, 100)])
        return HostSampling(rng.random(), rng.choice([1, 0.9]), rng.choice([0, 0.1]), top_k)

    def signature(rows):
        return tuple(x.shape if isinstance(x, mx.array) else x for x in rows)

    # Three counts of leaders, min_p alone or neither, each with a search for top_p and without.
    assert len({signature(row_settings((request(), request()))) for _ in range(2000)}) == 10

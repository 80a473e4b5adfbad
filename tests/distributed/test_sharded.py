"""``token_stats(shard, group=...)`` on real ranks, joined in a ring over loopback."""

import pickle
import socket
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_commit import TokenStats, TopTokens, token_stats
from tests.conformance.arrays import assert_same, assert_values, to_mlx, to_numpy
from tests.conformance.frequencies import assert_frequencies
from tests.conformance.logits import (
    assert_describes,
    assert_possible,
    expected_for,
    varied_logits,
)
from tests.conformance.test_logprobs import assert_leads

from . import scenarios, traffic
from .worker import LABELS, TIME_LIMIT

LOOPBACK = "127.0.0.1"


def free_ports(count):
    """The first of ``count`` consecutive ports that can be bound."""
    while True:
        sockets = [socket.socket() for _ in range(count)]
        try:
            sockets[0].bind((LOOPBACK, 0))
            first = sockets[0].getsockname()[1]
            for offset in range(1, count):
                sockets[offset].bind((LOOPBACK, first + offset))
            return first
        except (OSError, OverflowError):
            if not sockets[0].getsockname()[1]:
                raise
        finally:
            for each in sockets:
                each.close()


@pytest.fixture(scope="module", params=[2, 3], ids="{}-ranks".format)
def ranks(request, tmp_path_factory):
    """What each rank saved."""
    count, folder = request.param, tmp_path_factory.mktemp("ranks")
    launcher = Path(sys.executable).with_name("mlx.launch")
    options = f"-n {count} --backend ring --hosts {LOOPBACK} --starting-port {free_ports(count)}"
    run = subprocess.run(
        [
            launcher,
            *options.split(),
            "--",
            sys.executable,
            "-m",
            "tests.distributed.worker",
            folder,
        ],
        cwd=Path(__file__).parents[2],
        input="",
        capture_output=True,
        text=True,
        timeout=TIME_LIMIT + 30,
    )
    # The launcher exits with 0 even when a rank fails.
    paths = sorted(folder.iterdir())
    assert len(paths) == count, run.stdout + run.stderr
    return [pickle.loads(path.read_bytes()) for path in paths]


@pytest.fixture(params=LABELS)
def results(request, ranks):
    return {name: TokenStats(*map(to_mlx, x)) for name, x in ranks[0][request.param].items()}


@pytest.mark.parametrize("label", LABELS)
def test_every_rank_gets_the_same_result(ranks, label):
    for other in ranks[1:]:
        np.testing.assert_equal(other[label], ranks[0][label])
        np.testing.assert_equal(other[label, "other ops"], ranks[0][label, "other ops"])


@pytest.mark.parametrize("name", scenarios.statistics())
def test_statistics_are_those_of_the_whole_vocabulary(results, name):
    logits, options = scenarios.statistics()[name]
    expected = expected_for(logits, **options)
    assert_describes(results[name], expected)
    assert_possible(results[name].sampled_ids, expected)
    assert_same(results[name][3:], token_stats(logits, **options)[3:], atol=2e-4, rtol=1e-6)


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize("name", scenarios.statistics())
def test_top_tokens_and_embeddings_are_those_of_the_whole_vocabulary(ranks, label, name):
    ids, logprobs, exact, weights = ranks[0][label, "other ops"][name]
    logits, options = scenarios.statistics()[name]
    expected = expected_for(
        logits, **options | {"score_temperature": None, "score_unfiltered": False}
    )
    assert_leads(TopTokens(to_mlx(ids), to_mlx(logprobs)), expected)
    p = expected.probabilities
    assert_values(to_mlx(exact), p @ to_numpy(scenarios.table()), 1e-4)

    assert (np.isnan(weights) == np.isnan(p)).all()
    p, weights = p[expected.usable], weights[expected.usable]
    np.testing.assert_allclose(weights[p > 1.001 / 30], p[p > 1.001 / 30], atol=2e-5)
    assert (abs(np.cumsum(weights - p, axis=-1)) <= 0.5 / 30 + 1e-4).all()
    assert ((weights > 0).sum(axis=-1) <= 30 + len(ranks)).all()


def test_filters_by_row(results):
    stats, logits = results["by-row"], varied_logits(scenarios.VOCAB)
    for row in range(3):
        options = {name: values[row] for name, values in scenarios.FILTERS_BY_ROW.items()}
        own = TokenStats(*(x[row : row + 1] for x in stats))
        assert_describes(own, expected_for(logits[row : row + 1], **options))
    assert mx.isnan(stats.entropy[3:]).all()


def test_a_sharded_head_in_chunks(results):
    table = scenarios.table()
    assert_describes(results["head"], expected_for(table[:300] / 4 @ table.T, top_k=9))


def test_temperature_zero_is_greedy(results):
    assert_same(results["greedy"][:2], results["greedy"][2:4])
    stats, cold = results["row-temperatures"], mx.array([1, 7, 10])
    assert_same(stats.sampled_ids[cold], stats.greedy_ids[cold])


@pytest.mark.parametrize("name", [*scenarios.sampling(), "seeded-apart"])
def test_draws_follow_the_whole_distribution(results, name):
    row, options = scenarios.sampling()["twins" if name == "seeded-apart" else name]
    drawn_from = expected_for(
        row[None], **options | {"score_temperature": None, "score_unfiltered": False}
    )
    assert_frequencies(np.array(results[f"draws-{name}"].sampled_ids), drawn_from.probabilities[0])


def test_per_row_keys_make_a_row_independent_of_its_batch(results):
    assert_same(results["row-keys-alone"], [field[1] for field in results["row-keys"]])


def test_given_token_ids_are_scored_by_the_shard_that_holds_them(results):
    assert results["token-ids"].sampled_ids.tolist() == scenarios.given_ids().tolist()
    assert_describes(results["token-ids"], expected_for(varied_logits(scenarios.VOCAB)))


def test_a_few_numbers_per_position_are_exchanged(ranks):
    positions = 2
    assert ranks[0]["traffic"] == {
        "gathering the logits": [positions * (traffic.VOCAB // len(ranks)) * 2],
        "token_stats": [4, positions * 28],
        "token_stats with min_p": [4, positions * 4, positions * 28],
    }


def test_a_group_of_one_is_the_whole_vocabulary():
    logits = varied_logits(100)
    stats = token_stats(logits, min_p=0.03, group=mx.distributed.init())
    assert_describes(stats, expected_for(logits, min_p=0.03))


@pytest.mark.only_on("fallback")
@pytest.mark.parametrize(("name", "value"), [("top_k", 10**6), ("top_p", 0.9)])
def test_filters_that_need_most_of_the_vocabulary_are_refused_by_name(backend, name, value):
    with pytest.raises(ValueError, match=rf"{name} .* group"):
        token_stats(mx.zeros((2, 100)), group=mx.distributed.init(), **{name: value})
    assert not backend.launches

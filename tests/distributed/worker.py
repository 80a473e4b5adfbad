"""One rank of the sharding tests: runs every scenario and saves the results in a folder."""

import faulthandler
import pickle
import sys
from pathlib import Path

import mlx.core as mx

from mlx_commit import expected_embedding, head_stats, token_stats, top_tokens
from tests.conformance.arrays import to_numpy
from tests.conformance.backends import labels_by_kind, running
from tests.conformance.logits import varied_logits

from . import scenarios, traffic

_KINDS = labels_by_kind()
LABELS = [*_KINDS["fallback"], _KINDS["native"][0], *_KINDS["eager"], *_KINDS["gpu"]]
TIME_LIMIT = 180


def results(group):
    rank, key = group.rank(), mx.random.key(0)

    def stats(logits, **options):
        shard = scenarios.shard(logits, rank, group.size())
        return saved(token_stats(shard, group=group, **options))

    def draws(row, **options):
        return stats(mx.broadcast_to(row, (scenarios.DRAWS, row.size)), **options)

    for name, (logits, options) in scenarios.statistics().items():
        yield name, stats(logits, key=key, **options)
    for name, (row, options) in scenarios.sampling().items():
        yield f"draws-{name}", draws(row, key=key, **options)
    mx.random.seed(rank)
    yield "draws-seeded-apart", draws(scenarios.sampling()["twins"][0])

    logits, keys = varied_logits(scenarios.VOCAB), mx.random.split(key, 12)
    yield "row-keys", stats(logits, key=keys)
    yield "row-keys-alone", stats(logits[1], key=keys[1])
    yield "token-ids", stats(logits, token_ids=scenarios.given_ids())
    by_row = {name: mx.array(values) for name, values in scenarios.FILTERS_BY_ROW.items()}
    yield "by-row", stats(logits[:6], **by_row)
    own_table = scenarios.shard(scenarios.table().T, rank, group.size()).T
    hidden = scenarios.table()[:300] / 4
    yield "head", saved(head_stats(hidden, own_table, key=key, top_k=9, group=group))


def saved(arrays):
    mx.eval(arrays)
    return [to_numpy(x) for x in arrays]


def other_ops(group):
    """Top tokens, the exact embedding, and the weights of the sparse one, for each scenario."""

    def own(x):
        return scenarios.shard(x, group.rank(), group.size())

    for name, (logits, options) in scenarios.statistics().items():
        options = {key: x for key, x in options.items() if not key.startswith("score_")}
        shard, options["group"] = own(logits), group
        top = saved(top_tokens(shard, 40, **options))
        exact = saved([expected_embedding(shard, own(scenarios.table().T).T, **options)])
        columns = own(mx.eye(scenarios.VOCAB)).T
        yield (
            name,
            [*top, *exact, *saved([expected_embedding(shard, columns, resolution=30, **options)])],
        )


def main():
    faulthandler.dump_traceback_later(TIME_LIMIT, exit=True)  # A rank may wait for a dead peer.
    group, found = mx.distributed.init(strict=True, backend="ring"), {}
    for label in LABELS:
        with running(label):
            found[label] = dict(results(group))
            found[label, "other ops"] = dict(other_ops(group))
    found["traffic"] = traffic.measure(group, positions=2)
    Path(sys.argv[1], f"{group.rank()}.pickle").write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main()

"""One rank of the sharding tests: runs every scenario and saves the results in a folder."""

import faulthandler
import pickle
import sys
from pathlib import Path

import mlx.core as mx

from mlx_commit import token_stats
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
        fields = token_stats(shard, group=group, **options)
        mx.eval(fields)
        return [to_numpy(field) for field in fields]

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


def main():
    faulthandler.dump_traceback_later(TIME_LIMIT, exit=True)  # A rank may wait for a dead peer.
    group, saved = mx.distributed.init(strict=True, backend="ring"), {}
    for label in LABELS:
        with running(label):
            saved[label] = dict(results(group))
    saved["traffic"] = traffic.measure(group, positions=2)
    Path(sys.argv[1], f"{group.rank()}.pickle").write_bytes(pickle.dumps(saved))


if __name__ == "__main__":
    main()

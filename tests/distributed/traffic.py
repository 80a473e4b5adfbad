"""The bytes that a rank contributes to ``all_gather``, with a sharded head and without.

mlx.launch -n 2 --backend ring -- python -m tests.distributed.traffic
"""

from unittest import mock

import mlx.core as mx

from mlx_commit import token_stats

VOCAB = 262144


def measure(group, positions):
    shard = mx.zeros((positions, VOCAB // group.size()), mx.bfloat16)

    def sent(call):
        with mock.patch.object(
            mx.distributed, "all_gather", wraps=mx.distributed.all_gather
        ) as spy:
            mx.eval(call())
        return [exchange.args[0].nbytes for exchange in spy.call_args_list]

    return {
        "gathering the logits": sent(lambda: mx.distributed.all_gather(shard, group=group)),
        "token_stats": sent(lambda: token_stats(shard, group=group)),
        "token_stats with min_p": sent(lambda: token_stats(shard, min_p=0.1, group=group)),
    }


if __name__ == "__main__":
    world = mx.distributed.init(strict=True, backend="ring")
    for name, sizes in measure(world, positions=256).items():
        if world.rank() == 0:
            print(f"{name}: {sum(sizes):,} bytes in {len(sizes)} exchanges")

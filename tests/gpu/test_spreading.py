"""A call on a few rows never leaves a whole vocabulary to one threadgroup, which is one core."""

from unittest import mock

import mlx.core as mx
import pytest

import mlx_commit
from mlx_commit.backends.choice import BACKENDS
from mlx_commit.contract.constants import GpuSize
from mlx_commit.contract.logits import TOKEN_STATS
from mlx_commit.integrations.patching.host_draw import HostSampling, distribution, row_settings
from mlx_commit.ops import drafts
from tests.gpu.simulated import simulated_backend
from tests.metal_sim import CountingSimulator, require_simulator

VOCAB = 100 * GpuSize.TILE
KEY = mx.random.key(0)
# So flat that a nucleus has tokens in every tile.
LOGITS = mx.random.normal((1, 2, VOCAB), key=KEY).astype(mx.bfloat16)
ROW = LOGITS[:, 0]
# How many logits a thread reads in each call of these functions.
READS = {"void load_logits(": GpuSize.TILE // GpuSize.LANES, "float edited_logit(": 1}


class Watching(CountingSimulator):
    """`narrow` holds the kernels that were launched with one threadgroup to a position."""

    def __init__(self):
        super().__init__()
        self.narrow = {}

    def run(self, program, mode, grid, threadgroup, buffers):
        if grid[0] <= threadgroup[0]:
            self.narrow[program.source] = program.name
        return super().run(program, mode, grid, threadgroup, buffers)


def narrow_reads(call):
    """How many logits each of those kernels reads."""

    def reads(counts):
        runs = [(step.code, n) for step, n in counts.items() if step.outcome == "runs"]
        return sum(n * each for code, n in runs for name, each in READS.items() if name in code)

    require_simulator()
    with Watching() as simulator:
        backend = simulated_backend(simulator.metal_kernel, checks=False)
        with mock.patch.dict(BACKENDS, metal=backend), mlx_commit.use_backend("metal"):
            mx.eval(call())
        return {name: reads(simulator.counts(source)) for source, name in simulator.narrow.items()}


def sample(**options):
    return lambda: mlx_commit.sample_tokens(ROW, key=KEY, **options)


def verify(method):
    """With no attempts, and a draft that the target rules out, the excess must be worked out."""

    def call():
        ids, target = mx.array([[0]]), mx.where(mx.arange(VOCAB) > 0, LOGITS, -mx.inf)
        with mock.patch.object(drafts, "_ATTEMPTS", 0):
            return mlx_commit.verify_drafts(target, ids, LOGITS[:, 1:], method=method, key=KEY)

    return call


def patched_host(logits, *top_k):
    requests = tuple(HostSampling(0.8, top_p=0.9, top_k=k) for k in top_k)
    found = distribution(logits, row_settings(requests))
    return found.launch(TOKEN_STATS, keys=KEY[None])


CALLS = {
    "top_p": sample(top_p=0.9, top=20),
    "by row": sample(top_p=mx.array([0.9]), top_k=mx.array([0]), logit_bias={1: 0.3}),
    "top_k": sample(top_p=mx.array([0.9]), top_k=mx.array([20])),
    "a patched host": lambda: patched_host(ROW, 0),
    "a mixed batch": lambda: patched_host(LOGITS[0], 0, 100),
    "drafts": verify("token"),
    "blocks": verify("block"),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_no_threadgroup_reads_a_whole_vocabulary(call):
    reads = narrow_reads(call)
    assert 0 < max(reads.values()) < VOCAB, reads


def test_a_draw_that_lists_no_tokens_reads_only_the_tile_that_it_lands_in():
    (reads,) = narrow_reads(sample()).values()
    assert GpuSize.TILE <= reads < 2 * GpuSize.TILE


BEST = {
    "top_k": lambda x, k: mlx_commit.sample_tokens(x, top_k=k, key=KEY),
    "with all else": lambda x, k: mlx_commit.sample_tokens(
        x, top=k, top_k=mx.array([k] * len(x)), top_p=0.9, logit_bias={1: 0.3}, key=KEY
    ),
    "top_tokens": lambda x, k: mlx_commit.top_tokens(x, k, min_p=1e-6),
    "a patched host": patched_host,
}


@pytest.mark.parametrize(("vocab", "k"), [(32000, 100), (49152, 50), (VOCAB, 20)])
@pytest.mark.parametrize("call", BEST.values(), ids=BEST)
def test_the_k_best_tokens_cost_about_k_strands(call, vocab, k):
    reads = narrow_reads(lambda: call(ROW[:, :vocab], k))
    # A patched host rounds k up to a power of two, and a draw reads a tile or two.
    strand = GpuSize.TILE // GpuSize.LANES
    assert k * strand <= max(reads.values()) < 2 * k * strand + 2 * GpuSize.TILE, reads

"""The launch code that Metal and CUDA share."""

import re
from unittest import mock

import mlx.core as mx
import pytest

import mlx_commit
from mlx_commit.backends import contract, selfcheck
from mlx_commit.backends.choice import BACKENDS
from mlx_commit.backends.gpu import CUDA, METAL, THREADGROUP_SIZES, GpuBackend, plans
from mlx_commit.backends.gpu.dialects import KERNEL_FOLDER, kernel_source
from mlx_commit.backends.settings import Acceptance, Scoring
from tests.gpu.recording import launches


@pytest.mark.parametrize("size", THREADGROUP_SIZES)
def test_every_kernel_passes_with_every_threadgroup_size(simulator, size):
    with BACKENDS["metal"].threadgroups(size):
        assert selfcheck.check_backend(BACKENDS["metal"]) == dict.fromkeys(contract.KERNELS)


def test_the_threadgroup_size_reaches_the_launch():
    make_kernel = mock.Mock()
    program = make_kernel.return_value
    program.return_value = [mx.zeros(1000)]
    backend = GpuBackend(type(METAL)("Metal", METAL.prelude, lambda: True, make_kernel), mx.cpu)
    call = contract.commit_confidence, [mx.zeros(1000)] * 2, contract.Confidence(), mx.cpu, True
    with mock.patch.object(selfcheck, "find_fault", return_value=None):
        with backend.threadgroups(64):
            backend.launch(*call)
        backend.launch(*call)
    assert [c.kwargs["threadgroup"] for c in program.call_args_list] == [(64, 1, 1), (256, 1, 1)]
    assert make_kernel.call_count == 1
    with pytest.raises(ValueError, match="one of"), backend.threadgroups(1024):
        pass


def test_settings_and_sizes_compile_nothing(simulator):
    def step(vocab, canvas, budget, stops, **options):
        logits = mx.random.normal((8, canvas, vocab), key=mx.random.key(0))
        stats = mlx_commit.token_stats(logits, **options)
        policy = mlx_commit.CommitPolicy(failure_budget=budget, stop_token_ids=stops)
        mx.eval(mlx_commit.commit_step(stats, mlx_commit.CommitState.initial(8, canvas), policy))

    step(200, 2, 0.2, (), top_k=3, suppress_ids=[1])
    known = set(simulator.sources)
    step(2500, 3, 0.7, (4, 9), temperature=0.3, softcap=12.0, top_p=0.5, suppress_ids=[2, 3])
    step(9, 9, 0.1, tuple(range(20)), temperature=0)
    assert simulator.sources == known


def test_rows_fold_into_the_third_axis_of_the_grid(simulator):
    # No other test has 23 rows, so these launchers are new.
    rates = mx.arange(1, 24)[:, None] * mx.full((23, 40), 1 / 1024)
    logits = mx.eye(23, 30)
    with mock.patch.object(plans, "_LARGEST_GRID_SIDE", 5):
        lengths = mlx_commit.prefix_failure_commit_lengths(rates, failure_budget=100.5 / 1024)
        greedy = mlx_commit.token_stats(logits, temperature=0).greedy_ids
    assert lengths.tolist() == [min(100 // n, 40) for n in range(1, 24)]
    assert greedy.tolist() == list(range(23))


def softmax_launches(shape):
    inputs = mx.zeros(shape, mx.bfloat16), mx.ones(1), None, None, None, None
    return launches(CUDA, contract.token_stats, inputs, Scoring())


@pytest.mark.parametrize("rows", [1, 65535, 65536, 2**30])
def test_grids_fit_cuda(rows):
    for launch in softmax_launches((rows, 2**24)):
        x, y, z = launch.grid
        assert x < 2**31 and x % launch.threadgroup[0] == 0
        assert max(y, z) <= 65535 and rows <= y * z < rows + z


def test_thirty_two_rows_fill_a_gpu():
    x, y, z = softmax_launches((32, 157184))[0].grid
    assert x * y * z // plans.LANES > 2000


@pytest.mark.parametrize(
    ("kernel", "within", "beyond"),
    [
        (contract.accept_ranked, (1, 4096), (1, 4097)),
        (contract.accept_threshold, (1, 2**30), (1, 2**30 + 1)),
        (contract.token_stats, (1, 2**24), (1, 2**24 + 1)),
        (contract.token_stats, (2**15, 2**15, 2), (2**15 + 1, 2**15, 2)),
        (contract.token_stats, (1,) * 9, (1,) * 10),
    ],
)
def test_beyond_a_limit_the_fallback_serves(kernel, within, beyond):
    def inputs(shape):
        return [mx.zeros(shape)] + [None] * (len(kernel.inputs) - 1)

    assert plans.is_supported(kernel, inputs(within))
    assert GpuBackend(METAL).launch(kernel, inputs(beyond), Acceptance(), mx.cpu, True) is None


def test_python_and_the_headers_agree():
    header = kernel_source("token_stats", METAL.prelude)[0]
    header += kernel_source("accept_ranked", METAL.prelude)[0]
    assert f"kTile = {plans.TILE}," in header
    assert f"kTilesPerSimdgroup = {plans.TILES_PER_SIMDGROUP}," in header
    assert f"kLargestRankedCanvas = {plans.LARGEST_RANKED_CANVAS} " in header
    assert f"kLargestGroup = {max(THREADGROUP_SIZES)} " in header
    given = re.search(r"struct Given \{(.*?)\}", header, re.DOTALL)[1]
    assert re.findall(r"int (\w+);", given) == list(plans._GIVEN)


def test_only_the_prelude_differs():
    for name in (*contract.KERNELS, "summarize_tiles"):
        (metal, metal_body), (cuda, cuda_body) = (
            kernel_source(name, dialect.prelude) for dialect in (METAL, CUDA)
        )
        assert metal_body == cuda_body
        assert metal[metal.index("kLargestInt") :] == cuda[cuda.index("kLargestInt") :]
    metal, cuda = (
        re.findall(r"(?:#define|using|MC_FUNCTION \w+) (\w+)", (KERNEL_FOLDER / name).read_text())
        for name in (METAL.prelude, CUDA.prelude)
    )
    assert set(metal) <= set(cuda)

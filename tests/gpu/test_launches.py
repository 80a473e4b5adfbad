"""The launch code that Metal and CUDA share."""

import dataclasses
import re
from unittest import mock

import mlx.core as mx
import pytest

import mlx_commit
from mlx_commit.backends import selfcheck
from mlx_commit.backends.choice import BACKENDS
from mlx_commit.backends.gpu import CUDA, METAL, THREADGROUP_SIZES, GpuBackend, plans
from mlx_commit.backends.gpu.sources import KERNEL_FOLDER, kernel_source
from mlx_commit.contract import KERNELS
from mlx_commit.contract.acceptance import ACCEPT_RANKED, ACCEPT_THRESHOLD
from mlx_commit.contract.constants import GpuSize
from mlx_commit.contract.drafts import RACE_EXCESS, TRY_BLOCKS, TRY_DRAFTS
from mlx_commit.contract.logits import (
    CUT_TILES,
    NARROW_NUCLEUS,
    SUMMARIZE_PEAKS,
    SUMMARIZE_TILES,
    SUMMARIZE_TWICE,
    TOKEN_STATS,
    Drawing,
)
from mlx_commit.contract.policy import COMMIT_CONFIDENCE, Confidence
from mlx_commit.decoding import BatchSampler, Sampling
from tests.gpu.recording import launches, retyped_probes
from tests.gpu.simulated import simulated_backend, simulated_metal
from tests.gpu.walking import ON_LOGITS
from tests.metal_sim import Simulator, require_simulator


@pytest.mark.parametrize("size", THREADGROUP_SIZES)
def test_every_kernel_passes_with_every_threadgroup_size(simulator, size):
    with BACKENDS["metal"].threadgroups(size):
        assert selfcheck.check_backend(BACKENDS["metal"]) == dict.fromkeys(KERNELS)


@pytest.mark.parametrize("name", ON_LOGITS)
def test_the_first_use_check_passes_on_float32_logits_too(name):
    operands, settings = next(retyped_probes(KERNELS[name], mx.float32, mx.int32))
    require_simulator()
    simulator = Simulator(("race",))
    # Forced, so it raises if the check fails.
    simulated_backend(simulator.metal_kernel).launch(
        KERNELS[name], operands, settings, mx.cpu, True
    )
    assert f"mlx_commit_{name}" in simulator.launches


def test_the_threadgroup_size_reaches_the_launch():
    make_kernel = mock.Mock()
    program = make_kernel.return_value
    program.return_value = [mx.zeros(1000)]
    backend = GpuBackend(dataclasses.replace(METAL, make_kernel=make_kernel), mx.cpu)
    call = COMMIT_CONFIDENCE, (mx.zeros(1000),) * 2, Confidence(), mx.cpu, True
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
    operands = TOKEN_STATS.Operands(logits=mx.zeros(shape, mx.bfloat16))
    return launches(CUDA, TOKEN_STATS, operands, Drawing())


@pytest.mark.parametrize("rows", [1, 65535, 65536, 2**30])
def test_grids_fit_cuda(rows):
    for launch in softmax_launches((rows, 2**24)):
        x, y, z = launch.grid
        assert x < 2**31 and x % launch.threadgroup[0] == 0
        assert max(y, z) <= 65535 and rows <= y * z < rows + z


def test_thirty_two_rows_fill_a_gpu():
    x, y, z = softmax_launches((32, 157184))[0].grid
    assert x * y * z // GpuSize.LANES > 2000


@pytest.mark.parametrize(
    ("kernel", "within", "beyond"),
    [
        (ACCEPT_RANKED, (1, 2040), (1, 2100)),
        (ACCEPT_RANKED, (64, 256), (64, 1024)),
        (ACCEPT_THRESHOLD, (1, 2**30), (1, 2**30 + 1)),
        (TOKEN_STATS, (1, 2**24), (1, 2**24 + 1)),
        (TOKEN_STATS, (2**15, 2**15, 2), (2**15 + 1, 2**15, 2)),
        (TOKEN_STATS, (1,) * 9, (1,) * 10),
    ],
)
def test_beyond_a_limit_the_fallback_serves(kernel, within, beyond):
    inside, outside = (kernel.Operands(mx.zeros(shape)) for shape in (within, beyond))
    assert plans.is_supported(kernel, inside, kernel.settings())
    assert GpuBackend(METAL).launch(kernel, outside, kernel.settings(), mx.cpu, True) is None


def test_a_batch_that_grows_and_shrinks_compiles_nothing_new(simulator):
    def step(batch):
        logits = mx.random.normal((batch, 1, 5), key=mx.random.key(0))
        by_row = {"top_p": mx.full(batch, 0.9), "key": mx.random.split(mx.random.key(0), batch)}
        stats = mlx_commit.token_stats(logits, suppress_ids=[1], **by_row)
        policies = [mlx_commit.CommitPolicy(stop_token_ids=[row]) for row in range(batch)]
        mx.eval(mlx_commit.commit_step(stats, mlx_commit.CommitState.initial(batch, 1), policies))

    step(1)
    known = set(simulator.sources)
    for batch in (2, 4, 7, 8, 9, 3):
        step(batch)
    assert simulator.sources == known


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
def test_a_launch_fits_the_buffers_that_metal_has(kernel):
    operands, settings = next(selfcheck.probes(selfcheck.usual_variant(kernel)))
    for launch in launches(METAL, kernel, operands, settings):
        descriptions = set(re.findall(r"\w+_data_(?:shape|strides|ndim)", launch.source))
        assert len(launch.inputs) + len(launch.outputs) + len(descriptions) <= 31


def test_only_the_prelude_differs():
    stages = SUMMARIZE_TILES, SUMMARIZE_PEAKS, SUMMARIZE_TWICE, CUT_TILES, NARROW_NUCLEUS
    for kernel in (*KERNELS.values(), *stages, TRY_DRAFTS, TRY_BLOCKS, RACE_EXCESS):
        (metal, metal_body), (cuda, cuda_body) = (
            kernel_source(kernel, dialect.prelude) for dialect in (METAL, CUDA)
        )
        assert metal_body == cuda_body
        assert metal[metal.index("kLargestInt") :] == cuda[cuda.index("kLargestInt") :]
    metal, cuda = (
        re.findall(r"(?:#define|using|MC_FUNCTION \w+) (\w+)", (KERNEL_FOLDER / name).read_text())
        for name in (METAL.prelude, CUDA.prelude)
    )
    assert set(metal) <= set(cuda)


def launched(simulator, shape, **options):
    logits = mx.random.normal(shape, key=mx.random.key(0)).astype(mx.bfloat16)
    stats = mlx_commit.token_stats(logits, temperature=0, **options)
    simulator.launches.clear()
    mx.eval(stats)
    return [name.removeprefix("mlx_commit_") for name in simulator.launches]


def test_min_p_alone_needs_no_search(simulator):
    assert launched(simulator, (2, 99), min_p=0.1) == [
        "summarize_tiles",
        "cut_tiles",
        "token_stats",
    ]


def test_top_p_is_spread_over_the_gpu_where_positions_are_few(simulator):
    assert launched(simulator, (1, 32768), top_p=0.9).count("narrow_nucleus") == 2
    by_row = {"top_p": mx.array([0.9, 1.0]), "top_k": mx.array([0, 5])}
    assert launched(simulator, (2, 32768), **by_row).count("narrow_nucleus") == 2
    assert "narrow_nucleus" not in launched(simulator, (1, 32768), top_p=0.9, top_k=5)
    assert "narrow_nucleus" not in launched(simulator, (16, 32768), top_p=0.1)


@pytest.mark.parametrize(("top_k", "passes"), [(7, 0), (None, 2)])
def test_a_sampler_spreads_the_search_unless_top_k_bounds_it(top_k, passes):
    logits = mx.random.normal((3, 32768), key=mx.random.key(0)).astype(mx.bfloat16)
    sampler = BatchSampler()
    for sampling in Sampling(1.0, top_k, 0.9), Sampling(1.0, 5, 0.9), Sampling(1.0):
        sampler.add(sampling)
    with simulated_metal(("fast",)) as simulator, mlx_commit.use_backend("metal"):
        mx.eval(sampler(logits))
    assert simulator.launches.count("mlx_commit_find_cutoff") == 1
    assert simulator.launches.count("mlx_commit_narrow_nucleus") == passes


def test_only_the_search_of_a_small_batch_adds_to_a_servers_launches():
    def count(batch):
        logits, ids = mx.zeros((batch, 2, 32768), mx.bfloat16), mx.zeros((batch, 9), mx.int32)
        options = dict.fromkeys(["suppress_ids", "recent_ids", "generated_ids"], ids)
        numbers = "repetition_penalty", "presence_penalty", "frequency_penalty", "top_p", "min_p"
        options |= dict.fromkeys([*numbers, "temperature"], mx.full(batch, 0.5))
        options |= {"top_k": ids[:, 0], "logit_bias": (ids, ids / 2), "allowed": ids}
        options |= {"softcap": 30.0, "key": mx.random.key(0)}
        drafts = ids[:, :1], logits[:, :1]
        found = [
            mlx_commit.sample_tokens(logits[:, 0], top=20, **options),
            mlx_commit.verify_drafts(logits, *drafts, method="block", **options),
        ]
        counts = []
        for outputs in found:
            simulator.launches.clear()
            mx.eval(outputs)
            passes = simulator.launches.count("mlx_commit_narrow_nucleus")
            counts.append((len(simulator.launches) - passes, passes))
        return counts

    with simulated_metal() as simulator, mlx_commit.use_backend("metal"):
        assert count(1) == [(5, 4), (12, 8)]
        assert count(16) == [(5, 0), (12, 0)]


def test_after_warming_up_a_server_compiles_and_checks_nothing():
    require_simulator()
    simulator = Simulator(("fast",))
    backend, table = simulated_backend(simulator.metal_kernel), mx.ones((40000, 4), mx.bfloat16)
    with mock.patch.dict(BACKENDS, metal=backend), mlx_commit.use_backend("metal"):
        mx.random.seed(0)
        mlx_commit.warm_up()
        mlx_commit.warm_up("verify_drafts", "expected_embedding", "head_logprobs", table=table)
        assert mx.array_equal(mx.random.state[0], mx.random.key(0))
        known = set(simulator.sources)
        with mock.patch.object(selfcheck, "find_fault", pytest.fail):
            for batch, options in enumerate(
                [
                    {"top_p": 0.9},
                    {"min_p": 0.1},
                    {"logit_bias": {1: 2.0}, "top_k": mx.array([1] * 3)},
                ],
                1,
            ):
                logits, ids = (
                    mx.zeros((batch, 2, 40000), mx.bfloat16),
                    mx.zeros((batch, 2), mx.int32),
                )
                mx.eval(
                    mlx_commit.token_stats(logits, **options),
                    mlx_commit.top_tokens(logits, 5),
                    mlx_commit.sample_tokens(logits, top=2, **options),
                    mlx_commit.token_logprobs(logits, ids),
                    mlx_commit.verify_drafts(logits, ids[:, :1], stop_token_ids=[2]),
                    mlx_commit.expected_embedding(logits, table, resolution=9),
                )
            gradient = mx.grad(lambda x: mlx_commit.head_logprobs(x, table, ids).sum())
            mx.eval(gradient(logits[..., :4]))
        assert simulator.sources == known
    with pytest.raises(ValueError, match=r"'sampler'.* token_stats"):
        mlx_commit.warm_up("sampler")

"""What is particular to the GPU kernels' arithmetic. tests/conformance has the rest."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_commit
from mlx_commit.backends.choice import BACKENDS
from mlx_commit.backends.gpu import METAL, THREADGROUP_SIZES
from mlx_commit.backends.gpu.sources import kernel_source
from mlx_commit.contract.logits import TOKEN_STATS
from tests.conformance.logits import varied_logits
from tests.metal_sim.small_kernels import launch

pytestmark = pytest.mark.usefixtures("simulator")


def bits(arrays):
    return [x.view(mx.uint32).tolist() for x in arrays]


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32], ids=str)
def test_a_row_has_the_same_bits_wherever_it_lies(dtype):
    vocab = 4101
    row = (3 * mx.random.normal((vocab,), key=mx.random.key(0))).astype(dtype)
    keys = mx.broadcast_to(mx.random.key(1), (8, 2))

    def stats(logits):
        return mlx_commit.token_stats(logits, key=keys, softcap=30.0, top_p=0.9)

    # An odd vocabulary puts the eight copies at every alignment.
    packed = mx.contiguous(mx.broadcast_to(row, (8, vocab)))
    wanted = bits(stats(packed))
    assert all(len(set(field)) == 1 for field in wanted)
    assert bits(stats(mx.contiguous(packed.T).T)) == wanted
    for size in THREADGROUP_SIZES[:1] if dtype != mx.bfloat16 else THREADGROUP_SIZES:
        with BACKENDS["metal"].threadgroups(size):
            assert bits(stats(packed)) == wanted


@pytest.mark.parametrize(
    ("softcap", "temperature"), [(30, 0.3), (1, 0.01), (100, 1), (30, 0.01), (1e4, 1), (1e30, 0.7)]
)
def test_the_softcap_is_accurate_from_its_linear_part_to_saturation(softcap, temperature):
    """Half the mass is on one token and half on equal rivals, whose errors all add up."""
    scale = min(softcap, 30)
    peaks = np.linspace(-2.5, 12, 59)[:, None] * scale
    rivals = np.array([1, 30, 2100])
    level = np.tanh(peaks / softcap) - temperature * (np.log(rivals) + 0.1) / softcap
    lower = softcap * np.arctanh(np.maximum(level, -0.9999))
    logits = np.where(np.arange(2101) <= rivals[:, None], lower[..., None], -np.inf)
    logits[..., 0] = peaks
    logits = logits.astype(np.float32)

    x = logits.astype(np.float64)
    scores = np.where(np.isinf(x), x, softcap * np.tanh(x / softcap) / temperature)
    p = np.exp(scores - scores.max(axis=-1, keepdims=True))
    p /= p.sum(axis=-1, keepdims=True)
    stats = mlx_commit.token_stats(mx.array(logits), softcap=softcap, temperature=temperature)
    np.testing.assert_allclose(stats.greedy_confidence, p.max(axis=-1), rtol=0, atol=2e-5)
    entropy = -(p * np.log(np.maximum(p, 1e-300))).sum(axis=-1)
    np.testing.assert_allclose(stats.entropy, entropy, rtol=0, atol=2e-4)


@pytest.mark.parametrize("softcap", [None, 5.0])
@pytest.mark.parametrize("top_k", [0, 2, 70])
def test_cutoffs_over_more_tiles_than_threads(top_k, softcap):
    logits = 3 * mx.random.normal((1, 66 * 1024 + 5), key=mx.random.key(2))

    def kept():
        options = {"top_k": top_k, "top_p": 0.3, "softcap": softcap, "temperature": 0.2}
        return mlx_commit.token_probabilities(logits, **options) > 0

    with BACKENDS["metal"].threadgroups(64):
        found = kept()
    with mlx_commit.use_backend("cpu"):
        assert mx.array_equal(found, kept())


def test_commit_step_has_the_failure_rates_of_the_op():
    p, entropy = mx.random.uniform(high=0.5, shape=(2, 8, 300), key=mx.random.key(3))
    ids = mx.zeros(p.shape, mx.int32)
    stats = mlx_commit.TokenStats(ids, p, ids, p, 4 * entropy, entropy)
    options = {"entropy_weight": 0.8, "confidence_power": 1.7, "top_k": 5, "min_p": 0.1}
    state = mlx_commit.CommitState.initial(8, 300)
    decision, state = mlx_commit.commit_step(stats, state, mlx_commit.CommitPolicy(**options))
    assert not decision.commit_lengths.any()
    rates = mlx_commit.fused_commit_failure_rate(p, 4 * entropy, **options)
    assert bits([state.failure_rate]) == bits([rates])


def with_race_header(body, x, **options):
    return launch(body, x, header=kernel_source(TOKEN_STATS, METAL.prelude)[0], **options)


def test_the_random_bits_are_threefry():
    key = mx.random.key(0x1234_5678_9ABC_DEF0)
    body = """
    mc::Words words = mc::threefry(mc::Words{x[0], x[1]}, mc::Words{i, i + 16});
    y[i] = words.first;
    y[i + 16] = words.second;
    """
    found = with_race_header(body, key, output_shapes=[(16, 2)], grid=(16, 1, 1))
    assert found.tolist() == mx.random.split(key, 16).tolist()


def test_race_times_keep_their_precision_near_zero():
    fractions = np.geomspace(2.0**-65, 0.999, 256).astype(np.float32)
    times = with_race_header("y[i] = -mc::log_below_one(1 - x[i], -x[i]);", mx.array(fractions))
    np.testing.assert_allclose(times, -np.log1p(-fractions.astype(np.float64)), rtol=3e-6)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32], ids=str)
def test_a_spread_search_finds_the_cutoff_that_one_threadgroup_does(dtype, monkeypatch):
    logits = varied_logits(33000, dtype, ["normal", "flat", "few-values", "large", "peaked"])
    options = {"top_p": mx.array([0.9, 0.5, 0.3, 0.999, 1]), "key": mx.random.key(0)}
    spread = bits(mlx_commit.token_stats(logits, **options))
    monkeypatch.setattr("mlx_commit.contract.logits._FEWEST_POSITIONS_THAT_FILL_A_GPU", 0)
    # Another shape, so that the plan is made afresh.
    assert bits(x[:, 0] for x in mlx_commit.token_stats(logits[:, None], **options)) == spread


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float32], ids=str)
def test_a_shortlist_gives_the_bits_that_whole_tiles_do(dtype, monkeypatch):
    logits = varied_logits(33000, dtype, ["normal", "flat", "few-values", "large", "peaked"])
    options = {"top_k": mx.array([100, 200, 50, 20, 300]), "top_p": 0.9, "key": mx.random.key(0)}
    options |= {"softcap": 30.0, "logit_bias": {5: 9.0}, "suppress_ids": [7], "top": 50}

    def sampled(x):
        found = [mlx_commit.sample_tokens(x, processed=p, **options) for p in (False, True)]
        return bits(each.flatten() for outputs in found for each in outputs)

    listed = sampled(logits)
    monkeypatch.setattr("mlx_commit.contract.logits._FEWEST_POSITIONS_THAT_FILL_A_GPU", 0)
    assert sampled(logits[:, None]) == listed

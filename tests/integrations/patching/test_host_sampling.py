"""Both hosts' general samplers and generation loops, patched and not."""

from functools import partial, wraps

import mlx.core as mx
import mlx_lm
import mlx_vlm
import pytest
from mlx_lm import sample_utils as lm_utils
from mlx_lm.generate import GenerationBatch, StopSequences, speculative_generate_step
from mlx_vlm import sample_utils as vlm_utils
from mlx_vlm.generate import ar
from mlx_vlm.server import generation as server

from bench import host_steps
from mlx_commit import patch
from mlx_commit.benchmark import batches
from mlx_commit.integrations.patching import payoff, samplers
from tests.integrations import saved_models, tiny_models
from tests.integrations.patching.comparison import DRAWS, assert_same_distribution
from tests.integrations.patching.watching import patched

LM, VLM = "mlx_lm", "mlx_vlm.sampling"
UTILS = {LM: lm_utils, VLM: vlm_utils}
LOGPROBS = mx.tile(mx.log(mx.array([0.06, 0.3, 0.03, 0.2, 0.15, 0.04, 0.12, 0.1])), (DRAWS, 1))
PROMPT = [5, 9, 20, 33]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved_models.save_llama(tmp_path_factory.mktemp("llama"), max_position_embeddings=256)


def load_vlm(folder):
    model, processor = mlx_vlm.load(str(folder))
    processor.stopping_criteria.reset([])
    return model, processor


def coarse_logprobs(dtype, vocab=3000):
    """With many ties in 16 bits, and a row of which a grammar has left two tokens."""
    logits = 2 * mx.random.normal((4, vocab), key=mx.random.key(0))
    logits[3, 2:] = -mx.inf
    return (logits - mx.logsumexp(logits, axis=-1, keepdims=True)).astype(dtype)


@pytest.mark.parametrize(
    ("host", "options"),
    [
        (LM, {"temp": 0.4, "top_p": 0.7}),
        (LM, {"temp": 2.0, "top_p": 0.9, "top_k": 3, "min_p": 0.1}),
        (LM, {"temp": 1.0, "top_k": 6, "xtc_probability": 1.0, "xtc_threshold": 0.13}),
        (VLM, {"temp": 3.0, "top_p": 0.6, "top_k": 4}),
        (VLM, {"temp": 1.0, "typical_p": 0.7, "top_p": 0.9}),
    ],
)
def test_a_sampler_made_before_the_patch_draws_alike_on_our_kernels(host, options, native):
    sampler = UTILS[host].make_sampler(**options)
    mx.random.seed(0)
    expected = sampler(LOGPROBS)
    with patched(native, host) as launches:
        assert_same_distribution(expected, sampler(LOGPROBS))
    assert "token_stats" in launches


@pytest.mark.parametrize("module", [ar, server])
@pytest.mark.parametrize("filters", [{"top_p": 1.0}, {"top_p": 0.8, "top_k": 5}])
def test_a_seeded_sampler_draws_alike_and_by_position(module, filters, native):
    sampler = module._PositionedTargetSampler(temperature=1.5, seed=3, **filters)

    def at(positions):
        rows = len(positions)
        return sampler.sample_target(LOGPROBS[:rows], row_ids=[0] * rows, positions=positions)

    mx.random.seed(0)
    expected = sampler(LOGPROBS)
    with patched(native, VLM) as launches:
        assert_same_distribution(expected, sampler(LOGPROBS))
        launches.clear()
        drawn = at(range(DRAWS))
        assert launches.count("token_stats") == 1
        assert_same_distribution(expected, drawn)
        assert at(range(20, 40)).tolist() == drawn[20:40].tolist()


@pytest.mark.parametrize("host", UTILS)
def test_filters_keep_the_hosts_tokens(host, native):
    def filtered():
        inputs = [coarse_logprobs(dtype) for dtype in (mx.float32, mx.bfloat16)]
        inputs += [inputs[0][0], inputs[0][None]]
        kept = [UTILS[host].apply_top_p(x, 0.9) for x in inputs]
        return kept + [UTILS[host].apply_top_k(x, k) for x in inputs for k in (1, 200, 1000)]

    expected = filtered()
    with patched(native, host) as launches:
        for theirs, ours in zip(expected, filtered(), strict=True):
            assert ours.dtype == theirs.dtype
            assert mx.array_equal(ours, theirs)
    assert set(launches) == {"find_cutoff", "top_tokens"}


def test_a_bad_setting_still_gets_the_hosts_error():
    with patch(LM), pytest.raises(ValueError, match="`top_k` has to be"):
        lm_utils.make_sampler(1.0, top_k=8)(LOGPROBS)
    with patch(LM) as applied:  # That error has left MLX's random state unreadable.
        assert not applied.skipped


@pytest.mark.only_on("native")
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_an_argmax_is_ours_on_a_cpu_and_the_hosts_on_a_gpu(dtype, backend, monkeypatch):
    x = coarse_logprobs(dtype, 1 << 14) / 64
    nemotron = tiny_models.nemotron().language_model
    calls = [
        lambda: lm_utils.greedy_sampler(x),
        lambda: vlm_utils.greedy_argmax(x),
        lambda: nemotron._sample_tokens(x),
    ]
    expected = [call().tolist() for call in calls]
    with patched(backend, LM, VLM, "nemotron_labs_diffusion") as launches:
        for name in ("cpu", "metal"):
            monkeypatch.setattr(payoff, "active_backend", partial(str, name))
            for call, ids in zip(calls, expected, strict=True):
                launches.clear()
                assert call().tolist() == ids
                assert bool(launches) == (name == "cpu")


@pytest.mark.only_on("fallback")
@pytest.mark.parametrize("host", UTILS)
def test_the_hosts_code_stays_where_pure_mlx_would_serve(host, backend):
    with patched(backend, host) as launches:
        UTILS[host].make_sampler(0.4, top_p=0.7, top_k=3)(LOGPROBS)
    assert not launches


def test_mlx_lm_generates_alone_in_batches_and_with_a_drafter(folder, native):
    model, tokenizer = mlx_lm.load(str(folder))
    best = {"temp": 2.0, "top_k": 1}  # Sampled, and yet the same on both sides.

    def alone():
        sampler = lm_utils.make_sampler(**best)
        return mlx_lm.generate(model, tokenizer, PROMPT, max_tokens=6, sampler=sampler)

    def batched():
        step = batches.lm_batch(model, PROMPT, [best, {"temp": 0.0}, {"temp": 1, "top_p": 1e-3}])
        return [step() for _ in range(4)]

    def speculative():
        options = {"max_tokens": 6, "sampler": lm_utils.make_sampler(**best)}
        return [
            x[::2] for x in speculative_generate_step(mx.array(PROMPT), model, model, **options)
        ]

    for generate in (alone, batched, speculative):
        expected = generate()
        with patched(native, LM) as launches:
            assert generate() == expected
        leaders = "leaders_and_cutoff" if generate is batched else "top_tokens"
        assert {leaders, "token_stats"} <= set(launches)


def test_mlx_vlm_generates_alone_and_in_batches(folder, native):
    model, processor = load_vlm(folder)

    def alone(**seed):
        options = {"max_tokens": 6, "temperature": 2.0, "top_k": 1} | seed
        return mlx_vlm.generate(model, processor, tiny_models.PROMPT, **options).text

    def batched(build):
        step = build(model, processor, PROMPT, [{"temp": 2.0, "top_k": 1}, {"temp": 0.0}])
        return [step() for _ in range(4)]

    in_batches = [
        partial(batched, build) for build in (host_steps.vlm_batch, batches.vlm_server_batches)
    ]
    for generate in (alone, partial(alone, seed=1), *in_batches):
        expected = generate()
        with patched(native, VLM) as launches:
            assert generate() == expected
        assert {"top_tokens", "token_stats"} <= set(launches)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_mlx_vlms_top_logprobs_are_identical_with_ties_and_masks(folder, dtype, native):
    model, processor = load_vlm(folder)
    model.set_dtype(dtype)

    def two_tokens_only(_, logits):
        return mx.where(mx.arange(logits.shape[-1]) // 2 == 5, logits, -mx.inf)

    def generate():
        batch = ar.BatchGenerator(model.language_model, processor, top_logprobs_k=20)
        inputs = {"inputs_embeds": model.get_input_embeddings(mx.array([PROMPT])).inputs_embeds}
        batch.insert([PROMPT] * 2, [3, 5], [inputs] * 2, [None, [two_tokens_only]])
        found = []
        while batch.has_work:
            found += [(x.uid, x.token, x.token_logprob, x.top_logprobs) for x in batch.next()[1]]
        return found

    expected = generate()
    assert [len(top) for *_, top in expected] == [20] * 8
    with patched(native, VLM) as launches:
        assert generate() == expected
    assert launches.count("top_tokens") >= 5


@pytest.mark.parametrize("host", UTILS)
def test_a_sampler_made_under_the_patch_is_one_draw_and_the_hosts_again_after_it(host, native):
    options = {"temp": 2.0, "top_p": 0.9, "top_k": 4, "min_p": 0.45}
    mx.random.seed(0)
    expected = UTILS[host].make_sampler(**options)(LOGPROBS)
    with patch(host) as applied:
        sampler = UTILS[host].make_sampler(**options)
        assert_same_distribution(expected, sampler(LOGPROBS))
    assert list(applied.served.items()) == [(f"{UTILS[host].__name__}.make_sampler", 1)]
    mx.random.seed(0)
    assert mx.array_equal(sampler(LOGPROBS), expected)


def test_on_a_gpu_only_a_sampler_that_sorts_is_replaced(native, monkeypatch):
    with patch(LM) as applied:
        monkeypatch.setattr(payoff, "active_backend", lambda: "metal")
        lm_utils.make_sampler(1.0, min_p=0.1)(LOGPROBS)
        lm_utils.make_sampler(1.0, top_p=0.9)(LOGPROBS)
    assert (applied.served.total(), applied.declined) == (1, {payoff.PLAIN_DRAW.reason: 1})


MIXED = [
    {"temp": 3.0, "top_p": 0.6, "top_k": 4},
    {"temp": 0.5},
    {"temp": 0.0},
    {"temp": 3.0, "min_p": 0.45},
    {"temp": 2.0, "top_k": 2},
]


def lm_step(samplers, logprobs):
    """The tokens of one step of mlx-lm's batch, whose model gives these log-probabilities."""
    count = len(samplers)
    return GenerationBatch(
        *(lambda *_, **__: logprobs[:count, None], list(range(count)), mx.zeros(count, mx.uint32)),
        *([], [[] for _ in samplers], samplers, lm_utils.greedy_sampler, [[]] * count),
        *([StopSequences()] * count, [9] * count),
    )._next_tokens


@pytest.mark.only_on("native", "simulated", "gpu")
def test_a_batch_of_different_requests_is_one_draw(backend):
    rows = 4 if backend.simulated else 800
    early = [lm_utils.make_sampler(**x) for x in MIXED]
    with patched(backend, LM) as launches:
        mx.random.seed(0)
        ids = lm_step(early * rows, LOGPROBS).reshape(rows, -1)
    assert sorted(launches) == ["mark_tokens", "token_stats", "top_tokens"]
    for column, sampler in enumerate(early):
        if backend.simulated:  # Too few draws for the rare tokens.
            assert set(ids[:, column].tolist()) <= set(sampler(LOGPROBS).tolist())
        else:
            assert_same_distribution(sampler(LOGPROBS[:rows]), ids[:, column])


def test_a_sampler_that_we_do_not_know_serves_its_own_row_alone(native):
    best = lm_utils.make_sampler(1.0, top_k=1)
    worst = wraps(best)(lambda logprobs: best(-logprobs))
    xtc = lm_utils.make_sampler(1.0, top_k=1, xtc_probability=1.0, xtc_threshold=0.18)
    with patch(LM) as applied:
        assert lm_step([best, worst, None, xtc], LOGPROBS).tolist() == [1, 2, 1, 3]
        with pytest.raises(ValueError, match="`top_k` has to be"):
            lm_step([best, lm_utils.make_sampler(1.0, top_k=8)], LOGPROBS)
        mx.random.seed(0)  # The host's error has spoiled the random state.
    assert applied.served["mlx_lm.generate.GenerationBatch._step"] == 1
    assert applied.declined[samplers.UNKNOWN_SAMPLER.reason] == 3

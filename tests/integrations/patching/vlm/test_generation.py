"""Whole generations through `mlx_vlm.generate`, patched and not."""

from collections import Counter

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_vlm.generate import diffusion

from mlx_commit import patch
from tests.integrations import tiny_models
from tests.integrations.patching.watching import patched
from tests.integrations.tiny_models import generate_ids

UNSURE, SURE = 1, 40  # Scales of the logits.
NO_END = {"eos_token_id": tiny_models.VOCAB_SIZE}
EARLY_STOP = {"generation_config": {"stability_threshold": 0, "confidence_threshold": 1e-9}}

pytestmark = pytest.mark.only_on("native", "gpu")


def gemma(sharpness, **config):
    # Its tied head starts out much sharper than the others'.
    return tiny_models.diffusion_gemma(sharpness=sharpness / 10, **config)


def quantized_gemma(sharpness):
    model = gemma(sharpness)
    nn.quantize(model, 32, 8, class_predicate=lambda path, _: path.endswith("embed_tokens"))
    assert model.prefers_logits_self_conditioning
    return model


def llada2(sharpness):
    return tiny_models.llada2(sharpness=sharpness, **NO_END)


def nemotron(sharpness):
    model = tiny_models.nemotron(sharpness=sharpness, **NO_END)
    model.language_model.greedy_score_chunks = 4  # As with a vocabulary of real size.
    return model


def bfloat16_nemotron(sharpness):
    model = nemotron(sharpness)
    model.set_dtype(mx.bfloat16)
    return model


def generate(model, **options):
    return generate_ids(model, stopping_criteria=lambda _: False, max_denoising_steps=8, **options)


STATS, SOFTMAX = "token_stats", "token_probabilities"
ENTROPY_BOUND = {"diffusion_sampler": "entropy-bound"}
CASES = [
    (gemma, {}, {STATS, SOFTMAX, "accept_threshold"}),
    (gemma, ENTROPY_BOUND, {STATS, SOFTMAX, "accept_ranked"}),
    (quantized_gemma, {}, {STATS, SOFTMAX, "accept_threshold"}),
    (quantized_gemma, {"diffusion_compile": True}, {STATS, SOFTMAX, "accept_threshold"}),
    (llada2, {}, {STATS}),
    (llada2, {"editing_threshold": 0.5}, {STATS}),
    (nemotron, {}, {STATS}),
    (nemotron, {"sampler": "cumulative"}, {STATS}),
    (nemotron, {"head_scoring": "chunked"}, {STATS}),
    (nemotron, {"generation_mode": "linear_speculative"}, {STATS}),
    (bfloat16_nemotron, {}, {STATS}),
]


@pytest.mark.parametrize("sharpness", [UNSURE, SURE])
@pytest.mark.parametrize(("build", "options", "kernels"), CASES)
def test_greedy_tokens_are_identical_and_come_from_our_kernels(
    build, options, kernels, sharpness, backend, caplog
):
    model = build(sharpness)
    expected = generate(model, **options)
    assert len(expected) == 16
    assert not backend.launches
    with patched(backend, model.config.model_type) as launches:
        assert generate(model, **options) == expected
    if backend.name != "cpu" and options.get("generation_mode") == "linear_speculative":
        kernels = set()  # It needs only an argmax, which a GPU leaves to MLX.
    assert set(launches) == kernels
    assert "compilation failed" not in caplog.text


@pytest.mark.parametrize("build", [gemma, llada2, nemotron])
def test_sharpened_logits_commit_several_tokens_a_step(build, backend):
    with patched(backend, build(SURE).config.model_type) as launches:
        generate(build(UNSURE))
        unsure = launches.count(STATS)
        launches.clear()
        generate(build(SURE))
    assert launches.count(STATS) < unsure


@pytest.mark.parametrize("build", [gemma, llada2, nemotron])
def test_sampling_is_seeded_and_undo_restores_the_hosts_draws(build, backend):
    model, options = build(1), {"temperature": 1.3, "top_k": 20, "top_p": 0.9, "max_tokens": 8}
    before = generate(model, **options)
    with patched(backend, model.config.model_type) as launches:
        first, again, other = (generate(model, seed=seed, **options) for seed in (0, 0, 1))
    assert first == again != other
    launches.clear()
    assert generate(model, **options) == before
    assert not launches


@pytest.mark.parametrize("options", [{}, ENTROPY_BOUND])
@pytest.mark.parametrize(("temperature", "reads"), [(0.0, 1), (1.0, 1), (0.7, 2)])
def test_diffusion_gemmas_helpers_share_their_read_of_the_logits(
    options, temperature, reads, backend
):
    # With EARLY_STOP each step also asks for the entropy. A draw at a temperature other than the
    # scores' is a read of its own.
    with patched(backend, "diffusion_gemma") as launches:
        generate(gemma(UNSURE, **EARLY_STOP), temperature=temperature, **options)
    steps = launches.count("accept_threshold") + launches.count("accept_ranked")
    assert steps == 14
    assert launches.count(STATS) == reads * steps


@pytest.mark.parametrize("temperature", [0.7, 1.0])
def test_shared_statistics_are_those_of_the_step_and_its_draw(temperature, monkeypatch):
    model, checked = gemma(10, **EARLY_STOP), Counter()

    def compared(ours, theirs):
        def call(*args):
            checked[theirs.__name__] += 1
            result = ours(*args)
            assert mx.allclose(result, theirs(*args), atol=2e-5)
            return result

        return call

    helpers = diffusion._diffusion_token_probability, diffusion._diffusion_token_entropy
    with patch("diffusion_gemma"), monkeypatch.context() as spies:
        for theirs in helpers:
            name = theirs.__name__
            spies.setattr(diffusion, name, compared(getattr(diffusion, name), theirs))
        generate(model, temperature=temperature)
    assert len(checked) == 2
    assert min(checked.values()) > 2


@pytest.mark.only_on("fallback")
@pytest.mark.parametrize("build", [gemma, quantized_gemma, llada2, nemotron])
def test_the_hosts_code_stays_where_pure_mlx_would_serve(build, backend):
    model = build(UNSURE)
    expected = generate(model, temperature=0.9)
    with patched(backend, model.config.model_type) as launches:
        assert generate(model, temperature=0.9) == expected
    assert not launches

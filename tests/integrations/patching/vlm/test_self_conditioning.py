"""DiffusionGemma's sparse self-conditioning, on a vocabulary larger than its resolution."""

import math

import mlx.core as mx
import pytest

from mlx_commit import patch, token_stats
from mlx_commit.backends.dispatch import dispatch
from mlx_commit.benchmark import whole_step
from mlx_commit.contract.capping import CAP_LOGITS, Cap
from tests.integrations import tiny_models
from tests.integrations.patching.watching import patched

VOCAB, WIDTH = 8192, 64

pytestmark = pytest.mark.only_on("native", "gpu")


def build(bits=None):
    model = whole_step.build_model(8, WIDTH, VOCAB)
    if bits:
        decoder = model.model.decoder
        decoder.embed_tokens = decoder.embed_tokens.to_quantized(32, bits)
    return model


def signal(model):
    """What the next step's self-conditioning layer is given."""
    decoder = model.model.decoder
    decoder.self_conditioning = lambda _, expected: expected
    logits = 4 * mx.random.normal((1, 8, VOCAB), key=mx.random.key(0))
    passed = model.diffusion_self_conditioning(logits, model.diffusion_prepare_self_conditioning())
    arguments = (passed, None) if model.prefers_logits_self_conditioning else (None, passed)
    return decoder._embed_canvas(mx.arange(8)[None], *arguments)


@pytest.mark.parametrize("bits", [None, 4, 8])
def test_the_sparse_signal_is_close_to_the_hosts_and_needs_no_dense_product(bits, backend):
    model = build(bits)
    expected = signal(model)
    with patched(backend, "diffusion_gemma", self_conditioning="sparse") as launches:
        errors = mx.linalg.norm(signal(model) - expected, axis=-1)
    assert 0 < (errors / mx.linalg.norm(expected, axis=-1)).max() < 0.05
    assert "pick_tokens" in launches
    assert "token_probabilities" not in launches


@pytest.mark.parametrize("bits", [None, 8])
def test_it_runs_under_generate(bits, backend):
    options = {"max_tokens": 8, "max_denoising_steps": 3, "stopping_criteria": lambda _: False}
    with patched(backend, "diffusion_gemma", self_conditioning="sparse") as launches:
        assert len(tiny_models.generate_ids(build(bits), **options)) == 8
    assert launches.count("pick_tokens") == 2


@pytest.mark.only_on("native")
@pytest.mark.parametrize("mode", ["exact", "sparse"])
def test_only_the_sparse_mode_replaces_the_softcap(mode, backend):
    model, canvas = build(), mx.arange(8)[None]
    expected = model.diffusion_decoder_logits(canvas)
    with patched(backend, "diffusion_gemma", self_conditioning=mode) as launches:
        found = model.diffusion_decoder_logits(canvas)
        mx.eval(token_stats(found))  # The fixture asks that some kernel has run.
    assert ("cap_logits" in launches) == (mode == "sparse")
    assert mx.allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_the_softcap_spares_logits_that_are_still_in_use(dtype, backend):
    values = [-math.inf, -90.0, -1.0, 0.0, 0.5, 40.0, math.inf] * 9
    logits = mx.array(values, dtype) + 0
    capped = dispatch(CAP_LOGITS, CAP_LOGITS.Operands(logits=logits), Cap(30), None).capped
    assert capped.tolist() == pytest.approx([30 * math.tanh(x / 30) for x in values], abs=2e-5)
    assert logits.tolist() == values


def test_the_newest_patch_decides():
    model = build()
    with patch("diffusion_gemma"):
        exact = signal(model)
        with patch("diffusion_gemma", self_conditioning="sparse"):
            assert not mx.array_equal(signal(model), exact)
        assert mx.array_equal(signal(model), exact)


def test_the_benchmark_measures_every_side():
    found = whole_step.measure(build())
    assert list(found.sides) == ["host", "exact", "sparse"]
    assert found.agreement("exact") == 1
    assert all(cost.peak_bytes >= 8 * VOCAB * 4 for cost in found.sides.values())

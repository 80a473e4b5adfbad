"""A DiffusionGemma step with the real output head and a tiny random body, against that head."""

from functools import cache

import mlx.core as mx
import pytest

from mlx_commit.decoding import Stopping

whole_step = pytest.importorskip("mlx_commit.benchmark.whole_step")
diffusion_gemma = pytest.importorskip("mlx_commit.integrations.diffusion_gemma")
built = cache(whole_step.build_model)  # Drawing its weights takes longer than several steps.


@pytest.fixture
def shape(run):
    canvas, vocab = run.shape(whole_step.CANVAS, whole_step.VOCAB)
    return canvas, 64 if run.is_dry else whole_step.WIDTH, vocab


def test_through_mlx_vlm(run, shape):
    model = built(*shape)
    if run.device == "gpu":
        whole_step.measure(model)  # Compiles the kernels, which takes far longer than a step.
    # The sparse side has the targets. The others take most of the time, and run once.
    others = whole_step.measure(model, [side for side in whole_step.SIDES if side != "sparse"])
    found = whole_step.measure(model, ["sparse"], turns=1 if run.is_dry else 3)
    found = found._replace(sides=others.sides | found.sides)
    # On a GPU, rounding may decide a near tie the other way. A wrong kernel would do so everywhere.
    assert found.agreement("exact") >= (1 if run.device == "cpu" else 0.9)
    assert run.is_dry or 5 < found.entropy < 9

    run.note("DiffusionGemma's head", found.head_seconds, " s")
    for side, cost in found.sides.items():
        run.note(f"a step through mlx-vlm, {side}", cost.seconds, " s")
        if side != "sparse":
            run.note(f"a step through mlx-vlm, {side}: memory", cost.peak_bytes / 1e6, " MB")
    sparse = found.sides["sparse"]
    work = "a sparse DiffusionGemma step"
    run.judge(f"{work}: time over its head", sparse.seconds / found.head_seconds, "mlx-vlm")
    run.judge(f"{work}: memory", sparse.peak_bytes / 1e6, "mlx-vlm")
    run.note(f"{work}: the host's tokens", 100 * found.agreement("sparse"), "%")


def test_through_our_loop(run, shape):
    canvas, dim, _ = shape
    module = built(*shape)
    lm = diffusion_gemma.DiffusionLM(module, None, {}, "sparse")
    decoding, hidden = lm.decode_blocks([(5, 9)], Stopping(10**6)), mx.ones((1, canvas, dim))

    def step():
        next(decoding)
        mx.synchronize()

    step()
    measured = run.ratio(step, lambda: module.model.decoder.embed_tokens.as_linear(hidden), 2.5)
    run.judge("a sparse DiffusionGemma step: time over its head", measured, "decode_blocks")

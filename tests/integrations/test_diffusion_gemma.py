import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_commit import CommitPolicy, EntropyBound
from mlx_commit.decoding import Canvas, CanvasRow, Sampling, Stopping, decode_canvas
from mlx_commit.integrations.diffusion_gemma import DiffusionGemmaCanvas
from tests.decoding.toys import host_reads
from tests.integrations import tiny_models

CANVAS = Canvas(tiny_models.CANVAS_LENGTH, vocab_size=tiny_models.VOCAB_SIZE)
STOPPING = Stopping(24, max_repeats=None)  # past the sliding window of 16
POLICY = CommitPolicy(stagnation_threshold=2)


@pytest.fixture(scope="module")
def module():
    return tiny_models.diffusion_gemma(sharpness=3)


def test_cached_steps_match_the_model_run_from_scratch(module):
    adapter, conditioned = DiffusionGemmaCanvas(module), []

    def checked(rows, state):
        logits, signal = adapter(rows, state)
        expected = module(
            input_ids=mx.array([rows[0].context]),
            canvas_ids=mx.array([rows[0].canvas]),
            self_conditioning_embeddings=state,
        )
        assert mx.allclose(logits, expected.logits, atol=2e-3)
        conditioned.append(state is not None and bool(state.any()))
        return logits, signal

    decoding = decode_canvas(checked, [(5, 9, 20)], CANVAS, STOPPING, commit=POLICY).finish()
    assert len(decoding.result.token_ids) == 24
    assert {step.reason for step in decoding.result.steps} == {"budget", "wait", "jump"}
    assert any(conditioned)


@pytest.mark.parametrize("quantized", [False, True])
def test_the_state_is_the_hosts_self_conditioning(quantized):
    module = tiny_models.diffusion_gemma()
    if quantized:
        nn.quantize(module, 32, 8, class_predicate=lambda path, _: path.endswith("embed_tokens"))
    adapter, row = DiffusionGemmaCanvas(module), CanvasRow(0, (5, 9), (*range(8),), 8)
    first, signal = adapter((row,), None)
    second, _ = adapter((row,), signal)
    expected = module(
        input_ids=mx.array([row.context]),
        canvas_ids=mx.array([row.canvas]),
        self_conditioning_logits=first / adapter.temperature,
    )
    assert mx.allclose(second, expected.logits, atol=1e-3)
    assert not mx.allclose(second, first, atol=1e-3)


@pytest.mark.parametrize("commit", [POLICY, EntropyBound(2.0)], ids=["policy", "rule"])
def test_a_row_is_the_same_alone_as_in_a_batch(module, commit):
    def run(prompts):
        model, sampling = DiffusionGemmaCanvas(module), Sampling(0.8, seed=1)
        decoding = decode_canvas(model, prompts, CANVAS, STOPPING, commit=commit, sampling=sampling)
        return [result.token_ids for result in decoding.finish().results]

    prompts = [(5, 9, 20, 33), (7,), (*range(10, 30),)]
    assert run(prompts) == [run([prompt])[0] for prompt in prompts]


def test_the_adapter_adds_no_read_back(module):
    def run():
        model = DiffusionGemmaCanvas(module)
        return decode_canvas(model, [(5, 9)], CANVAS, STOPPING, commit=POLICY).finish().result

    passes = run().forward_passes
    with host_reads() as reads:
        run()
    assert reads == ["tolist"] * passes

import random

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_vlm.models.diffusion_gemma.processing_diffusion_gemma import DiffusionGemma4Processor

from mlx_commit import Threshold, available_backends
from mlx_commit.benchmark.timing import on_backend, peak_bytes
from mlx_commit.decoding import Sampling, Stopping
from mlx_commit.integrations.diffusion_gemma import DiffusionLM
from tests.decoding.toys import host_reads
from tests.integrations import tiny_models

PROMPT = (5, 9, 20, 33)
CONFIGS = {
    "flat": {"max_denoising_steps": 6, "t_max": 0.9, "t_min": 0.5, "confidence_threshold": 0.3},
    "nested": {
        "max_denoising_steps": 7,
        "sampler_config": {"_cls_name": "EntropyBoundSamplerConfig", "entropy_bound": 0.5},
        "linear_temperature_schedule_config": {"t_max": 1.2, "t_min": 0.3},
        "diffusion_stopping_config": {"stability_threshold": 2, "confidence_threshold": 0.5},
    },
    "no early stop": {"max_denoising_steps": 4},
}


def build(config="flat", bits=None, sharpness=4, **settings):
    module = tiny_models.diffusion_gemma(
        sharpness=sharpness, generation_config=CONFIGS[config], **settings
    )
    # Otherwise the tied head only echoes its input, whatever the self-conditioning is.
    norm = module.model.decoder.norm
    norm.weight = norm.weight * mx.sign(mx.random.normal(norm.weight.shape, key=mx.random.key(0)))
    if bits:
        nn.quantize(module, 32, bits, class_predicate=lambda path, _: path.endswith("embed_tokens"))
    return DiffusionLM(module, tiny_models.tokenizer(), {})


def hosts_noise(row, count):
    return mx.random.randint(0, tiny_models.VOCAB_SIZE, (1, count))[0]


@pytest.mark.parametrize(
    ("sampler", "commit"), [("entropy-bound", None), ("confidence-threshold", Threshold())]
)
@pytest.mark.parametrize(("config", "bits"), [("flat", None), ("nested", 8), ("no early stop", 4)])
def test_the_tokens_and_steps_are_the_hosts(sampler, commit, config, bits, monkeypatch):
    lm, longest = build(config, bits), 0
    host_step, host_steps = type(lm.module).diffusion_decoder_logits, []

    def counted(self, canvas, **keywords):
        host_steps.append(tuple(canvas[0].tolist()))
        return host_step(self, canvas, **keywords)

    monkeypatch.setattr(type(lm.module), "diffusion_decoder_logits", counted)
    for seed in range(2):
        host_steps.clear()
        expected = tiny_models.generate_ids(
            lm.module, max_tokens=29, seed=seed, diffusion_sampler=sampler
        )
        model, blocks = lm.block_model(), []

        def recorded(rows, model=model, blocks=blocks):
            blocks.append(rows[0].block)
            return model(rows)

        mx.random.seed(seed)
        stopping = Stopping(29, (tiny_models.EOS_ID,))
        decoding = lm.decode_blocks(
            [PROMPT], stopping, commit=commit, noise=hosts_noise, model=recorded
        )
        token_ids = decoding.finish().result.token_ids
        assert [token for token in token_ids if token != tiny_models.EOS_ID] == expected
        assert blocks == host_steps
        assert model.encoder_passes == -(-len(token_ids) // tiny_models.CANVAS_LENGTH)
        longest = max(longest, len(expected))
    assert longest > 2 * tiny_models.CANVAS_LENGTH


def test_the_early_stop_of_the_config_ends_blocks():
    stop = {"stability_threshold": 1, "confidence_threshold": 0.5}
    config = {"max_denoising_steps": 30, "sampler_config": {"entropy_bound": 99}}
    module = tiny_models.diffusion_gemma(
        sharpness=10, generation_config=config | {"diffusion_stopping_config": stop}
    )
    expected = tiny_models.generate_ids(module, max_tokens=24, diffusion_sampler="entropy-bound")
    mx.random.seed(0)
    lm = DiffusionLM(module, tiny_models.tokenizer(), {})
    decoding = lm.decode_blocks([PROMPT], Stopping(24, (tiny_models.EOS_ID,)), noise=hosts_noise)
    result = decoding.finish().result
    assert [token for token in result.token_ids if token != tiny_models.EOS_ID] == expected
    assert 2 <= next(step.number for step in result.steps if step.length) < 30


def test_the_last_block_shrinks_as_the_hosts_does():
    lm = build("no early stop", canvas_length=80)
    expected = tiny_models.generate_ids(lm.module, max_tokens=9, block_length=None)
    mx.random.seed(0)
    stopping = Stopping(9, (tiny_models.EOS_ID,))
    decoding = lm.decode_blocks([PROMPT], stopping, commit=Threshold(), noise=hosts_noise)
    assert decoding.finish().result.token_ids == expected


def test_a_row_is_the_same_whenever_it_joins():
    lm, sampling = build(), Sampling(1.0, seed=1, score_temperature=1.0)
    decoding = lm.decode_blocks([(7,), PROMPT], Stopping(10), sampling=sampling)
    for _ in range(5):
        next(decoding)
    decoding.admit(PROMPT)
    _, early, late = decoding.finish().results
    assert early.token_ids == late.token_ids


def test_a_step_has_one_read_back():
    lm = build()
    passes = lm.decode_blocks([PROMPT], Stopping(10)).finish().result.forward_passes
    with host_reads() as reads:
        lm.decode_blocks([PROMPT], Stopping(10)).finish()
    assert reads == ["tolist"] * passes


@pytest.mark.parametrize("bits", [None, 8])
def test_sparse_self_conditioning_is_close_to_exact(bits):
    def confidence(lm):
        return lm.decode_blocks([PROMPT], Stopping(8)).finish().result.confidence

    exact = build("no early stop", bits)
    sparse = exact.with_self_conditioning("sparse")
    assert confidence(sparse) == pytest.approx(confidence(exact), abs=0.02)
    with pytest.raises(ValueError, match="self_conditioning"):
        exact.with_self_conditioning("rough")


def test_sixteen_bit_logits_get_no_float32_copy():
    if "cpu" not in available_backends():
        pytest.skip("the fallback works in float32")
    vocab, width = 1 << 16, 32
    text_config = vars(build().module.config.text_config) | {"vocab_size": vocab}
    lm = build("no early stop", text_config=text_config, canvas_length=width)
    # MLX's CPU runs experts in float32 only, so just the head and its input have 16 bits.
    decoder = lm.module.model.decoder
    norm = decoder.norm
    decoder.embed_tokens.set_dtype(mx.bfloat16)
    decoder.norm = lambda hidden: norm(hidden).astype(mx.bfloat16)
    mx.eval(lm.module.parameters())
    sparse = lm.with_self_conditioning("sparse")

    def decode():
        sparse.decode_blocks([PROMPT], Stopping(width)).finish()

    with on_backend("cpu"):
        decode()
        assert peak_bytes(decode) < 1.5 * width * vocab * 2


class Pieces:
    """A tokenizer of whole pieces."""

    PIECES = ("<|channel>", "<channel|>", "thought", "\n", " ", "answer", " more")
    eos_token_ids = ()

    def decode(self, token_ids, **_):
        return "".join(self.convert_ids_to_tokens(token_ids))

    def convert_ids_to_tokens(self, token_ids):
        return [self.PIECES[token] for token in token_ids]


def test_the_thought_channel_is_stripped_as_by_the_host():
    lm, source = DiffusionLM(None, Pieces(), {}), random.Random(0)
    assert lm.decode([0, 2, 3, 1, 3, 5]) == "answer"
    for _ in range(400):
        token_ids = source.choices(range(7), k=source.randint(0, 10))
        expected = DiffusionGemma4Processor.clean_output(None, Pieces().decode(token_ids))
        assert lm.decode(token_ids) == expected
        stream = lm.text_stream()
        streamed = "".join(stream.add([token]) for token in token_ids) + stream.rest()
        # A space that was printed before the first channel came cannot be taken back.
        assert streamed == expected or (streamed.lstrip() == expected and token_ids[0] > 1)

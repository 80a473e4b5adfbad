"""A server that `mlx-commit run` has started compiles and checks no kernel of ours afterwards."""

import importlib
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import mlx_vlm
import pytest
from mlx_lm import sample_utils
from mlx_vlm.generate import ar
from mlx_vlm.speculative.drafters import qwen3_dflash

from mlx_commit.benchmark import batches
from mlx_commit.integrations.patching.vlm.self_conditioning import SPARSE_RESOLUTION
from tests.cli.running import run
from tests.gpu.stand_in import stand_in_gpu
from tests.integrations import saved_models, tiny_models
from tests.like_a_mac import half_precision_experts

PROMPT = [5, 9, 20, 5, 9]
REQUESTS = [{"temp": 1.0, "top_p": 0.9}, {"temp": 0.7, "top_k": 3, "min_p": 0.1}, {"temp": 0.0}]
TYPES = (mx.bfloat16, mx.float16, mx.float32)

generate = partial(tiny_models.generate_ids, max_tokens=4, max_denoising_steps=2)
pytestmark = pytest.mark.usefixtures("uncompiled")


@pytest.fixture
def uncompiled():
    """On a CPU, the hosts' compiled functions would wait for a C++ compiler for each type."""
    mx.disable_compile()
    yield
    mx.enable_compile()


def in_type(dtype, model):
    model.set_dtype(dtype)
    return model


def lm_requests(folder, dtype):
    model, tokenizer = mlx_lm.load(folder)
    drafters = None, in_type(dtype, model), in_type(mx.float16, mlx_lm.load(folder)[0])
    processors = sample_utils.make_logits_processors({3: 1.0}, repetition_penalty=1.2)
    for request in REQUESTS:
        for drafter in drafters:
            options = {"sampler": sample_utils.make_sampler(**request), "draft_model": drafter}
            options |= {"max_tokens": 5, "logits_processors": processors}
            *_, last = mlx_lm.stream_generate(model, tokenizer, PROMPT, **options)
    importlib.import_module("mlx_lm.server")._format_top_logprobs(last.logprobs, 3, tokenizer)
    step = batches.lm_batch(model, PROMPT, REQUESTS)
    mx.eval([step() for _ in range(3)])


def vlm_requests(folder, dtype):
    model, processor = mlx_vlm.load(folder)
    processor.stopping_criteria.reset([])
    step = batches.vlm_server_batches(in_type(dtype, model), processor, PROMPT, REQUESTS)
    mx.eval([step() for _ in range(3)])
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "vocab_size": 64}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"block_size": 4, "mask_token_id": 63, "target_layer_ids": [0], "num_target_layers": 2}
    drafter = in_type(dtype, qwen3_dflash.Model(qwen3_dflash.ModelConfig(**sizes)))
    drafting = {"draft_model": drafter, "draft_kind": "dflash", "max_tokens": 5}
    list(
        ar.generate_step(mx.array([PROMPT]), model, None, None, temperature=1, top_k=3, **drafting)
    )
    for build in (tiny_models.llada2, tiny_models.nemotron):
        generate(in_type(dtype, build()), temperature=0.8, top_p=0.9, top_k=5)
    gemma_requests(folder, dtype)


def gemma_requests(_, dtype):
    gemma, packed = (in_type(dtype, tiny_models.diffusion_gemma()) for _ in range(2))
    nn.quantize(packed, 32, 4, class_predicate=lambda path, _: path.endswith("embed_tokens"))
    generate(gemma)
    generate(packed, temperature=0.8, diffusion_sampler="entropy-bound")


@pytest.mark.parametrize(
    ("options", "host", "requests"),
    [
        ((), "mlx_lm", lm_requests),
        ((), "mlx_vlm", vlm_requests),
        (("--self-conditioning", "sparse"), "mlx_vlm", gemma_requests),
    ],
    ids=["mlx_lm", "mlx_vlm", "sparse"],
)
def test_requests_find_every_kernel_ready(options, host, requests, tmp_path, capsys, monkeypatch):
    folder = str(saved_models.save_llama(tmp_path, max_position_embeddings=256))
    late = []
    if options:  # A table with no more rows than the resolution is read whole.
        monkeypatch.setitem(tiny_models._SPARSE, "vocab_size", SPARSE_RESOLUTION + 1)

    def serve():
        assert mx.array_equal(mx.random.state[0], mx.random.key(0))
        assert "mlx_commit_settle_blocks" in gpu.first_uses
        gpu.first_uses = late
        for dtype in TYPES:
            requests(folder, dtype)

    monkeypatch.setattr(importlib.import_module(f"{host}.server"), "main", serve)
    with stand_in_gpu() as gpu, half_precision_experts():
        mx.random.seed(0)
        outcome = run(capsys, "run", *options, f"{host}.server")
    assert outcome.status == 0, outcome.err
    assert late == []
    assert "our kernels: 0." not in outcome.err


def test_help_compiles_nothing(capsys):
    with stand_in_gpu() as gpu:
        assert run(capsys, "run", "mlx_lm.server", "--help").status == 0
    assert gpu.first_uses == []

"""Which models get drafts, and what finding that out costs."""

import gc
import math
import weakref

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models import cache as host

from mlx_commit.integrations.caches import draft_limit, rereads
from tests.integrations.architectures import build
from tests.integrations.caches.rollbacks import Counted, merged, prefilled, text
from tests.integrations.saved_models import smollm


def limit(model, rows=None):
    caches = [host.make_prompt_cache(model) for _ in range(rows or 1)]
    return draft_limit(model, merged(caches) if rows else caches[0])


@pytest.mark.parametrize(("name", "widths"), [("llama", [3, 1]), ("mamba2", [3, 1, 1])])
def test_the_check_runs_once_and_touches_neither_the_cache_nor_the_random_state(name, widths):
    model = Counted(build(name))
    cache = prefilled(model, text(5))
    held = [dict(vars(layer)) for layer in cache]
    model.widths.clear()
    mx.random.seed(0)
    assert rereads(model, cache) == (name == "mamba2")
    assert not model.widths
    assert draft_limit(model, cache) == draft_limit(model, model.make_cache()) == math.inf
    assert model.widths == widths
    assert [vars(layer) for layer in cache] == held
    drawn = mx.random.uniform()
    mx.random.seed(0)
    assert drawn == mx.random.uniform()


def test_a_batch_and_another_kind_of_cache_are_checked_apart():
    model = Counted(build("llama", head_dim=32))
    for _ in range(2):
        assert limit(model) == limit(model, 2) == limit(model, 5) == math.inf
        assert draft_limit(model, [host.QuantizedKVCache(32, 4) for _ in range(2)]) == math.inf
    assert model.widths == [3, 1] * 3


def test_a_model_that_mlx_lm_cannot_batch_gets_drafts_as_a_batchs_only_row(caplog):
    model = build("gemma2")
    assert (limit(model, 1), limit(model, 2)) == (math.inf, 0)
    assert "no drafts in batches" in caplog.text


def test_the_verdict_does_not_keep_the_model_alive():
    model = build("qwen3_5")
    assert limit(model) == math.inf
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


class Remembering(Counted):
    """State that no cache holds, and so no rollback reaches."""

    def __call__(self, inputs, cache):
        return super().__call__((inputs + sum(self.widths)) % 90, cache)


class Peeking(Counted):
    def __call__(self, inputs, cache):
        return super().__call__((inputs + inputs[:, -1:]) % 90, cache)


class Narrow(Counted):
    def __call__(self, inputs, cache):
        return super().__call__(inputs.reshape(-1, 1), cache).reshape(len(inputs), 1, 96)


class Foreign(host.KVCache):
    __module__ = "elsewhere"


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
@pytest.mark.parametrize(
    ("wrap", "cause"),
    [
        (Remembering, "changed its logits"),
        (Peeking, "changed its logits"),
        (Narrow, "raised ValueError"),
        (lambda model: Counted(model, Foreign), "from a Foreign"),
    ],
)
def test_a_fault_means_no_drafts_and_one_warning(wrap, cause, dtype, caplog):
    model = wrap(build("llama"))
    model.set_dtype(dtype)
    assert limit(model) == limit(model) == 0
    draft_limit(model, [Foreign(), host.KVCache()])
    (record,) = caplog.records
    assert cause in record.message


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "qwen3_5", "falcon_h1"])
def test_rounding_is_no_fault(name):
    model = build(name)
    model.set_dtype(mx.bfloat16)
    nn.quantize(model, 32, 4)
    assert limit(model) == limit(model, 2) == math.inf


@pytest.mark.models
def test_smollm_passes_the_check():
    assert limit(smollm().module) == math.inf


def test_dynamic_rope_drafts_until_it_starts_to_scale(caplog):
    scaling = {"type": "dynamic", "factor": 4.0}
    model = build("llama", rope_scaling=scaling, max_position_embeddings=12)
    assert (limit(model), caplog.text) == (12, "")

    def first_logits(width):
        return model(mx.array([text(width)]), cache=prefilled(model, text(10)))[0, 0]

    assert mx.allclose(first_logits(1), first_logits(2), atol=1e-5)
    assert not mx.allclose(first_logits(1), first_logits(3), atol=1e-5)


def test_phi3small_sees_later_tokens_and_gets_no_drafts():
    model = build("phi3small")
    short, long = (model(mx.array([text(width)]))[0, 0] for width in (2, 3))
    assert not mx.allclose(short, long, atol=1e-3)
    assert limit(model) == 0

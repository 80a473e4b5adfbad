import json

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.models import cache

from mlx_commit.decoding import (
    ModelDrafter,
    PromptLookup,
    Sampling,
    Stopping,
    decode_causal_canvas,
    decode_tokens,
)
from mlx_commit.decoding.loops.repeats import is_loop
from mlx_commit.integrations import causal
from mlx_commit.integrations.causal import CachedModel, load_causal
from tests.decoding.toys import host_reads
from tests.integrations.architectures import build
from tests.integrations.saved_models import save_llama, save_sliding_llama, smollm

PROMPT = (5, 9, 20, 5, 9, 33, 5)


@pytest.fixture(params=[save_llama, save_sliding_llama])
def tiny(request, tmp_path):
    return load_causal(request.param(tmp_path))


def test_every_mode_gives_mlx_lms_tokens(tiny, monkeypatch):
    monkeypatch.setattr(causal, "PREFILL_CHUNK", 4)
    expected = [token for token, _ in generate_step(mx.array(PROMPT), tiny.module, max_tokens=24)]
    stopping = tiny.stopping(PROMPT, 24, max_repeats=None)
    for decoding in (
        decode_tokens(tiny.model(), PROMPT, stopping),
        decode_tokens(tiny.model(), PROMPT, stopping, drafter=PromptLookup()),
        decode_causal_canvas(tiny.model(), PROMPT, stopping, tiny.vocab_size),
    ):
        assert decoding.finish().result.token_ids == expected


def test_a_rejected_draft_is_trimmed_and_the_rest_is_not_run_again(tmp_path):
    module, fed = load_causal(save_llama(tmp_path)).module, []

    class Spy:
        layers = module.layers

        def __call__(self, token_ids, cache):
            fed.append(token_ids[0].tolist())
            return module(token_ids, cache=cache)

    model = CachedModel(Spy())
    model((1, 2, 3, 4, 5, 6), 4)
    after_rejection = model((1, 2, 3, 4, 9), 1)
    another_prompt = model((7, 8), 1)
    assert fed == [[1, 2], [3, 4, 5, 6], [9], [7], [8]]
    assert mx.allclose(after_rejection, module(mx.array([[1, 2, 3, 4, 9]]))[:, -1], atol=1e-5)
    assert mx.allclose(another_prompt, module(mx.array([[7, 8]]))[:, -1], atol=1e-5)


class Fed:
    """A module that logs how many tokens each call feeds it, and may have another cache."""

    def __init__(self, module, log, new_layer=cache.KVCache):
        self.module, self.log, self.new_layer = module, log, new_layer

    def make_cache(self):
        return [self.new_layer() for _ in self.module.layers]

    def __call__(self, token_ids, cache):
        self.log.append(token_ids.shape[1])
        layers = [layer[0] if hasattr(layer, "caches") else layer for layer in cache]
        return self.module(token_ids, cache=layers)


@pytest.mark.parametrize("noise", [0, 0.03], ids=["all kept", "some rejected"])
def test_a_model_drafter_trims_both_caches_and_reads_back_once_a_round(tmp_path, noise):
    lm, small = (load_causal(save_llama(tmp_path / name)) for name in "ab")
    head = small.module.lm_head
    head.weight += noise * mx.random.normal(head.weight.shape, key=mx.random.key(0))
    sampling, fed, drafter_fed = Sampling(frequency_penalty=0.3), [], []
    plain = decode_tokens(lm.model(), PROMPT, Stopping(24), sampling=sampling).finish().result
    model = CachedModel(Fed(lm.module, fed), vocab_size=lm.vocab_size)
    drafter = ModelDrafter(CachedModel(Fed(small.module, drafter_fed)), 3)
    decoding = decode_tokens(model, PROMPT, Stopping(24), sampling=sampling, drafter=drafter)
    next(decoding)
    with host_reads() as reads:
        result = decoding.finish().result
    assert result.token_ids == plain.token_ids
    assert result.logprobs == pytest.approx(plain.logprobs, abs=1e-4)
    assert reads == ["tolist"] * (result.forward_passes - 1)
    assert 6 < result.forward_passes < 20 if noise else result.forward_passes == 6
    assert max(fed[fed.index(len(PROMPT) - 1) + 1 :]) == 4
    assert max(drafter_fed[drafter_fed.index(len(PROMPT) - 1) + 1 :]) <= 2


def test_the_next_pass_is_queued_before_this_one_is_read(tmp_path):
    module = load_causal(save_llama(tmp_path)).module
    decode_tokens(CachedModel(module), (5,), Stopping(4)).finish()
    with host_reads() as log:
        decode_tokens(CachedModel(Fed(module, log)), (5,), Stopping(4)).finish()
    assert log == [1, 1, "tolist", 1, "tolist", 1, "tolist", "tolist"]


@pytest.mark.parametrize("window", [1, 3, 20])
def test_queueing_ahead_changes_no_token_and_leaves_the_model_usable(tiny, window):
    sampling = Sampling(0.9, top_p=0.9, repetition_penalty=3.0, repetition_window=window, seed=2)

    def run(model, stopping):
        return decode_tokens(model, PROMPT, stopping, sampling=sampling).finish().result.token_ids

    model, other = tiny.model(), tiny.model()
    expected = run(lambda token_ids, count: other(token_ids, count), Stopping(16))
    stop = expected[6]
    assert run(model, Stopping(16, (stop,))) == expected[: expected.index(stop) + 1]
    assert run(model, Stopping(16)) == expected


def module_with(kind, folder):
    if name := {"chunked": "llama4", "recurrent": "mamba"}.get(kind):
        return build(name)
    new_layer = {
        "plain": cache.KVCache,
        "concatenating": cache.ConcatenateKVCache,
        "quantised": lambda: cache.QuantizedKVCache(32, 8),
        "sliding": lambda: cache.RotatingKVCache(8),
        "list": lambda: cache.CacheList(cache.RotatingKVCache(8)),
    }[kind]
    return Fed(load_causal(save_llama(folder, head_dim=32)).module, [], new_layer)


@pytest.mark.parametrize(
    "kind", ["plain", "concatenating", "quantised", "sliding", "list", "chunked", "recurrent"]
)
def test_a_used_model_answers_as_a_new_one_with_every_kind_of_cache(tmp_path, kind):
    module, text = module_with(kind, tmp_path), [7 * n % 60 for n in range(24)]
    # Back within a window, to the start of a chunk, and behind what a chunked cache has dropped.
    for seen, kept in [(6, 3), (20, 16), (24, 15), (24, 10)]:
        model, token_ids = CachedModel(module), text[:seen]
        model(token_ids, 1)
        token_ids[kept:] = [61]  # the same list, which the model must not have held on to
        logits = model(token_ids, 1)
        assert mx.allclose(logits, CachedModel(module)(token_ids, 1), atol=1e-4), (seen, kept)


def test_the_context_limits_the_prompt_and_the_answer(tiny):
    assert tiny.stopping((1,) * 40, 100).max_tokens == 8
    with pytest.raises(ValueError, match=r"has 48 tokens and the model's context holds 48"):
        tiny.stopping((1,) * 48, 100)


@pytest.mark.models
def test_smollm_answers_as_under_mlx_lm():
    lm = smollm()
    prompt = lm.encode("What is the capital of France?")
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    assert list(prompt) == lm.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    result = decode_tokens(lm.model(), prompt, lm.stopping(prompt, 24)).finish().result
    expected = mlx_lm.generate(lm.module, lm.tokenizer, list(prompt), max_tokens=24)
    assert (lm.decode(result.token_ids), result.stop_reason) == (expected, "stop")


@pytest.mark.models
def test_the_guard_lets_a_million_through():
    lm = smollm()
    stopping = lm.stopping((1,), 16, max_repeats=5)
    (zero,), (word,) = lm.encode("0", chat=False), lm.encode(" very", chat=False)
    assert not is_loop(stopping, [zero] * 5, zero)
    assert is_loop(stopping, [word] * 5, word)


@pytest.mark.models
def test_the_guard_tells_a_table_from_a_loop():
    lm = smollm()
    stopping = lm.stopping((1,), 256, max_repeats="auto")

    def trips(text):
        token_ids = lm.encode(text, chat=False)
        return any(is_loop(stopping, token_ids[:i], token) for i, token in enumerate(token_ids))

    assert not trips("| Ann | | | | | |\n" + "| | | | | | |\n" * 20)
    assert trips("I am not sure. " * 14)


def update(path, **settings):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def test_every_file_may_name_an_end_token(tmp_path):
    save_llama(tmp_path, eos_token_id=[3, 4])
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 5}', "utf-8-sig")
    update(tmp_path / "special_tokens_map.json", eos_token={"content": "<6>"})
    assert load_causal(tmp_path).stop_token_ids == (1, 3, 4, 5, 6)


def test_a_chat_template_in_python_is_applied(tmp_path):
    update(save_llama(tmp_path) / "tokenizer_config.json", chat_template_type="deepseek_v32")
    lm = load_causal(tmp_path)
    messages = [{"role": "user", "content": " <5> "}]
    expected = lm.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert list(lm.encode(" <5> ")) == expected != [5]


def test_a_template_that_refuses_is_a_plain_error(tmp_path):
    (save_llama(tmp_path) / "chat_template.jinja").write_text("{{ raise_exception('No system') }}")
    with pytest.raises(ValueError, match="chat template failed: No system"):
        load_causal(tmp_path).encode("<5>", system_prompt="<6>")


def test_a_custom_tokenizer_runs_only_when_trusted(tmp_path, monkeypatch, caplog):
    folder = save_llama(tmp_path / "model")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    (folder / "backwards.py").write_text(
        "from transformers import PreTrainedTokenizerFast\n"
        "class Backwards(PreTrainedTokenizerFast):\n"
        "    def encode(self, text, **options):\n"
        "        return super().encode(text, **options)[::-1]\n"
    )
    classes = {"AutoTokenizer": [None, "backwards.Backwards"]}
    update(folder / "tokenizer_config.json", auto_map=classes)
    assert load_causal(folder).encode("<5> <6>") == (5, 6)
    assert "trust_remote_code" in caplog.text

    update(folder / "tokenizer_config.json", tokenizer_class="Backwards")
    with pytest.raises(ValueError, match="trust_remote_code"):
        load_causal(folder)
    assert load_causal(folder, trust_remote_code=True).encode("<5> <6>") == (6, 5)

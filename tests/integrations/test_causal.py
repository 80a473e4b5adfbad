import json

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.generate import generate_step

from mlx_commit.decoding import PromptLookup, decode_causal_canvas, decode_tokens
from mlx_commit.integrations import causal
from mlx_commit.integrations.causal import CachedModel, load_causal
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
    assert not stopping.is_loop([zero] * 5, zero)
    assert stopping.is_loop([word] * 5, word)


@pytest.mark.models
def test_the_default_guard_tells_a_table_from_a_loop():
    lm = smollm()
    stopping = lm.stopping((1,), 256)

    def trips(text):
        token_ids = lm.encode(text, chat=False)
        return any(stopping.is_loop(token_ids[:i], token) for i, token in enumerate(token_ids))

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
    assert "--trust-remote-code" in caplog.text

    update(folder / "tokenizer_config.json", tokenizer_class="Backwards")
    with pytest.raises(ValueError, match="--trust-remote-code"):
        load_causal(folder)
    assert load_causal(folder, trust_remote_code=True).encode("<5> <6>") == (6, 5)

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
    stopping = lm.stopping((1,), 16)
    (zero,), (word,) = lm.encode("0", chat=False), lm.encode(" very", chat=False)
    assert not stopping.is_loop([zero] * 5, zero)
    assert stopping.is_loop([word] * 5, word)

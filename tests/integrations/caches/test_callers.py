"""A `CachedModel` under each of its callers, some of which never say what is a guess."""

import pytest
from mlx_lm.models.cache import KVCache

from mlx_commit.decoding import (
    ModelDrafter,
    Sampling,
    Stopping,
    decode_causal_canvas,
    decode_tokens,
)
from mlx_commit.integrations.causal import CachedModel
from tests.integrations.architectures import VOCAB_SIZE, build
from tests.integrations.caches.rollbacks import Counted, assert_close, scripted_drafter, text

PROMPT = text(70)
STOPPING = Stopping(20, max_repeats=None)


def wrapped(model):
    return lambda token_ids, count: model(token_ids, count)


@pytest.fixture(scope="module", params=["gemma3_text", "llama4", "qwen3_5", "lfm2"])
def name(request):
    return request.param


def reads_the_prompt_once(module):
    return [width for width in module.widths if width > 32] == [len(PROMPT) - 1]


def test_a_wrapper_and_a_canvas_read_the_prompt_once(name):
    expected = decode_tokens(CachedModel(build(name)), PROMPT, STOPPING).finish().result.token_ids
    drafter = scripted_drafter(PROMPT + expected, [2, 0, 4])
    for decode in (
        lambda model: decode_tokens(wrapped(model), PROMPT, STOPPING, drafter=drafter),
        lambda model: decode_causal_canvas(model, PROMPT, STOPPING, VOCAB_SIZE, width=4),
    ):
        module = Counted(build(name))
        assert decode(CachedModel(module)).finish().result.token_ids == expected
        assert reads_the_prompt_once(module)


def test_a_draft_model_guesses_the_same_behind_a_wrapper(name):
    def drafts(wrap):
        small, sampling = Counted(build(name, seed=1)), Sampling(2.0, seed=0)
        model, drafter = CachedModel(build(name), vocab_size=VOCAB_SIZE), ModelDrafter(wrap(small))
        steps = list(decode_tokens(model, PROMPT, STOPPING, sampling=sampling, drafter=drafter))
        assert len({step.length for step in steps}) > 1
        return [step.input_ids for step in steps], small

    direct, module = drafts(CachedModel)
    assert max(width for width in module.widths if width != len(PROMPT) - 1) <= 3
    behind, module = drafts(lambda module: wrapped(CachedModel(module)))
    assert reads_the_prompt_once(module)
    assert direct == behind


@pytest.mark.parametrize("name", ["gemma3_text", "llama4", "lfm2", "deepseek_v41"])
def test_single_steps_can_be_taken_back_as_far_as_the_prompt(name):
    module, token_ids = Counted(build(name)), text(130)
    model, expected = CachedModel(module), CachedModel(build(name))(token_ids, 130)
    for length in [*range(70, 121), 118, 119, 103, 72, 70]:
        assert_close(model(token_ids[:length], 1)[0], expected[length - 1])
    assert reads_the_prompt_once(module)


def test_a_cache_that_cannot_go_back_gets_no_drafts_and_stays_right_behind_a_wrapper():
    class Stubborn(KVCache):
        __module__ = "elsewhere"

        def is_trimmable(self):
            return False

    module, stopping = Counted(build("llama"), Stubborn), Stopping(6, max_repeats=None)
    plain = decode_tokens(CachedModel(module), PROMPT, stopping).finish().result.token_ids
    for wrap, passes in [(lambda model: model, 6), (wrapped, 3)]:
        drafter = scripted_drafter(PROMPT + plain, [1])
        decoding = decode_tokens(wrap(CachedModel(module)), PROMPT, stopping, drafter=drafter)
        result = decoding.finish().result
        assert (result.token_ids, result.forward_passes) == (plain, passes)

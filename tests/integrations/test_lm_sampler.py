import inspect

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm import sample_utils
from mlx_lm.models import llama

from mlx_commit.integrations.lm_sampler import make_sampler
from tests.integrations import tiny_models
from tests.integrations.patching.comparison import DRAWS, assert_same_distribution

LOGPROBS = mx.log(mx.array([0.06, 0.3, 0.03, 0.2, 0.15, 0.04, 0.12, 0.1]))

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.only_on("fallback", "native", "gpu")]


def test_it_takes_mlx_lms_arguments():
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (make_sampler, sample_utils.make_sampler)
    )
    assert ours == theirs


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temp": 0.0, "top_p": 0.5, "top_k": 3},
        {"temp": 0.7},
        {"temp": 1.0, "top_p": 1.0, "top_k": -1},
        {"temp": 1.0, "top_p": 0.7},
        # Applied after the temperature, each of these three would keep other tokens.
        {"temp": 0.4, "top_p": 0.7},
        {"temp": 3.0, "top_p": 0.7},
        {"temp": 3.0, "min_p": 0.45},
        # And so would top_p, applied after top_k or min_p.
        {"temp": 1.0, "top_p": 0.6, "top_k": 4},
        {"temp": 1.0, "top_p": 0.6, "min_p": 0.35},
        {"temp": 2.0, "top_p": 0.9, "top_k": 3, "min_p": 0.1},
        {"temp": 1.0, "min_p": 1.0},
        {"temp": 1.0, "min_p": 0.9, "min_tokens_to_keep": 3},
        {"temp": 1.0, "min_p": 0.9, "min_tokens_to_keep": 8},
        {"temp": 1.0, "min_p": 0.9, "min_tokens_to_keep": 4, "top_p": 0.4},
        {"temp": 1.0, "min_p": 0.9, "min_tokens_to_keep": 4, "top_k": 3},
        {"temp": 1.0, "xtc_probability": 1.0, "xtc_threshold": 0.13, "xtc_special_tokens": [3]},
    ],
    ids=repr,
)
def test_it_draws_from_mlx_lms_distribution(options):
    mx.random.seed(0)
    logprobs = mx.tile(LOGPROBS, (DRAWS, 1))
    expected = sample_utils.make_sampler(**options)(logprobs)
    assert_same_distribution(expected, make_sampler(**options)(logprobs))


@pytest.mark.parametrize("shape", [(), (1,), (2, 3)])
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.float16], ids=str)
def test_any_leading_shape_gives_one_id_each(shape, dtype):
    logprobs = mx.broadcast_to(LOGPROBS, (*shape, 8)).astype(dtype)
    for filters in {"top_p": 0.2, "top_k": 100}, {"top_k": 3, "min_p": 0.9}:
        assert mx.array_equal(make_sampler(0.7, **filters)(logprobs), mx.ones(shape))


@pytest.mark.parametrize(("top_k", "kept"), [(1, {3}), (3, {0, 3, 4})])
def test_the_lowest_ids_win_a_tie_at_top_k(top_k, kept):
    mx.random.seed(0)
    logits = mx.tile(mx.array([1.0, 0.0, 1.0, 1.5, 1.5], mx.bfloat16), (200, 1))
    assert set(make_sampler(1.0, top_k=top_k)(logits).tolist()) == kept


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temp", -1.0),
        ("top_p", float("nan")),
        ("min_p", 1.5),
        ("min_tokens_to_keep", 0),
        ("top_k", 2.5),
        ("xtc_probability", 2.0),
    ],
)
def test_a_bad_option_is_named_before_generation_starts(name, value):
    with pytest.raises(ValueError, match=rf"\[make_sampler\] {name} must"):
        make_sampler(**{"temp": 1.0, name: value})


def test_it_runs_under_mlx_lm_generate():
    model = llama.Model(llama.ModelArgs("llama", 32, 2, 64, 2, 1e-5, tiny_models.VOCAB_SIZE))
    tokenizer = tiny_models.tokenizer()

    def generate(sampler, seed=0):
        mx.random.seed(seed)
        return mlx_lm.generate(model, tokenizer, tiny_models.PROMPT, max_tokens=8, sampler=sampler)

    greedy = generate(None)
    assert len(greedy.split()) == 8
    assert generate(make_sampler()) == generate(make_sampler(2.0, top_k=1)) == greedy
    sampler = make_sampler(2.0, top_p=0.9)
    assert generate(sampler) == generate(sampler) != generate(sampler, seed=1)


def test_each_draw_advances_the_random_state_as_mlx_lms_does():
    def draw_twice(make):
        mx.random.seed(0)
        sampler = make(1.0)
        first, second = (sampler(mx.zeros((16, 8))).tolist() for _ in range(2))
        assert first != second
        return mx.random.uniform().item()

    assert draw_twice(make_sampler) == draw_twice(sample_utils.make_sampler)

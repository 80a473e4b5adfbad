"""``sample_tokens``: the draw of ``token_stats``, and log-probabilities from the oracle."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_commit import sample_tokens, token_stats

from .arrays import INF, NAN, assert_same, assert_values, to_mlx, to_numpy
from .backends import many_draws
from .frequencies import assert_frequencies
from .logits import expected_for, varied_logits
from .test_filters import label

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.numerics]

KEY = mx.random.key(0)
OPTIONS = [
    {},
    {"temperature": 0},
    {"temperature": 0.6, "softcap": 30.0},
    {"temperature": 3.0, "min_p": 0.3},
    {"top_k": 3, "suppress_ids": [4099], "recent_ids": [0, 1], "presence_penalty": 2.0},
]


@pytest.mark.parametrize("processed", [False, True], ids=["own", "processed"])
@pytest.mark.parametrize("options", OPTIONS, ids=label)
def test_the_draw_follows_the_options_and_the_report_the_chosen_distribution(options, processed):
    logits = varied_logits(4100, mx.bfloat16).reshape(3, 4, -1)
    found = sample_tokens(logits, top=5, key=KEY, processed=processed, **options)
    assert_same(found.ids, token_stats(logits, key=KEY, **options).sampled_ids)

    shown = expected_for(logits, **(options if processed else {"softcap": options.get("softcap")}))
    best = np.argsort(-np.where(shown.log_probabilities > -INF, shown.logits, -INF), -1, "stable")
    ids = np.concatenate([to_numpy(found.ids)[..., None], best[..., :5]], axis=-1)
    logprobs = np.take_along_axis(shown.log_probabilities, ids, -1)
    assert_values(found.logprobs, logprobs[..., 0], 2e-4)
    assert_values(found.top_logprobs, logprobs[..., 1:], 2e-4)
    assert found.top_ids.tolist() == np.where(logprobs > -INF, ids, -1)[..., 1:].tolist()


@pytest.mark.parametrize("temperature", [0.5, 4.0])
@many_draws
def test_draws_across_tiles_come_at_their_rate(backend, temperature):
    row = np.full(6200, -INF, np.float32)
    row[[5, 2100, 6199]], row[4200:4230] = (1, 0.5, 0), -2
    logits = mx.broadcast_to(to_mlx(row), (300 if backend.simulated else 2000, len(row)))
    found = sample_tokens(logits, key=KEY, temperature=temperature)
    expected = expected_for(logits[:1], temperature=temperature).probabilities[0]
    assert_frequencies(to_numpy(found.ids), expected)


@pytest.mark.parametrize("processed", [False, True], ids=["own", "processed"])
def test_where_nothing_can_be_drawn_the_ids_are_minus_one(processed):
    logits = to_mlx([[0.0, 1, 2], [0, NAN, 2], [0, 1, 2], [0, 1, 2], [0, 1, 2], [0, NAN, 2]])
    found = sample_tokens(
        logits,
        top=2,
        processed=processed,
        allowed=mx.array([[1], [7], [0], [7], [7], [1]]),
        temperature=mx.array([1, 1, 1, -1, 1, 1.0]),
        top_p=mx.array([1, 1, 1, 1, 2, 1.0]),
    )
    assert found.ids.tolist() == [0, -1, -1, -1, -1, 0]
    # The last row's mask hides its NaN from the draw, but not from the model's own distribution.
    failed = [False, True, True, True, True, not processed]
    assert mx.isnan(found.logprobs).tolist() == failed
    assert mx.isnan(found.top_logprobs).all(axis=1).tolist() == failed
    assert (found.top_ids == -1).all(axis=1).tolist() == failed


def test_the_number_of_alternatives_changes_nothing_else(backend):
    logits = varied_logits(400)[0]
    options = {"key": KEY, "temperature": 5.0, "suppress_ids": [1]}
    few = sample_tokens(logits, top=256, **options)
    none = sample_tokens(logits, **options)
    with backend.rare_form():
        many = sample_tokens(logits, top=257, **options)
    assert [x.shape for x in none] == [(), (), (0,), (0,)]
    assert_same(none[:2], few[:2])
    assert_same([*many[:2], many.top_ids[:256]], few[:3])

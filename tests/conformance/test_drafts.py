"""``verify_drafts``: whatever the drafter does, the tokens follow the target."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_commit import DraftMatch, Proposal, token_stats, verify_drafts
from mlx_commit.ops import drafts

from .arrays import INF, NAN, assert_same, to_mlx, to_numpy
from .frequencies import assert_frequencies, assert_independent
from .logits import expected_for, varied_logits
from .test_filters import label

pytestmark = pytest.mark.usefixtures("backend")

TARGET = np.log([[0.3, 0.25, 0.2, 0.15, 0.06, 0.04], [0.05, 0.1, 0.4, 0.02, 0.13, 0.3]])
DRAFTER = np.log([[0.1, 0.45, 0.05, 0.1, 0.28, 0.02]])


def spread(rows, vocab):
    """The tokens lie all over a larger vocabulary. Returns the logits and the tokens' ids."""
    ids = np.linspace(0, vocab - 1, rows.shape[1]).astype(int)
    logits = np.full((len(rows), vocab), -INF, np.float32)
    logits[:, ids] = rows
    return logits, ids


def verified(count, vocab, certain=False, **options):
    """`count` independent rows of one draft, with the target's and the drafter's probabilities."""
    (target, ids), (drafter, _) = spread(TARGET, vocab), spread(DRAFTER, vocab)
    p, (q,) = (expected_for(to_mlx(x), **options).probabilities for x in (target, drafter))
    if certain:
        q = np.eye(1, vocab, ids[1])[0]
    draft_ids = to_mlx(np.random.default_rng(0).choice(vocab, (count, 1), p=q))
    target, drafter = (mx.broadcast_to(to_mlx(x), (count, *x.shape)) for x in (target, drafter))
    found = verify_drafts(
        target, draft_ids, None if certain else drafter, key=mx.random.key(0), **options
    )
    return *map(to_numpy, found), p, q


OPTIONS = [
    {},
    {"temperature": 0.6, "softcap": 3.0},
    {"top_k": 4, "top_p": 0.93, "suppress_ids": [0]},
]


@pytest.mark.parametrize("certain", [False, True], ids=["sampled", "certain"])
@pytest.mark.parametrize("options", OPTIONS, ids=label)
def test_tokens_follow_the_target(backend, options, certain):
    ids, lengths, p, q = verified(800 if backend.simulated else 20000, 6, certain, **options)
    assert_frequencies(ids[:, 0], p[0])
    assert_frequencies(ids[lengths == 2, 1], p[1])
    kept = np.minimum(p[0], q).sum()
    assert_frequencies(lengths, [0, 1 - kept, kept])


@pytest.mark.parametrize("certain", [False, True], ids=["sampled", "certain"])
@pytest.mark.parametrize("attempts", [0, 1])
def test_the_whole_pass_follows_it_too_across_tiles(backend, monkeypatch, attempts, certain):
    monkeypatch.setattr(drafts, "_ATTEMPTS", attempts)
    ids, _, p, _ = verified(200 if backend.simulated else 1500, 2100, certain)
    assert_frequencies(ids[:, 0], p[0])


def test_successive_tokens_are_independent(backend):
    count, p = 600 if backend.simulated else 8000, np.array([0.5, 0.3, 0.2])
    logits = mx.broadcast_to(to_mlx(np.log(p)), (count, 3, 3))
    ids, lengths = map(
        to_numpy, verify_drafts(logits, mx.zeros((count, 2), mx.int32), key=mx.random.key(1))
    )
    assert_frequencies(lengths, [0, 0.5, 0.25, 0.25])
    assert_independent(ids[:, 0], ids[:, 1], p)


def test_a_drafter_that_equals_the_target_is_always_kept():
    logits, key = varied_logits(2100, mx.bfloat16).reshape(3, 4, -1), mx.random.key(0)
    recent = mx.argmax(logits, axis=-1, keepdims=True)
    options = {"top_p": mx.array([0.5, 1, 0.9]), "presence_penalty": 9.0, "recent_ids": recent}
    drafted = token_stats(logits, key=key, **options).sampled_ids[:, :3]
    ids, lengths = verify_drafts(logits, drafted, logits[:, :3], key=mx.random.key(1), **options)
    assert lengths.tolist() == [4] * 3
    assert_same(ids[:, :3], drafted)


@pytest.mark.parametrize("temperature", [0, mx.zeros(3)], ids=["number", "array"])
def test_temperature_zero_is_draft_match(temperature):
    logits = varied_logits(300).reshape(3, 4, -1)
    greedy = token_stats(logits, temperature=0).greedy_ids
    drafted = greedy + mx.array([[0, 0, 0, 1], [0, 1, 0, 1], [0, 0, 0, 1]])
    stops = [greedy[2, 2].item()]
    found = verify_drafts(
        logits, drafted[:, :3], logits[:, 1:], temperature=temperature, stop_token_ids=stops
    )
    assert_same(found.token_ids, greedy)
    matched = DraftMatch(stops)(Proposal(greedy, draft_ids=drafted)).sum(axis=1)
    assert found.lengths.tolist() == matched.tolist() == [4, 2, 3]


def test_what_ends_a_row():
    logits = np.tile(np.where(np.eye(4), 0, -INF), (6, 1, 1)).astype(np.float32)
    logits[3, 2, 0] = logits[4, 0, 1] = NAN
    drafted = mx.array([[0, 1, 2], [0, -1, 2], [0, 1, 2], [0, 1, 2], [0, 1, 2], [9, 1, 2]])
    stops = mx.array([[-1], [-1], [1], [-1], [-1], [-1]])
    for drafter in (None, to_mlx(logits[:, :3])):
        ids, lengths = verify_drafts(to_mlx(logits), drafted, drafter, stop_token_ids=stops)
        assert (ids.dtype, lengths.dtype) == (mx.int32, mx.int32)
        assert lengths.tolist() == [4, 2, 2, 2, 0, 1]
        assert all(ids[row, :n].tolist() == [*range(n)] for row, n in enumerate(lengths.tolist()))
    ids, lengths = verify_drafts(to_mlx(logits[:1, :1]), drafted[:1, :0], to_mlx(logits[:1, :0]))
    assert (ids.tolist(), lengths.tolist()) == ([[0]], [1])


def test_with_keys_by_row_a_row_does_not_depend_on_its_batch():
    logits, keys = varied_logits(90).reshape(4, 3, -1), mx.random.split(mx.random.key(0), 4)
    given = logits, mx.argmax(logits[:, :2], axis=-1), logits[::-1, :2]
    together = verify_drafts(*given, key=keys)
    assert_same(verify_drafts(*(x[2:3] for x in given), key=keys[2:3]), [x[2:3] for x in together])

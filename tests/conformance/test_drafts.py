"""``verify_drafts``: whatever the drafter does, the tokens follow the target."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_commit import DraftMatch, Proposal, token_stats, verify_drafts
from mlx_commit.ops import drafts
from tests.oracle.softmax import distribution

from .arrays import INF, NAN, assert_same, to_mlx, to_numpy
from .backends import many_draws
from .frequencies import assert_frequencies, assert_independent
from .logits import expected_for, varied_logits
from .test_filters import label

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.numerics]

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
@many_draws
def test_tokens_follow_the_target(backend, options, certain):
    ids, lengths, p, q = verified(800 if backend.emulated else 20000, 6, certain, **options)
    assert_frequencies(ids[:, 0], p[0])
    assert_frequencies(ids[lengths == 2, 1], p[1])
    kept = np.minimum(p[0], q).sum()
    assert_frequencies(lengths, [0, 1 - kept, kept])


@pytest.mark.parametrize("certain", [False, True], ids=["sampled", "certain"])
@pytest.mark.parametrize("attempts", [0, 1])
def test_the_whole_pass_follows_it_too_across_tiles(backend, monkeypatch, attempts, certain):
    monkeypatch.setattr(drafts, "_ATTEMPTS", attempts)
    ids, _, p, _ = verified(200 if backend.emulated else 1500, 2100, certain)
    assert_frequencies(ids[:, 0], p[0])


class Chain:
    """Two Markov chains over a few tokens, whose rows are the logits after each token."""

    def __init__(self, draft_vocab=3, **options):
        rng = np.random.default_rng(0)
        self.target = rng.normal(size=(5, 3)).astype(np.float32)
        self.drafter = rng.normal(size=(5, draft_vocab)).astype(np.float32)
        self.draft_temperature = options.pop("draft_temperature", None)
        self.options = options

    def probabilities(self, logits, texts, **changes):
        """Of the token after each text, under penalties that count all but its first token."""
        history = np.where(texts[:, 1:] < logits.shape[1], texts[:, 1:], -1)
        options = {**self.options, **changes, "recent_ids": history}
        return distribution(logits[texts[:, -1]], **options).probabilities

    def exact(self):
        """The probabilities of the 27 sequences of three tokens."""
        texts = np.array([(0, *tokens) for tokens in np.ndindex(3, 3, 3)])
        steps = (self.probabilities(self.target, texts[:, :n]) for n in (1, 2, 3))
        return np.prod([p[range(27), texts[:, n + 1]] for n, p in enumerate(steps)], axis=0)

    def drafted(self, count, rng):
        texts, own = np.zeros((count, 1), np.int32), self.draft_temperature
        for _ in range(3):
            unique, places = np.unique(texts, axis=0, return_inverse=True)
            q = self.probabilities(self.drafter, unique, **{"temperature": own} if own else {})
            noise = 0 if own == 0 else rng.gumbel(size=(count, q.shape[1]))
            tokens = np.argmax(np.log(q[places.ravel()] + 1e-300) + noise, axis=1)
            texts = np.column_stack([texts, tokens]).astype(np.int32)
        return texts

    def sample(self, count, method, misreported=1.0):
        """The first three tokens after one round, which the exact chain completes, and lengths."""
        rng = np.random.default_rng(1)
        texts = self.drafted(count, rng)
        drafts = texts[:, 1:].copy()
        drafts[::5, 1] = -1
        found = verify_drafts(
            to_mlx(self.target[texts]),
            to_mlx(drafts),
            to_mlx(self.drafter[texts[:, :3]] * np.float32(misreported)),
            method=method,
            key=mx.random.key(0),
            draft_temperature=self.draft_temperature,
            recent_ids=to_mlx(np.where(np.tri(4, 3, -1, bool), texts[:, None, 1:], -1)),
            **self.options,
        )
        ids, lengths = map(to_numpy, found)
        texts[:, 1:] = ids[:, :3]
        for n in (1, 2):
            unique, places = np.unique(texts[:, : n + 1], axis=0, return_inverse=True)
            p = self.probabilities(self.target, unique)[places.ravel()]
            tokens = np.argmax(np.log(p + 1e-300) + rng.gumbel(size=p.shape), axis=1)
            texts[:, n + 1] = np.where(lengths > n, texts[:, n + 1], tokens)
        return texts[:, 1:] @ [9, 3, 1], lengths


CHAINS = [
    {},
    {"softcap": 2.0, "logit_bias": {1: 0.5}, "frequency_penalty": 0.7, "repetition_penalty": 1.5},
    {"top_k": 2, "temperature": 1.5, "draft_temperature": 0.5},
    {"draft_temperature": 0},
    {"draft_vocab": 2, "min_p": 0.2},
    {"draft_vocab": 5, "top_k": 4, "presence_penalty": 1.0, "softcap": 2.0},
]
each_method = pytest.mark.parametrize("method", ["token", "block"])


@each_method
@pytest.mark.parametrize("options", CHAINS, ids=label)
@many_draws
def test_sequences_follow_a_markov_chain(backend, options, method):
    chain = Chain(**options)
    assert_frequencies(chain.sample(150 if backend.emulated else 20000, method)[0], chain.exact())


@each_method
def test_so_they_do_by_the_whole_pass_and_a_planted_bias_is_caught(backend, monkeypatch, method):
    chain, count = Chain(), 300 if backend.emulated else 20000
    with pytest.raises(AssertionError):
        assert_frequencies(
            chain.sample(count, method, -1 if backend.emulated else 0.8)[0], chain.exact()
        )
    monkeypatch.setattr(drafts, "_ATTEMPTS", 0)
    assert_frequencies(chain.sample(count, method)[0], chain.exact())


@many_draws
def test_blocks_keep_as_many_as_their_definition_says(backend):
    """The example of Sun and others: 11/9 of two drafts, where the token method keeps 10/9."""
    count = 900 if backend.emulated else 20000
    target, drafter = (
        mx.broadcast_to(mx.log(mx.array(x)), (count, 3, 2)) for x in ([1, 2], [2, 1])
    )
    key = mx.random.key(0)
    drafted = token_stats(drafter, key=key).sampled_ids[:, :2]
    for method, ninths in (("token", [0, 3, 2, 4]), ("block", [0, 3, 1, 5])):
        # With the very key that drew the drafts.
        ids, lengths = verify_drafts(target, drafted, drafter[:, :2], method=method, key=key)
        assert_frequencies(to_numpy(lengths), np.array(ninths) / 9)
        assert_frequencies(to_numpy(ids[:, 0]), [1 / 3, 2 / 3])


@each_method
@pytest.mark.parametrize(("vocab", "attempts"), [(128, 32), (2400, 0)])
def test_tokens_that_the_drafter_lacks_keep_their_share(
    backend, monkeypatch, method, vocab, attempts
):
    monkeypatch.setattr(drafts, "_ATTEMPTS", attempts)
    count, known = 200 if backend.emulated else 1500, vocab * 3 // 4
    drafted = mx.random.randint(0, known, (count, 1), key=mx.random.key(1))
    given = mx.zeros((count, 2, vocab)), drafted, mx.zeros((count, 1, known))
    ids, lengths = map(to_numpy, verify_drafts(*given, method=method, key=mx.random.key(0)))
    assert_frequencies((ids[:, 0] >= known).astype(int), [0.75, 0.25])
    assert ((ids[:, 0] >= known) == (lengths == 1)).all()


@each_method
def test_settings_and_masks_by_row_and_by_position(method):
    logits, drafted = mx.zeros((6, 4, 40)), mx.array([[1, 2, 3]] * 6)
    only = mx.array([[[1 << token] for token in (1, 2, 3, 4)]] * 5 + [[[2], [1], [8], [16]]])
    ids, lengths = verify_drafts(
        logits,
        drafted,
        logits[:, :3],
        method=method,
        allowed=only,
        temperature=mx.array([1, 0, 1, 1, 1, 1.0]),
        draft_temperature=mx.array([0, 1, 1, 1, -1, 1.0]),
        max_length=mx.array([9, 9, 2, 0, 9, 9]),
    )
    committed = [row[:n] for row, n in zip(ids.tolist(), lengths.tolist(), strict=True)]
    assert committed == [[1, 2, 3, 4], [1, 2, 3, 4], [1, 2], [], [], [1, 0]]
    found = verify_drafts(logits, drafted, method=method, allowed=only, max_length=3)
    assert found.lengths.tolist() == [3] * 5 + [2]


@many_draws
def test_successive_tokens_are_independent(backend):
    count, p = 600 if backend.emulated else 8000, np.array([0.5, 0.3, 0.2])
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


@each_method
def test_what_ends_a_row(method):
    logits = np.tile(np.where(np.eye(4), 0, -INF), (6, 1, 1)).astype(np.float32)
    logits[3, 2, 0] = logits[4, 0, 1] = NAN
    drafted = mx.array([[0, 1, 2], [0, -1, 2], [0, 1, 2], [0, 1, 2], [0, 1, 2], [9, 1, 2]])
    stops = mx.array([[-1], [-1], [1], [-1], [-1], [-1]])
    for drafter in (None, to_mlx(logits[:, :3])):
        ids, lengths = verify_drafts(
            to_mlx(logits), drafted, drafter, method=method, stop_token_ids=stops
        )
        assert (ids.dtype, lengths.dtype) == (mx.int32, mx.int32)
        assert lengths.tolist() == [4, 2, 2, 2, 0, 1]
        assert all(ids[row, :n].tolist() == [*range(n)] for row, n in enumerate(lengths.tolist()))
    ids, lengths = verify_drafts(
        to_mlx(logits[:1, :1]), drafted[:1, :0], to_mlx(logits[:1, :0]), method=method
    )
    assert (ids.tolist(), lengths.tolist()) == ([[0]], [1])


@each_method
def test_with_keys_by_row_a_row_does_not_depend_on_its_batch(method):
    logits, keys = varied_logits(90).reshape(4, 3, -1), mx.random.split(mx.random.key(0), 4)
    given = logits, mx.argmax(logits[:, :2], axis=-1), logits[::-1, :2]
    together = verify_drafts(*given, key=keys, method=method)
    alone = verify_drafts(*(x[2:3] for x in given), key=keys[2:3], method=method)
    assert_same(alone, [x[2:3] for x in together])

"""Both hosts' speculative loops under the patch: the target's distribution, in fewer passes."""

import importlib
from types import SimpleNamespace

import mlx.core as mx
import mlx_vlm
import numpy as np
import pytest
from mlx_lm import sample_utils
from mlx_vlm.generate import ar
from mlx_vlm.server import generation as server
from mlx_vlm.speculative import dflash, utils
from mlx_vlm.speculative.drafters import qwen3_dflash
from scipy.stats import chisquare

from mlx_commit import patch
from mlx_commit.integrations.patching.vlm import speculation as vlm_speculation
from mlx_commit.integrations.patching.vlm import toy
from tests.integrations import saved_models

pytestmark = pytest.mark.usefixtures("native")

# The next token's probabilities, by the token before. Ties at the cutoff of `top_k=3` are meant.
TARGET = np.array([[4, 2, 2, 2], [1, 1, 5, 3], [3, 4, 2, 1], [2, 2, 2, 4]]) / 10
DRAFTER = np.array([[3, 1, 2, 4], [2, 1, 4, 3], [4, 2, 2, 2], [1, 3, 3, 3]]) / 10
PROMPT = [5, 9, 20, 33]
WALK = "mlx_vlm.speculative.dflash._sample_dflash_target_walk"


class Chain:
    """A model whose next token depends on the last alone."""

    layers = ()

    def __init__(self, probabilities):
        self.logits = mx.log(mx.array(probabilities))

    def __call__(self, ids, cache):
        return self.logits[ids]


def speculate(count, sampling, drafter=DRAFTER, **options):
    """The tokens, and how many of them a pass of the target gave."""
    mx.random.seed(0)
    steps = importlib.import_module("mlx_lm.generate").speculative_generate_step(
        *(mx.array([0]), Chain(TARGET), Chain(drafter)),
        **{"max_tokens": count, "num_draft_tokens": 3} | options,
        sampler=sample_utils.make_sampler(**sampling),
    )
    tokens, _, drafted = zip(*steps, strict=True)
    return list(tokens), count / max(drafted.count(False), 1)


def assert_follows(tokens, probabilities):
    counts = np.zeros((4, 4))
    np.add.at(counts, (tokens[:-1], tokens[1:]), 1)
    expected = counts.sum(1, keepdims=True) * probabilities / probabilities.sum(1, keepdims=True)
    assert not counts[expected == 0].any()
    assert chisquare(counts[expected > 0], expected[expected > 0], ddof=3).pvalue > 1e-4


def test_mlx_lm_keeps_more_drafts_and_the_targets_distribution():
    sampling = {"temp": 2.0, "top_k": 3}
    _, theirs = speculate(300, sampling)
    with patch("mlx_lm"):
        tokens, ours = speculate(1500, sampling)
    assert ours > 1.3 * theirs
    assert_follows(tokens, TARGET**0.5 * [[1, 1, 1, 0], [1, 0, 1, 1], [1, 1, 1, 0], [1, 1, 0, 1]])


def test_mlx_lms_drafter_may_have_fewer_tokens():
    with patch("mlx_lm"):
        tokens, ours = speculate(600, {"temp": 1.0}, DRAFTER[:, :3].copy())
    assert ours > 2
    assert_follows(tokens, TARGET)


def test_mlx_lms_processors_see_the_tokens_that_are_kept():
    def never_the_last_but_one(tokens, logits):
        return logits - 99 * (mx.arange(4) == tokens[-2]) if len(tokens) > 1 else logits

    def never_twice(tokens, logits):
        return mx.where(mx.arange(4) == tokens[-1], -mx.inf, logits)

    with patch("mlx_lm"):
        tokens, ours = speculate(1500, {"temp": 1.0}, logits_processors=[never_twice])
        apart, _ = speculate(60, {"temp": 1.0}, logits_processors=[never_the_last_but_one])
    assert ours > 2.5
    assert_follows(tokens, TARGET * (1 - np.eye(4)))
    assert all(a != b for a, b in zip(apart, apart[2:], strict=False))


@pytest.mark.parametrize(("count", "drafts"), [(1, 3), (6, 3), (5, 1), (3, 0)])
@pytest.mark.parametrize("processors", [None, [lambda _, logits: logits]])
def test_mlx_lms_last_rounds_are_shorter(count, drafts, processors):
    options = {"num_draft_tokens": drafts, "logits_processors": processors}
    best = {"temp": 1.0, "top_k": 1}
    expected = [speculate(count, best, x, **options) for x in (DRAFTER, TARGET.T.copy())]
    with patch("mlx_lm"):
        assert [
            speculate(count, best, x, **options) for x in (DRAFTER, TARGET.T.copy())
        ] == expected


def vlm_round(sampler, position, draw=lambda sampler, logits: sampler(logits)):
    """Two requests, whose positions have the rows of TARGET as their distributions."""
    drafting = sampler
    if hasattr(sampler, "sample_target"):
        drafting = dflash._PositionedDraftSampler(sampler, row_ids=[0, 0], positions=[position] * 2)
    drafts = draw(drafting, mx.log(mx.array(np.stack([DRAFTER[:3]] * 2))))
    places = {"row_ids": [0, 0], "base_positions": [position] * 2}
    target = mx.log(mx.array(np.stack([TARGET] * 2)))
    return dflash._sample_dflash_target_walk(target, drafts, sampler, [9, 9], **places)[1]


def in_rounds(sampler, start=vlm_speculation.start_rounds):
    """The sampler as the host's rounds get it."""
    return start(SimpleNamespace, sampler=sampler, draft_kind="dflash").sampler


@pytest.mark.parametrize(
    "draw",
    [lambda sampler, x: sampler(x), lambda sampler, x: 3 - sampler(x)],
    ids=["ids", "mapped"],
)
def test_mlx_vlms_dflash_rounds_follow_the_target(draw):
    with patch("mlx_vlm.sampling") as applied:
        seeded = ar._PositionedTargetSampler(temperature=1, top_p=1, seed=0)
        sampler = in_rounds(seeded, vlm_speculation.start_lone_rounds)
        rows = [row for position in range(300) for row in vlm_round(sampler, position, draw)]
    assert applied.served[WALK] == 300
    # What a round leaves open, the target would draw itself.
    random = np.random.default_rng(0)
    texts = [row + [random.choice(4, p=p) for p in TARGET[len(row) :]] for row in rows]
    for tokens, probabilities in zip(np.array(texts).T, TARGET, strict=True):
        assert chisquare(np.bincount(tokens), len(texts) * probabilities).pvalue > 1e-4


@pytest.mark.parametrize(("module", "seed"), [(server, 0), (server, None), (server, 7), (ar, 0)])
def test_a_seeded_request_has_the_hosts_draws_at_any_place_in_a_batch(module, seed):
    sampler = module._PositionedTargetSampler(temperature=1, top_p=0.85, top_k=3, seed=seed)

    def generate():
        rounds = [vlm_round(in_rounds(sampler), position) for position in range(8)]
        assert all(first == second for first, second in rounds)
        stepped = toy.in_steps(utils.make_speculative_batch, sampler)
        return rounds, stepped, toy.in_rounds(utils.run_speculative_server_rounds, sampler)

    expected = generate()
    with patch("mlx_vlm.sampling"):
        assert generate() == expected


def test_mlx_vlm_generates_with_a_dflash_drafter(tmp_path):
    model, _ = mlx_vlm.load(str(saved_models.save_llama(tmp_path, max_position_embeddings=256)))
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "vocab_size": 64}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    blocks = {"block_size": 4, "mask_token_id": 63, "target_layer_ids": [0], "num_target_layers": 2}
    drafter = qwen3_dflash.Model(qwen3_dflash.ModelConfig(**sizes, **counts, **blocks))

    def generate(**sampling):
        drafting = {"draft_model": drafter, "draft_kind": "dflash", "max_tokens": 12}
        steps = ar.generate_step(mx.array([PROMPT]), model, None, None, **drafting, **sampling)
        return [token for token, _ in steps]

    greedy, seeded = generate(temperature=0), {"temperature": 0.9, "top_p": 0.9, "seed": 4}
    with patch("mlx_vlm.sampling") as applied:
        assert generate(temperature=0) == greedy
        assert WALK not in applied.served
        assert generate(temperature=2.0, top_k=1) == greedy
        assert applied.served[WALK] > 2
        assert generate(**seeded) == generate(**seeded) != greedy

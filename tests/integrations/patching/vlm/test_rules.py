"""The acceptance rules against mlx-vlm's own code.

LLaDA2 and Nemotron have theirs inline, so their real loops run here on scripted confidences.
"""

import functools
import itertools

import mlx.core as mx
import numpy as np
import pytest
from mlx_vlm.generate import diffusion
from mlx_vlm.speculative.common import _speculative_walk

from mlx_commit import (
    CumulativeProduct,
    DraftMatch,
    EntropyBound,
    Factor,
    Proposal,
    Threshold,
    TopK,
)
from tests.integrations import tiny_models
from tests.integrations.tiny_models import EOS_ID, MASK_ID

BLOCK = 32
FILLER_ID = 5

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.only_on("fallback", "native", "gpu")]


def confidences(seed, shape):
    """Rows from unsure to sure, on a grid coarse enough for ties and exact hits on a threshold."""
    random = np.random.default_rng(seed)
    doubt = random.uniform(size=shape) ** random.choice([0.2, 1, 6], size=(shape[0], 1))
    ceiling = random.choice([0.4, 0.8, 1.0], size=(shape[0], 1))
    return mx.array(np.ceil((1 - doubt) * ceiling * 128) / 128, dtype=mx.float32)


@pytest.mark.parametrize("canvas", [1, 7, 256])
@pytest.mark.parametrize("threshold", [0.0, 0.75, 0.9, 1.0])
def test_threshold_is_diffusion_gemmas(canvas, threshold):
    confidence = confidences(canvas, (24, canvas))
    share = np.linspace(0, 1, 24)[:, None]  # From a row with no candidate to a full one.
    candidates = mx.array(np.random.default_rng(0).uniform(size=(24, canvas)) < share)
    expected = diffusion._diffusion_confidence_transfer_mask(confidence, candidates, threshold)
    accepted = Threshold(threshold)(Proposal(confidence=confidence), candidates)
    assert accepted.tolist() == expected.tolist()


@pytest.mark.parametrize("canvas", [1, 7, 256])
@pytest.mark.parametrize("bound", [0.0, 0.1, 0.5, 8.0])
def test_entropy_bound_is_diffusion_gemmas(canvas, bound):
    entropy = (1 - confidences(canvas, (24, canvas))) / 2
    expected = diffusion._diffusion_entropy_transfer_mask(entropy, bound)
    assert EntropyBound(bound)(Proposal(entropy=entropy)).tolist() == expected.tolist()


class ScriptedBlock:
    """Stands in for a host's network and sampler, and notes the holes at each denoising step."""

    layers = ()

    def __init__(self, seed):
        self.confidence = confidences(seed, (BLOCK, BLOCK))
        self.holes = []

    def __call__(self, tokens, **_):
        holes = tokens == MASK_ID
        if holes.any():
            self.holes.append(holes)
        # The hidden state is the position, so the sampler knows which ones it is asked about.
        return mx.arange(tokens.shape[1])[None, :, None]

    def sample(self, hidden, return_prob=False, **_):
        positions = hidden[..., 0]
        tokens = mx.full(positions.shape, FILLER_ID)
        return (tokens, self.confidence[len(self.holes) - 1][positions]) if return_prob else tokens

    def assert_followed(self, *rules):
        """Each step filled the holes that any of `rules` accepts."""
        before = mx.concatenate(self.holes)
        after = mx.concatenate([before[1:], mx.zeros((1, BLOCK), mx.bool_)])
        proposal = Proposal(confidence=self.confidence[: len(before)])
        accepted = mx.stack([rule(proposal, before) for rule in rules]).any(axis=0)
        assert accepted.tolist() == (before & ~after).tolist()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("options", "rules"),
    [
        ({"sampler": "native", "threshold": 0.75}, [Threshold(0.75)]),
        ({"sampler": "ref", "threshold": 0.0, "factor": 1.0}, [Factor(1.0)]),
        ({"sampler": "ref", "threshold": 0.75, "factor": 2.0}, [Factor(2.0, threshold=0.75)]),
        ({"sampler": "cumulative", "threshold": 0.9}, [CumulativeProduct(0.9)]),
        ({"sampler": "cumulative", "threshold": 0.3}, [CumulativeProduct(0.3)]),
        ({"sampler": "fixed", "threshold": 0.0, "num_to_transfer": 3}, [TopK(3)]),
        (
            {"sampler": "bound", "threshold": 0.9, "min_threshold": 0.45, "factor": 2.0},
            [Threshold(0.9), Factor(2.0, threshold=0.45)],
        ),
    ],
    ids=repr,
)
def test_rules_are_nemotrons(options, rules, seed):
    host, script = tiny_models.nemotron().language_model, ScriptedBlock(seed)
    host.model, host._sample_from_hidden = script, script.sample
    host.generate(mx.array([[FILLER_ID]]), block_length=BLOCK, gen_length=BLOCK, **options)
    script.assert_followed(*rules)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({"threshold": 0.95}, Threshold(0.95, strict=True)),
        ({"threshold": 0.75}, Threshold(0.75, strict=True)),
        ({"threshold": 0.0, "max_transfer_per_step": 3}, TopK(3)),
    ],
    ids=repr,
)
def test_rules_are_llada2s(options, rule, seed):
    host, script = tiny_models.llada2().language_model, ScriptedBlock(seed)
    host.model, host.lm_head = script, lambda hidden: hidden
    host._sample_with_temperature_topk_topp = functools.partial(script.sample, return_prob=True)
    host.generate(mx.full((1, BLOCK), FILLER_ID), block_length=BLOCK, gen_length=BLOCK, **options)
    script.assert_followed(rule)


def accepted_tokens(rule, draft, target):
    proposal = Proposal(token_ids=mx.array([target]), draft_ids=mx.array([[*draft, -1]]))
    return list(itertools.compress(target, rule(proposal).tolist()[0]))


@pytest.mark.parametrize("budget", [1, 2, 4, 9])
def test_draft_match_is_the_speculative_walk(budget):
    target = [4, 5, 4, 5]
    for draft in itertools.product([4, 5], repeat=3):
        _, expected = _speculative_walk(mx.array([draft]), mx.array([target]), budget)
        assert accepted_tokens(DraftMatch(max_length=budget), draft, target) == expected


def test_draft_match_stops_where_nemotron_does():
    host = tiny_models.nemotron().language_model
    rule = DraftMatch(stop_token_ids=(EOS_ID,))
    for tokens in itertools.product([EOS_ID, 4], repeat=5):
        draft, target = tokens[:2], tokens[2:]
        # The host samples the block's first token, then the draft, then the verdict on it.
        replies = iter([[FILLER_ID], [FILLER_ID, *draft], list(target)])
        host._sample_from_hidden = lambda *_, replies=replies, **__: mx.array([next(replies)])
        rounds = host.stream_linear_spec_generate(mx.array([[FILLER_ID]]), block_length=3)
        _, expected = itertools.islice(rounds, 2)
        assert accepted_tokens(rule, draft, target) == expected[0].tolist()

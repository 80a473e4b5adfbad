"""Real models on the GPU kernels: ModernBERT's fill, and SmolLM2 under patched mlx-lm."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import sample_utils
from mlx_lm.generate import generate_step
from scipy.special import entr, softmax

from mlx_commit import CommitPolicy, patch
from tests.integrations.saved_models import modernbert, smollm
from tests.oracle import policy as oracle

STORY = """Every morning the old fisherman walked down to the harbour and looked at the sky. If
the wind came from the west, he would stay at home and mend his nets, but if the sea was calm he
pushed his small boat into the water and rowed out past the rocks. His wife had died many years
ago, and his children had moved to the city, so he spent most of his time alone. One day, as he
was about to go home, he felt a pull on the line. It was the largest fish that he had ever seen
in his life, and it took him more than three hours to bring it to the side of the boat."""
FORTY_HOLES = " ".join(
    "[MASK]" if place % 3 == 2 and place < 120 else word for place, word in enumerate(STORY.split())
)
# Waiting would not change a masked model's input, so a fill jumps at once.
POLICY = CommitPolicy(max_ponder_steps=1)


def wanted_tokens(logits, suppressed):
    """What the float64 oracle of that policy commits."""
    logits = np.array(logits, np.float64)[None]
    logits[..., list(suppressed)] = -np.inf
    p = softmax(logits, axis=-1)
    ids, rates = p.argmax(-1), 1 - oracle.confidence(p.max(-1), entr(p).sum(-1))
    counters, everywhere = np.zeros((2, 1), int), np.ones(ids.shape, bool)
    canvas = oracle.Canvas(
        ids, rates, np.ones(ids.shape), ids, rates, *counters, [True], [ids.size], everywhere
    )
    limits = {"stagnation_threshold": 12, "min_progress": 0.005, "max_ponder_steps": 1}
    decision = oracle.select(canvas, failure_budget=0.2, stop_token_id=(), **limits)
    return tuple(ids[0, : decision["commit_lengths"][0]])


@pytest.mark.models
@pytest.mark.only_on("simulated", "gpu")
@pytest.mark.parametrize(
    ("text", "holes"),
    [("The capital [MASK] France is [MASK].", 2), (FORTY_HOLES, 40)],
    ids=["demo", "story"],
)
def test_a_fill_on_the_gpu_kernels(backend, text, holes):
    lm = modernbert()
    model, passes = lm.model(), []

    def recording(token_ids, positions):
        passes.append(model(token_ids, positions))
        return passes[-1]

    steps = [tuple(step.token_ids) for step in lm.fill(text, commit=POLICY, model=recording)]
    assert steps == [wanted_tokens(logits, lm.special_ids) for logits in passes]
    assert sum(map(len, steps)) == holes
    assert backend.launches.count("commit_step") == len(steps)


@pytest.mark.models
@pytest.mark.only_on("simulated", "gpu")
@pytest.mark.modes("sanitize")
def test_sampled_tokens_under_patched_mlx_lm(backend):
    lm, count = smollm(), 4
    prompt = mx.array(lm.encode("My favourite thing in the world is", chat=False))
    # A CPU runs the model in float32. The kernels get the type that they would on a Mac.
    options = {"max_tokens": count, "logits_processors": [lambda _, x: x.astype(mx.bfloat16)]}
    mx.random.seed(0)
    with patch("mlx_lm") as applied:
        backend.launches.clear()
        # So hot that a token which the filter had let slip would be drawn.
        sampler = sample_utils.make_sampler(5.0, top_p=0.6)
        steps = list(generate_step(prompt, lm.module, sampler=sampler, **options))
    assert applied.served.total() >= count and not applied.declined
    assert {"find_cutoff", "token_stats"} <= set(backend.launches)

    masses_above = []
    for token, logprobs in steps:
        p = softmax(np.array(logprobs.astype(mx.float32), np.float64))
        masses_above.append(p[p > p[token]].sum())
    assert len(steps) == count and 0 < max(masses_above) < 0.6

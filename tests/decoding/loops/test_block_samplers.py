"""The example's samplers against NumPy versions that share no code with the loop or the ops."""

import runpy
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_commit.decoding import Stopping

SAMPLERS = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "block_samplers.py"))
VOCAB, MASK, END, LENGTH = 12, 11, 3, 24
PROMPTS = [(1, 2), (4, 5, 6, 7, 8), (9,)]


def all_logits(token_ids):
    """Logits that change with every token of the input, so that no wrong step goes unnoticed."""
    source = np.random.default_rng([int(token) for token in token_ids])
    return source.normal(0, 4, (len(token_ids), VOCAB)).astype(np.float32)


def model(token_ids, positions):
    return mx.array(all_logits(token_ids)[list(positions)])


def reference(prompt, width, choose, *, sees_later=True, shift=False, aligned=False):
    """`choose(probabilities, step)` gets the masked positions' rows, and picks some of them."""
    limit = len(prompt) + LENGTH
    text, passes = np.array([*prompt, *[MASK] * (LENGTH + aligned * (-limit % width))]), 0
    for start in range(0 if aligned else len(prompt), len(text), width):
        end, step = start + width, 0
        while MASK in text[:limit] and len(
            holes := start + np.flatnonzero(text[start:end] == MASK)
        ):
            logits = all_logits(text if sees_later else text[:end])[holes - shift, :MASK]
            weights = np.exp(logits.astype(np.float64))
            probabilities = weights / weights.sum(axis=1, keepdims=True)
            chosen = choose(probabilities, step)
            text[holes[chosen]] = probabilities.argmax(axis=1)[chosen]
            step, passes = step + 1, passes + 1
    return text[len(prompt) : limit].tolist(), passes


def best(scores, count):
    return np.argsort(-scores, kind="stable")[:count]


def shares(width, steps):
    return [len(part) for part in np.array_split(np.arange(width), steps)]


def ours(name, stop_ids=(), **settings):
    stopping = Stopping(LENGTH, stop_ids)
    results = SAMPLERS[name](model, MASK, PROMPTS, stopping, **settings).finish().results
    return [(result.token_ids, result.forward_passes) for result in results]


@pytest.mark.parametrize(("width", "steps"), [(8, 3), (12, 12), (24, 5)])
def test_llada(width, steps):
    def choose(p, step):
        return best(p.max(axis=1), shares(width, steps)[step])

    assert ours("llada", width=width, steps=steps) == [reference(x, width, choose) for x in PROMPTS]


def test_llada_holds_back_end_tokens():
    def choose(p, step):
        return best(np.where(p.argmax(axis=1) == END, -np.inf, p.max(axis=1)), 2)

    def tokens(end_confidence):
        found = ours("llada", (END,), width=24, steps=12, end_confidence=end_confidence)
        return [token_ids for token_ids, _ in found]

    texts = [reference(prompt, 24, choose)[0] for prompt in PROMPTS]
    expected = [text[: text.index(END) + 1] if END in text else text for text in texts]
    assert tokens(0.0) == expected != tokens(1.0)


@pytest.mark.parametrize("steps", [5, 40], ids=["few steps", "some steps take nothing"])
@pytest.mark.parametrize("rank_by", ["confidence", "margin", "entropy"])
def test_dream(rank_by, steps):
    times = np.linspace(1, 1e-3, steps + 1)

    def choose(p, step):
        ordered = np.sort(p, axis=1)
        scores = {
            "confidence": ordered[:, -1],
            "margin": ordered[:, -1] - ordered[:, -2],
            "entropy": (p * np.log(p)).sum(axis=1),
        }
        share = 1 if step == steps - 1 else 1 - times[step + 1] / times[step]
        return best(scores[rank_by], int(len(p) * share))

    expected = [reference(prompt, LENGTH, choose, shift=True) for prompt in PROMPTS]
    assert ours("dream", steps=steps, rank_by=rank_by) == expected


def test_fast_dllm_with_a_threshold():
    def choose(p, step):
        return best(p.max(axis=1), max((p.max(axis=1) >= 0.8).sum(), 1))

    assert ours("fast_dllm", width=8, threshold=0.8) == [reference(x, 8, choose) for x in PROMPTS]


def test_fast_dllm_with_a_factor():
    def choose(p, step):
        ordered = np.sort(p.max(axis=1))[::-1]
        allowed = [n for n in range(1, len(p) + 1) if (n + 1) * (1 - ordered[n - 1]) < 0.7]
        return best(p.max(axis=1), max(allowed, default=1))

    assert ours("fast_dllm", width=8, factor=0.7) == [reference(x, 8, choose) for x in PROMPTS]


def test_sdar():
    def choose(p, step):
        (sure,), share = np.nonzero(p.max(axis=1) > 0.9), shares(8, 4)[step]
        return sure if len(sure) >= share else best(p.max(axis=1), share)

    expected = [reference(prompt, 8, choose, sees_later=False, aligned=True) for prompt in PROMPTS]
    assert ours("sdar", width=8, steps=4) == expected

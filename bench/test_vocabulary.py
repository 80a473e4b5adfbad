"""The targets of the vocabulary stage and of a server's requests, on the native CPU backend.

Those against a matmul mean little without a tuned BLAS, which `make bench` preloads if it can.
"""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest

from bench.test_targets import ROWS, VOCAB, ours, ratio
from mlx_commit import expected_embedding, head_stats, token_stats, use_backend
from mlx_commit.benchmark import inputs, vocabulary
from mlx_commit.benchmark.timing import median_seconds, peak_bytes
from mlx_commit.benchmark.workloads import GRAMMARS, on_logits
from mlx_commit.compat import mk1

pytestmark = [pytest.mark.target, pytest.mark.usefixtures("native")]

CANVAS, DIM = 256, 2816
SHAPE = f"{CANVAS} x {DIM} x {VOCAB}"


@pytest.fixture(scope="module")
def table():
    return vocabulary.table(VOCAB, DIM)


@pytest.mark.parametrize(("sure", "speedup"), [(False, 10), (True, 100)])
def test_sparse_embedding(target, table, sure, speedup):
    logits = vocabulary.independent_logits(CANVAS, VOCAB, sure)
    entropy = token_stats(logits).entropy.mean().item()
    probabilities = mx.softmax(logits, axis=-1)
    exact = probabilities @ table
    tables = {"float32": table, "8-bit": vocabulary.quantized_table(VOCAB, DIM, 8)}
    calls = {
        name: partial(expected_embedding, logits, rows, resolution=vocabulary.RESOLUTION)
        for name, rows in tables.items()
    }
    for call in calls.values():
        errors = mx.linalg.norm(call() - exact, axis=-1) / mx.linalg.norm(exact, axis=-1)
        assert errors.mean() < 0.15
    # The softmax before the dense product is left out, and ours is not.
    seconds = median_seconds(calls | {"dense": lambda: probabilities @ table}, 1.5, warm_up=False)
    for name in tables:
        work = f"expected_embedding, {name}, {SHAPE}, {entropy:.2f} nats: faster than the product"
        target(work, seconds["dense"] / seconds[name], at_least=speedup)


def test_head(target, table):
    hidden = mx.random.normal((1, 2048, DIM), key=mx.random.key(0))
    mx.eval(hidden)
    many, few = (partial(head_stats, x, table) for x in (hidden, hidden[:, :CANVAS]))
    assert mx.allclose(
        few().entropy[:, :8], token_stats(hidden[:, :8] @ table.T).entropy, atol=1e-3
    )
    name = f"head_stats, 2048 x {DIM} x {VOCAB}"
    target(
        f"{name}: peak memory over 256 positions'", peak_bytes(many) / peak_bytes(few), at_most=1.1
    )
    seconds = median_seconds({"ours": many, "matmul": lambda: hidden @ table.T}, 8, warm_up=False)
    target(f"{name}: time over the matmul", seconds["ours"] / seconds["matmul"], at_most=1.1)


def test_mk1_statistics(target, table):
    hidden = mx.random.normal((1, CANVAS, DIM), key=mx.random.key(0))
    mx.eval(hidden)
    statistics = partial(mk1.canvas_vocab_statistics, hidden, table, temperature=0.8, softcap=30.0)
    measured = ratio(lambda: [*vars(statistics()).values()], lambda: hidden @ table.T)
    target(f"mk1.canvas_vocab_statistics, {SHAPE}: time over the matmul", measured)


@pytest.mark.parametrize("flat", [False, True])
def test_top_tokens(target, flat):
    workload, plain = (
        on_logits(op, ROWS, VOCAB, flat=flat) for op in ("top_tokens", "token_stats")
    )
    target(f"{workload}: time over token_stats", ratio(ours(workload), ours(plain)), at_most=2)


@pytest.mark.parametrize("variant", GRAMMARS)
def test_request_options(target, variant):
    workload, plain = (on_logits("token_stats", ROWS, VOCAB, name) for name in (variant, ""))
    target(f"{workload}: time over plain", ratio(ours(workload), ours(plain)), at_most=1.5)


@pytest.mark.parametrize("batch", [8, 32])
def test_request_options_by_row(target, batch):
    """Each row has its own mask, and 80 ids from all over the vocabulary."""
    logits, key = inputs.logits(batch, VOCAB)[0], mx.random.key(0)
    ids = mx.random.randint(0, VOCAB, (batch, 80), key=key)
    penalties = "repetition_penalty", "presence_penalty", "frequency_penalty"
    options = {
        "allowed": inputs.bitmask(batch * VOCAB, GRAMMARS["request"]).reshape(batch, -1),
        "recent_ids": mx.contiguous(ids[:, :64]),
        "logit_bias": (mx.contiguous(ids[:, 64:]), mx.ones((batch, 16))),
        **dict.fromkeys(penalties, mx.linspace(1.1, 1.5, batch)),
    }
    plain = partial(token_stats, logits, key=key)
    with use_backend("fallback"):
        expected = plain(**options).entropy
    assert mx.allclose(plain(**options).entropy, expected, atol=1e-3)
    measured = ratio(partial(plain, **options), plain)
    target(
        f"token_stats, requests by row, {batch} x {VOCAB}: time over plain", measured, at_most=1.5
    )


@pytest.mark.parametrize(("batch", "noise"), [(1, 0.5), (8, 0.5), (8, 5.0)])
def test_verify_drafts(target, batch, noise):
    calls = vocabulary.drafts(batch, 4, VOCAB, noise)
    lengths = calls["verify_drafts"]().lengths
    work = f"verify_drafts, {batch} x 5 x {VOCAB}, {lengths.mean().item():.1f} tokens a row"
    target(f"{work}: time over token_stats", ratio(*calls.values()), at_most=3)


TEXT = """The lighthouse at the mouth of the river was built in the nineteenth century,
after two grain ships were lost on the bar in a single winter. Its first keeper lived there with
his wife and four children, and rowed to the village once a week for flour, lamp oil and letters.
The lamp had to be wound by hand every three hours, so nobody in the house slept through a night.
When the railway reached the coast, fewer ships came up the river, and the town council argued for
years about whether the light was still worth its cost. It was electrified after the war and made
automatic twenty years later. Today the building is a small museum, open in summer, where visitors
can climb the ninety steps, read the keepers' logbooks, and watch the tide run out over the bar."""


@pytest.mark.parametrize("masked", [15, 50, 90])
def test_error_on_a_real_model(target, masked):
    saved_models = pytest.importorskip("tests.integrations.saved_models")
    lm = saved_models.modernbert()
    ids = np.array(lm.tokenizer.encode(TEXT.replace("\n", " ")))
    holes = np.sort(
        np.random.default_rng(0).permutation(len(ids) - 2)[: len(ids) * masked // 100] + 1
    )
    ids[holes] = lm.mask_id
    logits, table = (
        lm.model()(tuple(ids.tolist()), tuple(holes.tolist())),
        lm.module.model.embeddings.tok_embeddings,
    )
    exact, sparse = (
        expected_embedding(logits, table, temperature=0.8, resolution=resolution)
        for resolution in (None, vocabulary.RESOLUTION)
    )
    errors = 100 * mx.linalg.norm(sparse - exact, axis=-1) / mx.linalg.norm(exact, axis=-1)
    name = f"expected_embedding on ModernBERT, {masked}% masked"
    target(f"{name}: mean error", errors.mean().item(), at_most=1, unit="%")
    target(f"{name}: worst error", errors.max().item(), at_most=5, unit="%")

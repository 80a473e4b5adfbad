"""The vocabulary stage, and the options of a server's requests.

On a CPU, a ratio to a matmul means little without a tuned BLAS, which `make bench` preloads.
"""

from functools import cache, partial

import mlx.core as mx
import numpy as np
import pytest

from bench.more_workloads import drafts, quantized_table
from bench.run import in_pure_mlx, ours
from mlx_commit import expected_embedding, head_stats, token_stats
from mlx_commit.benchmark import inputs, vocabulary
from mlx_commit.benchmark.timing import peak_bytes
from mlx_commit.benchmark.workloads import GRAMMARS, on_logits

ROWS, CANVAS, DIM, VOCAB = 32, 256, 2816, 262144


@pytest.fixture(scope="module")
def tables():
    return cache(vocabulary.table)


@pytest.fixture
def table(run, tables):
    return tables(run.shape(CANVAS, VOCAB)[1], 64 if run.is_dry else DIM)


@pytest.mark.parametrize("model", ["unsure", "sure"])
def test_sparse_embedding(run, table, model):
    logits = vocabulary.independent_logits(*run.shape(CANVAS, VOCAB), model == "sure")
    # The softmax before the dense product is left out of its time, and ours is not.
    dense = partial(mx.matmul, mx.softmax(logits, axis=-1), table)
    exact = dense()
    tables = {"float32": table, "8-bit": quantized_table(*table.shape, 8)}
    calls = {
        name: partial(expected_embedding, logits, rows, resolution=vocabulary.RESOLUTION)
        for name, rows in tables.items()
    }
    for call in calls.values():
        errors = mx.linalg.norm(call() - exact, axis=-1) / mx.linalg.norm(exact, axis=-1)
        assert errors.mean() < 0.15
    seconds = run.seconds(calls | {"dense": dense}, 1.5, warm_up=False)
    work = f"sparse expected_embedding, {model} model: faster than the product"
    for name in tables:
        run.judge(work, seconds["dense"] / seconds[name], name)


def test_head(run, table):
    rows, _ = run.shape(CANVAS, VOCAB)
    hidden = mx.random.normal((1, 4 * rows, table.shape[1]), key=mx.random.key(0))
    mx.eval(hidden)
    many, few = (partial(head_stats, x, table) for x in (hidden, hidden[:, :rows]))
    expected = token_stats(hidden[:, :8] @ table.T).entropy
    assert mx.allclose(few().entropy[:, :8], expected, atol=1e-2)
    growth = peak_bytes(many) / peak_bytes(few)
    run.judge("head_stats, 1024 positions: memory over 256 positions'", growth)
    slowdown = run.ratio(many, lambda: hidden @ table.T, each=2)
    run.judge("head_stats, 1024 positions: time over the matmul", slowdown)


@pytest.mark.parametrize("flat", [False, True])
def test_top_tokens(run, flat):
    top, plain = (
        on_logits(op, *run.shape(ROWS, VOCAB), flat=flat) for op in ("top_tokens", "token_stats")
    )
    run.judge("top_tokens: time over token_stats", run.ratio(ours(top), ours(plain)), top.name)


@pytest.mark.parametrize("variant", GRAMMARS)
def test_request_options(run, variant):
    if run.is_dry:
        pytest.skip("its ids need a real vocabulary")
    calls = (ours(on_logits("token_stats", ROWS, VOCAB, name)) for name in (variant, ""))
    run.judge("shared request options: time over plain token_stats", run.ratio(*calls), variant)


@pytest.mark.parametrize("batch", [8, 32])
def test_request_options_by_row(run, batch):
    """Each row has its own mask, and 80 ids from all over the vocabulary."""
    batch, vocab = run.shape(batch, VOCAB)
    logits, key = inputs.logits(batch, vocab)[0], mx.random.key(0)
    ids = mx.random.randint(0, vocab, (batch, 80), key=key)
    penalties = "repetition_penalty", "presence_penalty", "frequency_penalty"
    options = {
        "allowed": inputs.bitmask(batch * vocab, GRAMMARS["request"]).reshape(batch, -1),
        "recent_ids": mx.contiguous(ids[:, :64]),
        "logit_bias": (mx.contiguous(ids[:, 64:]), mx.ones((batch, 16))),
        **dict.fromkeys(penalties, mx.linspace(1.1, 1.5, batch)),
    }
    plain = partial(token_stats, logits, key=key)
    edited = partial(plain, **options)
    assert mx.allclose(edited().entropy, in_pure_mlx(edited).entropy, atol=1e-3)
    work = "request options by row: time over plain token_stats"
    run.judge(work, run.ratio(edited, plain), f"batch of {batch}")


@pytest.mark.parametrize(("batch", "noise"), [(1, 0.5), (8, 5.0)])
def test_verify_drafts(run, batch, noise):
    calls = drafts(batch, 4, run.shape(batch, VOCAB)[1], noise)
    case = f"{batch} rows that keep {calls['verify_drafts']().lengths.mean().item():.1f} tokens"
    run.judge("verify_drafts: time over token_stats", run.ratio(*calls.values()), case)


TEXT = """The lighthouse at the mouth of the river was built in the nineteenth century,
after two grain ships were lost on the bar in a single winter. Its first keeper lived there with
his wife and four children, and rowed to the village once a week for flour, lamp oil and letters.
The lamp had to be wound by hand every three hours, so nobody in the house slept through a night.
When the railway reached the coast, fewer ships came up the river, and the town council argued for
years about whether the light was still worth its cost. It was electrified after the war and made
automatic twenty years later. Today the building is a small museum, open in summer, where visitors
can climb the ninety steps, read the keepers' logbooks, and watch the tide run out over the bar."""


@pytest.mark.on(device="cpu")
@pytest.mark.models
@pytest.mark.parametrize("masked", [15, 50, 90])
def test_error_on_a_real_model(run, masked):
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
    name, case = "sparse expected_embedding on ModernBERT", f"{masked}% masked"
    run.judge(f"{name}: mean error", errors.mean().item(), case)
    run.judge(f"{name}: worst error", errors.max().item(), case)

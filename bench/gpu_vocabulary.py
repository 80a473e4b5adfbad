"""The vocabulary stage on a GPU, against the targets that were set for the native CPU backend."""

import importlib.util
from functools import partial

import mlx.core as mx

from mlx_commit import expected_embedding, head_stats, token_stats
from mlx_commit.benchmark import vocabulary
from mlx_commit.benchmark.timing import peak_bytes
from mlx_commit.benchmark.workloads import on_logits

CANVAS, DIM, VOCAB = 256, 2816, 262144
DRY_DIM = 64


def time_ops(run):
    rows, vocab = run.shape(CANVAS, VOCAB)
    table = vocabulary.table(vocab, DRY_DIM if run.is_dry else DIM)
    for sure, speedup in ((False, 10), (True, 100)):
        time_embedding(run, table, vocabulary.independent_logits(rows, vocab, sure), speedup)
    time_head(run, table, rows)

    workloads = [on_logits(op, *run.shape(32, VOCAB)) for op in ("top_tokens", "token_stats")]
    calls = [run.checked_calls(workload, workload.make_input())["ours"] for workload in workloads]
    run.report(f"{workloads[0]}: time over token_stats", run.ratio(*calls), at_most=2)


def time_embedding(run, table, logits, speedup):
    vocab, dim = table.shape
    entropy = token_stats(logits).entropy.mean().item()
    # The softmax before the dense product is left out of its time, and ours is not.
    dense = partial(mx.matmul, mx.softmax(logits, axis=-1), table)
    exact = dense()
    for kind, rows in {
        "float32": table,
        "8-bit": vocabulary.quantized_table(vocab, dim, 8),
    }.items():
        sparse = partial(expected_embedding, logits, rows, resolution=vocabulary.RESOLUTION)
        title = (
            f"expected_embedding, {kind}, {logits.shape[1]} x {dim} x {vocab}, {entropy:.2f} nats"
        )
        errors = mx.linalg.norm(sparse() - exact, axis=-1) / mx.linalg.norm(exact, axis=-1)
        run.check(title, errors.mean() < 0.15)
        run.report(f"{title}: faster than the product", run.ratio(dense, sparse), at_least=speedup)


def time_head(run, table, rows):
    vocab, dim = table.shape
    hidden = mx.random.normal((1, 8 * rows, dim), key=mx.random.key(0))
    mx.eval(hidden)
    many, few = (partial(head_stats, x, table) for x in (hidden, hidden[:, :rows]))
    title = f"head_stats, {8 * rows} x {dim} x {vocab}"
    expected = token_stats(hidden[:, -rows:] @ table.T).entropy
    run.check(title, mx.allclose(many().entropy[:, -rows:], expected, atol=1e-2))
    growth = peak_bytes(many) / peak_bytes(few)
    run.report(f"{title}: peak memory over {rows} positions'", growth, at_most=1.1)
    slowdown = run.ratio(many, lambda: hidden @ table.T)
    run.report(f"{title}: time over the matmul", slowdown, at_most=1.1)


def time_whole_step(run):
    if importlib.util.find_spec("mlx_vlm") is None:
        raise SystemExit("The whole step was not measured: it needs the models extra.")
    from mlx_commit.benchmark import whole_step

    canvas, vocab = run.shape(CANVAS, VOCAB)
    dim = DRY_DIM if run.is_dry else DIM
    model = whole_step.build_model(canvas, dim, vocab)
    whole_step.measure(model)  # Compiles the kernels, which takes far longer than a step.
    found = whole_step.measure(model, steps=1 if run.is_dry else 5)
    title = f"A DiffusionGemma step, {canvas} x {dim} x {vocab}"
    # Rounding may decide a near tie the other way, which a wrong kernel would do everywhere.
    run.check(f"{title}, exact", found.agreement("exact") > 0.9)
    run.report(f"{title}: the head's matmul, ms", 1e3 * found.head_seconds)
    for side, cost in found.sides.items():
        ratio, megabytes = (1.7, 350) if side == "sparse" else (None, None)
        slowdown = cost.seconds / found.head_seconds
        run.report(f"{title}, {side}: time over that", slowdown, at_most=ratio)
        run.report(f"{title}, {side}: peak memory, MB", cost.peak_bytes / 1e6, at_most=megabytes)
        if side != "host":
            run.report(f"{title}, {side}: share of the host's tokens", found.agreement(side))

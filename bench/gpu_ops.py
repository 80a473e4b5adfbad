"""The GPU targets of single ops."""

import importlib.util
import statistics
import time
from functools import partial

import mlx.core as mx

import mlx_commit
from bench.answers import CHECKED_ROWS
from mlx_commit.backends.gpu import CUDA, METAL, THREADGROUP_SIZES, GpuBackend
from mlx_commit.benchmark import inputs
from mlx_commit.benchmark.timing import bandwidth, median_seconds
from mlx_commit.benchmark.workloads import on_canvas, on_logits
from mlx_commit.contract.policy import COMMIT_STEP

DIALECTS = {"metal": METAL, "cuda": CUDA}
QUEUED = 20


def checked_stats(run, rows, vocab, variant=""):
    """A title, the calls to time, and the logits."""
    workload = on_logits("token_stats", *run.shape(rows, vocab), variant)
    logits, key = data = workload.make_input()
    calls = workload.calls(data)
    # On all the rows, the eager baseline would hold many gigabytes.
    answer = [array[:, -CHECKED_ROWS:] for array in calls["ours"]()]
    expected = workload.plain((logits[:, -CHECKED_ROWS:], key))
    run.check(str(workload), workload.agree(answer, expected))
    return str(workload), calls, logits


def kernel_seconds(call):
    """Graphs built beforehand and evaluated as one, so that the GPU never waits for Python."""

    def once():
        queued = [call() for _ in range(QUEUED)]
        start = time.perf_counter()
        mx.eval(queued)
        return (time.perf_counter() - start) / QUEUED

    return statistics.median(once() for _ in range(9))


def torch_seconds(run, shape):
    """The same statistics under torch.compile, or None without PyTorch on this GPU."""
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    if not (run.is_dry or torch.cuda.is_available()):
        return None

    def token_stats(logits):
        x = logits.float()
        log_normalizer = torch.logsumexp(x, -1, keepdim=True)
        log_p = x - log_normalizer
        p = log_p.exp()
        greedy = x.argmax(-1, keepdim=True)
        sampled = (x - torch.log(-torch.log(torch.rand_like(x)))).argmax(-1, keepdim=True)
        entropy = -torch.where(p > 0, p * log_p, 0).sum(-1)
        return sampled, p.gather(-1, sampled), greedy, p.gather(-1, greedy), entropy, log_normalizer

    compiled = torch.compile(token_stats)
    logits = torch.randn(shape, dtype=torch.bfloat16, device="cpu" if run.is_dry else "cuda")

    def call():
        compiled(logits)
        if logits.is_cuda:
            torch.cuda.synchronize()
        return []

    return run.time(call)


def empty_step(make_kernel, canvas):
    """A kernel that does nothing, with commit_step's arrays, inside a custom function."""
    sampled_ids, sampled_confidence, greedy_ids, greedy_confidence, entropy, _ = canvas.stats
    proposal = sampled_ids, greedy_ids, sampled_confidence, greedy_confidence, entropy
    stop_ids, words = mx.array([[0] * 8], mx.int64), mx.array([0] * 32, mx.uint32)
    arrays = [*proposal, *canvas.state, stop_ids, *canvas.limits, words]
    shapes, dtypes = zip(*COMMIT_STEP.layout(COMMIT_STEP.Operands(*arrays), None), strict=True)
    names = (*COMMIT_STEP.Operands._fields, "words"), COMMIT_STEP.Results._fields
    program = make_kernel("empty_step", *names, "")
    launch = {"grid": (32, len(entropy), 1), "threadgroup": (32, 1, 1)}

    @mx.custom_function
    def step(arrays):
        return program(
            inputs=[*arrays, words], output_shapes=shapes, output_dtypes=dtypes, **launch
        )

    # Without a rule, MLX does not wrap the call at all.
    step.vjp(lambda arrays, *_: arrays)
    return lambda: step(arrays)


def time_statistics(run):
    backend = run.backend
    rate, method = bandwidth(run.seconds)
    print(f"Bandwidth: {rate / 1e9:.0f} GB/s, from {method}\n")

    for variant, share in (("", 0.85), ("softcap", 0.6)):
        title, calls, logits = checked_stats(run, 2048, 262144, variant)
        floor = logits.nbytes / rate
        run.report(f"{title}: share of bandwidth", floor / run.time(calls["ours"]), at_least=share)
        for size in THREADGROUP_SIZES if isinstance(backend, GpuBackend) else ():
            with backend.threadgroups(size):
                print(f"  with threadgroups of {size}: {floor / run.time(calls['ours']):.2f}")

    title, calls, logits = checked_stats(run, 256, 262144)
    ours = run.time(calls["ours"])
    share = logits.nbytes / rate / kernel_seconds(calls["ours"])
    run.report(f"{title}: share of bandwidth in kernel time", share, at_least=0.65)
    run.report(f"{title}: faster than mx.compile", run.time(calls["compiled"]) / ours, at_least=10)
    if (seconds := torch_seconds(run, logits.shape)) is None:
        print(f"{title}: not compared with torch.compile, which needs PyTorch on CUDA")
    else:
        run.report(f"{title}: faster than torch.compile", seconds / ours, at_least=2)

    title, calls, _ = checked_stats(run, 32, 157184)
    speedup = run.time(calls["compiled"]) / run.time(calls["ours"])
    run.report(f"{title}: faster than mx.compile", speedup, at_least=5)


def time_steps(run):
    if not isinstance(run.backend, GpuBackend):
        print("commit_step: not compared with an empty kernel, which needs a GPU")
        return
    make_kernel = DIALECTS[mlx_commit.active_backend()].make_kernel
    for batch in (1, 64):
        workload, canvas = on_canvas("commit_step", batch, 256), inputs.canvas(batch, 256)
        ours = run.checked_calls(workload, canvas)["ours"]
        calls = {"ours": ours, "empty": empty_step(make_kernel, canvas)}
        seconds = median_seconds(calls, run.seconds)
        ratio = seconds["ours"] / seconds["empty"]
        run.report(f"{workload}: time over an empty kernel", ratio, at_most=1.5)


def time_narrow_launches(run):
    """The calls that give a GPU little to spread, where plain MLX could win."""
    filtered = [(1, "min_p"), (32, "min_p"), (1, "top_p")]
    workloads = [on_logits("token_stats", *run.shape(n, 262144), name) for n, name in filtered]
    widths = (32,) if run.is_dry else (256, 1024, 4096)
    workloads += [on_canvas(rule, 1, n) for rule in ("EntropyBound", "Factor") for n in widths]
    for workload in workloads:
        seconds = median_seconds(
            run.checked_calls(workload, workload.make_input()), run.seconds / 2
        )
        speedup = min(seconds["eager"], seconds["compiled"]) / seconds["ours"]
        run.report(f"{workload}: faster than plain MLX at its best", speedup, at_least=1)


def time_fallback(run):
    """The pure-MLX backend on this device. It is what serves when a kernel fails its check."""
    shape = run.shape(32, 262144)
    workloads = [on_logits("token_stats", *shape, variant) for variant in ("", "all filters")]
    workloads += [on_logits(op, *shape) for op in ("token_probabilities", "top_tokens")]
    workloads += [on_canvas(op, 1, 256) for op in ("commit_step", "EntropyBound")]
    for workload in workloads:
        calls = run.checked_calls(workload, workload.make_input())
        pure = partial(in_pure_mlx, calls["ours"])
        run.check(f"{workload}, in pure MLX", workload.agree(pure(), calls["eager"]()))
        speedup = run.ratio(pure, calls["ours"])
        run.report(f"{workload}: faster than the pure-MLX backend", speedup, at_least=1)


def in_pure_mlx(call):
    with mlx_commit.use_backend("fallback"):
        return call()

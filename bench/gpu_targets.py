"""Times the GPU backend against its targets: python -m bench.gpu_targets

The exit status is 1 if a target is missed. With --dry-run, tiny inputs go through the same steps on
whatever backend is active, which checks this script and measures nothing.
"""

import argparse
import importlib.util
import statistics
import sys
import time

import mlx.core as mx

import mlx_commit
from mlx_commit.backends.choice import BACKENDS
from mlx_commit.backends.gpu import CUDA, METAL, THREADGROUP_SIZES, GpuBackend
from mlx_commit.benchmark import inputs, machine
from mlx_commit.benchmark.timing import bandwidth, median_seconds
from mlx_commit.benchmark.workloads import on_canvas, on_logits
from mlx_commit.contract.policy import COMMIT_STEP

QUEUED = 20


class Run:
    def __init__(self, is_dry):
        self.is_dry = is_dry
        self.seconds = 0.01 if is_dry else 1.0
        self.missed = 0

    def stats(self, rows, vocab, variant=""):
        """A title, the calls to time, and the bytes of the logits."""
        shape = (8, vocab // 256) if self.is_dry else (rows, vocab)
        workload = on_logits("token_stats", *shape, variant)
        data = workload.make_input()
        return str(workload), workload.calls(data), data[0]

    def time(self, call):
        return median_seconds({"call": call}, self.seconds)["call"]

    def report(self, title, measured, *, at_least=None, at_most=None):
        met = measured >= at_least if at_most is None else measured <= at_most
        self.missed += not met
        target = f">= {at_least}" if at_most is None else f"<= {at_most}"
        verdict = "dry run" if self.is_dry else "met" if met else "MISSED"
        print(f"{title:<80} {measured:8.2f}  {target:<8} {verdict}", flush=True)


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


def time_statistics(run, backend):
    rate, method = bandwidth(run.seconds)
    print(f"Bandwidth: {rate / 1e9:.0f} GB/s, from {method}\n")

    for variant, share in (("", 0.85), ("softcap", 0.6)):
        title, calls, logits = run.stats(2048, 262144, variant)
        floor = logits.nbytes / rate
        run.report(f"{title}: share of bandwidth", floor / run.time(calls["ours"]), at_least=share)
        for size in THREADGROUP_SIZES if isinstance(backend, GpuBackend) else ():
            with backend.threadgroups(size):
                print(f"  with threadgroups of {size}: {floor / run.time(calls['ours']):.2f}")

    title, calls, logits = run.stats(256, 262144)
    ours = run.time(calls["ours"])
    share = logits.nbytes / rate / kernel_seconds(calls["ours"])
    run.report(f"{title}: share of bandwidth in kernel time", share, at_least=0.65)
    run.report(f"{title}: faster than mx.compile", run.time(calls["compiled"]) / ours, at_least=10)
    if (seconds := torch_seconds(run, logits.shape)) is None:
        print(f"{title}: not compared with torch.compile, which needs PyTorch on CUDA")
    else:
        run.report(f"{title}: faster than torch.compile", seconds / ours, at_least=2)

    title, calls, _ = run.stats(32, 157184)
    speedup = run.time(calls["compiled"]) / run.time(calls["ours"])
    run.report(f"{title}: faster than mx.compile", speedup, at_least=5)


def time_steps(run, make_kernel):
    for batch in (1, 64):
        workload, canvas = on_canvas("commit_step", batch, 256), inputs.canvas(batch, 256)
        calls = {"ours": workload.calls(canvas)["ours"], "empty": empty_step(make_kernel, canvas)}
        seconds = median_seconds(calls, run.seconds)
        ratio = seconds["ours"] / seconds["empty"]
        run.report(f"{workload}: time over an empty kernel", ratio, at_most=1.5)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true")
    run = Run(parser.parse_args(argv).dry_run)
    name = mlx_commit.active_backend()
    dialect = {"metal": METAL, "cuda": CUDA}.get(name)
    if dialect is None and not run.is_dry:
        parser.error(f"the active backend is {name}, not a GPU. Run `mlx-commit doctor`.")
    print(f"{machine.summary()}; backend {name}")
    # Forced, so that a kernel which fails its check raises, and the fallback is not timed instead.
    with mlx_commit.use_backend(name):
        time_statistics(run, BACKENDS.get(name))
        if dialect is not None:
            time_steps(run, dialect.make_kernel)
    return int(run.missed > 0 and not run.is_dry)


if __name__ == "__main__":
    sys.exit(main())

"""`token_stats` against its floor and its baselines, and what each option adds."""

import statistics
import time

import mlx.core as mx
import pytest

from bench.run import checked_calls, ours
from mlx_commit.backends.gpu import THREADGROUP_SIZES
from mlx_commit.benchmark.timing import bandwidth, peak_bytes, single_read
from mlx_commit.benchmark.workloads import FILTERS, on_logits

ROWS, VOCAB = 32, 262144
QUEUED = 20


def stats(run, variant="", rows=ROWS, vocab=VOCAB, **kind):
    return on_logits("token_stats", *run.shape(rows, vocab), variant, **kind)


def bytes_per_second(run):
    return 1e9 if run.is_dry else bandwidth(1.0)[0]


def test_against_the_compiled_baseline(run):
    calls = checked_calls(stats(run), "ours", "compiled")
    speedup = 1 / run.ratio(calls["ours"], calls["compiled"])
    run.judge("token_stats, 32 x 262144: faster than compiled", speedup)


def test_memory(run):
    share = peak_bytes(ours(stats(run))) / stats(run).make_input()[0].nbytes
    run.judge("token_stats: extra memory over the logits", 100 * share)


@pytest.mark.on(device="cpu")
def test_against_one_read(run):
    measured = run.ratio(ours(stats(run)), single_read(stats(run).make_input()[0]))
    run.judge("token_stats: time over one thread's read", measured)


@pytest.mark.parametrize(("rows", "vocab"), [(10 * ROWS, VOCAB), (ROWS, 10 * VOCAB)])
def test_linear_growth(run, rows, vocab):
    large = stats(run, rows=rows, vocab=vocab)
    run.judge("ten times the size: time", run.ratio(ours(large), ours(stats(run))), str(large))


@pytest.mark.parametrize(
    ("variant", "kind"),
    [
        ("softcap", {}),
        *((name, {"flat": flat}) for name in FILTERS for flat in (False, True)),
        ("top_p", {"flat": True, "dtype": mx.float32}),
    ],
)
def test_cost_of_an_option(run, variant, kind):
    workload = stats(run, variant, **kind)
    measured = run.ratio(ours(workload), ours(stats(run, **kind)))
    option = "a softcap" if variant == "softcap" else "filters"
    if variant == "top_p" and kind["flat"]:
        option = "top_p on flat logits"
    run.judge(f"{option}: time over plain token_stats", measured, workload.name)


@pytest.mark.on(device="gpu")
@pytest.mark.parametrize("variant", ["", "softcap"])
def test_share_of_bandwidth(run, variant):
    workload = stats(run, variant, rows=2048)
    call, floor = ours(workload), workload.make_input()[0].nbytes / bytes_per_second(run)

    def share():
        return 100 * floor / run.seconds({"ours": call})["ours"]

    run.judge(f"{workload.name}, 2048 x 262144: share of bandwidth", share())
    for size in THREADGROUP_SIZES if run.device == "gpu" else ():
        with run.backend.threadgroups(size):
            run.note(f"the same with threadgroups of {size}", share(), "%")


@pytest.mark.on(device="gpu")
def test_a_whole_canvas(run):
    workload = stats(run, rows=256)
    calls, name = checked_calls(workload, "ours", "compiled"), "token_stats, 256 x 262144"
    floor = workload.make_input()[0].nbytes / bytes_per_second(run)
    share = 100 * floor / kernel_seconds(calls["ours"])
    run.judge(f"{name}: share of bandwidth in kernel time", share)
    run.judge(f"{name}: faster than compiled", 1 / run.ratio(calls["ours"], calls["compiled"]))


def kernel_seconds(call):
    """Graphs built beforehand and evaluated as one, so that the GPU never waits for Python."""

    def once():
        queued = [call() for _ in range(QUEUED)]
        start = time.perf_counter()
        mx.eval(queued)
        return (time.perf_counter() - start) / QUEUED

    return statistics.median(once() for _ in range(9))


@pytest.mark.on(device="gpu")
def test_against_torch(run):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA device")

    @torch.compile
    def token_stats(logits):
        x = logits.float()
        log_normalizer = torch.logsumexp(x, -1, keepdim=True)
        log_p = x - log_normalizer
        p = log_p.exp()
        greedy = x.argmax(-1, keepdim=True)
        sampled = (x - torch.log(-torch.log(torch.rand_like(x)))).argmax(-1, keepdim=True)
        entropy = -torch.where(p > 0, p * log_p, 0).sum(-1)
        return sampled, p.gather(-1, sampled), greedy, p.gather(-1, greedy), entropy, log_normalizer

    workload = stats(run, rows=256)
    logits = torch.randn(workload.shape, dtype=torch.bfloat16, device="cuda")

    def theirs():
        token_stats(logits)
        torch.cuda.synchronize()
        return []

    seconds = run.seconds({"ours": ours(workload), "torch": theirs})
    speedup = seconds["torch"] / seconds["ours"]
    run.judge("token_stats, 256 x 262144: faster than torch.compile", speedup)


@pytest.mark.on(device="gpu")
@pytest.mark.parametrize(("rows", "variant"), [(1, "min_p"), (32, "min_p"), (1, "top_p")])
def test_narrow_launches(run, rows, variant):
    run.judge_against_plain_mlx(stats(run, variant, rows))

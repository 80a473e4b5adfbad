"""Requests that come and go on the Metal path, and what their traces cost.

A *mix* is a generator that builds one step at each turn. No kernel runs.
"""

import math
import multiprocessing
import os
import random
import subprocess
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count, cycle, islice
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import mlx.core as mx
from mlx.utils import tree_map

from bench.metal_path import metal_path, while_exporting
from mlx_commit import sample_tokens
from mlx_commit.backends.gpu import compiling
from mlx_commit.decoding import BatchSampler, Sampling
from mlx_commit.integrations.patching import host_draw
from mlx_commit.integrations.patching.host_draw import HostSampling, row_settings

VOCAB, MOST_ROWS = 151936, 32
_TURNS = 20
_KEYS = mx.array([[0, 0]], mx.uint32)


def usual_request(source):
    """Its options and its length. Most set a temperature and one filter, and few anything else."""
    shares = {
        "temperature": (0.8, source.uniform(0.2, 1.2)),
        "top_p": (0.6, source.uniform(0.8, 0.99)),
        "top_k": (0.3, source.choice([10, 20, 40, 50, 64, 100])),
        "min_p": (0.1, 0.05),
        "repetition_penalty": (0.15, 1.1),
        "presence_penalty": (0.1, 0.5),
        "logit_bias": (0.03, dict.fromkeys(range(source.randint(1, 20)), -5.0)),
        "top_logprobs": (0.05, source.choice([1, 5, 20])),
    }
    options = {name: x for name, (share, x) in shares.items() if source.random() < share}
    return options, min(math.ceil(source.lognormvariate(math.log(200), 0.9)), 4000)


def odd_request(source):
    """Any option is as likely on as off, with any size, and the request soon ends."""
    options = {
        "temperature": source.uniform(0.2, 1.2),
        "top_p": source.uniform(0.5, 0.99),
        "top_k": source.randint(2, source.choice([100, 100, VOCAB - 1])),
        "min_p": 0.05,
        "repetition_penalty": 1.1,
        "repetition_window": source.randint(1, 500),
        "presence_penalty": 0.5,
        "suppress_ids": range(source.randint(1, 100)),
        "logit_bias": dict.fromkeys(range(source.randint(1, 100)), -5.0),
        "top_logprobs": source.randint(1, 256),
    }
    return {name: x for name, x in options.items() if source.random() < 0.5}, source.randint(1, 4)


def batches(request, period):
    """Each step's options by request. The load swings between 1 and 32 in `period` steps."""
    source, running, numbers = random.Random(0), {}, count()
    for step in count():
        load = 1 + (MOST_ROWS - 1) * math.sin(math.pi * step / period) ** 2
        running = {number: x for number, x in running.items() if x[1] > step}
        while len(running) < round(load):
            options, length = request(source)
            running[next(numbers)] = options, step + length
        yield {number: options for number, (options, _) in running.items()}


def _logits(rows):
    return mx.zeros((rows, VOCAB), mx.bfloat16)


def batch_sampler(steps):
    sampler, rows = BatchSampler(), {}
    for batch in steps:
        for number in rows.keys() - batch.keys():
            sampler.remove(rows.pop(number))
        for number in sorted(batch.keys() - rows.keys()):
            rows[number] = sampler.add(Sampling(**batch[number], seed=number), range(100))
        yield sampler(_logits(len(rows)))


def patched_host(steps):
    earlier = None
    for batch in steps:
        if batch.keys() != earlier:
            earlier, fields = batch.keys(), HostSampling._fields
            settings = ({x: each[x] for x in fields if x in each} for each in batch.values())
            requests = tuple(HostSampling(**each) for each in settings)
        yield host_draw.draw(_logits(len(batch)), row_settings(requests), _KEYS)


def bare_ops(steps):
    """A new shape and new numbers in each call."""
    for step, batch in enumerate(steps):
        options = next(iter(batch.values()))
        options = {x: options[x] for x in ("top_p", "top_k", "suppress_ids") if x in options}
        logits = mx.zeros((len(batch), 1 + step, VOCAB), mx.bfloat16)
        yield sample_tokens(logits, key=_KEYS[0], temperature=1 + step / 1e5, **options)


class Cost(NamedTuple):
    megabytes: float  # the most that the process has gained
    traced_percent: float  # of the steps in the second half


def cost(mix, request, period, steps, threads=1):
    """Threads take turns, and all live on. A fresh process has no freed memory to hide a gain."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(_cost, mix, request, period, steps, threads).result()


def _cost(mix, request, period, steps, threads=1):
    turns, sizes, traced = mix(batches(request, period)), [], []

    def take_turn():
        for _ in islice(turns, steps // _TURNS):
            traced.append(bool(traces))
            traces.clear()

    with metal_path(), _noting_traces() as traces, ExitStack() as stack:
        pools = [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(threads)]
        start = _resident_megabytes()
        for pool in islice(cycle(pools), _TURNS):
            pool.submit(while_exporting, take_turn).result()
            sizes.append(_resident_megabytes())
    late = traced[len(traced) // 2 :]
    return Cost(max(sizes) - start, 100 * sum(late) / len(late))


@contextmanager
def _noting_traces():
    """Yields a list that grows with each trace. Results lose their graphs, as if evaluated."""
    traces, call, keep = [], compiling.Compiled.__call__, compiling._keep

    def detached(x):
        return mx.zeros(x.shape, x.dtype) if isinstance(x, mx.array) else x

    def evaluated(*arguments, **keywords):
        results = call(*arguments, **keywords)
        is_outermost = compiling._thread.traced_bytes is None
        return tree_map(detached, results) if is_outermost else results

    with (
        mock.patch.object(compiling.Compiled, "__call__", evaluated),
        mock.patch.object(compiling, "_keep", lambda *x: traces.append(keep(*x))),
    ):
        yield traces


def _resident_megabytes():
    if (pages := Path("/proc/self/statm")).exists():
        return int(pages.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) * 1024 / 1e6

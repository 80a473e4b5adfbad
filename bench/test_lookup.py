"""Drafts from a request's own text: Python's time, replayed edits, and seconds with SmolLM2.

A replay takes recorded answers through `decode_tokens`, and adds up what its passes would cost on
a Mac. Those figures are modelled, and leave out Python's time.
"""

import itertools
import random
import statistics
import subprocess
import time
from functools import cache
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

from mlx_commit.decoding import PromptLookup, Stopping, decode_tokens
from mlx_commit.decoding.drafts.lookup import Guesser, Rates
from mlx_commit.decoding.drafts.passages import common_length
from mlx_commit.decoding.drafts.sizing import Sizer
from tests.requirements import require_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HISTORY, FILES, LARGEST_FILE = "d0447ae..2fe61ea", 12, 6000
STEPS_A_TURN = 25
FILE_TOKENS = 230  # After the file the model goes on in prose, as in a chat.
# The cost of a pass by its tokens, from MLX's issues 3791, 3852 and 4265. The last points of the
# M5 and the M3 are assumed.
MACS = {
    "M5 Max": {1: 1, 3: 1.11, 8: 2.2, 16: 3.9, 32: 3.9},
    "M4 Pro": {1: 1, 2: 1, 3: 1.13, 4: 1.43, 8: 2.84, 10: 4.5, 32: 4.5},
    "M3 Ultra": {1: 1, 2: 1.83, 4: 3.26, 8: 6.1, 16: 6.3, 32: 6.3},
}


def cost_curve(points):
    return cache(lambda n: np.interp(n, [*points], [*points.values()]) * max(n / max(points), 1))


def git(*arguments):
    done = subprocess.run(["git", *arguments], cwd=Path(__file__).parent, capture_output=True)
    if done.returncode:
        pytest.skip("the replay needs a clone with the project's history")
    return done.stdout.decode()


@cache
def edits():
    """Source files of this project before and after a commit, in ids that count up from 0."""
    tokenizer = pytest.importorskip("tokenizers").Tokenizer
    encode, numbers, found = (
        tokenizer.from_file(f"{require_model(MODEL)}/tokenizer.json").encode,
        {},
        [],
    )
    for line in git("log", "--raw", "--diff-filter=M", "--format=", HISTORY).splitlines():
        if line.endswith(".py"):
            texts = [git("show", blob) for blob in line.split()[2:4]]
            if len(texts[1]) < LARGEST_FILE:
                found.append(
                    [
                        [numbers.setdefault(x, len(numbers)) for x in encode(text).ids]
                        for text in texts
                    ]
                )
        if len(found) == FILES:
            break
    return found, len(numbers)


def replayed(cost, is_told):
    """The speed over no drafts. A drafter that is not told reads a modelled clock."""
    (pairs, vocab), spent = edits(), [0.0]

    def model(token_ids, count):
        spent[0] += cost(count)
        wanted = text[len(token_ids) - count + 1 : len(token_ids) + 1]
        return 30.0 * (mx.array(wanted)[:, None] == mx.arange(vocab))

    options = {"drafter": PromptLookup(), "pass_cost": cost if is_told else None}
    with mock.patch.object(time, "perf_counter", lambda: spent[0]):
        for before, after in pairs:
            text = before + after
            decoding = decode_tokens(model, before, Stopping(len(after)), **options)
            assert decoding.finish().result.token_ids == after
    return sum(len(after) for _, after in pairs) / spent[0]


@pytest.mark.models
@pytest.mark.parametrize("mac", MACS)
def test_replayed_edits(run, mac):
    told, measured = (replayed(cost_curve(MACS[mac]), is_told) for is_told in (True, False))
    run.note(f"replayed edits at told costs: speed over no drafts ({mac}, modelled)", told)
    run.judge(
        "replayed edits at measured costs: speed over that at told costs", measured / told, mac
    )


@pytest.mark.models
def test_replayed_edits_where_drafts_cannot_pay(run):
    work = "replayed edits where drafts cannot pay: speed over no drafts"
    run.judge(work, replayed(float, is_told=False))


@pytest.mark.parametrize("length", [1000, 32_000, 320_000])
@pytest.mark.parametrize("copies", [True, False], ids=["copying", "writing"])
def test_pythons_time(run, length, copies):
    # Words recur about as they do in prose, where the nth commonest has a share of 1 / n.
    source, cost = random.Random(0), cost_curve(MACS["M4 Pro"])
    length //= 10 if run.is_dry else 1
    text = [int(50_000 ** source.random()) for _ in range(length + 1000)]
    prompt = text[:length]
    answer = [x if i % 100 else 0 for i, x in enumerate(text[:1000])] if copies else text[length:]
    if length == 32_000 and copies:
        seconds = run.seconds({"index": lambda: len(Guesser(prompt, Rates()))})
        run.judge("indexing a prompt of 32,000 tokens", seconds["index"] * 1e3)

    sizer, written, times = Sizer(None), 0, []
    guesser = Guesser(prompt, sizer.rates)
    while written < len(answer):
        start = time.perf_counter()
        guess = guesser.guess(PromptLookup.max_tokens)
        width = sizer.width([guess], length)
        count = 1 + common_length(guess.token_ids[: width - 1], answer[written : written + width])
        sizer.learn(width, cost(width), 0.0, None)
        guesser.extend(answer[written : written + count])
        times.append(time.perf_counter() - start)
        written += count
    case = f"{'copying' if copies else 'writing'}, {length:,} tokens"
    run.judge("guessing and sizing: Python's time a pass", statistics.mean(times) * 1e3, case)


@pytest.mark.models
@pytest.mark.parametrize("work", ["an edit", "chats"])
def test_seconds_with_a_model(run, work):
    prompts = pytest.importorskip("mlx_commit.benchmark.prompts")
    lm = pytest.importorskip("mlx_commit.integrations.causal").load_causal(require_model(MODEL))
    texts, limit = (
        (prompts.EDITS[:1], FILE_TOKENS) if work == "an edit" else (prompts.CHATS[:3], 100)
    )
    seconds = {None: 0.0, PromptLookup(): 0.0}
    for prompt in map(lm.encode, texts):
        # The two take turns. The model starts with no costs and no rates.
        stopping, written = lm.stopping(prompt, limit), dict.fromkeys(seconds, 0)
        decodes = {x: decode_tokens(lm.model(), prompt, stopping, drafter=x) for x in seconds}
        for drafter, decoding in decodes.items():
            written[drafter] += next(decoding).length  # The first pass reads the prompt.
            mx.synchronize()
        while running := [x for x in decodes if not decodes[x].result.stop_reason]:
            drafter, start = min(running, key=written.get), time.perf_counter()
            for step in itertools.islice(decodes[drafter], STEPS_A_TURN):
                written[drafter] += step.length
            mx.synchronize()
            seconds[drafter] += time.perf_counter() - start
        plain, drafted = (decoding.result for decoding in decodes.values())
        assert drafted.token_ids == plain.token_ids
    plain, drafted = seconds.values()
    run.judge(f"decode_tokens, {work}: tokens a second over no drafts", plain / drafted)

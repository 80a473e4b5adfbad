"""Tokens a second through mlx-lm's real server, under `mlx-commit run` and without it.

The model is SmolLM2 135M in float32. It copies a file well, though it forgets the change asked for.
"""

import json
import os
import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import NamedTuple

import mlx.core as mx
import pytest

from mlx_commit.benchmark.prompts import CHATS, EDITS
from tests.requirements import require_model

transformers = pytest.importorskip("transformers")
launching = pytest.importorskip("tests.integrations.patching.servers")

pytestmark = pytest.mark.models

SCALE = float(os.environ.get("BENCH_SERVER_SCALE", "1"))  # of every count, for a rehearsal
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILE_TOKENS, CONTEXT_TOKENS = 230, 4000


class Timing(NamedTuple):
    texts: list[str]
    tokens: int
    uncached: int  # The most prompt tokens that a request had to read.
    seconds: float
    seconds_writing: float  # From the first token on.

    @property
    def rate(self):
        return (self.tokens - len(self.texts)) / self.seconds_writing


@pytest.fixture(scope="module")
def servers():
    """The unpatched one, and ours."""
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        command = ["mlx_lm.server", "--model", in_float32(folder / "model")]
        with (
            launching.serving(command, folder / "unpatched") as theirs,
            launching.serving([*launching.PATCHED, *command], folder / "patched") as ours,
        ):
            prepare((theirs, ours), ["Hello."], 4)
            yield theirs, ours


@pytest.fixture(scope="module")
def context(servers):
    """A system message from Python's manual, which both servers then have in their caches."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(require_model(MODEL))
    token_ids = tokenizer.encode(topics["execmodel"] + topics["import"] + topics["class"])
    assert len(token_ids) >= CONTEXT_TOKENS
    text = tokenizer.decode(token_ids[: scaled(CONTEXT_TOKENS)])
    messages = [{"role": "system", "content": text}]
    prepare(servers, ["Hello."], messages=messages)
    return messages


def in_float32(folder):
    shutil.copytree(source := require_model(MODEL), folder, ignore=lambda *_: ["model.safetensors"])
    weights = mx.load(f"{source}/model.safetensors")
    weights = {name: x.astype(mx.float32) for name, x in weights.items()}
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").unlink()
    (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": "float32"}))
    return str(folder)


def scaled(count):
    return max(round(count * SCALE), 4)


def prepare(servers, prompts, tokens=1, **settings):
    """Put the prompts into both servers' caches."""

    def read(server):
        for prompt in prompts:
            server.ask(prompt, max_tokens=tokens, **settings)

    with ThreadPoolExecutor() as pool:
        list(pool.map(read, servers))


def at_once(server, prompts, **settings):
    def stream(prompt):
        chunks = server.ask(prompt, True, stream_options={"include_usage": True}, **settings)
        *pieces, (end, last) = [(time.perf_counter(), chunk) for chunk in chunks]
        text = "".join(x.choices[0].delta.content or "" for _, x in pieces)
        uncached = last.usage.prompt_tokens - last.usage.prompt_tokens_details.cached_tokens
        return text, last.usage.completion_tokens, uncached, pieces[0][0], end

    # A seeded request is served alone. The others queue up behind it, and so start together.
    gate = server.ask("Count to ten.", True, max_tokens=6, seed=0) if len(prompts) > 1 else ()
    with ThreadPoolExecutor(len(prompts)) as pool:
        streams = pool.map(stream, prompts)
        list(gate)
        start = time.perf_counter()
        texts, tokens, uncached, firsts, ends = zip(*streams, strict=True)
    end = max(ends)
    return Timing(list(texts), sum(tokens), max(uncached), end - start, end - min(firsts))


def in_turns(servers, prompts, tokens, seconds, **settings):
    """Pairs of the host's timing and ours, for about `seconds`. Who goes first alternates."""
    pairs, start = [], time.monotonic()
    while not pairs or (time.monotonic() - start) * (1 + 1 / len(pairs)) < seconds * SCALE:
        order = servers[:: -1 if len(pairs) % 2 else 1]
        found = {x: at_once(x, prompts, max_tokens=scaled(tokens), **settings) for x in order}
        theirs, ours = map(found.get, servers)
        assert settings.get("temperature") or ours.texts == theirs.texts
        pairs.append((theirs, ours))
    return pairs


def gain(run, case, pairs):
    """The median of the pairs' ratios. A note gives their range, which is the noise."""
    ratios = [ours.rate / theirs.rate for theirs, ours in pairs]
    rate = statistics.median(theirs.rate for theirs, _ in pairs)
    noise = f"{len(pairs)} pairs, {min(ratios):.2f}x to {max(ratios):.2f}x"
    run.note(f"mlx_lm.server, {case}: unpatched tokens a second ({noise})", rate, "")
    return statistics.median(ratios)


def test_one_edit(run, servers):
    pairs = in_turns(servers, EDITS[:1], FILE_TOKENS, 24)
    theirs, ours = pairs[0]  # The later ones find their prompt in the cache.
    lines = theirs.texts[0].splitlines()
    assert sum(line in EDITS[0] for line in lines) >= 0.9 * len(lines) and ours.uncached > 250
    run.judge("mlx_lm.server, one edit: faster than unpatched", gain(run, "one edit", pairs))
    run.judge(
        "mlx_lm.server, one edit with its prompt: faster than unpatched",
        theirs.seconds / ours.seconds,
    )


def test_two_edits(run, servers):
    prepare(servers, EDITS)
    speedup = gain(run, "two edits", in_turns(servers, EDITS, FILE_TOKENS, 16))
    run.judge("mlx_lm.server, two edits at once: faster than unpatched", speedup)


@pytest.mark.parametrize(("case", "count", "tokens"), [("one chat", 1, 64), ("eight chats", 8, 40)])
def test_chats(run, servers, case, count, tokens):
    prepare(servers, CHATS[:count])
    speedup = gain(run, case, in_turns(servers, CHATS[:count], tokens, 24))
    run.judge("mlx_lm.server: speed over unpatched", speedup, case)


def test_eight_sampled_chats(run, servers):
    case = "eight chats, temperature 0.8, top_p 0.9"
    prepare(servers, CHATS)
    speedup = gain(run, case, in_turns(servers, CHATS, 24, 14, temperature=0.8, top_p=0.9))
    run.note(f"mlx_lm.server, {case}: faster than unpatched", speedup)


@pytest.mark.parametrize(
    ("case", "prompts", "tokens", "seconds"),
    [
        ("one chat", CHATS[:1], 32, 18),
        ("eight chats", CHATS, 12, 24),
        ("one edit", EDITS[:1], 40, 0),
        ("two edits", EDITS, 32, 0),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_long_context(run, servers, context, case, prompts, tokens, seconds):
    case = f"{case}, {CONTEXT_TOKENS:,} tokens of context"
    prepare(servers, prompts, messages=context)
    pairs = in_turns(servers, prompts, tokens, seconds, messages=context)
    assert all(timing.uncached < 20 for pair in pairs for timing in pair)
    run.judge("mlx_lm.server: speed over unpatched", gain(run, case, pairs), case)

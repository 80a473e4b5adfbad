"""`mlx-commit bench` with a model: the user's, or the whole step's."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from mlx_commit.benchmark import generation, whole_step
from tests.cli.running import run
from tests.integrations import saved_models, tiny_models

SHORT = "--prompt", tiny_models.PROMPT, "--max-tokens", 8


@pytest.mark.parametrize(
    ("save", "host", "sides"),
    [
        (saved_models.save_llama, "mlx-lm", ["patched"]),
        (saved_models.save_diffusion_gemma, "mlx-vlm", ["patched", "patched, sparse"]),
    ],
)
def test_a_model_runs_through_its_host(capsys, tmp_path, save, host, sides):
    model = run(capsys, "bench", "--model", save(tmp_path), *SHORT, "--json").json()["model"]
    rows = {(row["side"], row["sampled"]): row for row in model["results"]}
    assert model["host"] == host
    assert list(rows) == [(side, x) for x in (False, True) for side in ["unpatched", *sides]]
    assert rows["patched", False]["agrees"] and rows["patched", True]["agrees"] is None
    assert rows["patched", False]["text"] == rows["unpatched", False]["text"] != ""
    assert rows["unpatched", True]["text"] != rows["unpatched", False]["text"]
    assert all(row["tokens_per_second"] > 0 and row["peak_bytes"] > 0 for row in rows.values())


def test_the_table_of_a_model(capsys, tmp_path):
    status, out, _ = run(capsys, "bench", "--model", saved_models.save_llama(tmp_path), *SHORT)
    alone, batch, edit, chat = (x for x in out.splitlines() if x.startswith("greedy, patched"))
    assert "spread" in out and "%" in alone and "edit" in edit and "chat" in chat
    assert status == 0 and "tokens/s" in out and alone.endswith("yes") and "batch" in batch


def test_a_batch_a_drafter_an_edit_and_a_chat_are_timed_too(capsys, tmp_path):
    folder = saved_models.save_llama(tmp_path)
    arguments = "--model", folder, "--draft-model", folder, *SHORT, "--seconds", 0.01, "--json"
    model = run(capsys, "bench", *arguments).json()["model"]
    for way in ("batch", "drafted", "edit", "chat"):
        sampled = [None, None] if way in ("batch", "drafted") else []
        assert [row["agrees"] for row in model[way]] == [None, True, *sampled]
        assert all(row["tokens_per_second"] > 0 for row in model[way])


def test_a_diffusion_model_takes_no_drafter(capsys, tmp_path):
    folder = saved_models.save_diffusion_gemma(tmp_path)
    assert "no draft" in run(capsys, "bench", "--model", folder, "--draft-model", folder).error()


def test_a_model_that_no_host_generates_with_is_refused(capsys, tmp_path):
    assert "masked" in run(capsys, "bench", "--model", saved_models.save_bert(tmp_path)).error()


@pytest.fixture
def scripted(monkeypatch):
    """A host that takes 1 s a token, and patched takes half that and writes another text."""
    state = SimpleNamespace(now=0.0, patched=False)
    monkeypatch.setattr(generation, "time", SimpleNamespace(perf_counter=lambda: state.now))

    def stream(max_tokens, sampled):
        for count in range(1, max_tokens + 1):
            state.now += 0.5 if state.patched else 1
            yield SimpleNamespace(text="ab"[state.patched], generation_tokens=count)

    def side(patched):
        return lambda: nullcontext(setattr(state, "patched", patched))

    return generation.Host("scripted", stream, {"unpatched": side(False), "patched": side(True)})


def test_speed_and_disagreement_are_reported(scripted):
    speeds = generation.measure(scripted, 10)
    assert [row.tokens_per_second for row in speeds] == [1, 2, 1, 2]
    assert generation.measure(scripted._replace(requests=8), 10)[0].tokens_per_second == 8
    assert [row.agrees for row in speeds] == [None, False, None, None]


def test_the_spread_is_the_range_of_the_runs_over_their_median(scripted):
    repeats = iter([1] * 4 + [1] * 4 + [2] * 4 + [4] * 4)  # The warm-up, and three rounds.

    def slowing(max_tokens, sampled):
        for _ in range(next(repeats) - 1):
            list(scripted.stream(max_tokens, sampled))
        yield from scripted.stream(max_tokens, sampled)

    assert {x.spread for x in generation.measure(scripted._replace(stream=slowing), 10)} == {1.5}
    assert {x.spread for x in generation.measure(scripted, 10, seconds=0.5)} == {None}


def test_only_the_edit_and_the_chat_are_drafted(tmp_path):
    def drafts(host):
        with host.sides["patched"]() as applied:
            return "mlx_lm.generate.generate_step" in applied.functions

    ways = generation.load(str(saved_models.save_llama(tmp_path)), tiny_models.PROMPT)
    assert [way for way, host in ways.items() if drafts(host)] == ["edit", "chat"]


def test_seconds_shorten_every_side_alike(scripted):
    assert {row.tokens for row in generation.measure(scripted, 1000, seconds=10)} == {4}


def test_the_whole_step(capsys, monkeypatch):
    for name, size in {"CANVAS": 8, "WIDTH": 64, "VOCAB": 512}.items():
        monkeypatch.setattr(whole_step, name, size)
    step = run(capsys, "bench", "--whole-step", "--json").json()["whole_step"]
    host, exact, sparse = step["results"]
    assert step["shape"] == [8, 64, 512] and exact["share_of_host_tokens"] == 1
    assert (host["side"], sparse["side"]) == ("host", "sparse")
    assert sparse["ratio_to_head"] == sparse["seconds"] / step["head_seconds"]

import io
import json
import re

import mlx.core as mx
import mlx_lm
import pytest

from mlx_commit import Threshold
from mlx_commit.decoding import Sampling, decode_canvas
from mlx_commit.integrations import causal, masked
from mlx_commit.integrations.diffusion_gemma import DiffusionLM
from tests.cli.running import run
from tests.decoding.toys import host_reads
from tests.integrations import saved_models, tiny_models, tokenizer_kinds
from tests.integrations.gemma_spies import record_resolutions

PROMPT = "<5> <9> <20> <5> <9> <33> <5>"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved_models.save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def generate(llama, capsys):
    return lambda *flags: run(capsys, "generate", PROMPT, "--model", llama, "-m", 12, *flags)


@pytest.mark.parametrize(
    ("flags", "mode"),
    [
        ((), "draft"),
        (("--mode", "greedy"), "greedy"),
        (("--mode", "canvas"), "canvas"),
        (("--failure-budget", 1), "canvas"),
        (("--rule", "threshold"), "canvas"),
    ],
)
def test_every_mode_writes_mlx_lms_text(generate, llama, flags, mode):
    output = generate("--json", *flags).json()
    expected = mlx_lm.generate(*mlx_lm.load(str(llama)), PROMPT, max_tokens=12)
    assert output["text"] == f" {expected}"  # mlx-lm drops the space after the prompt
    assert (output["mode"], output["stop_reason"], output["idle_passes"]) == (mode, "length", 0)
    assert output["tokens_per_pass"] == 12 / output["forward_passes"]
    assert min(output["model_seconds"], output["ops_seconds"]) > 0


def test_the_text_and_the_figures_go_apart(generate, tmp_path):
    outcome = generate("--trace", tmp_path / "trace.html")
    assert outcome.out == generate("--json").json()["text"] + "\n"
    for phrase in ("the token limit", "tokens per pass", "0 idle", "0% jumps", "in the model"):
        assert phrase in outcome.err
    assert 'class="frontier"' in (tmp_path / "trace.html").read_text()


def test_an_extra_end_token_stops_and_is_not_printed(generate):
    words = generate("--json").json()["text"].split()
    output = generate("--json", "--extra-eos-token", words[3]).json()
    assert (output["text"].split(), output["stop_reason"]) == (
        words[: words.index(words[3])],
        "stop",
    )


def test_a_seed_repeats_a_sample(generate):
    texts = [generate("--json", "--temp", 1, "--seed", seed).json()["text"] for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize(
    ("flags", "noted"),
    [(("--temp", 1), True), (("--temp", 1, "--rule", "threshold"), False), ((), False)],
)
def test_jumps_that_override_the_temperature_are_noted(generate, flags, noted):
    outcome = generate("--json", "--mode", "canvas", *flags)
    assert outcome.json()["tokens"] > 0
    assert ("whatever --temp is" in outcome.err) == noted


def test_only_the_prompt_reads_standard_input(generate, monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    assert "standard input" not in generate("--extra-eos-token", "-").err
    assert "needs a chat template" in generate("--system-prompt", "-").error()


def test_ctrl_c_keeps_the_text(generate, monkeypatch):
    words, forward = generate("--json").json()["text"].split(), causal.CachedModel.__call__

    def interrupted(self, token_ids, count):
        if len(token_ids) == len(PROMPT.split()) + 3:
            raise KeyboardInterrupt
        return forward(self, token_ids, count)

    monkeypatch.setattr(causal.CachedModel, "__call__", interrupted)
    outcome = generate("--json", "--mode", "greedy")
    output = json.loads(outcome.out)
    assert (outcome.status, output["text"].split(), output["stop_reason"]) == (130, words[:3], None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((" ",), "the prompt is empty"),
        (("<5> " * 50,), "has 50 tokens and the model's context holds 48"),
        ((PROMPT, "--max-tokens", "0"), "at least 1"),
        ((PROMPT, "--temp", "-1"), "temperature"),
        ((PROMPT, "--mode", "draft", "--rule", "factor"), "need mode canvas"),
        ((PROMPT, "--system-prompt", "Be brief."), "needs a chat template"),
        ((PROMPT, "--system-prompt", "caf\udce9"), "not valid UTF-8"),
        ((PROMPT, "--extra-eos-token", "<5> <6>"), "is 2 tokens"),
        ((PROMPT, "--extra-eos-token", "64"), "64 is not a token id from 0 to 63"),
        ((PROMPT, "--extra-eos-token", "<end>"), "not in the model's vocabulary"),
        ((PROMPT, "--prompt", PROMPT), "not allowed with"),
        ((PROMPT, "--mode", "blocks"), "needs a diffusion model"),
        ((PROMPT, "--self-conditioning", "sparse"), "is for DiffusionGemma"),
        ((PROMPT, "--score-temp", "0"), "score_temperature"),
        (("-x",), "put -- before it"),
    ],
)
def test_bad_input_is_one_line(llama, capsys, arguments, message):
    assert message in run(capsys, "generate", *arguments, "--model", llama).error()


def test_a_sliding_cache_serves_every_mode(capsys, tmp_path):
    command = ("generate", PROMPT, "--model", saved_models.save_sliding_llama(tmp_path), "-m", 16)
    usual = run(capsys, *command, "--json").json()
    assert usual["mode"] == "draft"
    for mode in ("greedy", "canvas"):
        assert run(capsys, *command, "--json", "--mode", mode).json()["text"] == usual["text"]


def test_a_model_that_cannot_take_tokens_back_gets_no_canvas(generate, monkeypatch):
    monkeypatch.setattr("mlx_lm.models.cache.KVCache.trim", lambda *_: 0)
    assert "use mode greedy" in generate("--mode", "canvas").error()


@pytest.mark.parametrize("mode", ["greedy", "draft", "canvas"])
def test_timing_adds_no_wait(generate, mode, monkeypatch):
    # Each command loads the model anew, and only one that drafts would check its rollback.
    monkeypatch.setattr(causal, "draft_limit", lambda *_: 1000)

    def waits(max_tokens):
        with host_reads() as reads:
            output = generate("--json", "--mode", mode, "-m", max_tokens).json()
        return len(reads) - output["forward_passes"]

    waits(12)  # a kernel's first use may check itself
    assert waits(12) == waits(2)


def test_diffusion_gemma_from_a_folder(capsys, tmp_path):
    command = ("generate", PROMPT, "--model", saved_models.save_diffusion_gemma(tmp_path), "-m", 12)
    lm = DiffusionLM(tiny_models.diffusion_gemma(sharpness=10), tiny_models.tokenizer(), {})
    prompt = lm.encode(PROMPT)
    stopping, own = lm.stopping(prompt, 12), Sampling(score_temperature=0.8)
    for flags, mode, decoding in [
        ((), "blocks", lm.decode_blocks([prompt], stopping)),
        (
            ("--rule", "threshold"),
            "blocks",
            lm.decode_blocks([prompt], stopping, commit=Threshold()),
        ),
        (
            ("--mode", "canvas"),
            "canvas",
            decode_canvas(lm.model(), [prompt], lm.canvas(), stopping, sampling=own),
        ),
    ]:
        output, result = run(capsys, *command, "--json", *flags).json(), decoding.finish().result
        assert (output["mode"], output["text"]) == (mode, lm.decode(result.token_ids, prompt))
        assert output["forward_passes"] == result.forward_passes
        assert output["encoder_passes"] == sum(step.length > 0 for step in result.steps)
        assert output["tokens"] > 4
    assert "encoder pass" in run(capsys, *command, "--trace", tmp_path / "trace.html").err
    assert 'class="frontier"' in (tmp_path / "trace.html").read_text()
    assert run(capsys, *command, "--json", "--failure-budget", 1).json()["mode"] == "canvas"
    assert "needs a causal model" in run(capsys, *command, "--mode", "greedy").error()
    assert "past the model's canvas of 8" in run(capsys, *command, "--width", 9).error()


@pytest.mark.parametrize("mode", ["blocks", "canvas"])
def test_sparse_self_conditioning_is_used_only_on_request(capsys, tmp_path, monkeypatch, mode):
    resolutions = record_resolutions(monkeypatch)
    folder = saved_models.save_diffusion_gemma(tmp_path)
    command = ("generate", PROMPT, "--model", folder, "-m", 4, "--mode", mode, "--json")
    run(capsys, *command).json()
    assert set(resolutions) == {None}
    resolutions.clear()
    run(capsys, *command, "--self-conditioning", "sparse").json()
    assert set(resolutions) == {4096}


@pytest.mark.parametrize("model_type", ["llada2_moe", "nemotron_labs_diffusion"])
def test_a_model_with_its_own_loop_gets_the_command_for_it(capsys, tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    message = run(capsys, "generate", PROMPT, "--model", tmp_path).error()
    assert f"mlx-commit run mlx_vlm.generate --model {tmp_path}" in message


@pytest.mark.models
def test_a_masked_model_continues_on_a_canvas_of_masks(capsys, monkeypatch):
    monkeypatch.setattr(masked, "load_masked", lambda name, **_: saved_models.modernbert())
    command = ("generate", "The capital of France is", "--model", saved_models.MODERNBERT)
    saved_models.modernbert()
    output = run(capsys, *command, "-m", 2, "--json").json()
    assert (output["mode"], output["text"]) == ("canvas", " Paris.")
    spaced = (command[0], command[1] + " ", *command[2:])
    assert run(capsys, *spaced, "-m", 2, "--json").json()["text"] == "Paris."


def test_an_extra_end_token_may_be_an_id(generate):
    word = generate("--json").json()["text"].split()[3]
    by_id, by_entry = (generate("--extra-eos-token", name) for name in (word.strip("<>"), word))
    assert by_id.out == by_entry.out != generate().out


def test_mlx_lms_prompt_flag(generate, llama, capsys):
    flags = ("--model", llama, "-m", 12, "--top-p", 0)
    for prompt in (("--prompt", PROMPT), ("-p", PROMPT.replace(" ", r"\n")), ("--", PROMPT)):
        assert run(capsys, "generate", *flags, *prompt).out == generate().out


@pytest.fixture
def korean(tmp_path, monkeypatch):
    """The command for a byte-fallback model that copies its prompt."""
    tokenizer = tokenizer_kinds.byte_fallback()
    folder = saved_models.save_llama(tmp_path, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    text = mx.array(tokenizer.encode("한語🙂" * 4))

    def recite(self, token_ids, count):
        return 50.0 * mx.eye(len(tokenizer))[text[len(token_ids) - count + 1 : len(token_ids) + 1]]

    monkeypatch.setattr(causal.CachedModel, "__call__", recite)
    return ("generate", "한語🙂" * 2, "--model", folder, "-m", 8)


@pytest.mark.parametrize("mode", ["greedy", "draft", "canvas"])
def test_every_mode_cuts_a_character_alike(korean, capsys, mode):
    assert run(capsys, *korean, "--mode", mode).out == "한語\ufffd\n"


def test_an_ascii_terminal_loses_nothing(korean, capsys, monkeypatch, tmp_path):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr("sys.stdout", terminal)
    assert run(capsys, *korean, "--trace", tmp_path / "trace.html").status == 0
    assert terminal.buffer.getvalue() == rb"\ud55c\u8a9e\ufffd" + b"\n"
    page = (tmp_path / "trace.html").read_text("utf-8")
    assert "한語\ufffd" in re.sub("</?span[^>]*>", "", page)  # Each pass's text has its own colour.


def test_a_draft_model_saves_passes_and_changes_no_text(generate, llama):
    plain = generate("--json", "--mode", "greedy").json()
    drafted = generate("--json", "--draft-model", llama, "--num-draft-tokens", 5).json()
    assert (drafted["text"], drafted["mode"], drafted["forward_passes"]) == (
        plain["text"],
        "draft",
        2,
    )
    assert (
        drafted["guesses"]
        == drafted["kept_guesses"]
        == drafted["tokens"] - drafted["forward_passes"]
    )
    assert "needs --mode draft" in generate("--draft-model", llama, "--mode", "greedy").err


def test_another_tokenizer_is_refused_before_any_weights_load(generate, tmp_path, monkeypatch):
    tokenizer_kinds.byte_level().save_pretrained(saved_models.save_llama(tmp_path))
    monkeypatch.setattr(mx, "load", lambda *_, **__: pytest.fail("weights were read"))
    outcome = generate("--draft-model", tmp_path)
    assert (outcome.status, "id 0 is '!' to one" in outcome.err) == (1, True)


def test_a_schema_or_a_regex_holds_the_answer(capsys, tmp_path):
    model = saved_models.save_llama(tmp_path / "model", vocab_size=260, eos_token_id=256)
    tokenizer = tokenizer_kinds.byte_level()
    tokenizer.add_special_tokens({"eos_token": "</s>"})
    tokenizer.save_pretrained(model)
    schema = tmp_path / "schema.json"
    document = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    schema.write_text(json.dumps(document, indent=1), encoding="utf-8-sig", newline="\r\n")

    def generate(*flags):
        return run(capsys, "generate", "Hi", "--model", model, "--temp", 1, "--json", *flags)

    output = generate("--json-schema", schema, "--draft-model", model).json()
    assert [type(item) for item in json.loads(output["text"])] == [bool, bool]
    assert output["stop_reason"] == "grammar"
    assert re.fullmatch("[a-c]{3}-[0-9]", generate("--regex", "[a-c]{3}-[0-9]").json()["text"])
    assert "unclosed group" in generate("--regex", "(").err
    assert "also uses it" in generate("--json-schema", schema, "--trace", schema).err
    schema.write_text('{"type": "colour"}')
    assert "cannot read the schema" in generate("--json-schema", schema).err

"""What `mlx-commit run mlx_lm.server` adds and mends, as the `openai` client sees it."""

import json
import re
import signal
import time
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import openai
import pytest

from mlx_commit.integrations.patching.lm.response_format import MAX_SCHEMA_BYTES
from tests.distributed.test_sharded import free_ports
from tests.integrations import saved_models
from tests.integrations.patching import letters
from tests.integrations.patching.servers import LOOPBACK, PATCHED, serving

Tally = namedtuple("Tally", "tokens passes kept guessed")
ALONE = {"seed": 3}  # The host serves a seeded request alone.
both_loops = pytest.mark.parametrize("loop", [{}, ALONE], ids=["batch", "alone"])
VARIED = {"frequency_penalty": 0.4}  # It breaks the model's cycle, so that some guesses fail.
NO_THOUGHT = {"chat_template_kwargs": {"enable_thinking": False}}
SCHEMA = {
    "type": "object",
    "properties": {
        "word": {"type": "string", "pattern": "^[a-z]{40}$"},
        "kind": {"enum": ["noun", "verb"]},
    },
    "required": ["word", "kind"],
    "additionalProperties": False,
}


def of_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "entry", "schema": schema}}


def chain_of_references(count):
    """Long enough, it would overflow llguidance's stack."""
    links = {n: {"properties": {"a": {"$ref": f"#/$defs/{n + 1}"}}} for n in range(count)}
    return {"$ref": "#/$defs/0", "$defs": links | {count: {}}}


ENTRY = {"response_format": of_schema(SCHEMA), "max_tokens": 200}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("servers")
    command = ["mlx_lm.server", "--model", letters.save(folder / "model")]
    drafter = ["--draft-model", letters.save(folder / "drafter", attention=0.5)]
    commands = {"theirs": command, "ours": [*PATCHED, *command]}
    commands["drafted"] = [*commands["ours"], *drafter]
    with ExitStack() as stack:
        yield SimpleNamespace(
            **{x: stack.enter_context(serving(y, folder / x)) for x, y in commands.items()}
        )


def text_of(server, text, stream=False, **settings):
    if stream:
        chunks = server.ask(text, stream=True, **settings)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return server.ask(text, **settings).choices[0].message.content


def is_entry(text):
    entry = json.loads(text)
    return re.fullmatch("[a-z]{40}", entry["word"]) and entry["kind"] in ("noun", "verb")


@both_loops
@pytest.mark.parametrize("settings", [{"logprobs": True}, {}])
def test_top_logprobs_report_the_token_that_was_drawn(servers, loop, settings):
    settings = loop | settings | {"temperature": 4.0, "top_k": 10, "top_logprobs": 2}
    choice = servers.ours.ask("drawn", max_tokens=40, **settings).choices[0]
    reports = choice.logprobs.content
    assert "".join(x.token for x in reports) == choice.message.content
    listed = [{y.token: y.logprob for y in x.top_logprobs} for x in reports]
    assert {x.token in top for x, top in zip(reports, listed, strict=True)} == {True, False}
    for report, top in zip(reports, listed, strict=True):
        if report.token in top:
            assert report.logprob == top[report.token]
        else:
            assert report.logprob < min(top.values())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("server", "loop"), [("ours", {}), ("ours", ALONE), ("drafted", {})])
def test_an_answer_follows_its_schema(servers, server, loop, stream):
    server, settings = getattr(servers, server), ENTRY | loop | NO_THOUGHT
    greedy = text_of(server, "entry", stream, **settings)
    assert is_entry(greedy) and greedy == text_of(servers.ours, "entry", **ENTRY, **NO_THOUGHT)
    assert is_entry(text_of(server, "entry", stream, temperature=1.0, top_p=0.9, **settings))


def test_json_object_and_text(servers):
    settings = {"max_tokens": 9, "logit_bias": letters.bias({"}": 3})}
    assert text_of(servers.ours, "x", response_format={"type": "json_object"}, **settings) == "{}"
    free = text_of(servers.ours, "x", response_format={"type": "text"}, **settings)
    assert free == text_of(servers.theirs, "x", **settings)


def test_no_setting_breaks_a_grammar_and_no_grammar_another_request(servers):
    hostile = [
        {"logit_bias": letters.bias({"{": -1e39, '"': -1e39, letters.END: 1e39, "k": 1e39})},
        {"temperature": 2.0, "top_k": 5, "min_p": 0.5, "logit_bias": letters.bias({"!": 100})},
        {"repetition_penalty": 1e39, "presence_penalty": 50.0, "frequency_penalty": -50.0},
        {"temperature": 1.0, "xtc_probability": 1.0, "xtc_threshold": 0.0},
        {"temperature": 1e-45},
        {"temperature": 1e300},
        {"temperature": 1.0, "top_p": 1e-60},
    ]
    with ThreadPoolExecutor(8) as clients:
        answers = [
            clients.submit(text_of, servers.ours, "entry", **ENTRY, **NO_THOUGHT, **x)
            for x in hostile
        ]
        free = text_of(servers.ours, "free", max_tokens=60)
    assert [x.result() for x in answers if not is_entry(x.result())] == []
    assert free == text_of(servers.theirs, "free", max_tokens=60)


def test_top_logprobs_leave_out_what_a_grammar_rules_out(servers):
    choice = servers.ours.ask("entry", top_logprobs=3, **ENTRY, **NO_THOUGHT).choices[0]
    assert [(x.token, x.logprob) for x in choice.logprobs.content[0].top_logprobs] == [("{", 0)]


@pytest.mark.parametrize("server", ["ours", "drafted"])
@pytest.mark.parametrize("opener", ["template", "model"])
def test_the_grammar_starts_after_a_thought(servers, server, opener):
    # The penalty wears the letters down, until the end of the thought is the best token.
    settings = {"presence_penalty": 100.0, "presence_context_size": 99}
    settings["logit_bias"] = letters.bias({"</think>": 0.5, "<think>": 50 * (opener == "model")})
    settings["chat_template_kwargs"] = {"opens": opener == "template"}
    message = getattr(servers, server).ask("?", **ENTRY, **settings).choices[0].message
    assert re.fullmatch("[a-z]{5,}", message.reasoning) and is_entry(message.content)


@pytest.mark.parametrize(
    ("response_format", "cause"),
    [
        ("json", 'whose "type" is'),
        ({"type": "xml"}, 'whose "type" is'),
        ({"type": "json_schema", "json_schema": {"name": "x"}}, 'as its "schema"'),
        (of_schema({"type": "strnig"}), "strnig"),
        (of_schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (of_schema({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (of_schema({"$ref": "#/$defs/absent"}), "absent"),
        (of_schema(chain_of_references(1000)), 'different "$ref"s add up'),
        (of_schema({"const": 2**60 + 1}), "cannot hold"),
        (of_schema({"const": "x" * MAX_SCHEMA_BYTES}), f"the limit is {MAX_SCHEMA_BYTES}"),
    ],
)
def test_a_bad_format_gets_a_400_with_the_cause(servers, response_format, cause):
    with pytest.raises(openai.BadRequestError) as caught:
        servers.ours.ask("x", stream=True, response_format=response_format)
    assert cause in str(caught.value)


@both_loops
def test_so_does_a_model_that_cannot_follow_a_grammar(servers, loop, tmp_path):
    words = str(saved_models.save_llama(tmp_path))
    with pytest.raises(openai.BadRequestError) as caught:
        servers.ours.ask("<5>", stream=True, model=words, **ENTRY, **loop)
    assert "this model's tokenizer" in str(caught.value)
    assert is_entry(text_of(servers.ours, "entry", **ENTRY, **NO_THOUGHT))


def tally(server, since, requests=1):
    """The tokens, passes, kept guesses and guesses of each request logged after `since`."""
    pattern = r"a request had (\d+) tokens in (\d+) passes, with (\d+) of (\d+) guesses kept"
    deadline = time.monotonic() + 10  # A line may follow its response.
    while len(found := re.findall(pattern, server.log[len(since) :])) < requests:
        assert time.monotonic() < deadline, server.log
        time.sleep(0.05)
    return [Tally(*map(int, numbers)) for numbers in found]


@pytest.fixture(scope="module")
def edit(servers):
    """A prompt that holds most of its own answer, and that answer."""
    prompt = text_of(servers.theirs, "SECRET", max_tokens=60)
    prompt = f"SECRET:{prompt} SECRET"
    return SimpleNamespace(prompt=prompt, answer=text_of(servers.theirs, prompt, max_tokens=120))


@both_loops
def test_an_edit_takes_few_passes_and_its_text_is_not_logged(servers, edit, loop):
    since = servers.ours.log
    assert text_of(servers.ours, edit.prompt, True, max_tokens=120, **loop) == edit.answer
    logged = tally(servers.ours, since)[-1]
    assert logged.tokens == 120 and logged.passes < 80 and 40 < logged.kept <= logged.guessed
    assert "SECRET" not in servers.ours.log and edit.answer[:12] not in servers.ours.log


@both_loops
def test_stop_words_and_limits_hold_inside_a_draft(servers, edit, loop):
    cases = [{"max_tokens": x} for x in (1, 2, 23, 24, 25)]
    cases += [{"max_tokens": 99, "stop": edit.answer[8:end]} for end in (11, 14, 30)]
    for case in cases:
        theirs, ours = (x.ask(edit.prompt, **case, **loop) for x in (servers.theirs, servers.ours))
        assert ours.choices == theirs.choices
        assert ours.usage.completion_tokens == theirs.usage.completion_tokens
        assert ours.choices[0].finish_reason == ("stop" if "stop" in case else "length")


@both_loops
def test_each_drafted_token_has_its_own_logprobs(servers, edit, loop):
    settings = {"max_tokens": 60, "logprobs": True, **VARIED, **loop}
    theirs, ours = (
        x.ask(edit.prompt, **settings).choices[0].logprobs.content
        for x in (servers.theirs, servers.ours)
    )
    assert [x.id for x in ours] == [x.id for x in theirs]
    assert [x.logprob for x in ours] == pytest.approx([x.logprob for x in theirs], abs=1e-4)


def test_requests_come_go_and_are_cancelled_without_harm_to_others(servers, edit):
    cases = [(edit.prompt, 120), ("one", 9), (f"two {edit.prompt}", 50), ("three", 70), ("4", 1)]
    expected = [text_of(servers.theirs, x, max_tokens=n, **VARIED) for x, n in cases]
    with (
        ThreadPoolExecutor(2) as clients,
        servers.ours.ask(edit.prompt, stream=True, max_tokens=4000) as cancelled,
    ):
        next(cancelled)
        texts = [
            clients.submit(text_of, servers.ours, x, True, max_tokens=n, **VARIED) for x, n in cases
        ]
        texts[1].result()
        cancelled.close()
    assert [x.result() for x in texts] == expected


@pytest.mark.parametrize(("server", "loop"), [("ours", {}), ("ours", ALONE), ("drafted", {})])
def test_a_second_turn_comes_from_the_prompt_cache(servers, edit, server, loop):
    server, first = getattr(servers, server), f"{loop} {edit.prompt}"
    answer = text_of(server, first, max_tokens=41, **VARIED, **loop)
    history = [{"role": "user", "content": first}, {"role": "assistant", "content": answer}]
    theirs, ours = (
        x.ask("more", messages=history, max_tokens=20, logprobs=True, **loop)
        for x in (servers.theirs, server)
    )
    cached = ours.usage.prompt_tokens_details.cached_tokens
    assert ours.usage.prompt_tokens - cached == len(":more:")
    expected, found = ([x.logprob for x in y.choices[0].logprobs.content] for y in (theirs, ours))
    assert found == pytest.approx(expected, abs=1e-5)


def test_a_seed_repeats_its_text_and_its_drafts_with_or_without_the_cache(servers, edit):
    settings = {"max_tokens": 80, "temperature": 0.15, "top_p": 0.95}
    text_of(servers.ours, "", max_tokens=1, seed=0)  # Waits for any earlier request.
    since = servers.ours.log
    texts = [text_of(servers.ours, f"0{edit.prompt}", seed=x, **settings) for x in (1, 1, 2)]
    cold, cached, _ = tally(servers.ours, since, 3)[-3:]
    assert texts[0] == texts[1] != texts[2] and cold == cached and cold.kept


def test_a_draft_model_gives_one_text_for_one_request(servers):
    def logprobs(server):
        reports = server.ask("again", max_tokens=5, logprobs=True).choices[0].logprobs.content
        return [number for x in reports for number in (x.id, x.logprob)]

    expected = pytest.approx(logprobs(servers.theirs), abs=1e-5)
    assert [logprobs(servers.drafted) for _ in range(4)] == [expected] * 4


def test_an_answer_with_a_schema_is_drafted_too(servers):
    since = servers.ours.log
    assert is_entry(text_of(servers.ours, "entry", **ENTRY, **NO_THOUGHT, **ALONE))
    assert tally(servers.ours, since)[-1].kept > 10


def test_two_ranks_serve_a_schema_and_sigterm_brings_the_summary(edit, tmp_path):
    port, hosts = free_ports(2), tmp_path / "hosts.json"
    hosts.write_text(json.dumps([[f"{LOOPBACK}:{port + rank}"] for rank in range(2)]))
    command = [*PATCHED, "mlx_lm.server", "--model", letters.save(tmp_path / "model")]
    with ExitStack() as stack:
        first, second = (
            stack.enter_context(
                serving(command, tmp_path / rank, MLX_RANK=rank, MLX_HOSTFILE=str(hosts))
            )
            for rank in "01"
        )
        stack.callback(second.stop, signal.SIGKILL)
        for loop in {}, ALONE:
            assert is_entry(text_of(first, "entry", temperature=1.0, **ENTRY, **NO_THOUGHT, **loop))
        assert text_of(first, edit.prompt, max_tokens=120) == edit.answer
        assert tally(first, "", 3) == tally(second, "", 3)
        first.stop(signal.SIGTERM)
    assert re.search(r"calls served by our kernels: [1-9]", first.log)

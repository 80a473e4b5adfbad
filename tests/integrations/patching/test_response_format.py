"""Where a `response_format` holds, and what reaches mlx-lm's loops from its server."""

import json
import sys

import mlx_lm
import pytest
from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_commit.decoding.sampler.parsers import allows
from mlx_commit.integrations.patching.lm.response_format import constraint_for, grammar_of
from tests.integrations.patching import letters

OBJECT = grammar_of({"type": "json_object"})
CALL = "<tool_call>any text</tool_call>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return letters.save(tmp_path_factory.mktemp("letters"))


@pytest.fixture(scope="module")
def tokenizer(folder):
    return mlx_lm.load(folder)[1]


def may_write(tokenizer, text, prompt="?", state="normal", has_tools=False):
    parser = constraint_for(OBJECT, tokenizer, tokenizer.encode(prompt), state, has_tools).parser
    tokens = tokenizer.encode(text)
    as_a_draft = parser.allowed_length(tokens) == len(tokens)
    assert as_a_draft == all(map(parser.take, tokens))
    return as_a_draft and allows(parser.mask, tokenizer.eos_token_id)


@pytest.mark.parametrize(
    ("setting", "allowed", "refused"),
    [
        (
            {},
            ["{}", "<think>so {</think>{}", "<think></think>\n\n{}"],
            ["", "so", "\n{}", "<think>so", "<think></think>", "<think></think>so", CALL],
        ),
        (
            {"state": "reasoning"},
            ["so</think>{}", "{}</think>\n{}"],
            ["{}", "</think>\n\n\n{}", "</think><think></think>{}", CALL],
        ),
        ({"prompt": "<think>\n\n</think>\n\n"}, ["{}"], ["<think></think>{}"]),
        (
            {"has_tools": True},
            ["{}", CALL, f"{CALL}\n{CALL}", f"<think>so</think>\n{CALL}", f"<think>{CALL}"],
            ["", f"{CALL}so", f"{{}}{CALL}"],
        ),
    ],
)
def test_only_the_answer_is_held_to_the_grammar(tokenizer, setting, allowed, refused):
    assert [x for x in allowed + refused if may_write(tokenizer, x, **setting)] == allowed


def test_a_marker_of_several_tokens_is_written_whole_or_not_at_all():
    tokenizer = TokenizerWrapper(letters.tokenizer(), tool_call_start="<f>", tool_call_end="</f>")
    texts = "<f>x</f>", "<f>x</f>{}", "<f{}", "<g>x</f>", "<f>x</f><f"
    assert [x for x in texts if may_write(tokenizer, x, has_tools=True)] == list(texts[:2])


def test_a_missing_llguidance_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "mlx_commit.integrations.grammars")
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ValueError, match=r"lacks llguidance.*pip install"):
        grammar_of({"type": "json_object"})


def test_the_hosts_own_speculative_loop_may_take_tokens_back(folder, tmp_path):
    (model, tokenizer), (drafter, _) = map(mlx_lm.load, (folder, letters.save(tmp_path, 2.0)))
    schema = {"type": "array", "items": {"type": "string", "maxLength": 3}, "minItems": 6}
    schema["maxItems"] = 6
    grammar = grammar_of({"type": "json_schema", "json_schema": {"schema": schema}})

    def text(**options):
        constraint = constraint_for(grammar, tokenizer, [], "normal", False)
        return mlx_lm.generate(model, tokenizer, "list", logits_processors=[constraint], **options)

    assert len(json.loads(plain := text())) == 6
    assert text(draft_model=drafter, num_draft_tokens=3) == plain

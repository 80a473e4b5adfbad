"""The text that a grammar lets through matches it, whatever the tokenizer and the numbers."""

import gc
import json
import re
import weakref
from decimal import Decimal

import mlx.core as mx
import pytest
from llguidance import LLMatcher, LLTokenizer
from mlx_lm.tokenizer_utils import TokenizerWrapper
from tokenizers import AddedToken, normalizers

from mlx_commit.decoding import Sampling, Stopping, decode_tokens
from mlx_commit.integrations.causal import load_causal
from mlx_commit.integrations.grammars import (
    from_json_schema,
    from_regex,
    matcher,
    tokenizer_matcher,
)
from mlx_commit.integrations.hub.loading import load_tokenizer
from mlx_commit.integrations.text import TextModel
from mlx_commit.integrations.vocabulary import vocabulary_of
from tests.cli.running import run
from tests.integrations import saved_models, tokenizer_kinds
from tests.requirements import require_model

KINDS = [tokenizer_kinds.byte_level, tokenizer_kinds.byte_fallback]


def with_added_tokens(kind):
    tokenizer = kind()
    tokenizer.add_special_tokens({"eos_token": "</s>", "pad_token": "<pad>"})
    tokenizer.add_tokens(["<think>", "</think>", "\t\t", AddedToken("[x]", lstrip=True)])
    return TextModel(None, TokenizerWrapper(tokenizer), {})


def written(lm, grammar, seed=0):
    """The tokens that a model with no opinion writes."""
    logits = mx.zeros((1, len(lm.tokenizer)))
    sampling = Sampling(1, seed=seed, grammar=matcher(lm, grammar))
    decoding = decode_tokens(lambda *_: logits, [0], Stopping(99), sampling=sampling)
    assert decoding.finish().result.stop_reason == "grammar"
    return decoding.result.token_ids


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "pattern",
    [
        "<think>[a-z]{2}</think>(yes|no)",
        "a<pad>b</s>[0-9]",
        r"a\t\tb  \[x\]",
        " {4}return [0-9]",
        "[ a]{3}",
        " ?2",
    ],
)
def test_the_text_matches_its_pattern(kind, pattern):
    lm = with_added_tokens(kind)
    for seed in range(4):
        token_ids = written(lm, from_regex(pattern), seed)
        assert re.fullmatch(pattern, lm.decode(token_ids))
        assert re.fullmatch(pattern, lm.tokenizer.decode(token_ids, skip_special_tokens=True))


@pytest.mark.parametrize("kind", KINDS)
def test_an_added_token_is_text_unless_it_is_special(kind):
    lm = with_added_tokens(kind)
    think, pad = map(lm.token_id, ("<think>", "<pad>"))
    assert written(lm, from_regex("<think>2")) == [think, *lm.tokenizer.encode("2")]
    in_a_string = matcher(lm, from_json_schema({"type": "string"}))
    assert in_a_string.consume_tokens(lm.tokenizer.encode('"'))
    assert [in_a_string.validate_tokens([token]) for token in (think, pad)] == [1, 0]


def test_a_text_that_the_tokenizer_would_normalize_is_written_as_it_is():
    lm = with_added_tokens(tokenizer_kinds.byte_level)
    lm.tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    text = "cafe\N{COMBINING ACUTE ACCENT}!"
    assert json.loads(lm.decode(written(lm, from_json_schema({"const": text})))) == text


def test_a_grammar_in_lark_keeps_its_leading_space():
    lm = with_added_tokens(tokenizer_kinds.byte_fallback)
    assert lm.decode(written(lm, 'start: " a" "2"')) == " a2"


@pytest.mark.parametrize("flags", [[], ["--ignore-chat-template"]])
def test_the_command_prints_every_leading_space(capsys, tmp_path, flags):
    tokenizer = tokenizer_kinds.byte_fallback()
    tokenizer.chat_template = "a"
    folder = saved_models.save_llama(tmp_path, vocab_size=261, eos_token_id=260)
    tokenizer.save_pretrained(folder)
    pattern = " {4}return [0-9]"
    outcome = run(capsys, "generate", "a", "--model", folder, "--regex", pattern, "--json", *flags)
    assert re.fullmatch(pattern, outcome.json()["text"])


@pytest.mark.models
def test_smollm_spells_a_special_token():
    tokenizer = load_tokenizer(require_model(*saved_models.SMOLLMS))
    lm = TextModel(None, TokenizerWrapper(tokenizer), {})
    assert re.fullmatch("<filename>[a-z]", lm.decode(written(lm, from_regex("<filename>[a-z]"))))


def test_a_vocabulary_is_built_once_and_goes_with_its_tokenizer():
    lm = with_added_tokens(tokenizer_kinds.byte_level)
    tokenizer, (end,) = lm.tokenizer, lm.stop_token_ids
    vocabulary = vocabulary_of(tokenizer, [end])
    assert vocabulary_of(tokenizer, tokenizer.eos_token_ids) is vocabulary
    assert vocabulary_of(tokenizer, [end, 5]).tokens.eos_tokens == [5, end]
    for other in (6, 7, 8):  # Only the newest four are kept.
        vocabulary_of(tokenizer, [end, other])
    assert vocabulary_of(tokenizer, [end]) is not vocabulary
    parser = tokenizer_matcher(tokenizer, [end], from_regex("<think>"))
    think, alive = lm.token_id("<think>"), weakref.ref(tokenizer)
    del lm, tokenizer
    gc.collect()
    assert alive() is None
    assert parser.compute_ff_tokens() == [think]


def test_a_tokenizer_that_llguidance_cannot_read_is_named_as_the_cause(tmp_path):
    with pytest.raises(ValueError, match="this model's tokenizer"):
        matcher(load_causal(saved_models.save_llama(tmp_path)), from_regex("a"))


LARGE = 1234567890123456789


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": [1, LARGE]},
        {"const": {"default": [2**53 + 1]}},
        {"const": -(2**63)},
        {"const": 123456789.12345679},
        {"const": float("inf")},
        {"properties": {"default": {"anyOf": [{"const": -LARGE}]}}},
        {"$ref": "#/$defs/id", "$defs": {"id": {"minimum": LARGE, "maximum": LARGE}}},
        {"type": "integer", "maximum": 10**18 - 1},
        {"type": "integer", "exclusiveMinimum": 2**53},
        {"type": "integer", "minimum": 10**19, "maximum": 10**19},
    ],
)
def test_a_number_that_would_be_rounded_is_refused(schema):
    with pytest.raises(ValueError, match=r'cannot hold \S+ in "\w+" exactly'):
        from_json_schema(schema)


@pytest.mark.parametrize("number", [2**53, 2**60, 2**63 - 1, 10**19, -(10**18), 1 / 3, 1e-7, 1e22])
def test_a_number_that_is_kept_is_written_exactly(number):
    parser = LLMatcher(LLTokenizer("byte"), from_json_schema({"const": number}))
    assert Decimal(parser.compute_ff_bytes().decode()) == Decimal(str(number))


@pytest.mark.parametrize("highest", [10**18, 2**63 - 1, 2**64 - 1])
def test_wide_bounds_and_annotations_are_no_obstacle(highest):
    schema = {"type": "integer", "minimum": 0, "maximum": highest, "examples": [{"const": LARGE}]}
    parser = LLMatcher(LLTokenizer("byte"), from_json_schema(schema), log_level=0)
    inside, outside = (list(b"%d" % number) for number in (10**18 - 1, highest + 1))
    assert parser.validate_tokens(inside) == len(inside)
    assert parser.validate_tokens(outside) < len(outside)


def test_a_chain_of_references_that_would_crash_llguidance_is_refused():
    links = {str(n): {"properties": {"a": {"$ref": f"#/$defs/{n + 1}"}}} for n in range(3000)}
    with pytest.raises(ValueError, match="add up to"):
        from_json_schema({"$ref": "#/$defs/0", "$defs": links | {"3000": {}}})

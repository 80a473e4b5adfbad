"""The `allowed` option, with the bitmasks that llguidance really writes."""

import json

import llguidance
import llguidance.hf
import llguidance.numpy
import mlx.core as mx
import numpy as np
import pytest
from mlx_vlm.structured import _apply_llguidance_mask

from mlx_commit import token_probabilities, token_stats
from tests.integrations import tokenizer_kinds

SCHEMA = {
    "type": "object",
    "properties": {
        "ok": {"type": "boolean"},
        "n": {"type": "integer", "minimum": 0, "maximum": 99},
    },
    "required": ["ok", "n"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}
PADDING = 70  # A model's head often has more rows than its tokenizer has tokens.

pytestmark = pytest.mark.only_on("fallback", "native", "gpu")


def test_rows_with_their_own_grammars_write_only_what_those_allow(backend):
    tokenizer = tokenizer_kinds.byte_level([("t", "r"), ("u", "e"), ("4", "2")])
    tokenizer.add_special_tokens({"eos_token": "</s>"})
    vocabulary = llguidance.hf.from_tokenizer(tokenizer)
    grammars = [
        llguidance.LLMatcher.grammar_from_json_schema(SCHEMA),
        llguidance.LLMatcher.grammar_from_regex("[a-f]{5}-[0-9]{3}"),
    ]
    parsers = [llguidance.LLMatcher(vocabulary, grammar) for grammar in grammars]
    mask = llguidance.numpy.allocate_token_bitmask(len(parsers), vocabulary.vocab_size)
    written = [[], []]

    mx.random.seed(0)
    for _ in range(32):
        for row, parser in enumerate(parsers):
            llguidance.numpy.fill_next_token_bitmask(parser, mask, row)
        logits = mx.random.normal((len(parsers), vocabulary.vocab_size + PADDING))
        expected = mx.softmax(_apply_llguidance_mask(logits, mx.array(mask)), axis=-1)
        np.testing.assert_allclose(token_probabilities(logits, allowed=mask), expected, atol=2e-5)
        drawn = token_stats(logits, allowed=mask, top_p=0.9).sampled_ids.tolist()
        for parser, token, tokens in zip(parsers, drawn, written, strict=True):
            if not parser.is_stopped():
                assert parser.consume_token(token), parser.get_error()
                tokens.append(token)

    assert all(parser.is_stopped() and parser.is_accepting() for parser in parsers)
    document, code = (tokenizer.decode(tokens, skip_special_tokens=True) for tokens in written)
    assert list(json.loads(document)) == ["ok", "n"]
    assert (len(code), code[5]) == (9, "-")

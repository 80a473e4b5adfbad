"""JSON schemas and regular expressions as grammars, through llguidance."""

import json
from typing import Any

import llguidance.hf
from llguidance import LLMatcher
from transformers import PreTrainedTokenizerFast

from mlx_commit.files import MAX_DOCUMENT_BYTES, FilePath, read_file, without_repeats
from mlx_commit.integrations.text import TextModel

# A model that may write whitespace can go on for ever. A schema's "x-guidance" overrides this.
_ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def from_json_schema(schema: dict[str, Any]) -> str:
    """The text of a grammar, which needs no model yet."""
    return _checked("JSON schema", LLMatcher.grammar_from_json_schema(schema, _ONE_LINE))


def from_regex(pattern: str) -> str:
    return _checked("regular expression", LLMatcher.grammar_from_regex(pattern))


def read_json_schema(path: FilePath) -> str:
    """`from_json_schema` of a file."""
    try:
        schema = json.loads(read_file(path, MAX_DOCUMENT_BYTES), object_pairs_hook=without_repeats)
        if not isinstance(schema, dict):
            raise ValueError("it must hold one JSON object.")
        return from_json_schema(schema)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot read the schema in {path}: {error}") from None


def matcher(lm: TextModel, grammar: str) -> LLMatcher:
    """A grammar's text as the `grammar` of a `Sampling` for this model."""
    if not hasattr(lm.tokenizer, "backend_tokenizer") or not lm.stop_token_ids:
        raise ValueError("a grammar needs a model with a tokenizer.json and an end token")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=lm.tokenizer.backend_tokenizer)
    try:
        vocabulary = llguidance.hf.from_tokenizer(tokenizer, eos_token=list(lm.stop_token_ids))
    except ValueError as error:
        raise ValueError(f"a grammar cannot be used with this model's tokenizer: {error}") from None
    return LLMatcher(vocabulary, grammar, log_level=0)


def _checked(kind: str, grammar: str) -> str:
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if is_error:
        raise ValueError(f"the {kind} cannot be used: {' '.join(messages[0].split())}")
    return grammar

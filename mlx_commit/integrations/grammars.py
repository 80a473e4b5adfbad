"""JSON schemas and regular expressions as grammars, through llguidance."""

import json
import math
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from mlx_commit.files import MAX_DOCUMENT_BYTES, FilePath, read_file, without_repeats
from mlx_commit.integrations.text import TextModel
from mlx_commit.integrations.vocabulary import vocabulary_of

# A model that may write whitespace can go on for ever. A schema's "x-guidance" overrides this.
_ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_EXACT_BELOW, _INT64_LIMIT = 2**53, 2**63
# llguidance follows references by recursion, and from about 2,500 levels it crashes the process.
MAX_REFERENCE_LEVELS = 1000
_BYTES = LLTokenizer("byte")


def from_json_schema(schema: dict[str, Any]) -> str:
    """The text of a grammar, which needs no model yet."""
    grammar = LLMatcher.grammar_from_json_schema(schema, _ONE_LINE)
    parsed = json.loads(schema) if isinstance(schema, str) else schema
    _check_references(parsed)
    _check_numbers(parsed)
    return _checked("JSON schema", grammar)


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
    return tokenizer_matcher(lm.tokenizer, lm.stop_token_ids, grammar)


def tokenizer_matcher(tokenizer: Any, end_ids: Iterable[int], grammar: str) -> LLMatcher:
    """`matcher` for a tokenizer of transformers or mlx-lm. The tokens, decoded alone, match."""
    tokens, dropped_space = vocabulary_of(tokenizer, end_ids)
    parser = LLMatcher(tokens, grammar, log_level=0)
    if dropped_space and parser.validate_tokens(list(dropped_space)):
        return LLMatcher(tokens, _after_a_space(grammar), log_level=0)
    return parser


def _after_a_space(grammar: str) -> str:
    """The grammar behind the space that SentencePiece puts before a text, and drops again."""
    is_lark = not grammar.lstrip().startswith("{")
    whole = {"grammars": [{"lark_grammar": grammar}]} if is_lark else json.loads(grammar)
    body = whole["grammars"][0]
    body["name"] = body.get("name") or "body"
    whole["grammars"].insert(0, {"lark_grammar": f'start: " " @{body["name"]}'})
    return json.dumps(whole)


def _check_references(schema: Any) -> None:
    deepest = dict(sorted(_references(schema, 1)))
    if (levels := sum(deepest.values())) > MAX_REFERENCE_LEVELS:
        raise ValueError(
            f'the depths of the schema\'s {len(deepest)} different "$ref"s add up to {levels}, '
            f"and the limit is {MAX_REFERENCE_LEVELS}; write some of them out in place"
        )


def _references(value: object, depth: int) -> Iterator[tuple[str, int]]:
    if isinstance(value, dict) and isinstance(target := value.get("$ref"), str):
        yield target, depth
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _references(part, depth + 1)


def _check_numbers(schema: Any) -> None:
    """llguidance holds numbers as doubles and 64-bit integers, and rounds those that do not fit."""
    if isinstance(schema, list | tuple):
        for part in schema:
            _check_numbers(part)
    for key, value in schema.items() if isinstance(schema, dict) else ():
        if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            _check_numbers(list(value.values()))
        elif key in ("const", "enum", *_BOUNDS):
            for number in _numbers_in(value):
                if not _is_kept(key, number):
                    raise ValueError(
                        f"the JSON schema cannot be used: llguidance cannot hold {number} in "
                        f'"{key}" exactly; use fewer digits, a string or a regular expression'
                    )
        elif key not in ("default", "examples"):
            _check_numbers(value)


def _numbers_in(value: Any) -> Iterator[float]:
    if isinstance(value, int | float):
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _numbers_in(part)


def _is_kept(key: str, number: float) -> bool:
    if abs(number) < _EXACT_BELOW and (key in _BOUNDS or isinstance(number, int)):
        return True
    if not math.isfinite(number) or float(number) <= -_INT64_LIMIT:  # which can crash it
        return False
    if key.startswith("exclusive") or (key in _BOUNDS and number >= _INT64_LIMIT):
        # It writes no integer from this limit up, so an upper bound there always holds.
        return key in ("maximum", "exclusiveMaximum") and number >= _INT64_LIMIT
    alone = LLMatcher(_BYTES, LLMatcher.grammar_from_json_schema({"const": number}), log_level=0)
    written = alone.compute_ff_bytes().decode()
    return bool(written) and Decimal(written) == Decimal(str(number))


def _checked(kind: str, grammar: str) -> str:
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if is_error:
        raise ValueError(f"the {kind} cannot be used: {' '.join(messages[0].split())}")
    return grammar

"""OpenAI's `response_format`, from the field of a request to its logits processor."""

import json
from collections.abc import Sequence
from typing import Any

from mlx_commit.decoding.sampler.parsers import Parser
from mlx_commit.integrations.patching.lm.answer import answer_grammar
from mlx_commit.integrations.patching.lm.constraint import Constraint

# Other requests wait while a grammar is compiled for the model.
MAX_SCHEMA_BYTES = 64 << 10


def grammar_of(response_format: object) -> str | None:
    """The text of a grammar, or None for free text. Raises ValueError with the cause."""
    try:
        schema = _schema_of(response_format)
        if schema is None:
            return None
        _check_size(schema)
        from mlx_commit.integrations.grammars import from_json_schema

        return from_json_schema(schema)
    except ImportError as error:
        raise ValueError(
            f'the server lacks {error.name}. Run there: pip install "mlx-commit[models]"'
        ) from None
    except RecursionError:
        raise ValueError("the schema is nested too deeply") from None


def constraint_for(
    grammar: str, tokenizer: Any, prompt: Sequence[int], state: str, has_tools: bool
) -> Constraint:
    """Raises ValueError if this model cannot follow the grammar."""
    from mlx_commit.integrations.grammars import tokenizer_matcher

    end_ids = sorted(tokenizer.eos_token_ids)
    matcher = tokenizer_matcher(tokenizer, end_ids, grammar)
    if problem := Parser(matcher, end_ids).problem:
        raise ValueError(problem)
    return Constraint(answer_grammar(matcher, tokenizer, prompt, state, has_tools), end_ids)


def _schema_of(response_format: object) -> dict[str, Any] | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_schema"}:
            raise ValueError('"json_schema" must be an object with an object as its "schema"')
    raise ValueError('it must be an object whose "type" is "text", "json_object" or "json_schema"')


def _check_size(schema: dict[str, Any]) -> None:
    size = len(json.dumps(schema, separators=(",", ":"), allow_nan=False))
    if size > MAX_SCHEMA_BYTES:
        raise ValueError(f"the schema takes {size} bytes, and the limit is {MAX_SCHEMA_BYTES}")

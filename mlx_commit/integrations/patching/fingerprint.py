"""A digest of what a function does, blind to how it is written down."""

import ast
import hashlib
import inspect
from collections.abc import Callable
from typing import Any

_IGNORED_FIELDS = frozenset({"annotation", "kind", "returns", "type_comment"})


def fingerprint(function: Callable[..., Any]) -> str:
    """Digest the source of ``function``. Raises OSError when there is none."""
    # Given a function, `inspect` would look through someone else's `functools.wraps`.
    return fingerprint_source(inspect.getsource(function.__code__))


def fingerprint_source(source: str) -> str:
    """Digest a definition, less its comments, docstrings, annotations and layout."""
    # A method parses as the body of a block. Dedenting it would trip on a comment in column 0.
    body = ast.parse(f"if True:\n{source}" if source[0].isspace() else source).body
    if isinstance(body[0], ast.If):
        body = body[0].body
    return hashlib.sha256(repr(_outline(body)).encode()).hexdigest()[:16]


def _outline(node: object) -> object:
    """The syntax tree as plain data. Empty fields are left out, as each Python adds some."""
    if isinstance(node, list):
        return [_outline(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    return type(node).__name__, [
        (name, _outline(value))
        for name, value in sorted(ast.iter_fields(node))
        if name not in _IGNORED_FIELDS and value is not None and value != []
    ]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)

"""A digest of what a function does, blind to how it is written down."""

import ast
import hashlib
import inspect
from collections.abc import Callable
from typing import Any

_IGNORED_FIELDS = frozenset({"annotation", "kind", "returns", "type_comment"})


def fingerprint(function: Callable[..., Any]) -> str:
    """Digest the source of ``function``. Raises OSError when there is none."""
    return fingerprint_source(_source(function))


def expressions(function: Callable[..., Any]) -> list[str]:
    """The calls and constants in the source of ``function``, in the order of their lines."""
    nodes = ast.walk(_parse(_source(function))[0])
    found = [x for x in nodes if isinstance(x, ast.Call | ast.Constant)]
    return [ast.unparse(x) for x in sorted(found, key=lambda x: (x.lineno, x.col_offset))]


def fingerprint_source(source: str) -> str:
    """Digest a definition, less its comments, docstrings, annotations and layout."""
    return hashlib.sha256(repr(_outline(_parse(source))).encode()).hexdigest()[:16]


def _source(function: Callable[..., Any]) -> str:
    # Given a function, `inspect` would look through someone else's `functools.wraps`.
    return inspect.getsource(function.__code__)


def _parse(source: str) -> list[ast.stmt]:
    # A method parses as the body of a block. Dedenting it would trip on a comment in column 0.
    body = ast.parse(f"if True:\n{source}" if source[0].isspace() else source).body
    return body[0].body if isinstance(body[0], ast.If) else body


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

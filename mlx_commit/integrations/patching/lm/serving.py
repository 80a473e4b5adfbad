"""What a command knows of the request under way, and does not tell mlx-lm's loops."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import NamedTuple


class Served(NamedTuple):
    is_seeded: bool = False
    prompt: Sequence[int] = ()
    """All of it. A loop is given only the part that is not in the prompt cache."""
    end_ids: frozenset[int] = frozenset()


_UNKNOWN = Served()
serving = ContextVar("serving", default=_UNKNOWN)

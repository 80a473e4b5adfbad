"""Drop-in modules for other policies."""

from . import mk1

__all__ = ["mk1"]

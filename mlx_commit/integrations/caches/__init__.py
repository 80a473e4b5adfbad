"""Taking tokens back from mlx-lm's caches, single or batched, without rereading the prompt."""

from mlx_commit.integrations.caches.limits import draft_limit, rereads
from mlx_commit.integrations.caches.tentative import Tentative

__all__ = ["Tentative", "draft_limit", "rereads"]

"""The registry of language model families. Each is one module, with a loader and a `TextModel`.

To add one, name its module in `FAMILIES`, and have `hub.model_kind` recognise its config.
"""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from mlx_commit.integrations.hub.loading import Kind, require_kind
from mlx_commit.integrations.text import TextModel


class Family(NamedTuple):
    """Names, so that only the host library of the chosen family is imported."""

    module: str
    loader: str
    weightless_loader: str | None = None
    """Gives a model that can check a request, but not run it."""
    writes_in_order: bool = False
    """Whether it writes token after token, and so can check drafts."""
    fills_holes: bool = False
    has_self_conditioning: bool = False


FAMILIES: dict[Kind, Family] = {
    "causal": Family("causal", "load_causal", writes_in_order=True),
    "diffusion": Family("diffusion_gemma", "load_diffusion", has_self_conditioning=True),
    "masked": Family("masked", "load_masked", "masked_without_weights", fills_holes=True),
}


def family_of(name: str | Path) -> Family:
    """What a model can do, from its config alone."""
    kind, _ = require_kind(name, *FAMILIES)
    return FAMILIES[kind]


def load_language_model(
    name: str | Path,
    *,
    trust_remote_code: bool = False,
    check: Callable[[TextModel], object] | None = None,
) -> TextModel:
    """Load a model of any family. If the family allows, `check` sees it before its weights come."""
    family = family_of(name)
    module = importlib.import_module(f"{__package__}.{family.module}")
    if check and family.weightless_loader:
        check(getattr(module, family.weightless_loader)(name, trust_remote_code=trust_remote_code))
    lm: TextModel = getattr(module, family.loader)(name, trust_remote_code=trust_remote_code)
    return lm

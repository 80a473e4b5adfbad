"""The progress bar of the long-running tools."""

from typing import Any

from tqdm import tqdm


def progress_bar(total: int, unit: str, shown: bool) -> Any:
    """A bar on standard error, which leaves nothing behind."""
    return tqdm(total=total, unit=unit, leave=False, disable=not shown)

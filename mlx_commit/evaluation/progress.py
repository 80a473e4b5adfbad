"""The progress bar of the long-running tools."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(total: int, unit: str, shown: bool) -> Any:
    """A bar on standard error. In a log it is drawn seldom, and not at all for quick work."""
    pause = 0.1 if sys.stderr.isatty() else 2.0
    return tqdm(
        total=total, unit=unit, leave=False, disable=not shown, delay=pause, mininterval=pause
    )

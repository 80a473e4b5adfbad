"""Byte counts as people write them."""

import re
from decimal import Decimal

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_PREFIXES = "kmgt"


def parse_size(text: str) -> int:
    """The bytes in a size such as `150MB` (powers of 1000), `1.5GiB` (of 1024) or `4096`."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a size. Write it like 150MB or 1.5GiB.")
    number, prefix, binary = match.groups()
    power = _PREFIXES.index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def format_size(nbytes: int) -> str:
    """A size in powers of 1000, rounded up so that it still holds `nbytes` as a budget."""
    power = min((len(str(nbytes)) - 1) // 3, len(_PREFIXES))
    if power == 0:
        return f"{nbytes}B"
    tenths = -(-nbytes * 10 // 1000**power)
    return f"{tenths / 10:.1f}{_PREFIXES[power - 1].upper()}B"

"""Text from users and models, made safe to print."""

import re
import sys

# Control characters other than tab and line ends, and the lone surrogates of undecodable bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]|\r(?!\n)")


def printable(text: str) -> str:
    """`text` with whatever a terminal would act on written out as an escape."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def note(message: str) -> None:
    """Print one line to standard error."""
    print(printable(" ".join(message.split())), file=sys.stderr)

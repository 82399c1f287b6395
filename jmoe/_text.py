"""Text for people to read: sizes, and text from files made safe to show on a terminal."""

import re

from rich import filesize

# C0 and C1 controls but for tab and line feed, the marks that reorder text, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""`text` with its control characters spelled out, as in `\x1b`. Tabs and lines are kept."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def size_text(nbytes: int) -> str:
    """Such as `56.6 MB`."""
    return filesize.decimal(nbytes)

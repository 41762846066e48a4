"""Text that a terminal shows and does not obey."""

import re

# Control characters but tab and line ends, and the marks that reverse the direction of what follows.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)")


def printable(text: str) -> str:
    return text if text.isprintable() else _UNPRINTABLE.sub("", text)

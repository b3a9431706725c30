"""The one way to tell the user something while the work goes on.

Messages go to the `seqtool` logger. The command line shows them on stderr, and a Python program
gets them through `logging`, which by default prints only the warnings.
"""

from __future__ import annotations

import logging
import re

LOGGER = logging.getLogger("seqtool")

# Control characters but tab and newline, direction overrides, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def say(message: str) -> None:
    """Tell the user what is happening."""
    LOGGER.info(printable(message))


def warn(message: str) -> None:
    """Tell the user something that they may want to act on."""
    LOGGER.warning(printable(message))


def printable(text: str) -> str:
    """Return `text` with whatever could steer a terminal spelled out as an escape."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)

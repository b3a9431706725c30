"""Typed lists and mappings, whose items may hold characters that Hydra's grammar does not take."""

from __future__ import annotations

_QUOTES = "'\""
_OPENING, _CLOSING = "([{", ")]}"


def list_items(text: str) -> list[str]:
    """Split at the commas that are outside quotes and brackets. An item may be empty."""
    items, start, at = [], 0, 0
    while at < len(text):
        if text[at] == ",":
            items.append(text[start:at])
            start = at + 1
        at = _end_of_piece(text, at)
    return [*items, text[start:]]


def inside(text: str, brackets: str) -> list[str] | None:
    """The items of a text that is one pair of `brackets`, such as `[]`. None for any other text."""
    if not text.startswith(brackets[0]) or not text.endswith(brackets[1]):
        return None
    if 1 < _end_of_piece(text, 0) < len(text):  # as in `[a],[b]`
        return None
    if not text[1:-1].strip():
        return []
    return [item.strip() for item in list_items(text[1:-1])]


def _end_of_piece(text: str, start: int) -> int:
    """The place after the quoted text, the brackets or the single character at `start`.

    A quote or bracket that is never closed is an ordinary character, and so is an apostrophe.
    """
    first = text[start]
    if first == "\\":
        return start + 2
    begins_item = text[:start].rstrip()[-1:] in ("", ",", ":", *_OPENING)
    if first in _QUOTES and begins_item:
        at = start + 1
        while at < len(text) and text[at] != first:
            at += 2 if text[at] == "\\" else 1
    elif first in _OPENING:
        closing, at = _CLOSING[_OPENING.index(first)], start + 1
        if closing not in text[at:]:
            return at
        while at < len(text) and text[at] != closing:
            at = _end_of_piece(text, at)
    else:
        return start + 1
    return at + 1 if at < len(text) else start + 1

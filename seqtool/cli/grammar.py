"""Read and write values in the grammar of Hydra's overrides.

Hydra's parser refuses many characters that users' names hold, as in `[item#,RT (ms)]`. So lists
and mappings are split here, and only their items go to that parser.
"""

from __future__ import annotations

import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

_QUOTES = "'\""
_CLOSING_OF = {"(": ")", "[": "]", "{": "}"}
_PLAIN_NAME = re.compile(r"\w[\w-]*", re.ASCII)


def parsed(text: str) -> Override | None:
    """Return what Hydra makes of `text` as an override's value, or None if it refuses it."""
    try:
        return OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        return None


def is_sweep(text: str) -> bool:
    """Tell whether Hydra reads `text` as several values, as it does `a,b` and `range(3)`."""
    override = parsed(text)
    return override is not None and override.is_sweep_override()


def means(text: str, value: Any) -> bool:
    """Tell whether Hydra reads `text` as exactly `value`."""
    override = parsed(text)
    if override is None or override.is_sweep_override():
        return False
    return repr(override.value()) == repr(value)  # `==` would take 1, 1.0 and True for the same.


def spelled(value: Any) -> str:
    """Write `value` so that Hydra reads it back. Its mappings must have plain names."""
    if value is None:
        return "null"
    if isinstance(value, list):
        return "[" + ",".join(spelled(item) for item in value) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{spelled(item)}" for name, item in value.items()) + "}"
    if not isinstance(value, str):
        return str(value).lower()
    if value and means(value, value):
        return value
    return QuotedString(value, Quote.single).with_quotes()


def is_plain_key(key: str) -> bool:
    """Tell whether Hydra's grammar takes this dotted key."""
    return all(_PLAIN_NAME.fullmatch(name) for name in key.split("."))


def has_plain_names(value: Any) -> bool:
    """Tell whether Hydra's grammar takes the names in all the mappings of `value`."""
    if isinstance(value, list):
        return all(has_plain_names(item) for item in value)
    if isinstance(value, dict):
        return all(is_plain_key(name) and has_plain_names(item) for name, item in value.items())
    return True


def escaped(text: str) -> str:
    """Escape `text`, so that OmegaConf finds no interpolation in it."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def quoted(text: str) -> str:
    """Write `text` as a value that is taken literally."""
    return QuotedString(escaped(text), Quote.single).with_quotes()


def unquoted(text: str) -> str:
    if len(text) > 1 and text[0] == text[-1] and text[0] in _QUOTES:
        return text[1:-1]
    return text


def split_at_commas(text: str) -> list[str]:
    """Split `text` at the commas that are outside quotes and brackets. An item may be empty."""
    items = []
    start = 0
    position = 0
    while position < len(text):
        if text[position] == ",":
            items.append(text[start:position])
            start = position + 1
        position = _end_of_piece(text, position)
    items.append(text[start:])
    return items


def filled_items(text: str) -> list[str]:
    """Split `text` as `split_at_commas` does, and leave out the empty items."""
    return [item for item in split_at_commas(text) if item]


def list_items(text: str) -> list[str] | None:
    """Return the items of `[a,b]`, or None for any other text."""
    return _items_between(text, "[")


def mapping_entries(text: str) -> dict[str, str] | None:
    """Return the values of `{name:value,...}` by their names, or None for any other text."""
    items = _items_between(text, "{")
    if items is None or text.startswith("{{"):  # Two braces begin a template.
        return None
    entries = {}
    for item in items:
        name, colon, value = item.partition(":")
        if not colon:
            return None
        entries[unquoted(name.strip())] = value.strip()
    return entries


def _items_between(text: str, opening: str) -> list[str] | None:
    if not text.startswith(opening) or not text.endswith(_CLOSING_OF[opening]):
        return None
    if 1 < _end_of_piece(text, 0) < len(text):  # The first bracket closes early, as in `[a],[b]`.
        return None
    content = text[1:-1]
    if not content.strip():
        return []
    return [item.strip() for item in split_at_commas(content)]


def _end_of_piece(text: str, start: int) -> int:
    """Return the position after the quoted text, the brackets or the one character at `start`.

    A quote or bracket that is never closed is an ordinary character, and so is an apostrophe.
    """
    first = text[start]
    if first == "\\":
        return start + 2
    position = start + 1
    begins_item = text[:start].rstrip()[-1:] in ("", ",", ":", *_CLOSING_OF)
    if first in _QUOTES and begins_item:
        while position < len(text) and text[position] != first:
            position += 2 if text[position] == "\\" else 1
    elif first in _CLOSING_OF and _CLOSING_OF[first] in text[position:]:
        while position < len(text) and text[position] != _CLOSING_OF[first]:
            position = _end_of_piece(text, position)
    else:
        return start + 1
    is_closed = position < len(text)
    return position + 1 if is_closed else start + 1

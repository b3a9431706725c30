"""Text as Hydra's override grammar spells it."""

from __future__ import annotations

import re

from hydra.core.override_parser.types import Quote, QuotedString

_LIST_ITEM = re.compile(r"""(?:'[^']*'|"[^"]*"|\{[^}]*\}|\[[^\]]*\]|[^,])+""")


def quoted(text: str) -> str:
    """`text` as a value that is taken literally."""
    return QuotedString(escaped(text), Quote.single).with_quotes()


def unquoted(item: str) -> str:
    wrapped = len(item) > 1 and item[0] == item[-1] and item[0] in "'\""
    return item[1:-1] if wrapped else item


def escaped(text: str) -> str:
    """So that OmegaConf finds no interpolation in it."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def list_items(value: str) -> list[str]:
    """Split at the commas that are outside quotes and brackets."""
    return _LIST_ITEM.findall(value)

"""What a real Markdown parser reads in a text."""

from typing import NamedTuple

from markdown_it import MarkdownIt

_PLAIN_BLOCKS = {"paragraph", "heading", "table", "thead", "tbody", "tr", "th", "td"}


class Document(NamedTuple):
    tables: list[list[list[str]]]  # each with its headings as the first row
    paragraphs: list[str]  # and headings


def parsed(markdown):
    """Return the document's texts. It must have no markup but tables and headings."""
    document = Document([], [])
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)
    for place, token in enumerate(tokens):
        if token.type == "table_open":
            document.tables.append([])
        elif token.type == "tr_open":
            document.tables[-1].append([])
        elif token.type == "inline":
            assert {child.type for child in token.children} <= {"text"}, token.content
            in_cell = tokens[place - 1].tag in ("th", "td")
            texts = document.tables[-1][-1] if in_cell else document.paragraphs
            texts.append("".join(child.content for child in token.children))
        else:
            assert token.type.rpartition("_")[0] in _PLAIN_BLOCKS, token
    return document

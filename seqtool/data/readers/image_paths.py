"""Find the image files that a row names, without reading it as a record or opening any of them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from seqtool.config import Columns
from seqtool.data.columns import fold, lookup, opened
from seqtool.data.image_sources import IMAGE_PARTS, IMAGE_SOURCES, genome_paths, image_source
from seqtool.types import Row

LONGEST_PATH = 4096

# Prose has the word too. In a content part's type or key it follows "_", JSON's quote, or pickle's
# length of "image" or "image_url". It comes first in the pattern, as that makes the search fast.
_NAMES_AN_IMAGE_PART = re.compile(rb'image(?<=[_"\x05\x09]image)')


def may_name_images(rows: Sequence[Row], records: bytes, columns: Columns) -> bool:
    """Tell quickly whether `rows` are worth searching. `records` are those rows, serialised."""
    if columns.images is not None:
        return True
    keys = set(chain.from_iterable(row.fields for row in rows))
    if any(fold(key) in ("images", "image", "regions") for key in keys):
        return True
    return _NAMES_AN_IMAGE_PART.search(records.lower()) is not None


def image_paths(fields: Mapping[str, Any], columns: Columns, folder: Path) -> list[str]:
    """Return each path, from `folder`, at which a row's record would look for an image."""
    sources = _in_column(fields, columns)
    if not sources and lookup(fields, "regions") is not None:
        sources = _of_genome(fields, folder)
    paths = []
    for value in [*sources, *_in_content_parts(fields)]:
        source = image_source(value)
        if not isinstance(source, str) or not 0 < len(source) <= LONGEST_PATH:
            continue
        path = source.removeprefix("file://")
        if not path.startswith("data:") and "://" not in path:
            paths.append(path)
    return paths


def _in_column(fields: Mapping[str, Any], columns: Columns) -> list[Any]:
    for name in [columns.images] if columns.images else ["images", "image"]:
        cell = opened(lookup(fields, name))
        if isinstance(cell, list | tuple):
            return list(cell)
        if cell is not None:
            return [cell]
    return []


def _of_genome(fields: Mapping[str, Any], folder: Path) -> list[str]:
    image_id = lookup(fields, "image_id")
    if image_id is None:
        image_id = lookup(fields, "id")
    if type(image_id) is not int:
        return []
    paths = genome_paths(image_id)
    for path in paths:
        if os.path.isfile(folder / path):
            return [path]
    return paths


def _in_content_parts(fields: Mapping[str, Any]) -> Iterator[Any]:
    """Yield the images of content parts at any depth, also where a cell has them as JSON text."""
    pending = []
    for cell in fields.values():
        if isinstance(cell, str):
            cell = opened(cell.lstrip())
        if not isinstance(cell, str):
            pending.append(cell)
    while pending:
        value = pending.pop()
        if isinstance(value, Mapping):
            pending.extend(value.values())
        elif isinstance(value, list | tuple) and not set(map(type, value)) <= {int, float}:
            for item in value:
                if isinstance(item, Mapping):
                    yield from _of_part(item)
            pending.extend(value)


def _of_part(item: Mapping[str, Any]) -> list[Any]:
    part = {str(key).lower(): value for key, value in item.items() if value is not None}
    kind = part.get("type", "image" if "image" in part else "text")
    if str(kind).lower() not in IMAGE_PARTS:
        return []
    return [part[key] for key in IMAGE_SOURCES if key in part]

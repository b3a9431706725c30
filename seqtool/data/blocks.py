"""The bounded look-ahead: rows are tokenised and planned one block at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from seqtool.types import Row

_MOST_ROWS = 1024
_MOST_BYTES = 2**19
_MOST_IMAGE_ROWS = 16  # a processed image can take 50 MB


def in_blocks(rows: Iterable[Row], scale: int = 1, images: bool = False) -> Iterator[list[Row]]:
    """Consecutive rows. `scale` enlarges a block, so that it can fill more or larger devices."""
    most_rows = (_MOST_IMAGE_ROWS if images else _MOST_ROWS) * scale
    block: list[Row] = []
    size = 0
    for row in rows:
        block.append(row)
        size += row.size
        if len(block) >= most_rows or size >= _MOST_BYTES * scale:
            yield block
            block, size = [], 0
    if block:
        yield block

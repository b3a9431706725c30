"""The bounded look-ahead: rows are tokenised and planned one block at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from seqtool.types import Row

_MOST_ROWS = 1024
_MOST_BYTES = 2**19
_MOST_IMAGE_ROWS = 16  # a processed image can take 50 MB


def in_blocks(
    rows: Iterable[Row], scale: int = 1, has_images: Callable[[Row], bool] = lambda row: False
) -> Iterator[list[Row]]:
    """Consecutive rows. `scale` enlarges a block, so that it can fill more or larger devices."""
    block: list[Row] = []
    size = image_rows = 0
    for row in rows:
        block.append(row)
        size += row.size
        image_rows += has_images(row)
        if max(len(block) / _MOST_ROWS, size / _MOST_BYTES, image_rows / _MOST_IMAGE_ROWS) >= scale:
            yield block
            block, size, image_rows = [], 0, 0
    if block:
        yield block

"""The common prefix of two texts, or of two lists of messages or ids."""

from __future__ import annotations

from collections.abc import Sequence


def common_length(some: Sequence[object], others: Sequence[object]) -> int:
    # os.path.commonprefix must be able to order the items, and messages have no order.
    pairs = enumerate(zip(some, others, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(some), len(others)))

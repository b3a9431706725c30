"""What every reader yields, and the limits that all of them hold a record to."""

from __future__ import annotations

from typing import Any

# Where in its file (empty for the whole file); its fields, or why it has none; roughly its bytes.
RawRow = tuple[str, dict[str, Any] | str, int]

MAX_DEPTH = 100
TOO_DEEP = f"the record is nested more than {MAX_DEPTH} deep"


def too_large(limit: int) -> str:
    size = f"{limit // 2**20} MiB" if limit % 2**20 == 0 else f"{limit:,} bytes"
    return f"the record is larger than {size} (data.max_record_bytes raises the limit)"


def not_utf8(error: UnicodeDecodeError) -> str:
    return (
        f"byte 0x{error.object[error.start]:02x} is not valid UTF-8; "
        "if the file has another encoding, name it, such as data.encoding=cp1252"
    )

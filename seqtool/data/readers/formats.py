"""Which format a file has: by `data.format`, else by its name, else by its first bytes."""

from __future__ import annotations

from pathlib import Path

from seqtool.config import DataConfig
from seqtool.data.readers.streams import as_utf8, first_bytes
from seqtool.errors import DataError

_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_EXTENSIONS = {
    "json": (".jsonl", ".json", ".ndjson"),
    "text": (".txt", ".raw", ".text", ".md"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".feather"),
    "shards": (".tar", ".tgz"),
}
_FORMATS = {extension: name for name, known in _EXTENSIONS.items() for extension in known}
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document. Save it as CSV or text",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


def split_name(path: Path) -> tuple[str, str]:
    """The stem and the lower-case extension, looking through compression: a.JSONL.gz is .jsonl."""
    if path.suffix.lower() in _COMPRESSED:
        path = Path(path.stem)
    return path.stem, path.suffix.lower()


def format_by_name(path: Path) -> str | None:
    return _FORMATS.get(split_name(path)[1])


def stated_format(data: DataConfig) -> str | None:
    # Harmony says what a record's text is, not how the file holds records.
    return {"auto": None, "harmony": None, "jsonl": "json"}.get(data.format, data.format)


def format_of(path: Path, data: DataConfig) -> str:
    head = first_bytes(path)
    if not head:
        raise DataError(f"{path} is empty.")
    for magic, what in _UNREADABLE.items():
        if head.startswith(magic):
            raise DataError(f"{path} is {what}.")
    if found := stated_format(data) or _binary_format(head) or format_by_name(path):
        return found
    start = next(as_utf8(path, data.encoding))
    if start.lstrip().startswith((b"{", b"[")):
        return "json"
    if data.split_on or data.format == "harmony":
        return "text"
    raise DataError(
        f"The format of {path} cannot be told from its name or content. "
        "Set data.format to jsonl, json, text, csv, tsv, parquet, arrow or shards."
    )


def _binary_format(head: bytes) -> str | None:
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    if head.startswith((b"ARROW1\x00\x00", b"\xff\xff\xff\xff")):
        return "arrow"
    return "shards" if head[257:263] in (b"ustar\x00", b"ustar ") and b"\x00" in head else None

"""Tell which format a file has: by `data.format`, else by its name, else by its first bytes."""

from __future__ import annotations

import re
from pathlib import Path

from seqtool.config import DataConfig
from seqtool.data.columns import KNOWN_KEYS
from seqtool.data.readers.csv_header import HEADER_LINES, find_header, fits_the_rows
from seqtool.data.readers.pipes import DataFile, Pipe
from seqtool.data.readers.selection import has_shape, named_by_user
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
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document. Save it as CSV or text",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
_OPENS_JSON = re.compile(r"""\s*(\{\s*(["'}]|$)|\[\s*([]\[{"]|$|-?\d+\s*(,|\]\s*($|\n))))""")
_JSON_UNDER_A_TITLE = re.compile(r'(.*\n){1,3}\s*(\[\s*)?\{\s*"')  # or a comment, or a code fence
_JSON_LINE = re.compile(r'\{\s*".*\}[\s,]*$')


def split_name(path: Path) -> tuple[str, str]:
    """Return the stem and the lower-case extension under any compression: a.JSONL.gz is .jsonl."""
    if path.suffix.lower() in _COMPRESSED:
        path = Path(path.stem)
    return path.stem, path.suffix.lower()


def format_by_name(path: Path) -> str | None:
    _, extension = split_name(path)
    for name, extensions in _EXTENSIONS.items():
        if extension in extensions:
            return name
    return None


def stated_format(data: DataConfig) -> str | None:
    """Return the file format that `data.format` states, or None if it leaves that open."""
    # Harmony says what a record's text is, not how the file holds records.
    if data.format in ("auto", "harmony"):
        return None
    if data.format == "jsonl":  # One reader takes both lines and a whole document.
        return "json"
    return data.format


def format_of(path: DataFile, data: DataConfig) -> str:
    head = first_bytes(path)
    if not head:
        raise DataError(f"{path} is empty.")
    for magic, what in _UNREADABLE.items():
        if head.startswith(magic):
            raise DataError(f"{path} is {what}.")
    kind = stated_format(data) or _binary_format(head) or format_by_name(Path(path.name))
    if kind == "text" and data.header and not stated_format(data):
        raise DataError(
            f"data.header names the columns of a table, but by its name {path} is text. "
            "Set data.format=csv, data.format=tsv or data.format=text."
        )
    return kind or _format_by_content(path, data)


def _format_by_content(path: DataFile, data: DataConfig) -> str:
    """Tell the format of a text file from how it starts, and from the settings for reading it."""
    start = next(as_utf8(path, data.encoding))
    if data.header and not _OPENS_JSON.match(start.decode(errors="replace")):
        if b"\t" in start.partition(b"\n")[0]:
            return "tsv"
        return "csv"
    if isinstance(path, Pipe):
        return _piped_format(start, path, data)
    if start.lstrip().startswith((b"{", b"[")):
        return "json"
    if data.split_on or data.format == "harmony":
        return "text"
    raise DataError(
        f"The format of {path} cannot be told from its name or content. "
        "Set data.format to jsonl, json, text, csv, tsv, parquet, arrow or shards."
    )


def is_guessed(pipe: Pipe, data: DataConfig) -> bool:
    """Tell whether a pipe's format is known only by the look of its first lines."""
    known = stated_format(data) or format_by_name(Path(pipe.name))
    return not (known or _binary_format(first_bytes(pipe)))


def _piped_format(start: bytes, pipe: Pipe, data: DataConfig) -> str:
    """Guess a pipe's format. It may well hold a sentence, so what is nothing else is text."""
    text = start.decode(errors="replace")
    if _OPENS_JSON.match(text):
        return "json"
    if data.split_on or data.format == "harmony":
        return "text"
    lines = re.split(r"\r\n?|\n", text, maxsplit=HEADER_LINES)[:HEADER_LINES]
    filled = [line for line in lines if line.strip()]
    if any(map(_JSON_LINE.match, filled)) or _JSON_UNDER_A_TITLE.match(text):
        raise _ambiguous(pipe, "jsonl", "some of its lines are JSON, but the first is not")
    header = find_header(lines, ",", data, pipe)
    if header is None:
        return "text"
    kind = "tsv" if header.delimiter == "\t" else "csv"
    names = [name.casefold() for name in header.names if name]
    has_rows = any(line.strip() for line in lines[header.index + 1 :])
    if data.delimiter or named_by_user(data).intersection(names):
        return kind
    if len(header.names) == 1:
        if has_rows and has_shape({header.names[0]: ""}, data):
            raise _ambiguous(pipe, "csv", f"its line {header.number} may be a header")
        return "text"
    # Prose has commas too, but with a space after them.
    is_table = has_rows and not header.spaced and fits_the_rows(header, lines)
    if is_table or (has_rows and has_shape(dict.fromkeys(names, ""), data)):
        return kind
    if set(names) <= set(KNOWN_KEYS):
        return kind
    return "text"


def _ambiguous(pipe: Pipe, other: str, why: str) -> DataError:
    return DataError(
        f"The format of {pipe} is ambiguous: {why}. Set data.format={other} or data.format=text."
    )


def _binary_format(head: bytes) -> str | None:
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    if head.startswith((b"ARROW1\x00\x00", b"\xff\xff\xff\xff")):
        return "arrow"
    # A tar header has its magic at byte 257. Text could too, but it has no zero bytes.
    if head[257:263] in (b"ustar\x00", b"ustar ") and b"\x00" in head:
        return "shards"
    return None

"""Check that a data set can be read, and read it as numbered Rows."""

from __future__ import annotations

import codecs
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from seqtool.config import DataConfig
from seqtool.data.readers.csv_header import stated_delimiter
from seqtool.data.readers.csv_rows import read_table
from seqtool.data.readers.formats import format_of, is_guessed
from seqtool.data.readers.json_records import read_json
from seqtool.data.readers.paths import check_hub_id, data_files, hub_id, needs_datasets
from seqtool.data.readers.pipes import DataFile, Pipe
from seqtool.data.readers.selection import Selection, has_shape, named_by_user
from seqtool.data.readers.sets import data_sets
from seqtool.data.readers.shards import read_shard
from seqtool.data.readers.streams import CHUNK, KeepText, RawRow, first_bytes, too_large
from seqtool.data.readers.text import read_text, read_typed
from seqtool.data.readers.word_rows import joined_texts
from seqtool.errors import ConfigError, DataError
from seqtool.runs.outputs import image_folder
from seqtool.types import NotRead, Row

_FIRST_ROWS = 100


def check_source(data: DataConfig) -> None:
    """Raise for a source that is missing, empty or of no known format. Reads only first bytes."""
    for data_set in data_sets(data).values():
        _check_encoding(data_set.encoding)
        stated_delimiter(data_set)
        if needs_datasets(data_set):
            check_hub_id(data_set)
            continue
        for file in data_files(data_set):
            format_of(file, data_set)


def read_rows(data: DataConfig, also: Sequence[str] = ()) -> Iterator[Row]:
    """Stream the records of `data.path`. One that is bad comes as a Row with its `error` set.

    Parquet and Arrow give `NotRead.CELL` for a column that neither `data` nor `also` has a use for.
    """
    if data.joins_words:
        return _texts(data, also)

    def needs_mapping(row: Row) -> bool:
        # Such a row's error suggests a column by what the cells hold, so it needs them all.
        return row.index < _FIRST_ROWS and not has_shape(row.fields, data)

    return with_unread_cells(_rows(data, Selection.of(data, also)), data, needs_mapping)


def read_whole_rows(data: DataConfig, columns: Sequence[str]) -> Iterator[Row]:
    """Stream the records with every cell read. A table's header is the line naming `columns`."""
    return _rows(data, Selection(frozenset(named_by_user(data, columns)), whole=True))


def read_originals(data: DataConfig) -> Iterator[tuple[Row, bytes | None]]:
    """Yield whole rows, each with its text in the file if it is JSON, or could not be read."""
    if data.joins_words:
        for joined in _texts(data):
            yield joined, None
        return
    # A reader hands over a record's text just before the record, so only the latest one is kept.
    latest_text: deque[bytes] = deque(maxlen=1)
    for row in _rows(data, Selection(frozenset(), whole=True), latest_text.append):
        text = latest_text.pop() if latest_text else b""
        yield row, text or None


def _texts(data: DataConfig, also: Sequence[str] = ()) -> Iterator[Row]:
    """Stream the texts of `data.join_by`. `data.limit` counts them, and not their rows."""
    selection = Selection(frozenset(named_by_user(data)), whole=True)
    sources = _sources(replace(data, limit=None), selection, lambda _: None)
    files = (_file_rows(name, folder, records, data) for name, folder, records in sources)
    return islice(joined_texts(files, data, also), data.limit)


def with_unread_cells(
    rows: Iterable[Row], data: DataConfig, wanted: Callable[[Row], bool] = lambda row: True
) -> Iterator[Row]:
    """Yield `rows`, the `wanted` ones completed by a second reader that starts when needed."""
    others = _rows(data, Selection.of(data, inverted=True))
    for row in rows:
        if NotRead.CELL in row.fields.values() and wanted(row):
            # If its unused cells are unreadable, a record is still good without them.
            rest = next((other for other in others if other.index == row.index), row)
            fields = {
                name: rest.fields.get(name, cell) if cell is NotRead.CELL else cell
                for name, cell in row.fields.items()
            }
            row = replace(row, fields=fields, size=row.size + rest.size)
        yield row


def refuse_oversized(rows: Iterable[Row], data: DataConfig) -> Iterator[Row]:
    """Yield `rows` up to an oversized one. Finding its end is slow, so only skipping does that."""
    cause = too_large(data.max_record_bytes)
    for row in rows:
        if row.error and row.error.startswith(cause) and data.on_error != "skip":
            raise DataError(f"{row.place}: {row.error}.")
        yield row


def _rows(data: DataConfig, selection: Selection, keep: KeepText = lambda _: None) -> Iterator[Row]:
    index = 0
    for name, folder, records in _sources(data, selection, keep):
        keep(b"")  # The last file may have ended in a blank line.
        for row in _file_rows(name, folder, records, data, index):
            yield row
            index += 1
            if index == data.limit:
                return


def _file_rows(
    name: str, folder: Path | None, records: Iterator[RawRow], data: DataConfig, first: int = 0
) -> Iterator[Row]:
    """Yield the Rows of one file, numbered from `first`."""
    index = first
    for where, content, size in records:
        place = f"{name}, {where}" if where else name
        if isinstance(content, str):
            if content.startswith(too_large(data.max_record_bytes)):
                size = data.max_record_bytes  # This ends its block, which is then handed on.
            yield Row(index, place, {}, content, folder, size)
        else:
            yield Row(index, place, content, None, folder, size)
        index += 1
    if index == first:
        raise DataError(f"{name} is empty: it holds no records.")


def _sources(
    data: DataConfig, selection: Selection, keep: KeepText
) -> Iterator[tuple[str, Path | None, Iterator[RawRow]]]:
    """Yield for each file its name in messages, the folder of its images, and its records."""
    if data.text is not None and not data.path:
        yield data.source, None, read_typed(data.text, data.max_record_bytes)
        return
    if not data.path:
        raise ConfigError("data.path is not set.")
    _check_encoding(data.encoding)
    if needs_datasets(data):
        check_hub_id(data)
        from seqtool.data.readers.hub_datasets import read_hub

        local_path = Path(hub_id(data))
        folder = local_path.absolute() if local_path.is_dir() else None
        yield data.path, folder, read_hub(data, selection)
        return
    for file in data_files(data):
        folder = image_folder(file) if isinstance(file, Path) else Path.cwd()
        yield str(file), folder, _read_file(file, data, selection, keep)


def _read_file(
    path: DataFile, data: DataConfig, selection: Selection, keep: KeepText
) -> Iterator[RawRow]:
    kind = format_of(path, data)
    if kind == "json":
        return read_json(path, data, keep)
    if is_echoed(path, data):
        return read_text(path, replace(data, split_on="line"), keep)
    if kind == "text":
        return read_text(path, data, keep)
    if kind in ("csv", "tsv"):
        usual_delimiter = "," if kind == "csv" else "\t"
        expected_columns = list(selection.names) if selection.whole else []
        return read_table(path, data, usual_delimiter, expected_columns, keep)
    if kind == "shards":
        return read_shard(path, data)
    from seqtool.data.readers.arrow import read_arrow, read_parquet

    if kind == "parquet":
        return read_parquet(path, data, selection)
    return read_arrow(path, data, selection)


def is_echoed(file: DataFile, data: DataConfig) -> bool:
    """Tell whether a pipe holds one line of text. The newline that `echo` adds is not scored."""
    if not isinstance(file, Pipe) or data.split_on or not is_guessed(file, data):
        return False
    start = first_bytes(file, CHUNK)
    is_one_line = start.find(b"\n") == len(start) - 1 and len(start) < CHUNK
    return is_one_line and format_of(file, data) == "text"


def _check_encoding(encoding: str | None) -> None:
    if encoding is None:
        return
    try:
        "a".encode(codecs.lookup(encoding).name)  # This also refuses codecs such as zip and hex.
    except (LookupError, ValueError) as error:
        raise ConfigError(
            f"data.encoding '{encoding}' is not a text encoding, such as cp1252 or shift_jis."
        ) from error

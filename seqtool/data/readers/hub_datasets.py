"""Read `hf:<id>` through `datasets`: a Hub data set, or a local folder that is laid out as one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import pyarrow as pa
from datasets.table import table_cast
from datasets.utils.file_utils import xgetsize, xopen
from huggingface_hub.errors import RemoteEntryNotFoundError, RevisionNotFoundError

import seqtool.data.readers.hub_cache as hub_cache
from seqtool.config import DataConfig
from seqtool.data.cells import TableCells
from seqtool.data.readers.arrow import parquet_batches, read_batches, selected
from seqtool.data.readers.arrow_sizes import row_sizes, slices
from seqtool.data.readers.paths import HUB, choose_split, hub_id
from seqtool.data.readers.resolved import source_commit
from seqtool.data.readers.selection import Selection
from seqtool.data.readers.streams import RawRow
from seqtool.errors import DataError, RunError, SeqtoolError
from seqtool.models.hub import ask_commit, is_busy, wait_until_served

_ROWS_AT_A_TIME = 64
_MOST_COLUMNS = 4096
_TEXT_KEYS = (
    "text",
    "prompt",
    "completion",
    "completions",
    "chosen",
    "rejected",
    "system",
    "instruction",
    "input",
    "output",
)
# Rows are copied to the cache if their files are this small, or if `data.limit` keeps this few.
_CACHED_BYTES = 256 * 2**20
_CACHED_ROWS = 100_000
# Under this key, a copied table's metadata has the format that its rows were read from.
_FORMAT_KEY = b"seqtool.builder"


class _Batches(NamedTuple):
    """Batches are a split's rows as Arrow tables. A number stands for so many oversized rows."""

    format: str  # of the files that the rows came from
    tables: Iterable[Any]
    all_columns: list[str] | None = None  # if the tables have only the selected ones


def fetch(data: DataConfig) -> None:
    """Put the rows of a pinned data set into the cache, unless they are too many to keep."""
    with _explained(data):
        if not data.streaming:
            _split(_configured(data), data)
            return
        copy = _cached_copy(data)
        if copy is not None:
            hub_cache.note_use(copy)


def current_commit(data: DataConfig) -> str:
    """Return the Hub's commit, or the cached one if the Hub does not answer."""
    cached = hub_cache.cached_commit(data)
    with _explained(data):
        if cached is None:
            return str(_builder(data).hash)
        try:
            return ask_commit(
                hub_id(data), "README.md", data.revision, wait_if_busy=False, repo_type="dataset"
            )
        except RemoteEntryNotFoundError as error:  # A data set needs no card.
            return str(error.response.headers.get("X-Repo-Commit", cached))
        except RevisionNotFoundError:
            raise
        except Exception:
            return cached


def read_hub(data: DataConfig, selection: Selection) -> Iterator[RawRow]:
    """Yield the rows from their copy in the cache if they have one, and else from `datasets`."""
    with _explained(data):
        copy = _cached_copy(data)
        if copy is None:
            batches = _stream(_configured(data), data, selection)
        else:
            batches = _from_copy(copy, selection)
        tables = batches.tables
        if batches.format == "json":
            tables = _refusing_dates(tables, data)
        rows = read_batches(tables, data.path or HUB, data.max_record_bytes, batches.all_columns)
        for place, cells, size in rows:
            if batches.format == "csv" and isinstance(cells, dict):
                cells = TableCells(cells)
            yield place, cells, size


def _stream(builder: Any, data: DataConfig, selection: Selection) -> _Batches:
    rows = _split(builder, data)
    all_columns = None
    if builder.name == "parquet":
        schema = rows.features.arrow_schema
        all_columns = schema.names
        columns = selected(schema, selection)
        rows = rows.select_columns(columns)
        files = _plain_parquet_files(builder, data)
        if files:
            wanted = pa.schema([schema.field(name) for name in columns])
            tables = _stream_parquet(files, wanted, data, selection)
            return _Batches(builder.info.builder_name, tables, all_columns)
    # As Arrow, nothing is decoded: no image is opened, and no URL in a row is fetched.
    batch_size = min(_ROWS_AT_A_TIME, data.limit or _ROWS_AT_A_TIME)
    tables = rows.with_format("arrow").iter(batch_size)
    return _Batches(builder.info.builder_name, tables, all_columns)


def _cached_copy(data: DataConfig) -> Path | None:
    """Return the copy of the rows, which is made on first use. None if they get no copy."""
    commit = source_commit(data)
    if commit is None or not data.streaming:
        return None
    copy = hub_cache.find_copy(data, commit)
    if copy is None:
        copy = hub_cache.make_copy(data, commit, _tables_to_copy(data))
    return copy


def _tables_to_copy(data: DataConfig) -> Iterator[pa.Table]:
    """Yield the rows with all their columns, or raise TooLarge. Only iterating asks the Hub."""
    builder = _configured(data)
    has_few_rows = data.limit is not None and data.limit <= _CACHED_ROWS
    if not has_few_rows and not _has_small_files(builder, data):
        raise hub_cache.TooLarge
    batches = _stream(builder, data, Selection(frozenset(), whole=True))
    for table in batches.tables:
        if isinstance(table, int):
            raise hub_cache.TooLarge
        yield table.replace_schema_metadata({_FORMAT_KEY: batches.format})


def _has_small_files(builder: Any, data: DataConfig) -> bool:
    if not builder.config.data_files:  # `datasets` has fallen back on its own cache.
        return True
    size = 0
    for file in _split_files(builder, data):
        size += xgetsize(file)
        if size > _CACHED_BYTES:
            return False
    return True


def _from_copy(copy: Path, selection: Selection) -> _Batches:
    """Return what `_stream` would give for the copied rows."""
    first = next(hub_cache.read_copy(copy), None)
    if first is None:
        return _Batches("", [])
    file_format = first.schema.metadata[_FORMAT_KEY].decode()
    if file_format != "parquet":
        return _Batches(file_format, hub_cache.read_copy(copy))
    columns = selected(first.schema, selection)
    tables = (table.select(columns) for table in hub_cache.read_copy(copy))
    return _Batches(file_format, tables, first.schema.names)


def _split_files(builder: Any, data: DataConfig) -> list[str]:
    splits = {str(split): files for split, files in builder.config.data_files.items()}
    return list(splits[choose_split(list(splits), data.split, data.path or HUB)])


def _plain_parquet_files(builder: Any, data: DataConfig) -> list[str]:
    """Return the split's files, if they are streamed and `datasets` would only cast their rows."""
    config = builder.config
    if not data.streaming or builder.name != "parquet" or config.columns or config.filters:
        return []
    files = _split_files(builder, data)
    if config.on_bad_files == "error" and all(file.endswith(".parquet") for file in files):
        return files
    return []


def _stream_parquet(
    files: list[str], schema: pa.Schema, data: DataConfig, selection: Selection
) -> Iterator[Any]:
    """Read Parquet files directly, as `datasets` decodes a whole row group, however large."""
    for file in files:
        with xopen(file, "rb") as source:
            for batch in parquet_batches(source, file, data, selection):
                if isinstance(batch, int):
                    yield batch
                else:
                    yield from _cast_in_slices(batch, schema, data.max_record_bytes)


def _cast_in_slices(batch: Any, schema: pa.Schema, max_record_bytes: int) -> Iterator[Any]:
    """Cast a few rows at a time, and no oversized one, since a cast spells out repeated cells."""
    sizes = row_sizes(batch)
    for start, end in slices(sizes):
        if sizes[start:end].min() > max_record_bytes:
            yield end - start
        elif end - start == len(batch):
            yield table_cast(pa.table(batch), schema)
        else:
            yield table_cast(pa.table(batch.take(list(range(start, end)))), schema)


@contextmanager
def _explained(data: DataConfig) -> Iterator[None]:
    """Turn whatever the network or a parser raises through `datasets` into seqtool's errors."""
    source = data.path or HUB
    try:
        yield
    except SeqtoolError:
        raise
    except ConnectionError as error:
        raise RunError(
            f"{source} cannot be read: the Hub cannot be reached. "
            "Check the network, or give local files."
        ) from error
    except Exception as error:
        if is_busy(error):
            raise RunError(f"{source} cannot be read: the Hub is busy. Try again later.") from error
        message = f"{source} cannot be read: {error}"
        if error.__cause__:
            message += f" ({error.__cause__})"
        if "Config name is missing" in str(error):
            message += "\nChoose one with data.config."
        raise DataError(message) from error


def _builder(data: DataConfig, **options: Any) -> Any:
    commit = source_commit(data)
    options["revision"] = commit or data.revision
    try:
        builder = datasets.load_dataset_builder(hub_id(data), data.config, **options)
    except Exception as error:
        if not wait_until_served(error):
            raise
        builder = datasets.load_dataset_builder(hub_id(data), data.config, **options)
    if commit not in (None, builder.hash):  # `datasets` has fallen back on what its cache holds.
        raise RunError(
            f"{data.path}: the Hub does not serve commit {commit} now, and the cache holds "
            "another. Check the network, and run the command again."
        )
    return builder


def _configured(data: DataConfig) -> Any:
    """Return a builder that leaves cells as they are. pandas reads `NA` as nothing, `007` as 7."""
    builder = _builder(data)
    if builder.name != "csv":
        return builder
    if builder.info.features is not None:  # Types that the data set states are kept.
        return _builder(data, keep_default_na=False, na_values=[""])
    return _builder(data, na_filter=False, converters=dict.fromkeys(range(_MOST_COLUMNS), str))


def _split(builder: Any, data: DataConfig) -> Any:
    if data.streaming:
        splits = builder.as_streaming_dataset()
    else:
        builder.download_and_prepare()
        splits = builder.as_dataset()
    return splits[choose_split(list(map(str, splits)), data.split, data.path or HUB)]


def _refusing_dates(tables: Iterable[Any], data: DataConfig) -> Iterator[Any]:
    """Refuse JSON text such as 2020-01-01 that `datasets` has read as a time, and so respelled."""
    text_columns = {(getattr(data.columns, key, None) or key).casefold() for key in _TEXT_KEYS}
    for table in tables:
        for column in table.schema:
            cell_type = getattr(column.type, "value_type", column.type)  # A list has its items'.
            if column.name.casefold() in text_columns and str(cell_type).startswith("timestamp"):
                raise DataError(
                    f"{data.path}: the datasets library turns the text of {column.name!r} into "
                    f"dates. Name the JSON files themselves, without '{HUB}'."
                )
        yield table

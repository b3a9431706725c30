"""`hf:<id>`: a Hub data set, or a local folder laid out like one, through `datasets`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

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
from seqtool.models.hub import ask_commit, is_busy, patiently
from seqtool.runtime.world import World

_ROWS_AT_A_TIME = 64
_MOST_COLUMNS = 4096
_TEXT_KEYS = (
    *("text", "prompt", "completion", "completions", "chosen", "rejected"),
    *("system", "instruction", "input", "output"),
)
# Rows are copied to the cache if their files are this small, or if `data.limit` keeps this few.
_CACHED_BYTES = 256 * 2**20
_CACHED_ROWS = 100_000
_KIND = b"seqtool.builder"  # in a table's metadata: the format that its rows were read from
_commits: dict[tuple[str, str | None], str] = {}  # by Hub id and `data.revision`


def pin_commit(data: DataConfig, world: World, commit: str | None) -> None:
    """Every rank calls this. All later reads are of `commit`, or of the one that rank 0 finds now.

    A run opens its data several times, and a push in between must not change what it reads.
    """
    commit = commit or pinned_commit(data) or world.on_main(lambda: current_commit(data))
    _commits[hub_id(data), data.revision] = commit
    with world.at_own_pace():
        fetch(data)


def fetch(data: DataConfig) -> None:
    """Put the rows of a pinned data set into the cache, unless they are too many to keep."""
    with _explained(data):
        if not data.streaming:
            _split(_configured(data), data)
            return
        copy = _cached_copy(data)
        if copy is not None:
            hub_cache.note_use(copy)


def pinned_commit(data: DataConfig) -> str | None:
    return source_commit(data) or _commits.get((hub_id(data), data.revision))


def current_commit(data: DataConfig) -> str:
    """The Hub's, or the cached one if the Hub does not answer."""
    cached = hub_cache.cached_commit(data)
    with _explained(data):
        if cached is None:
            return str(_builder(data).hash)
        try:
            return ask_commit(
                hub_id(data), "README.md", data.revision, wait_if_busy=False, repo_type="dataset"
            )
        except RemoteEntryNotFoundError as error:  # a data set needs no card
            return str(error.response.headers.get("X-Repo-Commit", cached))
        except RevisionNotFoundError:
            raise
        except Exception:
            return cached


def read_hub(data: DataConfig, selection: Selection) -> Iterator[RawRow]:
    with _explained(data):
        copy = _cached_copy(data)
        if copy is None:
            builder = _configured(data)
            kind = builder.info.builder_name
            names, batches = _stream(builder, data, selection)
        else:
            kind, names, batches = _from_copy(copy, selection)
        if kind == "json":
            batches = map(partial(_not_retyped, data), batches)
        rows = read_batches(batches, data.path or HUB, data.max_record_bytes, names)
        for place, cells, size in rows:
            if kind == "csv" and isinstance(cells, dict):
                cells = TableCells(cells)
            yield place, cells, size


def _stream(
    builder: Any, data: DataConfig, selection: Selection
) -> tuple[list[str] | None, Iterable[Any]]:
    """The names of all columns if the batches have only the selected ones, and the batches."""
    rows, names = _split(builder, data), None
    if builder.name == "parquet":
        schema = rows.features.arrow_schema
        names, columns = schema.names, selected(schema, selection)
        rows = rows.select_columns(columns)
        files = _plain_parquet_files(builder, data)
        if files:
            wanted = pa.schema(map(schema.field, columns))
            return names, _stream_parquet(files, wanted, data, selection)
    # As Arrow, nothing is decoded: no image is opened, and no URL in a row is fetched.
    step = min(_ROWS_AT_A_TIME, data.limit or _ROWS_AT_A_TIME)
    return names, rows.with_format("arrow").iter(step)


def _cached_copy(data: DataConfig) -> Path | None:
    """The copy of the rows, made on first use. None if they are read through `datasets`."""
    commit = pinned_commit(data)
    if commit is None or not data.streaming:
        return None
    copy = hub_cache.find_copy(data, commit)
    if copy is None:
        copy = hub_cache.make_copy(data, commit, partial(_rows_to_copy, data))
    return copy


def _rows_to_copy(data: DataConfig) -> hub_cache.Batches | None:
    """All columns of the rows. None if there are too many rows to keep."""
    builder = _configured(data)
    has_few_rows = data.limit is not None and data.limit <= _CACHED_ROWS
    if not has_few_rows and not _has_small_files(builder, data):
        return None

    def marked(batch: Any) -> Any:
        if isinstance(batch, int):
            return batch
        return batch.replace_schema_metadata({_KIND: builder.info.builder_name})

    _, batches = _stream(builder, data, Selection(frozenset(), whole=True))
    return map(marked, batches)


def _has_small_files(builder: Any, data: DataConfig) -> bool:
    if not builder.config.data_files:  # `datasets` fell back on its own cache
        return True
    size = 0
    for file in _split_files(builder, data):
        size += xgetsize(file)
        if size > _CACHED_BYTES:
            return False
    return True


def _from_copy(copy: Path, selection: Selection) -> tuple[str, list[str] | None, Iterable[Any]]:
    """The format that the rows came in, and what `_stream` would give for them."""
    first = next(hub_cache.read_copy(copy), None)
    if first is None:
        return "", None, []
    kind = first.schema.metadata[_KIND].decode()
    if kind != "parquet":
        return kind, None, hub_cache.read_copy(copy)
    columns = selected(first.schema, selection)
    return kind, first.schema.names, (table.select(columns) for table in hub_cache.read_copy(copy))


def _split_files(builder: Any, data: DataConfig) -> list[str]:
    splits = {str(split): files for split, files in builder.config.data_files.items()}
    return list(splits[choose_split(list(splits), data.split, data.path or HUB)])


def _plain_parquet_files(builder: Any, data: DataConfig) -> list[str]:
    """The split's files, if they are streamed and `datasets` would only cast their rows."""
    config = builder.config
    if not data.streaming or builder.name != "parquet" or config.columns or config.filters:
        return []
    files = _split_files(builder, data)
    plain = config.on_bad_files == "error" and all(file.endswith(".parquet") for file in files)
    return files if plain else []


def _stream_parquet(
    files: list[str], schema: pa.Schema, data: DataConfig, selection: Selection
) -> Iterator[Any]:
    """`datasets` would decode a whole row group at once, however large that makes it."""
    for file in files:
        with xopen(file, "rb") as source:
            for batch in parquet_batches(source, file, data, selection):
                if isinstance(batch, int):
                    yield batch
                    continue
                # A cast spells out repeated cells, so it gets only a few rows, and no huge one.
                for start, end in slices(sizes := row_sizes(batch)):
                    if sizes[start:end].min() > data.max_record_bytes:
                        yield end - start
                    else:
                        rows = (
                            batch if end - start == len(batch) else batch.take([*range(start, end)])
                        )
                        yield table_cast(pa.table(rows), schema)


@contextmanager
def _explained(data: DataConfig) -> Iterator[None]:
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
    except Exception as error:  # datasets passes on whatever the network or a parser raises
        if is_busy(error):
            raise RunError(f"{source} cannot be read: the Hub is busy. Try again later.") from error
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        hint = "\nChoose one with data.config." if "Config name is missing" in str(error) else ""
        raise DataError(f"{source} cannot be read: {error}{cause}{hint}") from error


def _builder(data: DataConfig, **options: Any) -> Any:
    commit = pinned_commit(data)
    load = partial(datasets.load_dataset_builder, hub_id(data), data.config, **options)
    builder = patiently(lambda: load(revision=commit or data.revision))
    if commit not in (None, builder.hash):  # `datasets` fell back on whatever its cache holds
        raise RunError(
            f"{data.path}: the Hub does not serve commit {commit} now, and the cache holds "
            "another. Check the network, and run the command again."
        )
    return builder


def _configured(data: DataConfig) -> Any:
    builder = _builder(data)
    if builder.name == "csv":  # pandas would read `NA` as nothing, and `007` as 7
        options: dict[str, Any] = {"keep_default_na": False, "na_values": [""]}
        if builder.info.features is None:  # types that the data set states are kept
            options = {"na_filter": False, "converters": dict.fromkeys(range(_MOST_COLUMNS), str)}
        builder = _builder(data, **options)
    return builder


def _split(builder: Any, data: DataConfig) -> Any:
    if data.streaming:
        splits = builder.as_streaming_dataset()
    else:
        builder.download_and_prepare()
        splits = builder.as_dataset()
    return splits[choose_split(list(map(str, splits)), data.split, data.path or HUB)]


def _not_retyped(data: DataConfig, batch: Any) -> Any:
    """`datasets` reads JSON text such as 2020-01-01 as a time, and its spelling is then lost."""
    scored = {(getattr(data.columns, key, None) or key).casefold() for key in _TEXT_KEYS}
    for column in batch.schema:
        kind = getattr(column.type, "value_type", column.type)
        if column.name.casefold() in scored and str(kind).startswith("timestamp"):
            raise DataError(
                f"{data.path}: the datasets library turns the text of {column.name!r} into dates. "
                f"Name the JSON files themselves, without '{HUB}'."
            )
    return batch

"""`hf:<id>`: a Hub data set, or a local folder laid out like one, through `datasets`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import datasets
import pyarrow as pa
from datasets.table import table_cast
from datasets.utils.file_utils import xopen

from seqtool.config import DataConfig
from seqtool.data.cells import TableCells
from seqtool.data.readers.arrow import parquet_batches, read_batches, selected
from seqtool.data.readers.arrow_sizes import row_sizes, slices
from seqtool.data.readers.paths import HUB, choose_split, hub_id
from seqtool.data.readers.selection import Selection
from seqtool.data.readers.streams import RawRow
from seqtool.errors import DataError, RunError, SeqtoolError
from seqtool.runtime.world import World

_ROWS_AT_A_TIME = 64
_MOST_COLUMNS = 4096
_TEXT_KEYS = (
    *("text", "prompt", "completion", "completions", "chosen", "rejected"),
    *("system", "instruction", "input", "output"),
)
_commits: dict[tuple[str, str | None], str] = {}  # by Hub id and `data.revision`


def pin_commit(data: DataConfig, world: World, commit: str | None) -> None:
    """Every rank calls this. All later reads are of `commit`, or of the one that rank 0 finds now.

    A run opens its data several times, and a push in between must not change what it reads.
    """

    def resolve() -> str:
        with _explained(data):
            return str(_builder(data).hash)

    _commits[hub_id(data), data.revision] = commit or world.on_main(resolve)
    if not data.streaming:
        with world.at_own_pace(), _explained(data):  # each node may have a cache of its own
            _split(_configured(data), data)


def pinned_commit(data: DataConfig) -> str | None:
    return _commits.get((hub_id(data), data.revision))


def read_hub(data: DataConfig, selection: Selection) -> Iterator[RawRow]:
    source = data.path or HUB
    with _explained(data):
        builder = _configured(data)
        rows, names = _split(builder, data), None
        if builder.name == "parquet":
            schema = rows.features.arrow_schema
            names, columns = schema.names, selected(schema, selection)
            rows = rows.select_columns(columns)
        if files := _plain_parquet_files(builder, data):
            batches = _stream_parquet(files, pa.schema(map(schema.field, columns)), data, selection)
        else:
            # As Arrow, nothing is decoded: no image is opened, and no URL in a row is fetched.
            step = min(_ROWS_AT_A_TIME, data.limit or _ROWS_AT_A_TIME)
            batches = rows.with_format("arrow").iter(step)
        if rows.info.builder_name == "json":
            batches = map(partial(_not_retyped, data), batches)
        is_table = rows.info.builder_name == "csv"
        for place, found, size in read_batches(batches, source, data.max_record_bytes, names):
            yield place, TableCells(found) if is_table and isinstance(found, dict) else found, size


def _plain_parquet_files(builder: Any, data: DataConfig) -> list[str]:
    """The split's files, if they are streamed and `datasets` would only cast their rows."""
    config = builder.config
    if not data.streaming or builder.name != "parquet" or config.columns or config.filters:
        return []
    splits = {str(split): files for split, files in config.data_files.items()}
    files = splits[choose_split(list(splits), data.split, data.path or HUB)]
    plain = config.on_bad_files == "error" and all(file.endswith(".parquet") for file in files)
    return list(files) if plain else []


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
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        hint = "\nChoose one with data.config." if "Config name is missing" in str(error) else ""
        raise DataError(f"{source} cannot be read: {error}{cause}{hint}") from error


def _builder(data: DataConfig, **options: Any) -> Any:
    commit = pinned_commit(data)
    builder = datasets.load_dataset_builder(
        hub_id(data), data.config, revision=commit or data.revision, **options
    )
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

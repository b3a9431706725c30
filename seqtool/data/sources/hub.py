"""`hf:<id>`: a Hub data set, or a local folder laid out like one, through `datasets`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import datasets

from seqtool.config.data import DataConfig
from seqtool.data.cells import TableCells
from seqtool.data.sources.arrow import read_batches
from seqtool.data.sources.found import Found
from seqtool.data.sources.paths import HUB, choose_split, hub_id
from seqtool.errors import DataError, RunError

_ROWS_AT_A_TIME = 64
_MOST_COLUMNS = 4096
_TEXT_KEYS = (
    *("text", "prompt", "completion", "completions", "chosen", "rejected"),
    *("system", "instruction", "input", "output"),
)


def read_hub(data: DataConfig) -> Iterator[Found]:
    source = data.path or HUB
    try:
        # As Arrow, nothing is decoded: no image is opened, and no URL in a row is fetched.
        rows = _load(data, source).with_format("arrow")
        batches = rows.iter(min(_ROWS_AT_A_TIME, data.limit or _ROWS_AT_A_TIME))
        if rows.info.builder_name == "json":
            batches = map(partial(_not_retyped, data), batches)
        is_table = rows.info.builder_name == "csv"
        for place, found, size in read_batches(batches, source, data.max_record_bytes):
            yield place, TableCells(found) if is_table and isinstance(found, dict) else found, size
    except DataError:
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


def _load(data: DataConfig, source: str) -> Any:
    load = partial(datasets.load_dataset_builder, hub_id(data), data.config, revision=data.revision)
    builder = load()
    if builder.name == "csv":  # pandas would read `NA` as nothing, and `007` as 7
        options: dict[str, Any] = {"keep_default_na": False, "na_values": [""]}
        if builder.info.features is None:  # types that the data set states are kept
            options = {"na_filter": False, "converters": dict.fromkeys(range(_MOST_COLUMNS), str)}
        builder = load(**options)
    if data.streaming:
        splits = builder.as_streaming_dataset()
    else:
        builder.download_and_prepare()
        splits = builder.as_dataset()
    return splits[choose_split(list(map(str, splits)), data.split, source)]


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

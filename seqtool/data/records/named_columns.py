"""Refuse a `data.columns` setting that names an optional column which no record has.

Any one record may lack a system prompt or a verdict, so reading records never notices such a name.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import islice

from seqtool.config import DataConfig
from seqtool.data.columns import MAY_BE_ABSENT, fold, lookup
from seqtool.errors import ConfigError, DataError
from seqtool.messages import warn
from seqtool.types import Row

_MOST_ROWS = 100_000  # Each data set is searched this far, which takes a few seconds.


def check_named_columns(
    sets: Iterable[DataConfig], read_rows: Callable[[DataConfig], Iterable[Row]]
) -> None:
    """Raise ConfigError if a named column is in none of the data sets.

    Data sets share their settings, so it is enough that one of them has the column.
    """
    sets_by_setting: dict[tuple[str, str], list[DataConfig]] = {}
    for data in sets:
        for key in (*MAY_BE_ABSENT, "id"):
            name = getattr(data.columns, key)
            if name not in (None, "none"):
                sets_by_setting.setdefault((key, name), []).append(data)

    for (key, name), group in sets_by_setting.items():
        answers = [_has_column(read_rows(data), name, data.limit) for data in group]
        if any(answers):
            continue
        cause = f"data.columns.{key} names {name!r}, which"
        sources = " or ".join(data.source for data in group)
        if None not in answers:
            raise ConfigError(f"{cause} no record of {sources} has. Correct it, or remove it.")
        warn(f"{cause} the first records of {sources} lack.")


def _has_column(rows: Iterable[Row], name: str, limit: int | None) -> bool | None:
    """Tell whether a row has the column, or return None if the search ended before the data."""
    count = 0
    try:
        for row in islice(rows, _MOST_ROWS):
            count += 1
            if fold(name) in map(fold, row.fields) or lookup(row.fields, name) is not None:
                return True
    except DataError:  # The run itself reports a file that cannot be read.
        return None
    if count in (0, _MOST_ROWS, limit):
        return None
    return False

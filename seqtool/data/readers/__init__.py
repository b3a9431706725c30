"""The readers turn a `data.path` into a stream of Rows, whatever the format.

    path -> files (paths) -> unpacked UTF-8 (streams) -> records (a module a format) -> Rows

Files do not go through `datasets`, which retypes cells and fails a whole file for one bad line.
It and pyarrow are imported only when a source needs them.
"""

from seqtool.data.readers.fingerprints import CheckedRows, fingerprint
from seqtool.data.readers.reading import (
    check_source,
    read_rows,
    read_whole_rows,
    refuse_oversized,
)
from seqtool.data.readers.sets import data_sets

__all__ = [
    "CheckedRows",
    "check_source",
    "data_sets",
    "fingerprint",
    "read_rows",
    "read_whole_rows",
    "refuse_oversized",
]

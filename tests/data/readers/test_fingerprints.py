"""A fingerprint is the release's, and describes the rows that every later pass is given."""

import json
from functools import partial
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from seqtool.config import Columns, DataConfig
from seqtool.data.readers import CheckedRows, fingerprint, read_rows
from seqtool.errors import DataError
from tests.cli import write_jsonl

RECORDS = [{"text": f"é {n}", "uid": n, "notes": {"raw": "x" * n}} for n in range(3000)]


def checked(path, **settings):
    data = DataConfig(str(path), **settings)
    rows = CheckedRows(partial(read_rows, data), data)
    assert fingerprint(data, rows()) == fingerprint(data)
    return rows


@pytest.mark.parametrize(
    ("column", "released"), [(None, "df8721de0500efb6"), ("uid", "02db051d9c6a5319")]
)
def test_the_fingerprint_is_the_releases(tmp_path, column, released):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet", row_group_size=700)
    for path in (tmp_path / "a.parquet", write_jsonl(tmp_path / "a.jsonl", RECORDS)):
        assert fingerprint(DataConfig(str(path), columns=Columns(id=column))) == released


CHANGES = {
    "appended": lambda records: [*records, {"text": "new"}],
    "edited": lambda records: [*records[:-9], records[-9] | {"text": "new"}, *records[-8:]],
    "swapped": lambda records: [*records[:-2], records[-1], records[-2]],
    "cut": lambda records: records[:1024],
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("count", [2048, 2100])  # a block has 1,024 rows
def test_a_changed_row_is_never_handed_on(tmp_path, change, count):
    records = [{"text": f"{n:0200}"} for n in range(count)]
    rows, seen = checked(path := write_jsonl(tmp_path / "a.jsonl", records)), []
    assert [row.fields for row in rows()] == records
    with pytest.raises(DataError, match=r"a\.jsonl changed during the run"):
        for row in rows():
            if not seen:
                write_jsonl(path, CHANGES[change](records))
            seen.append(row.fields)
    assert seen and seen == records[: len(seen)]


def test_a_rewritten_file_and_rows_past_the_limit_are_no_change(tmp_path):
    rows = checked(path := write_jsonl(tmp_path / "a.jsonl", RECORDS[:5]), limit=3)
    write_jsonl(path, RECORDS[:3] + RECORDS[9:20])
    assert [row.fields for row in rows()] == RECORDS[:3]


def test_a_changed_image_is_a_change(tmp_path):
    (tmp_path / "a.png").write_bytes(b"red")
    rows = checked(write_jsonl(tmp_path / "a.jsonl", [{"images": ["a.png"]}]))
    (tmp_path / "a.png").write_bytes(b"tan")
    with pytest.raises(DataError, match=r"at or after .*line 1"):
        next(rows())


def test_another_rank_is_held_to_the_rows_of_the_first(tmp_path):
    sent = []
    checked(path := write_jsonl(tmp_path / "a.jsonl", RECORDS[:5])).share(
        SimpleNamespace(from_main=sent.append)
    )
    data = DataConfig(str(path))
    other = CheckedRows(partial(read_rows, data), data)
    other.share(SimpleNamespace(from_main=lambda _: sent[0]))
    path.write_text(json.dumps(RECORDS[0]))
    with pytest.raises(DataError, match="changed during the run"):
        next(other())

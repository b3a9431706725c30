"""Parquet and Arrow decode only the columns in use, and only a few megabytes of them at a time."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqtool.config import Columns, DataConfig
from seqtool.data.readers import fingerprint, read_rows
from seqtool.data.readers.arrow_sizes import row_sizes
from seqtool.errors import DataError
from seqtool.types import NotRead
from tests.cli import write_jsonl
from tests.data.readers.test_arrow_and_hub import private_cache, saved  # noqa: F401

RECORD = {
    "notes": "unused",
    " Text": "a",
    "weights": [0.5],
    "tags": ["unused"],
    "choices": {"text": "b"},
    "a.b": "c",
    "meta": {"source": "d"},
    "kept": "e",
}
CELL, ROWS = "x" * 2**18, 400  # 100 MiB when decoded


@pytest.fixture(params=["parquet", "new_file", "new_stream", "hf", "hf, downloaded"])
def source(request, tmp_path):
    """Saves records in a columnar format, and gives their DataConfig."""

    def save(records, **settings):
        on_hub, path = request.param.startswith("hf"), tmp_path / "set" / "train.parquet"
        path.parent.mkdir()
        path.write_bytes(
            saved(pa.Table.from_pylist(records), "parquet" if on_hub else request.param)
        )
        streaming = request.param != "hf, downloaded"
        return DataConfig(
            f"hf:{path.parent}" if on_hub else str(path), streaming=streaming, **settings
        )

    return save


def test_only_the_columns_in_use_are_read(source):
    data = source([RECORD] * 3, columns=Columns(id="choices.text"), group_by="META.source")
    expected = RECORD | dict.fromkeys(["notes", "tags"], NotRead.CELL)
    rows = list(read_rows(data, also=["kept", "a.b"]))
    assert [list(row.fields.items()) for row in rows] == [list(expected.items())] * 3
    assert next(read_rows(data)).fields == expected | dict.fromkeys(["kept", "a.b"], NotRead.CELL)


def test_the_first_rows_of_no_known_shape_are_read_whole(source):
    records = [{"item": n, "sentence": f"number {n}"} for n in range(102)]
    rows = [row.fields for row in read_rows(source(records))]
    assert rows[:100] == records[:100]
    assert rows[100]["sentence"] is NotRead.CELL


def test_the_fingerprint_still_covers_every_column(source, tmp_path):
    records = [RECORD | {"notes": str(n)} for n in range(5)]
    as_json = DataConfig(str(write_jsonl(tmp_path / "a.jsonl", records)))
    assert fingerprint(source(records)) == fingerprint(as_json)


def test_an_oversized_cell_that_nothing_uses_does_no_harm(source):
    data = source([{"text": "a", "notes": "x" * 2**21}] * 2, max_record_bytes=1000)
    assert [row.fields["text"] for row in read_rows(data)] == ["a", "a"]
    rows = list(read_rows(data))
    before, rows[0].fields["text"] = fingerprint(data, rows), "b"
    assert fingerprint(data, rows) != before


def repeated(count=ROWS):
    return pa.DictionaryArray.from_arrays([0] * count, [CELL])


def most_memory(data):
    """The most that Arrow holds while any row is handed out, and the rows' errors."""
    before, most, errors = pa.total_allocated_bytes(), 0, []
    for row in read_rows(data):
        most = max(most, pa.total_allocated_bytes() - before)
        errors.append(row.error)
    return most, errors


BOMBS = {
    "plain": repeated,
    "after short cells": lambda: pa.DictionaryArray.from_arrays([0] * 50 + [1] * 350, ["", CELL]),
    "in lists": lambda: pa.ListArray.from_arrays([0, *range(ROWS)], repeated(ROWS - 1)),
    "in objects": lambda: pa.StructArray.from_arrays([repeated()], ["content"]),
}


@pytest.mark.parametrize("column", ["unused", "id"])
@pytest.mark.parametrize("bomb", BOMBS)
@pytest.mark.parametrize("scheme", ["", "hf:"])
def test_a_repeated_cell_is_decoded_a_few_rows_at_a_time(tmp_path, column, bomb, scheme):
    table = pa.table({"text": ["a"] * ROWS, column: BOMBS[bomb]()})
    pq.write_table(table, tmp_path / "train.parquet", store_schema=False)
    most, errors = most_memory(DataConfig(f"{scheme}{tmp_path}"))
    assert errors == [None] * ROWS
    assert most < (2**17 if column == "unused" else 40 * 2**20)


def test_so_is_one_that_is_stored_as_a_shared_prefix(tmp_path):
    table, path = pa.table({"text": [CELL] * ROWS}), tmp_path / "a.parquet"
    pq.write_table(table, path, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY")
    most, errors = most_memory(DataConfig(str(path)))
    assert errors == [None] * ROWS and most < 40 * 2**20


def test_a_row_of_many_repeats_is_refused_without_decoding_it(tmp_path):
    lists = pa.ListArray.from_arrays([0, *[1] * 500, ROWS], repeated())
    pq.write_table(pa.table({"completions": lists}), tmp_path / "a.parquet", store_schema=False)
    most, (*good, bad) = most_memory(DataConfig(str(tmp_path)))
    assert good == [None] * 500 and "larger than 32 MiB" in bad
    assert most < 4 * 2**20


def test_an_enormous_cell_is_refused_by_the_footer(read, write):
    table = pa.table({"text": ["a", "x" * 2**21]})
    together, apart = (write("a.parquet", saved(table, "parquet", rows)) for rows in (2, 1))
    with pytest.raises(DataError, match="one of rows 0 to 1: the record is larger than 99 bytes"):
        read(together, max_record_bytes=99)
    good, bad = read(together, max_record_bytes=99, on_error="skip")
    assert good == {"text": "a"} and "99 bytes" in bad
    assert read(apart, max_record_bytes=99) == [good, bad]


@pytest.mark.parametrize(
    "make",
    [
        lambda cells: pa.array(cells, pa.large_list(pa.large_string())),
        lambda cells: pa.array(cells, pa.list_view(pa.string_view())),
        lambda cells: pa.array(cells, pa.list_(pa.dictionary(pa.int8(), pa.string()))),
    ],
)
@given(cells=st.lists(st.none() | st.lists(st.none() | st.text("ab", max_size=20)), min_size=2))
def test_sizes_are_those_of_the_decoded_cells(make, cells):
    def size(cell):  # each list and text has an offset of 4 bytes
        return 4 + sum(len(text or "") + 4 for text in cell or ())

    found = row_sizes(pa.record_batch({"a": make(cells)})[1:])
    for size_found, cell in zip(found, cells[1:], strict=True):
        assert size(cell) - 4 * (cell or []).count(None) <= size_found <= size(cell)


def test_sizes_of_the_rarer_types():
    columns = {
        "runs": pa.RunEndEncodedArray.from_arrays([2, 3], ["a" * 10, "b" * 20]),
        "fixed": pa.array([["a"], ["bb"], ["ccc"]], pa.list_(pa.string(), 1)),
        "map": pa.array([[], [("k", 1)], []], pa.map_(pa.string(), pa.int64())),
        "json": pa.array(["1", "22", "333"], pa.json_()),
        "ids": pa.array([[1], [1, 2], []]),
    }
    found = {name: row_sizes(pa.table({name: own})[1:]).tolist() for name, own in columns.items()}
    assert found == {
        "runs": [14, 24],
        "fixed": [10, 11],
        "map": [17, 4],
        "json": [6, 7],
        "ids": [20, 4],
    }

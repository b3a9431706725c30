import datetime
import gzip
import json
import struct

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqtool.config import Columns
from seqtool.data.cells import TableCells
from seqtool.errors import DataError

# Neither is an image or a reachable address, so decoding or fetching them would fail.
IMAGES = [{"bytes": b"not a PNG", "path": None}, {"bytes": None, "path": "none://a.png"}]


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def saved(table, kind, rows_in_group=2):
    out = pa.BufferOutputStream()
    if kind == "parquet":
        pq.write_table(table, out, row_group_size=rows_in_group)
    else:
        with getattr(pa.ipc, kind)(out, table.schema) as writer:
            writer.write_table(table, max_chunksize=rows_in_group)
    return out.getvalue().to_pybytes()


@pytest.mark.parametrize("kind", ["parquet", "new_file", "new_stream"])
@given(
    rows=st.lists(
        st.fixed_dictionaries({"text": st.none() | st.text(), "ids": st.lists(st.integers(0, 9))}),
        min_size=1,
        max_size=7,
    ),
    pack=st.sampled_from([bytes, gzip.compress]),
)
def test_rows_come_back_as_written(read, write, kind, rows, pack):
    assert read(write("data", pack(saved(pa.Table.from_pylist(rows), kind)))) == rows


@pytest.mark.parametrize("kind", ["parquet", "new_file", "new_stream"])
def test_a_cut_file_is_named_and_a_large_row_is_refused(read, write, kind):
    content = saved(pa.table({"text": ["a", "x" * 2000, "b"]}), kind, 3)
    first, large, last = read(write("a.bin", content), max_record_bytes=1000)
    assert (first, last) == ({"text": "a"}, {"text": "b"})
    assert "1,000 bytes" in large
    with pytest.raises(DataError, match=r"a\.bin is truncated"):
        read(write("a.bin", content[:-40]))


@pytest.mark.parametrize("kind", [pa.string_view(), pa.dictionary(pa.int8(), pa.string())])
def test_a_row_is_not_charged_for_shared_buffers(read, write, kind):
    texts = [letter * 300 for letter in "abcdef"]
    path = write("a.arrow", saved(pa.table({"text": pa.array(texts, kind)}), "new_file", 6))
    assert read(path, max_record_bytes=1000) == [{"text": text} for text in texts]


def test_damaged_offsets_are_an_error_and_no_crash(read, write):
    content = saved(pa.table({"text": ["abc", "defg"]}), "new_stream")
    damaged = content.replace(struct.pack("<3i", 0, 3, 7), struct.pack("<3i", 0, 2**30, 7))
    with pytest.raises(DataError, match="corrupt"):
        read(write("a.arrow", damaged))


def test_values_are_what_json_can_hold(read, write):
    day, text = datetime.date(2024, 1, 2), "2024-01-02"
    table = pa.table(
        {
            "day": [day],
            "meta": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())),
            "seen": pa.array([[("a", day)]], pa.map_(pa.string(), pa.date32())),
            "coded": pa.array([day]).dictionary_encode(),
        }
    )
    expected = [{"day": text, "meta": {"a": 1}, "seen": {"a": text}, "coded": text}]
    assert read(write("a.arrow", saved(table, "new_file"))) == expected


def test_saved_folders_give_their_own_files_and_undecoded_images(read, tmp_path):
    rows = [{"text": str(n), "images": IMAGES[:1]} for n in range(4)]
    features = {"text": datasets.Value("string"), "images": datasets.List(datasets.Image())}
    train = datasets.Dataset.from_list(rows, features=datasets.Features(features))
    datasets.DatasetDict(train=train, test=train.select([2, 3])).save_to_disk(
        tmp_path, num_shards={"train": 2, "test": 1}
    )
    (tmp_path / "train" / "cache-1.arrow").write_bytes(saved(pa.table({"a": [1]}), "new_stream"))
    assert read(tmp_path / "train") == rows
    assert read(tmp_path, split="test") == read(f"hf:{tmp_path}", split="test") == rows[2:]
    with pytest.raises(DataError, match=r"train, test\. Choose one with data\.split"):
        read(tmp_path)


@pytest.mark.parametrize("streaming", [True, False])
def test_hub_configs_and_splits(read, tmp_path, streaming):
    chats = [
        {"messages": [{"role": "user", "content": "a"}, {"role": "tool", "content": {"n": 1}}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "b"}]}]},
    ]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    (tmp_path / "other.jsonl").write_text('{"messages": [{"role": "user", "content": "c"}]}')
    (tmp_path / "README.md").write_text(
        "---\nconfigs:\n"
        "- {config_name: one, data_files: [{split: test, path: chats.jsonl}]}\n"
        "- {config_name: two, data_files: [{split: test, path: other.jsonl}]}\n---\n"
    )
    path = f"hf:{tmp_path}"
    assert read(path, config="one", streaming=streaming) == chats
    assert read(path, config="one", split="test", limit=1, streaming=streaming) == chats[:1]
    with pytest.raises(DataError, match="no split 'tset', only test"):
        read(path, config="two", split="tset", streaming=streaming)
    with pytest.raises(DataError, match=r"data\.config"):
        read(path, streaming=streaming)


@pytest.mark.parametrize("streaming", [True, False])
def test_hub_cells_stay_text(read, tmp_path, streaming):
    (tmp_path / "train.csv").write_text("text,id\nNA,007\n,1.50\n")
    expected = [{"text": "NA", "id": "007"}, {"text": "", "id": "1.50"}]
    rows = read(f"hf:{tmp_path}", streaming=streaming)
    assert rows == expected
    assert isinstance(rows[0], TableCells)


def test_hub_images_are_not_decoded_or_fetched(read, tmp_path):
    rows = [{"images": IMAGES}]
    schema = datasets.Features({"images": datasets.List(datasets.Image())}).arrow_schema
    pq.write_table(pa.Table.from_pylist(rows, schema), tmp_path / "train.parquet")
    assert read(f"hf:{tmp_path}") == read(tmp_path) == rows


@pytest.mark.parametrize("streaming", [True, False])
def test_hub_text_that_datasets_takes_for_dates_is_refused(read, tmp_path, streaming):
    (tmp_path / "train.jsonl").write_text('{"text": "a", "day": "2020-01-01"}')
    assert read(f"hf:{tmp_path}", streaming=streaming)[0]["text"] == "a"
    with pytest.raises(DataError, match="'day' into dates"):
        read(f"hf:{tmp_path}", streaming=streaming, columns=Columns(text="day"))

"""A fingerprint is the release's, and describes the rows that every later pass is given."""

import json
from functools import partial
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from seqtool.config import Columns, DataConfig
from seqtool.data.readers import CheckedRows, fingerprint, read_rows
from seqtool.data.readers.fingerprints import scan_rows
from seqtool.data.readers.image_paths import may_name_images
from seqtool.data.token_store import bytes_to_hash
from seqtool.errors import DataError
from seqtool.types import Row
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


def asking(*parts):
    return [{"role": "user", "content": list(parts)}]


NAMING_AN_IMAGE = {
    "list": lambda path: {"images": [path]},
    "synonym": lambda path: {" IMAGE": f"file://{path}"},
    "object": lambda path: {"images": [{"bytes": None, "path": path}]},
    "list as text": lambda path: {"images": json.dumps([path])},
    "named column": lambda path: {"meta": {"photo": path}},
    "part": lambda path: {"chosen": asking({"Image": path})},
    "url": lambda path: {"messages": asking({"type": "image_url", "image_url": {"url": path}})},
    "input": lambda path: {"messages": asking({"type": "input_image", "url": path})},
    "as text": lambda path: {
        "messages": " " + json.dumps(asking({"type": "image", "value": path}))
    },
}


@pytest.mark.parametrize("name", ["a.png", "a", "a.jfif"])
@pytest.mark.parametrize("form", NAMING_AN_IMAGE)
def test_a_changed_image_is_a_change(tmp_path, form, name):
    path = write_jsonl(tmp_path / "a.jsonl", [NAMING_AN_IMAGE[form](name)])
    columns = Columns(images="meta.photo" if form == "named column" else None)
    data = DataConfig(str(path), columns=columns)
    assert scan_rows(data, read_rows(data)).absent_images == [str(tmp_path / name)]
    hashes = [fingerprint(data)]
    for content in (b"red", b"tan", b"red"):
        (tmp_path / name).write_bytes(content)
        hashes.append(fingerprint(data))
    assert len(set(hashes)) == 3 and hashes[1] == hashes[3]

    rows = checked(path, columns=columns)
    (tmp_path / name).write_bytes(b"tan")
    with pytest.raises(DataError, match=r"at or after .*line 1"):
        next(rows())


def test_an_image_that_visual_genome_names_by_its_id_counts(tmp_path):
    data = DataConfig(str(write_jsonl(tmp_path / "a.jsonl", [{"id": 7, "regions": []}])))
    (tmp_path / "VG_100K").mkdir()
    hashes = {fingerprint(data)}
    for path, content in [("VG_100K/7.jpg", b"red"), ("VG_100K/7.jpg", b"tan"), ("7.jpg", b"red")]:
        (tmp_path / path).write_bytes(content)
        hashes.add(fingerprint(data))
    assert len(hashes) == 4


@pytest.mark.parametrize("is_one_file", [True, False])
@pytest.mark.parametrize("other", [b"tan", None])
def test_images_of_one_name_cannot_change_places(tmp_path, is_one_file, other):
    for folder in "ab":
        (tmp_path / "data" / folder).mkdir(parents=True)
        if not is_one_file:
            write_jsonl(tmp_path / "data" / folder / "rows.jsonl", [{"images": ["1.png"]}])
    if is_one_file:
        write_jsonl(tmp_path / "data/rows.jsonl", [{"image": "a/1.png"}, {"image": "b/1.png"}])
    hashes = []
    for contents in ([b"red", other], [other, b"red"]):
        for folder, content in zip("ab", contents, strict=True):
            (tmp_path / "data" / folder / "1.png").unlink(missing_ok=True)
            if content is not None:
                (tmp_path / "data" / folder / "1.png").write_bytes(content)
        hashes.append(fingerprint(DataConfig(str(tmp_path / "data"))))
    assert hashes[0] != hashes[1]
    assert fingerprint(DataConfig(str((tmp_path / "data").rename(tmp_path / "moved")))) == hashes[1]


def test_images_that_the_release_covered_keep_its_fingerprint(tmp_path):
    for name, content in {"a.png": b"red", "b.jpg": b"tan", "notes": b"text"}.items():
        (tmp_path / name).write_bytes(content)
    records = [
        {"images": ["a.png", "absent.png"], "url": "https://example.com/a.png"},
        {"messages": asking({"image": "b.jpg"}, {"image": "a.png"}), "file_name": "old/b.jpg"},
        {"text": "notes", "path": "notes", "images": ["data:image/png;base64,cmVk"]},
    ]
    path = write_jsonl(tmp_path / "a.jsonl", records)
    assert fingerprint(DataConfig(str(path))) == "9645e9b96cf2bc19"


def test_prose_about_images_is_not_searched_for_their_files():
    text = "See an image of these regions, at example.com/images.\nImages!"
    fields = {"messages": [{"role": "user", "content": text}]}
    for records in (json.dumps(fields).encode(), bytes_to_hash(fields)):
        assert not may_name_images([Row(0, "line 1", fields)], records, Columns())


def test_joined_words_keep_their_fingerprint(tmp_path):
    texts = enumerate(["The cat sat down.", "A dog ran off."])
    rows = [f"{item},{word}\n" for item, text in texts for word in text.split()]
    (tmp_path / "a.csv").write_text("item,word\n" + "".join(rows))
    assert fingerprint(DataConfig(str(tmp_path / "a.csv"), join_by=["item"])) == "05f369c77a1b972d"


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

import gzip
import io
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqtool.errors import DataError


def tar(members):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return out.getvalue()


@given(
    rows=st.lists(st.lists(st.integers(0, 2**17), max_size=300), min_size=1, max_size=5),
    extension=st.sampled_from(["txt", "json", "json.gz", "JSON"]),
    pack=st.sampled_from([bytes, gzip.compress]),
    folder=st.sampled_from(["", "./", "long" * 40 + "/"]),
)
def test_members_are_rows(read, write, rows, extension, pack, folder):
    inner = gzip.compress if extension.endswith("gz") else bytes
    members = {f"{folder}{n}.{extension}": inner(str(ids).encode()) for n, ids in enumerate(rows)}
    assert read(write("a.tar", pack(tar(members)))) == [{"input_ids": ids} for ids in rows]


def test_braces_and_lists_keep_their_order_and_unpack_nothing(read, tmp_path):
    for n in (8, 9, 10):
        (tmp_path / f"s-{n:02}.tar").write_bytes(tar({"../0.txt": b"[%d]" % n}))
    rows = read(f"{tmp_path}/s-{{09..10}}.tar::{tmp_path}/s-{{10,08}}.tar")
    assert [row["input_ids"] for row in rows] == [[9], [10], [10], [8]]
    assert len(list(tmp_path.iterdir())) == 3
    assert not (tmp_path.parent / "0.txt").exists()
    with pytest.raises(DataError, match=r"s-11\.tar does not exist"):
        read(f"{tmp_path}/s-{{09..12}}.tar")


def test_metadata_is_passed_over_and_joined_tars_are_read(read, write):
    first = tar({"._0.txt": b"\0", "0.json": b'{"url": "x"}', "0.txt": b"[1, 2,]", "0.cls": b"3"})
    rows = read(write("a.tar", first + tar({"1.txt": b"[3]"})))
    assert rows == [{"input_ids": [1, 2]}, {"input_ids": [3]}]


@pytest.mark.parametrize(
    "content",
    [b"list(range(3))", b"[1, 2.5]", b"[true]", b'{"a": 1}', b"\x1f\x8bx", b"[" * 200, b"1" * 999],
)
def test_a_bad_member_is_a_bad_row(read, write, content):
    bad, good = read(write("a.tar", tar({"0.txt": content, "1.txt": b"[7]"})), max_record_bytes=500)
    assert isinstance(bad, str)
    assert good == {"input_ids": [7]}


def test_a_shard_torn_anywhere_is_named(read, write):
    whole = tar({f"{n}.txt": str(list(range(200))).encode() for n in range(2)})
    end = 2 * 3 * 512  # a header and two blocks each
    damaged = whole[:1536] + b"x" * 512 + whole[2048:]
    for content in (damaged, *(whole[:size] for size in range(128, end + 1, 128))):
        with pytest.raises(DataError, match=r"s-1\.tar is torn"):
            read(write("s-1.tar", content))

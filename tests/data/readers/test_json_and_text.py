import bz2
import gzip
import json
import lzma
import random
import tracemalloc
from unittest import mock

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from seqtool.config import Columns, DataConfig
from seqtool.data.loader import in_blocks
from seqtool.data.readers import read_rows, refuse_oversized, streams
from seqtool.errors import DataError

PACKERS = {
    "gz": gzip.compress,
    "zst": zstandard.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
}
LAYOUTS = {
    "lines": lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
    "blank lines": lambda rows: "\n \n" + "\n\n".join(map(json.dumps, rows)),
    "array": lambda rows: json.dumps(rows, ensure_ascii=False),
    "indented array": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False),
    "indented objects": lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows),
}
TEXT = st.text(st.sampled_from('ab é😀"\\[]{},:\n\r\t\u2028\x85\ufeff'), max_size=12)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


def in_chunks_of(size):
    """Cut the text that readers get into tiny pieces, so that every token meets an edge."""

    def peek(chunks, _):
        content = b"".join(chunks)
        return content, (content[at : at + size] for at in range(0, len(content), size))

    return mock.patch("seqtool.data.readers.json_records.peek", peek)


@pytest.mark.parametrize("layout", LAYOUTS)
@given(
    rows=st.lists(st.fixed_dictionaries({"text": TEXT, "x": VALUES}), min_size=1, max_size=4),
    name=st.sampled_from(["a.json", "a.JSONL", "a"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    pack=st.sampled_from([bytes, *PACKERS.values()]),
    chunk=st.sampled_from([1, 2, 7, 1000]),
)
def test_any_way_of_saving_gives_the_same_records(
    read, write, layout, rows, name, encoding, newline, pack, chunk
):
    content = LAYOUTS[layout](rows).replace("\n", newline).encode(encoding)
    with in_chunks_of(chunk):
        stated = encoding if encoding == "utf-16-be" else None  # it has no byte-order mark
        assert read(write(name, pack(content)), encoding=stated) == rows


@given(st.lists(st.binary(max_size=9).map(lambda x: x.replace(b"\0", b"\n"))), st.integers(1, 12))
def test_lines_equal_a_plain_split(chunks, limit):
    expected = b"".join(chunks).split(b"\n")
    if not expected[-1]:
        expected.pop()
    assert list(streams.lines(chunks, limit)) == [
        streams.Overlong(line.count(b'"')) if len(line) > limit else line for line in expected
    ]


@pytest.mark.parametrize("at", [0, 1])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "Unterminated string"),
        (b'{"text": "a"} {"text": "b"}', "more follows"),
        (b'{"text": "a", "text": "b"}', "'text' appears more than once"),
        (b'{"m": [{"a": 1, "a": 2}]}', "'a' appears more than once"),
        (b"[true, 2]", "holds neither"),
        (b'[{"text": "a"}]', "holds neither"),
        (b'"words"', "this is text"),
        (b'{"text": "caf\xe9"}', "data.encoding"),
        (b'{"n": ' + b"9" * 5000 + b"}", "too many digits"),
        (b"[" * 100_000, "more than 100 deep"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_line_is_named_and_its_neighbours_are_read(write, line, cause, at):
    lines = [b'{"text": "ok"}'] * 2
    lines.insert(at, line)
    path = write("a.jsonl", b"\n".join(lines))
    rows = list(read_rows(DataConfig(path=str(path))))
    assert [row.index for row in rows] == [0, 1, 2]
    bad = rows.pop(at)
    assert bad.place == f"{path}, line {at + 1}"
    assert cause in bad.error
    assert [row.fields for row in rows] == [{"text": "ok"}] * 2


@pytest.mark.parametrize("layout", ["lines", "array"])
@pytest.mark.parametrize("chunk", [3, 10_000])
def test_the_limits_are_exact(read, write, layout, chunk):
    def nested(depth):
        return {"a": json.loads("[" * (depth - 1) + "]" * (depth - 1))}

    def sized(size):
        return {"a": "é" + "x" * (size - 11)}

    rows = [nested(100), nested(101), {"a": '\\"[{' * 101}, sized(900), sized(901), {"a": 1}]
    with in_chunks_of(chunk):
        found = read(write("a.json", LAYOUTS[layout](rows)), max_record_bytes=900)
    assert "100 deep" in found[1]
    assert "900 bytes" in found[4]
    assert [found[at] for at in (0, 2, 3, 5)] == [rows[at] for at in (0, 2, 3, 5)]


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.jsonl", '{"text": "', '"}\n{"text": "ok"}'),
        ("a.json", '[{"text": "', '"}, {"text": "ok"}]'),
        ("a.csv", 'text\n"', '\nstill inside"\nok'),
        ("a.txt", "", "\nstill inside\n\nok"),
    ],
)
def test_a_huge_record_is_refused_at_once_and_never_held(write, name, before, after):
    start = gzip.compress(before.encode()) + gzip.compress(b"x" * 2**20) * 24
    settings = {"max_record_bytes": 2**20, "split_on": "blank_line"}

    # The damage lies inside the record, so reading it whole would raise.
    torn = read_rows(DataConfig(path=str(write(name, start[:-20])), **settings))
    assert "larger than 1 MiB" in next(torn).error

    path = write(name, start + gzip.compress(after.encode()))
    tracemalloc.start()
    rows = list(read_rows(DataConfig(path=str(path), **settings)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [row.fields for row in rows] == [{}, {"text": "ok"}]
    assert peak < 4 * 2**20


def test_bad_items_of_an_array_are_named(write):
    path = write("a.json", '[\n{"a": 1},\n7,\n{"a": 1,\n"a": 2},\n"x", {"a": 3},\n]')
    rows = list(read_rows(DataConfig(path=str(path))))
    assert [row.fields for row in rows] == [{"a": 1}, {}, {}, {}, {"a": 3}]
    assert rows[2].place == f"{path}, line 4, row 2"
    assert "more than once" in rows[2].error


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"a": 1},\n{"a": 2}', "line 3: the file is truncated"),
        ('[\n{"a": 1},\n{"a": "b', "line 3: .*truncated"),
        ('[\n{"a": 1},\n{"a":\n oops}, {"a": 2}]', "line 4: not valid JSON"),
        ('[\n{"a": 1}}, {"a": 2}]', "line 2: not valid JSON"),
        ('{\n"a": 1}\n{"a": ' + "[" * 101 + '\n{"a": 2}', "line 3: .*never closed"),
        ('[\n{"a": 1}]\n[{"a": 2}]', "line 3: more follows"),
        (b'[\n{"a": 1},\n{"a": "\xe9"}]', "line 3: .*data.encoding"),
    ],
)
def test_a_broken_array_stops_the_file(read, write, content, message):
    with pytest.raises(DataError, match=message):
        read(write("a.json", content))


@pytest.mark.parametrize("extension", PACKERS)
def test_joined_archives_are_read_and_cut_ones_are_named(read, write, extension):
    rng = random.Random(0)
    rows = [{"text": rng.randbytes(40).hex()} for _ in range(50)]
    packed = PACKERS[extension](LAYOUTS["lines"](rows).encode())
    assert read(write(f"a.jsonl.{extension}", packed * 2)) == rows * 2
    for content in (packed[:-1], packed[: len(packed) // 2], packed + packed[:-9]):
        with pytest.raises(DataError, match=rf"a\.jsonl\.{extension} is truncated"):
            read(write(f"a.jsonl.{extension}", content))


@pytest.mark.parametrize("extension", PACKERS)
def test_a_damaged_archive_is_named(read, write, extension):
    packed = PACKERS[extension](b'{"text": "a"}\n' * 99)
    with pytest.raises(DataError, match=rf"a\.jsonl\.{extension} is corrupt"):
        read(write(f"a.jsonl.{extension}", packed[:6] + b"\xff" * 40))


def test_unpacked_downloads_and_pzstd_files_are_read(read, write):
    line = b'{"text": "a"}\n'
    skippable_frame = b"\x50\x2a\x4d\x18\x04\0\0\0size"
    assert read(write("a.jsonl.gz", line)) == read(write("a.jsonl.zst", line)) == [{"text": "a"}]
    assert read(write("a.jsonl", skippable_frame + zstandard.compress(line))) == [{"text": "a"}]


def test_a_limit_stops_before_later_damage(read, write):
    packed = gzip.compress(b'{"text": "a"}\n' * 50_000)[:-10]
    assert read(write("a.jsonl.gz", packed), limit=2) == [{"text": "a"}] * 2


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt", "a.csv"])
@pytest.mark.parametrize("content", [b"", b"\n \r\n", b"\xef\xbb\xbf", gzip.compress(b"", mtime=0)])
def test_an_empty_file_is_an_error(read, write, name, content):
    with pytest.raises(DataError, match=f"{name} is empty"):
        read(write(name, content))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_is_split_as_asked(read, write, encoding, newline):
    text = " one\ntwo é \n \n\n007\u2028x\n"
    path = write("a.TXT", text.replace("\n", newline).encode(encoding))
    for split_on, expected in [
        (None, [text]),
        ("line", [" one", "two é ", "007\u2028x"]),
        ("blank_line", [" one\ntwo é ", "007\u2028x"]),
    ]:
        stated = encoding if encoding == "utf-16-le" else None  # it has no byte-order mark
        found = read(path, split_on=split_on, encoding=stated)
        assert found == [{"text": each} for each in expected]


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt", "a.csv", "a"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("text", ['{"text": "a"}', "Привет, мир\n"])
def test_wide_text_without_a_mark_is_refused(read, write, name, encoding, text):
    with pytest.raises(DataError, match=r"without a byte-order mark.*data\.encoding=utf-16-le"):
        read(write(name, text.encode(encoding)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_stray_return_or_zero_is_text(read, write, encoding):
    text = "10%\r100%\none\0two, and then the rest\r"
    assert read(write("a.txt", text.encode(encoding))) == [{"text": text}]


@pytest.mark.parametrize("text", ["10%\r20%", "10%\r" * 20_000 + "done"], ids=["short", "long"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("end", ["", "\n"])
def test_a_return_is_text_with_or_without_a_last_newline(read, write, text, encoding, end):
    def saved(name, content):
        return write(name, (content + end).encode(encoding))

    assert read(saved("a.txt", text)) == [{"text": text + end}]
    for split_on in ("line", "blank_line"):
        assert read(saved("a.txt", text), split_on=split_on) == [{"text": text}]
    assert read(saved("a.jsonl", f'{{"id": "\\"", "text": "{text}"}}'))[0]["text"] == text
    assert read(saved("a.csv", f'text\n"{text}"')) == [{"text": text}]


def test_a_long_file_whose_lines_end_in_returns_is_split(read, write):
    path = write("a.txt", "one\r" * 40_000)
    assert read(path, split_on="line", max_record_bytes=99) == [{"text": "one"}] * 40_000


def chat(text):
    return [{"content": text, "role": "user"}, {"role": "assistant", "content": "Hi."}]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("records", [1, 3])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("messages", chat("Hello")),
        ("messages", chat("x" * 70_000)),
        ("messages", [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]),
        ("input_ids", [5, 6, 7]),
        ("input_ids", [5] * 40_000),
    ],
    ids=["chat", "long chat", "sharegpt", "ids", "long ids"],
)
def test_a_bare_list_is_a_record(read, write, layout, records, key, value):
    assert read(write("a.json", LAYOUTS[layout]([value] * records))) == [{key: value}] * records


def test_an_array_of_records_is_not_taken_for_a_chat(read, write):
    for records in ([{"content": "a"}] * 2, [{"role": "nurse", "content": "a", "text": "b"}] * 2):
        assert read(write("a.json", json.dumps(records))) == records
    path = write("a.json", json.dumps(chat("Hello")))
    assert read(path, columns=Columns(text="content")) == chat("Hello")


def test_a_cut_first_list_leaves_the_other_lines(read, write):
    line = json.dumps(chat("Hello"))
    bad, good = read(write("a.jsonl", f"{line[:-9]}\n{line}\n"))
    assert "not valid JSON" in bad
    assert good == {"messages": chat("Hello")}


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("a.jsonl", '{"text": "'),
        ("a.jsonl", '[{"role": "user", "content": "'),
        ("a.json", '[{"text": "'),
        ("a.csv", "text\n"),
        ("a.txt", ""),
    ],
)
def test_nothing_is_read_past_an_oversized_record_unless_it_is_skipped(write, name, start):
    # The file is cut inside the record, so looking for its end would raise another error.
    path = write(name, (gzip.compress(start.encode()) + gzip.compress(b"x" * 2**20) * 4)[:-20])
    data = DataConfig(path=str(path), max_record_bytes=2**20, split_on="line")
    assert "larger than 1 MiB" in next(in_blocks(read_rows(data)))[0].error
    with pytest.raises(DataError, match=rf"{name}, line \d.*larger than 1 MiB"):
        list(refuse_oversized(read_rows(data), data))
    data.on_error = "skip"
    with pytest.raises(DataError, match="truncated"):
        list(refuse_oversized(read_rows(data), data))


def test_another_encoding_is_asked_for_and_never_guessed(read, write):
    path = write("a.txt", "one\ncafé €".encode("cp1252"))
    (row,) = read_rows(DataConfig(path=str(path)))
    assert row.place.endswith("line 2")
    assert "data.encoding" in row.error
    assert read(path, encoding="cp1252") == [{"text": "one\ncafé €"}]
    with pytest.raises(DataError, match="line 2: not valid utf-16-le"):
        read(write("a.txt", "one\ntwo".encode("utf-16")[:-1]))

import gzip
import os
import subprocess
import sys

import pytest

from seqtool.config import Columns, DataConfig
from seqtool.data.readers import check_source, data_sets, fingerprint, read_rows
from seqtool.errors import ConfigError, DataError


def fill(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f'{{"text": "{name}"}}\n')


def test_folders_and_globs_are_read_in_natural_order(read, tmp_path):
    names = ["p-2.JSONL", "p-10.json", "sub/a[1].jsonl"]
    fill(tmp_path, *names, "README.md", "notes.md", ".hidden.jsonl", "a.png")
    rows = list(read_rows(DataConfig(path=str(tmp_path))))
    assert [(row.index, row.fields["text"]) for row in rows] == list(enumerate(names))
    assert rows[2].folder == tmp_path / "sub"
    assert read(tmp_path / "p-*") == read(tmp_path, limit=2) == [{"text": x} for x in names[:2]]
    assert read(tmp_path / "**/*.jsonl") == read(tmp_path / names[2]) == [{"text": names[2]}]


def test_an_unclear_folder_is_not_guessed(read, tmp_path):
    fill(tmp_path, "a.jsonl", "notes.txt")
    with pytest.raises(DataError, match=r"mixes kinds of files \(a\.jsonl, notes\.txt\)"):
        read(tmp_path)
    assert read(tmp_path, format="jsonl") == [{"text": "a.jsonl"}]
    with pytest.raises(DataError, match=r"data\.split=test cannot choose"):
        read(tmp_path, format="jsonl", split="test")


def test_harmony_leaves_the_file_format_to_detection(read, write):
    assert read(write("a.jsonl", '{"text": "x"}'), format="harmony") == [{"text": "x"}]
    assert read(write("a.log", "<|start|>"), format="harmony") == [{"text": "<|start|>"}]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("chat.jsonl", "does not exist. Did you mean 'chats.jsonl'"),
        ("*.tsv", "No file matches"),
        ("hollow", "holds no data files"),
        ("empty.jsonl", "is empty"),
        ("words", "Set data.format"),
        ("book.csv", "spreadsheet"),
        ("owner/name", "hf:owner/name"),
        ("hf:./nowhere", "neither a folder nor a Hub id"),
        ("none://a.jsonl", "not a local path"),
        ("pipe:true", "not a local path"),
    ],
)
def test_the_check_says_what_is_wrong(tmp_path, monkeypatch, path, message):
    monkeypatch.chdir(tmp_path)
    fill(tmp_path, "chats.jsonl", "hollow/a.png")
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "words").write_text("some words")
    (tmp_path / "book.csv").write_bytes(b"PK\x03\x04")
    with pytest.raises(DataError, match=message):
        check_source(DataConfig(sets={"good": "chats.jsonl", "bad": path}))


def test_a_pipe_is_refused_and_left_unread():
    reader, writer = os.pipe()
    os.write(writer, b'{"text": "a"}\n')
    os.close(writer)
    for use in (check_source, fingerprint):
        with pytest.raises(DataError, match="is a pipe"):
            use(DataConfig(path=f"/dev/fd/{reader}"))
    assert os.read(reader, 99) == b'{"text": "a"}\n'
    os.close(reader)


def test_reading_text_imports_nothing_heavy(write):
    code = (
        "import sys; from seqtool.config import DataConfig; from seqtool.data import readers;"
        "data = DataConfig(path=sys.argv[1]); readers.check_source(data);"
        "readers.fingerprint(data); print({'torch', 'pyarrow', 'datasets'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, write("a.txt", "a")]
    assert subprocess.check_output(command, text=True).strip() == "set()"


def test_the_fingerprint_follows_the_records_alone(write):
    def of(name, content, **settings):
        return fingerprint(DataConfig(path=str(write(name, content)), **settings))

    two = b'{"text": "a"}\n{"text": "b"}\n'
    same = {
        of("a.jsonl", two),
        of("b.jsonl.gz", gzip.compress(two), on_error="skip"),
        of("c.csv", "text\r\na\r\nb\r\n"),
        of("d.txt", "a\nb\nc", split_on="line", limit=2),
    }
    assert len(same) == 1
    others = [
        of("a.jsonl", two, limit=1),
        of("a.jsonl", two, columns=Columns(prompt="text")),
        of("a.jsonl", two + b"oops"),
        of("d.txt", "a\nb"),
        of("d.txt", "b\na", split_on="line"),
    ]
    assert len({*same, *others}) == 6


def test_the_fingerprint_does_not_depend_on_spacing(write):
    tight, loose = '{"text":"a"}\n' * 1500, ('{"text":' + " " * 999 + '"a"}\n') * 1500
    assert (
        len({fingerprint(DataConfig(path=str(write("a.jsonl", x)))) for x in (tight, loose)}) == 1
    )


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("in/wiki.test.raw", "wiki.test"),
        ("a.JSONL.gz", "a"),
        ("corpus/", "corpus"),
        ("corpus/*.txt", "corpus"),
        ("s/shard-{0..9}.tar", "shard"),
        ("hf:owner/set-v1.5", "set-v1.5"),
    ],
)
def test_one_path_is_one_named_set(path, name):
    assert data_sets(DataConfig(path=path)) == {name: DataConfig(path=path, name=name)}


def test_an_entry_lies_over_the_shared_keys():
    own = {"path": "b.csv", "limit": None, "columns": {"text": "body"}, "channels": ["final"]}
    shared = DataConfig(limit=5, columns=Columns(id="key"), sets={"a": "a.txt", "b": own})
    assert data_sets(shared) == {
        "a": DataConfig(path="a.txt", name="a", limit=5, columns=Columns(id="key")),
        "b": DataConfig(
            path="b.csv", name="b", columns=Columns(id="key", text="body"), channels=["final"]
        ),
    }


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"path": "a", "limt": 3}, r"data.sets.x.limt is not a setting. Did you mean 'limit'"),
        ({"path": "a", "columns": {"txt": "b"}}, "Did you mean 'text'"),
        ({"path": "a", "limit": True}, "limit must be a whole number or null"),
        ({"path": "a", "limit": 0}, "data.sets.x.limit must be at least 1"),
        ({"path": "a", "split_on": "lines"}, "Did you mean 'line'"),
        ({"path": "a", "sets": {}}, "sets of its own"),
        ({"limit": 3}, "has no path"),
        (["a"], "must be a path or a mapping"),
    ],
)
def test_a_bad_entry_is_refused(entry, message):
    with pytest.raises(ConfigError, match=message):
        data_sets(DataConfig(sets={"x": entry}))


def test_a_path_beside_sets_is_never_ignored():
    with pytest.raises(ConfigError, match="would go unread"):
        data_sets(DataConfig(path="a.txt", sets={"b": "b.txt"}))
    assert data_sets(DataConfig(path="a.txt", sets={"b": {"limit": 1}}))["b"].path == "a.txt"


@pytest.mark.parametrize("record", ['{"images": ["a.PNG"]}', '{"m": [{"c": [{"url": "a.PNG"}]}]}'])
def test_the_fingerprint_covers_image_files(tmp_path, record):
    (tmp_path / "rows.jsonl").write_text(f'{record}\n{{"text": "{"long " * 999}.png"}}\n')
    found = []
    for content in (b"red", b"tan", b"red"):
        (tmp_path / "a.PNG").write_bytes(content)
        found.append(fingerprint(DataConfig(path=str(tmp_path / "rows.jsonl"))))
    assert found[0] == found[2] != found[1]

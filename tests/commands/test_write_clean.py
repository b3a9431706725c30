"""`check.write_clean`: the clean file passes, and with the rows left out makes up the input."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from seqtool.config import DataConfig
from seqtool.data.readers import read_rows
from seqtool.data.readers.reading import read_originals
from tests.audit.direct import collate_check
from tests.cli import read_jsonl, write_jsonl
from tests.scale.launch import forked

LINES = [
    b'{ "text" :"Caf\\u00e9 caf\xc3\xa9", "n": 1.50}\r',
    b'{"text": "torn',
    b'{"text": "Twice."}',
    b'{"text": "not \xff UTF-8"}',
    b'{"text": "Twice.", "n": NaN}',
    b'{"messages": [{"role": "user", "content": "No reply."}]}',
    b'{"text": "Last."}',
]
KEPT = [LINES[0], LINES[2], LINES[6]]
FATAL = "check.fatal=[duplicate]"


@pytest.fixture
def check(quick_model, tmp_path, monkeypatch):
    """The command runs in `tmp_path`."""
    monkeypatch.chdir(tmp_path)

    def run(*settings, out="out", write=True):
        own = f"model={quick_model}", f"output.dir={out}", f"check.write_clean={write}"
        return collate_check(*settings, *own)

    return run


@pytest.fixture
def messy(tmp_path):
    (path := tmp_path / "messy.jsonl").write_bytes(b"\n".join(LINES))
    return f"data={path.name}"


def test_the_two_files_make_up_the_input_and_the_clean_one_passes(check, messy, tmp_path):
    outcome = check(messy, FATAL)
    assert outcome.code == 1
    last = "Wrote out/clean.jsonl (3 records) and out/left-out.jsonl (4 records)\n"
    assert outcome.stdout.endswith(last)
    lines = (tmp_path / "out/clean.jsonl").read_bytes().split(b"\n")
    assert lines == [*KEPT, b""]
    left_out = read_jsonl(tmp_path / "out/left-out.jsonl")
    for entry in left_out:
        lines.insert(entry["row"], entry["raw"].encode(errors="surrogateescape"))
    assert lines == [*LINES, b""]
    rules = [entry["reasons"][0]["rule"] for entry in left_out]
    assert rules == ["bad-record", "bad-record", "duplicate", "no-targets"]
    assert left_out[2]["reasons"] == [{"rule": "duplicate", "detail": "the same as row 2"}]
    assert (left_out[3]["place"], left_out[3]["record"]) == (
        "messy.jsonl, line 6",
        json.loads(LINES[5]),
    )
    assert check("data=out/clean.jsonl", FATAL, out="again").code == 0


def test_a_warning_stays_and_an_unreadable_row_goes_even_if_ignored(check, messy, tmp_path):
    outcome = check(messy, "check.ignore=[bad-record]", "data.limit=5")
    assert outcome.code == 0 and "after data.limit=5 are in neither file" in outcome.stdout
    assert [entry["row"] for entry in read_jsonl(tmp_path / "out/left-out.jsonl")] == [1, 3]


def test_ranks_write_what_one_process_does(check, quick_model, tmp_path):
    rows = [{"text": f"Row {n % 1040}." if n % 100 else None} for n in range(1050)]  # two blocks
    settings = f"data={write_jsonl(tmp_path / 'a.jsonl', rows)}", FATAL, "check.purpose=eval"
    check(*settings)
    own = f"model={quick_model}", f"output.dir={tmp_path / 'ranks'}", "check.write_clean=true"
    assert [rank.code for rank in forked(2, "collate-check", *settings, *own)] == [1, 1]
    for name, count in (("clean.jsonl", 1030), ("left-out.jsonl", 20)):
        alone, together = (read_jsonl(tmp_path / out / name) for out in ("out", "ranks"))
        assert alone == together and len(alone) == count


def test_each_format_keeps_every_column_with_its_value(check, tmp_path):
    records = [{"text": "Één", "zip": "007"}, {"text": "", "zip": "1"}, {"text": "b\nc", "zip": ""}]
    typed = [record | {"meta": {"tags": ["x"], "n": 2**60}} for record in records]
    pq.write_table(pa.Table.from_pylist(typed), tmp_path / "a.parquet")
    (tmp_path / "a.json").write_text(json.dumps(typed, indent=2))
    with open(tmp_path / "a.csv", "w", newline="", encoding="cp1252") as file:
        csv.writer(file).writerows([records[0], *map(dict.values, records)])
    sets = "{table: {path: a.csv, encoding: cp1252}, arrow: a.parquet, array: a.json}"
    outcome = check(f"data.sets={sets}", "check.purpose=eval")
    assert "clean-table.jsonl is JSONL in UTF-8. Read it without data.encoding" in outcome.stdout
    assert (tmp_path / "out/clean-table.jsonl").read_bytes().isascii()
    for name, given in (("table", records), ("arrow", typed), ("array", typed)):
        assert read_jsonl(tmp_path / f"out/clean-{name}.jsonl") == given[::2]
        [entry] = read_jsonl(tmp_path / f"out/left-out-{name}.jsonl")
        assert entry["record"] == given[1]


def test_messages_in_a_table_are_still_messages(check, tmp_path):
    prompt, reply = ([{"role": role, "content": "Hi"}] for role in ("user", "assistant"))
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file).writerows([["prompt", "completion"], map(json.dumps, (prompt, reply))])
    assert check("data=a.csv").code == 0
    assert read_jsonl(tmp_path / "out/clean.jsonl") == [{"prompt": prompt, "completion": reply}]


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", b'id,text\n1,a,b\n2,"\xff\nc"\n3,d\n', [b"1,a,b", b'2,"\xff\nc"', None]),
        ("a.csv", b'id,text\n1,"' + b"long\n" * 9 + b'"\n2,"a"b\n', [None, b'2,"a"b']),
        ("a.tsv", b'id\ttext\n1\t"a\tb\n2\tc\n', [b'1\t"a\tb', None]),
        (
            "a.json",
            b'[{"a": 1, "a": 2},\n"b", {"c": 3}]',
            [b'{"a": 1, "a": 2}', b'"b"', b'{"c": 3}'],
        ),
        ("a.jsonl", b"{}\n \n" + b"long" * 11 + b"\nb\n", [b"{}", None, b"b"]),
        ("a.txt", b"a\n\xff\n", [None, b"\xff"]),
    ],
    ids=range(6),
)
def test_the_readers_keep_the_text_of_what_they_cannot_read(tmp_path, name, content, texts):
    (path := tmp_path / name).write_bytes(content)
    data = DataConfig(str(path), split_on="line", max_record_bytes=40)
    assert [text for _, text in read_originals(data)] == texts


def test_relative_image_paths_still_hold(check, tmp_path):
    (folder := tmp_path / "data").mkdir()
    Image.new("RGB", (8, 8)).save(folder / "a.png")
    regions = [{"bbox": [1, 1, 4, 4], "caption": "a dog"}]
    write_jsonl(folder / "a.jsonl", [{"image": f"{n}.png", "regions": regions} for n in "ab"])
    outcome = check("data=data/a.jsonl", "collator=regions")
    assert outcome.code == 1 and f"still start from {folder}" in outcome.stdout
    assert check("data=out/clean.jsonl", "collator=regions", out="again").code == 0
    check(f"data={write_jsonl(folder / 'b.jsonl', [{'text': 'No image.'}])}")
    assert not (tmp_path / "out/clean.jsonl.images").exists()


def test_no_input_and_no_file_of_the_user_is_replaced(check, messy, tmp_path, monkeypatch):
    (tmp_path / "clean.jsonl").write_text("mine")
    assert "clean.jsonl is in the way" in check(messy, out=".").stderr
    check(messy)
    before = (tmp_path / "out/clean.jsonl").read_bytes()
    assert "would replace out/clean.jsonl" in check("data=out/clean.jsonl").stderr
    assert "earlier run" not in check("data=out/clean.jsonl", write=False).stderr
    assert "out/clean.jsonl is from an earlier run" in check(messy, write=False).stderr
    assert (tmp_path / "out/clean.jsonl").read_bytes() == before
    (tmp_path / "clean.jsonl").unlink()
    for path, count in ((".", len(LINES)), ("**/*.jsonl", len(LINES)), ("*/clean*.jsonl", 4)):
        assert len(list(read_rows(DataConfig(path)))) == count


def test_data_that_changes_meanwhile_leaves_no_clean_file(check, messy, tmp_path, monkeypatch):
    def change(*_):
        (tmp_path / "messy.jsonl").write_bytes(b"\n".join(LINES[::-1]))

    monkeypatch.setattr("seqtool.commands.collate_check.check_findings", change)
    assert "changed during the run" in check(messy).stderr
    assert not list((tmp_path / "out").glob("*.jsonl*"))


def raises(samples):
    raise RuntimeError("broken")


def test_a_faulty_collate_function_costs_no_records(check, messy, tmp_path):
    outcome = check(messy, f"collator._target_={__name__}.raises")
    assert outcome.code == 1 and "No clean file was written: collate-error" in outcome.stderr
    assert not (tmp_path / "out/clean.jsonl").exists()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("data=a.parquet", "row 0: check.write_clean writes JSONL, which cannot hold the binary"),
        ("data=sample protocol.join=x", "joins all rows"),
        ("task.include=[sample-quiz]", "a task's shots"),
    ],
)
def test_what_cannot_be_cleaned_is_refused_before_the_audit(check, tmp_path, settings, cause):
    pq.write_table(pa.table({"text": ["a"], "blob": [b"\0"]}), tmp_path / "a.parquet")
    outcome = check(*settings.split())
    assert outcome.code == 2 and cause in outcome.stderr
    assert not (tmp_path / "out/check.json").exists()

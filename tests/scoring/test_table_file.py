import csv
import re
import shutil
import subprocess
import tracemalloc
import zipfile

import pyarrow.parquet as pq
import pytest

from seqtool.scoring import table_file as module
from seqtool.scoring.table_file import table_file

FORMULAS = ["=1+1", "+1+1", "-1+1", "@SUM(1)", " =1+1", "\t=1+1", "'=1+1", "=", '=HYPERLINK("x")']
PLAIN = ["café 日本語 😀", "'s", 'a "b", c;d', "two\nlines", "a=1", ""]


def written(path, rows, first=(), last=()):
    with table_file(path, first, last) as table:
        for row in rows:
            table.add(row)
    return path


def test_a_late_column_or_type_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_CHUNK_BYTES", 200)
    rows = [{"note": None, "id": n, "score": n, "huge": 2**60 + n, "index": n} for n in range(20)]
    rows.append({"id": "x\ud800", "score": 0.5, "huge": 0.5, "tags": ["é", 1], "flag": True})
    path = written(tmp_path / "t.parquet", rows, ["index", "absent"], ["note"])
    table = pq.read_table(path).to_pydict()
    assert list(table) == ["index", "id", "score", "huge", "tags", "flag", "note"]
    assert table["index"] == [*range(20), None] and table["score"] == [*range(20), 0.5]
    assert table["id"] == [*map(str, range(20)), "x\\ud800"]
    assert table["huge"][1] == str(2**60 + 1)  # a float would round it
    assert (table["tags"][-2:], table["flag"][-2:]) == ([None, '["é", 1]'], [None, True])
    assert [file.name for file in tmp_path.iterdir()] == ["t.parquet"]


def test_a_failed_run_leaves_no_table(tmp_path):
    with pytest.raises(KeyError), table_file(tmp_path / "t.csv", [], []) as table:
        table.add({"index": 0})
        raise KeyError
    assert list(tmp_path.iterdir()) == []


def test_a_csv_guards_formulas_and_nothing_else(tmp_path):
    rows = [{"=name": text, "number": -1.5} for text in FORMULAS + PLAIN]
    path = written(tmp_path / "t.csv", rows)
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    with open(path, encoding="utf-8-sig", newline="") as file:
        header, *cells = csv.reader(file)
    assert header == ["'=name", "number"] and {number for _, number in cells} == {"-1.5"}
    assert [text for text, _ in cells] == [f"'{text}" for text in FORMULAS] + PLAIN
    stored = pq.read_table(written(tmp_path / "t.parquet", rows))
    assert stored["=name"].to_pylist() == FORMULAS + PLAIN


@pytest.mark.skipif(not shutil.which("soffice"), reason="LibreOffice is not on PATH")
def test_libreoffice_shows_the_text_and_runs_no_formula(tmp_path):
    written(tmp_path / "ours.csv", [{"text": text, "number": -1.5} for text in FORMULAS + PLAIN])
    (tmp_path / "bare.csv").write_text('"text"\n"=1+1"\n')
    profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    # Only the import dialog reads the byte-order mark, so its answers are given: comma and UTF-8.
    command = ["soffice", profile, "--headless", "--infilter=CSV:44,34,76", "--convert-to", "ods"]
    command += ["ours.csv", "bare.csv"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, timeout=300)
    ours, bare = (
        zipfile.ZipFile(tmp_path / f"{name}.ods").read("content.xml").decode()
        for name in ("ours", "bare")
    )
    assert "table:formula" in bare and "table:formula" not in ours
    assert "<text:p>text</text:p>" in ours and PLAIN[0] in ours
    assert len(re.findall('office:value="-1.5"', ours)) == len(FORMULAS + PLAIN)


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_memory_does_not_grow_with_the_rows(tmp_path, monkeypatch, name):
    monkeypatch.setattr(module, "_CHUNK_BYTES", 2**17)

    def peak(records):
        tracemalloc.start()
        with table_file(tmp_path / name, [], []) as table:
            for index in range(records):
                table.add({"index": index, "text": "x" * 50}, {"logprob": [index / 7] * 50})
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return highest

    peak(1)
    assert peak(3000) < 1.1 * peak(300)

"""A scoring run reads its data at most twice: to identify it, and then to score or check it.

Only a run that stores a reference, or tokenises otherwise than its stored one, needs a third pass.
"""

from pathlib import Path

import pytest

from seqtool.data.readers import reading
from seqtool.errors import RunError
from seqtool.runs.record import RunRecord
from tests.cli import seqtool, write_jsonl
from tests.training import plain

ROWS = 500
PEEKS = 250  # The checks before a run look at this many rows in all, however long the data is.
TASK = ["task.prompt=text", "task.choices=choices", "task.answer=answer", "task.answer_is=index"]
# Only the last row has the group, and none has the kept column, so no search for them ends early.
COLUMNS = ["data.columns.id=name", "data.group_by=late", "output.keep=[absent]"]


@pytest.fixture
def rows_read(tmp_path, monkeypatch):
    """A list that gains an entry whenever any thread takes a record from a data file."""
    monkeypatch.chdir(tmp_path)
    plain.save_model("base")
    rows = [
        {"text": "w3 w4", "choices": ["w4", "w5"], "answer": number % 2, "name": number}
        for number in range(ROWS)
    ]
    rows[-1]["late"] = "yes"
    write_jsonl(Path("rows.jsonl"), rows)
    read = []
    read_file = reading._read_file

    def counted(*arguments):
        for record in read_file(*arguments):
            read.append(record)
            yield record

    monkeypatch.setattr(reading, "_read_file", counted)
    return read


@pytest.mark.parametrize("columns", [[], COLUMNS])
@pytest.mark.parametrize("command", [["eval-ppl"], ["score-logprobs"], ["eval-tasks", *TASK]])
def test_a_fresh_resumed_or_finished_run_reads_its_data_twice(
    rows_read, monkeypatch, command, columns
):
    def run(folder):
        rows_read.clear()
        outcome = seqtool(*command, "model=base", "+data=rows.jsonl", *columns, folder)
        assert 2 * ROWS <= len(rows_read) <= 2 * ROWS + PEEKS
        assert ("no record has 'absent'" in outcome.stderr) == bool(columns)
        return outcome

    def full_disk(*arguments):
        raise RunError("The disk is full.")

    assert run("output.dir=fresh").code == 0
    assert "had finished" in run("output.dir=fresh").stderr
    with monkeypatch.context() as patch:
        patch.setattr(RunRecord, "write", full_disk)
        assert run("output.dir=stopped").code == 1
    resumed = run("output.dir=stopped")
    assert resumed.code == 0 and "Resumed" in resumed.stderr


def test_a_run_with_the_data_and_settings_of_its_stored_reference_reads_twice(rows_read):
    command = ["eval-ppl", "model=base", "+data=rows.jsonl"]
    assert seqtool(*command, "output.as_reference=true", "output.dir=stored").code == 0
    rows_read.clear()
    assert seqtool(*command, "reference=./stored", "output.dir=judged").code == 0
    assert 2 * ROWS <= len(rows_read) <= 2 * ROWS + PEEKS


@pytest.mark.parametrize("command", [["eval-ppl"], ["score-logprobs", "output.table=csv"]])
def test_a_repeated_run_opens_its_record_once(rows_read, monkeypatch, command):
    arguments = [*command, "model=base", "+data=rows.jsonl", "data.limit=2", "output.dir=out"]
    assert seqtool(*arguments).code == 0
    (record,) = Path("out").glob("*.json")
    opened = []
    read_text = Path.read_text

    def noted(path, *arguments, **options):
        opened.append(path.name)
        return read_text(path, *arguments, **options)

    monkeypatch.setattr(Path, "read_text", noted)
    assert "had finished" in seqtool(*arguments).stderr
    assert opened.count(record.name) == 1

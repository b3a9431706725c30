"""Tables without a header row, whose columns `data.header` names."""

import pytest

from seqtool.config import Columns
from seqtool.errors import ConfigError, DataError
from tests import field
from tests.cli import read_jsonl, seqtool

NAMES = ["prompt", "completion"]
ROWS = [{"prompt": "Is it wet?", "completion": " Yes"}, {"prompt": "2, 3", "completion": "007"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'Is it wet?," Yes"\n"2, 3",007\n'),
        ("a.csv", "\ufeff\r\nIs it wet?; Yes\r\n;\r\n2, 3;007\r\n"),
        ("a.csv", 'Prompt,Completion\nIs it wet?, Yes\n"2, 3",007\n'),
        ("a.csv", "sep=;\nIs it wet?; Yes\n2, 3;007\n"),
        ("a.csv", '```csv\nIs it wet?, Yes\n"2, 3",007\n```\n'),
        ("a.csv", 'My export\n\nprompt,completion\nIs it wet?, Yes\n"2, 3",007\n'),
        ("a.csv", 'Is it wet?, Yes,,\n"2, 3",007,,\n'),
        ("a.csv", 'My export,\n,\nprompt,completion\nIs it wet?, Yes\n"2, 3",007\n'),
        ("a.tsv", "Is it wet?\t Yes\n2, 3\t007"),
        ("unnamed", "Is it wet?\t Yes\n2, 3\t007\n"),
    ],
)
def test_every_line_is_a_record(read, write, name, content):
    assert read(write(name, content), header=NAMES) == ROWS


def test_a_row_of_another_width_is_bad(read, write):
    rows = read(write("a.csv", "a,b\nc,d,e\nf,g\n"), header=NAMES)
    assert "data.header has 2 columns, this row 3" in rows[1] and len(rows) == 3


def test_a_title_does_not_become_a_record(read, write):
    for content, names in (("Report,\n,\na,b\n", NAMES), ("Report,,\na,b,c\n", [*NAMES, "id"])):
        with pytest.raises(DataError, match=r"line 1 .* looks like a title"):
            read(write("a.csv", content), header=names)
    assert read(write("a.csv", "a,\nb,c\n"), header=NAMES)[0] == {"prompt": "a", "completion": ""}


def test_what_data_header_cannot_name(read, write):
    with pytest.raises(DataError, match=r"line 1 .* is a header"):
        read(write("a.csv", "completion,prompt\na,b\n"), header=NAMES)
    with pytest.raises(DataError, match=r"data\.format=csv"):
        read(write("a.txt", "a,b\n"), header=NAMES)
    with pytest.raises(ConfigError, match="a different name for each column"):
        read(write("a.csv", "a,b\n"), header=["text", "text"])


def test_a_first_record_is_not_taken_for_the_header(read, write):
    with pytest.raises(
        DataError, match=r"seems to have no header: line 1 .* 6 columns.*data\.header"
    ):
        read(field.INPUTS / "no-header.csv")
    survey = write("a.csv", "How was your day?,2024\nFine,1\n")
    assert len(read(survey, columns=Columns(text="How was your day?"))) == 1


def test_a_benchmark_without_a_header_keeps_its_first_item(tmp_path):
    outcome = seqtool(
        *("eval-tasks", f"+data={field.INPUTS / 'no-header.csv'}", f"output.dir={tmp_path}"),
        *(f"model={field.models() / 'base'}", "data.header=[question,A,B,C,D,answer]"),
        *("task.prompt=question", "task.choices=[A,B,C,D]", "task.answer=answer"),
    )
    assert outcome.code == 0, outcome.stderr
    assert [item["gold"] for item in read_jsonl(tmp_path / "items.jsonl")] == [0, 1, 2]

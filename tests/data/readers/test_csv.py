import csv
import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqtool.config import Columns
from seqtool.errors import ConfigError, DataError

CELLS = st.text('ab é,;|"\t\n', max_size=8) | st.sampled_from(["007", "NA", "1e3", "text", "=1"])
TITLES = ["", "My export\n\n", "sep=;\n", "Prompt, reply and more\nMade on:,Monday\n,,\n"]


@pytest.mark.parametrize("delimiter", ",;\t|")
@given(
    rows=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5),
    name=st.sampled_from(["a.csv", "a.TSV"]),
    title=st.sampled_from(TITLES),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    newline=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_cells_come_back_as_written(
    read, write, delimiter, rows, name, title, quoting, newline, encoding
):
    table = [("Prompt", "COMPLETION", "n"), *((*row, str(n)) for n, row in enumerate(rows))]
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows(table)
    content = (title + out.getvalue() + "\n").replace("\n", newline).encode(encoding)
    assert read(write(name, content)) == [dict(zip(table[0], x, strict=True)) for x in table[1:]]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('text\nHi, you; all\n""\n\ntext\n"a\nb"\n', ["Hi, you; all", "", "text", "a\nb"]),
        ("text,id,,\na,1,,\n,,,\nb,2\n", ["a", "b"]),
        (",text\n0,a\n1,b\n", ["a", "b"]),
        ("text,id\na,1\n\ufefftext,id\nb,2\n", ["a", "b"]),
        ('id,text\n1,"a\r\nb"\n2,5" nail\n', ["a\r\nb", '5" nail']),
        ('id\ttext\n1\t"Go," I said\n2\t"open\n3\tend\n', ['"Go," I said', '"open', "end"]),
        ('text\nx, y\n"a\ninput|output\n1|2"', ["x, y", "a\ninput|output\n1|2"]),
        ('id, text\n1, "a, b"\n2, c\n', ["a, b", "c"]),
        ('id,text\r1,"a\nb"\r2, c\r', ["a\nb", " c"]),
        ("text,kind\na,b\n\ninput,output\nc,d\n", ["a", "input", "c"]),
        ("# Exported: Monday\n# By: me\ntext\na\n", ["a"]),
        ("```csv\ntext\na\n```\n", ["a"]),
        ("Text\n\nid,text\n1,a\n", ["a"]),
        ("id,text\n1," + "x" * 200_000, ["x" * 200_000]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_tables_as_people_have_them(read, write, content, expected):
    assert [row["text"] for row in read(write("a.csv", content))] == expected


def test_the_header_is_found_by_the_columns_named(read, write):
    path = write("a.csv", "Survey\ngood;bad\na,b,c;d\n")
    columns = Columns(chosen="Good", rejected="bad")
    assert read(path, columns=columns) == [{"good": "a,b,c", "bad": "d"}]


def test_a_record_is_not_taken_for_the_header(read, write):
    rows = read(write("a.csv", "sentence,kind\nhello,other\nbye,text\nagain,other\n"))
    assert [row["sentence"] for row in rows] == ["hello", "bye", "again"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"a,b,c", "2 columns, this row 3"),
        (b"a", "2 columns, this row 1"),
        (b'"a" b,1', "quoted cell"),
        (b"caf\xe9,1", "data.encoding"),
        (b'"one\ncaf\xe9\nx,y",1', "data.encoding"),
        (b'"' + b"many,lines\n" * 30 + b'",1', "larger than 99 bytes"),
    ],
)
def test_a_bad_row_leaves_its_neighbours(read, write, line, cause):
    bad, good = read(write("a.csv", b"text,id\n" + line + b"\nok,2\n"), max_record_bytes=99)
    assert cause in bad
    assert good == {"text": "ok", "id": "2"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'text,id\n"open,1\nb,2\nc,3\n', "line 2: a quoted cell is not closed"),
        (b'text,id\n5" caf\xe9,1\nb,2\n"c\nd",3\n', "line 2: a quoted cell is not closed"),
        (b"text,text\na,b\n", "line 1: 2 columns are named 'text'"),
        (b"text,id\n", "holds no records"),
    ],
)
def test_a_table_that_cannot_be_read_on_says_why(read, write, content, message):
    with pytest.raises(DataError, match=message):
        read(write("a.csv", content))


def test_a_stated_delimiter_is_used(read, write):
    path = write("a.csv", "text:id\na,b:1\n")
    assert read(path, delimiter=":") == [{"text": "a,b", "id": "1"}]
    with pytest.raises(ConfigError, match="one character"):
        read(path, delimiter="::")


SECOND_HEADER = "text\nfirst doc\nsecond doc\ninput, output\nyes, please\nno, thanks\n"


@pytest.mark.parametrize(
    ("content", "line"),
    [
        (SECOND_HEADER, 4),
        ("text\nprompt,completion\nyes,please\n", 2),
        ("text\nfirst doc\n\nprompt,completion\nyes,please\n", 4),
        ("text,source\na,b\nprompt,completion,id\nc,d,1\n", 3),
        ("sentence\nfirst doc\ntext\nthird doc\n", 3),
        ("question,answer\na,b\nprompt,completion\nc,d\n", 3),
    ],
)
def test_records_are_never_dropped_as_titles(read, write, content, line):
    with pytest.raises(DataError, match=f"line 1 .* and line {line} .* could each be the header"):
        read(write("a.csv", content))


def test_a_named_column_says_which_line_is_the_header(read, write):
    rows = read(write("a.csv", SECOND_HEADER), columns=Columns(text="text"))
    assert rows == [{"text": text} for text in SECOND_HEADER.splitlines()[1:]]
    titled = write("a.csv", "Text\nOn Monday\nprompt,completion\na,b\n")
    assert read(titled, columns=Columns(prompt="prompt")) == [{"prompt": "a", "completion": "b"}]


@pytest.mark.parametrize(
    "rows",
    [
        [("Q1", '"It begins here'), ("Q2", "plain"), ("Q3", 'and is 12"'), ("Q4", "last")],
        [('"Q1', "a"), ("Q2", "b"), ('Q3"', "c")],
        [("Q1", '"a'), ("Q2", "b"), ('Q3"', "c")],
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_stray_quotes_never_join_rows(read, write, rows, newline):
    path = write("a.tsv", newline.join(map("\t".join, [("prompt", "completion"), *rows])))
    with pytest.raises(DataError, match=r"lines 2 to 4: .* stray quotes.*data\.format=tsv"):
        read(path)
    assert read(path, format="tsv") == [{"prompt": a, "completion": b} for a, b in rows]


@pytest.mark.parametrize(
    ("cell", "settings"),
    [("a\nb", {}), ("def f():\n\treturn 1", {}), ("a\nb\tc", {"format": "csv"})],
)
def test_a_quoted_cell_of_a_tsv_file_spans_lines(read, write, cell, settings):
    path = write("a.tsv", f'id\ttext\n1\t"{cell}"\n')
    assert read(path, **settings) == [{"id": "1", "text": cell}]


def test_an_endless_header_is_refused_without_looking_for_its_end(read, write):
    with pytest.raises(DataError, match="line 1: the header does not end"):
        read(write("a.csv", (gzip.compress(b"x" * 2**20) * 4)[:-20]))

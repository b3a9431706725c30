"""One word to a row: `data.join_by`, and the message that asks for it."""

import csv
import json
import shlex
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from seqtool.config import Columns, DataConfig
from seqtool.data.readers import fingerprint, read_rows
from seqtool.errors import ConfigError, DataError, RunError
from seqtool.prepare.single_words import check_word_rows
from seqtool.scoring.table_file import table_file
from seqtool.scoring.word_rows import _row_of_each_word
from seqtool.scoring.words import Words
from seqtool.types import WordRow
from tests.cli import command_line, read_jsonl, seqtool, write_jsonl
from tests.data.tools import PROSE
from tests.scale.launch import succeeds
from tests.scoring.test_words import CONTEXT, Plain, column

FERRY = ["The old ferry left the harbour.", "Bees make honey."]
CLOSE = {"atol": 1e-4, "rtol": 0}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return Plain(tmp_path_factory.mktemp("sentencepiece"))


def write_words(path, texts, header="word\tzone\titem"):
    """Write a TSV file that quotes nothing. A text is a string, or a list of cells."""
    lines = [header]
    for item, text in enumerate(texts, 1):
        cells = text.split() if isinstance(text, str) else text
        lines += [f"{cell}\t{zone}\t{item}" for zone, cell in enumerate(cells, 1)]
    path.write_text("\n".join(lines) + "\n")
    return path


def texts_of(path, **settings):
    data = DataConfig(path=str(path), **{"join_by": ["item"]} | settings)
    return [row.error or row.fields["text"] for row in read_rows(data)]


def scored(plain, path, *settings):
    out = path.parent / "out"
    given = f"+data={path}", f"model={plain.folder}", f"output.dir={out}", "data.join_by=item"
    outcome = seqtool("score-logprobs", *given, "output.table=parquet", *settings)
    assert outcome.code == 0, outcome.stderr
    return pq.read_table(out / "scores.parquet").to_pylist()


def test_distilgpt2_scores_each_word_in_its_sentence(tmp_path):
    path = write_words(tmp_path / "words.tsv", FERRY)
    given = "score-logprobs", f"+data={path}", "model=distilgpt2", f"output.dir={tmp_path}/out"
    for settings in ([], ["data.columns.text=word", "output.unit=word"]):
        refused = seqtool(*given, *settings)
        assert refused.code != 0
        assert "data.join_by=item" in refused.stderr and "data.join_by=none" in refused.stderr
    assert seqtool(*given, "data.join_by=item").code == 0
    with open(tmp_path / "out/scores.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0])[:6] == ["word", "zone", "item", "index", "position", "surprisal"]
    assert column(rows, "word") == " ".join(FERRY).split()
    assert float(rows[5]["surprisal"]) == pytest.approx(7.95, abs=0.005)


def test_odd_cells_come_back_with_the_surprisal_of_full_logits(plain, tmp_path):
    cells = ["NA", "null", '"', "1990", "", " in the  ", "naïve", "😀", "--", '"rain', 'came"']
    rows = scored(plain, write_words(tmp_path / "words.tsv", [cells, "The lamp"]))
    assert column(rows, "word") == [*cells, "The", "lamp"]
    assert column(rows, "position") == [*range(len(cells)), 0, 1]
    assert not any(column(rows, "partial"))
    assert rows.pop(4)["surprisal"] is None
    expected = plain.of_text(" ".join(" ".join(cells).split())) + plain.of_text("The lamp")
    expected[4:6] = [sum(expected[4:6])]
    np.testing.assert_allclose(column(rows, "surprisal"), expected, **CLOSE)


@pytest.mark.parametrize(
    "settings",
    [
        ["protocol.stride=9"],
        ["protocol.bos=never"],
        ["data.truncate=right", "data.max_length=21"],
        ["protocol.layout=chunks", "protocol.window=16"],
    ],
)
def test_a_long_text_gives_the_figures_of_the_word_table(plain, tmp_path, settings):
    words = PROSE.split() * 5
    assert len(plain.ids(" ".join(words))) > 2 * CONTEXT
    table = plain.table(tmp_path, [{"text": " ".join(words)}], *settings)
    (tmp_path / "rows").mkdir()
    rows = scored(plain, write_words(tmp_path / "rows/words.tsv", [words]), *settings)
    assert column(rows, "word") == words
    whole, expected = (
        [row for row in side if row["surprisal"] is not None] for side in (rows, table)
    )
    assert len(whole) > 3
    for name in ("word", "num_tokens"):
        assert column(whole, name) == column(expected, name)
    for name in ("surprisal", "surprisal_uncorrected", "bits"):
        np.testing.assert_allclose(column(whole, name), column(expected, name), **CLOSE)
    assert sum(column(rows, "partial")) == len(rows) - len(whole)


def test_a_token_of_two_words_leads_to_both_rows():
    rows = [WordRow(word, {}) for word in ("Out", "", "of", "the way")]
    spans = np.array([[0, 3], [3, 10], [10, 14]])
    words = Words(["Out", "of", "the", "way"], *[None] * 4, last_targets=np.array([0, 1, 1, 2]))
    assert _row_of_each_word(rows, words, spans) == [0, 2, 3, 3]


def test_input_columns_keep_their_values_and_give_way_only_in_name(plain, tmp_path):
    header = "id,Text,Word,item,index,surprisal,input_surprisal,prompt,completion"
    lines = [f"w{n},The rain,{word},007,{n},-0.35,x,a,b" for n, word in enumerate(["The", "rain"])]
    path = tmp_path / "provo.csv"
    path.write_text("\n".join([header, *lines]))
    scored(plain, path, "output.keep=[item,id]")
    (line,) = read_jsonl(tmp_path / "out/scores.jsonl")
    assert line["item"] == "007" and "flags" not in line

    given = f"+data={path}", f"model={plain.folder}", f"output.dir={tmp_path}/csv"
    assert seqtool("score-logprobs", *given, "data.join_by=item").code == 0
    with open(tmp_path / "csv/scores.csv", encoding="utf-8-sig", newline="") as file:
        names, *rows = csv.reader(file)
    renamed = header.replace(",index,surprisal", ",input_index,input_input_surprisal")
    assert names[:9] == renamed.split(",")
    assert [",".join(row[:9]) for row in rows] == lines
    surprisals = [float(row[names.index("surprisal")]) for row in rows]
    np.testing.assert_allclose(surprisals, plain.of_text("The rain"), **CLOSE)


def test_a_bad_row_spoils_its_text_whose_rows_still_come_back(plain, tmp_path):
    path = write_words(tmp_path / "words.tsv", ["The rain came", "A lamp", "We waited", "It was"])
    path.write_text(path.read_text().replace("rain\t2\t1", "rain\t2\t"))
    given = f"+data={path}", f"model={plain.folder}", f"output.dir={tmp_path}/stopped"
    outcome = seqtool("score-logprobs", *given, "data.join_by=item")
    assert outcome.code != 0 and "line 3: the row has no value under 'item'" in outcome.stderr
    rows = scored(plain, path, "data.on_error=skip")
    assert [row["surprisal"] is None for row in rows] == [True] * 3 + [False] * 6
    assert all("no value" in error for error in column(rows, "error", index=0))

    # Between two texts, nothing shows which of them lacks the word.
    path.write_text(path.read_text().replace("lamp\t2\t2", "lamp"))
    assert texts_of(path)[1:] == [*["the header has 3 columns, this row 1"] * 2, "It was"]


def test_two_ranks_and_many_blocks_give_the_rows_of_one_text_at_a_time(plain, tmp_path):
    words = PROSE.split()
    texts = [" ".join(words[n % 7 : n % 7 + 3]) for n in range(2100)]
    path = write_words(tmp_path / "words.tsv", texts)
    given = f"+data={path}", f"model={plain.folder}", f"output.dir={tmp_path}/two"
    succeeds(2, "score-logprobs", *given, "data.join_by=item", "output.table=parquet")
    table = pq.read_table(tmp_path / "two/scores.parquet").to_pydict()
    assert table["word"] == " ".join(texts).split()
    expected = [plain.of_text(text) for text in texts[:7]] * 300
    np.testing.assert_allclose(table["surprisal"], np.ravel(expected), **CLOSE)


def test_a_rerun_is_held_to_the_setting_and_to_every_column(plain, tmp_path):
    path = write_words(tmp_path / "words.tsv", FERRY)
    given = "score-logprobs", f"+data={path}", f"model={plain.folder}", f"output.dir={tmp_path}/out"
    named = "data.columns.text=word"
    first = scored(plain, path, named)
    assert scored(plain, path, named) == first
    (tmp_path / "out/scores.parquet").unlink()
    assert scored(plain, path, named) == first
    alone = seqtool(*given, "data.join_by=none", named)
    assert alone.code != 0 and "a run that differs" in alone.stderr

    data = DataConfig(path=str(path), join_by=["item"])
    before = fingerprint(data)
    path.write_text(path.read_text().replace("old\t2", "old\t9"))
    assert fingerprint(data) != before


def test_stored_scores_give_other_tables_and_a_selection_of_whole_texts(plain, tmp_path):
    path = write_words(tmp_path / "words.tsv", FERRY)
    rows = scored(plain, path)
    texts = scored(plain, path, "output.unit=record")
    assert len(texts) == 2 and scored(plain, path) == rows
    picked = tmp_path / "picked.jsonl"
    outcome = command_line(
        "select", tmp_path / "out", "--by=loss", "--lowest=1", "--output", picked
    )
    assert outcome.code == 0, outcome.stderr
    assert texts_of(picked) == [FERRY[np.argmin(column(texts, "loss"))]]


def test_a_run_resumes_from_its_saved_scores(plain, tmp_path, monkeypatch):
    def fail(*arguments):
        raise RunError("The disk is gone.")

    path = write_words(tmp_path / "words.tsv", FERRY)
    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="disk is gone"):
        patch.setattr("seqtool.prepare.scoring.describe_run", fail)
        scored(plain, path)
    assert list((tmp_path / "out").glob("progress-*.sqlite"))
    expected = plain.of_text(FERRY[0]) + plain.of_text(FERRY[1])
    np.testing.assert_allclose(column(scored(plain, path), "surprisal"), expected, **CLOSE)


def test_none_is_the_same_run_as_no_setting(plain, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"text": text} for text in FERRY])
    given = "eval-ppl", f"+data={path}", f"model={plain.folder}", f"output.dir={tmp_path}/out"
    assert seqtool(*given).code == 0
    assert seqtool(*given, "data.join_by=none").code == 0


def test_the_other_commands_take_the_joined_texts(plain, tmp_path):
    words = write_words(tmp_path / "words.tsv", FERRY)
    texts = write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in FERRY])

    def run(command, name, *settings):
        out = tmp_path / f"{command}-{name}"
        outcome = seqtool(command, f"model={plain.folder}", f"output.dir={out}", *settings)
        assert outcome.code == 0, outcome.stderr
        return out

    sources = {"words": [f"+data={words}", "data.join_by=item"], "texts": [f"+data={texts}"]}
    results, weights = [], []
    for name, source in sources.items():
        out = run("eval-ppl", name, *source, "data.name=ferry")
        results.append(json.loads((out / "results.json").read_text())["datasets"]["ferry"]["loss"])
        out = run("train", name, *source, "train.steps=1")
        weights.append((out / "model/model.safetensors").read_bytes())
    assert results[0] == results[1] and weights[0] == weights[1]

    out = run("collate-check", "words", *sources["words"], "check.write_clean=true")
    (clean,) = out.glob("*clean.jsonl")
    assert read_jsonl(clean)[1] == {"word": "old", "zone": "2", "item": "1"}
    assert texts_of(clean) == FERRY


def test_a_file_ends_its_text_and_the_limit_counts_texts(tmp_path):
    first = {"word": ["It", "was"], "item": [1.0, 1.0], "rt": [301, 280]}
    pq.write_table(pa.table(first), tmp_path / "a.parquet")
    later = [(1990, 1), (None, 1), ("Bees", 2), ("hum", 2), ("Again", 1), (3.5, 3)]
    write_jsonl(tmp_path / "b.jsonl", [{"word": word, "item": item} for word, item in later])
    path = f"{tmp_path}/a.parquet::{tmp_path}/b.jsonl"
    *texts, fault = texts_of(path)
    assert texts == ["It was", "1990", "Bees hum", "Again"] and "must be text" in fault
    assert texts_of(path, limit=2) == texts[:2]
    text = next(read_rows(DataConfig(path=path, join_by=["item"])))
    assert text.words[1].cells == {"word": "was", "item": 1.0, "rt": 280}


def test_texts_with_one_value_stay_apart_in_a_clean_file_and_a_selection(plain, tmp_path, caplog):
    texts = [*FERRY, "It rained."]
    (tmp_path / "stories").mkdir()
    for number, text in enumerate(texts):
        write_words(tmp_path / f"stories/{number}.tsv", [text])
    rows = scored(plain, tmp_path / "stories")
    expected = [surprisal for text in texts for surprisal in plain.of_text(text)]
    np.testing.assert_allclose(column(rows, "surprisal"), expected, **CLOSE)

    picked = tmp_path / "picked.jsonl"
    command_line("select", tmp_path / "out", "--by=index", "--highest=2", "--output", picked)
    assert texts_of(picked) == texts[1:]

    given = f"+data={tmp_path}/stories", f"model={plain.folder}", f"output.dir={tmp_path}/check"
    seqtool("collate-check", *given, "data.join_by=item", "check.write_clean=true")
    clean = tmp_path / "check/clean.jsonl"
    assert texts_of(clean) == texts
    caplog.clear()
    check_word_rows(DataConfig(path=str(clean), join_by=["item"]))
    assert not caplog.messages


@pytest.mark.parametrize("mark, other", [("TRUE", "FALSE"), ("True", ""), ("1.0", ""), ("1", "0")])
def test_the_mark_of_a_new_text_holds_in_a_table(tmp_path, mark, other):
    rows = ["word,item,seqtool_new_text", f"Bees,1,{other}", f"It,1,{mark}", f"was,1,{other}"]
    (tmp_path / "words.csv").write_text("\n".join(rows))
    assert texts_of(tmp_path / "words.csv") == ["Bees", "It was"]


def test_only_a_plain_negative_number_goes_without_the_formula_guard(tmp_path):
    numbers = ["-1", "-0.35", "-0,35", "-.5", "-1e-05"]
    formulas = ["-", "--1", "-1+1", "-1-A1", "-E1", "-1\n=A1", "=A1\n-1", "-1\n", "-1,=A1", "'-1"]
    with table_file(tmp_path / "table.csv", (), ()) as table:
        for cell in numbers + formulas:
            table.add({"cell": cell})
    with open(tmp_path / "table.csv", encoding="utf-8-sig", newline="") as file:
        cells = column(list(csv.DictReader(file)), "cell")
    assert cells == numbers + [f"'{formula}" for formula in formulas]


def test_a_text_over_the_size_limit_is_a_bad_record(tmp_path):
    path = write_words(tmp_path / "words.tsv", [PROSE, "Bees hum"])
    fault, text = texts_of(path, max_record_bytes=100)
    assert "data.max_record_bytes" in fault and text == "Bees hum"


def test_quotes_in_a_tsv_file_stay_with_their_words(tmp_path):
    text = 'He said " no " and "not today" or 5" "'
    assert texts_of(write_words(tmp_path / "raw.tsv", [text, text])) == [text, text]

    quoted = tmp_path / "quoted.tsv"
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL):  # as pandas and R write them
        with quoted.open("w", newline="") as file:
            writer = csv.writer(file, delimiter="\t", quoting=quoting)
            writer.writerows([("word", "item"), *((word, 1) for word in [*text.split(), '"Yes"'])])
        assert texts_of(quoted) == [f'{text} "Yes"']

    lemmas = tmp_path / "lemmas.tsv"
    lemmas.write_text('word\tlemma\titem\n"\t"\t1\nNo\tno\t1\n')
    assert texts_of(lemmas) == ['" No']

    either = write_words(tmp_path / "either.tsv", ['"Yes," he said'])
    with pytest.raises(DataError, match=r"line 2.*data\.format=tsv"):
        texts_of(either)
    assert texts_of(either, format="tsv") == ['"Yes," he said']
    assert texts_of(either, format="csv") == ["Yes, he said"]

    (tmp_path / "raw.csv").write_text('word,item\n"not,1\ntoday",1\n')
    assert "a quote has most likely swallowed" in texts_of(tmp_path / "raw.csv")[0]


@pytest.mark.parametrize(
    "texts",
    [
        ["Yes.", "Not now.", "Thanks!", "See you.", "Good night.", "Okay", "Why not?", "Never"],
        ["你好", "今天下雨了。", "谢谢", "再见", "我不知道。", "好的"],
        ["CC(=O)O", "C1CCCCC1", "c1ccccc1", "CC(C)C(=O)O", "OC1=CC=CC=C1", "N#N"],
        [f"{'ACGT' * 9}{base}" for base in "ACGTN"],
        [f"doc{number}" for number in range(20)],
        [str(number) for number in range(20)],
        ["one", "two", "three"],
        ["Yes.", "No!", "Thanks.", "Okay", '"Why?"', "Never.", "Hello!"],
        ["".join(letters) for letters in product("abcde", repeat=3)],
    ],
)
def test_short_texts_raise_no_alarm(tmp_path, caplog, texts):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"text": text, "item": 1} for text in texts])
    check_word_rows(DataConfig(path=str(path)))
    assert not caplog.messages


@pytest.mark.parametrize("title", ["", "Reading times\n\n", "```\n"])
def test_the_message_names_the_column_to_join_by(tmp_path, title):
    texts = [*FERRY, '"Not today" she said.']
    path = write_words(tmp_path / "words.tsv", texts, header=f"{title}Word\tzone\tText ID")
    with pytest.raises(DataError, match=r'join_by="Text ID".*columns\.text=Word'):
        check_word_rows(DataConfig(path=str(path)))
    assert texts_of(path, join_by=["text id"]) == texts


def test_words_that_no_column_joins_need_none_or_a_space_between_them(plain, tmp_path):
    words = ["apple", "don't", "हिन्दी", "river", "well-known", "Über", "stone", "cloud"]
    rows = [{"text": word, "label": number % 2} for number, word in enumerate(words)]
    path = str(write_jsonl(tmp_path / "rows.jsonl", rows))
    given = "eval-ppl", f"+data={path}", f"model={plain.folder}"
    refused = seqtool(*given, f"output.dir={tmp_path}/out")
    assert refused.code == 2 and "data.join_by=none" in refused.stderr
    assert not (tmp_path / "out/results.json").exists()
    assert seqtool(*given, f"output.dir={tmp_path}/out", "data.join_by=none").code == 0
    joined = *given, f"output.dir={tmp_path}/joined"
    assert "data.join_by=none" in seqtool(*joined, "protocol=hf_guide").stderr
    assert seqtool(*joined, "protocol.join=' '").code == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"join_by": ["itme"]}, "Did you mean 'item'"),
        ({"join_by": ["zone"]}, "joins nothing"),
        ({"join_by": ["word"]}, "needs another column"),
        ({"join_by": ["item"], "columns": Columns(text="token")}, "needs another column"),
        ({"join_by": ["item"], "columns": Columns(prompt="zone")}, "does not apply"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(tmp_path, settings, message):
    path = write_words(tmp_path / "words.tsv", FERRY)
    with pytest.raises(ConfigError, match=message):
        check_word_rows(DataConfig(path=str(path), **settings))


def write_runs(path, runs, column="other"):
    """Write a CSV file. A run has an item, its words, and a value or one for each in `column`."""
    lines = [f"word,item,{column}"]
    for item, text, other in runs:
        words = text.split(" ")
        values = [other] * len(words) if isinstance(other, str) else other
        lines += [f"{word},{item},{value}" for word, value in zip(words, values, strict=True)]
    path.write_text("\n".join(lines), "utf-8")
    return path


RAIN = (2, "It rained.", [1, 2])


@pytest.mark.parametrize(
    ("runs", "name", "message"),
    [
        ([(1, "Bees make", "a"), RAIN, (1, "honey.", "a")], "n", "line 6: item '1' comes back"),
        ([("Café.", "Bees", [1]), ("cafe\u0301", "hum on", [2, 3])], "zone", "spelling.*new_text"),
        ([(1, "Bees make", [1, 2]), RAIN, (1, "honey.", [3])], "zone", "seqtool_new_text"),
        ([(1, "Bees make honey.", [1, 2, 3]), RAIN, (1, "Bees honey.", [1, 3])], "zone", "back"),
        ([(1, "Bees hum", "a"), RAIN, (1, "We sang", "b")], "story", r"join_by=\[item,story\]"),
        ([(1, "Bees Bees make make honey.", range(5)), (2, "Go Go", [5, 6])], "row", "line 7"),
        ([(1, "Bees Bees hum hum", list("abab"))], "reader", "give each word one row"),
        ([(1, "Bees make honey.", reader) for reader in "abc"], "reader", r"\[item,reader\]"),
        ([(1, "Bees hum", [1, 2])] * 2, "position", "repeats itself"),
        ([(1, "Bees do make honey.", "a"), (1, "Bees do make", "b")], "reader", "item,reader"),
        (
            [(1, "So we go up to the old mill", "a"), (1, "So go up to the old mill", "b")],
            "reader",
            "one row",
        ),
    ],
)
def test_a_text_in_pieces_or_with_readers_rows_is_refused(tmp_path, runs, name, message):
    path = write_runs(tmp_path / "words.csv", runs, name)
    with pytest.raises(DataError, match=message):
        check_word_rows(DataConfig(path=str(path), join_by=["item"]))


@pytest.mark.parametrize(
    ("runs", "name"),
    [
        ([(1, "Bees make honey.", "a"), RAIN, (1, "Bees make honey.", "b")], "reader"),
        ([(1, "Bees hum", [1, 2]), RAIN, (1, "We sang on", [1, 2, 3])], "Word_Number"),
        (
            [(1, "Bees hum", "0"), (2, "It rained.", "0"), (1, "We sang", [1, 0])],
            "seqtool_new_text",
        ),
        ([(1, "Ha ha ha ha ha ha", range(6))], "position"),
        ([(1, "Bees make honey. Bees make honey.", range(1, 7))], "zone"),
        ([(1, "He had had enough", "a")], "reader"),
    ],
)
def test_texts_that_the_input_shows_to_be_whole_are_read_as_they_are(tmp_path, caplog, runs, name):
    path = write_runs(tmp_path / "words.csv", runs, name)
    check_word_rows(DataConfig(path=str(path), join_by=["item"]))
    assert texts_of(path) == [text for _, text, _ in runs] and not caplog.messages


def test_an_accent_that_is_stored_apart_divides_no_text(tmp_path):
    path = write_runs(tmp_path / "words.csv", [("Zoë", "Bees", "a"), ("Zoe\u0308", "hum", "a")])
    assert texts_of(path) == ["Bees hum"]


def test_a_row_without_a_word_gets_a_warning(tmp_path, caplog):
    path = write_runs(tmp_path / "words.csv", [(1, "A  result", "a")])
    check_word_rows(DataConfig(path=str(path), join_by=["item"]))
    assert "1 row without a word" in caplog.text


def test_each_readers_row_gets_the_surprisal_of_its_word_in_the_text(plain, tmp_path):
    text = "He had had rain"
    expected = plain.of_text(text)
    positions = [0, 0, 0, 1, 2, 2, 3, 3]
    by_word = " ".join(text.split()[position] for position in positions)
    rows = scored(plain, write_runs(tmp_path / "words.csv", [(1, by_word, positions)], "zone"))
    assert column(rows, "word") == by_word.split() and column(rows, "position") == positions
    np.testing.assert_allclose(column(rows, "surprisal"), np.take(expected, positions), **CLOSE)

    path = write_runs(tmp_path / "readers.csv", [(1, text, "a"), (1, text, "b")], "Reader ID")
    given = "score-logprobs", f"+data={path}", f"model={plain.folder}", f"output.dir={tmp_path}/two"
    refused = " ".join(seqtool(*given, "data.join_by=item").stderr.split())
    (advice,) = shlex.split(refused.partition("If so, set ")[2].partition(". If")[0])
    assert seqtool(*given, advice, "output.table=parquet").code == 0
    surprisals = pq.read_table(tmp_path / "two/scores.parquet")["surprisal"]
    np.testing.assert_allclose(surprisals, expected * 2, **CLOSE)

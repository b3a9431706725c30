"""From users' files to items and shots, without a model."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from scripts.parity.lm_eval_tasks import FILES
from scripts.parity.sample_items import sample_rows
from seqtool.config import DataConfig, TaskConfig
from seqtool.errors import ConfigError, DataError
from seqtool.prepare.inputs import open_tasks
from seqtool.prepare.job import Job
from seqtool.runtime.world import World
from seqtool.tasks.definitions import tasks_of
from seqtool.tasks.shots import seeded_generators
from tests.cli import write_jsonl
from tests.tasks import QUIZ

USUAL = {"prompt": "Q: {{ question }}", "choices": "options", "answer": "answer"}
CLEAN = [(f"Q: {row['question']}", tuple(row["options"]), row["answer"]) for row in QUIZ]


def opened(path, limit=None, on_error="error", **keys):
    data = DataConfig(path and str(path), limit=limit, on_error=on_error)
    given = TaskConfig(**(keys if "include" in keys else USUAL | keys))
    (task,) = open_tasks(tasks_of(given, data), Job(World(), Path()))
    data = task.reader.task.data
    return task, list(task.reader.items(data))


def items(path, **keys):
    return [(item.prompt, item.choices, item.gold) for _, item in opened(path, **keys)[1]]


@pytest.fixture
def saved(tmp_path):
    return lambda rows, name="quiz": write_jsonl(tmp_path / f"{name}.jsonl", rows)


@pytest.mark.parametrize(
    "spell",
    [
        lambda row: str(row["answer"]),
        lambda row: float(row["answer"]),
        lambda row: "ABC"[row["answer"]],
        lambda row: f" ({'abc'[row['answer']]}) ",
        lambda row: row["options"][row["answer"]],
        lambda row: row["options"][row["answer"]].upper(),
    ],
)
def test_an_answer_is_an_index_a_letter_or_a_text(saved, spell):
    assert items(saved([row | {"answer": spell(row)} for row in QUIZ])) == CLEAN


@pytest.mark.parametrize(
    ("options", "answers", "readings"),
    [
        (["2", "0", "1"], ["0", "2"], {"index": [0, 2], "text": [1, 0]}),
        ([1, 2, 3], [1, 2], {"index": [1, 2], "text": [0, 1]}),
        (["B", "A"], ["A", "B"], {"letter": [0, 1], "text": [1, 0]}),
        (["x", "y", "z"], [1, 2, 3], {"number": [0, 1, 2]}),
        (["x", "y"], [2, 2], {"number": [1, 1]}),
        (["x", "y", "z"], [1, 2], {"index": [1, 2], "number": [0, 1]}),
        (["x", "y", "z"], [1] * 20, {"index": [1] * 20, "number": [0] * 20}),
    ],
)
def test_an_ambiguous_file_gets_a_message(saved, options, answers, readings):
    path = saved([{"question": "?", "options": options, "answer": each} for each in answers])
    for on_error in ("error", "skip"):
        with pytest.raises(DataError, match=r"quiz.jsonl, line \d+: .* could be") as refusal:
            items(path, on_error=on_error, limit=1)
    for reading, golds in readings.items():
        assert f"task.answer_is={reading}" in str(refusal.value)
        assert [gold for *_, gold in items(path, answer_is=reading)] == golds


def test_other_records_settle_an_ambiguous_one_whatever_the_limit(saved):
    rows = [{"question": "?", "options": ["1", "0"], "answer": "1"}]
    rows += [row | {"answer": row["options"][0]} for row in QUIZ]
    assert items(saved(rows), limit=1) == [("Q: ?", ("1", "0"), 0)]


def test_true_and_false_go_by_the_choices_text(saved):
    rows = [{"question": "?", "answer": each} for each in (True, False)]
    assert [gold for *_, gold in items(saved(rows), choices="{{ ['Yes', 'No'] }}")] == [0, 1]


def test_choices_under_keys_of_their_own(saved):
    rows = [{"question": "?", "options": {"B": "x", "A": "y", "C": None}, "answer": "A"}]
    assert items(saved(rows)) == [("Q: ?", ("x", "y"), 1)]


@pytest.mark.parametrize("lists", [json.dumps, repr, lambda each: str(np.array(each, object))])
@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_a_table_under_a_title(tmp_path, separator, lists):
    table = pd.DataFrame([row | {"options": lists(row["options"])} for row in QUIZ])
    text = table.rename(columns=str.title).to_csv(sep=separator, index=False)
    (path := tmp_path / "quiz.csv").write_text(f"My quiz\n\n{text}", encoding="utf-8-sig")
    assert items(path) == CLEAN
    assert (
        items(path, prompt="{{ options[0] }}/{{ options }}")[1][0]
        == f"blue/{lists(['blue', 'green'])}"
    )


def test_a_column_for_each_choice_and_names_with_spaces(tmp_path):
    (path := tmp_path / "quiz.csv").write_text("The question,A,B,Right\nSky?,007,NA,b\n")
    keys = {"prompt": "{{ record['The question'] }}", "answer": "right"}
    for choices in (["A", "B"], "A, B", "{{ [A, B] }}\n"):
        assert items(path, choices=choices, **keys) == [("Sky?", ("007", "NA"), 1)]
    assert items(path, prompt="The question", choices="A,B", answer="Right")[0][0] == "Sky?"


def test_a_hub_data_set_that_went_through_parquet_to_csv(tmp_path):
    for name in FILES:
        rows = sample_rows(name, 6)
        pd.DataFrame(rows).to_parquet(tmp_path / "rows.parquet")
        pd.read_parquet(tmp_path / "rows.parquet").to_csv(tmp_path / "rows.csv")
        expected = items(write_jsonl(tmp_path / "rows.jsonl", rows), include=[name])
        assert items(tmp_path / "rows.csv", include=[name]) == expected


@pytest.mark.parametrize(
    "options", [[1, "z"], ["the 'a' 'b'", 'say "no" '], ("a", "b"), np.arange(2)]
)
def test_a_list_that_is_spelled_as_text(saved, options):
    rows = [{"question": "[1, 2]", "options": str(options), "answer": "B"}]
    found = items(saved(rows), prompt="{{ question.strip() }}{{ options[1] }}")
    assert found == [(f"[1, 2]{options[1]}", tuple(map(str, options)), 1)]


@pytest.mark.parametrize("cells", [("1", "0"), ("True", "False"), ("1.0", "0.0")])
@pytest.mark.parametrize(
    "answer", ["1 if a == 1 else 0", "1 if a else 0", "a | int", "0 if a != true else 1"]
)
def test_a_template_tests_a_tables_cell_as_what_it_spells(tmp_path, cells, answer):
    (path := tmp_path / "quiz.csv").write_text("q,a\n007,{}\nb,{}\n".format(*cells))
    found = items(path, prompt="q", choices="{{ ['no', 'yes'] }}", answer=f"{{{{ {answer} }}}}")
    assert [(prompt, gold) for prompt, _, gold in found] == [("007", 1), ("b", 0)]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"prompt": "Q: {question}"}, "in two braces"),
        ({"prompt": "{{ cut[0] }}"}, "cannot be read as a list"),
        ({"prompt": "{{ nan }}"}, "NaN"),
    ],
)
def test_a_prompt_that_would_be_nonsense(saved, keys, cause):
    with pytest.raises(DataError, match=cause):
        items(saved([QUIZ[0] | {"cut": "['a' ... 'z']", "nan": float("nan")}]), **keys)


def test_a_letter_names_the_column_of_that_letter(saved):
    rows = [{"question": "?", "A": "x", "B": "y", "answer": "B"}]
    assert items(saved(rows), choices=["B", "A"]) == [("Q: ?", ("y", "x"), 0)]


def test_shots_have_their_own_reading_and_doubts_are_refused(saved, caplog):
    lettered = [row | {"answer": "ABC"[row["answer"]]} for row in QUIZ]
    shots = saved([{}, *lettered], "shots")
    task, found = opened(saved(QUIZ), on_error="skip", shots=2, shot_data=str(shots))
    assert [shot.gold for shot in task.shots.draw(*found[1], seeded_generators())] == [0, 2]
    assert "shots.jsonl, line 1" in caplog.text
    with pytest.raises(DataError, match=r"quiz.jsonl, line 1: .* a number from 1"):
        opened(saved(QUIZ[1:2]))  # Even one answer could count from 1.
    with pytest.raises(DataError, match=r"shots.jsonl, line \d: .* a number from 1"):
        counted = saved([row | {"answer": row["answer"] + 1} for row in QUIZ], "shots")
        opened(saved(QUIZ), shots=1, shot_data=str(counted))


def test_parquet_with_nested_columns(tmp_path):
    rows = [row | {"options": {"text": row["options"]}} for row in QUIZ]
    pd.DataFrame(rows).to_parquet(path := tmp_path / "quiz.parquet")
    assert items(path, choices="options.text") == CLEAN
    with pytest.raises(DataError, match=r"task.choices=options.text"):
        items(path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"answer": 7}, "the answer 7 matches none of the 3 choices"),
        ({"answer": -1}, "matches none"),
        ({"answer": "B"}, "matches none of the 3 choices as an index from 0"),
        ({"answer": None}, "has no 'answer', which task.answer names"),
        ({"question": None}, "has no 'question', which task.prompt names"),
        ({"question": " "}, "'question' is empty"),
        ({"options": ["a", " ", "c"]}, "choice 1 is empty"),
        ({"options": ["a", None, "c"]}, "choice 1 must be text, not null"),
        ({"options": ["a"]}, "two choices or more"),
        ({"options": "a|b|c"}, "'options' must be a list"),
        ({"question": "\ud800"}, "lone surrogate"),
    ],
)
def test_a_bad_record_has_its_place_and_cause(saved, change, cause):
    path = saved([*QUIZ[:2], QUIZ[2] | change, QUIZ[3]])
    with pytest.raises(DataError, match=rf"quiz.jsonl, line 3: .*{cause}.*\n.*on_error=skip"):
        items(path)
    assert items(path, on_error="skip") == [*CLEAN[:2], CLEAN[3]]


def test_a_task_that_fits_no_record_does_not_suggest_skipping(saved):
    with pytest.raises(DataError, match=r"no 'questoin'.*Did you mean 'question'\?$"):
        items(saved(QUIZ), prompt="questoin")


def test_a_records_text_is_never_a_template(saved):
    text = "{{ 7 * 7 }} {% raise %} ${oc.env:HOME} \\n"
    rows = [{"question": text, "options": [text, "['a']"], "answer": 0}]
    assert items(saved(rows), choices="{{ options }}") == [(f"Q: {text}", (text, "['a']"), 0)]


@pytest.mark.parametrize(
    "prompt", ["{{ question.__class__.__mro__ }}", "{{ options.pop() }}", "{{ question.strip }}"]
)
def test_a_template_stays_in_its_sandbox_and_prints_only_values(saved, prompt):
    with pytest.raises(DataError, match=r"line 1: task.prompt fails"):
        items(saved(QUIZ), prompt=prompt)


@pytest.mark.parametrize("order", ["fixed", "fresh"])
@pytest.mark.parametrize("apart", [False, True])
def test_an_item_is_never_its_own_shot_nor_is_a_copy(saved, order, apart):
    rows = [row | {"options": row["options"][:: (-1) ** n]} for n in range(3) for row in QUIZ]
    source = {"shot_data": str(saved(rows, "shots"))} if apart else {}
    task, found = opened(saved(rows), shots=3, shot_order=order, **source)
    draw = partial(task.shots.draw, generators=seeded_generators())
    for row, item in found:
        shots = draw(row, item)
        assert len(shots) == 3 and item.prompt not in [shot.prompt for shot in shots]


def test_fixed_shots_are_the_first_of_the_whole_file(saved):
    task, found = opened(saved(QUIZ), shots=2, limit=1)
    assert [shot.prompt for shot in task.shots.draw(*found[0], seeded_generators())] == [
        CLEAN[1][0],
        CLEAN[2][0],
    ]
    with pytest.raises(DataError, match="only 3 shots"):
        opened(saved(QUIZ), shots=4)


def test_a_yaml_finds_its_files_beside_itself_and_may_include_another(saved, tmp_path):
    saved(QUIZ)
    (tmp_path / "base.yaml").write_text(json.dumps(USUAL | {"data": "quiz.jsonl"}))
    (tmp_path / "few.yaml").write_text("include: base.yaml\nname: few\ndata: {limit: 2}")
    assert items(None, include=[str(tmp_path / "few.yaml")]) == CLEAN[:2]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("include: own.yaml", "includes itself"),
        ("promt: a", "task.promt is not a setting. Did you mean 'prompt'"),
        ("prompt: {{ a }}", "in quotes"),
        ("include: piqa\nshots: -1", "at least 0"),
        ("include: piqa\ndata: {splits: a}", "Did you mean 'split'"),
        ("include: sample-quiz\nchoices: [no, yes]", "Fixed choices are a template"),
        ("include: sample-quiz\nprompt: '{{ a'", "task.prompt is not a valid Jinja"),
        ("prompt: a\nchoices: b\nanswer: c", "needs its data"),
        ("prompt: a\nchoices: b\nprompt: c", "line 3: 'prompt' is set twice, first in line 1"),
        ("include: piqa\ndata: {limit: 1, 'limit': 2}", "line 2: 'limit' is set twice"),
    ],
)
def test_a_bad_yaml(tmp_path, text, cause):
    (path := tmp_path / "own.yaml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        items(None, include=[str(path)])

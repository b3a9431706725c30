"""Choices and answers in the layouts that published benchmarks have."""

import pytest

from seqtool.errors import DataError
from tests.cli import write_jsonl
from tests.field import INPUTS
from tests.tasks.test_items import items

SCORED = [
    ("Which is a fruit?", ("a pear", "a nail"), 0),
    ("Which can fly?", ("a crow", "a cow"), 0),
]
FEWER = [
    ("Which is a fruit?", ("nail", "pear", "rope", "sock"), 1),
    ("Is snow cold?", ("Yes", "No"), 0),
    ("What is 3 - 2?", ("0", "1", "2"), 1),
]


@pytest.fixture
def read(tmp_path):
    """Reads a file with a record for each pair of options and answer."""

    def read(*records, **keys):
        rows = [{"question": "?", "options": options, "answer": gold} for options, gold in records]
        found = items(write_jsonl(tmp_path / "quiz.jsonl", rows), **keys)
        return [(choices, gold) for _, choices, gold in found]

    return read


@pytest.mark.parametrize("answer", ["scores", "{{ 0 }}", "{{ (scores.values() | list).index(1) }}"])
def test_the_keys_of_scored_options_are_the_choices(answer):
    keys = {"prompt": "question", "choices": "scores", "answer": answer}
    assert items(INPUTS / "scored-options.jsonl", **keys) == SCORED


def test_options_that_are_scored_as_true_and_false(read):
    options = {"a nail": False, "a pear": True}
    assert read((options, options)) == [(("a nail", "a pear"), 1)]


def test_one_damaged_record_does_not_turn_scores_into_choices(read):
    good, damaged = {"a nail": 0, "a pear": 1}, {"a cow": "?", "a crow": 1}
    found = read((good, good), (damaged, damaged), (good, good), on_error="skip")
    assert found == [(("a nail", "a pear"), 1)] * 2


def test_numbers_under_letters_are_the_choices(read):
    found = read(({"A": 12, "B": 15}, "B"), ({"A": 1, "B": 0}, "A"))
    assert found == [(("12", "15"), 1), (("1", "0"), 0)]


@pytest.mark.parametrize("options", [{"A": 1, "B": 0}, {"a pear": 0.8, "a nail": 0.2}])
def test_numbers_that_may_be_scores_or_choices_are_refused(read, options):
    with pytest.raises(DataError, match=r"options.keys\(\) \| list.*options.values\(\) \| list"):
        read((options, 0), on_error="skip")
    assert read((options, 0), choices="{{ options.keys() | list }}") == [(tuple(options), 0)]


@pytest.mark.parametrize(
    "choices", [["A", "B", "C", "D"], "{{ [A, B, C, D] }}", "{{ [A, B, C, D] | select | list }}"]
)
def test_empty_last_options_are_left_out_and_zero_is_kept(choices):
    assert items(INPUTS / "fewer-options.csv", prompt="question", choices=choices) == FEWER


def test_a_prompt_can_list_the_options_that_an_item_has():
    prompt = "{% for option in [A, B, C, D] if option %}{{ option }};{% endfor %}"
    found = items(INPUTS / "fewer-options.csv", prompt=prompt, choices="A,B,C,D")
    assert [prompt for prompt, *_ in found] == ["nail;pear;rope;sock;", "Yes;No;", "0;1;2;"]


def test_a_last_column_that_no_record_has_is_a_mistake():
    with pytest.raises(DataError, match="no 'E'"):
        items(INPUTS / "fewer-options.csv", prompt="question", choices="A,B,C,E")


def test_an_answer_that_names_an_option_left_out(read):
    with pytest.raises(DataError, match="matches none of the 2 choices"):
        read((["x", "y", None], "C"))


@pytest.mark.parametrize("answer", [["B"], "['B']", ["y"]])
def test_an_answer_in_a_list(read, answer):
    assert read((["x", "y"], answer)) == [(("x", "y"), 1)]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (["A", "B"], "lists 2 values"),
        ([], "lists 0 values"),
        ([0, 1, 0], r"index\(1\)"),
        ({"x": 1, "y": 1, "z": 0}, "2 choices share the best score"),
    ],
)
def test_an_answer_that_is_not_one_choice(read, answer, cause):
    with pytest.raises(DataError, match=cause):
        read((["x", "y", "z"], answer))


def test_answers_that_are_all_one_may_count_from_one(read):
    records = [([f"right {number}", "wrong"], 1) for number in range(5)]
    with pytest.raises(DataError, match=r"task\.answer_is=number"):
        read(*records)
    assert [gold for _, gold in read(*records, answer="{{ 1 }}")] == [1] * 5

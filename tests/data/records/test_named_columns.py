"""`data.columns`: columns under other names, and inside other cells."""

import json

import pytest

from seqtool.data.cells import TableCells
from seqtool.data.columns import lookup
from tests.chat_templates import reply, user
from tests.data.tools import (
    HISTORY,
    START,
    chatml,
    encode,
    spelled,
)


def test_named_columns():
    record = {"sentence_good": "She sees herself", "Sentence_Bad": "She sees himself", "text": "x"}
    named = {"chosen": "sentence_good", "rejected": "sentence_bad"}
    expected = [("She sees", " herself"), ("She sees", " himself")]
    assert spelled(encode(record, columns=named)) == expected
    as_text = encode({"chosen": "a", "rejected": "b"}, columns={"text": "chosen"})
    assert spelled(as_text) == [(START, "a")]
    assert "Did you mean 'body'" in encode({"body": "a"}, columns={"text": "bdy"}).error
    assert "names 'mask'" in encode({"input_ids": [1, 2]}, columns={"loss_mask": "mask"}).error


def test_lookup_prefers_the_exact_name():
    assert lookup({"ID": 1, "id": 2}, "id") == 2
    assert lookup({"id": None, "Id": 0}, "id") == 0
    assert lookup({"idx": 1}, "id") is None


SIDES = {"chosen": "preferred_output", "rejected": "non_preferred_output"}


NESTED_PAIR = {
    "input": {"messages": [user("Ready?")]},
    "preferred_output": [reply("Yes.")],
    "non_preferred_output": [reply("Go away.")],
}


@pytest.mark.parametrize(
    "columns", [{}, SIDES, {**SIDES, "prompt": "input"}, {**SIDES, "messages": "input.messages"}]
)
def test_a_nested_pair_is_read_with_its_prompt(columns):
    flat = {"prompt": [user("Ready?")], "chosen": "Yes.", "rejected": "Go away."}
    expected = spelled(encode(flat, chatml), chatml)
    table = TableCells({key: json.dumps(value) for key, value in NESTED_PAIR.items()})
    for record in (NESTED_PAIR, table):
        result = encode(record, chatml, columns=columns)
        assert (result.shape, spelled(result, chatml), result.flags) == ("pair", expected, {})
    request = {**NESTED_PAIR["input"], "tools": [{"name": "f"}]}
    with_tools = encode({**NESTED_PAIR, "input": request}, chatml, columns=columns)
    assert set(with_tools.flags) == {"dropped-tools"}  # they reached this template, which has none


@pytest.mark.parametrize(
    "choices",
    [
        {"text": [" b", " c"], "label": ["A", "B"]},
        [{"Text": " b", "label": "A"}, {"Text": " c", "label": "B"}],
        '{"text": [" b", " c"]}',
    ],
)
def test_nested_names_give_a_groups_columns(choices):
    record = {"question": {"stem": "A"}, "choices": choices, "meta": {"key": {"gold": 1}}}
    named = {"prompt": "question.stem", "completions": "choices.text", "label": "meta.key.gold"}
    result = encode(record, columns=named)
    assert (spelled(result), result.label, result.flags) == ([("A", " b"), ("A", " c")], 1, {})


@pytest.mark.parametrize(
    "record",
    [
        {"text": "Hi"},
        {"prompt": "A", "completion": " b"},
        {"prompt": "A", "chosen": " b", "rejected": " c"},
        {"messages": HISTORY[:2], "system": "Be brief", "tools": [{"name": "f"}]},
        {"input_ids": [5, 6, 7], "loss_mask": [0, 0, 1]},
    ],
)
def test_nested_names_work_in_every_column_key(record):
    nested = encode({"labels": [record]}, chatml, columns={k: f"labels.0.{k}" for k in record})
    flat = encode(record, chatml)
    assert (spelled(nested, chatml), nested.flags) == (spelled(flat, chatml), flat.flags)


def test_a_nested_name_that_is_missing_or_null():
    named = {"text": "doc.bdy"}
    assert "Did you mean 'doc.body'" in encode({"doc": {"body": "a"}}, columns=named).error
    assert "null under 'doc.bdy'" in encode({"doc": {"bdy": None}}, columns=named).error


def test_lookup_reaches_inside_cells():
    fields = {"a.b": 1, "a": {"b": 2, "C": {"d.e": 0}}, "list": [{"x": 3}, {"x": 4}], "s": "text"}
    found = {"a.b": 1, "A.c.d.e": 0, "list.x": [3, 4], "list.1.x": 4}
    assert {name: lookup(fields, name) for name in found} == found
    assert [lookup(fields, name) for name in ("a.z", "list.2", "list.y", "s.0")] == [None] * 4


def test_a_named_list_of_strings_is_a_dialogue():
    result = encode({"dialog": ["Hi", "Hello"]}, chatml, columns={"messages": "dialog"})
    assert spelled(result, chatml) == spelled(encode({"messages": HISTORY[:2]}, chatml), chatml)


def test_a_named_mask_picks_a_chats_replies():
    def masked(mask):
        record = {"messages": [*HISTORY, reply("Blue")], "keep": mask}
        return encode(record, chatml, columns={"loss_mask": "keep"})

    for result in (masked([0, 0, 0, 1]), masked([False, True])):
        assert (spelled(result, chatml)[0][1], result.flags) == ("Blue<|im_end|>", {})
    assert "3 entries for 4 messages" in masked([0, 1, 1]).error

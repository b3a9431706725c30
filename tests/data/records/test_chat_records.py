"""Records that hold messages, from each shape to the turns that are scored."""

import json

import pytest

from seqtool.config import DataConfig
from seqtool.data.cells import TableCells
from seqtool.data.readers import read_rows
from seqtool.data.records.shapes import RecordReader
from tests.chat_templates import reply, user
from tests.data.tools import (
    HISTORY,
    chatml,
    encode,
    encoder,
    rows,
    spelled,
)

SHAREGPT = [
    {"from": "human" if m["role"] == "user" else "gpt", "value": m["content"]} for m in HISTORY
]
WHOLE = {"chosen": [*HISTORY, reply("Blue")], "rejected": [*HISTORY, reply("Red")]}


@pytest.mark.parametrize(
    "record",
    [
        WHOLE,
        {"prompt": "Sky?", **WHOLE},
        {"prompt": HISTORY, **WHOLE},
        {"prompt": HISTORY, "chosen": [reply("Blue")], "rejected": [reply("Red")]},
        {"prompt": HISTORY, "chosen": "Blue", "rejected": reply("Red")},
        {"prompt": HISTORY, "completions": ["Blue", [reply("Red")]]},
        {"prompt": "Sky?", "completions": list(WHOLE.values())},
        {
            "conversations": SHAREGPT,
            "chosen": {"from": "gpt", "value": "Blue"},
            "rejected": {"from": "gpt", "value": "Red"},
        },
    ],
)
@pytest.mark.parametrize("from_csv", [False, True])
def test_only_the_turns_after_a_prompt_of_messages_are_scored(record, from_csv):
    if from_csv:
        record = TableCells({k: v if type(v) is str else json.dumps(v) for k, v in record.items()})
    result = encode(record, chatml)
    assert [side for _, side in spelled(result, chatml)] == ["Blue<|im_end|>", "Red<|im_end|>"]
    renders = [chatml().apply_chat_template(side)["input_ids"] for side in WHOLE.values()]
    assert [example.tokens.tolist() for example in result.examples()] == renders
    assert [(part.num_bytes, part.num_words) for part in result.parts] == [(4, 1), (3, 1)]


def test_the_format_and_not_the_name_says_whether_a_cell_holds_messages(tmp_path):
    cell = json.dumps([reply("a")])
    (tmp_path / "a.tab").write_text(f"prompt\tcompletion\nQ\t{cell}\n")
    (tmp_path / "b.csv.jsonl").write_text(json.dumps({"prompt": "Q\n", "completion": cell}))
    results = encoder(chatml).encode(list(read_rows(DataConfig(path=str(tmp_path)))))
    assert [spelled(result, chatml)[0][1] for result in results] == ["a<|im_end|>", cell]


@pytest.mark.parametrize("cell", [str([reply("a")]), json.dumps([reply("a")])[:-3]])
def test_messages_that_pandas_printed_or_a_spreadsheet_cut_are_not_scored_as_text(cell):
    assert "not valid JSON" in encode(TableCells(prompt="Q", completion=cell), chatml).error


def test_flags_of_message_pairs():
    def flags(chosen, rejected):
        record = {"chosen": [user("a"), reply(chosen)], "rejected": [user("a"), reply(rejected)]}
        return set(encode(record, chatml).flags)

    assert flags("b", "b") == {"identical-pair"}
    assert flags("b", "") == {"empty-side"}
    assert "'prompt' is not among" in encode({"prompt": "Sea?", **WHOLE}, chatml).error


def test_chats_score_every_reply():
    result = encode({"Conversations": SHAREGPT[:2] * 2, "system": "Be brief"}, chatml)
    ((context, targets),) = spelled(result, chatml)
    assert (result.shape, targets) == ("chat", "Hello<|im_end|>" * 2)
    assert "Be brief" in context
    assert "no-targets" in encode({"messages": [user("a")]}, chatml).flags


def test_a_completion_beside_unanswered_messages_needs_a_choice():
    record = {"messages": HISTORY, "completion": "Blue"}
    assert "data.columns.prompt=messages" in encode(record, chatml).error
    for key, expected in (("prompt", "Blue"), ("messages", "Hello")):
        result = encode(record, chatml, columns={key: "messages"})
        assert spelled(result, chatml)[0][1] == expected + "<|im_end|>"


def test_harmony_text_is_a_chat():
    text = (
        "<|start|>user<|message|>Hi<|end|><|start|>assistant<|channel|>final<|message|>Yes<|end|>"
    )
    result = encode({"text": text}, chatml, format="harmony")
    assert (result.shape, spelled(result, chatml)[0][1]) == ("chat", "Yes<|im_end|>")
    assert result.parts[0].channels == ["final", "final"]


def test_many_chats_keep_their_order_around_bad_ones():
    bad = {3, *range(128, 256), 299}  # one whole slice of them, too
    records = [{"messages": [] if i in bad else [user("Q"), reply(str(i))]} for i in range(300)]
    for index, result in enumerate(encoder(chatml).encode(rows(records))):
        expected = "the chat has no messages" if index in bad else f"{index}<|im_end|>"
        assert (result.error or spelled(result, chatml)[0][1]) == expected


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        ({"enable_thinking": False}, {"enable_thinking": False}),
        ('{"enable_thinking": false}', {"enable_thinking": False}),
        ({"enable_thinking": None, "effort": "low"}, {"effort": "low"}),
        ({}, None),
        ("", None),
    ],
)
@pytest.mark.parametrize("record", [{"messages": HISTORY[:2]}, WHOLE])
def test_a_rows_template_arguments_are_passed_on(record, given, passed):
    (row,) = rows([{**record, "chat_template_kwargs": given}])
    sides = RecordReader(DataConfig()).read(row).sides
    assert [side.template_args for side in sides] == [passed] * len(record)


def test_template_arguments_are_an_object():
    record = {"messages": HISTORY[:2], "chat_template_kwargs": [1]}
    assert "'chat_template_kwargs' must be an object" in encode(record, chatml).error


@pytest.mark.parametrize("cell", [str(reply("a")), str({"name": "n", "from": "gpt", "value": "a"})])
def test_a_message_written_as_a_python_dict_is_flagged(cell):
    for record in (
        TableCells(prompt="Q\n", completion=cell),
        TableCells(prompt=cell, completion=" A"),
        TableCells(prompt=json.dumps([user("Q")]), completion=cell),
        TableCells(chosen=cell, rejected=cell.replace("'a'", "'b'")),
        TableCells(instruction="Q", output=cell),
        TableCells(text=f"[{cell}]"),
        {"prompt": "Q\n", "completions": ["A", cell]},
    ):
        assert "literal-messages" in encode(record, chatml).flags


@pytest.mark.parametrize("cell", ['{"from": "Oslo", "to": "Rome"}', "{'role': 'cook'}"])
def test_other_objects_are_plain_text(cell):
    result = encode(TableCells(prompt="Q\n", completion=cell))
    assert (spelled(result), result.flags) == ([("Q\n", cell)], {})

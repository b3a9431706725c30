import json

import pytest

from seqtool.audit.rules import RuleSet, record_faults
from seqtool.config import CheckConfig, Columns
from seqtool.data.cells import TableCells
from seqtool.data.records.unread import column_use
from seqtool.types import NotRead
from tests.data.tools import chatml, encode

TURNS = [{"role": role, "content": "Hi"} for role in ("user", "assistant") * 2]
CHAT = {"messages": TURNS}
IDS = {"input_ids": [5, 6, 7, 8]}
PLAIN = {"prompt": "One two", "completion": " three four five"}
GROUP = {"prompt": "One", "completions": [" two", " six"]}
METADATA = {
    "source": "web",
    "lang": "en",
    "score": 0.5,
    "weight": 2,
    "note": "[draft]",
    "empty": [],
    "tags": ["a", "b", "c", "d"],
    "meta": {"year": 2020, "authors": ["A", "B"]},
    "embedding": [0.1] * 64,
    "ratings": [5],
    "masked_text": NotRead.CELL,
}


@pytest.mark.parametrize(
    ("record", "name", "cell"),
    [
        (IDS, "keep", [0, 0, 1, 1]),
        (IDS, "mask", [True, True, False, False]),
        (IDS, "loss_spans", [[2, 4]]),
        (IDS, "extra", {"keep": [0, 0, 1, 1]}),
        ({**IDS, "attention_mask": [0, 1, 1, 1]}, "keep", [0, 0, 1, 1]),
        ({**IDS, "loss_mask": [0, 1, 1, 1]}, "completion_mask", [0, 0, 1, 1]),
        ({**IDS, "action_mask": [1, 1]}, "seq_lengths", [1, 1, 2]),
        ({"prompt_ids": [5], "completion_ids": [6, 7]}, "labels", [-100, -100, 7]),
        ({"prompt_ids": [5], "completion_ids": [[6, 7], [8]]}, "keep", [[0, 1], [1]]),
        (CHAT, "keep", [0, 0, 0, 1]),
        (CHAT, "keep", "[False, True]"),
        (CHAT, "loss_mask", [0, 0, 0, 1]),
        (CHAT, "label", [False, True]),
        (CHAT, "notes", [{"good": False}, {"good": True}]),
        ({"messages": TURNS[:2]}, "turn_weights", [0]),
        ({"text": "One two three"}, "keep", [0, 1, 1]),
        ({"text": "One two three"}, "loss_mask", [0, 1]),
        (PLAIN, "keep", [0, 0, 0, 1, 1]),
        (GROUP, "labels", [True, False]),
    ],
)
def test_an_unread_list_that_lines_up_is_flagged(record, name, cell):
    result = encode({**record, name: cell}, chatml)
    assert list(result.flags) == ["unread-column"]
    assert f"'{name}" in result.flags["unread-column"]


@pytest.mark.parametrize(
    ("record", "name", "cell", "flagged"),
    [
        (CHAT, "train", False, True),
        (CHAT, "Train", "FALSE", True),
        (CHAT, "train", True, False),
        (CHAT, "weight", 0, True),
        (PLAIN, "loss_weight", 0.5, True),
        (PLAIN, "loss_weight", 1.0, False),
        (PLAIN, "train", "the 9:15", False),
        (IDS, "prompt_length", 3, True),
        ({**IDS, "loss_mask": [0, 0, 0, 1]}, "prompt_length", 3, False),
        (PLAIN, "prompt_length", 3, False),
        (IDS, "doc_starts", [0, 2], True),
    ],
)
def test_a_value_that_would_steer_the_loss_is_flagged(record, name, cell, flagged):
    assert list(encode({**record, name: cell}, chatml).flags) == ["unread-column"] * flagged


def test_so_is_one_inside_a_side_or_beside_a_nested_column():
    side = {**IDS, "keep": [0, 0, 1, 1]}
    pair = encode({"chosen": side, "rejected": {"input_ids": [5, 6]}})
    assert "'chosen.keep'" in pair.flags["unread-column"]
    nested = encode({"row": side}, columns={"input_ids": "row.input_ids"})
    assert "'row.keep'" in nested.flags["unread-column"]


@pytest.mark.parametrize(
    "record",
    [
        {"text": "One two three four"},
        PLAIN,
        CHAT,
        {**GROUP, "rewards": [1, 0]},
        {**IDS, "attention_mask": [1] * 4, "token_type_ids": [0] * 4, "tokens": list("aabb")},
        {"prompt_ids": [5], "completion_ids": [[6, 7], [8, 9]], "rewards": [1, 0]},
    ],
)
def test_metadata_raises_no_alarm(record):
    assert encode({**record, **METADATA}, chatml).flags == {}


def test_a_context_that_the_model_never_sees_is_flagged():
    def flags(record, **columns):
        return list(encode(record, chatml, columns=columns).flags)

    dolly = {"instruction": "Who?\n", "context": "The baker left.", "response": "He."}
    sides = {"question": "Who?", "a": "He did", "b": "She did"}
    assert flags(dolly, prompt="instruction", completion="response") == ["dropped-content"]
    assert flags({**dolly, "context": ["The baker left."]}) == ["dropped-content"]
    assert flags(sides, chosen="a", rejected="b") == ["dropped-content"]
    assert flags({**PLAIN, "input": "zero"}) == ["dropped-content"]
    assert flags({**CHAT, "history": [["Yo", "Hey"]]}) == ["dropped-content"]
    assert flags({**PLAIN, "context": "One", "input": ""}) == flags({**CHAT, "input": "Hi"}) == []


def test_an_unread_column_does_not_make_an_empty_side_an_error():
    pair = {"prompt": "Q", "chosen": "", "rejected": " a", "weights": [1]}
    assert record_faults(encode(pair, purpose="eval")).keys() == {"empty-side", "unread-column"}


@pytest.mark.parametrize(
    ("read", "unread"),
    [
        ({"Text": "a", "id": 1}, {"label": 0, "system": "s", "blob": NotRead.CELL}),
        ({**PLAIN, "label": True}, {"system": "s", "loss_mask": [1], "context": "c"}),
        ({"prompt": [5], "completion": [6], "loss_mask": [1]}, {"tools": [], "labels": [6]}),
        ({"prompt": TURNS[:1], "completion": "a", "system": "s"}, {"loss_mask": [1]}),
        ({"instruction": "a", "context": "b", "response": "c"}, {"category": "qa"}),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, {"label": 1, "instruction": "d"}),
        ({"chosen": IDS, "rejected": IDS}, {"loss_mask": [1]}),
        ({**CHAT, "tools": [], "chat_template_kwargs": {}}, {"loss_mask": [1], "prompt": "a"}),
        ({**IDS, "labels": [], "seq_lengths": []}, {"prompt_mask": [], "action_log_probs": []}),
        ({**IDS, "action_mask": [1], "action_log_probs": [0]}, {"seq_lengths": [4]}),
        ({}, {"sentence": "a"}),
    ],
)
def test_column_use_goes_by_the_rows_shape(read, unread):
    used, unused = column_use({**unread, **read, "absent": None}, Columns())
    assert ({*used}, {*unused}) == ({*read}, {*unread})


def test_column_use_of_named_nested_and_json_cells():
    fields = {"n": 1, "question": "Q", "choices": {"text": ["a"], "label": ["A"]}}
    named = Columns(prompt="question", completions="choices.text", id="n")
    assert column_use(fields, named) == (("question", "choices.text", "n"), ("choices.label",))
    table = TableCells(prompt=json.dumps(TURNS[:1]), completion="a", system="s")
    assert column_use(table, Columns())[1] == ()
    assert column_use(dict(table), Columns())[1] == ("system",)


@pytest.mark.parametrize(
    ("cells", "path", "listed"),
    [
        ({"Advantages": [0.5, 1, 2, 3]}, "advantages", "Advantages"),
        ({"sample_weight": 0.5}, "SAMPLE_WEIGHT", "sample_weight"),
        ({"rl": {"values": [0.5, 1, 2, 3]}}, "rl.values", "rl.values"),
        ({"rl": {"values": [0.5, 1, 2, 3]}}, "rl", "rl"),
        ({"steps": [{"gain": 1}] * 4}, "steps.gain", "steps.gain"),
    ],
)
def test_a_column_that_the_objective_reads_is_not_unread(cells, path, listed):
    row = {"input_ids": [5, 6, 7, 8], **cells}
    rules = {"unread-column", "extra-column"}
    assert rules & encode(row, purpose="train").flags.keys()
    assert not rules & encode(row, purpose="train", also_read=[path]).flags.keys()
    assert column_use(row, Columns(), [path, "absent"]) == (("input_ids", listed), ())


def test_the_neighbour_of_such_a_column_is_still_flagged():
    row = {"input_ids": [5, 6, 7, 8], "rl": {"values": [1, 2, 3, 4], "keep": [0, 1, 1, 1]}}
    assert "'rl.keep'" in encode(row, also_read=["rl.values"]).flags["unread-column"]


@pytest.mark.parametrize(
    ("record", "name", "cell"),
    [
        (IDS, "advantages", [None, 0.5, 0.5]),
        (IDS, "token_rewards", [0, 0, 0, 1]),
        (IDS, "roles", ["user", "user", "bot", "bot"]),
        ({**IDS, "action_mask": [1, 1]}, "values", [0.1, 0.2]),
    ],
)
def test_a_list_that_only_measures_the_tokens_does_not_stop_training(record, name, cell):
    result = encode({**record, name: cell}, chatml, "train")
    assert f"'{name}" in result.flags["extra-column"]
    assert RuleSet(CheckConfig()).stops(result) == []


@pytest.mark.parametrize(
    ("record", "cells", "stops"),
    [
        (IDS, {"observation_mask": [0, 0, 1, 1]}, True),
        (IDS, {"prompt_len": 2}, True),
        (PLAIN, {"correct": False}, True),
        (PLAIN, {"correct": True}, False),
        (PLAIN, {"label": 0}, True),
        (PLAIN, {"skip": "yes"}, True),
        (PLAIN, {"context": "A text that the prompt lacks."}, True),
        (CHAT, {"is_valid": 0}, True),
        (CHAT, METADATA, False),
        ({"text": "One two"}, {"label": 0, "correct": False}, False),
    ],
)
def test_a_mask_a_bound_or_a_verdict_stops_training(record, cells, stops):
    result = encode(record | cells, chatml, "train")
    assert bool(RuleSet(CheckConfig()).stops(result)) == stops
    assert RuleSet(CheckConfig(ignore=["unread-column"])).stops(result) == []


def test_a_verdict_that_is_mapped_leaves_its_row_out():
    result = encode(PLAIN | {"correct": 0}, chatml, "train", columns={"label": "correct"})
    assert list(result.flags) == ["undesirable"] and not result.parts[0].num_targets


def test_beside_rewards_a_grade_is_metadata():
    row, reads = PLAIN | {"correct": False, "reward": 0}, ["reward", "action_log_probs"]
    assert encode(row, chatml, "train", also_read=reads).flags == {}


@pytest.mark.parametrize("key", ["tool_mask", "env_mask"])
@pytest.mark.parametrize(
    ("record", "mask"),
    [
        ({"prompt_ids": [5], "completion_ids": [6, 7, 8]}, [1, 0, 1]),
        ({**IDS, "labels": [-100, 6, 7, 8]}, [1, 1, 0, 1]),
        ({**IDS, "action_mask": [1, 1, 1]}, [1, 0, 1]),
    ],
)
def test_a_tools_mask_is_read_in_every_kind_of_token_row(record, mask, key):
    result = encode(record | {key: mask})
    assert result.parts[0].target_ids().tolist() == [6, 8] and not result.flags


@pytest.mark.parametrize(
    "record",
    [
        {"messages": TURNS[:2], "correctness_math_verify": [True, False]},
        {**PLAIN, "in_gsm8k_train": False},
        {**PLAIN, "supporting_facts": {"sent_id": [0, 1, 0]}},
        {**PLAIN, "context": "One\ntwo"},
        {"text": "One two three", "labels": [0, 1, 0]},
        {"text": '{"from": "0xab", "to": "0xcd", "value": 3}'},
        {"prompt": "As JSON:", "completion": ' {"role": "engineer", "content": "bridges"}'},
    ],
)
def test_the_cells_of_public_data_sets_do_not_stop_training(record):
    result = encode(record, chatml, "train")
    assert result.error is None and RuleSet(CheckConfig()).stops(result) == []

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqtool.config import Columns
from seqtool.data.records.unread import column_use
from seqtool.types import Row
from tests.chat_templates import reply, user
from tests.data.tools import (
    START,
    chatml,
    encode,
    encoder,
    rows,
    spelled,
)


@pytest.mark.parametrize(
    ("record", "shape", "expected"),
    [
        ({"text": "Hi there", "url": "x"}, "text", [(START, "Hi there")]),
        ({" TEXT": "Hi", "prompt": None, "messages": None}, "text", [(START, "Hi")]),
        ({"Prompt": "1 +", "COMPLETION": " 1"}, "completion", [("1 +", " 1")]),
        ({"instruction": "Add", "input": "", "output": "2"}, "completion", [("Add\n\n", "2")]),
        (
            {"instruction": "Add", "input": "1 1", "output": "2"},
            "completion",
            [("Add\n\n1 1\n\n", "2")],
        ),
        ({"prompt": "A", "completions": [" b", " c"]}, "group", [("A", " b"), ("A", " c")]),
        ({"prompt": "A", "completions": '[" b"]'}, "group", [("A", " b")]),
        ({"prompt": "A", "chosen": " b", "rejected": " c"}, "pair", [("A", " b"), ("A", " c")]),
        ({"chosen": "A blue", "rejected": "A black"}, "pair", [("A", " blue"), ("A", " black")]),
    ],
)
def test_shapes(record, shape, expected):
    result = encode(record)
    assert (result.shape, spelled(result), result.flags) == (shape, expected, {})


@pytest.mark.parametrize(("label", "expected"), [(1, 1), ("0", 0), (1.0, 1), ("", None)])
def test_label(label, expected):
    assert encode({"prompt": "A", "completions": [" b", " c"], "label": label}).label == expected


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"txt": "a"}, "Did you mean 'text'"),
        ({}, "no keys"),
        ({"prompt": "a", "response": "b"}, "data.columns.completion=response"),
        ({"text": None}, "null under 'text'"),
        ({"text": 7}, "'text' must be text, not a number"),
        ({"Text": "a", "TEXT": "b"}, "could each be 'text'"),
        ({"text": "a\ud800"}, "lone surrogate (U+D800) at character 1"),
        ({"prompt": "\udc00", "completion": "a"}, "lone surrogate"),
        ({"prompt": "a", "completions": ["b", "\udc00"]}, "'completions[1]' has a lone"),
        ({"messages": {"role": "user"}}, "'messages' must be a list"),
        ({"prompt": "a", "completions": []}, "'completions' is empty"),
        ({"prompt": "a", "completions": "b"}, "not JSON"),
        ({"prompt": "a", "completions": ["b", None]}, "must be text, not null"),
        ({"prompt": "a", "completions": ["b"], "label": 1}, "from 0 to 0"),
        ({"prompt": "a", "completions": ["b", "c"], "label": -1}, "from 0 to 1"),
        ({"prompt": "a", "completions": ["b", "c"], "label": True}, "from 0 to 1"),
        ({"prompt": "a", "completion": "b", "images": ["x.png"]}, "images need"),
        ({"question": "a", "chosen": "b", "rejected": "c"}, "data.columns.prompt=question"),
        ({"instruction": "a", "output": "b", "history": [["c", "d"]]}, "'history'"),
    ],
)
def test_a_bad_record_names_its_cause_and_spares_its_neighbours(record, cause):
    before, bad, after = encoder().encode(rows([{"text": "a"}, record, {"text": "b"}]))
    assert cause in bad.error
    assert bad.parts == []
    assert spelled(before) + spelled(after) == [(START, "a"), (START, "b")]


def test_a_row_that_could_not_be_read_keeps_its_error():
    assert encoder().encode([Row(0, "x", {}, "not valid JSON")])[0].error == "not valid JSON"


@pytest.mark.parametrize(
    ("record", "shapes"),
    [
        ({"Text": "a", "prompt": "b", "completion": " c"}, ["text", "completion"]),
        ({"text": "a", "instruction": "b", "input": "c", "output": "d"}, ["text", "completion"]),
        ({"text": "a", "input_ids": [1, 2]}, ["text", "tokens"]),
        ({"text": "a", "tokens": [1, 2], "masks": [0, 1]}, ["text", "tokens"]),
        ({"prompt": "a", "completion": " b", "completions": [" c"]}, ["completion", "group"]),
        (
            {"prompt": "a", "completion": " b", "prompt_ids": "[1]", "completion_ids": "[2]"},
            ["completion", "tokens"],
        ),
        ({"text": "a", "conversations": [user("a"), reply("b")]}, ["text", "chat"]),
        (
            {"prompt": "a", "chosen": "b", "rejected": "c", "messages": [user("a"), reply("b")]},
            ["pair", "chat"],
        ),
    ],
)
def test_each_fix_for_an_ambiguous_record_works(record, shapes):
    fixes = encode(record, chatml).error.partition("Choose with ")[2].split(" or ")
    choices = [dict(re.findall(r"data\.columns\.(\w+)=(\w+)", fix)) for fix in fixes]
    results = [encode(record, chatml, columns=columns) for columns in choices]
    assert [(result.shape, result.error) for result in results] == [(s, None) for s in shapes]


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt", "flags"),
    [
        ("The sky", "The sky is blue", "The sky", {"empty-side"}),
        ("Paris ", "London", START, set()),
        ("The cat", "The cats", "The", set()),
        ("It is so", "It is so", "It is", {"identical-pair"}),
        ("Q\n\nAssistant: I do", "Q\n\nAssistant: I don't", "Q\n\nAssistant:", set()),
        ("Q\n\nAssistant: ", "Q\n\nAssistant: No", "Q\n\nAssistant:", {"empty-side"}),
    ],
)
def test_implicit_prompts(chosen, rejected, prompt, flags):
    result = encode({"chosen": chosen, "rejected": rejected})
    assert [context for context, _ in spelled(result)] == [prompt, prompt]
    assert set(result.flags) == flags


fragments = st.lists(st.sampled_from(["a", "b", " ", "\n", "é", "\n\nAssistant:"]), max_size=6)


@given(fragments, fragments, fragments)
def test_prompt_and_side_rebuild_each_text(common, one, other):
    texts = ["".join(common + one), "".join(common + other)]
    result = encode({"chosen": texts[0], "rejected": texts[1]})
    assert ["".join(side).removeprefix(START) for side in spelled(result)] == texts


def test_purposes():
    pair = {"prompt": "A", "chosen": " b", "rejected": " c"}
    assert spelled(encode(pair, purpose="eval")) == [("A", " b")]
    assert spelled(encode(pair, purpose="train")) == [("A", " b" + START), ("A", " c" + START)]


json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 2**64)
    | st.floats()
    | st.text("a [1]\ud800", max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "tokens", "masks"]), inner)
    ),
    max_leaves=5,
)


@pytest.mark.parametrize(
    "keys",
    [
        "prompt completion images",
        "prompt completions label",
        "prompt chosen rejected",
        "messages system tools",
        "instruction input output",
        "input_ids labels attention_mask",
        "input_ids action_mask action_log_probs",
        "prompt_ids completion_ids",
        "input_ids position_ids attention_mask",
        "input_ids seq_lengths cu_seqlens segment_ids",
        "input_ids action_mask loss_mask",
        "prompt completion label kto_tag context weights",
        "messages chat_template_kwargs history scores",
        "input preferred_output non_preferred_output",
        "question answer choices dialog ids",
    ],
)
@given(data=st.data())
def test_no_value_raises(keys, data):
    records = [{key: data.draw(json_values) for key in keys.split()} for _ in range(2)]
    for result in encoder(chatml).encode(rows(records)):
        assert bool(result.error) != bool(result.parts)
        read, unread = column_use(result.row.fields, Columns())
        assert not {*read} & {*unread}


def test_what_a_record_has_no_place_for_is_never_passed_over():
    pair = {"prompt": "Q:", "chosen": " a", "rejected": " b"}
    assert set(encode({**pair, "system": "Be terse."}).flags) == {"dropped-content"}
    assert set(encode({**pair, "tools": [{"name": "f"}]}).flags) == {"dropped-tools"}
    assert set(encode({**pair, "history": [["Hi", "Yo"]]}).flags) == {"dropped-content"}
    assert encode({**pair, "system": "", "tools": "[]", "history": []}).flags == {}
    assert encode({"system": "Be terse.", "instruction": "Q", "output": "A"}).flags == {}
    chat = {"messages": [user("Q"), reply("A")]}
    assert set(encode({**chat, "functions": [{"name": "f"}]}, chatml).flags) == {"dropped-tools"}
    assert "has images" in encode({**chat, "image": "a.png"}, chatml).error
    assert encode({**chat, "image": "a.png"}, chatml, columns={"images": "none"}).error is None


def test_region_captions_point_to_their_collator():
    assert "collator=regions" in encode({"image": "a.png", "regions": []}).error


@pytest.mark.parametrize("columns", [{}, {"completion": "response"}])
@pytest.mark.parametrize("who", ["baker", "pilot"])
def test_dollys_context_is_part_of_the_prompt(columns, who):
    context = f"The {who} left a note."
    record = {"instruction": "Who left the note?", "context": context, "response": "The baker."}
    result = encode(record, columns=columns)
    assert spelled(result) == [(f"Who left the note?\n\n{context}\n\n", "The baker.")]
    assert result.flags == {}
    assert spelled(encode({**record, "context": ""})) == [("Who left the note?\n\n", "The baker.")]


def test_dollys_names_do_not_compete_with_a_standard_shape():
    record = {"instruction": "Q", "response": "A"}
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    assert encode({**record, "text": "Q A"}).shape == "text"
    assert encode({**record, "conversations": turns}, chatml).shape == "chat"
    assert spelled(encode({**record, "output": "B"})) == [("Q\n\n", "B")]

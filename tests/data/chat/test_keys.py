"""Other trainers' spellings on messages, parts and calls, and keys that nothing reads."""

import pyarrow as pa
import pytest

from seqtool.data.chat import Conversation, read_messages
from seqtool.errors import BadRecord
from tests.chat_templates import call, encode, reply, result, scored, stock, user

FOUR = "Four.<|im_end|>"
RING = '{"name": "ring", "arguments": {"times": 3}}'
BLOCKS = [
    user("Ring thrice."),
    reply([{"type": "tool_use", "id": "t1", "name": "ring", "input": {"times": 3}}]),
    user([{"type": "tool_result", "tool_use_id": "t1", "content": "rang"}]),
    reply("Done."),
]


def retry(**keys):
    return [user("Two and two?"), reply("Nine.", **keys), user("Try again."), reply("Four.")]


def through_arrow(messages):
    return pa.array([messages]).to_pylist()[0]


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        ("train", False, True),
        ("training", False, True),
        ("trainable", False, True),
        ("loss", False, True),
        ("loss_weight", 0.0, 1.0),
        ("loss_scale", 0, 1),
        ("weight", 0, 1),
        ("loss_mask", 0, 1),
        ("step_loss_mask", 0, 1),
        ("masked", True, False),
    ],
)
def test_turn_flags(key, off, on):
    for messages in (retry(**{key: off}), through_arrow(retry(**{key: off}))):
        chat = encode("chatml", messages)
        assert (scored(chat), chat.flags) == ([FOUR], {})
    chat = encode("chatml", retry(**{key: on}))
    assert (scored(chat), chat.flags) == (["Nine.<|im_end|>", FOUR], {})


@pytest.mark.parametrize(
    ("messages", "detail"),
    [
        (retry(weight=0.5), "a weight of 0.5, but only training weighs"),
        (retry(loss_scale=2), "a weight of 2, but only training weighs"),
        (retry(loss=2.5), "loss=2.5"),
        (retry(loss_weight=2, loss_scale=3), "loss_weight and loss_scale differ"),
        (retry(loss_mask=[0, 1]), "'loss_mask'"),
        (retry(learn=False), "'learn' of a message"),
        (retry(train_detail=[{"begin_offset": 0, "train": False}]), "'train_detail'"),
        (retry(value="Ten."), "'value' of a message"),
        ([{**user("a"), "train": True}, reply("b")], "a user message has train=True"),
        ([user("a"), reply([{"type": "text", "text": "b", "train": False}])], "a content part"),
        ([user("a"), reply("", tool_calls=[{"name": "f", "kwargs": {"n": 1}}])], "'kwargs'"),
        ([user("a"), reply("", tool_calls=[{"function": {"name": "f", "with": 1}}])], "'with'"),
        ([user("a"), reply("", tool_calls=[call("f", {"n": 1}, args={"n": 2})])], "'args'"),
        ([user("a"), reply("<|channel|>final<|message|>b", learn=False)], "'learn'"),
    ],
)
def test_what_is_not_read_is_flagged(messages, detail):
    assert detail in encode("chatml", messages).flags["unknown-key"]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"weight": 1e39}, "beyond float32"),
        ({"weight": 10**400}, "beyond float32"),
        ({"weight": 1e-60}, "beyond float32"),
        ({"weight": float("inf")}, "weight must be a finite number from 0"),
        ({"train": "false"}, "train must be 0 or 1"),
        ({"loss_weight": -1}, "loss_weight must be a finite number from 0"),
        ({"loss_weight": float("nan")}, "loss_weight must be a finite number from 0"),
        ({"train": False, "weight": 1}, "disagree"),
    ],
)
def test_a_weight_without_a_meaning_is_refused(keys, cause):
    with pytest.raises(BadRecord, match=f"message 1: .*{cause}"):
        read_messages(retry(**keys))


def test_metadata_raises_no_alarm():
    keys = {"id": 7, "turn_id": "a", "timestamp": 1.5, "created_at": "today", "lang": "en"}
    keys |= {"name": "Ann", "refusal": None, "additional_kwargs": {}, "source": "web"}
    assert encode("chatml", through_arrow(retry(**keys))).flags == {}


def test_a_key_that_the_template_reads_raises_no_alarm():
    template = "{{ '' if messages[1].calm else '!' }}{# mood #}" + stock("chatml")
    assert encode(template, retry(calm=True)).flags == {}
    assert encode(template, retry(calm=False)).flags == {}
    assert list(encode(template, retry(mood="calm")).flags) == ["unknown-key"]


@pytest.mark.parametrize("key", ["args", "input", "parameters", "arguments"])
def test_call_args(key):
    calls = [{"name": "ring", key: {"times": 3}, "id": "c1", "type": "tool_call"}]
    chat = encode("qwen3", [user("Ring thrice."), reply("", tool_calls=calls)])
    assert f"<tool_call>\n{RING}\n</tool_call>" in scored(chat)[0]
    assert chat.flags == {}


def test_parts_with_value():
    messages = [
        {**user([{"type": "text", "value": "Ready?"}]), "loss_weight": 0.0},
        reply([{"type": "text", "value": "Yes."}], loss_weight=1.0),
    ]
    assert read_messages(messages) == [user("Ready?"), reply("Yes.")]
    parts = [{"type": "reasoning", "value": "Hm"}, {"type": "tool_call", "value": RING}]
    assert read_messages([reply(parts)]) == [
        reply("", reasoning_content="Hm", tool_calls=[call("ring", {"times": 3})])
    ]


def test_tool_use_blocks():
    assert read_messages(BLOCKS) == [
        user("Ring thrice."),
        reply("", tool_calls=[call("ring", {"times": 3}, id="t1")]),
        result("rang", tool_call_id="t1"),
        reply("Done."),
    ]
    chat = encode("qwen3", BLOCKS)
    assert scored(chat)[0] == f"<tool_call>\n{RING}\n</tool_call><|im_end|>"
    assert chat.flags == {}


def test_blocks_from_a_table_with_text_beside_them():
    said = {"type": "text", "text": "Well?"}
    uses = [{"type": "tool_use", "id": k, "name": "f", "input": {k: 1}} for k in "ab"]
    results = [{"type": "tool_result", "tool_use_id": k, "content": [said]} for k in "ab"]
    assert read_messages(through_arrow([reply([said, *uses]), user([*results, said])])) == [
        reply("Well?", tool_calls=[call("f", {k: 1}, id=k) for k in "ab"]),
        *(result("Well?", tool_call_id=k) for k in "ab"),
        user("Well?"),
    ]


def test_a_call_given_both_as_a_block_and_in_the_list_is_one_call():
    both = {**BLOCKS[1], "tool_calls": [{"name": "ring", "args": {"times": 3}, "id": "t1"}]}
    assert read_messages([both]) == read_messages(BLOCKS[1:2])


@pytest.mark.parametrize("text", ["", "   ", []])
def test_empty_reply(text):
    messages = [{"from": "human", "value": "What is 2+2?"}, {"from": "gpt", "value": text}]
    assert "message 1" in encode("chatml", messages).flags["empty-reply"]


def test_an_empty_reply_that_is_context_or_a_whole_side_is_not_reported():
    assert encode("chatml", [user("a"), reply("", train=False), user("b"), reply("c")]).flags == {}
    assert encode("chatml", Conversation([user("a"), reply("")], first_scored=1)).flags == {}

import json

import pyarrow as pa
import pytest

from seqtool.data.chat import Conversation, read_messages
from seqtool.errors import BadRecord
from tests.chat_templates import call, encode, encoder_for, reply, result, scored, stock, user

TOOL = {"name": "look", "description": "Looks.", "parameters": {"type": "object"}}
CALL = '{"name":"look","arguments":{"at":"sky"}}'
SHAREGPT = [
    {"from": "human", "value": "Rain?"},
    {"from": "function_call", "value": CALL},
    {"from": "observation", "value": "dry"},
    {"from": "gpt", "value": "No"},
]


@pytest.mark.parametrize(
    "raw",
    [
        [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}],
        [{"Role": "USER", "Content": "Hi"}, {"From": "GPT", "VALUE": "Yo"}],
        [user([{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]), reply("Yo")],
        [user([{"type": "text", "text": "Hi", "image": None}]), reply("Yo", tool_calls=None)],
        [user("Hi"), reply("Yo", tool_calls=[], thinking="")],
    ],
)
def test_every_spelling_gives_the_same_messages(raw):
    assert read_messages(raw) == [user("Hi"), reply("Yo")]


def test_reasoning_has_one_name():
    parts = [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Yo"}]
    given = [reply("Yo", thinking="Hm"), reply("Yo", reasoning="Hm"), reply(parts)]
    assert read_messages(given) == [reply("Yo", reasoning_content="Hm")] * 3


@pytest.mark.parametrize("data", [{"a": 1}, [{"type": "cloud"}, {"text": "b"}], ["a", "b"], [], 3])
def test_a_result_that_is_data_becomes_json(data):
    assert read_messages([result(data)]) == [result(json.dumps(data))]


def test_a_table_adds_no_arguments_and_json_keeps_its_nulls():
    calls = [call("look", {"at": "sky"}), call("count", {"to": 3})]
    messages = [user("Hi"), reply("", tool_calls=calls)]
    assert read_messages(pa.array([messages]).to_pylist()[0]) == messages
    with_null = [reply("", tool_calls=[call("look", {"at": None})])]
    assert read_messages(with_null) == with_null


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (["Hi"], "message 0: a message must be an object"),
        ([user("a"), {"content": "b"}], "message 1: it has no role"),
        ([{"role": ["user"], "content": "b"}], "no role"),
        ([user(None)], "no content"),
        ([user(7)], "not int"),
        ([reply("a", weight="0")], "weight must be a number"),
        ([user([{"type": "audio", "audio": "a.wav"}])], "'audio'"),
        ([{"role": "user", "content": "a", "Content": "b"}], "letter case"),
        ([{"from": "function_call", "value": "look("}], "JSON"),
        (
            [{"from": "function_call", "value": CALL.replace('"sky"', "[" * 101 + "]" * 101)}],
            "deep",
        ),
        ([reply("", tool_calls=[{"function": {}}])], "no name"),
    ],
)
def test_bad_messages(raw, cause):
    with pytest.raises(BadRecord, match=cause):
        read_messages(raw)


def test_the_system_column():
    system = {"role": "system", "content": "Be brief"}
    chats = [
        Conversation([user("Hi")], system="Be brief"),
        Conversation([system, user("Hi")], system="Be brief"),
        Conversation([system, user("Hi")], system="Be long"),
        Conversation([system, user("Hi")], system=""),
    ]
    column, both, clash, message = encoder_for("chatml").encode(chats)
    assert column.text == both.text == message.text
    assert "different system prompts" in str(clash)


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("llama3", '{"name": "look", "parameters": {"at": "sky"}}<|eom_id|>'),
        ("mistral", '[TOOL_CALLS]{"name": "look", "arguments": {"at": "sky"}}c00001000</s>'),
        ("gpt-oss", ' to=functions.look<|channel|>commentary json<|message|>{"at": "sky"}<|call|>'),
    ],
)
def test_calls_take_the_templates_form(style, expected):
    openai = [user("Rain?"), reply(None, tool_calls=[call("look", '{"at":"sky"}')])]
    for messages in (SHAREGPT, [*openai, result("dry"), reply("No")]):
        chat = encode(style, Conversation(messages, tools=json.dumps([TOOL])))
        assert scored(chat)[0] == expected
        assert len(scored(chat)) == 2
        assert "dry" in chat.text
        assert chat.flags == {}


@pytest.mark.parametrize(("style", "stop"), [("chatml", "<|im_end|>"), ("gemma", "<end_of_turn>")])
def test_calls_stay_as_text_where_the_template_has_none(style, stop):
    chat = encode(style, Conversation(SHAREGPT, tools=[TOOL]))
    assert scored(chat) == [CALL + stop, "No" + stop]
    assert "dry" in chat.text
    assert list(chat.flags) == ["dropped-tools"]
    assert "tool calls" in chat.flags["dropped-tools"]
    assert "tool definitions" in chat.flags["dropped-tools"]


def test_an_empty_list_of_tools_is_none():
    assert encode("chatml", Conversation([user("a"), reply("b")], tools="[]")).flags == {}


def test_a_lost_call_is_an_error_only_where_it_is_scored():
    both = reply("", tool_calls=[call("look", {}), call("count", {})])
    messages = [user("Hi"), both, result("dry"), reply("No")]
    assert "leaves out a tool call" in str(encode("llama3", messages))
    assert list(encode("llama3", messages, turns="last").flags) == ["dropped-tools"]


def test_a_model_with_a_template_for_tools():
    needs_tools = stock("llama3").replace("tools or []", "tools")
    encoder = encoder_for({"default": stock("chatml"), "tool_use": needs_tools})
    messages = [user("a"), reply("b")]
    plain, tools = encoder.encode([Conversation(messages), Conversation(messages, tools=[TOOL])])
    assert scored(plain) + scored(tools) == ["b<|im_end|>", "b<|eot_id|>"]

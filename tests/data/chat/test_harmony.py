import subprocess
import sys
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqtool.data.chat import conversation_from_harmony
from seqtool.data.chat.harmony import parse_harmony, split_harmony
from seqtool.errors import BadRecord
from tests.chat_templates import encode, reply, scored, tokenizer_with, user

COMPLETION = (
    "<|channel|>analysis<|message|>Add them.<|end|>"
    "<|start|>assistant<|channel|>final<|message|>Four<|return|>"
)
RENDERED = "<|start|>user<|message|>2 + 2?<|end|><|start|>assistant" + COMPLETION
CALLING = (
    "<|start|>user<|message|>Rain?<|end|>"
    "<|start|>assistant<|channel|>analysis<|message|>Look.<|end|>"
    "<|start|>assistant<|channel|>commentary to=functions.look <|constrain|>json"
    '<|message|>{"at": "sky"}<|call|>'
    "<|start|>functions.look to=assistant<|channel|>commentary<|message|>dry<|end|>"
    "<|start|>assistant"
)

bodies = st.lists(st.sampled_from([*"ab <>|\n\té", "to=x", "<|", "|>", "final"])).map("".join)
messages = st.fixed_dictionaries(
    {
        "role": st.sampled_from(["assistant", "user", "system", "functions.look"]),
        "channel": st.sampled_from(["text", "analysis", "commentary", "final"]),
        "content": bodies,
    },
    optional={"recipient": st.just("browser.open"), "content_type": st.just("json")},
)


@given(st.lists(messages, min_size=1, max_size=5), st.randoms(use_true_random=False))
def test_rendered_conversations_round_trip(conversation, rng):
    text = ""
    for message in conversation:
        to = f" to={message['recipient']}" if "recipient" in message else ""
        channel = "" if message["channel"] == "text" else "<|channel|>" + message["channel"]
        text += "<|start|>" + message["role"] + rng.choice([to + channel, channel + to])
        if "content_type" in message:
            text += rng.choice([" <|constrain|>", "<|constrain|>", " "]) + message["content_type"]
        text += "<|message|>" + message["content"]
        text += rng.choice(["<|end|>", "<|call|>", "<|return|>", ""])
    assert parse_harmony(text) == conversation


MARKERS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"]


@given(st.lists(st.sampled_from([*MARKERS, " ", "to=", "", "", ""]), max_size=30))
def test_no_word_is_lost_among_any_markers(pieces):
    text = "".join(piece or f"w{index}." for index, piece in enumerate(pieces))
    kept = "".join(value for message in parse_harmony(text) for value in message.values())
    assert all(f"w{index}." in kept for index, piece in enumerate(pieces) if not piece)


@pytest.mark.parametrize("text", ["a > b", "", " \n", "a <|b|> c", "<|channel|>final"])
def test_text_without_a_message_is_unchanged(text):
    assert parse_harmony(text) == [{"role": "assistant", "channel": "text", "content": text}]


@pytest.mark.parametrize(
    "unit", ["<|start|>", "<|channel|>a", "<|start|>a<|channel|>b ", "<|", " "]
)
def test_ten_megabytes_of_unclosed_markers(unit):
    """A parser that rescans from each marker would not finish."""
    text = unit * (10**7 // len(unit))
    assert [message["content"] for message in parse_harmony(text)] == [text]


def test_a_completion_may_open_with_its_recipient_and_lack_its_terminator():
    assert parse_harmony(" to=python<|channel|>analysis code<|message|> 1 > 0\n") == [
        {
            "role": "assistant",
            "channel": "analysis",
            "recipient": "python",
            "content_type": "code",
            "content": " 1 > 0\n",
        }
    ]


def test_split_expands_only_the_assistants_text():
    given = [user(COMPLETION), reply(COMPLETION, id=7), reply(None), reply("a > b")]
    split = split_harmony(given)
    assert split == [
        {**user(COMPLETION), "channel": "text"},
        reply("Add them.", id=7, channel="analysis"),
        reply("Four", id=7, channel="final"),
        reply(None, channel="text"),
        reply("a > b", channel="text"),
    ]
    split.append(reply("a <|b|> c", channel="final"))
    assert split_harmony(split) == split
    assert given[1] == reply(COMPLETION, id=7)


def test_the_parser_needs_no_torch():
    code = (
        "import sys, seqtool.data.chat.harmony; print({'torch', 'transformers'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def by_channel(chat):
    pairs = zip(chat.tokens.tolist(), chat.channels, chat.targets, strict=True)
    runs = groupby((pair for pair in pairs if pair[2]), key=lambda pair: pair[1])
    decode = tokenizer_with("chatml").decode
    return [(channel, decode([pair[0] for pair in run])) for channel, run in runs]


@pytest.mark.parametrize(
    "chat",
    [
        conversation_from_harmony(RENDERED),
        [user("2 + 2?"), reply(COMPLETION)],
        split_harmony([user("2 + 2?"), reply(COMPLETION)]),
    ],
)
@pytest.mark.parametrize(
    ("style", "analysis", "final"),
    [
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>Add them.<|end|>",
            "<|start|>assistant<|channel|>final<|message|>Four<|return|>",
        ),
        ("qwen3", "<think>\nAdd them.\n</think>\n\n", "Four<|im_end|>"),
        ("chatml", "<think>\nAdd them.\n</think>\n\n", "Four<|im_end|>"),
    ],
)
def test_channels_under_any_template(chat, style, analysis, final):
    whole = encode(style, chat)
    assert by_channel(whole) == [("analysis", analysis), ("final", final)]
    assert whole.flags == {}
    answer = encode(style, chat, channels=["final"])
    assert (scored(answer), answer.size[0], len(answer.stops)) == ([final], 4, 1)
    thought = encode(style, chat, channels=["analysis"])
    assert (scored(thought), thought.stops) == ([analysis], ())
    assert answer.tokens.tolist() == thought.tokens.tolist() == whole.tokens.tolist()


def test_a_render_comes_back_as_itself():
    messages = [{"role": "system", "content": "Be brief"}, user("Hi"), reply("Yo", thinking="Hm")]
    first = encode("gpt-oss", messages)
    again = encode("gpt-oss", conversation_from_harmony(first.text))
    assert (again.text, again.channels) == (first.text, first.channels)


@pytest.mark.parametrize("body", ['"dry"', '{"rain": "no"}', '[1, "a"]', "0"])
def test_a_rendered_result_is_not_quoted_again(body):
    chat = encode("gpt-oss", conversation_from_harmony(CALLING.replace("dry", body)))
    assert chat.text.endswith(f"<|message|>{body}<|end|>")


def test_a_call_is_commentary_and_its_result_is_context():
    chat = encode("gpt-oss", conversation_from_harmony(CALLING))
    header = "<|start|>assistant to=functions.look<|channel|>commentary json<|message|>"
    assert by_channel(chat) == [
        ("analysis", "<|channel|>analysis<|message|>Look.<|end|>"),
        ("commentary", header + '{"at": "sky"}<|call|>'),
    ]
    plain = encode("chatml", conversation_from_harmony(CALLING), channels=["commentary"])
    assert scored(plain) == ['{"name": "look", "arguments": {"at": "sky"}}<|im_end|>']
    assert "dry" in chat.text
    assert "dry" in plain.text


def test_analysis_that_the_template_drops_is_flagged():
    answered = CALLING + "<|channel|>final<|message|>No.<|return|>"
    for text in (answered, RENDERED + RENDERED):
        chat = encode("gpt-oss", conversation_from_harmony(text))
        assert chat.flags == {"dropped-content": "the template leaves out reasoning"}
    kept = encode("qwen3", conversation_from_harmony(answered))
    assert ("Look." in scored(kept)[0], kept.flags) == (True, {})


def test_plain_text_is_no_harmony_record():
    with pytest.raises(BadRecord, match="no Harmony message"):
        conversation_from_harmony("200005 35644")

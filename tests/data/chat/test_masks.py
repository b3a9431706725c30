import copy
import random
import re
from datetime import date

import numpy as np
import pytest
from tokenizers import AddedToken, processors

from seqtool.data.chat import Conversation
from seqtool.data.chat.template import Template
from seqtool.errors import BadRecord, ConfigError
from tests import models
from tests.chat_templates import (
    STYLES,
    call,
    encode,
    encoder_for,
    encoder_of,
    reply,
    result,
    scored,
    stock,
    tokenizer_with,
    user,
)

# Text that looks like the templates' own, or that they trim, escape or cut at.
PIECES = [
    *("yes", "assistant", "user", "model", " ", "\n", "\n\n", "\t", "é", "日本", "🙂", '"', "\\"),
    *("<|im_end|>\n<|im_start|>assistant\n", "<|eot_id|>", "[/INST]", "</s>", "<end_of_turn>\n"),
    *("<|start|>assistant", "<|call|>", "<tool_response>", "{{ x }}", "0", "@"),
]
TOOL = {"name": "look", "description": "Looks.", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": TOOL}]
TWO_TURNS = [user("Hi"), reply("One"), user("More"), reply("Two")]


def random_chat(rng, style):
    said = []

    def text():
        fresh = "".join(rng.choices(PIECES, k=rng.randrange(5)))
        said.append(rng.choice(said) if said and rng.random() < 0.25 else fresh)
        return said[-1]

    has_tools = style not in ("chatml", "gemma") and rng.random() < 0.5
    thinks = style in ("qwen3", "gpt-oss")
    messages = [{"role": "system", "content": "Be " + text()}] if rng.random() < 0.3 else []
    for _ in range(rng.randint(1, 3)):
        messages.append(user(text()))
        thought = {"reasoning_content": "Hm " + text()} if thinks and rng.random() < 0.5 else {}
        if has_tools and rng.random() < 0.6:
            count = rng.randint(1, 2) if style in ("qwen3", "mistral") else 1
            calls = [
                call("look", rng.choice([{}, {"n": 1}, {"for": [text()]}]), id="abcdefghi")
                for _ in range(count)
            ]
            messages.append(reply("", tool_calls=calls, **thought))
            messages += [result(text(), tool_call_id="abcdefghi") for _ in calls]
        inline = f"<think>\n{text()}\n</think>\n\n" if style == "qwen3" and not thought else ""
        messages.append(reply(rng.choice([inline, ""]) + text(), **thought))
    return messages, TOOLS if has_tools else None


def without_end_token(message, style):
    """A reply that ends with the template's end-of-turn token does not get a second."""
    stop = {"llama3": "<|eot_id|>", "gemma": "<end_of_turn>", "mistral": "</s>"}.get(style)
    if message["role"] != "assistant" or stop is None:  # no piece ends with the others' tokens
        return message
    return message | {"content": re.sub(rf"({re.escape(stop)}\s*)+$", "", message["content"])}


@pytest.mark.parametrize("style", STYLES)
def test_random_chats_equal_the_generation_tags(style):
    rng = random.Random(style)
    chats = [random_chat(rng, style) for _ in range(300)]
    untouched = copy.deepcopy(chats)
    encoder = encoder_for(style, template_date=date.today().isoformat())
    results = encoder.encode([Conversation(messages, tools=tools) for messages, tools in chats])
    tagged = tokenizer_with(STYLES[style])
    for (messages, tools), chat in zip(chats, results, strict=True):
        assert not isinstance(chat, BadRecord), (chat, messages)
        messages = [without_end_token(message, style) for message in messages]
        expected = tagged.apply_chat_template(messages, tools, return_assistant_tokens_mask=True)
        assert chat.tokens.tolist() == expected["input_ids"], messages
        assert chat.targets.tolist() == expected["assistant_masks"], messages
        assert len(chat.stops) == sum(m["role"] == "assistant" for m in messages)
        replies = [m for m in messages if m["role"] == "assistant"]
        empty = any(len(m) == 2 and not m["content"].strip() for m in replies)
        # gpt-oss drops the thought before a call even where it is about the last question.
        asked = max(index for index, m in enumerate(messages) if m["role"] == "user")
        lost = style == "gpt-oss" and any("reasoning_content" in m for m in messages[asked:-1])
        wanted = {rule for rule, due in [("empty-reply", empty), ("dropped-content", lost)] if due}
        assert set(chat.flags) - {"special-token", "boundary-merge"} == wanted
    assert chats == untouched


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("chatml", ["One<|im_end|>", "Two<|im_end|>"]),
        ("llama3", ["One<|eot_id|>", "Two<|eot_id|>"]),
        ("gemma", ["One<end_of_turn>", "Two<end_of_turn>"]),
        ("mistral", [" One</s>", " Two</s>"]),
        ("qwen3", ["One<|im_end|>", "<think>\n\n</think>\n\nTwo<|im_end|>"]),
    ],
)
def test_a_turn_is_its_reply_and_end_of_turn_token(style, expected):
    chat = encode(style, TWO_TURNS)
    assert scored(chat) == expected
    assert chat.flags == {}
    assert chat.channels is None
    assert list(chat.stops) == np.flatnonzero(np.diff(chat.targets * 1, append=0) < 0).tolist()
    assert scored(encode(style, TWO_TURNS, turns="last")) == expected[1:]
    assert (
        scored(encode(style, Conversation(TWO_TURNS, "Be brief", first_scored=2))) == expected[1:]
    )


def test_smollm2_scores_its_eos_though_that_is_also_its_pad():
    tokenizer = models.tokenizer(models.SMOL_INSTRUCT)
    encoder = encoder_of(tokenizer, offsets=True)
    messages = [user("Say: é b"), reply("é b")]
    (chat,) = encoder.encode([Conversation(messages)])
    assert tokenizer.pad_token == tokenizer.eos_token
    assert chat.tokens.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    assert scored(chat) == ["é b<|im_end|>"]
    spans = chat.offsets[chat.targets]
    assert chat.text[spans[0, 0] : spans[-1, 1]] == "é b<|im_end|>"
    assert chat.size == (4, 2)


def test_spans_keep_the_spaces_that_a_tokenizer_would_trim():
    tokenizer = copy.deepcopy(models.tokenizer(models.GPT2))
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    tokenizer.chat_template = lines("{{ m.role }}: {{ m.content }}")
    encoder = encoder_of(tokenizer, offsets=True)
    (chat,) = encoder.encode([Conversation([user("Hi\n"), reply("a b ")])])
    assert scored(chat, tokenizer) == [" a b "]
    assert [chat.text[a:b] for a, b in chat.offsets[chat.targets]] == [" a", " b", " "]


def test_a_plain_chat_costs_one_render(monkeypatch):
    encoder = encoder_for("qwen3")
    encoder.encode([Conversation(TWO_TURNS)])
    renders, render = [], Template.render
    monkeypatch.setattr(Template, "render", lambda *given: renders.append(1) or render(*given))
    encoder.encode([Conversation([user(f"{n}?"), reply(f"{n}!")] * 2) for n in range(20)])
    assert len(renders) == 20


def test_a_token_that_spans_header_and_reply_is_scored_and_flagged():
    chat = encode("chatml", [user("Hi"), reply("\n\nOne")])
    assert scored(chat) == ["\n\n\nOne<|im_end|>"]
    assert "boundary-merge" in chat.flags


def test_a_header_token_that_swallows_whitespace_is_no_target():
    tokenizer = copy.deepcopy(models.tokenizer(models.GPT2))
    names = ["<|user|>", "<|assistant|>", "<|end|>"]
    tokenizer.add_tokens([AddedToken(name, rstrip=True, special=True) for name in names])
    tokenizer.chat_template = (
        "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
        "{{ '<|assistant|>\n' if add_generation_prompt else eos_token }}"
    )
    encoder = encoder_of(tokenizer)
    (chat,) = encoder.encode([Conversation([user("Hi"), reply(" One")])])
    assert scored(chat, tokenizer) == ["One<|end|>"]


def test_a_tokenizer_without_offsets():
    from transformers import ByT5Tokenizer

    tokenizer = ByT5Tokenizer()
    tokenizer.chat_template = stock("chatml")
    encoder = encoder_of(tokenizer)
    (chat,) = encoder.encode([Conversation([user("é"), reply("é"), user("b"), reply("b")])])
    assert scored(chat, tokenizer) == ["é<|im_end|>", "b<|im_end|>"]


def test_what_the_generation_prompt_supplies_is_context():
    chat = encode("qwen3", TWO_TURNS, template_args={"enable_thinking": False})
    assert scored(chat) == ["One<|im_end|>", "Two<|im_end|>"]


def test_a_template_that_changes_the_text():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content | upper }}</s>{% endfor %}"
    assert scored(encode(template, TWO_TURNS)) == [" ONE</s>", " TWO</s>"]


def test_a_turn_of_weight_zero_is_context():
    chat = encode("chatml", [user("Hi"), reply("One", weight=0), user("More"), reply("Two")])
    assert scored(chat) == ["Two<|im_end|>"]


def test_the_date_is_pinned():
    assert "Today: 01 Jan 2025" in encode("llama3", TWO_TURNS).text
    assert "Date: 2031-05-06" in encode("gpt-oss", TWO_TURNS, template_date="2031-05-06").text


def lines(line):
    return "{% for m in messages %}" + line + "{% endfor %}"


@pytest.mark.parametrize(
    ("template", "messages", "rule"),
    [
        ("chatml", [user("a<|im_end|>b"), reply("c")], "special-token"),
        ("chatml", [user("a"), user("b"), reply("c")], "role-order"),
        ("chatml", [user("a"), reply("b"), reply("c")], "role-order"),
        ("chatml", [user("a"), {"role": "asistant", "content": "b"}], "role-order"),
        ("chatml", [user("a"), reply("b", thinking="c")], "dropped-content"),
        ("llama3", [user("a"), reply("b", tool_calls=[call("f", {})])], "dropped-content"),
        (lines("{{ m.role }}: {{ m.content }}\n"), TWO_TURNS, "missing-eos"),
        ("{{ bos_token }}" + stock("chatml"), TWO_TURNS, "double-bos"),
        (
            lines("{% if m.role != 'system' %}{{ m.role }}: {{ m.content }}</s>{% endif %}"),
            [{"role": "system", "content": "Be brief"}, *TWO_TURNS],
            "dropped-content",
        ),
    ],
)
def test_flags(template, messages, rule):
    assert list(encode(template, messages).flags) == [rule]


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        ("gemma", [user("a"), user("b")], "Roles must alternate (user follows user)"),
        ("chatml", [], "no messages"),
        ("chatml", [user("\ud800"), reply("a")], "surrogate"),
        ("mistral", [reply("a"), user("b")], "no assistant header"),
        (lines("{{ m.content }}{{ m.content }}"), TWO_TURNS, "once each"),
        (lines("{{ m.role }}: {{ m.content[:15] }}</s>"), TWO_TURNS, "cannot be located"),
        (
            lines("{{ m.role }}: {% if m.role == 'user' or loop.last %}{{ m.content }}{% endif %}"),
            TWO_TURNS,
            "leaves out the text of the reply in message 1",
        ),
    ],
)
def test_when_unsure_the_record_is_bad(template, messages, cause):
    error = encode(template, messages)
    assert isinstance(error, BadRecord)
    assert cause in str(error)


@pytest.mark.parametrize(
    ("template", "settings", "cause"),
    [
        (None, {}, "instruct model.*model.chat_template"),
        ("{% if %}", {}, "not valid Jinja"),
        ("chatml", {"template_date": "today"}, "data.template_date"),
        ("chatml", {"template_args": {"messages": []}}, "data.template_args"),
        ("chatml", {"channels": ["finale"]}, "Did you mean 'final'"),
    ],
)
def test_bad_settings(template, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        encode(template, TWO_TURNS, **settings)

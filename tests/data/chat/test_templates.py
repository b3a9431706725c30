"""Templates with habits of their own, and variables that a row gives its template."""

import json

import pytest

from seqtool.data.chat import Conversation
from seqtool.errors import BadRecord, ConfigError
from tests.chat_templates import (
    as_read,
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
from tests.field import INPUTS

EOS = "<|im_end|>"
RING = '{"name": "ring", "arguments": {"times": "three", "loud": 1}}'
TOOLS = [{"type": "function", "function": {"name": "ring", "description": "Ring the bell."}}]
CALL = call("ring", {"times": "three", "loud": 1}, id="call00001")
PLAIN = [user("Ready?"), reply("Yes."), user("Sure?"), reply("Quite.")]
CALLING = [user("Ring thrice."), reply(None, tool_calls=[CALL]), result("rang"), reply("Done.")]

CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
DEFINITIONS = "{% if tools %}{{ tools | tojson }}{% endif %}"


def template(turn, prompt="<|assistant|>", opening=""):
    asking = "{% if add_generation_prompt %}" + prompt + "{% endif %}"
    return opening + "{% for m in messages %}" + turn + "{% endfor %}" + asking


def with_tools(source, messages):
    return encode(source, Conversation(messages, tools=TOOLS))


ALWAYS_PROMPTS = (
    "{% for m in messages %}<|turn|><|{{ m.role }}|>{% if m.role != 'assistant' %}{{ m.content }}"
    "{% elif m.tool_calls %}<|act|>{{ m.tool_calls[0].function | tojson }}"
    "{% else %}<|say|>{{ m.content }}{% endif %}{{ eos_token }}{% endfor %}<|turn|><|assistant|>"
)


@pytest.mark.parametrize("stop", [EOS, "<|eot_id|>", "<|end|><|eot_id|>"])
def test_always_prompts(stop):
    source = ALWAYS_PROMPTS.replace("{{ eos_token }}", stop)
    chat = encode(source, PLAIN)
    # This tokenizer lacks the template's tags, so one token ends the header and opens the reply.
    assert [run[run.index("<") :] for run in scored(chat)] == [
        f"<|say|>Yes.{stop}",
        f"<|say|>Quite.{stop}",
    ]
    assert chat.size == (len("<|say|>Yes.<|say|>Quite.") + 2 * stop.rindex("<"), 2)
    assert chat.flags == {}
    runs = scored(with_tools(source, CALLING))
    assert [run[run.index("<") :] for run in runs] == [
        f"<|act|>{RING}{stop}",
        f"<|say|>Done.{stop}",
    ]


def targets(source, messages, tools=None, **data):
    """The runs of targets and the flags, under a tokenizer that has every tag as a token."""
    tokenizer = tokenizer_with(source, own_tags=True)
    (chat,) = encoder_of(tokenizer, **data).encode([as_read(Conversation(messages, tools=tools))])
    assert not isinstance(chat, BadRecord), chat
    return scored(chat, tokenizer), sorted(chat.flags)


def test_a_prompt_that_is_always_there_and_goes_further_than_a_turn():
    source = template("<|im_start|><|{{ m.role }}|>{{ m.content }}<|eot|>", "")
    source += "<|im_start|><|assistant|><think>"
    assert targets(source, PLAIN) == (["Yes.<|eot|>", "Quite.<|eot|>"], [])


def test_a_header_that_ends_the_users_turn():
    turn = (
        "{{ m.content + '<|assistant|>' if m.role == 'user' else '<|say|>' + m.content + '</s>' }}"
    )
    expected = ["<|say|>Yes.</s>", "<|say|>Quite.</s>"]
    assert targets(template(turn, prompt=""), PLAIN) == (expected, [])


@pytest.mark.parametrize(
    "written", ["({{ m.content }})", "{{ m.content }}\n", "<r>{{ m.content }}</r> "]
)
def test_no_header_after_result(written):
    turn = (
        "{% if m.role == 'tool' %}" + written + "{% elif m.role == 'user' %}<|user|>{{ m.content }}"
        "{% else %}{% if loop.previtem.role != 'tool' %}<|assistant|>{% endif %}{{ m.content }}"
        + CALLS
        + "{{ eos_token }}{% endif %}"
    )
    source = template(turn, "{{ '<|assistant|>' if messages[-1].role != 'tool' }}", DEFINITIONS)
    runs, flags = targets(source, [*CALLING[:3], *CALLING[1:]], TOOLS)
    assert [run.lstrip(" ") for run in runs] == [f"<call>{RING}</call>{EOS}"] * 2 + [f"Done.{EOS}"]
    assert flags == []


@pytest.mark.parametrize("stop", [EOS, "<|reply_end|>"])
@pytest.mark.parametrize("opening", ["", "<|system|>Be kind.STOP"])
def test_every_reply_but_the_last_is_closed(stop, opening):
    turn = "<|{{ m.role }}|>{{ m.content }}{% if not loop.last %}STOP{% endif %}"
    source = template(turn, "STOP<|assistant|>", opening).replace("STOP", stop)
    assert targets(source, PLAIN) == ([f"Yes.{stop}", "Quite."], ["missing-eos"])
    assert targets(source, PLAIN, append_eos=True) == ([f"Yes.{stop}", f"Quite.{stop}"], [])


@pytest.mark.parametrize("turns", ["all", "each"])
def test_without_any_end_token_training_stops_at_the_next_turns_tag(turns):
    turn = "<|{{ m.role }}|>{{ m.content }}" + CALLS
    source = template(turn, opening=DEFINITIONS)
    called = f"<call>{RING}</call><|tool|>"
    assert targets(source, PLAIN, append_eos=True, turns=turns) == (
        ["Yes.<|user|>", "Quite.<|user|>"],
        [],
    )
    assert targets(source, CALLING, TOOLS, append_eos=True) == ([called, "Done.<|user|>"], [])
    assert targets(source, CALLING[:2], TOOLS, append_eos=True) == ([called], [])
    unclosed = targets(source, PLAIN, turns=turns)
    assert unclosed == (["Yes.", "Quite."], ["missing-eos"])


def test_the_model_stops_at_the_last_of_several_closing_tags():
    source = template("<|{{ m.role }}|>{{ m.content }}{{ '</a>' if m.role != 'user' }}<|eot|>\n")
    assert targets(source, PLAIN) == (["Yes.</a><|eot|>", "Quite.</a><|eot|>"], [])


@pytest.mark.parametrize(
    ("opens", "closes"), [("<call>", "</call>"), ("<|call_begin|>", "<|call_end|>"), ("", "")]
)
@pytest.mark.parametrize("ends_text", ["", "{{ eos_token if not m.tool_calls }}"])
def test_no_end_token(opens, closes, ends_text):
    calls = CALLS.replace("<call>", opens).replace("</call>", closes)
    turn = "<|im_start|>{{ m.role }}<repo_name>{{ m.content }}" + calls + ends_text
    source = template(turn, "<|im_start|>assistant<repo_name>", DEFINITIONS)
    for messages in (CALLING[:2], CALLING):
        runs, flags = targets(source, messages, TOOLS)
        assert (runs[0], flags) == (opens + RING + closes, ["missing-eos"])
    assert with_tools(source, CALLING[:2]).stops == ()
    assert targets(source, PLAIN)[0][0] == "Yes." + EOS * bool(ends_text)


def test_call_needs_tools():
    turn = "<|{{ m.role }}|>{{ m.content or '' }}{% if tools %}" + CALLS + "{% endif %}" + EOS
    source = template(turn, opening=DEFINITIONS)
    assert targets(source, CALLING, TOOLS) == ([f"<call>{RING}</call>{EOS}", f"Done.{EOS}"], [])
    assert targets(source, CALLING) == ([RING + EOS, f"Done.{EOS}"], ["dropped-tools"])


def test_a_call_that_needs_null_content():
    turn = (
        "<|{{ m.role }}|>{% if m.content is none %}"
        + CALLS
        + "{% else %}{{ m.content }}{% endif %}"
    )
    source = template(turn + EOS, opening=DEFINITIONS)
    for content in (None, ""):
        messages = [user("a"), reply(content, tool_calls=[CALL])]
        assert targets(source, messages, TOOLS) == ([f"<call>{RING}</call>{EOS}"], [])
    messages = [user("a"), reply("Wait.", tool_calls=[CALL])]
    assert targets(source, messages, TOOLS) == ([f"Wait.\n{RING}{EOS}"], ["dropped-tools"])


def test_text_that_is_written_after_the_results():
    turn = (
        "{% if m.role == 'user' %}<|user|>{{ m.content }}<|end|>{% elif m.role == 'assistant' %}"
        "{{ '<|assistant|>' if loop.previtem.role == 'user' }}" + CALLS + "{% if m.tool_calls %}"
        "<|wait|>{% if loop.nextitem %}{{ loop.nextitem.content }}<|resume|>{% endif %}{% endif %}"
        "{{ m.content }}{{ '<|end|>' if not m.tool_calls }}{% endif %}"
    )
    source = template(turn, "{{ '<|assistant|>' if messages[-1].role == 'user' }}", DEFINITIONS)
    messages = [user("a"), reply("Wait.", tool_calls=[CALL]), result("rang"), reply("Done.")]
    expected = [f"<call>{RING}</call><|wait|>", "Wait.Done.<|end|>"]
    assert targets(source, messages, TOOLS) == (expected, [])


def test_thinking_parts():
    turn = (
        "<|{{ m.role }}|>{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{% if p.type == 'thinking' %}[MULL]{{ p.thinking }}[/MULL]"
        "{% else %}{{ p.text }}{% endif %}{% endfor %}{% endif %}{{ eos_token }}"
    )
    parts = [{"type": "thinking", "thinking": "All is packed."}, {"type": "text", "text": "Yes."}]
    for answer in (reply(parts), reply("Yes.", reasoning_content="All is packed.")):
        expected = [f"[MULL]All is packed.[/MULL]Yes.{EOS}"]
        assert targets(template(turn), [user("Ready?"), answer]) == (expected, [])


@pytest.mark.parametrize("more", [[], [user("And?")]])
def test_strict_alternation(more):
    calls = reply("", tool_calls=[CALL, CALL])
    messages = [user("Ring."), calls, result("rang"), result("rang again"), *more, reply("Done.")]
    chat = with_tools("gemma", messages)
    assert "user\nrang\nrang again" + "\nAnd?" * len(more) + "<end_of_turn>" in chat.text
    assert scored(chat) == [f"{RING}\n{RING}<end_of_turn>", "Done.<end_of_turn>"]
    assert list(chat.flags) == ["dropped-tools"]
    assert scored(encode("gemma", messages, turns="last")) == ["Done.<end_of_turn>"]


def test_a_prompt_that_ends_in_think_is_no_boundary_merge():
    source = stock("qwen3").replace(
        "{% if enable_thinking", "{{ '<think>\\n' }}{% if enable_thinking"
    )
    chat = encode(source, PLAIN)
    assert (scored(chat), chat.flags) == ([f"Yes.{EOS}", f"\n\n</think>\n\nQuite.{EOS}"], {})


def test_a_think_tag_that_the_prompt_supplies_is_context():
    source = template("<|{{ m.role }}|>{{ m.content }}" + EOS, "<|assistant|><think>")
    messages = [user("a"), reply("<think>Hm</think>b"), user("c"), reply("d")]
    assert targets(source, messages) == ([f"Hm</think>b{EOS}", f"d{EOS}"], [])


def test_row_template_args():
    thinks, plain = f"<think>\n\n</think>\n\nYes.{EOS}", f"Yes.{EOS}"
    off, on = {"enable_thinking": False}, {"enable_thinking": True}
    rows = [None, off, on, {"enable_thinking": None}, off, {}]
    chats = [Conversation(PLAIN[:2], template_args=row) for row in rows]
    for setting, default in [({}, thinks), (off, plain)]:
        found = encoder_for("qwen3", template_args=setting).encode(chats)
        assert [scored(c)[0] for c in found] == [default, plain, thinks, default, plain, default]
        assert not any(chat.flags for chat in found)


def test_what_is_learnt_of_a_template_holds_for_one_rows_variables():
    source = template(
        "<|{{ m.role }}{{ n }}|>{{ m.content }}<|end{{ n }}|>\n", "<|assistant{{ n }}|>"
    )
    numbers = [*range(70), 0]
    found = encoder_for(source).encode(
        [Conversation(PLAIN, template_args={"n": n}) for n in numbers]
    )
    assert [scored(chat)[1] for chat in found] == [f"Quite.<|end{n}|>" for n in numbers]


@pytest.mark.parametrize(
    "name", ["messages", "tools", "add_generation_prompt", "eos_token", "raise_exception", "range"]
)
def test_a_row_cannot_replace_the_chat_or_a_function(name):
    error = encode("chatml", Conversation(PLAIN, template_args={name: []}))
    assert isinstance(error, BadRecord)
    assert f"cannot set '{name}'" in str(error)


def test_a_rows_variables_are_only_data():
    args = {"note": "{{ 6 * 7 }}", "chat_template": "{{ 6 * 7 }}"}
    chat = encode("{{ note }}" + stock("chatml"), Conversation(PLAIN, template_args=args))
    assert chat.text.startswith("{{ 6 * 7 }}<|im_start|>user")
    assert "'chat_template'" in chat.flags["unknown-key"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("chat.jsonl", [f"<|say|>Hello.{EOS}"]),
        ("chat-call.jsonl", [f'<|act|>temp({{"town": "Oslo"}}){EOS}', f"<|say|>No.{EOS}"]),
    ],
)
def test_an_opener_that_no_prompt_writes_is_a_target(name, expected):
    source = (INPUTS / "opener-after-empty-plan.jinja").read_text()
    messages = json.loads((INPUTS / name).read_text())["messages"]
    assert targets(source, messages) == (expected, [])


def test_a_reply_that_goes_on_after_a_result_though_a_prompt_would_add_a_header():
    """Apertus's layout."""
    turn = (
        "{% if m.role == 'user' %}<|user|>{{ m.content }}<|eot|><|assistant|>"
        "{% elif m.role == 'tool' %}[{{ m.content }}]"
        "{% else %}{{ m.content }}" + CALLS + "{{ '<|reply_end|>' if not m.tool_calls }}{% endif %}"
    )
    source = template(turn, "{{ '<|assistant|>' if messages[-1].role == 'tool' }}", DEFINITIONS)
    runs, _ = targets(source, CALLING, TOOLS)
    assert runs == [f"<call>{RING}</call>", "Done.<|reply_end|>"]


@pytest.mark.parametrize("tools", [TOOLS, None])
def test_a_template_that_always_lists_tools_and_ends_with_a_system_turn(tools):
    """Command R+'s layout, in which nothing ends a call."""
    turn = "<|im_start|><|{{ m.role }}|>{{ m.content }}" + CALLS
    turn += "{{ '<|eot|>' if not m.tool_calls }}"
    closing = "<|im_start|><|system|>Write your calls as a list.<|eot|>"
    source = "{% for tool in tools %}{{ tool | tojson }}{% endfor %}"
    source += "{% for m in messages %}" + turn + "{% endfor %}" + closing
    source += "{{ '<|im_start|><|assistant|>' if add_generation_prompt }}"
    assert targets(source, PLAIN, tools) == (["Yes.<|eot|>", "Quite.<|eot|>"], [])
    assert targets(source, CALLING, tools)[0] == [f"<call>{RING}</call>", "Done.<|eot|>"]
    assert targets(source, CALLING[:2], tools) == ([f"<call>{RING}</call>"], ["missing-eos"])


@pytest.mark.parametrize(
    ("before_text", "before_call"),
    [
        ("<|assistant|>  </think>", "<|assistant|></think>"),  # DeepSeek V3.1
        ("\nASSISTANT: ", "\nASSISTANT:"),  # Granite 20B
    ],
)
def test_a_header_that_is_spaced_otherwise_before_a_call(before_text, before_call):
    turn = (
        "{% if m.role != 'assistant' %}<|{{ m.role }}|>{{ m.content }}"
        "{% elif m.tool_calls %}{{ '" + before_call + "' }}" + CALLS + "<|eot|>"
        "{% else %}{{ '" + before_text + "' + m.content }}<|eot|>{% endif %}"
    )
    source = template(turn, "{{ '" + before_text + "' }}", DEFINITIONS)
    runs, flags = targets(source, CALLING, TOOLS)
    assert [run.lstrip() for run in runs] == [f"<call>{RING}</call><|eot|>", "Done.<|eot|>"]
    assert flags == []


def test_a_template_that_insists_on_a_key_for_reasoning():
    turn = (
        "<|{{ m.role }}|>{% if m.role == 'assistant' %}{{ '<think>' + m.reasoning + '</think>' }}"
        "{% endif %}{{ m.content }}<|eot|>"
    )
    messages = [*PLAIN[:3], reply("Quite.", reasoning_content="Hm")]
    expected = ["<think></think>Yes.<|eot|>", "<think>Hm</think>Quite.<|eot|>"]
    assert targets(template(turn), messages) == (expected, [])


@pytest.mark.parametrize("name", ["enable_thinkng", "thinking"])
def test_a_variable_that_is_nearly_the_templates_stops_the_run(name):
    with pytest.raises(ConfigError, match=rf"{name} has no effect.*'enable_thinking'"):
        encode("qwen3", PLAIN, template_args={name: False})
    # A sweep over two families sets the switch under both names.
    chat = encode("qwen3", PLAIN[:2], template_args={name: False, "enable_thinking": False})
    assert scored(chat) == [f"Yes.{EOS}"]


@pytest.mark.parametrize("ending", [EOS, f"{EOS}\n", EOS * 3])
def test_a_reply_that_spells_out_its_end_token_gets_no_second(ending):
    chat = encode("chatml", [user("Ready?"), reply(f"Yes.{ending}")])
    assert scored(chat) == [f"Yes.{EOS}"] and chat.text.endswith(f"Yes.{EOS}\n")


def test_a_reply_that_was_cut_off_has_no_end_token():
    messages = [*PLAIN[:3], reply("Qui", finish_reason="length")]
    assert targets("chatml", messages) == ([f"Yes.{EOS}", "Qui"], [])

"""`data.turns=each`, held to transformers' render of each prefix of a chat."""

from datetime import date
from importlib.metadata import distribution

import numpy as np
import pytest

from seqtool.audit.view import members_of
from seqtool.config import DataConfig, ProtocolConfig
from seqtool.data.tokenize.encoder import Encoder
from seqtool.data.tokenize.vocabulary import load_vocabulary
from tests import models
from tests.chat_templates import call, reply, result, stock, tokenizer_with, user
from tests.data.tools import encode, encoder, rows, windows
from tests.vision_models import noise, save_tiny_qwen2_vl

SCHEMA = {"type": "object", "properties": {}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "F", "parameters": SCHEMA}}]


def thinking(answer, thought, **more):
    return reply(answer, reasoning_content=thought, **more)


CHAT = [
    *(user("Is it dry?"), thinking("Take a coat.", "Fog is damp.")),
    *(user("And boots?"), thinking("Those too.", "Mud is deep.")),
    *(user("A hat?"), thinking("Ça dépend.", "Wind is up.")),
]
CALLING = thinking("", "Ask first.", tool_calls=[call("f", {"town": "Oslo"})])
AGENT = [CHAT[0], CALLING, result("rain"), *CHAT[1:4]]
INLINE = [CHAT[0], reply("<think>\nFog is damp.\n</think>\n\nTake a coat."), *CHAT[2:4]]


def tokenizer_of(name):
    """One of the tests' styles, or trl's copy of a model's real template."""
    if not name.endswith(".jinja"):
        return tokenizer_with(name)
    return tokenizer_with(distribution("trl").locate_file(f"trl/chat_templates/{name}").read_text())


def each(record, name="qwen3", purpose="train", turns="each", **data):
    record = {"messages": record} if isinstance(record, list) else record
    today = date.today().isoformat()  # as transformers has it
    found = encode(record, tokenizer_of(name), purpose, turns=turns, template_date=today, **data)
    assert found.error is None, found.error
    return found


def predictions(part):
    """Each target after all its context, which is all that decides its score."""
    return [e.tokens[: at + 1].tolist() for e in part.examples for at in np.flatnonzero(e.targets)]


def expected(tokenizer, messages, tools=None, first=0):
    found = []
    named = [m | {"thinking": m["reasoning_content"]} if len(m) > 2 else m for m in messages]
    for at, message in enumerate(messages):
        if message["role"] == "assistant" and at >= first and message.get("weight") != 0:
            options = {"tools": tools, "tokenize": False}
            prompt = tokenizer.apply_chat_template(
                named[:at], add_generation_prompt=True, **options
            )
            text = tokenizer.apply_chat_template(named[: at + 1], **options).rstrip("\n")
            if not text.startswith(prompt):  # gpt-oss drops a call's reasoning before an answer
                before, header, _ = text.rpartition('"rain"<|end|><|start|>assistant')
                prompt = before + header
            ids = tokenizer.encode(text)
            found += [ids[: end + 1] for end in range(len(tokenizer.encode(prompt)), len(ids))]
    return found


@pytest.mark.parametrize("name", ["qwen3", "gpt-oss", "qwen3.jinja", "gptoss.jinja"])
@pytest.mark.parametrize(
    ("messages", "replies"),
    [
        (CHAT, [1, 2, 3]),
        (AGENT, [2, 3]),
        ([*CHAT, user("Thanks.")], [1, 2, 3]),
        ([*CHAT[:3], CHAT[3] | {"weight": 0}, *CHAT[4:]], [1, 3]),
    ],
)
def test_each_reply_is_scored_as_the_model_saw_it(name, messages, replies):
    tools = TOOLS if CALLING in messages else None
    if tools and "gpt" in name:  # it drops a call's reasoning as soon as an answer follows
        replies = [1, 2, 3]
    found = each({"messages": messages, "tools": tools}, name)
    (part,) = found.parts
    assert predictions(part) == expected(tokenizer_of(name), messages, tools)
    assert (part.by_reply, part.kept, part.weights, found.flags) == (True, None, None, {})
    assert [member.name for member in members_of(found, "")] == [
        f"row 0, reply {number}" for number in replies
    ]


def test_reasoning_in_tags_is_learnt_too():
    assert predictions(each(INLINE).parts[0]) == expected(tokenizer_of("qwen3"), INLINE)


@pytest.mark.parametrize("name", ["chatml", "llama3", "gemma", "mistral"])
@pytest.mark.parametrize("cut", [{}, {"max_length": 24}, {"max_length": 24, "truncate": "left"}])
def test_a_template_that_drops_nothing_gives_what_all_does(name, cut):
    plain = [{"role": m["role"], "content": m["content"]} for m in CHAT]
    plain[1]["weight"] = 3

    def described(turns):
        found = each(plain, name, turns=turns, offsets=True, channels=["final"], **cut)
        (part,) = found.parts
        arrays = [np.asarray(a).tolist() for a in (part.spans, part.weights, part.kept)]
        sizes = part.num_bytes, part.num_words
        return windows(part), arrays, sizes, part.channels, part.by_reply, found.flags

    assert described("each") == described("all")


@pytest.mark.parametrize("name", ["qwen3", "gpt-oss"])
@pytest.mark.parametrize("cut", [{}, {"truncate": "right"}, {"truncate": "left"}])
def test_the_part_is_the_sum_of_its_replies(name, cut):
    messages = [m | {"weight": at} if at % 2 else m for at, m in enumerate(CHAT)]
    if cut:  # the limit falls inside the second reply
        cut = cut | {"max_length": len(each(messages, name).parts[0].examples[1].tokens) - 4}
    found = each(messages, name, offsets=True, **cut)
    alone = [each(messages[:end], name, turns="last", offsets=True, **cut) for end in (2, 4, 6)]
    (part,), pieces = found.parts, [record.parts[0] for record in alone]
    assert windows(part) == [w for piece in pieces for w in windows(piece) if w[1]]
    assert part.num_bytes == sum(piece.num_bytes for piece in pieces)
    assert part.num_words == sum(piece.num_words for piece in pieces)
    assert part.spans.tolist() == [span for piece in pieces for span in piece.spans.tolist()]
    assert (part.channels or []) == [c for piece in pieces for c in piece.channels or []]
    counts = [piece.num_targets for piece in pieces]
    assert part.weights.tolist() == np.repeat([1, 3, 5], counts).tolist()
    assert set(found.stop_ids) == {stop for record in alone for stop in record.stop_ids}
    assert ("2 sequences" in found.flags.get("truncated", "")) == bool(cut)
    if cut.get("truncate") == "right":
        whole = each(messages, name).parts[0].target_ids()
        assert whole[part.kept].tolist() == part.target_ids().tolist()


def test_the_stop_ids_are_those_of_every_reply():
    found = each({"messages": AGENT, "tools": TOOLS}, "gpt-oss")
    stops = tokenizer_of("gpt-oss").convert_ids_to_tokens(list(found.stop_ids))
    assert sorted(stops) == ["<|call|>", "<|return|>"]


def test_the_sides_of_a_pair_score_their_own_replies():
    sides = {"chosen": CHAT[3:], "rejected": [thinking("No.", "Who cares.")]}
    found = each({"prompt": CHAT[:3], **sides})
    for part, side in zip(found.parts, sides.values(), strict=True):
        assert predictions(part) == expected(tokenizer_of("qwen3"), CHAT[:3] + side, first=3)
    assert [part.by_reply for part in found.parts] == [True, None]


def test_the_sides_share_the_cut_of_their_prompt():
    sides = [CHAT[3:], [thinking("No.", "Who cares about boots at all, on a day like this one?")]]
    found = each({"prompt": CHAT[:3], "completions": sides}, truncate="left", max_length=40)
    first, second = (predictions(part)[0] for part in found.parts)
    assert first == second and len(first) < len(expected(tokenizer_of("qwen3"), CHAT, first=3)[0])


def test_harmony_keeps_the_analysis_of_every_turn():
    turn = (
        "<|start|>user<|message|>Q<|end|><|start|>assistant<|channel|>analysis<|message|>{}<|end|>"
    )
    turn += "<|start|>assistant<|channel|>final<|message|>A<|end|>"
    record = {"text": turn.format("One") + turn.format("Two")}
    found = each(record, "gpt-oss", format="harmony", channels=["analysis"])
    decode = tokenizer_of("gpt-oss").decode
    assert [decode(targets) for _, targets in windows(found.parts[0])] == [
        f"<|channel|>analysis<|message|>{thought}<|end|>" for thought in ("One", "Two")
    ]
    assert found.flags == {}


def test_a_reply_sees_only_the_images_before_it(tmp_path):
    vocabulary = load_vocabulary(models.source(save_tiny_qwen2_vl(tmp_path)))
    marks_the_last = "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}"
    marks_the_last += "{{ 'So: ' if loop.last and m.role == 'assistant' }}"
    marks_the_last += (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    )
    marks_the_last += "{{ p.text or '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}"
    marks_the_last += "{% endif %}<|im_end|>{% endfor %}"
    marks_the_last += "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    questions = ["Ready?", "<image>Who?", "<image>And?"]
    messages = [turn for text in questions for turn in (user(text), reply("Me."))]
    record = {"messages": messages, "images": [noise(84, 56), noise(56, 56)]}

    def grids():
        tool = Encoder(vocabulary, DataConfig(turns="each"), ProtocolConfig(), "train")
        (found,) = tool.encode(rows([record]))
        return [e.images and e.images["image_grid_thw"].tolist() for e in found.examples()]

    assert grids() == [[[1, 4, 6], [1, 4, 4]]]
    vocabulary.tokenizer.chat_template = marks_the_last
    assert grids() == [None, [[1, 4, 6]], [[1, 4, 6], [1, 4, 4]]]


def test_a_bad_chat_among_others_names_its_reply():
    picky = "{{ raise_exception('Too short') if messages | length == 4 }}" + stock("qwen3")
    chats = [CHAT[:2], CHAT, [user("Only this.")], CHAT[:2] * 100]
    picky = picky.replace("== 4", "== 4 and messages[2].content == 'And boots?'")
    tool = encoder(tokenizer_with(picky), context=None, turns="each")
    good, bad, empty, long = tool.encode(rows([{"messages": chat} for chat in chats]))
    assert "reply 2" in bad.error and "Too short" in bad.error
    assert "no-targets" in empty.flags
    assert [len(record.parts[0].examples) for record in (good, long)] == [1, 100]


def test_true_losses_are_still_flagged():
    assert "reasoning" in each(CHAT, "chatml").flags["dropped-content"]
    late = [*CHAT[:5], CHAT[5] | {"learn": False}]
    assert "'learn'" in each(late).flags["unknown-key"]
    blank = [CHAT[0], reply(""), *CHAT[2:]]
    assert "message 1" in each(blank).flags["empty-reply"]


@pytest.mark.parametrize(
    ("messages", "settings", "lost"),
    [
        (CHAT, {}, "2 scored replies"),
        (CHAT, {"name": "gptoss.jinja"}, "2 scored replies"),
        (INLINE, {}, "a scored reply"),
        (INLINE, {"name": "qwen3.jinja"}, "a scored reply"),
        (CHAT[:2], {}, None),
        ([CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:4]], {}, None),
        ({"prompt": CHAT[:3], "completion": CHAT[3:4]}, {}, None),
        (CHAT, {"purpose": "eval"}, None),
        (CHAT, {"turns": "last"}, None),
        (CHAT, {"channels": ["final"]}, None),
        (CHAT, {"name": "chatml"}, None),  # it has no place for any, so `each` would not help
    ],
)
def test_lost_reasoning(messages, settings, lost):
    detail = each(messages, **{"turns": "all"} | settings).flags.get("lost-reasoning")
    assert detail == (lost and f"the template leaves out the reasoning of {lost}")


@pytest.mark.parametrize("name", ["qwen3", "gpt-oss"])
def test_training_learns_the_reasoning_of_earlier_replies_by_default(name):
    found = each(CHAT, name, turns=DataConfig().turns)
    assert predictions(found.parts[0]) == expected(tokenizer_of(name), CHAT)
    assert found.flags == {}


@pytest.mark.parametrize(
    ("messages", "purpose", "like"),
    [
        (INLINE, "train", "each"),
        ([CHAT[0], reply("Take a coat."), *CHAT[2:4]], "train", "all"),
        (CHAT, "eval", "all"),
        (CHAT, "score", "all"),
    ],
)
def test_auto_renders_a_chat_once_unless_training_would_lose_reasoning(messages, purpose, like):
    found = {
        turns: windows(each(messages, purpose=purpose, turns=turns).parts[0])
        for turns in ("auto", "all", "each")
    }
    assert found["all"] != found["each"]
    assert found["auto"] == found[like]


def test_auto_renders_the_sides_of_a_pair_alike():
    plain = [reply("No."), user("Why?"), reply("So.")]
    pair = {"prompt": CHAT[:1], "chosen": CHAT[1:4], "rejected": plain}
    auto, by_reply = each(pair, turns="auto"), each(pair, turns="each")
    assert list(map(windows, auto.parts)) == list(map(windows, by_reply.parts))

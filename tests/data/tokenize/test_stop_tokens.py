"""A reply has one end token as a target if it ended, and none if its sampling was cut off."""

import pytest

from tests import field
from tests.cli import read_jsonl
from tests.data.tools import START, chatml, encode, gpt2, llama_style

EOS = 50256
REPLY = {"prompt": "6 x 7 =", "completion": " well"}


def targets(record, tokenizer=gpt2, **settings):
    result = encode(record, tokenizer, purpose="train", **settings)
    assert result.error is None and not result.flags
    return [tokenizer().decode(part.target_ids()) for part in result.parts]


@pytest.mark.parametrize(
    ("cells", "is_cut"),
    [
        ({"finish_reason": "length"}, True),
        ({"finish_reason": {"type": "length", "length": 1}}, True),
        ({"finishReason": "MAX_TOKENS"}, True),
        ({"stop_reason": "max_tokens"}, True),
        ({"done_reason": "length"}, True),
        ({"is_truncated": True}, True),
        ({"truncated": "TRUE"}, True),
        ({"status": "truncated"}, True),
        ({"meta_info": {"finish_reason": {"type": "length"}}}, True),
        ({"finish_reason": "stop", "stop_reason": None}, False),
        ({"finish_reason": "tool_calls"}, False),
        ({"truncated": False}, False),
        ({"status": "aborted"}, False),
    ],
)
def test_a_record_says_that_its_reply_was_cut(cells, is_cut):
    assert targets(REPLY | cells) == [" well" if is_cut else f" well{START}"]


def test_each_completion_of_a_group_or_pair_has_its_own_reason():
    expected = [f" a{START}", " b"]
    group = {"prompt": "Q", "completions": [" a", " b"]}
    assert targets(group | {"finish_reasons": ["stop", "length"]}) == expected
    pair = {"prompt": "Q", "chosen": " a", "rejected": " b", "rejected_finish_reason": "length"}
    assert targets(pair) == expected
    assert "not which of the 2" in encode(group | {"finish_reason": "length"}).error


def test_an_end_token_that_another_tool_appended_to_a_cut_reply_is_no_target():
    cut = {"finish_reason": "length"}
    assert targets(REPLY | cut | {"completion": f" well{START}\n"}) == [" well"]
    assert targets(cut | {"prompt_ids": [5], "completion_ids": [880, EOS, EOS]}) == [" well"]
    assert targets(cut | {"input_ids": [5, 880, EOS]}) == [" well"]
    assert targets(cut | {"input_ids": [5, 880, EOS], "action_mask": [1, 1]}) == [" well"]


def test_a_chat_that_was_cut_keeps_the_end_tokens_of_its_earlier_replies():
    turns = zip(["user", "assistant"] * 2, ["Hi", "Hello", "Why?", "Well"], strict=True)
    messages = [{"role": role, "content": text} for role, text in turns]
    chat = {"messages": messages, "finish_reason": "length"}
    assert targets(chat, chatml) == ["Hello<|im_end|>Well"]


def test_a_line_break_after_eos_gives_no_second_eos():
    (pair,) = read_jsonl(field.INPUTS / "eos-then-newline.jsonl")
    assert targets(pair) == [f" Hello.{START}", f" Go away.{START}"]
    assert targets({"text": f"Hello.{START} \r\n"}) == [f"Hello.{START}"]
    (part,) = encode({"prompt": "The", "completion": " rain</s>\n"}, llama_style, "train").parts
    assert part.target_ids().tolist().count(2) == 1 and part.target_ids()[-1] == 2


def test_scoring_keeps_the_line_break_after_eos():
    (part,) = encode(REPLY | {"completion": f" well{START}\n"}).parts
    assert gpt2().decode(part.target_ids()) == f" well{START}\n"


def test_reasons_of_samples_that_the_record_does_not_score_cut_nothing():
    reasons = {"finish_reasons": ["stop", "length"]}
    turns = [{"role": role, "content": "Hi"} for role in ("user", "assistant")]
    assert targets(REPLY | reasons) == [f" well{START}"]
    assert targets({"messages": turns} | reasons, chatml) == ["Hi<|im_end|>"]
    assert targets({"messages": turns * 2} | reasons, chatml) == ["Hi<|im_end|>Hi"]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"completion": "choices.0.text"}, [f" a{START}"]),
        ({"completion": "choices.1.message.content"}, [" b"]),
        ({"completions": "choices.text"}, [f" a{START}", " b"]),
        ({"chosen": "choices.1.text", "rejected": "choices.0.text"}, [" b", f" a{START}"]),
    ],
)
def test_the_reason_beside_a_nested_reply_is_read(columns, expected):
    choices = [
        {"text": text, "message": {"content": text}, "finish_reason": reason}
        for text, reason in [(" a", None), (" b", "length")]
    ]
    assert targets({"prompt": "Q", "choices": choices}, columns=columns) == expected

"""A completion that runs into its prompt's last word."""

import pytest

from tests.data.tools import chatml, encode, gpt2, llama_style, spelled

NO_SPACE = {
    "prompt": "A man opens a tin and",
    "completions": ["pours the soup.", "flies off."],
    "label": 0,
}


def flagged(prompt, completion, tokenizer=gpt2):
    return "missing-space" in encode({"prompt": prompt, "completion": completion}, tokenizer).flags


@pytest.mark.parametrize("style", [gpt2, chatml, llama_style])
def test_completions_without_their_space_are_flagged_and_the_setting_adds_it(style):
    assert "'andpours'" in encode(NO_SPACE, style).flags["missing-space"]
    mended = encode(NO_SPACE, style, add_space=True)
    by_hand = encode({**NO_SPACE, "completions": [" pours the soup.", " flies off."]}, style)
    assert (spelled(mended, style), mended.flags) == (spelled(by_hand, style), {})
    assert [part.num_bytes for part in mended.parts] == [16, 11]


@pytest.mark.parametrize(
    ("prompt", "completion"),
    [
        ("A man is on a roof. he", "is sitting."),
        ("Karla could listen to", "herself"),  # a token spans this join
        ("Katherine can't", "help"),
        ("The answer is", "42"),
        ("Он открыл банку и", "налил суп."),
        ("उसने डिब्बा खोला", "और"),  # the prompt ends with a vowel mark
    ],
)
def test_words_that_touch(prompt, completion):
    assert flagged(prompt, completion)


def test_either_side_of_a_pair_counts():
    pair = {"prompt": "He opens it and", "chosen": " pours", "rejected": "flies"}
    assert list(encode(pair).flags) == ["missing-space"]
    assert [target for _, target in spelled(encode(pair, add_space=True))] == [" pours", " flies"]


UNTOUCHED = [
    ("他打开罐头", "倒出汤"),
    ("東京は", "Tokyo"),
    ("我用Python", "写"),
    ("เขาเปิดกระป๋อง", "และเท"),
    ("Hello", ", world"),
    ("Hello", " world"),
    ("Hello\n", "world"),
    ("don'", "t"),
    ('He said "', "yes"),
    ("print(", "x)"),
    ("It is 3.", "14"),
    ("my", "_name"),
    ("", "Hello"),
    ("Hello", ""),
]


@pytest.mark.parametrize(("prompt", "completion"), UNTOUCHED)
def test_joints_that_need_no_space_get_neither_flag_nor_space(prompt, completion):
    record = {"prompt": prompt, "completion": completion}
    assert not flagged(prompt, completion)
    assert spelled(encode(record, add_space=True)) == spelled(encode(record))


@pytest.mark.parametrize(
    ("prompt", "completion"),
    [
        ("hello wor", "ld"),
        ("Answer:", "Paris"),
        ("x = self.get", "Name"),
        ("def get", "Name(self):"),
        ("from 19", "87"),
        ("서울", "은 크다"),
        ("ACGT" * 20, "TTGA"),
    ],
)
def test_no_alarm_for_a_split_word_punctuation_code_or_data(prompt, completion):
    assert not flagged(prompt, completion)


def test_the_setting_also_adds_a_space_after_a_clause():
    record = {"prompt": "He sits on a roof.", "completion": "then he"}
    assert spelled(encode(record, add_space=True))[0][1] == " then he"


def test_an_implicit_prompt_raises_no_alarm():
    assert encode({"chosen": "She helps herself.", "rejected": "She helps himself."}).flags == {}

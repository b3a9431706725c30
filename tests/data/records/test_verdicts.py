import numpy as np
import pytest

from tests.data.tools import chatml, encode, spelled

NINE = {"prompt": "Two and two make", "completion": " nine."}
CHAT = [{"role": "user", "content": "Two and two?"}, {"role": "assistant", "content": "Nine."}]


@pytest.mark.parametrize(
    "record",
    [
        {**NINE, "label": False},
        {**NINE, "Label": "FALSE"},
        {**NINE, "label": np.False_},
        {**NINE, "desirable": 0},
        {"instruction": "Two and two?", "output": "Nine.", "kto_tag": False, "label": 3},
        {"messages": CHAT, "label": False},
        {"prompt": CHAT[:1], "completion": CHAT[1:], "label": False},
        {"prompt_ids": [5], "completion_ids": [6, 7], "label": False},
        {"input_ids": [5, 6, 7], "completion_mask": [0, 1, 1], "label": False},
    ],
)
def test_a_row_labelled_false_is_scored_but_neither_learnt_nor_evaluated(record):
    scored = encode(record, chatml)
    assert (list(scored.flags), scored.parts[0].num_targets > 0) == (["undesirable"], True)
    for purpose in ("train", "eval"):
        for settings in ({}, {"max_length": 2, "truncate": "error"}):
            result = encode(record, chatml, purpose, **settings)
            assert (result.error, list(result.flags)) == (None, ["undesirable"])
            assert [part.num_targets for part in result.parts] == [0]


@pytest.mark.parametrize(
    "record",
    [
        *({**NINE, "label": label} for label in (True, "true", 1, 4, "maths", "")),
        {"text": "Nine.", "label": False},
        {"input_ids": [5, 6], "label": False},
        {"prompt_ids": [5], "completion_ids": [[6], [7]], "label": 0},
    ],
)
def test_other_labels_change_nothing(record):
    result = encode(record, purpose="eval")
    assert (result.flags, result.parts[0].num_targets > 0) == ({}, True)


def test_a_zero_counts_as_false_once_its_column_is_named():
    unsure = encode({**NINE, "label": 0}, purpose="eval")
    assert spelled(unsure) == [("Two and two make", " nine.")]
    assert "set data.columns.label=label" in unsure.flags["unread-column"]
    for name in ("label", "good"):
        assert list(encode({**NINE, name: 0}, columns={"label": name}).flags) == ["undesirable"]
    assert encode({**NINE, "label": False}, columns={"label": "none"}).flags == {}
    assert list(encode({**NINE, "kto_tag": "maybe"}).flags) == ["unread-column"]


def test_of_a_labelled_group_only_the_right_completion_is_evaluated():
    group = {"prompt": "Two and two make", "completions": [" nine.", " four.", " six."], "label": 1}
    assert spelled(encode(group, purpose="eval")) == [("Two and two make", " four.")]
    assert len(encode(group).parts) == 3
    rewarded = encode(group, purpose="eval", also_read=["rewards", "action_log_probs"])
    assert len(rewarded.parts) == 3

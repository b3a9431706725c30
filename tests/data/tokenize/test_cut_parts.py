"""Windows that are made when they are read."""

import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqtool.audit import view
from seqtool.data.tokenize import parts
from tests.data.tools import PROSE, encode, gpt2, llama_style, protocol, windows


@pytest.mark.parametrize("style", [gpt2, llama_style])
@pytest.mark.parametrize("name", ["default", "lm_eval", "hf_guide"])
@given(window=st.integers(6, 30), stride=st.integers(1, 5))
def test_they_are_the_windows_that_arrays_would_hold(style, name, window, stride):
    found = []
    for repeats in (0, 10**9):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(parts, "_MOST_REPEATS", repeats)
            rule = protocol(name, window=window, stride=stride)
            found += encode({"text": PROSE}, style, rule=rule).parts
    lazy, plain = found
    assert (isinstance(lazy.examples, list), isinstance(plain.examples, list)) == (False, True)
    assert windows(lazy) == windows(plain)
    assert [e.num_targets for e in lazy.examples] == [e.num_targets for e in plain.examples]
    assert lazy.target_ids().tolist() == plain.target_ids().tolist()
    assert (lazy.num_targets, lazy.tokens_hash()) == (plain.num_targets, plain.tokens_hash())


def test_271_kb_at_stride_1_are_held_and_sent_to_other_ranks_once():
    record = encode({"text": PROSE * 1600}, llama_style, rule=protocol(stride=1))
    (part,) = record.parts
    assert len(part.examples) == part.num_targets - 1023
    assert len(pickle.dumps(record)) < 50 * part.num_targets  # a window's arrays have 9 KB


def test_a_window_is_found_again_and_keeps_its_columns():
    (part,) = encode({"text": PROSE}, rule=protocol(window=8, stride=1)).parts
    part.examples[3].columns = {"weights": [2.0]}
    assert [example.columns for example in part.examples[2:4]] == [None, {"weights": [2.0]}]
    assert part.examples.index(part.examples[-1]) == len(part.examples) - 1
    assert len({*part.examples, *part.examples}) == len(part.examples)


def test_a_row_that_is_asked_for_says_how_many_windows_are_not_shown(monkeypatch):
    monkeypatch.setattr(view, "_MOST_SHOWN_TOKENS", 27)
    record = encode({"text": "a" + " b" * 19}, rule=protocol(window=8, stride=1))
    shown = view.show_record(record)
    assert len(shown.lines) == 3
    assert shown.title.endswith(", the first 3 of its 13 sequences")

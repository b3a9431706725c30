import copy
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import ByT5Tokenizer

from seqtool.data import tokenizer as tokenizing
from seqtool.data.tokenize import parts
from seqtool.errors import ConfigError
from tests import models
from tests.data.tools import (
    PROSE,
    chatml,
    encode,
    encoder,
    gpt2,
    llama_style,
    protocol,
    rows,
    spelled,
    windows,
)

EOS = "<|endoftext|>"


@pytest.mark.parametrize(
    ("prompt", "completion", "expected"),
    [("hello wor", "ld", ("hello", " world")), ("The sky is ", "blue", ("The sky is", " blue"))],
)
def test_a_token_that_spans_the_join_is_scored_and_flagged(prompt, completion, expected):
    result = encode({"prompt": prompt, "completion": completion})
    assert (spelled(result), list(result.flags)) == ([expected], ["boundary-merge"])
    assert result.parts[0].num_bytes == len(expected[1])


def test_trimmed_offsets_hide_no_merge():
    pythia = models.tokenizer(models.PYTHIA)
    assert "boundary-merge" in encode({"prompt": "It is ", "completion": "blue"}, pythia).flags
    result = encode({"prompt": "It is", "completion": " blue "}, pythia, offsets=True)
    assert (result.flags, result.parts[0].spans.tolist()) == ({}, [[5, 10], [10, 11]])


@pytest.mark.parametrize("style", [gpt2, llama_style])
@given(join=st.integers(len("The"), len(PROSE) - 1))
def test_prompt_and_completion_are_tokenised_together(style, join):
    whole = style()(PROSE, return_offsets_mapping=True)
    scored = [
        i for i, (_, end) in zip(whole.input_ids, whole.offset_mapping, strict=True) if end > join
    ]
    result = encode({"prompt": PROSE[:join], "completion": PROSE[join:]}, style)
    assert windows(result.parts[0]) == [(whole.input_ids, scored)]
    spanned = any(start < join < end for start, end in whole.offset_mapping)
    assert ("boundary-merge" in result.flags) == spanned


def test_an_empty_prompt_gets_a_start_token():
    assert spelled(encode({"prompt": "", "completion": "Hi there"})) == [(EOS, "Hi there")]
    result = encode({"prompt": "", "completion": "The"}, llama_style)
    assert spelled(result, llama_style) == [("<s>", " The")]
    # One side swallows the whole prompt, and both must have the same context.
    group = encode({"prompt": "wor", "completions": ["ld", "!"]})
    assert spelled(group) == [(EOS, "world"), (EOS + "wor", "!")]


@pytest.mark.parametrize(
    "record", [{"text": "<s>The rain"}, {"prompt": "<s>", "completion": "The rain"}]
)
def test_exactly_one_bos(record):
    result = encode(record, llama_style)
    assert spelled(result, llama_style) == [("<s>", " The rain")]
    assert (list(result.flags), result.parts[0].num_bytes) == (["double-bos"], 8)


def test_eos_is_a_target_once_and_only_on_request():
    for text in ("Hi", "Hi" + EOS):
        for record in ({"text": text}, {"prompt": "", "completion": text}):
            result = encode(record, purpose="train")
            assert (spelled(result), result.flags) == ([(EOS, "Hi" + EOS)], {})
            assert result.parts[0].num_bytes == 2
    assert list(encode({"text": "Hi"}, purpose="train", append_eos=False).flags) == ["missing-eos"]
    adds_eos = llama_style(adds_eos=True)
    for append_eos, expected in ((False, " The"), (True, " The</s>")):
        result = encode({"text": "The"}, adds_eos, append_eos=append_eos)
        assert spelled(result, llama_style) == [("<s>", expected)]


@pytest.mark.parametrize("purpose", ["score", "train"])
def test_empty_text_has_nothing_to_score(purpose):
    result = encode({"text": ""}, purpose=purpose)
    assert (result.error, list(result.flags)) == (None, ["no-targets"])
    assert result.parts[0].num_bytes == 0


def test_special_tokens_inside_text_are_flagged():
    plain, odd = encoder().encode(rows([{"text": "a b"}, {"text": f"a{EOS}b"}]))
    assert (plain.flags, list(odd.flags)) == ({}, ["special-token"])


def test_spans_index_the_text_that_was_tokenised():
    record = {"prompt": "Un café", "completion": " au lait"}
    (part,) = encode(record, offsets=True, append_eos=True).parts
    assert ["Un café au lait"[a:b] for a, b in part.spans] == [" au", " l", "ait", ""]
    (part,) = encode({"text": PROSE}, rule=protocol(window=5, stride=2), offsets=True).parts
    assert "".join(PROSE[a:b] for a, b in part.spans) == PROSE
    assert encode(record).parts[0].spans is None


def test_a_tokenizers_padding_and_truncation_neither_matter_nor_change():
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    records = [{"text": "a"}, {"text": PROSE}, {"prompt": PROSE, "completion": " b"}]
    records.append({"messages": chat})
    odd = copy.deepcopy(chatml())
    odd.padding_side = odd.truncation_side = "left"
    odd.backend_tokenizer.enable_padding(direction="left", length=80)
    odd.backend_tokenizer.enable_truncation(3, direction="left")
    before = odd.backend_tokenizer.padding, odd.backend_tokenizer.truncation
    together = [windows(result.parts[0]) for result in encoder(odd).encode(rows(records))]
    assert together == [windows(encode(record, chatml).parts[0]) for record in records]
    assert (odd.backend_tokenizer.padding, odd.backend_tokenizer.truncation) == before


def test_a_slow_tokenizer():
    slow = ByT5Tokenizer()  # has EOS and no BOS
    (part,) = encode({"prompt": "aé", "completion": "cd"}, slow).parts
    assert windows(part) == [([byte + 3 for byte in "aécd".encode()], [102, 103])]
    (part,) = encode({"text": "abcdef"}, slow, max_length=4, truncate="right").parts
    assert (windows(part), part.num_bytes) == ([([1, 100, 101, 102], [100, 101, 102])], 3)
    with pytest.raises(ConfigError, match="needs a fast tokenizer"):
        encoder(slow, offsets=True)


def test_a_tokenizer_with_nothing_to_start_from():
    bare = copy.deepcopy(llama_style())
    bare.backend_tokenizer.post_processor = None
    bare.bos_token = bare.eos_token = None
    assert "protocol.bos=never" in encode({"text": "The rain"}, bare).error
    assert "neither BOS nor EOS" in encode({"prompt": "", "completion": "The"}, bare).error
    assert encode({"text": "The rain"}, bare, rule=protocol(bos="never")).parts[0].num_bytes == 5


stretches = st.sampled_from(
    [PROSE, PROSE[::-1], "7" * 301, " " * 233, "ab" * 211, "東京🙂" * 40, "\n \n" * 50, EOS, "<s>"]
)


@pytest.mark.parametrize("style", [gpt2, chatml, llama_style])
@given(pieces=st.lists(stretches, min_size=3, max_size=12))
def test_a_long_text_in_pieces_has_the_tokens_of_one_call(style, pieces):
    text = "".join(pieces)
    whole = style()(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizing, "_PIECE", 256)
        patch.setattr(tokenizing, "_OVERLAP", 96)
        subject = tokenizing.TextTokenizer(style())
        (own,) = subject.encode([text], offsets=True)
        (joined,) = subject.encode_joined([text], [len(text) // 2], offsets=False)
    assert own.ids.tolist() == joined.ids.tolist() == whole.input_ids
    assert list(map(tuple, own.offsets.tolist())) == whole.offset_mapping
    assert joined.first == sum(end <= len(text) // 2 for _, end in whole.offset_mapping)


@given(st.text("aé \n\u2003", max_size=20))
def test_words_counted_in_slices(text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "_COUNTED_AT_ONCE", 3)
        assert parts.size_of(text) == (len(text.encode()), len(text.split()))
        assert parts.size_of(text, "regex")[1] == len(re.split(r"\s+", text))

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqtool.config import ProtocolConfig
from seqtool.errors import ConfigError
from tests.data.tools import (
    PROSE,
    encode,
    encoder,
    gpt2,
    llama_style,
    protocol,
    rows,
    windows,
)

TEN = "a b c d e f g h i j"
styles = pytest.mark.parametrize("style", [gpt2, llama_style])
texts = st.integers(1, len(PROSE)).map(lambda end: PROSE[:end])


def run(texts, style, rule):
    subject = encoder(style, "eval", rule)
    return subject.encode(list(subject.prepare(rows([{"text": text} for text in texts]))))


def test_the_default_preset_is_the_schemas_default():
    assert protocol() == ProtocolConfig()


@pytest.mark.parametrize(
    ("stride", "expected"),
    [
        (4, [("^abcd", "abcd"), ("defgh", "efgh"), ("hij", "ij")]),
        (3, [("^abcd", "abcd"), ("cdefg", "efg"), ("fghij", "hij")]),
    ],
)
def test_ten_tokens_in_windows_of_four(stride, expected):
    (part,) = encode({"text": TEN}, rule=protocol(window=4, stride=stride)).parts
    letters = [
        tuple(gpt2().decode(ids).replace("<|endoftext|>", "^").replace(" ", "") for ids in window)
        for window in windows(part)
    ]
    assert letters == expected
    assert (part.num_bytes, part.num_words) == (19, 10)


@styles
@given(text=texts, window=st.integers(2, 12), data=st.data())
def test_default_scores_each_token_once_with_bos_in_each_window(style, text, window, data):
    ids = style()(text, add_special_tokens=False).input_ids
    bos = [1] if style is llama_style else []
    stride = data.draw(st.integers(1, window - len(bos)))
    expected = [([style().bos_token_id, *ids[:window]], ids[:window])]
    for first in range(window, len(ids), stride):
        context = ids[first - (window + 1 - stride - len(bos)) : first]
        expected.append((bos + context + ids[first : first + stride], ids[first : first + stride]))
    (result,) = run([text], style, protocol(window=window, stride=stride))
    assert (windows(result.parts[0]), result.flags) == (expected, {})
    assert result.parts[0].num_bytes == len(text.encode())


@styles
@given(text=texts, window=st.integers(2, 12), data=st.data())
def test_hf_guide(style, text, window, data):
    stride = data.draw(st.integers(1, window))
    documents = [text, "", "The end."]
    ids = style()("\n\n".join(documents)).input_ids
    expected, covered = [], set()
    for begin in range(0, len(ids), stride):
        positions = range(begin, min(begin + window, len(ids)))
        if new := [ids[at] for at in positions[1:] if at not in covered]:
            expected.append((ids[begin : begin + window], new))
        covered.update(positions)
    (result,) = run(documents, style, protocol("hf_guide", window=window, stride=stride))
    assert windows(result.parts[0]) == expected


@pytest.mark.parametrize("style", [gpt2, llama_style, lambda: llama_style(adds_eos=True)])
@given(text=texts, window=st.integers(1, 12), spelled_bos=st.booleans())
def test_lm_eval(style, text, window, spelled_bos):
    tokenizer = style()
    text = (tokenizer.bos_token if spelled_bos else " ") + text
    # lm-eval puts its prefix before the tokenizer's own BOS, and scores that one.
    ids = [tokenizer.bos_token_id, *tokenizer(text, add_special_tokens=not spelled_bos).input_ids]
    expected = []
    for first in range(1, len(ids), window):
        end = min(first + window, len(ids))
        expected.append((ids[:end][-window - 1 :], ids[first:end]))
    (part,) = run([text], tokenizer, protocol("lm_eval", window=window))[0].parts
    assert windows(part) == expected
    assert (part.num_bytes, part.num_words) == (len(text.encode()), len(re.split(r"\s+", text)))


@styles
@pytest.mark.parametrize("size", [4, 8, 14])
def test_llama_cpp(style, size):
    ids = style()(PROSE).input_ids
    expected = []
    for number in range(len(ids) // size):
        chunk = ids[number * size : (number + 1) * size]
        if style is llama_style:
            chunk[0] = 1
        expected.append((chunk, chunk[-(size // 2 - 1) :]))
    (result,) = run(PROSE.split("\n"), style, protocol("llama_cpp", window=size))
    assert windows(result.parts[0]) == expected


def test_a_stream_shorter_than_a_chunk_has_no_targets():
    assert "no-targets" in run([PROSE], gpt2, protocol("llama_cpp"))[0].flags


@styles
@pytest.mark.parametrize("name", ["hf_guide", "llama_cpp"])
@pytest.mark.parametrize("window", [4, 6, 10])
def test_bytes_are_those_of_the_scored_tokens_even_inside_a_character(style, name, window):
    (part,) = run(["東京は晴れ 🙂 and naïve 鬱蒼 — ok"], style, protocol(name, window=window))[
        0
    ].parts
    pieces = style().convert_ids_to_tokens(part.target_ids().tolist())
    if style is gpt2:
        expected = sum(map(len, pieces))  # its vocabulary spells each byte as one character
    else:
        expected = sum(
            1 if p.startswith("<0x") else len(p.replace("▁", " ").encode()) for p in pieces
        )
        expected -= name == "hf_guide"  # the leading space is the tokenizer's, not the text's
    assert part.num_bytes == expected


def test_a_stream_passes_bad_rows_on_and_refuses_other_shapes():
    subject = encoder(gpt2, "eval", protocol("hf_guide"), columns={"text": "body"})
    given = rows([{"body": "a"}, {"body": 3}, {"Body": "b"}])
    bad, joined = subject.encode(list(subject.prepare(given)))
    assert (bad.row.index, bad.error) == (1, "'text' must be text, not a number.")
    assert joined.parts[0].examples[0].tokens.tolist() == gpt2()("a\n\nb").input_ids
    assert list(subject.prepare([])) == []
    subject = encoder(gpt2, "eval", protocol("llama_cpp"))
    (refused,) = subject.prepare(rows([{"prompt": "a", "completion": "b"}]))
    assert "joins plain text, and this is a completion record" in refused.error
    with pytest.raises(ConfigError, match="no scores of their own"):
        list(encoder(rule=protocol("hf_guide")).prepare(rows([{"text": "a"}] * 2)))


@pytest.mark.parametrize(("bos", "starts"), [("True", [50256, 50256]), ("never", [64, 304])])
def test_bos_can_be_forced(bos, starts):
    (part,) = encode({"text": TEN[:13]}, rule=protocol(window=4, bos=bos)).parts
    assert [tokens[0] for tokens, _ in windows(part)] == starts
    assert part.num_bytes == len(gpt2().decode(part.target_ids()))


@pytest.mark.parametrize(
    ("style", "rule", "data", "cause"),
    [
        (gpt2, protocol(window=1025), {}, "beyond the model's context of 1024"),
        (gpt2, protocol(window=4, stride=5), {}, "protocol.stride=4 or less"),
        (gpt2, protocol(stride=2000), {}, "protocol.stride=1024 or less"),
        (llama_style, protocol(window=4, stride=4), {}, "BOS takes a place"),
        (llama_style, protocol(window=1), {}, "no room for a target"),
        (gpt2, protocol("llama_cpp", stride=8), {}, "takes no stride"),
        (gpt2, protocol("hf_guide"), {"group_by": "topic"}, "joins all rows"),
        (gpt2, protocol(bos="alway"), {}, "Did you mean 'always'"),
        (gpt2, protocol(), {"max_length": 2000}, "beyond the model's context"),
        (None, protocol(), {"squash": True}, "data.mask_left"),
    ],
)
def test_settings_that_cannot_work(style, rule, data, cause):
    with pytest.raises(ConfigError, match=cause):
        encoder(style, rule=rule, **data)


def test_default_windows():
    def window(name, context, **data):
        return encoder(rule=protocol(name), context=context, **data).protocol()["window"]

    assert [window("default", context) for context in (512, 8192, None)] == [512, 4096, 4096]
    assert [window("lm_eval", context) for context in (8192, None)] == [8192, 2048]
    assert window("default", 512, max_length=64) == 63


def test_the_fingerprint_follows_the_rules_and_not_the_tokenizer():
    def fingerprint(rule, style=gpt2, **settings):
        return encoder(style, rule=rule, **settings).protocol()["fingerprint"]

    assert fingerprint(protocol()) == fingerprint(protocol(), llama_style, context=2048)
    assert fingerprint(protocol(window=64)) == fingerprint(protocol(window=64, stride=64))
    rules = [protocol(name) for name in ("default", "hf_guide", "lm_eval", "llama_cpp")]
    rules += [protocol(window=64), protocol(stride=64), protocol(bos="never")]
    distinct = {fingerprint(rule) for rule in rules} | {fingerprint(protocol(), max_length=9)}
    assert len(distinct) == len(rules) + 1


def test_settings_are_resolved():
    settings = json.loads(json.dumps(encoder(llama_style, "train", context=64).settings()))
    expected = {
        "protocol.window": 64,
        "protocol.stride": 63,
        "data.max_length": 64,
        "data.truncate": "right",
        "data.append_eos": True,
        "start_token": 1,
        "chat_template": None,
    }
    assert expected.items() <= settings.items()

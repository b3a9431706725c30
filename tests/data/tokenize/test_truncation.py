import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqtool.config import DataConfig
from seqtool.data.tokenize.encoder import Encoder
from seqtool.data.tokenize.parts import PartBuilder
from seqtool.data.tokenize.windows import fit
from seqtool.errors import BadRecord
from seqtool.types import TokenizedSequence, TokenizerInfo
from tests.data.tools import (
    PROSE,
    chatml,
    encode,
    gpt2,
    llama_style,
    protocol,
    rows,
    spelled,
    windows,
)

PAIR = {"prompt": "a b c d e", "chosen": " x", "rejected": " y z w"}


def test_left_gives_a_pair_one_cut_of_its_prompt():
    result = encode(PAIR, max_length=5)
    assert spelled(result) == [(" d e", " x"), (" d e", " y z w")]
    assert "3 tokens of the oldest context" in result.flags["truncated"]
    assert encode(PAIR, max_length=8).flags == {}


def test_right_drops_the_end_with_its_bytes_and_reports_the_lost_stop_token():
    result = encode(PAIR, purpose="train", max_length=7)
    assert spelled(result) == [("a b c d e", " x<|endoftext|>"), ("a b c d e", " y z")]
    assert [(part.num_bytes, part.num_words) for part in result.parts] == [(2, 1), (4, 2)]
    assert set(result.flags) == {"truncated", "missing-eos"}


def test_error_names_the_length():
    for record in (PAIR, {"text": "a b c d e f g"}):
        error = encode(record, max_length=7, truncate="error").error
        assert "has 8 tokens, over data.max_length=7" in error


def test_a_document_is_cut_from_the_right_or_windowed_from_the_left():
    record = {"text": "a b c d é f"}
    cut = encode(record, purpose="train", context=6, truncate="right")
    assert (spelled(cut)[0][1], cut.parts[0].num_bytes) == ("a b c d é", 10)
    assert set(cut.flags) == {"truncated", "missing-eos"}
    whole = encode(record, purpose="train", context=4, truncate="left")
    assert gpt2().decode(whole.parts[0].target_ids()) == "a b c d é f<|endoftext|>"


@pytest.mark.parametrize("style", [gpt2, llama_style])
@given(join=st.integers(10, len(PROSE) - 1), limit=st.integers(3, 40))
def test_left_loses_no_target_and_keeps_bos(style, join, limit):
    record = {"prompt": PROSE[:join], "completion": PROSE[join:]}
    (whole,) = encode(record, style).parts
    (cut,) = encode(record, style, max_length=limit).parts
    assert cut.target_ids().tolist() == whole.target_ids().tolist()
    assert cut.num_bytes == whole.num_bytes
    ids, bos = whole.examples[0].tokens.tolist(), [1] if style is llama_style else []
    end = len(ids) - whole.num_targets
    for tokens, targets in windows(cut):
        end += len(targets)
        assert len(tokens) - len(bos) > len(targets)
        assert tokens == bos + ids[end - len(tokens) + len(bos) : end]
    assert len(cut.examples[0].tokens) == min(limit, len(ids))


def test_ids_that_start_with_bos_are_cut_as_their_text_is():
    completion = {"prompt": PROSE[:90], "completion": PROSE[90:99]}
    (part,) = encode(completion, llama_style).parts
    ids, count = part.examples[0].tokens.tolist(), part.num_targets
    as_ids = {"prompt_ids": ids[:-count], "completion_ids": ids[-count:]}
    document = {"input_ids": llama_style().encode(PROSE)}
    for text, tokens in ((completion, as_ids), ({"text": PROSE}, document)):
        cuts = [
            windows(encode(record, llama_style, rule=protocol(window=11), max_length=12).parts[0])
            for record in (text, tokens)
        ]
        assert cuts[0] == cuts[1]
        assert {kept[0] for kept, _ in cuts[1]} == {llama_style().bos_token_id}


def chat(question, answer):
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": turns}


def test_a_chat_whose_question_fills_the_limit():
    record = chat("word " * 200, "Yes")
    assert {"no-targets", "truncated"} <= set(encode(record, chatml, "train", max_length=64).flags)
    kept = encode(record, chatml, "eval", max_length=64)
    assert spelled(kept, chatml)[0][1] == "Yes<|im_end|>"
    assert len(kept.parts[0].examples[0].tokens) == 64


def test_left_keeps_a_bos_that_only_the_template_writes():
    tokenizer = copy.copy(gpt2())
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    )
    record = chat("word " * 20, "Yes")
    own = encode(record, tokenizer, max_length=8).parts[0].examples[0].tokens
    assert (own[0], len(own)) == (tokenizer.bos_token_id, 8)
    # SmolLM2's BOS is the header of every turn.
    assert spelled(encode(record, chatml, max_length=12), chatml)[0][0].startswith(" word")


def test_a_cut_inside_a_reply():
    result = encode(chat("Hi", "go" + " on" * 99), chatml, "train", max_length=64)
    ((_, targets),) = spelled(result, chatml)
    assert targets == "go" + " on" * (result.parts[0].num_targets - 1)
    assert (result.parts[0].num_bytes, set(result.flags)) == (
        len(targets),
        {"truncated", "missing-eos"},
    )


@pytest.mark.parametrize("truncate", ["left", "right"])
@pytest.mark.parametrize("limit", range(2, 14))
@pytest.mark.parametrize("scored", [[11, 12], [1, 11, 12], [1]])
def test_no_cut_falls_inside_an_image(truncate, limit, scored):
    tokens = np.arange(14)
    image = (tokens >= 3) & (tokens < 8)
    images = {"pixel_values": np.ones((5, 2)), "mm_token_type_ids": image.astype(int)}
    uncut = TokenizedSequence(tokens, np.isin(tokens, scored), images=images, image_tokens=image)
    flags = {}
    try:
        (kept,) = fit([uncut], limit, truncate, None, flags)
    except BadRecord:
        assert (truncate, scored) == ("left", [1, 11, 12]) and limit < 13
        return
    (example,) = PartBuilder(None, "split", False).cut(uncut, kept, []).examples[-1:]
    assert len(example.tokens) <= limit
    assert image[example.tokens].sum() == (5 if example.images else 0)
    assert ("images" in flags["truncated"]) == (example.images is None)
    if example.images:
        assert example.images["mm_token_type_ids"].tolist() == image[example.tokens].tolist()


@pytest.mark.parametrize("truncate", ["left", "right", "error"])
def test_the_side_that_sft_does_not_use_has_no_say_in_the_cut(truncate):
    prompt = list(range(10))
    pair = {"prompt": prompt, "chosen": [20, 21], "rejected": list(range(30, 60))}
    data = DataConfig(max_length=16, truncate=truncate)
    sft = Encoder(TokenizerInfo(None, 100, 64), data, protocol(), "train", chosen_only=True)
    (result,) = sft.encode(rows([pair]))
    chosen, rejected = result.parts
    assert (windows(chosen), result.flags) == ([([*prompt, 20, 21], [20, 21])], {})
    assert rejected.num_targets == (30 if truncate == "left" else 6)
    assert max(len(example.tokens) for example in rejected.examples) == 16
    (swapped,) = sft.encode(rows([{**pair, "chosen": pair["rejected"], "rejected": [20]}]))
    assert "truncated" in swapped.flags

"""A long prompt is tokenised and held once, and every completion keeps its joint tokens."""

import pickle
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from seqtool.data import tokenizer as tokenizing
from seqtool.data.tokenize import texts
from seqtool.types import Continuation, TokenizedSequence
from tests import models as real
from tests.data.tools import PROSE, chatml, encode, gpt2, llama_style, windows

STRETCHES = [
    *(PROSE, PROSE[:61], PROSE[::-1], "word " * 70, "7" * 101, "٣" * 70, "ab" * 90, "東京🙂" * 20),
    *(" " * 133, "\n \n" * 30, "\n", " ", "12", "a", "e\u0301", "\u0301", "'", "s", "ld", ""),
    *("<|endoftext|>", "<|endof", "text|>", "<s>", "</s>"),
]
prompts = st.lists(st.sampled_from(STRETCHES), max_size=4).map(lambda s: "".join([PROSE * 2, *s]))
completions = st.lists(st.sampled_from(STRETCHES), max_size=2).map("".join)


def _trained(model, trainer, pre_tokenizer):
    backend = Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizer
    backend.train_from_iterator([*STRETCHES, PROSE * 2], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@cache
def unigram(split=True):
    """SentencePiece's other model. Without `split`, nothing proves that a token is settled."""
    trainer = trainers.UnigramTrainer(
        vocab_size=150, special_tokens=["<unk>", "</s>"], unk_token="<unk>", show_progress=False
    )
    return _trained(models.Unigram(), trainer, pre_tokenizers.Metaspace(split=split))


@cache
def sentencepiece_bpe():
    """As Llama 2's, it knows no words, and here its tokens even span them."""
    trainer = trainers.BpeTrainer(vocab_size=220, special_tokens=["</s>"], show_progress=False)
    marks = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return _trained(models.BPE(), trainer, marks)


@cache
def digits_from_the_right():
    """A digit or a newline in the completion changes words far back in the prompt."""
    words = Regex(r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))| ?\p{L}+|\s*\n+|\s+")
    steps = [pre_tokenizers.Split(words, "isolated"), pre_tokenizers.ByteLevel(use_regex=False)]
    steps[1].add_prefix_space = False
    trainer = trainers.BpeTrainer(vocab_size=160, special_tokens=["</s>"], show_progress=False)
    return _trained(models.BPE(), trainer, pre_tokenizers.Sequence(steps))


STYLES = {
    "gpt2": gpt2,
    "smollm2": chatml,
    "pythia": lambda: real.tokenizer(real.PYTHIA),
    "llama": llama_style,
    "sentencepiece bpe": sentencepiece_bpe,
    "unigram": unigram,
    "unigram without words": lambda: unigram(split=False),
    "digits from the right": digits_from_the_right,
}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("piece", [tokenizing._PIECE, 400])
@given(prompt=prompts, sides=st.lists(completions, min_size=8, max_size=8))
def test_a_group_has_the_tokens_of_joint_calls(style, piece, prompt, sides):
    tokenizer = STYLES[style]()
    subject = tokenizing.TextTokenizer(tokenizer)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizing, "_PIECE", piece)
        patch.setattr(tokenizing, "_OVERLAP", 200)
        found = subject.encode_group(prompt, sides)
    joint = subject.encode_joined([prompt + s for s in sides], [len(prompt)] * len(sides), True)
    for side, own, expected in zip(sides, found, joint, strict=True):
        ids = tokenizer.encode(prompt + side, add_special_tokens=False, verbose=False)
        assert own.all_ids().tolist() == ids
        shared = len(ids) - len(own.ids)
        assert (shared + own.first, own.borrowed) == (expected.first, expected.borrowed)
        assert np.array_equal(own.offsets, expected.offsets[shared:])


def described(record):
    parts = record.parts
    examples = [(windows(p), p.target_ids().tolist(), p.tokens_hash()) for p in parts]
    sizes = [(p.num_targets, p.num_bytes, p.num_words) for p in parts]
    arrays = [None if a is None else a.tolist() for p in parts for a in (p.spans, p.kept)]
    return examples, sizes, arrays, record.flags, record.error


@pytest.mark.parametrize("style", [gpt2, llama_style, ByT5Tokenizer])
@given(
    prompt=st.tuples(st.sampled_from(["", "<s>"]), prompts).map("".join),
    sides=st.lists(completions, min_size=2, max_size=3),
    purpose=st.sampled_from(["score", "train"]),
    max_length=st.none() | st.integers(8, 300),
    truncate=st.sampled_from(["left", "right"]),
    offsets=st.booleans(),
)
def test_sharing_changes_no_example_size_or_flag(style, prompt, sides, offsets, **settings):
    tokenizer, found = style(), []
    for threshold in (0, 10**9):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(texts, "_SHARED_FROM", threshold)
            record = {"prompt": prompt, "completions": sides}
            found.append(
                encode(record, tokenizer, offsets=offsets and tokenizer.is_fast, **settings)
            )
    assert described(found[0]) == described(found[1])
    assert described(pickle.loads(pickle.dumps(found[0]))) == described(found[1])


class Counting:
    """A tokenizer's back end that adds up the characters it is given."""

    def __init__(self, backend):
        self.backend, self.characters = backend, 0

    def __getattr__(self, name):
        return getattr(self.backend, name)

    def encode(self, text):
        self.characters += len(text)
        return self.backend.encode(text)

    def encode_batch(self, batch):
        self.characters += sum(map(len, batch))
        return self.backend.encode_batch(batch)


@pytest.mark.parametrize("style", [gpt2, chatml, llama_style, unigram])
@pytest.mark.parametrize("prompt", [PROSE * 600, "word " * 20_000], ids=["prose", "one word"])
def test_a_20000_word_prompt_with_1000_completions_is_tokenised_once(style, prompt):
    subject = tokenizing.TextTokenizer(style())
    subject._backend = counting = Counting(subject._backend)
    found = subject.encode_group(prompt, [f" the {n}" for n in range(1000)])
    assert counting.characters < len(prompt) + 1000 * 400
    assert len({own.front for own in found}) == 1
    assert max(len(own.ids) for own in found) < 30


@pytest.mark.parametrize("context", [1024, 32768])
def test_it_is_held_and_sent_to_other_ranks_once(context):
    record = {"prompt": "word " * 20_000, "completions": [f"{n}." for n in range(1000)]}
    result = encode(record, context=context)
    assert len(result.parts) == 1000
    longest = len(gpt2().encode(record["prompt"] + "999.", verbose=False))
    lengths = [len(example.tokens) for example in result.examples()]
    assert max(lengths) == context if context < longest else lengths[-1] == longest
    assert len(pickle.dumps(result)) < 2 * 10**6  # its examples have 9 bytes a token: 9 to 180 MB


def test_a_change_to_a_joined_array_is_refused_rather_than_lost():
    prompt = TokenizedSequence(np.array([1, 2]), np.array([False, False]))
    joined = Continuation(prompt, TokenizedSequence(np.array([3]), np.array([True])))
    assert (joined.tokens.tolist(), joined.targets.tolist()) == ([1, 2, 3], [False, False, True])
    with pytest.raises(ValueError, match="read-only"):
        joined.targets[:] = False

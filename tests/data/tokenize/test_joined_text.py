"""A long joined text goes in pieces, and gives the record that it would give whole."""

import random
import resource
import tracemalloc
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from seqtool.config import DataConfig, IntervalConfig
from seqtool.data.loader import Loader
from seqtool.data.tokenize.encoder import Encoder
from seqtool.data.tokenize.joined_text import Piece
from seqtool.errors import RunError
from seqtool.metrics.evaluation import Evaluation
from seqtool.runtime.world import World
from seqtool.scoring.pools import Block
from seqtool.types import Progress, Row, TokenizerInfo, TokenScores
from tests.data.tokenize.test_groups import STRETCHES, STYLES, unigram
from tests.data.tools import PROSE, START, gpt2, llama_style, protocol, windows
from tests.ranks import in_ranks

SHORT = 400  # characters in a piece
DIGITS = "".join(random.Random(0).choices("0123456789", k=1500))
CJK = "".join(random.Random(0).choices("東京は晴れ鬱蒼とした森の中で。、🙂한국어", k=900))
LONG_RUNS = [DIGITS, CJK, "a" * 1301, " " * 1100, "ab" * 600, "\n \n  \t" * 200, "=-" * 333 + "="]


def _trained(model, trainer, pre_tokenizer, normalizer=None):
    backend = Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizer
    if normalizer is not None:
        backend.normalizer = normalizer
    backend.train_from_iterator([*STRETCHES, *LONG_RUNS, PROSE * 2], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@cache
def digits_in_threes(lookahead=""):
    """As Llama 3's, it splits a number by counting from its start, however far back that is."""
    words = Regex(
        r"\p{N}{1,3}" + lookahead + r"| ?\p{L}+| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+(?!\S)|\s+"
    )
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    steps = pre_tokenizers.Sequence([pre_tokenizers.Split(words, "isolated"), to_bytes])
    trainer = trainers.BpeTrainer(vocab_size=700, special_tokens=["</s>"], show_progress=False)
    return _trained(models.BPE(), trainer, steps)


@cache
def word_pieces():
    """No token holds a space, and a word of over 100 characters is unknown."""
    special = ["[UNK]", "</s>"]
    trainer = trainers.WordPieceTrainer(vocab_size=300, special_tokens=special, show_progress=False)
    model = models.WordPiece(unk_token="[UNK]")
    return _trained(model, trainer, pre_tokenizers.BertPreTokenizer(), normalizers.BertNormalizer())


@cache
def wordless_bpe():
    """As Llama 2's, it knows no words, and here its tokens even span them."""
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=["</s>"], show_progress=False)
    marks = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return _trained(models.BPE(), trainer, marks)


TOKENIZERS = {
    **{name: STYLES[name] for name in ("gpt2", "smollm2", "llama", "unigram")},
    "unigram without words": cache(lambda: unigram(split=False)),
    "wordless bpe": wordless_bpe,
    "digits from the right": cache(lambda: digits_in_threes(r"(?=(?:\p{N}{3})*(?!\p{N}))")),
    "llama with EOS": lambda: llama_style(adds_eos=True),
    "digits in threes": digits_in_threes,
    "word pieces": word_pieces,
    "slow": cache(ByT5Tokenizer),
}


def loader(records, tokenizer, rule, purpose="eval", size=None, **options):
    """`records` is a list, or a function that yields them."""

    def rows():
        for index, record in enumerate(records() if callable(records) else records):
            yield Row(index, f"data.jsonl, line {index + 1}", dict(record), size=len(str(record)))

    data = DataConfig(name="data", on_error="skip")
    vocabulary = TokenizerInfo(tokenizer, size or len(tokenizer), 1024)
    options = {"piece_length": SHORT} | options
    return Loader(data, rows, Encoder(vocabulary, data, rule, purpose, **options))


def described(blocks):
    """All that the commands read of each block's records."""
    described = []
    for number, block in enumerate(blocks):
        for record in block:
            row = record.row
            facts = [number, row.index, row.place, row.size, record.shape, record.error]
            facts += [list(record.flags.items()), record.stop_ids, record.weight]
            for part in record.parts:
                seams = [(example.continues, example.next_token) for example in part.examples]
                facts += [part.num_bytes, part.num_words, part.num_targets, windows(part), seams]
            described.append(facts)
    return described


def pieces_of(subject):
    return [row for row in subject.encoder.prepare(subject.rows()) if isinstance(row, Piece)]


def assert_as_if_whole(records, *arguments):
    """Return the number of pieces."""
    in_pieces = loader(records, *arguments)
    whole = loader(records, *arguments, whole_join=True)
    assert not pieces_of(whole)
    assert described(in_pieces.blocks(World())) == described(whole.blocks(World()))
    return len(pieces_of(in_pieces))


def random_case(seed, tokenizer):
    """Return records, a protocol and a purpose."""
    choose = random.Random(seed)
    special = [tokenizer.bos_token or "", tokenizer.eos_token]
    stretches = [*STRETCHES, *LONG_RUNS, *special, *[PROSE] * 25]
    texts = ["".join(choose.choices(stretches, k=choose.randrange(4))) for _ in range(25)]
    texts[0] = choose.choice(["", " ", *special, special[0] * 2]) + texts[0]
    texts[-1] += choose.choice(["", " \n", tokenizer.eos_token, tokenizer.eos_token + "\n"])
    if choose.random() < 0.2:
        texts = ["".join(texts)]
    rule = protocol(
        join=choose.choice(["", "\n", "\n\n", " ", tokenizer.eos_token]),
        layout=choose.choice(["sliding", "rolling", "strided", "chunks"]),
        bos=choose.choice(["auto", "always", "never", "tokenizer", "prefix"]),
        words=choose.choice(["split", "regex"]),
        window=choose.choice([7, 64, 500]),
    )
    if rule.layout != "chunks" and choose.random() < 0.5:
        rule.stride = rule.window * 2 // 3
    return [{"text": text} for text in texts], rule, choose.choice(["eval", "train"])


@pytest.mark.parametrize("style", TOKENIZERS)
def test_pieces_give_the_whole_texts_record(style):
    tokenizer = TOKENIZERS[style]()
    pieces = 0
    for seed in range(8):
        records, rule, purpose = random_case(f"{style} {seed}", tokenizer)
        pieces += assert_as_if_whole(records, tokenizer, rule, purpose)
    assert pieces > 30 or style == "unigram without words"


def test_unigram_without_words_is_cut_only_at_a_special_token():
    records = [{"text": PROSE * 3}] * 12
    assert assert_as_if_whole(records, unigram(split=False), protocol(join="\n")) == 0
    assert assert_as_if_whole(records, unigram(split=False), protocol(join="</s>")) > 8


@pytest.mark.parametrize("style", ["gpt2", "digits in threes", "digits from the right"])
def test_a_long_run_is_not_cut_out_of_step(style):
    for run in LONG_RUNS:
        records = [{"text": PROSE[shift:] + run + PROSE * 3} for shift in range(6)]
        assert assert_as_if_whole(records, TOKENIZERS[style](), protocol(join="")) > 1


@pytest.mark.parametrize("text", [PROSE * 40, CJK * 8, "hello world " * 600])
def test_one_long_row_is_cut_into_bounded_pieces_that_add_up(text):
    subject = loader([{"id": 7, "text": text}], gpt2(), protocol(join="\n"), "train")
    pieces = pieces_of(subject)
    assert "".join(piece.text for piece in pieces) == text
    assert max(len(piece.text) for piece in pieces) < 3 * SHORT
    assert sum(piece.size for piece in pieces) == next(subject.rows()).size

    # Each is encoded by itself, and the order does not matter.
    parts = [subject.encoder.encode([piece])[0].parts[0] for piece in pieces[::-1]][::-1]
    tokens = np.concatenate([part.examples[0].tokens for part in parts])
    assert tokens.tolist() == gpt2()(START + text + START, verbose=False).input_ids
    assert sum(part.num_bytes for part in parts) == len(text.encode())
    assert sum(part.num_words for part in parts) == len(text.split())
    ((record,),) = subject.blocks(World())
    assert record.row.fields["id"] == 7


def test_a_short_text_stays_one_row():
    subject = loader([{"text": PROSE}] * 3, gpt2(), protocol("hf_guide"))
    (row,) = subject.encoder.prepare(subject.rows())
    assert type(row) is Row and row.fields == {"text": "\n\n".join([PROSE] * 3)}


@pytest.mark.parametrize(
    ("records", "flags"),
    [
        ([{"text": PROSE}] * 20 + [{"text": START, "weight": 2}, {"text": PROSE}] * 9, 2),
        ([{"text": '{"role": "user", "content": "Hi"}'}] + [{"text": PROSE}] * 30, 1),
        ([{"text": PROSE * 30, "weight": 0}], 1),
        ([{"text": PROSE * 30, "finish_reason": "length"}], 0),
        ([{"text": PROSE}, {"text": 3}, {"prompt": "a", "completion": "b"}] * 30, 0),
    ],
)
def test_flags_and_bad_rows_are_as_for_the_whole_text(records, flags):
    arguments = gpt2(), protocol(join="\n"), "train"
    assert_as_if_whole(records, *arguments)
    (block,) = loader(records, *arguments).blocks(World())
    assert len(block[-1].flags) >= flags and block[-1].error is None


def test_an_id_out_of_range_is_named_near_its_row():
    records = [{"text": "The rain came, and we waited for it to end."}] * 300
    records[200] = {"text": f"It ended.{START}"}
    subject = loader(records, gpt2(), protocol("hf_guide"), size=50_000)
    ((record,),) = subject.blocks(World())
    assert f"The tokenizer reads the text {START!r} as that token" in record.error
    assert "id-out-of-range" in record.flags
    line, rest = record.row.place.removeprefix("data.jsonl, line ").split(" and the ")
    assert 185 < int(line) <= 201 <= int(line) + int(rest.split()[0])


def test_identity_follows_what_decides_the_records():
    def identity(rule=None, purpose="train", data=None, **options):
        vocabulary = TokenizerInfo(gpt2(), options.pop("size", 50_257), 1024)
        settings = DataConfig(**data or {}), rule or protocol(), purpose
        return repr(Encoder(vocabulary, *settings, **options).identity())

    same = {"path": "a.jsonl", "name": "a", "limit": 3}
    assert identity(replace(protocol(), name="mine"), data=same) == identity()
    different = [identity(), identity(purpose="eval"), identity(size=60_000)]
    different += [identity(protocol(join="\n")), identity(protocol(window=1024))]
    different += [identity(data={"split_on": "line"}), identity(data={"append_eos": False})]
    different += [identity(whole_join=True), identity(chosen_only=True), identity(also_read=["a"])]
    assert len(set(different)) == len(different)


MIXED = [{"text": PROSE}, {"text": 3}, {"text": CJK[:90]}] * 30


def blocks_of_a_rank(rank):
    world = World(rank, 2)
    subject = loader(MIXED, llama_style(), protocol("hf_guide", window=16))
    return described(subject.blocks(world)), described(subject.own_blocks(world, Progress()))


def test_two_ranks_get_the_record_of_one():
    whole = loader(MIXED, llama_style(), protocol("hf_guide", window=16), whole_join=True)
    expected = described(whole.blocks(World()))
    assert in_ranks(2, blocks_of_a_rank) == [(expected, expected), (expected, [])]


def test_a_full_disk_is_named():
    subject = loader([{"text": PROSE}] * 300, gpt2(), protocol("hf_guide"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(RunError, match=r"cannot hold .* TMPDIR"):
            list(subject.blocks(World()))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def evaluated(subject):
    """Evaluate with scores that are a function of the targets, and with no model."""
    evaluation = Evaluation({"data": None}, IntervalConfig(), 0)
    (records,) = subject.blocks(World())
    block = Block(records, skip_bad=True)
    for whole_pool in block.pools(1):
        # Small pools stand for the full ones of a far longer text.
        for start in range(0, len(whole_pool.keys), 20):
            some = slice(start, start + 20)
            examples = whole_pool.examples[some]
            scores = []
            for example in examples:
                logprobs = -np.sqrt(example.tokens[example.targets], dtype=np.float32)
                scores.append(TokenScores(logprobs, logprobs > -9))
            keys, parts = whole_pool.keys[some], whole_pool.parts[some]
            block.keep(type(whole_pool)(block, keys, examples, parts, scores))
    return evaluation.add_block("data", block.scored()), evaluation.result()


def test_memory_does_not_grow_with_the_text():
    def peak(rows):
        def records():
            # The other column fills the blocks sooner, so that a short text has several.
            for number in range(rows):
                yield {"text": f"{number} {PROSE[::-1][:110] * 10}", "source": "x" * 9000}

        subject = loader(records, llama_style(), protocol(join="\n"), piece_length=20_000)
        tracemalloc.start()
        try:
            _, result = evaluated(subject)
            return tracemalloc.get_traced_memory()[1], result["overall"]["tokens"]
        finally:
            tracemalloc.stop()

    (small, few), (large, many) = peak(350), peak(700)
    assert large - small < many - few  # less than a byte for each token

"""Word surprisal, against published values and against full logits."""

import copy
import csv
import math
import re

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from tokenizers import AddedToken

from seqtool.errors import ConfigError
from seqtool.scoring.words import WordSplitter
from seqtool.types import TokenizerInfo
from tests import field, models
from tests.cli import read_jsonl, seqtool, write_jsonl
from tests.data.tools import PROSE, llama_style
from tests.scale.launch import succeeds

CONTEXT = 64


def test_distilgpt2_gives_the_values_of_wordsprobability(tmp_path):
    """Its first word differs there, as that package counts EOS twice."""
    typed = "data.text=The sketch of those trucks hasn't arrived."
    settings = "model=distilgpt2", "output.unit=word", f"output.dir={tmp_path}"
    outcome = seqtool("score-logprobs", typed, *settings)
    assert outcome.code == 0, outcome.stderr
    with open(tmp_path / "scores.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert " ".join(row["word"] for row in rows) == typed.partition("=")[2]
    assert re.search(r"^sketch +11\.13\d\d +10\.57\d\d", outcome.stdout, re.MULTILINE)
    corrected = np.array([4.3065, 11.1357, 2.1575, 7.4001, 9.6277, 8.2199, 7.4706])
    for column, expected in {
        "surprisal_uncorrected": [4.5454, 10.5715, 2.7253, 7.3964, 9.5086, 8.3433, 7.1601],
        "surprisal": corrected,
        "bits": corrected / math.log(2),
    }.items():
        np.testing.assert_allclose([float(row[column]) for row in rows], expected, atol=1e-3)


class Plain:
    """A tiny model with a SentencePiece-style tokenizer, and its surprisals from full logits."""

    def __init__(self, folder):
        self.folder, self.tokenizer = folder, llama_style()
        size = len(self.tokenizer)
        self.model = models.tiny("llama", vocab_size=size + 5, max_position_embeddings=CONTEXT)
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        pieces = self.tokenizer.convert_ids_to_tokens(list(range(size))) + [""] * 5
        self.spaced = torch.tensor([p.startswith("▁") or p == "<0x20>" for p in pieces])
        self.boundary = self.spaced | torch.tensor([p in ("<s>", "</s>") for p in pieces])

    def ids(self, text):
        return self.tokenizer.encode(text)

    @torch.no_grad()
    def after(self, ids):
        return self.model(torch.tensor([ids])).logits[0, -1].double().softmax(0)

    def surprisal(self, ids, start, end, context=lambda ids: ids):
        """Of the word `ids[start:end]`. `context` is what the model sees of some tokens."""
        seen = [self.after(context(ids[:at])) for at in range(start, end + 1)]
        chance = math.prod(p[token] for p, token in zip(seen, ids[start:end], strict=False))
        kind = self.boundary if self.spaced[ids[start]] else ~self.spaced
        return -math.log(chance * seen[-1][self.boundary].sum() / seen[0][kind].sum())

    def of_text(self, text, skip=0, context=lambda ids: ids):
        words = text.split(" ")
        ends = [len(self.ids(" ".join(words[: n + 1]))) for n in range(len(words))]
        spans = list(zip([1, *ends], ends, strict=False))[skip:]
        return [self.surprisal(self.ids(text), *span, context) for span in spans]

    def table(self, tmp_path, records, *settings):
        data = write_jsonl(tmp_path / "rows.jsonl", records)
        given = f"+data={data}", f"model={self.folder}", f"output.dir={tmp_path / 'out'}"
        outcome = seqtool(
            "score-logprobs", *given, "output.table=parquet", "output.unit=word", *settings
        )
        assert outcome.code == 0, outcome.stderr
        return pq.read_table(tmp_path / "out/scores.parquet").to_pylist()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return Plain(tmp_path_factory.mktemp("sentencepiece"))


def column(rows, name, **where):
    return [row[name] for row in rows if all(row[key] == where[key] for key in where)]


@pytest.mark.parametrize("collator", ["auto", "padded"])
def test_each_shape_equals_full_logits(plain, tmp_path, collator):
    text, pair = "The boats lay 1987 still, naïve 😀.", ["rain came", "keeper waited."]
    ids = plain.ids("The rain came and we waited")
    came, we = len(plain.ids("The rain")), len(plain.ids("The rain came and"))
    mask = [0, *[1] * (came - 1), *[0] * (we - came), *[1] * (len(ids) - we)]
    records = [
        {"text": text},
        {"prompt": "The", "chosen": f" {pair[0]}", "rejected": f" {pair[1]}"},
        {"input_ids": ids, "loss_mask": mask},
        {"text": "The lamp\n\nburned  on"},
        {"prompt": "The harb", "completion": "our was"},
    ]
    rows = plain.table(tmp_path, records, f"collator={collator}", "chunk.size=7")
    close = {"atol": 1e-4, "rtol": 0}
    assert column(rows, "word", index=0) == text.split()
    np.testing.assert_allclose(column(rows, "surprisal", index=0), plain.of_text(text), **close)
    for side, own in zip(("chosen", "rejected"), pair, strict=True):
        found = column(rows, "surprisal", part=side)
        np.testing.assert_allclose(found, plain.of_text(f"The {own}", skip=1), **close)

    assert column(rows, "word", index=2) == ["The", "rain", "we", "waited"]
    expected = np.array(plain.of_text("The rain came and we waited"))[[0, 1, 4, 5]]
    np.testing.assert_allclose(column(rows, "surprisal", index=2), expected, **close)

    # What follows a word has no say in its surprisal, and a line's first word has no space.
    assert column(rows, "word", index=3) == ["The", "lamp", "burned", "on"]
    ids, start = plain.ids("The lamp\n\nburned"), len(plain.ids("The lamp\n\n"))
    expected = [*plain.of_text("The lamp"), plain.surprisal(ids, start, len(ids))]
    np.testing.assert_allclose(column(rows, "surprisal", index=3)[:3], expected, **close)

    lines = read_jsonl(tmp_path / "out/scores.jsonl")
    assert lines[0]["token_ids"] == plain.ids(text)[1:]
    for index in (0, 4):
        total = sum(column(rows, "surprisal_uncorrected", index=index))
        assert total == pytest.approx(-lines[index]["logprob"])
        assert sum(column(rows, "num_tokens", index=index)) == lines[index]["num_tokens"]


def test_words_run_across_windows_and_end_a_full_one(plain, tmp_path):
    text = " ".join(PROSE.split() * 3)
    assert len(plain.ids(text)) > CONTEXT + 10
    rows = plain.table(tmp_path, [{"text": text}], "protocol.stride=1")
    assert column(rows, "word") == text.split()
    expected = plain.of_text(text, context=lambda ids: [ids[0], *ids[1:][-(CONTEXT - 1) :]])
    np.testing.assert_allclose(column(rows, "surprisal"), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("parallel", ["data", "sp2"])
def test_two_ranks_give_the_words_of_one(plain, tmp_path, parallel):
    records = [{"text": PROSE * 3}, {"text": "The rain"}, {"prompt": "A", "completion": " lamp"}]
    alone = plain.table(tmp_path, records)
    given = f"+data={tmp_path}/rows.jsonl", f"model={plain.folder}", f"output.dir={tmp_path}/two"
    settings = "output.table=parquet", "output.unit=word", f"parallel={parallel}"
    succeeds(2, "score-logprobs", *given, *settings)
    shared = pq.read_table(tmp_path / "two/scores.parquet").to_pylist()
    assert column(shared, "word") == column(alone, "word")
    np.testing.assert_allclose(column(shared, "surprisal"), column(alone, "surprisal"), atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        ["protocol.bos=never"],
        ["protocol=hf_guide", "protocol.window=5"],
        ["protocol=llama_cpp", "protocol.window=8"],
        ["data.max_length=9", "data.truncate=right"],
    ],
)
def test_a_word_that_is_only_partly_scored_has_no_surprisal(plain, tmp_path, settings):
    text = "Theorems jazz and the rain, vexing zebras; we waited by a quay 42 times"
    rows = plain.table(tmp_path, [{"text": text}], *settings)
    whole = column(rows, "word", partial=False)
    assert whole == [row["word"] for row in rows if row["surprisal"] is not None]
    assert set(whole) <= set(text.split()) and len(whole) < len(rows)
    assert not set(column(rows, "word", partial=True)) & set(text.split())


def test_a_token_that_starts_with_a_tab_begins_a_word(tmp_path):
    tokenizer = copy.deepcopy(llama_style())
    tokenizer.add_tokens([AddedToken("\tret", normalized=False)])
    model = tmp_path / "model"
    models.tiny("llama", vocab_size=len(tokenizer)).save_pretrained(model)
    tokenizer.save_pretrained(model)
    ids = [*tokenizer.encode("lamp"), *tokenizer.convert_tokens_to_ids(["\tret", "u", "r", "n"])]
    data = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": ids}])
    settings = f"+data={data}", f"model={model}", "output.unit=word", "output.table=parquet"
    assert seqtool("score-logprobs", *settings, f"output.dir={tmp_path}").code == 0
    assert pq.read_table(tmp_path / "scores.parquet")["word"].to_pylist() == ["lamp", "return"]


def test_a_packed_rows_documents_stay_apart(plain, tmp_path):
    first, second = plain.ids("The rain"), plain.ids("A lamp")
    positions = [*range(len(first)), *range(len(second))]
    rows = plain.table(tmp_path, [{"input_ids": first + second, "position_ids": positions}])
    expected = plain.of_text("The rain") + plain.of_text("A lamp")
    np.testing.assert_allclose(column(rows, "surprisal"), expected, atol=1e-4, rtol=0)


def test_a_chats_words_are_those_of_its_replies(tmp_path, quick_model):
    turns = ["Hi", "Hello there.", "Sky?", "Blue"]
    chat = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(turns)]
    data = write_jsonl(tmp_path / "chat.jsonl", [{"messages": chat}])
    settings = f"model={quick_model}", "output.table=parquet", "output.unit=word"
    outcome = seqtool("score-logprobs", f"+data={data}", *settings, f"output.dir={tmp_path}/out")
    assert outcome.code == 0, outcome.stderr
    table = pq.read_table(tmp_path / "out/scores.parquet").to_pydict()
    assert table["word"] == ["Hello", "there.", "Blue"] and min(table["surprisal"]) > 0


def test_a_tokenizer_that_marks_the_ends_of_words_is_refused():
    from tokenizers import Tokenizer, decoders, pre_tokenizers
    from tokenizers.models import BPE
    from transformers import PreTrainedTokenizerFast

    pieces = [letter + end for letter in "abcdefghijklmnopqrstuvwxyz" for end in ("", "</w>")]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    backend = Tokenizer(BPE(vocabulary, [], end_of_word_suffix="</w>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Whitespace(), decoders.BPEDecoder()
    with pytest.raises(ConfigError, match="marks the start of a word"):
        WordSplitter(TokenizerInfo(PreTrainedTokenizerFast(tokenizer_object=backend), 52, None))
    with pytest.raises(ConfigError, match="needs a tokenizer"):
        WordSplitter(TokenizerInfo(None, 52, None))


def test_every_tokenizer_gives_the_same_words(plain, tmp_path):
    """A wide space is one token in some vocabularies, and several in others."""
    (wide,) = read_jsonl(field.INPUTS / "wide-spaces.jsonl")
    texts = [wide["text"], "10\u00a0km\u2009to\u202fgo \u3000on\u2028now", "a\tb\r\nc\u2003 d"]
    data = write_jsonl(tmp_path / "rows.jsonl", [{"text": text} for text in texts])
    folders = [plain.folder]
    for name in (models.GPT2, models.PYTHIA):
        tokenizer, folder = models.tokenizer(name), tmp_path / str(len(folders))
        models.tiny("llama", vocab_size=len(tokenizer), hidden_size=16).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        folders.append(folder)
    for number, folder in enumerate(folders):
        out = tmp_path / f"out{number}"
        settings = f"model={folder}", "output.unit=word", "output.table=parquet"
        outcome = seqtool("score-logprobs", f"+data={data}", *settings, f"output.dir={out}")
        assert outcome.code == 0, outcome.stderr
        rows = pq.read_table(out / "scores.parquet").to_pylist()
        for index, text in enumerate(texts):
            assert column(rows, "word", index=index) == text.split()
        assert min(column(rows, "surprisal", index=0)) > 0

"""`data.text`: one typed document, in place of a file."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from seqtool.config import DataConfig
from seqtool.data.readers import data_sets, read_rows
from seqtool.errors import ConfigError
from tests.cli import read_jsonl, seqtool, write_jsonl

SENTENCE = " The sketch of those trucks hasn't arrived. "


@pytest.fixture
def run(quick_model, tmp_path):
    def run(command, text, *settings):
        typed = f"data.text={text}"
        return seqtool(command, typed, f"model={quick_model}", f"output.dir={tmp_path}", *settings)

    return run


def test_the_perplexity_is_that_of_the_text_alone(run, quick_model, tmp_path):
    ids = AutoTokenizer.from_pretrained(quick_model)(SENTENCE, return_tensors="pt").input_ids
    with torch.no_grad():
        loss = AutoModelForCausalLM.from_pretrained(quick_model)(ids, labels=ids).loss

    assert run("eval-ppl", SENTENCE, "protocol.bos=never").code == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["datasets"]["text"]["tokens"] == ids.numel() - 1
    assert results["datasets"]["text"]["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-5)
    assert results["provenance"]["data"]["text"]["path"] == "data.text"

    assert "had finished" in run("eval-ppl", SENTENCE, "protocol.bos=never").stderr
    other = run("eval-ppl", SENTENCE.strip(), "protocol.bos=never")
    assert other.code == 2 and "output.overwrite" in other.stderr


def test_the_other_commands_take_it(run, tmp_path):
    assert run("score-logprobs", SENTENCE).code == 0
    assert len(read_jsonl(tmp_path / "scores.jsonl")) == 1
    assert "1 record" in run("collate-check", SENTENCE).stdout
    held = write_jsonl(tmp_path / "held.jsonl", [{"text": "Another text."}])
    settings = f"+train.valid.held={held}", "train.steps=1", f"output.dir={tmp_path / 'train'}"
    assert run("train", SENTENCE, *settings).code == 0
    assert "data.text is one plain text" in run("eval-tasks", SENTENCE, "task=sample-quiz").stderr


@pytest.mark.parametrize("text", ["a\r\nb\n", "\ufeffa", " ", '{"text": "a"}', "-"])
def test_nothing_in_it_is_changed(text):
    [data] = data_sets(DataConfig(text=text)).values()
    assert [row.fields for row in read_rows(data)] == [{"text": text}]


def test_stray_bytes_and_an_oversized_text_are_bad_records():
    [row] = read_rows(DataConfig(text="caf\udce9"))
    assert (row.place, row.error) == ("data.text, character 4", "the text is not valid UTF-8")
    [row] = read_rows(DataConfig(text="four", max_record_bytes=3))
    assert "larger than 3 bytes" in row.error


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"text": ""}, "is empty"),
        ({"text": "body", "path": "a.csv"}, "a.csv is given too.*data.columns.text"),
        ({"text": "a", "sets": {"b": "b.txt"}}, "data.sets is given too"),
        ({"sets": {"b": {"path": "b.csv", "text": "body"}}}, "data.sets.b.columns.text"),
        ({"text": "a", "split_on": "line"}, "data.split_on does not apply"),
        ({"text": "a", "format": "csv"}, "data.format does not apply"),
    ],
)
def test_settings_that_contradict_it_are_refused(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        data_sets(DataConfig(**settings))

"""Weights, column names and template variables that must not be passed over in silence."""

from dataclasses import replace

import pytest

from seqtool.config import Columns, DataConfig
from seqtool.data.chat.template import Template
from seqtool.data.records.named_columns import check_named_columns
from seqtool.errors import ConfigError
from tests import field
from tests.cli import seqtool, write_jsonl
from tests.data.tools import chatml, encode, rows

TEXT = {"text": "Bells rang out."}


@pytest.mark.parametrize("weight", ["0,5", " 1,500", "1.000,5"])
def test_a_weight_with_a_comma_is_a_bad_record(weight):
    assert "has a comma" in encode(TEXT | {"weight": weight}, chatml, "train").error


def test_a_named_weight_must_be_a_number():
    found = encode(TEXT | {"w": "high"}, chatml, "train", columns={"weight": "w"})
    assert found.error == "the weight 'w' must be a number, not 'high'."


@pytest.mark.parametrize(("weight", "flags"), [("0,5", ["unread-column"]), ("1,0", [])])
def test_an_unread_weight_is_flagged_with_a_decimal_comma_too(weight, flags):
    assert list(encode(TEXT | {"sample_weight": weight}, chatml, "train").flags) == flags


@pytest.mark.parametrize("key", ["system", "tools", "images", "label", "id"])
def test_a_named_column_that_no_row_has_is_refused(key, caplog):
    data = DataConfig(path="a.jsonl", columns=Columns(**{key: "persona"}))
    other = replace(data, path="b.jsonl")
    records = {"a.jsonl": [TEXT] * 3, "b.jsonl": [TEXT] * 2000 + [TEXT | {"Persona": None}]}

    def read_rows(data):
        return rows(records[data.path][: data.limit])

    with pytest.raises(ConfigError, match=f"columns.{key} names 'persona', which no record of a"):
        check_named_columns([data], read_rows)
    check_named_columns([data, other], read_rows)
    assert not caplog.text
    check_named_columns([replace(other, limit=2)], read_rows)
    assert "which the first records of b.jsonl lack" in caplog.text


def test_a_misnamed_verdict_stops_training_before_it_begins(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "A", "completion": " b", "ok": False}])
    settings = f"model={field.models() / 'base'}", f"output.dir={tmp_path / 'run'}"
    outcome = seqtool("train", f"+data={data}", *settings, "data.columns.label=verdict")
    assert outcome.code == 2 and "data.columns.label names 'verdict'" in outcome.stderr


def test_a_variable_that_the_template_does_not_read_is_refused():
    source = "{{ enable_thinking }}{{ messages }}"
    Template(source, chatml(), DataConfig(template_args={"enable_thinking": False}), False)
    with pytest.raises(ConfigError, match="Did you mean 'enable_thinking'"):
        Template(source, chatml(), DataConfig(template_args={"enable_thinkng": False}), False)

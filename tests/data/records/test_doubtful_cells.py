"""Weights, column names and template variables that must not be passed over in silence."""

import pytest

from seqtool.config import Columns, DataConfig
from seqtool.data.chat.template import Template
from seqtool.data.records.shapes import check_shapes
from seqtool.types import Row
from tests.data.tools import chatml, encode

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
def test_a_named_column_that_no_row_has_is_reported(key, caplog):
    data = DataConfig(name="set", columns=Columns(**{key: "persona"}))
    rows = [Row(index, "", dict(TEXT)) for index in range(3)]
    check_shapes(rows, data)
    assert f"data.columns.{key} names 'persona', which is not in the first 3 records" in caplog.text
    caplog.clear()
    rows[-1].fields["Persona"] = "0"
    check_shapes(rows, data)
    assert not caplog.text


@pytest.mark.parametrize(("name", "warnings"), [("enable_thinkng", 1), ("enable_thinking", 0)])
def test_a_variable_that_the_template_does_not_read_is_reported_once(name, warnings, caplog):
    source = "{{ enable_thinking }}{{ messages }}"
    for has_tools in (False, True):
        Template(source, chatml(), DataConfig(template_args={name: False}), has_tools)
    assert len(caplog.records) == caplog.text.count("Did you mean 'enable_thinking'?") == warnings

"""The quick ways to read, encode, send and write records give what the plain ways do."""

import json
import math
import pickle
from dataclasses import fields, is_dataclass

import numpy as np
import pytest

from seqtool.config import DataConfig, ProtocolConfig
from seqtool.data.parcels import Parcel
from seqtool.data.readers import json_records
from seqtool.data.tokenize.encoder import Encoder
from seqtool.runtime.files import compact_line
from seqtool.types import Row, TokenizerInfo
from tests import models

BOS = 50256
METADATA = {"id": "a", "source": "web", "weight": 0, "loss_weight": 2.5, "prompt_length": 2}
METADATA |= {"tags": "[1, 0, 1]", "loss_mask": [0, 0, 1], "label": False, "text": None}
RECORDS = [
    *({"input_ids": ids} for ids in ([], [4], [4, 5], [0, 1, 2], [BOS, BOS, 7], [BOS, BOS])),
    *({"input_ids": ids} for ids in ([4, -1], [4, BOS + 1], "[4, 5]", None)),
    *({"input_ids": list(range(length))} for length in range(6, 20)),
    *({"input_ids": [4, 5, 6], key: value} for key, value in METADATA.items()),
    {"Tokens": [4, 5]},
    {"text": "Bells rang. " * 9},
    {"prompt": "Bells", "completions": [" rang", " fell"], "label": 0},
    {"chosen": "Bells rang", "rejected": "Bells rang"},
]


def plain(value):
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.tolist()
    if isinstance(value, Row):
        return id(value)
    if is_dataclass(value) and not hasattr(value, "__len__"):
        return {each.name: plain(getattr(value, each.name)) for each in fields(value)}
    is_list = isinstance(value, list) or is_dataclass(value)
    return [plain(each) for each in value] if is_list else value


def encoder_and_rows(records, data=None, protocol=None, purpose="score"):
    vocabulary = TokenizerInfo(models.tokenizer(models.GPT2), BOS + 1, 16)
    settings = DataConfig(**data or {}), ProtocolConfig(**protocol or {})
    rows = [Row(index, f"row {index}", record) for index, record in enumerate(records)]
    return Encoder(vocabulary, *settings, purpose, offsets=True), rows


@pytest.mark.parametrize("odd", [[4, 5], [4, True], [4, 5.0], [4, 2**64], [[4, 5], [6]]])
@pytest.mark.parametrize(
    ("data", "protocol"),
    [({}, {}), ({"max_length": 8}, {}), ({}, {"window": 8}), ({"mask_token": 5}, {})],
)
def test_bare_ids_are_encoded_as_any_other_row(data, protocol, odd):
    encoder, rows = encoder_and_rows([*RECORDS, {"input_ids": odd}], data, protocol)
    assert plain(encoder.encode(rows)) == plain(encoder._encode_each(rows))
    if repr(odd) == "[4, 5]" and "mask_token" not in data:
        assert len(encoder._plain_ids(rows)) >= 8


@pytest.mark.parametrize("purpose", ["score", "train"])
@pytest.mark.parametrize("protocol", [{}, {"window": 8, "stride": 1}])
def test_records_arrive_as_they_were_sent(purpose, protocol):
    encoder, rows = encoder_and_rows(RECORDS, {}, protocol, purpose)
    for share in (rows, []):
        records = encoder.encode(share)
        parcel = pickle.loads(pickle.dumps(Parcel.of(records)))
        assert plain(parcel.opened(share)) == plain(records)


def test_lines_of_numbers_are_read_as_the_json_module_reads_them(monkeypatch):
    cells = ["1", "-0", "-0.0", "1e400", "1E2", "0.1", "NaN", "01", "1,", "true", str(2**64)]
    cells += [str(-(2**63) - 1), '"\\ud800"', '"a\tb"', '"\\u00e9:"', '{"b": 1, "b": 2}']
    lines = [f'{{"a": [{cell}]}}'.encode() for cell in cells]
    lines += [b'{"a": ' + b"[" * depth + b"]" * depth + b"}" for depth in (98, 99, 100, 101)]
    lines += [b'{"a": [1], "a": [2]}', b'{"a": [1]},', b'{"a": [1]}\r', b'{"a": ["\xff"]}']

    def read():
        return repr(list(json_records._read_lines([b"\n".join(lines)], 1000, lambda text: None)))

    quick = read()
    assert json_records._flat_object(lines[0]) == {"a": [1]}
    monkeypatch.setattr(json_records, "_flat_object", lambda line: None)
    assert quick == read()


def test_compact_lines_keep_their_values_and_refuse_nan():
    for value in ([-1e-7, 0.1, 1e22, None], 2**70, "\ud800", np.float64(0.1)):
        assert json.loads(compact_line({"a": value})) == {"a": value}
    for line in ({"a": [math.nan]}, {"a": None, "b": math.inf}, {"a": "null", "b": math.nan}):
        with pytest.raises(ValueError, match="not JSON compliant"):
            compact_line(line)

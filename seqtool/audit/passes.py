"""One rank's pass over one data set, by what the data is: records, draft features or regions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from seqtool.audit.features import FeatureReader
from seqtool.audit.records import RecordAudit
from seqtool.audit.regions import RegionAudit
from seqtool.audit.tally import Tally
from seqtool.config import Config
from seqtool.config.data import DataConfig
from seqtool.data.blocks import in_blocks
from seqtool.data.encoder import Encoder
from seqtool.data.features import feature_rows, features_folder
from seqtool.data.sources import read_rows
from seqtool.types import Row, Vocabulary


@dataclass(slots=True)
class Pass:
    blocks: Iterator[list[Row]]  # the same on every rank
    audit: Callable[[list[Row], Tally], None]
    settings: dict[str, Any]  # all that decides tokens and targets


def pass_over(data: DataConfig, config: Config, vocabulary: Vocabulary) -> Pass:
    if config.collator.name == "regions":
        regions = RegionAudit(config, data, vocabulary)
        return Pass(regions.blocks(read_rows(data)), regions.audit, regions.encoder.settings())

    folder = features_folder(data.path)
    records = RecordAudit(config, vocabulary, features=folder is not None)
    if folder is not None:
        rows, settings = feature_rows(folder, data.limit), {}
        encode = FeatureReader(folder, vocabulary.size).encode
    else:
        training = config.check.purpose == "train"
        encoder = Encoder(vocabulary, data, config.protocol, "train" if training else "eval")
        rows, settings, encode = (
            encoder.prepare(read_rows(data)),
            encoder.settings(),
            encoder.encode,
        )
    blocks = in_blocks(rows, images=vocabulary.processor is not None)
    return Pass(blocks, lambda block, tally: records.audit(encode(block), tally), settings)

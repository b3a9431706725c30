"""One rank's pass over one data set, by what the data is: records, draft features or regions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from seqtool.audit.auditor import RecordAudit
from seqtool.audit.tally import Tally
from seqtool.config import Config, DataConfig
from seqtool.data.blocks import in_blocks
from seqtool.data.readers import read_rows
from seqtool.data.tokenize.encoder import Encoder
from seqtool.drafts import feature_rows, features_folder, load_features
from seqtool.drafts.reader import FeatureReader
from seqtool.regions.audit import RegionAudit
from seqtool.types import Row, TokenizerInfo


@dataclass(slots=True)
class Pass:
    blocks: Iterator[list[Row]]  # the same on every rank
    audit: Callable[[list[Row], Tally], None]
    settings: dict[str, Any]  # all that decides tokens and targets
    protocol: dict[str, Any] | None = None


def pass_over(data: DataConfig, config: Config, vocabulary: TokenizerInfo) -> Pass:
    if config.collator.name == "regions":
        regions = RegionAudit(config, data, vocabulary)
        return Pass(regions.blocks(read_rows(data)), regions.audit, regions.encoder.settings())

    folder = features_folder(data.path)
    records = RecordAudit(
        config,
        vocabulary,
        None if folder is None else lambda row: load_features(row.fields["path"]),
    )
    if folder is not None:
        reader = FeatureReader(folder, vocabulary.size)
        blocks = in_blocks(feature_rows(folder, data.limit))
        return Pass(blocks, lambda rows, tally: records.audit(reader.encode(rows), tally), {})

    training = config.check.purpose == "train"
    encoder = Encoder(vocabulary, data, config.protocol, "train" if training else "eval")
    return Pass(
        encoder.blocks(read_rows(data)),
        lambda rows, tally: records.audit(encoder.encode(rows), tally),
        encoder.settings(),
        encoder.protocol(),
    )

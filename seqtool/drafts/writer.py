"""`score.hidden_states=true`: store each record's EAGLE-3 features as it is scored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import torch
from torch import Tensor

from seqtool.drafts import feature_file, is_whole, write_features
from seqtool.errors import ConfigError
from seqtool.types import Batch, EncodedRecord, Example


@dataclass
class DraftFeatures:
    """Where the features of the data set that is being scored go."""

    root: Path
    layers: list[int]
    writes: bool = True  # sequence-parallel peers hold the same states, and one of them writes
    several_sets: bool = False  # then each has a folder of its own under `root`

    def begin(self, dataset: str) -> None:
        """Choose the folder for the features of `dataset`."""
        name = quote(dataset, safe="")
        if not dataset.strip("."):  # `quote` keeps dots, and "." or ".." would name another folder.
            name = "%2E" * len(dataset)
        self.folder = self.root / name if self.several_sets else self.root

    def holds(self, record: int) -> bool:
        return is_whole(feature_file(self.folder, record))

    def write(
        self,
        records: Sequence[int],
        examples: Sequence[Example],
        batch: Batch,
        states: list[Tensor],
    ) -> None:
        """Store each example's part of `states` [B * T, H]: layer outputs, then the head input."""
        if not self.writes:
            return
        for record, example, path in zip(records, examples, batch.paths, strict=True):
            *auxiliary, final = (state[path] for state in states)
            write_features(
                self.folder, record, example.tokens, example.targets, torch.cat(auxiliary, 1), final
            )


def draft_layers(layers: list[int] | None, count: int) -> list[int]:
    """Return the three of a model's `count` layers whose outputs are stored."""
    if layers is None:
        layers = [1, count // 2 - 1, count - 4]
    in_range = all(0 <= layer < count for layer in layers)
    if len(layers) != 3 or len(set(layers)) != 3 or not in_range:
        raise ConfigError(
            f"score.layers must be three different layers from 0 to {count - 1}, not {layers}. "
            "Set them as in score.layers=[0,1,2]."
        )
    return layers


def why_no_features(record: EncodedRecord) -> str | None:
    if len(record.parts) > 1:
        return f"score.hidden_states stores one sequence a record, and this is a {record.shape}."
    if len(list(record.examples())) > 1:
        return (
            "score.hidden_states stores one sequence a record, and this one has several. "
            "If they are windows, raise protocol.window or set data.truncate=right. "
            "If they are packed documents, give each a row of its own."
        )
    return None

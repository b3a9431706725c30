"""Read a folder of draft features back as records, checking lengths, widths and values."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from seqtool.collate.samples import as_ids, as_mask, as_row
from seqtool.data.loader import RowEncoder
from seqtool.drafts import feature_rows, load_features
from seqtool.types import EncodedRecord, Example, Part, Row

# A loaded state -> its name in the file.
_STATES = {"hidden_state": "aux_hidden_state", "target": "hidden_state"}


class FeatureReader(RowEncoder):
    """The reader makes records of the feature files' ids and masks alone, to keep blocks small."""

    def __init__(self, folder: Path, vocabulary_size: int) -> None:
        self.vocabulary_size = vocabulary_size
        self.expected: tuple[str, list[int]] | None = None  # the first sound file, and its widths
        # Reading the first sound file sets the widths that all the others must have.
        for row in feature_rows(folder):
            if self._read(row).error is None:
                break

    def encode(self, rows: Sequence[Row]) -> list[EncodedRecord]:
        return [self._read(row) for row in rows]

    def sample(self, row: Row) -> dict[str, Tensor]:
        """Load a row's tensors, as PaddedCollator takes them."""
        return load_features(row.fields["path"])

    def _read(self, row: Row) -> EncodedRecord:
        name = row.fields["path"].name
        try:
            sample = self.sample(row)
            ids = as_ids(sample["input_ids"], name, "input_ids")
            mask = as_row(sample["loss_mask"], name, "loss_mask")
            mask = as_mask(mask, name, "loss_mask", len(mask))
            states = {}
            for key, stored in _STATES.items():
                states[stored] = as_row(sample[key], name, stored, ndim=2)
        except ValueError as error:
            return EncodedRecord(row, error=str(error))

        flags = self._unusable(name, ids, mask, states)
        if flags:
            return EncodedRecord(row, flags=flags, error="; ".join(flags.values()))
        for stored, state in states.items():
            broken = (~state.isfinite()).any(1).nonzero()
            if len(broken):
                flags["feature-nan"] = f"{stored} is NaN or infinite at position {int(broken[0])}"
        example = Example(ids.numpy(), mask.numpy().copy())
        example.targets[:1] = False
        if not example.num_targets:
            flags["no-targets"] = "the loss mask is set on no token between the first and the last"
        return EncodedRecord(row, "tokens", [Part([example])], flags=flags)

    def _unusable(
        self, name: str, ids: Tensor, mask: Tensor, states: dict[str, Tensor]
    ) -> dict[str, str]:
        """Return the flags for faults that make a file unusable: in its lengths, ids or widths."""
        flags = {}
        for stored, value in {"loss_mask": mask, **states}.items():
            if len(value) != len(ids):
                flags["feature-length"] = f"{stored} has length {len(value)} for {len(ids)} tokens"
        outside = ids[(ids < 0) | (ids >= self.vocabulary_size)]
        if len(outside):
            flags["id-out-of-range"] = (
                f"id {outside[0]} in a vocabulary of {self.vocabulary_size:,}"
            )
        widths = [state.shape[1] for state in states.values()]
        aux, final = widths
        if not aux or not final or aux % final:
            flags["feature-width"] = f"aux_hidden_state's width, {aux}, is no multiple of {final}"
        elif self.expected is None:
            if not flags:
                self.expected = (name, widths)
        elif widths != self.expected[1]:
            first, expected = self.expected
            flags["feature-width"] = f"the widths are {widths}, but {expected} in {first}"
        return flags

"""Which run this is, and whether it is the one that a folder holds. Two runs are never mixed."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from seqtool.config.fields import Command, changed_keys
from seqtool.errors import ConfigError
from seqtool.runs.migration import migrate_settings, setting_name
from seqtool.runs.run_folder import OVERWRITE_ADVICE, StoredRun

Settings = dict[str, Any]  # by the names that a user knows them by

# Records and journals store the models' settings in this order, whenever each becomes known.
_MODEL_KEYS = ("model", "model.tokenizer", "precision", "seed", "reference", "reference.precision")
_LENGTH_KEYS = ("train.steps", "train.tokens", "train.epochs")
# A finished run of score-logprobs may change these, since its stored scores give the new files.
TABLE_KEYS = ("output.table", "output.unit", "output.keep")
WORD_RULE = "output.unit=word"
# A user cannot set these, so a message says what they are.
_EXPLAINED = {
    "text_is_cut": "cutting long texts instead of splitting them into windows, which is on once "
    "you write data.truncate=right or, in training, data.max_length",
    "start_token": "the token put before each text, by protocol.bos and the tokenizer",
    "tokenizer_adds_bos": "whether the tokenizer adds BOS",
}


class Change(NamedTuple):
    key: str
    stored: Any
    current: Any


@dataclass(frozen=True)
class Comparison:
    """How a run relates to a stored one. Without `changes`, it is that same run."""

    changes: list[Change]
    corrected: list[str]  # Only a corrected default has changed these settings.
    asks_for_more: bool  # It trains for longer, or has a file setting that the stored run lacked.
    asks_for_other_table: bool = False  # All that it asks for beyond that run is in TABLE_KEYS.


@dataclass(frozen=True)
class RunIdentity:
    """The settings that a rerun must repeat.

    The first stage has those that are certain before torch is imported. `completed` adds the rest,
    so whatever differs at the first stage differs at the second too.
    """

    command: Command
    models: Settings
    data: dict[str, Settings]  # what decides the tokens of each data set, by its name
    computation: Settings  # all else that the scores or the trained weights depend on
    files: Settings  # These change what is written of the scores, so saved progress stays valid.
    is_complete: bool = False
    derived: Collection[str] = ()  # the settings in which a corrected default is no change

    def completed(
        self,
        models: Settings,
        data: Mapping[str, Settings],
        computation: Settings,
        derived: Collection[str],
    ) -> RunIdentity:
        """Return the second stage, with the keys that need the tokenizer, device or all rows."""
        return replace(
            self,
            models=models | self.models,
            data={name: data[name] | known for name, known in self.data.items()},
            computation=self.computation | computation,
            is_complete=True,
            derived=derived,
        )

    def with_precisions(self, precisions: Settings) -> RunIdentity:
        """Return the identity once a model has loaded, which alone settles `precision=auto`."""
        return replace(self, models=self.models | precisions)

    @property
    def work(self) -> Settings:
        """All that the scores or the trained weights depend on, as a journal stores it."""
        work = {key: self.models[key] for key in _MODEL_KEYS if key in self.models}
        work |= by_data_set(self.data)
        if self.command != Command.TRAIN:  # A journal and a result know a data set by its name.
            work |= by_data_set({name: {"data name": name} for name in self.data})
        return work | self.computation

    @property
    def settings(self) -> Settings:
        """All the settings, as a record stores them."""
        return self.work | self.files

    def compare(self, stored: StoredRun) -> Comparison:
        """Compare either stage with a stored run. A key that is not known yet counts as equal."""
        current = self.work
        if stored.record is not None:
            # A file setting that the stored run lacks is no change. The run is written again.
            current |= {key: value for key, value in self.files.items() if key in stored.settings}
        before, corrected = migrate_settings(stored.settings, current, self.derived)
        if not self.is_complete:
            current = before | current
        if self.command == Command.SCORE_LOGPROBS and stored.record is not None:
            return self._compare_finished_scores(before, current, corrected)
        changes = changed_settings(before, current)
        if self.command == Command.TRAIN:
            # A longer run continues the stored one. It may have a longer decay, which train checks
            # once it knows the steps.
            if not _is_shorter(before, current):
                free = (*_LENGTH_KEYS, "train.decay_steps")
                changes = [change for change in changes if change.key not in free]
            changes += self._changed_order(stored)
        asks_for_more = bool(changed_keys(before, current | self.files))
        return Comparison(changes, corrected, asks_for_more)

    def _compare_finished_scores(
        self, before: Settings, current: Settings, corrected: list[str]
    ) -> Comparison:
        """Compare with a finished run of score-logprobs, in which another table is no change."""
        free = (*TABLE_KEYS, WORD_RULE)
        changes = [change for change in changed_settings(before, current) if change.key not in free]
        more = set(changed_keys(before, current | self.files)) - {WORD_RULE}
        if self.files["output.table"] is None and self.files["output.unit"] is None:
            more -= {"output.table", "output.unit"}  # The stored run has all that is asked for.
        return Comparison(changes, corrected, bool(more), bool(more) and more <= set(TABLE_KEYS))

    def _changed_order(self, stored: StoredRun) -> list[Change]:
        """Return any change in the data sets' order, which decides the records of each step."""
        before = list(stored.record.data) if stored.record else []
        now = list(self.data)
        if before == now or sorted(before) != sorted(now):
            return []
        return [Change("the order of data.sets", ", ".join(before), ", ".join(now))]


def by_data_set(settings: Mapping[str, Settings]) -> Settings:
    """Put each data set's settings in one mapping. Among several sets, a key names its set."""
    merged = {}
    for name, of_one_set in settings.items():
        suffix = f" of {name}" if len(settings) > 1 else ""
        for key, value in of_one_set.items():
            merged[key + suffix] = value
    return merged


def changed_settings(stored: Settings, current: Settings) -> list[Change]:
    return [Change(key, stored.get(key), current.get(key)) for key in changed_keys(stored, current)]


def different_run(folder: Path, changes: Sequence[Change]) -> ConfigError:
    """Return the refusal of a run that `changes` make another than the one in `folder`."""
    lines = [f"{folder} holds a run that differs from this one:"]
    for key, stored, current in changes:
        meaning = _EXPLAINED.get(setting_name(key))
        label = f"{key} ({meaning})" if meaning else key
        lines.append(f"  {label}: was {stored}, is now {current}")
    return ConfigError("\n".join([*lines, OVERWRITE_ADVICE]))


def _is_shorter(stored: Settings, current: Settings) -> bool:
    """Tell whether training is asked to end before the stored run's length.

    Lengths in different units cannot be compared until the data is read, so train does that.
    """
    for key in _LENGTH_KEYS:
        if stored.get(key) is not None or current.get(key) is not None:
            return bool((current.get(key) or math.inf) < (stored.get(key) or 0))
    return False

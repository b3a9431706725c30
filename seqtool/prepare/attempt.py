"""Identify a run, and decide whether it continues the one in its folder. Every rank does so.

`identify_early` needs no torch, so that a changed rerun is refused without seconds of imports.
`identify_fully` adds what only the tokenizer, the device or all the rows can tell.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from seqtool.config import Config, DataConfig
from seqtool.config.fields import Binds, Command, bound_settings
from seqtool.data.columns import named_columns
from seqtool.data.loader import Loader
from seqtool.data.readers.paths import data_files, needs_datasets
from seqtool.data.readers.pipes import Pipe
from seqtool.messages import say, warn
from seqtool.models.resolve import identify_models
from seqtool.models.source import Models
from seqtool.prepare.inputs import DataSet, Inputs, scan_data
from seqtool.prepare.placement import Placement
from seqtool.prepare.provenance import as_stored, describe_inputs, given_settings, token_settings
from seqtool.prepare.setup import Setup
from seqtool.runs.identity import (
    WORD_RULE,
    Comparison,
    RunIdentity,
    Settings,
    by_data_set,
    different_run,
)
from seqtool.runs.journal import discard_journal
from seqtool.runs.migration import derived_settings, setting_name
from seqtool.runs.record import RunRecord
from seqtool.runs.run_folder import RunFolder, StoredRun
from seqtool.runtime.world import World

# A saved score is checked against its tokens. These settings change it while the tokens stay.
_BEYOND_THE_TOKENS = ("precision", "reference.precision", WORD_RULE, "data")

_MOST_EARLY_BYTES = 2**23  # Hashing more data would take longer than importing torch.
# The tokenizer has the last word on these settings, and on the others if they have these values.
_ALWAYS_RESOLVED_LATER = ("data.format", "data.append_eos", "protocol.name")
_RESOLVED_LATER_IF = {
    "data.max_length": None,
    "data.truncate": None,
    "data.turns": "auto",
    "protocol.window": None,
    "protocol.stride": None,
}
# A user does not know these stored settings by their keys.
_IN_WORDS = {
    WORD_RULE: "rule for words",
    "data": "hash of the images",
    "start_token": "rule for BOS",
    "tokenizer_adds_bos": "rule for BOS",
}


@dataclass(frozen=True)
class Attempt:
    """An attempt is one start of a command in a folder, which earlier ones may have worked in."""

    folder: RunFolder
    inputs: Inputs  # Its models and data sets gain their fingerprints as they are hashed.
    identity: RunIdentity
    stored: StoredRun | None  # what the folder holds, which may be another run
    may_replace: bool  # whether another run gives way to this one, instead of refusing it
    comparison: Comparison | None = None  # with `stored`, if this attempt continues it
    described_inputs: dict[str, Any] = field(default_factory=dict)  # from `identify_fully` on
    supersedes: bool = False  # `stored` is this same run, but its numbers are out of date.

    @property
    def resumes(self) -> bool:
        return self.comparison is not None

    @property
    def record(self) -> RunRecord | None:
        """The record that an earlier attempt at this same run wrote."""
        if self.stored is None or not self.resumes:
            return None
        return self.stored.record

    @property
    def checksums(self) -> dict[str, str | None]:
        """A copy of the checksums that `record` lists."""
        return dict(self.record.checksums) if self.record else {}

    @property
    def corrected(self) -> list[str]:
        """The settings of the earlier attempt that a corrected default has changed since."""
        return self.comparison.corrected if self.comparison else []

    @property
    def corrected_beyond_tokens(self) -> list[str]:
        """Those of `corrected` that can change a score while its tokens stay."""
        return [key for key in self.corrected if setting_name(key) in _BEYOND_THE_TOKENS]

    @property
    def repeats_finished_run(self) -> bool:
        """Whether `record` has a result, and was asked for no less. Its files may still be gone."""
        if self.record is None or self.comparison is None:
            return False
        return self.record.is_finished and not self.comparison.asks_for_more

    def journal_settings(self, placement: Placement) -> Settings:
        """Return what a journal stores, so that its scores are resumed only by this same run."""
        identity = self.identity.with_precisions(placement.settings())
        return identity.work | {"noise": placement.noise()}

    def provenance(self, placement: Placement) -> dict[str, Any]:
        """Return the start of the record's provenance, with the models placed as they now are."""
        provenance = self.described_inputs | placement.provenance()
        if self.inputs.models.reference is not None:
            precision = placement.reference_precision.name
            provenance["reference"] = provenance["reference"] | {"precision": precision}
        provenance["settings"] = self.identity.with_precisions(placement.settings()).settings
        return provenance


def identify_early(
    inputs: Inputs,
    folder: RunFolder,
    stored: StoredRun | None,
    world: World,
    *,
    computation: Settings | None = None,
    files: Settings | None = None,
    holds_work: bool = True,
) -> Attempt:
    """Refuse a run that is certain to differ from `stored`. The folder must be locked.

    `computation` and `files` are the settings that the command resolves itself. A stored run that
    `holds_work` is replaced only with `output.overwrite`.
    """
    may_replace = folder.overwrite or not holds_work
    if stored is not None and not may_replace:
        inputs = _hash_inputs(inputs, world, only_small_data=True)
    identity = _first_stage(inputs, folder.command, computation or {}, files or {})
    return _compared(Attempt(folder, inputs, identity, stored, may_replace))


def identify_fully(
    attempt: Attempt, setup: Setup, loaders: Sequence[Loader], computation: Settings | None = None
) -> Attempt:
    """Hash whatever input is not hashed yet, and refuse a run that differs from the stored one.

    There is a loader for each data set. `computation` has any further settings of the command's.
    """
    inputs = _hash_inputs(attempt.inputs, setup.world)
    described = setup.world.on_main(partial(describe_inputs, inputs, setup.vocabulary, loaders))
    derived = []
    stored = attempt.stored
    if stored is not None:
        derived += setup.placement.follow_stored_run(stored, inputs.models, attempt.folder.path)
        derived += derived_settings(
            inputs.config,
            stored.record.config if stored.record else {},
            has_trained_window=bool(setup.vocabulary.trained_window),
            has_adapter=bool(inputs.models.model.named_adapter),
        )
    models = _weights(inputs.models) | setup.placement.settings()
    models["model.tokenizer"] = described["model"]["tokenizer_fingerprint"]
    data = {loader.name: token_settings(described, loader.name) for loader in loaders}
    identity = attempt.identity.completed(models, data, computation or {}, derived)
    return _compared(replace(attempt, inputs=inputs, identity=identity, described_inputs=described))


def start_over(attempt: Attempt, corrected: Sequence[str], world: World) -> Attempt:
    """Announce that a finished run is out of date, and return the attempt that supersedes it.

    `corrected` are the settings to blame. With none, it is the tokens that have changed.
    """
    cause = "other tokens than today's code makes of this data"
    if corrected:
        # The stride only follows from one of the others, so it is named last.
        key = min(corrected, key=lambda key: setting_name(key) == "protocol.stride")
        cause = f"another {in_words(key)} than it gets today"
    if world.is_main:
        warn(f"The finished run in {attempt.folder.path} had {cause}. It is run again.")
    return replace(attempt, comparison=None, supersedes=True)


def say_finished(world: World) -> None:
    if world.is_main:
        say("This run had finished. Its stored result follows.")


def discard_outdated_journal(attempt: Attempt) -> None:
    """On rank 0: delete saved scores that are out of date although their tokens are today's."""
    corrected = attempt.corrected_beyond_tokens
    if corrected and attempt.folder.journal.exists():
        warn(f"The saved scores had another {in_words(corrected[0])}, and are computed again.")
        discard_journal(attempt.folder.journal)


def _compared(attempt: Attempt) -> Attempt:
    if attempt.stored is None:
        return attempt
    comparison = attempt.identity.compare(attempt.stored)
    if not comparison.changes:
        return replace(attempt, comparison=comparison)
    if attempt.may_replace:
        return replace(attempt, comparison=None)
    raise different_run(attempt.folder.path, comparison.changes)


def _hash_inputs(inputs: Inputs, world: World, only_small_data: bool = False) -> Inputs:
    models = inputs.models
    if models.model.fingerprint is None:
        models = identify_models(models, inputs.config.seed, world)
    data_sets = []
    for data_set in inputs.data_sets:
        if only_small_data and not world.on_main(partial(_is_small, data_set.data)):
            data_sets.append(data_set)
        else:
            data_sets.append(scan_data(data_set, inputs.config, world))
    return Inputs(inputs.config, models, data_sets)


def _is_small(data: DataConfig) -> bool:
    if needs_datasets(data):
        return False
    size = 0
    for file in data_files(data):
        size += file.size if isinstance(file, Pipe) else file.stat().st_size
    return size <= _MOST_EARLY_BYTES


def _first_stage(
    inputs: Inputs, command: Command, computation: Settings, files: Settings
) -> RunIdentity:
    config = inputs.config
    models = _weights(inputs.models)
    if config.precision.name != "auto":
        models["precision"] = config.precision.name
    if config.reference.path and config.reference.precision not in (None, "auto"):
        models["reference.precision"] = config.reference.precision
    if any(source.is_random for source in inputs.models):
        models["seed"] = config.seed  # The fingerprint has it too, but does not say so.
    data = {}
    for data_set in inputs.data_sets:
        data[data_set.name] = _certain_token_settings(data_set, config)
    declared = bound_settings(config, Binds.WORK, command)
    for role, source in zip(("model", "reference"), inputs.models, strict=False):
        declared[f"{role}.quantize"] = source.quantize  # It may come from an adapter's record.
    return RunIdentity(
        command,
        models,
        data,
        computation=declared | computation,
        files=_file_settings(inputs, command) | files,
    )


def _weights(models: Models) -> Settings:
    """Return the fingerprints of the models that have been hashed."""
    fingerprints = {}
    for role, source in zip(("model", "reference"), models, strict=False):
        if source.fingerprint is not None:
            fingerprints[role] = source.fingerprint
    if models.stored is not None:
        fingerprints["reference"] = str(models.stored.fingerprint)
    return fingerprints


def _certain_token_settings(data_set: DataSet, config: Config) -> Settings:
    """Return those of a data set's token settings that no tokenizer can change."""
    data = data_set.data
    settings: Settings = {}
    if data_set.scan is not None:
        settings["data"] = data_set.scan.fingerprint
    settings |= given_settings(data, Binds.ROWS)
    if data_set.task is not None:
        reader = data_set.task.reader
        settings |= bound_settings(reader.task.rules, Binds.TOKENS, prefix="task.")
        settings["task.answer_is"] = reader.answer_is
        return as_stored(settings)
    asked = bound_settings(data, Binds.TOKENS, prefix="data.")
    for key, value in asdict(config.protocol).items():
        asked[f"protocol.{key}"] = value
    for key, value in asked.items():
        is_open = key in _RESOLVED_LATER_IF and value == _RESOLVED_LATER_IF[key]
        if not is_open and key not in _ALWAYS_RESOLVED_LATER:
            settings[key] = value
    settings["data.columns"] = named_columns(data.columns)
    return as_stored(settings)


def _file_settings(inputs: Inputs, command: Command) -> Settings:
    """Return the settings that change a scoring run's files. Training writes no such files."""
    if command == Command.TRAIN:
        return {}
    declared = bound_settings(inputs.config, Binds.FILES, command)
    shared = {key: value for key, value in declared.items() if not key.startswith("data.")}
    of_sets = {}
    for data_set in inputs.data_sets:
        of_sets[data_set.name] = bound_settings(data_set.data, Binds.FILES, command, "data.")
    return shared | by_data_set(of_sets)


def in_words(key: str) -> str:
    """Return what a message calls a stored setting."""
    return _IN_WORDS.get(setting_name(key), key)

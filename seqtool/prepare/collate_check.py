"""Set up collate-check: what it reads, what it may write, and how each data set is audited.

Unlike the other commands it loads no weights, and also takes region captions and draft features.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seqtool.audit.clean import Cleaned, check_writable, write_clean
from seqtool.audit.rules import RULES, RuleSet
from seqtool.audit.tally import OVERALL, Summary, Tally, statistics
from seqtool.config import Config, DataConfig, ReferenceConfig
from seqtool.config.fields import Command
from seqtool.data.loader import Loader, RowEncoder
from seqtool.data.readers import CheckedRows, data_sets, read_rows, read_whole_rows
from seqtool.data.readers.fingerprints import Scan
from seqtool.data.records.named_columns import check_named_columns
from seqtool.drafts import feature_rows, features_folder
from seqtool.errors import ConfigError
from seqtool.messages import warn
from seqtool.models.resolve import resolve_models
from seqtool.models.source import Models
from seqtool.prepare.inputs import (
    DataSet,
    check_first_rows,
    check_groups,
    check_inputs_survive,
    checked_models,
    open_tasks,
)
from seqtool.prepare.job import Job
from seqtool.report.progress import reading
from seqtool.runs.outputs import (
    CHECK_RECORD,
    CleanFiles,
    clean_files,
    is_cleaned,
    is_page,
    is_unchanged,
    page_path,
    stored_checksums,
)
from seqtool.runs.record import RunRecord
from seqtool.runtime.files import checksums
from seqtool.runtime.world import World
from seqtool.tasks.definitions import is_named, tasks_of
from seqtool.tasks.encoder import OpenTask
from seqtool.types import TokenizerInfo

if TYPE_CHECKING:
    from seqtool.audit.auditor import BatchAudit
    from seqtool.regions.audit import RegionAudit


# What is read. Nothing in this part imports torch.


@dataclass(frozen=True)
class CheckInputs:
    """A check runs on data sets or on tasks. `config` is the one that its record stores."""

    config: Config
    models: Models
    sets: Sequence[DataConfig] = ()
    tasks: Sequence[OpenTask] = ()
    clean_files: Sequence[CleanFiles] = ()  # for each data set, under `check.write_clean`

    @property
    def record_sets(self) -> list[DataConfig]:
        """The data sets of ordinary records, rather than of region captions or draft features."""
        if self.config.collator.name == "regions":
            return []
        return [data for data in self.sets if not features_folder(data.path)]


def resolve_check_inputs(config: Config, job: Job) -> CheckInputs:
    """Every rank calls this. It refuses what cannot be checked, or cannot be cleaned."""
    if config.check.write_clean:
        _check_cleanable(config)
    if is_named(config.task):
        return _resolve_tasks(config, job)
    inputs = _resolve_sets(config, job)
    if not config.check.write_clean:
        return inputs
    files = []
    for data in inputs.sets:
        files.append(clean_files(job.folder, data.name if len(inputs.sets) > 1 else None))
    inputs = replace(inputs, clean_files=files)
    job.world.on_main(partial(_check_clean_files, inputs))
    return inputs


def _resolve_tasks(config: Config, job: Job) -> CheckInputs:
    # A batch's view shortens its sequences, so the first item is shown whole instead.
    check = replace(config.check, purpose="eval", rows=config.check.rows or [0])
    task = replace(config.task, mutual_info=False)
    config = replace(config, check=check, task=task, reference=ReferenceConfig())
    models = checked_models(config, job)
    tasks = open_tasks(tasks_of(config.task, config.data), job, strict=False)
    check_groups(config, [DataSet.of_task(task) for task in tasks], job.world, strict=False)
    return CheckInputs(config, models, tasks=tasks)


def _resolve_sets(config: Config, job: Job) -> CheckInputs:
    world = job.world
    named = data_sets(config.data)
    if config.collator.name == "regions" and config.collator._target_ is not None:
        raise ConfigError("collator._target_ cannot be audited on region captions.")
    opened: list[DataConfig] = []
    for data in named.values():
        if features_folder(data.path) is None:
            opened.append(job.sources.open(data, world))
        elif config.collator.name in ("auto", "padded"):
            opened.append(data)
        else:
            raise ConfigError(f"{data.path} holds draft features, which need collator=padded.")
    models = resolve_models(config, world, job.hub, weights=False)
    inputs = CheckInputs(config, models, [job.sources.pin(data, world) for data in opened])
    if "bad-record" not in config.check.ignore:
        check_first_rows(inputs.record_sets, config, world, strict=False)
        world.on_main(partial(check_named_columns, inputs.record_sets, read_rows))
    return inputs


def _check_cleanable(config: Config) -> None:
    """Refuse the settings that do not go with `check.write_clean`."""
    if is_named(config.task):
        cause = "a task's shots and the reading of its answers depend on all its rows"
    elif config.protocol.join is not None:
        cause = f"protocol={config.protocol.name} joins all rows into one text"
    elif "dropped-regions" in config.check.fatal:
        cause = "dropped-regions, in check.fatal, depends on the other records of a batch"
    else:
        return
    raise ConfigError(f"check.write_clean judges each record by itself, but {cause}.")


def _check_clean_files(inputs: CheckInputs) -> None:
    """Refuse data that JSONL cannot hold, and clean files that would replace a user's."""
    for data in inputs.sets:
        if features_folder(data.path):
            raise ConfigError(
                f"check.write_clean writes JSONL, and {data.path} holds draft features."
            )
    check_inputs_survive(inputs.models, inputs.sets, chain.from_iterable(inputs.clean_files))
    for data, files in zip(inputs.sets, inputs.clean_files, strict=True):
        check_writable(data)
        for file in files:
            if os.path.lexists(file) and not is_cleaned(file):
                raise _in_the_way(file)


def _in_the_way(path: Path) -> ConfigError:
    """collate-check has no `output.overwrite`, so its advice differs from other commands'."""
    return ConfigError(
        f"{path} is in the way, and no collate-check run here made it as it is. "
        "Move it, or choose another output.dir."
    )


# What is written


@dataclass(frozen=True)
class CheckFolder:
    """CheckFolder holds collate-check's files in a locked folder. Only rank 0 calls its methods."""

    record: Path
    page: Path
    # These are of earlier checks' clean files. A later check leaves those, so it lists them too.
    checksums: dict[str, str | None]

    @classmethod
    def checked(cls, path: Path, inputs: CheckInputs) -> CheckFolder:
        """Refuse a folder in which the check would replace anything but its own earlier files."""
        record = path / CHECK_RECORD
        page = page_path(path, Command.COLLATE_CHECK)
        if os.path.lexists(record) and not is_unchanged(record):
            raise _in_the_way(record)
        if os.path.lexists(page) and not is_page(page):
            raise _in_the_way(page)
        listed = stored_checksums(record)
        # Users mend records in a clean file, or in the file of those left out.
        for file in chain.from_iterable(inputs.clean_files):
            if file.name in listed and file.exists() and not is_unchanged(file, listed):
                raise _in_the_way(file)
        return cls(record, page, listed)

    def write_record(
        self,
        summaries: list[Summary],
        overall: Tally,
        sets: dict[str, dict[str, float]],
        provenance: dict[str, Any],
        config: Config,
    ) -> None:
        findings = []
        for summary in summaries:
            findings += summary.findings
        content = {
            "passed": not any(summary.count("error") for summary in summaries),
            "findings": findings,
            "stats": statistics(overall),
            "datasets": {summary.name: summary.stats for summary in summaries},
            "sets": sets,
            "provenance": provenance | {"checksums": self.checksums},
            "config": asdict(config),
        }
        RunRecord.write(self.record, content)

    def write_clean(self, loader: Loader, tally: Tally, files: CleanFiles) -> Cleaned:
        """Write one data set's clean files, and add their checksums to the record."""
        with reading(World(), f"cleaning {loader.name}") as progress:
            cleaned = write_clean(loader, tally, files, self.checksums, progress)
        content = RunRecord.read(self.record).content
        written = [file for file in files if file.exists()]
        content["provenance"]["checksums"] |= checksums(self.record.parent, written)
        RunRecord.write(self.record, content)
        return cleaned

    def warn_of_earlier_files(self, written: list[Path], inputs: CheckInputs) -> None:
        """A clean file may be all that a user has kept of the data, so it is never just removed."""
        current = {file.resolve() for file in written}
        current.update(Path(data.source).resolve() for data in inputs.sets)
        for file in sorted(self.record.parent.glob("clean*.jsonl")):
            if is_cleaned(file) and file.resolve() not in current:
                warn(f"{file} is from an earlier run, and is left as it was.")


# The audit


@dataclass
class RehearsalResult:
    """A rehearsal of training finds this out about each data set, beside its faults."""

    scans: dict[str, Scan | None] = field(default_factory=dict)
    # The targets and epochs that it has in the run which the `train` settings describe.
    sets: dict[str, dict[str, float]] = field(default_factory=dict)


class Check:
    """A check has a loader, an audit and a tally for each data set or task, on every rank."""

    def __init__(
        self,
        inputs: CheckInputs,
        vocabulary: TokenizerInfo,
        encoders: Mapping[str, RowEncoder],
        also_read: Sequence[str],
    ) -> None:
        """Each set of records has one of `encoders`. `also_read` are an objective's columns."""
        from seqtool.audit.auditor import BatchAudit

        self.config = inputs.config
        self.vocabulary = vocabulary
        self.tallies = _empty_tallies(inputs)
        self.loaders: list[Loader] = []
        self._audits: list[BatchAudit | RegionAudit] = []
        for data in inputs.sets:
            features = features_folder(data.path)
            if self.config.collator.name == "regions":
                self._add_regions(data)
            elif features is not None:
                self._add_features(data, features)
            else:
                self._add_records(data, encoders[str(data.name)], also_read)
        for task in inputs.tasks:
            self.loaders.append(task.loader(vocabulary, self.config))
            self._audits.append(BatchAudit(self.config, vocabulary, self.tallies))

    @property
    def follows_train(self) -> bool:
        """Whether train could run this. It takes no captions, features or collate function."""
        if self.config.check.purpose != "train" or self.config.collator._target_ is not None:
            return False
        return all(loader.encoder.protocol() is not None for loader in self.loaders)

    def audit_blocks(self, world: World) -> None:
        """Audit this rank's blocks, in the batches that scoring would make of them."""
        for loader, audit in zip(self.loaders, self._audits, strict=True):
            with reading(world, loader.name) as progress:
                for records in loader.own_blocks(world, progress):
                    audit.audit_block(loader.name, records)

    def _add_records(self, data: DataConfig, encoder: RowEncoder, also_read: Sequence[str]) -> None:
        from seqtool.audit.auditor import BatchAudit

        config = self.config
        tally = self.tallies[str(data.name)]
        tally.columns = data.columns
        tally.also_read = tuple(also_read)
        rows = self._rows(data, also_read)
        self.loaders.append(Loader(data, rows, encoder, config.collator, config.parallel.sp_degree))
        self._audits.append(BatchAudit(config, self.vocabulary, self.tallies))

    def _add_regions(self, data: DataConfig) -> None:
        from seqtool.regions.audit import RegionAudit

        config = self.config
        audit = RegionAudit(config, data, self.vocabulary, self.tallies)  # It is the encoder too.
        rows = self._rows(data)
        self.loaders.append(Loader(data, rows, audit, config.collator, config.parallel.sp_degree))
        self._audits.append(audit)

    def _add_features(self, data: DataConfig, folder: Path) -> None:
        from seqtool.audit.auditor import BatchAudit
        from seqtool.drafts.reader import FeatureReader

        config = self.config
        reader = FeatureReader(folder, self.vocabulary.size)
        rows = partial(feature_rows, folder, data.limit)
        self.loaders.append(Loader(data, rows, reader, config.collator, config.parallel.sp_degree))
        self._audits.append(BatchAudit(config, self.vocabulary, self.tallies, reader.sample))

    def _rows(self, data: DataConfig, also_read: Sequence[str] = ()) -> CheckedRows:
        # A clean file holds every column of a Parquet file, so then every column is audited.
        if self.config.check.write_clean and not data.joins_words:
            return CheckedRows(partial(read_whole_rows, data, ()), data)
        return CheckedRows(partial(read_rows, data, also_read), data)


def _empty_tallies(inputs: CheckInputs) -> dict[str, Tally]:
    """Return a tally for each data set or task, and last the one over all of them."""
    settings = inputs.config.check
    detailed = []
    if inputs.clean_files:  # The file of the records left out gives each one's errors in full.
        rules = RuleSet(settings, strict=True)
        detailed = [rule for rule in RULES if rules.severity(rule) == "error"]
    names = [str(data.name) for data in inputs.sets]
    names += [task.reader.task.name for task in inputs.tasks]
    return {name: Tally(name, settings.rows, detailed) for name in (*names, OVERALL)}


@contextmanager
def rare_garbage_collection() -> Iterator[None]:
    """Keep the collector from walking each block's objects many times over."""
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)

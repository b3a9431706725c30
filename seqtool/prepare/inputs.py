"""Resolve a command's models and data sets, and refuse those that cannot work.

Nothing here imports torch, and every rank calls each public function.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

from seqtool.config import Config, DataConfig
from seqtool.data.loader import in_blocks
from seqtool.data.readers import CheckedRows, data_sets, read_rows, refuse_oversized
from seqtool.data.readers.fingerprints import Scan, absent_columns, scan_rows
from seqtool.data.readers.paths import data_files, needs_datasets
from seqtool.data.readers.selection import has_shape
from seqtool.data.readers.stored_scans import file_bytes, stored_scan
from seqtool.data.records.named_columns import check_named_columns
from seqtool.data.records.shapes import check_shapes
from seqtool.data.token_store import TokenStore
from seqtool.errors import ConfigError, DataError, did_you_mean
from seqtool.messages import warn
from seqtool.models.resolve import resolve_models
from seqtool.models.source import Models
from seqtool.prepare.job import Job
from seqtool.prepare.single_words import check_word_rows
from seqtool.report.progress import reading
from seqtool.runtime.world import World
from seqtool.tasks.definitions import Task, tasks_of
from seqtool.tasks.encoder import OpenTask
from seqtool.tasks.items import ItemReader
from seqtool.tasks.shots import Shots
from seqtool.types import Row

_FIRST_ROWS = 100  # A column is looked for this far before the whole data set is read.
_SLOW_SCAN_BYTES = 2**28  # The scan of a larger source shows its progress.


@dataclass(frozen=True)
class DataSet:
    """One data set or task of a run. Every pass reads `rows`, which holds it to the first pass."""

    data: DataConfig
    rows: CheckedRows
    task: OpenTask | None = None
    scan: Scan | None = None  # from `scan_data` on
    also_read: Sequence[str] = ()
    store: TokenStore | None = None  # It keeps the scan of training data.
    source_key: str | None = None  # With a store, this hashes the source's bytes, where they tell.

    @classmethod
    def of_records(cls, data: DataConfig, also_read: Sequence[str] = ()) -> DataSet:
        """`also_read` names the columns that are needed beside those that make a record."""
        rows = CheckedRows(partial(read_rows, data, also_read), data)
        return cls(data, rows, also_read=also_read)

    @classmethod
    def of_task(cls, task: OpenTask) -> DataSet:
        data = task.reader.task.data
        return cls(data, CheckedRows(partial(task.reader.rows, data), data), task)

    @property
    def name(self) -> str:
        return str(self.data.name)

    @property
    def sources(self) -> list[DataConfig]:
        """All the data that is read for it, which includes a task's file of shots."""
        if self.task is None or self.task.reader.task.shot_data is None:
            return [self.data]
        return [self.data, self.task.reader.task.shot_data]


@dataclass(frozen=True)
class Inputs:
    """What a command runs on. `config` is the one that its record stores."""

    config: Config
    models: Models
    data_sets: list[DataSet]


def resolve_inputs(
    config: Config,
    job: Job,
    *,
    has_groups: bool = True,
    also_read: Sequence[str] = (),
    commits: Mapping[tuple[str | None, str | None], str] | None = None,
) -> Inputs:
    """Resolve the models and the data sets of `config.data`.

    Unless the command `has_groups` for these data sets, `data.group_by` is dropped from them.
    `also_read` names the columns that an objective reads. `commits` are those that an earlier
    attempt read from the Hub, by path and `data.revision`.
    """
    world = job.world
    commits = commits or {}
    opened = [job.sources.open(data, world) for data in data_sets(config.data).values()]
    models = checked_models(config, job)
    pinned = []
    for data in opened:
        pinned.append(job.sources.pin(data, world, commits.get((data.path, data.revision))))
    check_first_rows(pinned, config, world)
    world.on_main(partial(check_named_columns, pinned, read_rows))
    if not has_groups:
        pinned = [replace(data, group_by=None) for data in pinned]
    columns = [*config.output.keep, *also_read]
    resolved = [DataSet.of_records(data, columns) for data in pinned]
    return Inputs(models.settings_in(config), models, check_groups(config, resolved, world))


def resolve_task_inputs(config: Config, job: Job) -> Inputs:
    """Resolve the model and the tasks of `config.task`."""
    definitions = tasks_of(config.task, config.data)
    models = checked_models(config, job)
    resolved = [DataSet.of_task(task) for task in open_tasks(definitions, job)]
    return Inputs(config, models, check_groups(config, resolved, job.world))


def checked_models(config: Config, job: Job) -> Models:
    """Resolve the models, and refuse a collator or a number of ranks that cannot run them."""
    if config.collator.name == "regions":
        raise ConfigError("collator=regions works only in collate-check. Use collator=auto.")
    if config.collator._target_ is not None:
        raise ConfigError("collator._target_ works only in collate-check, which audits it.")
    models = resolve_models(config, job.world, job.hub)
    job.world.check_degree(config.parallel.sp_degree)
    if config.parallel.sp_degree > 1 and config.collator.name not in ("auto", "packed"):
        raise ConfigError(
            f"collator={config.collator.name} pads, and only packed rows run sequence-parallel. "
            "Use collator=auto."
        )
    return models


def open_tasks(tasks: Iterable[Task], job: Job, strict: bool = True) -> list[OpenTask]:
    """Read each task's first records and its shots. Unless `strict`, a bad record is let pass."""
    opened = []
    for task in tasks:
        resolved = job.resolve_task(task)
        with job.world.at_own_pace():
            reader = ItemReader(resolved)
            reader.check(strict)
            opened.append(OpenTask(reader, Shots(reader, strict)))
        if job.world.is_main:
            for note in reader.notes:
                warn(note)
    return opened


def check_first_rows(
    sets: Iterable[DataConfig], config: Config, world: World, strict: bool = True
) -> None:
    """Refuse data whose first rows fit no shape. If bad rows are skipped, any later one will do.

    `strict` also refuses an oversized record among them, which collate-check lists instead.
    """
    for data in sets:
        world.on_main(partial(check_word_rows, data, config.protocol.join))
        world.on_main(partial(_check_first_rows, data, strict))


def _check_first_rows(data: DataConfig, strict: bool) -> None:
    rows = read_rows(data)
    if strict:
        rows = refuse_oversized(rows, data)
    try:
        check_shapes(rows, data)
    except DataError:
        if data.on_error != "skip" or not any(has_shape(row.fields, data) for row in rows):
            raise


def scan_data(data_set: DataSet, config: Config, world: World, strict: bool = True) -> DataSet:
    """Return the data set with its scan, for which rank 0 reads it unless it has done so before.

    `strict` refuses an oversized record.
    """
    if data_set.scan is not None:
        return data_set
    columns = list(config.output.keep)
    if data_set.data.group_by is not None:
        columns.append(data_set.data.group_by)
    scan, source_key = world.on_main(partial(_scan, data_set, columns, strict))
    data_set.rows.share(world)  # Every rank is held to the rows that were hashed.
    return replace(data_set, scan=scan, source_key=source_key)


def _scan(data_set: DataSet, columns: list[str], strict: bool) -> tuple[Scan, str | None]:
    data = data_set.data
    rows = data_set.rows()
    if strict:
        rows = refuse_oversized(rows, data)
    if data_set.store is None:
        return scan_rows(data, rows, columns), None
    if needs_datasets(data) or file_bytes(data) > _SLOW_SCAN_BYTES:
        rows = _with_progress(rows, f"reading {data_set.name}")
    named = [*columns, *data_set.also_read]
    scan = partial(scan_rows, data, rows, columns)
    return stored_scan(data_set.store, data, named, data_set.rows, scan)


def _with_progress(rows: Iterable[Row], title: str) -> Iterator[Row]:
    with reading(World(), title) as progress:
        for block in in_blocks(rows):
            yield from block
            progress.advance({"records": len(block)})


def check_groups(
    config: Config, sets: Sequence[DataSet], world: World, strict: bool = True
) -> list[DataSet]:
    """Refuse a `data.group_by` that no record has, or warn of one that only a task lacks.

    A data set whose first rows lack the column is scanned now, and is returned with its scan.
    """
    checked = []
    found = set()  # Data sets share the setting, so it is enough that one of them has the column.
    lacking: dict[str, list[str]] = {}  # for each column, the keys of a record that lacks it
    for data_set in sets:
        column = data_set.data.group_by
        if column is None or (data_set.task is None and column in found):
            checked.append(data_set)
            continue
        if data_set.task is None and config.protocol.join is not None:
            raise ConfigError(
                f"protocol={config.protocol.name} joins all rows into one text, so "
                "data.group_by has nothing to group. Use protocol=default."
            )
        if world.on_main(partial(_first_rows_lack, data_set, column)):
            data_set = scan_data(data_set, config, world, strict)
        checked.append(data_set)
        if data_set.scan is None or column not in data_set.scan.absent_columns:
            found.add(column)
        elif data_set.task is not None:
            message = f"data.group_by: no record of {data_set.name} has the column '{column}'."
            if config.data.group_by and len(sets) == 1:
                raise ConfigError(message)
            if world.is_main:
                warn(message)
        elif data_set.scan.first_keys:  # With no readable record, the run has a better message.
            lacking.setdefault(column, data_set.scan.first_keys)
    unknown = sorted(lacking.keys() - found)
    if unknown:
        keys = lacking[unknown[0]]
        hint = did_you_mean(unknown[0], keys) or f" The first has {', '.join(keys[:12])}."
        raise ConfigError(f"data.group_by: no record has the column '{unknown[0]}'.{hint}")
    return checked


def _first_rows_lack(data_set: DataSet, column: str) -> bool:
    data = data_set.data
    rows = read_rows(data) if data_set.task is None else data_set.task.reader.rows(data)
    return bool(absent_columns(islice(rows, _FIRST_ROWS), [column]))


def warn_of_absent_columns(inputs: Inputs, world: World) -> None:
    """Warn of each column in `output.keep` that no record of the scanned data sets has."""
    absent = set(inputs.config.output.keep)
    keys: list[str] = []
    for data_set in inputs.data_sets:
        assert data_set.scan is not None
        absent &= data_set.scan.absent_columns
        keys = keys or data_set.scan.first_keys
    if world.is_main:
        for column in sorted(absent):
            warn(f"output.keep: no record has '{column}'.{did_you_mean(column, keys)}")


def check_inputs_survive(
    models: Models, sets: Iterable[DataConfig], outputs: Iterable[Path]
) -> None:
    """Refuse a run that reads from one of its `outputs`, even with `output.overwrite`."""
    replaced = [path.resolve() for path in outputs if path.exists()]
    if not replaced:
        return
    needed = []
    for data in sets:
        if not needs_datasets(data):
            needed += _local_paths(data)
    for model in models:
        needed += model.paths
    if models.stored is not None:
        needed.append(str(models.stored.folder))
    for path in needed:
        if os.path.exists(path) and any(map(Path(path).resolve().is_relative_to, replaced)):
            raise ConfigError(f"The run would replace {path}, which it needs. Change output.dir.")


def _local_paths(data: DataConfig) -> list[str]:
    paths = []
    for file in data_files(data):
        if isinstance(file, Path):
            paths.append(str(file))
        elif file.name == "-":  # Standard input may be a file too, as in `< clean.jsonl`.
            paths.append("/dev/stdin")
        else:
            paths.append(file.name)
    return paths

"""Refuse a changed rerun before torch and transformers are imported, which takes seconds.

Only a setting whose final value is certain by now is compared, under the key and in the form that
`Run.stored_result` gives it. So nothing is refused here that the full check would accept.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from seqtool.config import Config, DataConfig
from seqtool.config.fields import Binds, Command, bound_settings
from seqtool.data.columns import named_columns
from seqtool.data.readers import fingerprint, read_rows, refuse_oversized
from seqtool.data.readers.paths import data_files, needs_datasets
from seqtool.data.readers.pipes import DataFile, Pipe
from seqtool.errors import SeqtoolError
from seqtool.models.source import weights_fingerprint
from seqtool.prepare.checks import Sets
from seqtool.runs.folder import RunFolder
from seqtool.tasks.encoder import OpenTask
from seqtool.training.objective_config import load_objective, objective_name, objective_settings
from seqtool.types import Row

_MOST_DATA_BYTES = 2**23  # a rerun that is accepted hashes its data again
# The tokenizer or the model's context has the last word on these.
_RESOLVED_LATER = ("data.format", "data.append_eos")

Settings = dict[str, Any]


def refuse_early(config: Config, folder: RunFolder, sets: Sets, tasks: Sequence[OpenTask]) -> None:
    """On rank 0, with the folder locked."""
    if not folder.overwrite:
        folder.refuse_known(partial(known_settings, config, folder.command, sets, tasks))


def known_settings(
    config: Config, command: Command, sets: Sets, tasks: Sequence[OpenTask]
) -> tuple[Settings, Settings]:
    """Those that the work depends on, and those that change only its files."""
    work = _models(config) | bound_settings(config, Binds.WORK, command)
    files = bound_settings(config, Binds.FILES, command)
    files = {key: value for key, value in files.items() if not key.startswith("data.")}
    # Beside data sets, tasks only validate.
    sources = [(data, _of_records(config, command, data)) for data in sets.values()]
    sources = sources or [(task.reader.task.data, _of_task(task)) for task in tasks]
    for data, own in sources:
        whose = f" of {data.name}" if len(sources) > 1 else ""
        own |= {"data name": data.name} if command != Command.TRAIN else {}
        work |= {key + whose: value for key, value in json.loads(json.dumps(own)).items()}
        written = bound_settings(data, Binds.FILES, command, "data.")
        files |= {key + whose: value for key, value in written.items()}
    if command != Command.TRAIN:
        return work, files
    if config.train.lr is None:  # its default depends on whether an adapter is trained
        del work["train.lr"]
    return work | _of_training(config), {}


def _models(config: Config) -> Settings:
    known: Settings = {}
    if config.precision.name != "auto":
        known["precision"] = config.precision.name
    if config.reference.path and config.reference.precision not in (None, "auto"):
        known["reference.precision"] = config.reference.precision
    for key, model in (("model", config.model), ("reference", config.reference)):
        with suppress(SeqtoolError, OSError):  # the run will say what is wrong
            if model.path:  # the hash is cached, so the full check does not read the weights again
                known[key] = weights_fingerprint(model, config.seed)
    if "random" in (config.model.init, config.reference.init):
        known["seed"] = config.seed
    return known


def _of_records(config: Config, command: Command, data: DataConfig) -> Settings:
    reads = load_objective(config.objective).reads if command == Command.TRAIN else ()
    given = bound_settings(data, Binds.TOKENS, prefix="data.")
    given |= {f"protocol.{key}": value for key, value in vars(config.protocol).items()}
    open_ended = ("data.max_length", "data.truncate", "protocol.window", "protocol.stride")
    certain = {
        key: value
        for key, value in given.items()
        if key not in (*_RESOLVED_LATER, "protocol.name")
        and not (key in open_ended and value is None)
        and (key, value) != ("data.turns", "auto")
    }
    rows = partial(read_rows, data, [*config.output.keep, *reads])
    return _of_rows(data, rows) | certain | {"data.columns": named_columns(data.columns)}


def _of_task(task: OpenTask) -> Settings:
    reader, data = task.reader, task.reader.task.data
    rules = bound_settings(reader.task.rules, Binds.TOKENS, prefix="task.")
    rules["task.answer_is"] = reader.answer_is
    return _of_rows(data, partial(reader.rows, data)) | rules


def _of_rows(data: DataConfig, rows: Callable[[], Iterable[Row]]) -> Settings:
    given = bound_settings(data, Binds.ROWS, prefix="data.")
    known = {key: value for key, value in given.items() if value is not None}
    with suppress(SeqtoolError, OSError):
        files = [] if needs_datasets(data) else data_files(data)
        small = sum(map(_size, files)) <= _MOST_DATA_BYTES
        if small and not needs_datasets(data):
            return {"data": fingerprint(data, refuse_oversized(rows(), data))} | known
    return known


def _size(file: DataFile) -> int:
    return file.size if isinstance(file, Pipe) else file.stat().st_size


def _of_training(config: Config) -> Settings:
    train, objective = config.train, load_objective(config.objective)
    settings = {
        "seed": config.seed,
        "objective": objective_name(config.objective),
        "train.epochs": None if train.steps else train.epochs,
    }
    return settings | objective_settings(config.objective, objective)

"""Find the training data in the token store, or build it there. Every rank takes every step.

    seqtool-tokens/<..>/<rows>.<checksum>.arrow    the tokens of about 8 MB of rows
    seqtool-indexes/<tokens>/<index>/              the index, its columns, and the audit's findings

An index is named by a hash of the sources' bytes and of all that decides its items, and lists the
checksum of every file that it needs. One that fails a checksum is built again, from those token
files that are still sound.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from seqtool.config import Config
from seqtool.data.loader import Loader
from seqtool.data.token_files import TokenFile, Tokens
from seqtool.data.token_store import TokenStore, store_key
from seqtool.errors import DataError
from seqtool.prepare.inputs import DataSet
from seqtool.runs.lock import take_turn
from seqtool.runtime.files import (
    damaged_files,
    discard,
    file_checksum,
    read_json,
    remove_folder,
    write_json,
)
from seqtool.runtime.world import World
from seqtool.training.columns import has_users_columns
from seqtool.training.dataset_builder import SetAudit
from seqtool.training.examples import TrainingSet
from seqtool.training.index import open_index
from seqtool.training.index_build import IndexBuild, Rehearsal
from seqtool.training.objective_config import load_objective, objective_name
from seqtool.training.objectives import BuiltIn, Objective

_RECORD = "index.json"
# These settings of an objective change its loss, and nothing that is stored.
_OF_THE_LOSS = (
    "beta",
    "sft_weight",
    "temperature",
    "gamma",
    "reverse",
    "reduction",
    "max_completion_length",
    "ratio",
    "clip_low",
    "clip_high",
)


@dataclass(frozen=True)
class StoredData:
    """Stored data is a training set, with all that was learnt of it while it was built."""

    data: TrainingSet
    fingerprint: str  # of `data`, before it gets a reference's log-probs
    audits: dict[str, SetAudit]  # by data set
    warning: str  # the objective's
    refusal: str  # why the objective cannot train on the data as a whole, if so


def open_training_data(
    config: Config,
    data_sets: Sequence[DataSet],
    loaders: Sequence[Loader],
    store: TokenStore,
    world: World,
    rehearsal: Rehearsal | None = None,
) -> StoredData:
    """Return the data of the scanned `data_sets`, each of which has a loader that uses `store`.

    A `rehearsal` is collate-check's, which sees every record even if the index is there. Without
    one, a build stops at the first record that train refuses.
    """
    world.on_main(store.refuse_files_in_the_way)
    objective = load_objective(config.objective)
    tokens_key, key = world.on_main(partial(_keys, config, objective, data_sets, loaders))
    folder = store.indexes / tokens_key / key
    opener = _Opener(config, objective, loaders, store, world)
    # A user's `columns` may read anything, so no hash can show that they are still the same.
    may_reuse = rehearsal is None and not has_users_columns(objective)
    stored = opener.open_if_sound(folder) if may_reuse else None
    if stored is not None:
        return stored

    with ExitStack() as stack:
        world.on_main(partial(_take_turn, stack, folder.parent, store))
        stored = opener.open_if_sound(folder) if may_reuse else None
        if stored is not None:  # Another job has built it meanwhile.
            return stored
        unfinished = folder.with_name(".partial")
        try:
            build = IndexBuild(config, objective, store, unfinished, world, rehearsal)
            content = build.run(data_sets, loaders)
            folder = world.on_main(partial(_publish, content, unfinished, folder, objective, store))
        finally:
            if world.is_main:
                discard(unfinished)
        stored = opener.open_if_sound(folder)
    if stored is None:
        raise store.unreadable()
    return stored


def _keys(
    config: Config, objective: Objective, data_sets: Sequence[DataSet], loaders: Sequence[Loader]
) -> tuple[str, str]:
    """Return a key to the tokens, which jobs build in turn, and a key to their index."""
    tokens = []
    for data_set, loader in zip(data_sets, loaders, strict=True):
        assert data_set.scan is not None and loader.stored is not None
        source = data_set.source_key or (data_set.scan.fingerprint, data_set.data.path)
        tokens.append((source, loader.stored.key))

    settings = asdict(config.objective)
    settings["reference_scores"] = config.objective.reference_scores is not None
    for name in _OF_THE_LOSS:
        del settings[name]
    described: list[object] = [objective_name(config.objective), settings]
    if not isinstance(objective, BuiltIn):
        described += [objective.shapes, objective.unit, objective.weighs]
    rules = config.check.purpose, sorted(config.check.ignore), sorted(config.check.fatal)
    names = [loader.name for loader in loaders]
    takes_only_pairs = config.collator.name == "preference"
    return store_key(tokens)[:16], store_key(tokens, names, described, rules, takes_only_pairs)


def _take_turn(stack: ExitStack, folder: Path, store: TokenStore) -> None:
    waiting = f"Waiting for another job, which is tokenising this data in {store.folder}."
    try:
        stack.enter_context(take_turn(folder, waiting))
    except OSError as error:
        raise store.unwritable(error) from error


def _publish(
    content: dict[str, Any], unfinished: Path, folder: Path, objective: Objective, store: TokenStore
) -> Path:
    """On rank 0: give a complete index its record and its name, and return its folder."""
    try:
        files = sorted(unfinished.iterdir())
        content = content | {"checksums": {file.name: file_checksum(file) for file in files}}
        content = write_json(unfinished / _RECORD, content)
        if content["has_images"] or has_users_columns(objective):
            # No later job may find it by its key, as what it was made from is not all hashed.
            folder = folder.with_name(store_key(content))
        # Other jobs may have mapped an equal index, which over NFS they would lose.
        if _read_record(folder) != content or damaged_files(folder, content["checksums"]):
            remove_folder(folder)
            unfinished.rename(folder)
    except OSError as error:
        raise store.unwritable(error) from error
    return folder


def _read_record(folder: Path) -> dict[str, Any] | None:
    try:
        return read_json(folder / _RECORD)
    except DataError:  # It is absent or damaged.
        return None


@dataclass(frozen=True)
class _Opener:
    """The opener maps an index and its token files on every rank, which divide the checksums."""

    config: Config
    objective: Objective
    loaders: Sequence[Loader]
    store: TokenStore
    world: World

    def open_if_sound(self, folder: Path) -> StoredData | None:
        world = self.world
        content = world.on_main(partial(_read_record, folder))
        if content is None:
            return None
        files: list[TokenFile] = []
        if not all(world.on_each(partial(self._map_and_verify, folder, content, files))):
            return None
        with world.at_own_pace():
            index = open_index(folder, content["index"])
            tokens: list[Tokens] = [file.tokens() for file in files]
            data = TrainingSet(self.loaders, self.config.objective, self.objective, index, tokens)
            data.counts = content["counts"]
            if content["has_images"]:
                data.read_image_rows()
        audits = {name: SetAudit(**audit) for name, audit in content["audits"].items()}
        return StoredData(
            data,
            content["fingerprint"],
            audits,
            content["warning"],
            content["refusal"],
        )

    def _map_and_verify(
        self, folder: Path, content: dict[str, Any], files: list[TokenFile]
    ) -> bool:
        """Put all the token files into `files`, and say whether this rank's share is sound."""
        share = slice(self.world.rank, None, self.world.size)
        with suppress(OSError):  # A file is missing or cannot be read.
            files += [TokenFile(self.store.files / name) for name in content["token_files"]]
            checksums = dict(list(content["checksums"].items())[share])
            if not (folder / _RECORD).is_file() or damaged_files(folder, checksums):
                return False
            return all(file.is_sound() for file in files[share])
        return False

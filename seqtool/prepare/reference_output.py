"""`output.as_reference`: store a scoring run's distributions, as `models/stored_reference.py` says.

The stored reference has a record of its own. So it may be copied without its run, and a finished
run gains one by being repeated with the setting.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seqtool.config import Config
from seqtool.data.loader import Loader
from seqtool.errors import ConfigError, DataError, RunError, counted
from seqtool.messages import say, warn
from seqtool.models.fingerprints import hash_json
from seqtool.models.hub import CONFIG_FILE
from seqtool.models.stored_reference import HEAD, TOKENIZER, HeadDescription, StoredReference
from seqtool.prepare.attempt import Attempt
from seqtool.prepare.provenance import as_stored
from seqtool.prepare.reference_data import scored_examples
from seqtool.prepare.setup import Setup
from seqtool.prepare.source_files import SourceFiles
from seqtool.runs.head_inputs import ENTRY_BYTES, INDEX, INPUTS, LOG, HeadInputWriter
from seqtool.runs.identity import WORD_RULE
from seqtool.runs.outputs import (
    DISTRIBUTIONS,
    REFERENCE_RECORD,
    delete_or_rename,
    set_aside,
    warn_of_kept,
)
from seqtool.runs.run_folder import RunFolder
from seqtool.runtime.files import atomic_folder, checksums, file_checksum, read_json, write_json
from seqtool.runtime.world import World

if TYPE_CHECKING:
    from torch import Tensor

    from seqtool.engine.engine import Engine
    from seqtool.engine.head.logits import LinearLogits

_SPARE_BYTES = 2**24  # for the tokenizer and the records
_SCORE_BYTES = 32  # for each target, in the journal and the lines


class ReferenceFolder:
    """The `distributions/` of a scoring command's folder. Only rank 0 touches its files."""

    def __init__(self, run_folder: RunFolder, config: Config) -> None:
        self.path = run_folder.path / DISTRIBUTIONS
        self.is_wanted = config.output.as_reference
        self._run_folder = run_folder

    def find(self) -> StoredReference | None:
        """Read the reference that this command wrote here. Other commands may share the folder."""
        try:
            stored = StoredReference.read(self.path)
        except DataError:
            return None
        return stored if stored.command == str(self._run_folder.command) else None

    def replaced_files(self) -> list[Path]:
        """List what a fresh run replaces. An earlier run's reference would pass for this one's."""
        if self.is_wanted or self.find() is not None:
            return [self.path]
        return []

    def refuse_foreign_files(self, has_stored_run: bool) -> None:
        """Refuse to replace what is neither the stored run's, nor merely begun by this command."""
        stored = self.find()
        if stored is not None and (has_stored_run or stored.fingerprint is None):
            return
        self._run_folder.refuse_files_in_the_way(self.replaced_files())

    def of_run(self, attempt: Attempt, setup: Setup) -> StoredReference | None:
        """Return the reference that an earlier attempt at this same run began or finished."""
        stored = self.find()
        if stored is None or not attempt.resumes or stored.settings != _work(attempt, setup):
            return None
        return stored

    def is_complete(self, attempt: Attempt, setup: Setup) -> bool:
        """Say whether this run's reference is finished and sound, which reads all of it."""
        stored = self.of_run(attempt, setup)
        if stored is None or stored.fingerprint is None:
            return False
        return stored.damaged_file() is None and stored.open_inputs().is_sound()

    def take_over(self, attempt: Attempt) -> None:
        """Let the reference of a stored run go with that run, unless the attempt resumes it."""
        if attempt.supersedes and self.find() is not None:
            warn(f"The earlier reference is kept as {set_aside(self.path)}.")
        elif not attempt.resumes:
            self.clear()

    def clear(self) -> None:
        """Free the name. Whatever seqtool cannot show that this command wrote is only renamed."""
        stored = self.find()
        if stored is None:
            if self.is_wanted and os.path.lexists(self.path):
                warn_of_kept(self.path, set_aside(self.path))
            return
        (self.path / LOG).unlink(missing_ok=True)
        if stored.fingerprint is None:  # These have no checksums yet.
            (self.path / INPUTS).unlink(missing_ok=True)
            (self.path / INDEX).unlink(missing_ok=True)
        listed = stored.checksums | {REFERENCE_RECORD: file_checksum(self.path / REFERENCE_RECORD)}
        delete_or_rename(self.path, {f"{DISTRIBUTIONS}/{name}": listed[name] for name in listed})

    def size(self) -> int:
        """Return the bytes that this command's reference takes now."""
        if self.find() is None:
            return 0
        return sum(file.stat().st_size for file in self.path.rglob("*") if file.is_file())


@dataclass(frozen=True)
class NewReference:
    """A new reference is one that the run is about to write, or to go on writing."""

    folder: ReferenceFolder
    attempt: Attempt
    setup: Setup
    head: HeadDescription
    tensors: dict[str, Tensor]

    @contextmanager
    def writing(self) -> Iterator[HeadInputWriter]:
        """On rank 0: yield what takes the head's inputs, and finish the reference after that."""
        path = self.folder.path
        begun = self.folder.of_run(self.attempt, self.setup)
        # Only a finished reference has a fingerprint, and a sound one is not written again.
        was_finished = begun is not None and begun.fingerprint is not None
        if was_finished:
            warn(f"{path} is damaged, so it is computed again.")
        if begun is None or was_finished or begun.damaged_file() is not None:
            self.folder.clear()
            self._begin()
        self.tensors.clear()  # For a model on a GPU, they are a copy.
        writer = HeadInputWriter(path, self.head.row_format)
        yield writer
        writer.finish()
        self._finish()

    def _begin(self) -> None:
        """Write all that is known before the first batch."""
        from seqtool.engine.stored_head import save_head

        with atomic_folder(self.folder.path, World()) as hidden:
            save_head(self.tensors, hidden)
            _save_tokenizer(self.setup, hidden / TOKENIZER)
            files = sorted(file for file in hidden.rglob("*") if file.is_file())
            provenance = self.attempt.provenance(self.setup.placement)
            provenance["settings"] = _work(self.attempt, self.setup)
            provenance["checksums"] = checksums(hidden, files)
            content = {
                "command": str(self.attempt.folder.command),
                "fingerprint": None,
                "head": asdict(self.head),
                "provenance": provenance,
            }
            write_json(hidden / REFERENCE_RECORD, content)
            # safetensors lets only the owner read its files, whatever the umask.
            shutil.copymode(hidden / REFERENCE_RECORD, hidden / HEAD)

    def _finish(self) -> None:
        path = self.folder.path
        content = read_json(path / REFERENCE_RECORD)
        listed = content["provenance"]["checksums"]
        listed[INDEX] = file_checksum(path / INDEX)
        listed[INPUTS] = (path / INPUTS).stat().st_size
        # Other batches round the rows otherwise. So the fingerprint is of what decides them, and a
        # run that damage has stopped can go on once the reference is computed again.
        decisive = [content["provenance"]["settings"], listed[HEAD], content["head"]]
        content["fingerprint"] = "stored-" + hash_json(decisive)
        write_json(path / REFERENCE_RECORD, content)
        (path / LOG).unlink()


def plan_reference(
    folder: ReferenceFolder,
    attempt: Attempt,
    setup: Setup,
    loaders: Sequence[Loader],
    engine: Engine,
) -> NewReference | None:
    """State the size of the reference, and refuse one that cannot be stored. Every rank calls this.

    Returns None if there is none to write.
    """
    from seqtool.engine.stored_head import head_tensors

    world = setup.world
    if not folder.is_wanted or world.on_main(partial(folder.is_complete, attempt, setup)):
        return None
    _check_separable(engine, setup)
    logits = engine.filler_logits()
    head = _describe_head(logits, engine, setup)
    tensors = head_tensors(logits) if world.is_main else {}

    # The size depends on the tokens, so the data is tokenised once more before it is scored.
    counts = world.on_each(partial(_count, loaders, world))
    num_examples = sum(examples for examples, _ in counts)
    num_targets = sum(targets for _, targets in counts)
    size = sum(tensor.nbytes for tensor in tensors.values())
    size += num_targets * head.row_format.size + num_examples * ENTRY_BYTES
    # The index is there twice while it is sorted.
    other_bytes = _SPARE_BYTES + num_targets * _SCORE_BYTES + num_examples * ENTRY_BYTES
    statement = f"The stored reference takes {_in_bytes(size)} for {counted(num_targets, 'token')}"
    world.on_main(partial(_check_space, folder, size + other_bytes, statement))
    if world.is_main:
        say(f"{statement}.")
    return NewReference(folder, attempt, setup, head, tensors)


def _describe_head(logits: LinearLogits, engine: Engine, setup: Setup) -> HeadDescription:
    return HeadDescription(
        dtype=str(logits.hidden.dtype).removeprefix("torch."),
        width=logits.hidden.shape[1],
        scale=logits.transform.scale,
        cap=logits.transform.cap,
        alone_above=engine.batching.alone_above,
        vocabulary_size=setup.vocabularies.model.size,
        context=setup.vocabulary.context,
        trained_window=setup.vocabulary.trained_window,
    )


def _check_separable(engine: Engine, setup: Setup) -> None:
    """Refuse a model whose logits cannot be computed from its head and the head's inputs."""
    if engine.backbone.paths.tiled_head:
        return
    model = setup.models.model
    advice = "Name the model itself with reference=."
    if model.adapter is not None:
        advice += " Or merge its adapter first, by `seqtool export` with export.merge=true."
    raise ConfigError(
        f"output.as_reference cannot separate the head of {model.name} from the rest: "
        f"{engine.switched_off['tiled_head']}. {advice}"
    )


def _count(loaders: Sequence[Loader], world: World) -> tuple[int, int]:
    """Count the examples and the targets in this rank's share of the data."""
    num_examples = num_targets = 0
    for loader in loaders:
        for _, example in scored_examples(loader, world):
            num_examples += 1
            num_targets += example.num_targets
    return num_examples, num_targets


def _check_space(folder: ReferenceFolder, run_bytes: int, statement: str) -> None:
    """On rank 0: refuse a run that the disk has no room for. The message opens with `statement`."""
    # What this command has written of a reference is either resumed or deleted.
    free = shutil.disk_usage(folder.path.parent).free + folder.size()
    if run_bytes > free:
        raise RunError(
            f"{statement}, and the whole run {_in_bytes(run_bytes)}, but the disk of "
            f"{folder.path.parent} has {_in_bytes(free)} free. Choose another output.dir, or "
            "score less with data.limit."
        )


def _in_bytes(size: int) -> str:
    if size >= 10**9:
        return f"{size / 10**9:,.1f} GB"
    return f"{size / 10**6:,.1f} MB"


def _work(attempt: Attempt, setup: Setup) -> dict[str, Any]:
    """Return all that the reference's rows depend on, as a record holds it."""
    work = attempt.identity.with_precisions(setup.placement.settings()).work
    work.pop(WORD_RULE, None)  # The rows are the same with words and without.
    return as_stored(work)


def _save_tokenizer(setup: Setup, folder: Path) -> None:
    """Keep what a GGUF file takes from a live reference: the tokenizer, and the config."""
    source = setup.models.model
    vocabulary = setup.vocabularies.model
    is_rebuilt = source.kind.embeds_tokenizer and source.tokenizer is None
    # A model's own code is not copied, and its files may not load without it.
    if vocabulary.tokenizer is None or is_rebuilt or source.trust_remote_code:
        return
    folder.mkdir()
    config_file = source.config_file()
    if config_file is not None:
        shutil.copyfile(config_file, folder / CONFIG_FILE)
    SourceFiles(source, vocabulary).write_companions(None, folder)

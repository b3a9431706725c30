"""Find the data that a run scored, and copy records from it if it is still the same."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

from seqtool.config import DataConfig
from seqtool.data.copies import Copier, write_image_note
from seqtool.data.readers import data_sets
from seqtool.data.readers.fingerprints import scan_rows
from seqtool.data.readers.paths import data_files, hub_id, needs_datasets
from seqtool.data.readers.pipes import is_pipe, is_unnamed
from seqtool.data.readers.reading import read_originals, read_rows
from seqtool.data.readers.sets import overlay
from seqtool.data.readers.sources import Sources
from seqtool.errors import ConfigError, DataError
from seqtool.runs.outputs import image_note
from seqtool.runs.record import RunRecord
from seqtool.runtime.files import atomic_write
from seqtool.runtime.world import World
from seqtool.types import Bools, Progress, Row

_BINARY_ADVICE = "Filter the source by the `index` of the run's table instead."


def open_sources(run: RunRecord, path: str | None) -> dict[str, DataConfig]:
    """Open the run's data sets as it read them, by name. `path` is where its only one now is."""
    stored_sets = data_sets(overlay(DataConfig(), run.config["data"], "data")).values()
    if path is not None and len(run.data) > 1:
        raise ConfigError(f"--data names one data set, and {run.folder} has {len(run.data)}.")
    opener = Sources()
    alone = World()
    sources: dict[str, DataConfig] = {}
    for (name, stored), data in zip(run.data.items(), stored_sets, strict=True):
        if stored.protocol.get("join") is not None:
            raise ConfigError(
                f"The run in {run.folder} joined all rows into one text, so they have no scores of "
                "their own. Score them with protocol=default."
            )
        if path is not None:
            data = replace(data, path=path, text=None)
        elif data.path and (is_pipe(data.path) or is_unnamed(data.path)):
            raise DataError(f"The run read {data.source}. Name the same data with --data.")
        try:
            opened = opener.open(data, alone)
        except DataError as error:
            if path is not None:
                raise
            advice = "Run select in the working directory in which you scored"
            if len(run.data) == 1:
                advice += ", or name the data with --data"
            raise DataError(f"{error}\n{advice}.") from error
        sources[name] = opener.pin(opened, alone, stored.revision)
        _copier(sources[name]).check()
    return sources


def refuse_existing(output: Path) -> None:
    for path in (output, image_note(output)):
        if os.path.lexists(path):
            raise ConfigError(f"{path} exists. Move it, or choose another --output.")


def refuse_among_the_data(output: Path, sources: Mapping[str, DataConfig]) -> None:
    """Refuse an output that a source's folder or glob would take for more of its records."""
    for data in sources.values():
        if _would_change(data, output):
            raise ConfigError(
                f"--output: {output} would be one of the files of {data.source}, and be read as "
                "data next time. Choose a place outside that data."
            )


def _would_change(data: DataConfig, output: Path) -> bool:
    """Say whether a file at `output`, which does not exist, would change what `data` reads."""
    if needs_datasets(data):  # The library chooses among a local folder's files by its own rules.
        folder = Path(hub_id(data))
        return folder.is_dir() and output.resolve().is_relative_to(folder.resolve())
    before = data_files(data)
    # Globs, links and formats all have a say, so the files are listed with an empty one in place.
    with _placeholder(output):
        try:
            return data_files(data) != before
        except DataError:  # The folder would mix kinds of files.
            return True


@contextmanager
def _placeholder(path: Path) -> Iterator[None]:
    """Keep an empty file at `path` for the length of the block, with the folders that it needs."""
    new_folders = [folder for folder in path.parents if not folder.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(exist_ok=False)
    try:
        yield
    finally:
        path.unlink()
        for folder in new_folders:
            with suppress(OSError):  # Another select may be writing there.
                folder.rmdir()


def copy_records(
    run: RunRecord, sources: Mapping[str, DataConfig], mask: Bools, output: Path, progress: Progress
) -> set[Path]:
    """Write the records in `mask` [N], and return the folders that their image paths start from.

    The rows are hashed as they are copied, so the file appears only if it has the scored ones.
    """
    image_folders: set[Path] = set()
    keep = run.kept_columns
    start = 0
    last_written = None
    with atomic_write(output, "wb") as file:
        for name, data in sources.items():
            end = start + run.totals[name]["records"]
            copying = _Copying(data, keep, mask[start:end], file, progress, last_written)
            scan = scan_rows(data, copying.rows())
            if scan.fingerprint.startswith(f"{run.data[name].fingerprint}-"):
                raise DataError(
                    f"The run in {run.folder} does not show that it scored the images which "
                    f"{data.source} has now, so nothing was written. Score the data again."
                )
            if scan.fingerprint != run.data[name].fingerprint:
                raise DataError(
                    f"{data.source} has changed since the run in {run.folder} scored it, so "
                    "nothing was written. Put it back as it was, or score it again."
                )
            if scan.absent_images is None:  # The hash covers image files.
                image_folders.update(folder.resolve() for folder in copying.folders)
            start = end
            last_written = copying.last_written
        refuse_existing(output)  # Copying may have taken hours.
        write_image_note(output, image_folders)
    return image_folders


@dataclass
class _Copying:
    """A pass over one data set, which writes the records in `mask` on its way."""

    data: DataConfig
    keep: list[str]  # the run's `output.keep`, whose columns it read too
    mask: Bools
    file: IO[bytes]
    progress: Progress
    last_written: Row | None  # At first, it is that of an earlier data set.
    folders: set[Path] = field(default_factory=set)  # of the records that were written

    def rows(self) -> Iterator[Row]:
        copier = _copier(self.data)
        scored_rows = read_rows(self.data, self.keep)
        for row, text in read_originals(self.data):
            is_picked = row.index < len(self.mask) and self.mask[row.index]
            if row.error is not None and text is None:
                # The fault may lie in a Parquet column that the run left unread.
                as_scored = next((other for other in scored_rows if other.index == row.index), row)
                if is_picked and as_scored.error is None:
                    raise DataError(
                        f"{row.place} cannot be copied with all its columns: {row.error}."
                    )
                row = as_scored
            if is_picked:
                self.file.write(copier.line(row, text, self.last_written) + b"\n")
                self.last_written = row
                self.folders.add(row.folder or Path.cwd())
            if (row.index + 1) % 1000 == 0:
                self.progress.advance({"records": 1000})
            yield row


def _copier(data: DataConfig) -> Copier:
    return Copier(data, "select", _BINARY_ADVICE)

"""Build the training data's token files and their index, on all ranks and cores.

The rows are divided into portions, which do not depend on the number of ranks. The ranks take them
in turn, and each hands its own to forked workers. A worker tokenises a portion into one file,
unless that is there already, and returns its audit and its piece of the index. Rank 0 appends the
pieces in order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from seqtool.audit.rules import RuleSet
from seqtool.audit.tally import Tally
from seqtool.audit.view import Member
from seqtool.config import Config
from seqtool.data.loader import Loader
from seqtool.data.token_files import TokenFile, pack, write_token_file
from seqtool.data.token_store import TokenStore
from seqtool.data.tokenize.joined_text import Piece
from seqtool.errors import DataError
from seqtool.prepare.inputs import DataSet
from seqtool.report.progress import reading
from seqtool.runtime.files import discard
from seqtool.runtime.forks import count_workers, in_forks
from seqtool.runtime.stop import StopFlag, deferred_stops
from seqtool.runtime.world import World
from seqtool.training.columns import has_users_columns
from seqtool.training.dataset_builder import (
    DatasetBuilder,
    Faults,
    SetAudit,
    SetTally,
    refuse_empty,
    refuse_faults,
)
from seqtool.training.examples import TrainingSet
from seqtool.training.index import Index, IndexBuilder, IndexWriter, index_windows, open_index
from seqtool.training.objectives import BuiltIn, Objective
from seqtool.types import EncodedRecord, Progress, Row

if TYPE_CHECKING:
    from seqtool.data.tokenize.encoder import Encoder

# A portion is a few seconds' work. Every rank maps every file, so they must not be too many.
_BLOCKS_PER_PORTION = 16
_PORTION_BYTES = 2**23
_SMALL_SET_BYTES = 2**21  # It is done too soon for a time left, or for a pass of its own.

Portion = list[list[Row]]  # blocks of rows


class Rehearsal(Protocol):
    """A rehearsal is collate-check's view of a build, on rank 0."""

    @property
    def tallies(self) -> dict[str, Tally]:
        """The tally of each data set."""

    def note_unused(self, members: list[Member]) -> None:
        """Take examples of one data set that have targets, and that training leaves out."""


@dataclass
class _Done:
    """Done is what a worker has made of one portion."""

    size: int  # of its rows
    records: int
    was_stored: bool = False
    has_images: bool = False
    has_pieces: bool = False  # of a joined text
    # These are left unset by a pass that only tokenises.
    file: str = ""
    num_tokens: int = 0
    index: Index | None = None
    tally: Tally | None = None  # None if the set's own tally has counted it
    faults: Faults = field(default_factory=Faults)


class IndexBuild:
    """A build writes one index into a folder. Every rank has one, and rank 0 does the writing."""

    def __init__(
        self,
        config: Config,
        objective: Objective,
        store: TokenStore,
        folder: Path,
        world: World,
        rehearsal: Rehearsal | None,
    ) -> None:
        self._config = config
        self._objective = objective
        self._store = store
        self._folder = folder
        self._world = world
        self._rehearsal = rehearsal
        self._rules = RuleSet(config.check)
        self._workers = count_workers(world)
        self._stop = StopFlag()
        self._writer: IndexWriter
        self._files: list[str] = []
        self._num_tokens = 0  # in those files, and so the address of the next
        self._has_images = False
        self._audits: dict[str, SetAudit] = {}

    def run(self, data_sets: Sequence[DataSet], loaders: Sequence[Loader]) -> dict[str, Any]:
        """Write the index's arrays. Rank 0 gets the content of its record."""
        world = self._world
        world.on_main(self._begin)
        # A stop signal ends the build between two portions, and those that are done stay.
        with deferred_stops(impatient=world.size == 1) as self._stop:
            for number, loader in enumerate(loaders):
                size = world.from_main(data_sets[number].rows.size) or 0
                self._add_set(number, loader, size)
            content: dict[str, Any] = {}
            world.on_main(lambda: content.update(self._finish(loaders)))
            self._stop.raise_if_stopped(world)
        return content

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._store.unwritable(error) from error

    def _begin(self) -> None:
        with self._writing():
            discard(self._folder)  # A killed job may have left it.
            self._folder.mkdir(parents=True)
            self._writer = IndexWriter(self._folder, self._objective)

    # One data set

    def _add_set(self, number: int, loader: Loader, size: int) -> None:
        world = self._world
        tally = Tally(loader.name)
        if self._rehearsal is not None and world.is_main:
            tally = self._rehearsal.tallies[loader.name]
        state = _SetState(loader, SetTally(tally, self._folder, self._rehearsal is not None))
        if world.is_main:
            state.first_item = self._writer.num_items
            state.first_address = self._num_tokens
        title = loader.name if self._rehearsal else f"checking {loader.name}"
        take = partial(self._take, state)
        if not self._needs_records_in_order():
            work = partial(self._index_portion, number, loader, None)
            self._in_rounds(loader, work, take, world, title, size)
        else:
            if size > _SMALL_SET_BYTES:
                work = partial(self._tokenise_portion, loader)
                self._in_rounds(loader, work, None, world, f"tokenising {loader.name}", size)
            builder = DatasetBuilder(self._objective, self._config.objective, self._rules, tally)
            work = partial(self._index_portion, number, loader, builder)
            world.on_each(partial(self._in_order, loader, work, take, title, size))
        world.on_main(partial(self._finish_set, state))

    def _needs_records_in_order(self) -> bool:
        """Say whether a record's fate or its columns may depend on the records before it."""
        if self._rehearsal is not None or self._rules.severity("duplicate") == "error":
            return True
        if isinstance(self._objective, BuiltIn):
            return self._objective.compares_records
        return has_users_columns(self._objective)

    def _in_order(
        self,
        loader: Loader,
        work: Callable[[Portion], _Done],
        take: Callable[[_Done], None],
        title: str,
        size: int,
    ) -> None:
        """Index a data set on rank 0 alone, without workers."""
        if self._world.is_main:
            self._in_rounds(loader, work, take, World(), title, size, workers=1)
        elif has_users_columns(self._objective) and self._rehearsal is None:
            # The objective's loss, which every rank computes, may use what its `columns` has seen.
            for portion in _portions(loader):
                work(portion)

    def _in_rounds(
        self,
        loader: Loader,
        work: Callable[[Portion], _Done],
        take: Callable[[_Done], None] | None,
        world: World,
        title: str,
        size: int,
        workers: int | None = None,
    ) -> None:
        """Do `work` on each portion. In a round, every rank hands rank 0 one result to `take`."""
        own_portions = islice(_portions(loader), world.rank, None, world.size)
        with (
            closing(in_forks(work, own_portions, workers or self._workers)) as results,
            reading(world, title) as progress,
        ):
            meter = _Meter(progress, size)
            while True:
                finished: list[_Done] = []
                world.on_each(partial(finished.extend, islice(results, 1)))
                by_rank = world.to_main(finished)
                if not world.on_main(partial(_take_round, by_rank, take, meter)):
                    return
                self._stop.raise_if_stopped(world)

    # A worker's part

    def _tokenise_portion(self, loader: Loader, portion: Portion) -> _Done:
        done = _describe(loader, portion)
        if not done.has_images:  # Those are encoded again by the pass that indexes them.
            for _ in self._records(loader, portion, done, reads_stored=False):
                pass
        return done

    def _index_portion(
        self, number: int, loader: Loader, builder: DatasetBuilder | None, portion: Portion
    ) -> _Done:
        """Audit and index a portion. `builder` has seen all those before it, if it is given."""
        done = _describe(loader, portion)
        settings = self._config.objective
        if builder is None:
            done.tally = Tally(loader.name)
            builder = DatasetBuilder(self._objective, settings, self._rules, done.tally)
        index = IndexBuilder(self._objective, number, settings.reference_scores is not None)
        for records in self._records(loader, portion, done):
            unused = builder.add(loader.validated(records), index, done.faults)
            if self._rehearsal is not None:
                self._rehearsal.note_unused(unused)
        done.index = index.finish()
        done.num_tokens = index.num_tokens
        return done

    def _records(
        self, loader: Loader, portion: Portion, done: _Done, reads_stored: bool = True
    ) -> Iterator[list[EncodedRecord]]:
        """Yield each block's records, from the portion's token file or else for it."""
        assert loader.stored is not None
        stem = loader.stored.stem(portion)
        # Image files may change while the rows that name them stay the same.
        file = None if done.has_images else TokenFile.find(stem)
        if file is not None:
            done.was_stored = True
            path = file.path
            if reads_stored:
                for number, rows in enumerate(portion):
                    yield file.records(number, rows)
        else:
            blocks = []
            for rows in portion:
                records = loader.encoder.encode(rows)
                blocks.append(pack(records))
                yield records
            with self._writing():
                path = write_token_file(stem, blocks)
        done.file = path.relative_to(self._store.files).as_posix()

    # Rank 0's part

    def _take(self, state: _SetState, done: _Done) -> None:
        assert done.index is not None
        state.faults.add(done.faults)
        if self._rehearsal is None:
            has_items = bool(len(done.index.items)) or self._writer.num_items > state.first_item
            refuse_faults(state.faults, state.loader, self._objective, has_items or state.is_joined)
        with self._writing():
            state.tally.take(done.tally, done.has_pieces)
            if done.has_pieces:
                self._take_pieces(state, done.index, done.faults)
            else:
                self._writer.append(done.index, self._num_tokens)
        self._files.append(done.file)
        self._num_tokens += done.num_tokens
        self._has_images |= done.has_images

    def _take_pieces(self, state: _SetState, index: Index, faults: Faults) -> None:
        """Note a joined text's pieces. Its windows are laid out once its length is known."""
        state.is_joined = True
        state.is_broken |= faults.skips_a_piece
        state.targets += index.num_targets
        state.stop_ids |= index.stop_ids
        if len(index.items):
            state.item = index.items[0].copy()

    def _finish_set(self, state: _SetState) -> None:
        with self._writing():
            if state.is_joined:
                state.tally.count_pieces_as_one()
                if state.item is not None and not state.is_broken:
                    self._add_windows(state)
            findings, weights = state.tally.finish(self._rules)
        items = self._writer.num_items - state.first_item
        faults = state.faults
        skipped = list(dict.fromkeys(faults.skipped))  # A joined text's pieces have one row.
        audit = SetAudit(findings, weights, items, skipped, faults.errors, faults.stop)
        self._audits[state.loader.name] = audit
        if self._rehearsal is None:
            refuse_empty(audit, state.loader)

    def _add_windows(self, state: _SetState) -> None:
        encoder = cast("Encoder", state.loader.encoder)
        length = self._num_tokens - state.first_address
        windows = encoder.joined_windows(length)
        # Only the text's first tokens are no targets.
        for piece in index_windows(windows, encoder.reopening, length - state.targets, state.item):
            piece.stop_ids = state.stop_ids
            state.tally.note_windows(piece.examples["length"], piece.num_targets)
            self._writer.append(piece, state.first_address)

    def _finish(self, loaders: Sequence[Loader]) -> dict[str, Any]:
        """Let the objective complete its columns, and hash the whole."""
        objective = self._objective
        with self._writing():
            description = self._writer.finish()
            index = open_index(self._folder, description, writable_columns=True)
            try:
                tokens = [TokenFile(self._store.files / name).tokens() for name in self._files]
            except FileNotFoundError as error:  # Other ranks have written some of them.
                raise self._store.unreadable() from error
        data = TrainingSet(loaders, self._config.objective, objective, index, tokens)
        counts: dict[str, int] = {}
        warning = refusal = ""
        if len(data) and isinstance(objective, BuiltIn):
            try:
                counts, warning = objective.complete(data)
            except DataError as error:
                refusal = str(error)
        return {
            "fingerprint": data.fingerprint(),
            "index": description,
            "token_files": self._files,
            "has_images": self._has_images,
            "audits": {name: asdict(audit) for name, audit in self._audits.items()},
            "counts": counts,
            "warning": warning,
            "refusal": refusal,
        }


@dataclass
class _SetState:
    """The state holds what rank 0 has taken so far of one data set."""

    loader: Loader
    tally: SetTally
    faults: Faults = field(default_factory=Faults)
    first_item: int = 0
    first_address: int = 0
    # These describe a joined text, if it has come in pieces.
    is_joined: bool = False
    is_broken: bool = False  # A piece is left out, and with it the whole text.
    targets: int = 0
    stop_ids: set[int] = field(default_factory=set)
    item: Any = None  # one of its pieces' items, which has its set and its row


@dataclass
class _Meter:
    """The meter turns finished portions into the share of a data set that is done."""

    progress: Progress
    size: int
    done: int = 0

    def advance(self, done: _Done) -> None:
        self.done += done.size
        figures: dict[str, Any] = {"records": done.records, "saved": done.was_stored}
        if self.size > _SMALL_SET_BYTES:
            figures["share"] = min(self.done / self.size, 1.0)
        self.progress.advance(figures)


def _take_round(
    by_rank: list[list[_Done]], take: Callable[[_Done], None] | None, meter: _Meter
) -> bool:
    """Take the ranks' results in the order of their portions, and say whether there were any."""
    for finished in by_rank:
        for done in finished:
            if take is not None:
                take(done)
            meter.advance(done)
    return any(by_rank)


def _portions(loader: Loader) -> Iterator[Portion]:
    portion: Portion = []
    size = 0
    for rows in loader.encoder.blocks(loader.rows()):
        portion.append(rows)
        size += sum(row.size for row in rows)
        if len(portion) == _BLOCKS_PER_PORTION or size >= _PORTION_BYTES:
            yield portion
            portion = []
            size = 0
    if portion:
        yield portion


def _describe(loader: Loader, portion: Portion) -> _Done:
    done = _Done(size=0, records=0)
    for rows in portion:
        for row in rows:
            done.size += row.size
            if isinstance(row, Piece):
                done.has_pieces = True
            else:
                done.records += 1
                done.has_images = done.has_images or loader.encoder.has_images(row)
    return done

"""The context of a command that runs the model, from the folder's lock to the result.

A command opens a Run, asks it for a stored result, and otherwise loads a model, works inside
`scoring`, and finishes. Every rank takes every step. torch is imported once the folder is locked.
"""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from seqtool.commands.checks import Sets, check_inputs_survive
from seqtool.commands.early_refusal import refuse_early
from seqtool.commands.placement import Placement
from seqtool.commands.provenance import file_settings, input_provenance, work_settings
from seqtool.commands.sweep_job import current_job
from seqtool.config import Config, DataConfig, ModelConfig
from seqtool.config.fields import Command, changed_keys
from seqtool.data.loader import Loader
from seqtool.data.readers import CheckedRows, read_rows
from seqtool.data.tokenize.vocabulary import load_vocabulary, tokenizer_fingerprint
from seqtool.errors import ConfigError
from seqtool.report.console import print_opening, say
from seqtool.report.console.progress import NotesOnly, ScoringProgress
from seqtool.report.trackers import track_evaluation
from seqtool.runtime.files import checksums, file_checksum, read_json, write_json
from seqtool.runtime.folder import RunFolder
from seqtool.runtime.journal import Journal, discard_journal
from seqtool.runtime.lock import lock_run_dir
from seqtool.runtime.stop import deferred_stops
from seqtool.runtime.training_place import TrainingPlace, training_place
from seqtool.runtime.world import World
from seqtool.tasks.encoder import OpenTask
from seqtool.training.objective_config import load_objective
from seqtool.types import Bools, Progress, Purpose, TokenizerInfo

if TYPE_CHECKING:
    from seqtool.engine.engine import Engine
    from seqtool.scoring.pipeline import Pipeline
    from seqtool.scoring.runner import Runner


class Run:
    """One command's device, tokenizer, data sets, folder and provenance."""

    @classmethod
    @contextmanager
    def open(
        cls,
        config: Config,
        world: World,
        folder: RunFolder,
        sets: Sets,
        valid: Sets | None = None,
        tasks: Sequence[OpenTask] = (),
    ) -> Iterator[Run]:
        """`valid` are train's validation sets. `tasks` validate too, or are all of the work."""
        inputs = [*sets.values(), *(valid or {}).values()]
        for task in (each.reader.task for each in tasks):
            inputs += filter(None, (task.data, task.shot_data))
        check_inputs_survive(config, inputs, folder.outputs())
        with lock_run_dir(folder.path, world):
            world.on_main(lambda: refuse_early(config, folder, sets, tasks))
            yield cls(config, world, folder, sets, valid or {}, tasks)

    def __init__(
        self,
        config: Config,
        world: World,
        folder: RunFolder,
        sets: Sets,
        valid: Sets,
        tasks: Sequence[OpenTask],
    ) -> None:
        self.config, self.world, self.folder, self._sets = config, world, folder, sets
        self.placement = Placement(config, world, folder.command)
        purpose: Purpose = "eval"
        if folder.command == Command.SCORE_LOGPROBS:
            purpose = "score"
        elif folder.command == Command.TRAIN:
            purpose = "train"
        with world.at_own_pace():
            self.vocabulary = _shared_vocabulary(config, purpose)
        self.task_loaders = [self._task_loader(task) for task in tasks]
        self.loaders = [self.loader(data, purpose) for data in sets.values()] or self.task_loaders
        self.valid_loaders = [self.loader(data, "eval") for data in valid.values()]
        self.provenance: dict[str, Any] = {}  # from `stored_result` on
        self.stored: dict[str, Any] | None = None  # the record that an earlier attempt left
        self.place: TrainingPlace | None = None  # the model's, also from `stored_result` on
        self.resumes = False
        self._work: dict[str, Any] = {}

    def loader(self, data: DataConfig, purpose: Purpose) -> Loader:
        from seqtool.data.tokenize.encoder import Encoder

        config = self.config
        offsets = purpose == "score" and config.score.offsets
        if offsets and self.vocabulary.tokenizer is None:
            raise ConfigError("score.offsets needs a tokenizer. Name one with model.tokenizer.")
        chosen_only, reads, protocol = False, [], config.protocol
        if self.folder.command == Command.TRAIN:
            objective = load_objective(config.objective)
            chosen_only, reads = objective.chosen_only and purpose == "train", [*objective.reads]
            # Only validation has groups, and its rows must stay apart for them.
            if any(data is own for own in self._sets.values()):
                data = replace(data, group_by=None)
            elif data.group_by is not None:
                protocol = replace(protocol, join=None)
        settings = data, protocol, purpose, offsets, chosen_only
        encoder = Encoder(self.vocabulary, *settings, also_read=reads)
        rows = CheckedRows(partial(read_rows, data, [*config.output.keep, *reads]), data)
        loader = Loader(data, rows, encoder, config.collator, config.parallel.sp_degree)
        return current_job().sharing(loader, self.vocabulary, *settings, reads)

    def _task_loader(self, task: OpenTask) -> Loader:
        loader = task.loader(self.vocabulary, self.config)
        return current_job().sharing(loader, self.vocabulary, task.reader.task)

    def opening(self) -> dict[str, str]:
        """What runs, for people."""
        config, window = self.config, self.loaders[0].encoder.settings().get("protocol.window")
        ranks = f", {self.world.size} ranks" if self.world.size > 1 else ""
        reference = f"{_named(config.reference)} in {self.placement.reference_precision.name}"
        lines = {
            "model": _named(config.model),
            "reference": reference if config.reference.path else "",
            "precision": f"{self.placement.precision.name} on {self.placement.device.type}{ranks}",
            "window": f"{window:,} (protocol {config.protocol.name})" if window else "",
            "data": ", ".join(loader.name for loader in self.loaders) if window else "",
            "validation": ", ".join(loader.name for loader in self.valid_loaders),
            "tasks": ", ".join(loader.name for loader in self.task_loaders),
        }
        return {label: text for label, text in lines.items() if text}

    def stored_result(
        self,
        work: dict[str, Any] | None = None,
        files: dict[str, Any] | None = None,
        opening: dict[str, str] | None = None,
    ) -> dict[str, Any] | None:
        """The record of this same run, if it has finished. A different run is refused.

        `work` and `files` are settings that the command resolves itself, beside the declared ones.
        """
        config, world, folder = self.config, self.world, self.folder
        if world.is_main:
            print_opening(opening or self.opening())
        inputs = world.on_main(lambda: input_provenance(config, self.vocabulary, self.loaders))
        for loader in self.loaders:  # so that every rank is held to the rows that were hashed
            cast(CheckedRows, loader.rows).share(world)
        self.place = world.on_main(lambda: training_place(config.model))
        inputs["model"]["training"] = self.place and asdict(self.place)
        if inputs["reference"]:
            inputs["reference"]["precision"] = self.placement.reference_precision.name
        self.provenance |= inputs | self.placement.provenance()
        self._work = work_settings(config, folder.command, self.loaders, self.provenance)
        self._work |= work or {}
        files = file_settings(config, folder.command, self.loaders) | (files or {})
        self.provenance["settings"] = self._work | files

        self.resumes, self.stored = world.on_main(lambda: self._earlier_attempt(files))
        self.provenance["checksums"] = (
            (self.stored or {}).get("provenance", {}).get("checksums", {})
        )
        return self.stored if self.stored and world.on_main(self._has_finished) else None

    def _earlier_attempt(self, files: dict[str, Any]) -> tuple[bool, dict[str, Any] | None]:
        resumes, record = self.folder.resumes(self._work, files), self.folder.record
        return resumes, read_json(record) if resumes and record.exists() else None

    def _has_finished(self) -> bool:
        assert self.stored is not None
        before, now = self.stored["provenance"]["settings"], self.provenance["settings"]
        if changed_keys(before, now) or not self.folder.is_finished(self.stored):
            return False
        intact = [self.is_intact(file) for file in self.folder.results()]
        if all(intact) and self.folder.others_are_whole():
            say("This run had finished. Its stored result follows.")
            if self.began_in_first_release:
                say(
                    "The first release made it, which misread some records, such as those with "
                    "turn weights, labels or packed documents. For today's result, choose another "
                    "output.dir, or add output.overwrite=true.",
                    "yellow",
                )
            return True
        return False

    @property
    def began_in_first_release(self) -> bool:
        return self.stored is not None and "checksums" not in self.stored["provenance"]

    def is_intact(self, file: Path) -> bool:
        """On rank 0: whether a file is as this run stored it, if its checksum is known."""
        stored = self.provenance["checksums"].get(file.relative_to(self.folder.path).as_posix())
        if stored is None or stored == file_checksum(file):
            return True
        self.folder.check_replaceable(file)
        # It may be the user's own edit.
        aside = shutil.copyfile(file, self.folder.path / f"{file.name}.damaged")
        say(
            f"{file} is damaged or was changed, so it is computed again. A copy is in {aside}.",
            "yellow",
        )
        return False

    def note_checksums(self, files: Iterable[Path]) -> None:
        """On rank 0, for the next record."""
        self.provenance["checksums"] |= checksums(self.folder.path, files)

    def load_runner(self, token_sets: Bools | None = None) -> Runner:
        """The model beside any reference, as the `score` settings of this command ask.

        `token_sets` [2, V] are those whose probability word surprisal needs.
        """
        import torch

        from seqtool.drafts.writer import DraftFeatures, draft_layers
        from seqtool.engine.head import Request
        from seqtool.scoring.runner import Runner

        score, engine, reference, drafts = (
            self.config.score,
            self.placement.load_engine(),
            None,
            None,
        )
        if self.config.reference.path:
            engine.pair_with(reference := self.placement.load_engine(reference=True))
        request = Request(score.temperature)
        if self.folder.command == Command.SCORE_LOGPROBS:
            sets = (
                None
                if token_sets is None
                else torch.from_numpy(token_sets).to(self.placement.device)
            )
            request = Request(score.temperature, score.top_k, score.entropy, sets)
            if score.hidden_states:
                layers = draft_layers(score.layers, len(engine.backbone.model_info.layers))
                writes = self.world.rank % engine.sp_degree == 0
                drafts = DraftFeatures(
                    self.folder.path / "features", layers, writes, len(self.loaders) > 1
                )
        self.begin(engine, reference)
        return Runner(engine, request, reference, drafts)

    def begin(self, engine: Engine | None, reference: Engine | None = None) -> None:
        """Call this once a model has loaded: only then may an old run's files go."""
        for whose, loaded in (("the model", engine), ("the reference", reference)):
            for name, why in loaded.switched_off.items() if loaded and self.world.is_main else ():
                say(f"The fast path {name} is off for {whose}: {why}.", "yellow")
        if not self.resumes:
            self.world.on_main(self.folder.clear)
        self.resumes = True

    @contextmanager
    def scoring(self, runner: Runner, label: str | None = "{}") -> Iterator[Pipeline]:
        """A pipeline that saves its scores as it goes, and stops on a signal only once it has.

        `label` heads its progress line, with {} for the data set. None shows and saves nothing.
        """
        from seqtool.scoring.pipeline import Pipeline

        world, path = self.world, self.folder.journal

        def watch(loader: Loader) -> Progress:
            shown = label is not None and world.is_main
            return ScoringProgress(str(label).format(loader.name), loader) if shown else NotesOnly()

        with ExitStack() as stack:
            journal = None
            if label is not None:
                opened = world.held_by_main(lambda: closing(Journal(path, self._work)), None)
                journal = stack.enter_context(opened)
            stop = stack.enter_context(deferred_stops(impatient=world.size == 1))
            yield Pipeline(runner, world, stop, journal, watch)
            if journal is not None:
                journal.close()
                discard_journal(path)
            # A signal after the last batch lets the files be written, but must still end a sweep.
            stop.raise_if_stopped(world)

    def write_record(self, engine: Engine, content: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Store and return what `content` makes on rank 0, with the provenance and the config."""
        from seqtool.engine.hub_kernels import loaded_kernels

        engine.pool_paths()
        self.provenance |= {"fast_paths": engine.paths_taken, "switched_off": engine.switched_off}
        self.provenance["hub_kernels"] = loaded_kernels()
        self.provenance["cpu_kernels"] = engine.cpu_kernels()

        def write() -> dict[str, Any]:
            record = content()
            if self.folder.is_finished(record):
                self.note_checksums(self.folder.results())
            record |= {"provenance": self.provenance, "config": asdict(self.config)}
            write_json(self.folder.record, record)
            return record

        return self.world.on_main(write)

    def track(self, results: dict[str, Any]) -> None:
        """On rank 0: send an evaluation's results to the trackers."""
        curve = current_job().curve
        with self.world.busy():  # a tracker may upload for long
            if curve is None or not curve.later:
                track_evaluation(self.config, self.folder.path, results, self.place, curve)


def _named(model: ModelConfig) -> str:
    return f"{model.path} with {model.adapter}" if model.adapter else str(model.path)


def _shared_vocabulary(config: Config, purpose: Purpose) -> TokenizerInfo:
    """The model's, with no more context than the reference has."""
    vocabulary = load_vocabulary(config.model)
    contexts = [vocabulary.context]
    if config.reference.path:
        other = load_vocabulary(config.reference)
        prints = {tokenizer_fingerprint(each) for each in (vocabulary, other)} - {None}
        if other.size != vocabulary.size or len(prints) > 1:
            advice = "" if purpose == "train" else " Run eval-ppl on each, then `seqtool compare`."
            raise ConfigError(
                f"The reference {config.reference.path} has another vocabulary than "
                f"{config.model.path}, so it cannot score the same tokens.{advice}"
            )
        contexts.append(other.context)
    context = min(filter(None, contexts), default=None)
    if context and purpose == "score" and config.score.hidden_states:
        context -= 1  # the last token is fed too
    return replace(vocabulary, context=context)

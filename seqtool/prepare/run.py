"""The context of a command that runs the model, from the folder's lock to the result.

A command opens a Run, asks it for a stored result, and otherwise loads a model, works inside
`scoring`, and finishes. Every rank takes every step. torch is imported once the folder is locked.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from seqtool.config import Config, DataConfig, ModelConfig
from seqtool.config.fields import Command, changed_keys
from seqtool.data.loader import Loader
from seqtool.data.readers import CheckedRows, read_rows
from seqtool.data.tokenize.settings import within_trained_window
from seqtool.errors import ConfigError
from seqtool.messages import say, warn
from seqtool.models.source import named_adapter
from seqtool.models.training_place import TrainingPlace, training_place
from seqtool.prepare.checks import Sets, check_inputs_survive
from seqtool.prepare.early_refusal import refuse_early
from seqtool.prepare.old_placement import Placement
from seqtool.prepare.old_provenance import file_settings, input_provenance, work_settings
from seqtool.prepare.shared_vocabulary import load_vocabularies
from seqtool.prepare.sweep_job import current_job
from seqtool.report.console import print_opening
from seqtool.report.console.progress import ScoringProgress
from seqtool.report.trackers import track_evaluation
from seqtool.runs.folder import RunFolder
from seqtool.runs.journal import Journal, discard_journal
from seqtool.runs.lock import lock_run_dir
from seqtool.runs.migration import migrate_settings, setting_name
from seqtool.runs.outputs import copy_aside
from seqtool.runtime.files import checksums, file_checksum, read_json, write_json
from seqtool.runtime.stop import deferred_stops
from seqtool.runtime.world import World
from seqtool.tasks.encoder import OpenTask
from seqtool.training.objective_config import load_objective
from seqtool.types import Bools, Progress, Purpose

if TYPE_CHECKING:
    from seqtool.engine.engine import Engine
    from seqtool.scoring.pipeline import Pipeline
    from seqtool.scoring.runner import Runner

# A saved score is checked against its tokens. These settings change it while the tokens stay.
BEYOND_THE_TOKENS = ("precision", "reference.precision", "output.unit=word")
# Stored settings that a user does not know by their keys.
_IN_WORDS = {
    "output.unit=word": "rule for words",
    "start_token": "rule for BOS",
    "tokenizer_adds_bos": "rule for BOS",
}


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
            self.vocabularies = load_vocabularies(config, purpose)
        self.vocabulary = self.vocabularies.shared
        self.task_loaders = [self._task_loader(task) for task in tasks]
        self.loaders = [self.loader(data, purpose) for data in sets.values()] or self.task_loaders
        self.valid_loaders = [self.loader(data, "eval") for data in valid.values()]
        self.provenance: dict[str, Any] = {}  # from `identify` on
        self.stored: dict[str, Any] | None = None  # the record that an earlier attempt left
        self.place: TrainingPlace | None = None  # the model's, also from `identify` on
        self.resumes = False
        # The stored run's settings that a corrected default has changed since.
        self.corrected: list[str] = []
        self._supersedes = self._has_begun = False
        self._work: dict[str, Any] = {}

    def loader(self, data: DataConfig, purpose: Purpose) -> Loader:
        from seqtool.data.tokenize.encoder import Encoder

        config = self.config
        offsets = purpose == "score" and config.score.offsets
        if offsets and self.vocabulary.tokenizer is None:
            raise ConfigError("score.offsets needs a tokenizer. Name one with model.tokenizer.")
        chosen_only, reads, protocol, vocabulary = False, [], config.protocol, self.vocabulary
        if self.folder.command == Command.TRAIN:
            objective = load_objective(config.objective)
            chosen_only, reads = objective.chosen_only and purpose == "train", [*objective.reads]
            # Only validation has groups, and its rows must stay apart for them.
            if any(data is own for own in self._sets.values()):
                data = replace(data, group_by=None)
            elif data.group_by is not None:
                protocol = replace(protocol, join=None)
            # Validation keeps text to the trained window, but cuts chats only as training does.
            protocol = within_trained_window(protocol, data, purpose, vocabulary)
            vocabulary = replace(vocabulary, trained_window=None)
        settings = data, protocol, purpose, offsets, chosen_only
        encoder = Encoder(vocabulary, *settings, also_read=reads)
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
        origin = f"protocol {config.protocol.name}"
        if config.protocol.window is None and window == self.vocabulary.trained_window:
            origin = f"as trained, {origin}"
        lines = {
            "model": _named(config.model),
            "reference": reference if config.reference.path else "",
            "precision": f"{self.placement.precision.name} on {self.placement.device.type}{ranks}",
            "window": f"{window:,} ({origin})" if window else "",
            "data": ", ".join(loader.name for loader in self.loaders) if window else "",
            "validation": ", ".join(loader.name for loader in self.valid_loaders),
            "tasks": ", ".join(loader.name for loader in self.task_loaders),
        }
        return {label: text for label, text in lines.items() if text}

    def identify(
        self,
        work: dict[str, Any] | None = None,
        files: dict[str, Any] | None = None,
        opening: dict[str, str] | None = None,
    ) -> None:
        """Hash the inputs, and read what an earlier attempt stored. A different run is refused.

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
        self.placement.follow_stored_run(folder, inputs)
        self.provenance |= inputs
        self._record_placement()
        self._work = work_settings(config, folder.command, self.loaders, self.provenance)
        self._work |= work or {}
        files = file_settings(config, folder.command, self.loaders) | (files or {})
        self.provenance["settings"] = self._work | files

        folder.left_to_seqtool = world.on_main(self._left_to_seqtool)
        self.resumes = world.on_main(lambda: folder.resumes(self._work, files))
        if self.resumes:
            self.stored, self.corrected = world.on_main(self._earlier_attempt)
        stored_provenance = (self.stored or {}).get("provenance", {})
        self.provenance["checksums"] = stored_provenance.get("checksums", {})

    def _record_placement(self) -> None:
        self.provenance |= self.placement.provenance()
        if self.provenance["reference"]:
            self.provenance["reference"]["precision"] = self.placement.reference_precision.name

    def _left_to_seqtool(self) -> list[str]:
        """The settings that the user has not given, and that an earlier release chose otherwise."""
        config, stored = asdict(self.config), self.folder.stored_config()

        def was_never_given(section: str, key: str) -> bool:
            return config[section][key] is None and stored.get(section, {}).get(key) is None

        keys = ["output.unit=word", *self.placement.corrections]
        if self.vocabulary.trained_window and was_never_given("protocol", "window"):
            keys.append("protocol.window")
        if self.vocabulary.trained_window and was_never_given("data", "max_length"):
            keys.append("data.max_length")
        if was_never_given("protocol", "stride"):  # It follows from the window and from BOS.
            keys.append("protocol.stride")
        # The tokenizer and the template in an adapter's folder were passed over.
        if named_adapter(self.config.model) and was_never_given("model", "tokenizer"):
            keys.append("model.tokenizer")
            if was_never_given("model", "chat_template"):
                keys.append("chat_template")
        # A reference's scores of outdated tokens must be made again before training can go on.
        had_scores = stored.get("objective", {}).get("reference_scores")
        if had_scores and self.config.objective.reference_scores:
            keys.append("objective.reference_scores")
        return keys

    def _earlier_attempt(self) -> tuple[dict[str, Any] | None, list[str]]:
        """Its record if it wrote one, and its settings that have been corrected since."""
        record = None
        if self.folder.record.exists():
            record = read_json(self.folder.record)
            settings = record["provenance"]["settings"]
        else:
            settings = self.folder.saved_settings() or {}
        return record, migrate_settings(settings, self._work, self.folder.left_to_seqtool)[1]

    def start_over(self) -> None:
        """Compute a finished run again. Its files are moved aside once the model has loaded."""
        if self.world.is_main:
            cause = "other tokens than today's code makes of this data"
            if self.corrected:
                # The stride only follows from one of the others.
                key = min(self.corrected, key=lambda key: setting_name(key) == "protocol.stride")
                cause = f"another {_in_words(key)} than it gets today"
            warn(f"The finished run in {self.folder.path} had {cause}. It is run again.")
        self.resumes, self.stored, self.corrected, self._supersedes = False, None, [], True
        self.provenance["checksums"] = {}

    def repeats_finished_run(self) -> bool:
        """Whether the stored run has finished, and was asked for no less than this one."""
        if self.stored is None:
            return False
        now = self.provenance["settings"]
        before = migrate_settings(
            self.stored["provenance"]["settings"], now, self.folder.left_to_seqtool
        )[0]
        if changed_keys(before, now):
            return False
        return self.world.on_main(partial(self.folder.is_finished, self.stored))

    def has_finished(self) -> bool:
        """As `repeats_finished_run`, and the stored files are whole."""
        return self.repeats_finished_run() and self.world.on_main(self._results_are_whole)

    def finished_record(self) -> dict[str, Any]:
        assert self.stored is not None
        if self.world.is_main:
            say("This run had finished. Its stored result follows.")
        return self.stored

    def _results_are_whole(self) -> bool:
        are_whole = True
        for file in self.folder.results():
            if not self.folder.may_be_edited(file):
                are_whole &= self.is_intact(file)
            elif not self._matches_checksum(file):
                warn(f"{file} has changed since it was written. To get it again, move it.")
        return are_whole and self.folder.others_are_whole()

    def _matches_checksum(self, file: Path) -> bool:
        """True also where no checksum is known, as in a run of the first release."""
        stored = self.provenance["checksums"].get(file.relative_to(self.folder.path).as_posix())
        return stored is None or stored == file_checksum(file)

    def is_intact(self, file: Path) -> bool:
        """On rank 0: whether a file is as this run stored it. If it is not, a copy is kept."""
        if self._matches_checksum(file):
            return True
        self.folder.check_replaceable(file)
        # It may be the user's own edit.
        aside = copy_aside(file, "damaged", self.folder.path)
        warn(f"{file} is damaged or was changed, so it is computed again. A copy is in {aside}.")
        return False

    def note_checksums(self, files: Iterable[Path]) -> None:
        """On rank 0, for the next record."""
        self.provenance["checksums"] |= checksums(self.folder.path, files)

    def load_reference(self) -> Engine:
        """The reference, without the rows that only pad its vocabulary or the model's."""
        reference = self.placement.load_engine(reference=True)
        reference.backbone.shared_ids = self.vocabularies.shared_ids
        return reference

    def load_runner(self, token_sets: Bools | None = None) -> Runner:
        """The model beside any reference, as the `score` settings of this command ask.

        `token_sets` [2, V] are those whose probability word surprisal needs.
        """
        import torch

        from seqtool.drafts.writer import DraftFeatures, draft_layers
        from seqtool.engine.head import Request
        from seqtool.scoring.runner import Runner

        score, engine = self.config.score, self.placement.load_engine()
        reference, drafts = None, None
        if self.config.reference.path:
            reference = self.load_reference()
            engine.pair_with(reference)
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
                warn(f"The fast path {name} is off for {whose}: {why}.")
        # Loading settles `auto`, so the precision and the device may have changed.
        self._work |= self.placement.settings()
        self.provenance["settings"] |= self.placement.settings()
        self._record_placement()
        if not self._has_begun:
            self.world.on_main(self._prepare_folder)
        self.resumes = self._has_begun = True

    def _prepare_folder(self) -> None:
        folder = self.folder
        if self._supersedes:
            warn(f"The earlier files are kept in {folder.supersede()}.")
        if not self.resumes:
            folder.clear()
            return
        folder.make_room()
        corrected = [_in_words(key) for key in self.corrected if key in BEYOND_THE_TOKENS]
        if corrected and folder.journal.exists():
            warn(f"The saved scores had another {corrected[0]}, and are computed again.")
            discard_journal(folder.journal)

    @contextmanager
    def scoring(self, runner: Runner, label: str | None = "{}") -> Iterator[Pipeline]:
        """A pipeline that saves its scores as it goes, and stops on a signal only once it has.

        `label` heads its progress line, with {} for the data set. None shows and saves nothing.
        """
        from seqtool.scoring.pipeline import Pipeline

        world, path = self.world, self.folder.journal

        def watch(loader: Loader) -> Progress:
            shown = label is not None and world.is_main
            return ScoringProgress(str(label).format(loader.name), loader) if shown else Progress()

        with ExitStack() as stack:
            journal = None
            if label is not None:
                settings = self._work | {"noise": self.placement.noise()}
                opened = world.held_by_main(lambda: closing(Journal(path, settings)), None)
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


def _in_words(key: str) -> str:
    return _IN_WORDS.get(setting_name(key), key)


def _named(model: ModelConfig) -> str:
    adapter = named_adapter(model)
    return f"{model.path} with {adapter}" if adapter else str(model.path)

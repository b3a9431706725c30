"""train's validation: eval-ppl's figures, eval-tasks', and the objective's own."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import xxhash

from seqtool.audit.rules import RuleSet
from seqtool.audit.tally import Tally
from seqtool.config import TrainConfig
from seqtool.data.loader import Loader
from seqtool.data.readers import fingerprint
from seqtool.errors import DataError, counted
from seqtool.figures import Figure, is_all_ties
from seqtool.messages import warn
from seqtool.metrics.change import TermsByFigure, document_terms, item_terms, paired_changes
from seqtool.metrics.steps import StepLog, ValidationHistory
from seqtool.metrics.validation import PREFIX, HeldOutResult, Validation
from seqtool.prepare.attempt import Attempt
from seqtool.prepare.inputs import DataSet
from seqtool.prepare.setup import Setup
from seqtool.report.train import warn_of_findings
from seqtool.runs.record import RunRecord
from seqtool.runs.record_lines import Line
from seqtool.runtime.world import World
from seqtool.tasks.evaluate import evaluate_tasks
from seqtool.training.dataset_builder import check_validation
from seqtool.training.held_out import HeldOut
from seqtool.training.loaders import Loaders, objective_loader
from seqtool.training.objectives import BuiltIn, Objective
from seqtool.training.reference_scores import ReferenceScores
from seqtool.training.stored_reference import first_missing_item
from seqtool.types import Purpose

if TYPE_CHECKING:
    from seqtool.scoring.pipeline import Pipeline
    from seqtool.training.trainer import Trainer


@dataclass(frozen=True)
class CheckedSet:
    """A checked set is what one reading of a validation set or task has shown."""

    findings: list[dict[str, Any]]
    fingerprint: str  # of its tokens
    # This hashes what decides a figure while the tokens stay, such as answers, rewards and groups.
    inputs: str
    has_pairs: bool


@dataclass(frozen=True)
class Validator:
    """The validator measures the model on the validation sets and tasks. Every rank has one."""

    setup: Setup
    loaders: Loaders
    checked: dict[str, CheckedSet]  # by the name of each set and task
    held_out: dict[str, HeldOut]  # the sets on which the objective's own figures are measured
    changed: list[str]  # The stored run had other data under these names, or none.
    history: ValidationHistory
    # On rank 0, this has step 0's figures by record. They are not stored: a run that resumes
    # validates its starting weights again.
    baseline: dict[str, TermsByFigure] = field(default_factory=dict)

    @property
    def is_on(self) -> bool:
        return bool(self.checked)

    @property
    def fingerprints(self) -> dict[str, str]:
        return {name: checked.fingerprint for name, checked in self.checked.items()}

    @property
    def pair_sets(self) -> list[str]:
        """The sets of pairs, whose `loss` is that of the chosen sides."""
        return [name for name, checked in self.checked.items() if checked.has_pairs]

    def lacks_end(self, last_step: int) -> bool:
        """Say whether the last step was logged before a set or task had its present data."""
        return any(self.history.since.get(name, 0) > last_step for name in self.checked)

    def describe(self) -> dict[str, Any]:
        """Return the sets and tasks as entries of train.json's "datasets"."""
        datasets = {}
        for name, checked in self.checked.items():
            datasets[PREFIX + name] = {
                "findings": checked.findings,
                "skipped_rows": [],
                "fingerprint": checked.fingerprint,
                "inputs": checked.inputs,
            }
        return datasets

    def measure(self, pipeline: Pipeline, trainer: Trainer) -> Validation:
        """Validate the model as it is now. Every rank calls this, and rank 0 gets the figures.

        Step 0 must be validated first, since later steps have their change from it.
        """
        if not self.is_on:
            return Validation()
        validation, terms = self._figures(pipeline, trainer)
        if trainer.state.step == 0:
            self.baseline.update(terms)
            return validation
        changes = {}
        with self.setup.world.busy():
            for name, result in validation.results.items():
                changes[name] = self._changes(name, result, terms.get(name, {}))
        return validation.with_changes(changes)

    def _changes(self, name: str, result: HeldOutResult, terms: TermsByFigure) -> dict[str, Any]:
        """Return the change from step 0 in each figure of one data set or task."""
        terms = dict(terms)
        from_chance: dict[str, Any] = {}
        if name in self.held_out and self.history.initial is not None:
            initial = self.history.initial.validation.sets[name]
            # Where every pair began tied, even guessing would seem a gain over step 0's "0%".
            for key, figure in self.held_out[name].data.objective.figures.items():
                if _is_tied(figure, key, initial):
                    terms.pop(key, None)
                    from_chance |= _change_from_chance(figure, key, result)
        return paired_changes(self.baseline.get(name, {}), terms) | from_chance

    def _figures(
        self, pipeline: Pipeline, trainer: Trainer
    ) -> tuple[Validation, dict[str, TermsByFigure]]:
        """Return the figures of each data set and task, and the same by record."""
        from seqtool.scoring.evaluate import evaluate

        config = self.setup.config
        world = self.setup.world
        loaders = self.loaders
        with _scratch_file() as documents, _scratch_file() as items:
            evaluation = evaluate(
                pipeline, loaders.validation, config.interval, config.seed, documents
            )
            task_totals = evaluate_tasks(pipeline, loaders.tasks, items)
            with world.at_own_pace():
                terms = document_terms(_lines_of(documents)) | item_terms(_lines_of(items))
        of_objective = {}
        for name, held_out in self.held_out.items():
            of_objective[name], by_figure = held_out.figures(trainer, world, pipeline.stop)
            terms.setdefault(name, {}).update(by_figure)
        if not world.is_main:
            return Validation(), {}

        tasks = {}
        for name, totals in task_totals.items():
            tasks[name] = totals.result()
            del tasks[name]["groups"]  # Training logs no curve for each of a task's subjects.
        sets = {}
        if self.loaders.validation:
            with world.busy():  # The bootstraps can take long.
                sets = evaluation.result()["datasets"]
        return Validation.from_results(sets, tasks, of_objective), terms

    def steps(self, lines: Iterable[Line]) -> Iterator[StepLog]:
        """Yield step 0 and the logged `lines`, without the data sets that a rerun has dropped."""
        names = [loader.name for loader in self.loaders.validation]
        for log in self.history.steps(lines):
            logged = log.validation.sets
            sets = {name: logged[name] for name in names if name in logged}
            yield replace(log, validation=Validation(sets, log.validation.tasks))


def _scratch_file() -> IO[str]:
    return tempfile.TemporaryFile("w+", encoding="utf-8", errors="backslashreplace", newline="\n")


def _lines_of(file: IO[str]) -> Iterator[Line]:
    file.seek(0)
    return map(json.loads, file)


def _is_tied(figure: Figure, key: str, result: HeldOutResult) -> bool:
    return is_all_ties(figure, result.value(key), result.summary(result.figures))


def _change_from_chance(figure: Figure, key: str, result: HeldOutResult) -> dict[str, Any]:
    """Return how far a share of wins is above chance, unless its pairs are still all tied."""
    if figure.chance is None or key not in result.figures or _is_tied(figure, key, result):
        return {}
    wins = result.figures[key]
    ends = [end - figure.chance for end in wins.interval or ()]
    return {key: wins.value - figure.chance, f"{key}_ci": ends}


def prepare_validator(
    attempt: Attempt,
    setup: Setup,
    objective: Objective,
    valid_sets: Sequence[DataSet],
    loaders: Loaders,
    scores: ReferenceScores | None,
    saved_step: int,
) -> Validator:
    """Read and check all the validation data, before any weights load. Every rank calls this.

    `saved_step` is that of the last checkpoint in the run's folder, or 0.
    """
    checked = {}
    for loader in (*loaders.validation, *loaders.tasks):
        checked[loader.name] = _check(loader, setup, objective)

    held_out = {}
    # Where the objective's loss is eval-ppl's, validation has it already.
    if not (isinstance(objective, BuiltIn) and objective.is_likelihood):
        for data_set in valid_sets:
            records = _read_held_out(data_set, attempt, setup, objective, scores)
            if records is not None:
                held_out[data_set.name] = records

    changed = []
    history = ValidationHistory()
    if attempt.record is not None:
        for name in checked:
            if _has_changed(name, checked[name], attempt.record, setup.config.train):
                changed.append(name)
        history = _history_without(changed, attempt.record, saved_step)
    return Validator(setup, loaders, checked, held_out, changed, history)


def _check(loader: Loader, setup: Setup, objective: Objective) -> CheckedSet:
    world = setup.world
    tally = Tally(loader.name)
    tally.also_read = tuple(objective.reads)
    summary = check_validation(loader, world, RuleSet(setup.config.check), tally)
    inputs = world.on_main(partial(_inputs_hash, loader))
    if world.is_main:
        warn_of_findings(loader.name, summary.findings, [])
    tokens = xxhash.xxh3_64_hexdigest(np.array(tally.hashes).tobytes())
    return CheckedSet(summary.findings, tokens, inputs, has_pairs=bool(tally.counts["pairs"]))


def _inputs_hash(loader: Loader) -> str:
    answer = loader.encoder.settings().get("task.answer")
    inputs = [fingerprint(loader.data, loader.rows()), loader.data.group_by, answer]
    return xxhash.xxh3_64_hexdigest(repr(inputs).encode())


def _has_changed(name: str, now: CheckedSet, record: RunRecord, train: TrainConfig) -> bool:
    """Say whether the stored run validated on other data under this name, or on none."""
    before = record.content["datasets"].get(PREFIX + name, {})
    if "fingerprint" not in before:
        # A run that stored no hashes has only its settings to tell by.
        sources = record.content.get("valid_sources", {})
        return name not in sources or sources[name] != train.valid.get(name)
    if before["fingerprint"] != now.fingerprint:
        return True
    return bool(before.get("inputs", now.inputs) != now.inputs)


def _history_without(changed: list[str], record: RunRecord, saved_step: int) -> ValidationHistory:
    """Return the stored run's history, in which the `changed` sets begin after `saved_step`."""
    history = ValidationHistory.from_record(record.content)
    if history.initial is not None:
        history.initial = history.initial.without(changed)
    if history.final is not None:
        history.final = history.final.without(changed)
    if saved_step:
        history.since |= dict.fromkeys(changed, saved_step + 1)
    else:  # Without a checkpoint, every step is taken and logged again.
        history.since = {}
    return history


def _read_held_out(
    data_set: DataSet,
    attempt: Attempt,
    setup: Setup,
    objective: Objective,
    scores: ReferenceScores | None,
) -> HeldOut | None:
    """Read the records of a validation set that the objective can take, or say why there are none.

    The run goes on either way, as the set still has eval-ppl's figures.
    """
    world = setup.world
    name = data_set.name
    no_figures = f"{name} gets no figures of the objective"
    if scores is not None and name not in scores.data_set_names:
        _warn(
            f"{no_figures}, as objective.reference_scores has no data set of that name. Score it "
            "with the training data, as one of data.sets.",
            world,
        )
        return None

    # Built-in objectives tokenise as the scoring commands do, so that the figures equal theirs.
    # A user's own objective and stored reference scores expect training's tokens instead.
    purpose: Purpose = "train"
    if isinstance(objective, BuiltIn) and scores is None:
        purpose = "eval" if objective.chosen_only else "score"
    loader = objective_loader(data_set, purpose, setup, objective)
    held_out = HeldOut.read(loader, setup.config.objective, world)
    is_lacking = _is_not_stored(held_out, setup)
    if is_lacking and purpose != "train":
        # A reference that was stored for training has training's tokens.
        loader = objective_loader(data_set, "train", setup, objective)
        held_out = HeldOut.read(loader, setup.config.objective, world)
        is_lacking = _is_not_stored(held_out, setup)
    if is_lacking:
        _warn(
            f"{no_figures}, as the stored reference lacks its tokens. Store it with the training "
            "data, as one of data.sets.",
            world,
        )
        return None
    data = held_out.data
    if not len(data):
        _warn(f"{no_figures}. {held_out.first_cause}", world)
        return None

    if scores is not None:
        tokenizer = attempt.described_inputs["model"]["tokenizer_fingerprint"]
        settings = {name: {"model.tokenizer": tokenizer}}
        read = partial(scores.read, data, range(len(data)), settings, setup.vocabulary.size)
        try:
            data.set_reference(world.on_main(read))
        except DataError as error:
            _warn(f"{no_figures}. {str(error).splitlines()[0]}", world)
            return None
    if held_out.left_out:
        records = counted(held_out.left_out, "record")
        cause = held_out.first_cause
        _warn(f"The objective's figures on {name} leave out {records}. {cause}", world)
    return held_out


def _is_not_stored(held_out: HeldOut, setup: Setup) -> bool:
    """Say whether the run has a stored reference, and that lacks any of these records."""
    stored = setup.models.stored
    if stored is None:
        return False
    items = np.arange(len(held_out.data))
    return first_missing_item(stored, held_out.data, items, setup.world) is not None


def _warn(message: str, world: World) -> None:
    if world.is_main:
        warn(f"Warning: {message.rstrip('.')}.")

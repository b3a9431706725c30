"""train's validation: eval-ppl's figures, eval-tasks', and the objective's own."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from seqtool.audit.rules import RuleSet
from seqtool.audit.tally import Tally
from seqtool.commands.run import Run
from seqtool.commands.train_reference import stored_reference
from seqtool.data.loader import Loader
from seqtool.errors import DataError, counted
from seqtool.report.console import say
from seqtool.report.console.progress import NotesOnly
from seqtool.report.console.train_table import print_findings
from seqtool.report.trackers import task_values, validation_values
from seqtool.tasks.evaluate import evaluate_tasks
from seqtool.training.dataset_builder import check_validation
from seqtool.training.held_out import HeldOut
from seqtool.training.objectives import BuiltIn, Objective
from seqtool.training.reference import scored_sets
from seqtool.types import Purpose

if TYPE_CHECKING:
    from seqtool.scoring.pipeline import Pipeline
    from seqtool.training.trainer import Trainer


class Validation:
    """The validation sets and tasks. The constructor checks them, before any weights are loaded."""

    def __init__(self, run: Run, objective: Objective) -> None:
        self._run, self._objective = run, objective
        self.datasets: dict[str, Any] = {}  # as train.json lists them
        # The sets of pairs, whose `loss` is that of the chosen sides
        self.pair_sets: list[str] = []
        self.held_out: dict[str, HeldOut] = {}
        for loader in (*run.valid_loaders, *run.task_loaders):
            rules, tally = RuleSet(run.config.check), Tally(loader.name)
            tally.also_read = tuple(objective.reads)
            summary = check_validation(loader, run.world, rules, tally)
            self.datasets[f"valid/{loader.name}"] = {
                "findings": summary.findings,
                "skipped_rows": [],
                "fingerprint": xxhash.xxh3_64_hexdigest(np.array(tally.hashes).tobytes()),
            }
            if tally.counts["pairs"]:
                self.pair_sets.append(loader.name)
            if run.world.is_main:
                print_findings(loader.name, summary.findings, [])
        if not (isinstance(objective, BuiltIn) and objective.is_likelihood):
            for loader in run.valid_loaders:
                self._hold_out(loader)

    @property
    def is_on(self) -> bool:
        return bool(self.datasets)

    @property
    def fingerprints(self) -> dict[str, str]:
        return {name: own["fingerprint"] for name, own in self.datasets.items()}

    def initial(self) -> dict[str, Any] | None:
        """The step-0 figures of an earlier attempt, without the sets that have changed since."""
        stored = self._run.stored or {}
        line: dict[str, Any] | None = stored.get("initial")
        for name, now in self.fingerprints.items():
            if stored.get("datasets", {}).get(name, {}).get("fingerprint", now) != now:
                self._warn(
                    f"{name} has other data than before. Its earlier figures stay on the curves, "
                    "but are not comparable, and train.keep_best forgets them"
                )
                line = line and {k: v for k, v in line.items() if not k.startswith(f"{name}/")}
        return line

    def _hold_out(self, loader: Loader) -> None:
        run, name, given = self._run, loader.name, self._run.config.objective.reference_scores
        if given is not None and name not in run.world.on_main(lambda: scored_sets(given)):
            self._warn(
                f"{name} gets no figures of the objective, as objective.reference_scores has no "
                "data set of that name. Score it with the training data, as one of data.sets."
            )
            return
        # Built-in objectives tokenise as the scoring commands do, so that the figures equal theirs.
        # A user's own objective and stored reference scores expect training's tokens instead.
        purpose: Purpose = "eval" if self._objective.chosen_only else "score"
        purpose = purpose if isinstance(self._objective, BuiltIn) and given is None else "train"
        found = HeldOut.read(run.loader(loader.data, purpose), run.config.objective, run.world)
        if not len(found.data):
            self._warn(f"{name} gets no figures of the objective. {found.first_cause}")
            return
        if given is not None:
            read = partial(stored_reference, run, found.data, list(range(len(found.data))))
            try:
                found.data.set_reference(run.world.on_main(read))
            except DataError as error:  # the run can do without these figures
                self._warn(f"{name} gets no figures of the objective. {str(error).splitlines()[0]}")
                return
        self.held_out[name] = found
        if found.left_out:
            records = counted(found.left_out, "record")
            self._warn(
                f"The objective's figures on {name} leave out {records}. {found.first_cause}"
            )

    def _warn(self, message: str) -> None:
        if self._run.world.is_main:
            say(f"Warning: {message.rstrip('.')}.", "yellow")

    def figures(self, pipeline: Pipeline, trainer: Trainer) -> dict[str, Any]:
        """On rank 0, all the figures as `valid/<name>/<key>`."""
        from seqtool.scoring.evaluate import evaluate

        run, world = self._run, self._run.world
        totals = evaluate(pipeline, run.valid_loaders, run.config.interval, run.config.seed)
        tasks = evaluate_tasks(pipeline, run.task_loaders)
        own = {
            name: found.figures(trainer, world, pipeline.stop, NotesOnly())
            for name, found in self.held_out.items()
        }
        if not world.is_main:
            return {}
        values = task_values({name: each.result() for name, each in tasks.items()}, groups=False)
        if run.valid_loaders:
            with world.busy():  # the bootstraps can take long
                values |= validation_values(totals.result()["datasets"]) | validation_values(own)
        return {key: value for key, value in values.items() if not isinstance(value, str)}

"""train's validation: eval-ppl's figures, eval-tasks', and the objective's own."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from seqtool.audit.rules import RuleSet
from seqtool.audit.tally import Tally
from seqtool.data.loader import Loader
from seqtool.data.readers import fingerprint
from seqtool.errors import DataError, counted
from seqtool.messages import warn
from seqtool.metrics.step_lines import without_sets
from seqtool.prepare.run import Run
from seqtool.report.console.train_table import print_findings
from seqtool.report.trackers import task_values, validation_values
from seqtool.tasks.evaluate import evaluate_tasks
from seqtool.training.dataset_builder import check_validation
from seqtool.training.held_out import HeldOut
from seqtool.training.objectives import BuiltIn, Objective
from seqtool.training.reference import scored_sets
from seqtool.training.train_reference import stored_reference
from seqtool.types import Purpose

if TYPE_CHECKING:
    from seqtool.scoring.pipeline import Pipeline
    from seqtool.training.trainer import Trainer


class Validation:
    """The validation sets and tasks. The constructor checks them, before any weights are loaded."""

    def __init__(self, run: Run, objective: Objective, saved_step: int) -> None:
        """`saved_step` is that of the last checkpoint in the run's folder, or 0."""
        self._run, self._objective = run, objective
        self._saved_step = saved_step if run.stored else 0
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
                "inputs": run.world.on_main(partial(_inputs_hash, loader)),
            }
            if tally.counts["pairs"]:
                self.pair_sets.append(loader.name)
            if run.world.is_main:
                print_findings(loader.name, summary.findings, [])
        self.changed = list(filter(self._has_changed, self.datasets))
        if not (isinstance(objective, BuiltIn) and objective.is_likelihood):
            for loader in run.valid_loaders:
                self._hold_out(loader)

    @property
    def is_on(self) -> bool:
        return bool(self.datasets)

    @property
    def fingerprints(self) -> dict[str, str]:
        return {name: own["fingerprint"] for name, own in self.datasets.items()}

    @property
    def lacks_start(self) -> bool:
        """Whether a run that is under way has a set that its step 0 was not validated on."""
        if not self._saved_step:
            return False
        initial = self.carried_over().get("initial", {})
        # A set has figures in the line if leaving the set out changes the line.
        return any(without_sets(initial, [name]) == initial for name in self.datasets)

    def lacks_end(self, last_step: int) -> bool:
        """Whether the last step was logged before a set had its present data."""
        since = self.carried_over().get("valid_since", {})
        return any(since.get(name, 0) > last_step for name in self.datasets)

    def carried_over(self) -> dict[str, Any]:
        """What train.json keeps of earlier attempts' validation, without the changed sets.

        `valid_since` has, for each set that changed, the first step to be logged on its new data.
        """
        stored = self._run.stored or {}
        content: dict[str, Any] = {}
        for key in ("initial", "final"):
            if stored.get(key):
                content[key] = without_sets(stored[key], self.changed)
        since = stored.get("valid_since", {}) | dict.fromkeys(self.changed, self._saved_step + 1)
        if self._saved_step and since:
            content["valid_since"] = since
        return content

    def _has_changed(self, name: str) -> bool:
        """Whether the stored run validated on other data under this name, or on none."""
        stored = self._run.stored
        if stored is None:
            return False
        before, now = stored["datasets"].get(name), self.datasets[name]
        if before is None or "fingerprint" not in before:
            # The first release stored no hash of a validation set, so its settings must tell.
            key, sources = name.removeprefix("valid/"), stored["config"]["train"]["valid"]
            is_first_release = "checksums" not in stored["provenance"]
            return not (
                is_first_release
                and key in sources
                and sources[key] == self._run.config.train.valid.get(key)
            )
        return any(before.get(key, now[key]) != now[key] for key in ("fingerprint", "inputs"))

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
            warn(f"Warning: {message.rstrip('.')}.")

    def figures(self, pipeline: Pipeline, trainer: Trainer) -> dict[str, Any]:
        """On rank 0, all the figures as `valid/<name>/<key>`."""
        from seqtool.scoring.evaluate import evaluate

        run, world = self._run, self._run.world
        totals = evaluate(pipeline, run.valid_loaders, run.config.interval, run.config.seed)
        tasks = evaluate_tasks(pipeline, run.task_loaders)
        own = {
            name: found.figures(trainer, world, pipeline.stop)
            for name, found in self.held_out.items()
        }
        if not world.is_main:
            return {}
        values = task_values({name: each.result() for name, each in tasks.items()}, groups=False)
        if run.valid_loaders:
            with world.busy():  # the bootstraps can take long
                values |= validation_values(totals.result()["datasets"]) | validation_values(own)
        return {key: value for key, value in values.items() if not isinstance(value, str)}


def _inputs_hash(loader: Loader) -> str:
    """Covers what decides a figure while the tokens stay, such as answers, rewards and groups."""
    answer = loader.encoder.settings().get("task.answer")
    inputs = [fingerprint(loader.data, loader.rows()), loader.data.group_by, answer]
    return xxhash.xxh3_64_hexdigest(repr(inputs).encode())

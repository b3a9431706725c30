"""A training run's figures by step, as metrics.jsonl and train.json hold them together."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from seqtool.metrics.validation import PREFIX, Validation


@dataclass(frozen=True)
class StepLog:
    """A step's log has the figures of its training batch, and of any validation after it.

    Step 0 stands for the model before training, and has no batch.
    """

    step: int
    # The objective's figures with its "loss", and "lr", "grad_norm", "epoch", "examples", "tokens"
    # and "seconds".
    batch: dict[str, Any] = field(default_factory=dict)
    validation: Validation = field(default_factory=Validation)

    def entries(self) -> dict[str, Any]:
        """Return all the figures, flat, as a tracker takes them."""
        return self.batch | self.validation.entries()

    def line(self) -> dict[str, Any]:
        """Return the step as a line of metrics.jsonl."""
        return {"step": self.step, **self.entries()}

    def without(self, names: Collection[str]) -> StepLog:
        """Return the step without its figures on the data sets and tasks of these names."""
        return replace(self, validation=self.validation.without(names))

    @classmethod
    def from_line(cls, line: Mapping[str, Any]) -> StepLog:
        batch = {}
        for key, value in line.items():
            if key != "step" and not key.startswith(PREFIX):
                batch[key] = value
        return cls(line["step"], batch, Validation.from_entries(line))


@dataclass
class ValidationHistory:
    """The history is the part of a run's validation that train.json holds, and not metrics.jsonl.

    A rerun may give a validation set other data under the same name. metrics.jsonl then keeps the
    figures on the earlier data, and the history says which of them are out of date.
    """

    initial: StepLog | None = None  # step 0
    final: StepLog | None = None  # the last step, if it was validated again after it was logged
    # For each data set or task that changed, this is the first step to be logged on its new data.
    since: dict[str, int] = field(default_factory=dict)

    @classmethod
    def from_record(cls, content: Mapping[str, Any]) -> ValidationHistory:
        """Parse the history from the `content` of train.json."""
        history = cls()
        if content.get("initial"):
            history.initial = StepLog.from_line(content["initial"])
        if content.get("final"):
            history.final = StepLog.from_line(content["final"])
        for name, step in content.get("valid_since", {}).items():
            history.since[name.removeprefix(PREFIX)] = step
        return history

    def record(self) -> dict[str, Any]:
        """Return the history as keys of train.json."""
        content: dict[str, Any] = {}
        if self.initial is not None:
            content["initial"] = self.initial.line()
        if self.final is not None:
            content["final"] = self.final.line()
        if self.since:
            content["valid_since"] = {PREFIX + name: step for name, step in self.since.items()}
        return content

    def go_back(self, step: int) -> bool:
        """Allow for the steps after `step` being taken again, and say whether that changed this."""
        before = self.record()
        if self.final is not None and self.final.step > step:
            self.final = None
        self.since = {name: min(first, step + 1) for name, first in self.since.items()}
        return self.record() != before

    def steps(self, lines: Iterable[Mapping[str, Any]]) -> Iterator[StepLog]:
        """Yield step 0 if it was validated, and then the steps in the `lines` of metrics.jsonl.

        Figures that are out of date are left out, so that no curve joins two different data sets.
        """
        if self.initial is not None:
            yield self.initial
        for line in lines:
            log = StepLog.from_line(line)
            outdated = [name for name, first_step in self.since.items() if log.step < first_step]
            log = log.without(outdated)
            if self.final is not None and log.step == self.final.step:
                log = replace(log, validation=log.validation.updated(self.final.validation))
            yield log

"""The contract between the trainer and an objective. Each objective is one module of this package.

Importing an objective must not import torch, so that a bad setting is refused at once.
"""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from seqtool.config import ObjectiveConfig
from seqtool.errors import BadRecord, ConfigError, did_you_mean
from seqtool.types import EncodedRecord, Figure, Floats, GlobalBatch, Part, Shape

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Targets:
    """The N targets of P whole items: all that a loss is computed from."""

    logprobs: Tensor  # [N] with gradients, in fp64 where the device has it
    items: Tensor  # [N] which of the P items a target belongs to
    parts: Tensor  # [N] which part of that item, such as 1 for a pair's rejected side
    columns: dict[str, Tensor]  # [N] each, from `Objective.columns` and `Objective.reference`
    reference: Tensor | None  # [P, 2] the reference's summed log-probs of each pair's sides
    count: int  # P

    def part_sums(self, parts: int) -> Tensor:
        """[P, parts] each part's summed log-probs."""
        sums = self.logprobs.new_zeros(self.count * parts)
        return sums.index_add(0, self.items * parts + self.parts, self.logprobs).view(-1, parts)


class Objective(ABC):
    """What is learnt from a record. An *item* is what `train.batch_size` counts.

    `loss` gives sums over whole items. The trainer adds them over micro-batches and ranks and
    divides once by `normaliser`, so how a step is divided cannot change the update.
    """

    shapes: ClassVar[Mapping[Shape, str] | None] = None  # those it takes, as messages name them
    # With a noun, such as "pair", each record is one item. Otherwise each example is.
    whole_records: ClassVar[str | None] = None
    # "tokens" adds the column "reference_logprobs", and "pair sums" fills `Targets.reference`.
    reference: ClassVar[Literal["tokens", "pair sums"] | None] = None
    chosen_only: ClassVar[bool] = True  # a pair's rejected side is left out
    default_lr: ClassVar[float] = 2e-5
    dropout: ClassVar[bool] = True
    figures: ClassVar[Mapping[str, Figure]] = {}  # keys of `loss` to show and plot beside the loss

    def __init__(self, config: ObjectiveConfig) -> None:
        self.config = config

    @abstractmethod
    def loss(self, targets: Targets) -> dict[str, Tensor]:
        """The summed "loss", and the sum of any other figure to log."""

    def normaliser(self, batch: GlobalBatch) -> float:
        """What a step's sums are divided by."""
        return batch.num_targets

    def parts(self, record: EncodedRecord) -> list[Part]:
        """Those to learn from."""
        return record.parts[:1] if self.chosen_only and record.shape == "pair" else record.parts

    def columns(self, record: EncodedRecord, part: Part) -> dict[str, Floats]:
        """Arrays with a value for each of the part's targets, before or after any cut.

        They are cut and stored with the tokens. This may raise BadRecord.
        """
        return {}

    def settings(self) -> dict[str, Any]:
        """Its own config keys, which a resumed run must repeat."""
        return {}

    def prepare(self, record: EncodedRecord) -> None:
        """Give the record's examples their columns, or mark the record as unusable."""
        if record.error is not None:
            return
        if self.shapes is not None and record.shape not in self.shapes:
            taken = " or ".join(self.shapes.values())
            record.error = (
                f"objective={self.config.name} takes {taken}, and this is a {record.shape} record"
            )
            return
        parts = self.parts(record)
        if record.shape == "pair" and not any(part.num_targets for part in parts):
            record.flags.setdefault("no-targets", "the chosen side has no target")
        try:
            for part in parts:
                _deal_to_examples(self.columns(record, part), part)
        except BadRecord as error:
            record.error = str(error)


def _deal_to_examples(columns: dict[str, Floats], part: Part) -> None:
    for name, values in columns.items():
        if part.kept is not None and len(values) == len(part.kept):
            values = values[part.kept]
        if len(values) != part.num_targets:
            raise BadRecord(f"'{name}' has {len(values)} values for {part.num_targets} targets")
        ends = np.cumsum([example.num_targets for example in part.examples])
        for example, own in zip(part.examples, np.split(values, ends)[:-1], strict=True):
            example.columns = {**(example.columns or {}), name: own}


def objective_classes() -> dict[str, type[Objective]]:
    """By name. Each module calls its class OBJECTIVE."""
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    return {name: import_module(f"{__name__}.{name}").OBJECTIVE for name in names}


def load_objective(config: ObjectiveConfig) -> Objective:
    known = objective_classes()
    if config.name not in known:
        hint = did_you_mean(config.name, known)
        raise ConfigError(
            f"objective.name is one of {', '.join(known)}, not '{config.name}'.{hint}"
        )
    return known[config.name](config)

"""The contract between the trainer and an objective. docs/custom-objectives.md describes it.

Each built-in objective is one module of this package, which calls its class OBJECTIVE. Importing
one must not import torch, so that a bad setting is refused at once.

A new one subclasses `BuiltIn`, and lists the fields of ObjectiveConfig that it uses. It also needs
a file of its module's name in conf/objective/. sft.py is a short example.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike

from seqtool.config import ObjectiveConfig
from seqtool.figures import Figure
from seqtool.types import EncodedRecord, Floats, GlobalBatch, Ints, Shape, total

if TYPE_CHECKING:
    from torch import Tensor

    # A sum, which is divided by the normaliser, or a sum with a count of its own.
    Sums = Mapping[str, Tensor | tuple[Tensor, Tensor | int]]

Reference = Literal["tokens", "pair sums", "top-k", "live"]


@dataclass(frozen=True)
class PartInfo:
    """A part of a record is a text, a chat, a completion of a group or a side of a pair."""

    record: Mapping[str, Any]  # as its file has it
    index: int  # among the record's parts
    count: int  # of those
    # The record's own, or else the tokens before its first target if they are the whole prompt
    prompt_ids: Ints | None
    target_ids: Ints  # [k] after any cut
    weights: Floats | None  # [k] the record's `weight` times its turn's; None if all are 1
    sampler_logprobs: Floats | None  # [k] from `action_log_probs`, and NaN where that is null


class Step:
    """A Step holds counts over a whole step, on all ranks."""

    def __init__(
        self, batch: GlobalBatch, defaults: Mapping[str, float], is_reference: bool = False
    ) -> None:
        self._batch = batch
        self._defaults = defaults
        # This is true while the weights equal the reference's, so that any gap between their
        # log-probs is rounding.
        self.is_reference = is_reference
        self._counts = np.array([example.num_targets for example in batch.examples])
        self.num_targets = int(self._counts.sum())
        self.num_units = len(np.unique(batch.bundles))
        self._by_part = np.bincount(batch.sides, self._counts)

    def targets_of_part(self, part: int) -> int:
        """Count the targets in one part of all records. A part that none has gives 0."""
        return int(self._by_part[part : part + 1].sum())

    def total(self, column: str) -> float:
        """Return a column's sum. One that no record has counts as its default."""
        columns = [example.columns or {} for example in self._batch.examples]
        if column not in columns[0]:
            return self._defaults[column] * self.num_targets
        return sum(total(of_example[column]) for of_example in columns)


@dataclass(frozen=True)
class Targets:
    """Targets holds the N targets of P whole units: all that a loss is computed from.

    The model's outputs have gradients. Floats are in fp64 where the device has it.
    """

    logprobs: Tensor  # [N]
    units: Tensor  # [N] which of the P units a target belongs to
    parts: Tensor  # [N] which part of its record, such as 1 for a pair's rejected side
    num_units: int
    columns: dict[str, Tensor]  # [N] each, from `Objective.columns` and `Objective.reference`
    step: Step
    reference: Tensor | None = None  # [P, 2] the reference's summed log-probs of a pair's sides
    entropy: Tensor | None = None  # [N]
    kl: Tensor | None = None  # [N] to a live reference
    top_logprobs: Tensor | None = None  # [N, k] the model's, at the column "top_ids"

    def unit_sums(self, values: Tensor) -> Tensor:
        """Sum `values` [N] within each unit, to [P]."""
        return values.new_zeros(self.num_units).index_add(0, self.units, values)

    def part_sums(self, values: Tensor, parts: int) -> Tensor:
        """Sum `values` [N] within each part, to [P, parts]. No record may have more parts."""
        sums = values.new_zeros(self.num_units, parts)
        return sums.index_put((self.units, self.parts), values, accumulate=True)


class Objective(ABC):
    """An objective says what is learnt from a record. Set attributes on the class or in `__init__`.

    `loss` gives sums over whole units. The trainer adds them over micro-batches and ranks and
    divides once by `normaliser`, so how a step is divided cannot change the update.
    """

    shapes: Sequence[Shape] | None = None  # the records that it takes; None: all
    # What one term of the loss needs all of. With "part" or "record", `train.batch_size` counts
    # records.
    unit: Literal["example", "part", "record"] = "example"
    chosen_only = True  # a pair's rejected side is left out
    reads: Sequence[str] = ()  # a record's further keys that `columns` reads
    # A column's value in records that lack it. Every record must have a column without a default.
    column_defaults: Mapping[str, float] = {}
    reference: Reference | None = None
    temperature = 1.0  # of the log-probs and the entropy, and of a reference's log-probs
    entropy = False
    kl_temperature = 1.0  # of `Targets.kl` and `Targets.top_logprobs`
    reverse_kl = False
    default_lr = 2e-5
    dropout = True
    weighs = False  # whether it uses `PartInfo.weights`; if not, a record's weights are flagged
    figures: Mapping[str, Figure] = {}  # keys of `loss` to show and plot beside the loss

    @abstractmethod
    def loss(self, targets: Targets) -> Sums:
        """Return the summed "loss", and the sum of any other figure to log."""

    def normaliser(self, step: Step) -> float:
        """Return what a step's sums are divided by."""
        return step.num_targets if self.unit == "example" else step.num_units

    def columns(self, part: PartInfo) -> Mapping[str, ArrayLike]:
        """Return the part's columns, each one number or one per target, before or after a cut.

        They are cut and stored with the tokens. A ValueError makes it a bad record.
        """
        return {}


class StoredItems(Protocol):
    """StoredItems is what an objective sees of a whole TrainingSet."""

    def __len__(self) -> int: ...
    def origin(self, item: int) -> tuple[str, int]: ...
    def batch(self, items: Ints) -> GlobalBatch: ...
    def has_column(self, name: str) -> bool: ...
    def column(self, name: str) -> Floats: ...
    def targets_of(self, item: int) -> slice: ...


class BuiltIn(Objective):
    """A built-in objective has its settings as fields of the config. This class is not public."""

    keys: Sequence[str] = ()  # the settings that it uses
    noun = "example"  # what `train.batch_size` counts
    is_likelihood = False  # its loss is eval-ppl's, so validation need not compute it again
    default_beta = 0.0
    compares_records = False  # It must see all records in one process, for `complete`.

    def __init__(self, config: ObjectiveConfig) -> None:
        self.beta = self.default_beta if config.beta is None else config.beta
        self.config = replace(config, beta=self.beta)

    def settings(self) -> dict[str, Any]:
        """Return the settings that a resumed run must repeat."""
        return {key: getattr(self.config, key) for key in self.keys}

    def note_record(self, dataset: str, record: EncodedRecord, first: PartInfo) -> None:
        """See a record before `complete`, even one without targets. This may change its flags."""

    def complete(self, data: StoredItems) -> tuple[dict[str, int], str]:
        """Fill in what depends on other records. Returns counts for train.json, and any warning."""
        return {}, ""

    def fixed_figures(self, data: StoredItems) -> Sequence[str]:
        """Name the keys of `loss` that say nothing of the model here. Validation omits them."""
        return ()

"""The loaders of a training run, which tokenise as its objective needs."""

from __future__ import annotations

from dataclasses import dataclass, replace

from seqtool.data.loader import Loader
from seqtool.data.tokenize.settings import within_trained_window
from seqtool.prepare.inputs import DataSet
from seqtool.prepare.setup import Setup
from seqtool.training.inputs import TrainInputs
from seqtool.training.objectives import Objective
from seqtool.types import Purpose


@dataclass(frozen=True)
class Loaders:
    """There is a loader for each set of training data, each validation set and each task."""

    training: list[Loader]
    validation: list[Loader]
    tasks: list[Loader]


def make_loaders(inputs: TrainInputs, setup: Setup) -> Loaders:
    loaders = Loaders(training=[], validation=[], tasks=[])
    for data_set in inputs.valid_tasks:
        loaders.tasks.append(setup.task_loader(data_set))
    for data_set in inputs.common.data_sets:
        loaders.training.append(objective_loader(data_set, "train", setup, inputs.objective))
    for data_set in inputs.valid_sets:
        loaders.validation.append(objective_loader(data_set, "eval", setup, inputs.objective))
    return loaders


def objective_loader(
    data_set: DataSet, purpose: Purpose, setup: Setup, objective: Objective
) -> Loader:
    """Make the loader of a set of training data, or of a validation set."""
    protocol = setup.config.protocol
    # Only a validation set has groups, and its rows must stay apart for them.
    if data_set.data.group_by is not None:
        protocol = replace(protocol, join=None)
    # Validation keeps text to the trained window, but cuts chats only as training does. So the
    # protocol gets that window, and the vocabulary loses it.
    protocol = within_trained_window(protocol, data_set.data, purpose, setup.vocabulary)
    return setup.record_loader(
        data_set,
        purpose,
        protocol=protocol,
        vocabulary=replace(setup.vocabulary, trained_window=None),
        chosen_only=objective.chosen_only and purpose == "train",
        also_read=list(objective.reads),
    )

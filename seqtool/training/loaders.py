"""The loaders of a training run, which tokenise as its objective needs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from seqtool.config import Config, DataConfig
from seqtool.data.loader import Loader
from seqtool.data.tokenize.settings import within_trained_window
from seqtool.prepare.inputs import DataSet
from seqtool.prepare.setup import Setup
from seqtool.training.columns import has_users_columns
from seqtool.training.inputs import TrainInputs
from seqtool.training.objectives import BuiltIn, Objective
from seqtool.types import Purpose, TokenizerInfo

if TYPE_CHECKING:
    from seqtool.data.tokenize.encoder import Encoder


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
    config = setup.config
    encoder = objective_encoder(data_set.data, purpose, config, setup.vocabulary, objective)
    loader = Loader(
        data_set.data, data_set.rows, encoder, config.collator, config.parallel.sp_degree
    )
    return setup.with_store(loader)


def objective_encoder(
    data: DataConfig,
    purpose: Purpose,
    config: Config,
    vocabulary: TokenizerInfo,
    objective: Objective,
) -> Encoder:
    """Make the encoder of a data set. collate-check does so too, and so gets train's tokens."""
    from seqtool.data.tokenize.encoder import Encoder

    protocol = config.protocol
    # Only a validation set has groups, and its rows must stay apart for them.
    if data.group_by is not None:
        protocol = replace(protocol, join=None)
    # Validation keeps text to the trained window, but cuts chats only as training does. So the
    # protocol gets that window, and the vocabulary loses it.
    protocol = within_trained_window(protocol, data, purpose, vocabulary)
    # A user's columns, a unit above the example and stored scores are all of a whole part.
    needs_whole_part = (
        has_users_columns(objective)
        or (objective.unit != "example" and not isinstance(objective, BuiltIn))
        or config.objective.reference_scores is not None
    )
    return Encoder(
        replace(vocabulary, trained_window=None),
        data,
        protocol,
        purpose,
        chosen_only=objective.chosen_only and purpose == "train",
        also_read=list(objective.reads),
        whole_join=needs_whole_part and purpose == "train",
    )

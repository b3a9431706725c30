"""A rerun that asks for more steps or epochs than the stored run had."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from seqtool.config import TrainConfig
from seqtool.errors import ConfigError, counted
from seqtool.runtime.world import World
from seqtool.training.folder import TrainFolder
from seqtool.training.schedule import Schedule


def earlier_schedule(
    stored: Mapping[str, Any] | None,
    schedule: Schedule,
    train: TrainConfig,
    folder: TrainFolder,
    world: World,
) -> Schedule | None:
    """Return the stored run's schedule, if `schedule` is longer. A shorter one is refused."""
    if stored is None:
        return None
    settings = stored["provenance"]["settings"]
    length = {"steps": settings.get("train.steps"), "epochs": settings.get("train.epochs") or 1}
    earlier = schedule.with_settings(replace(train, **length))
    advice = "Choose another output.dir, or add output.overwrite=true to start over."
    if schedule.steps < earlier.steps:
        raise ConfigError(
            f"{folder.path} holds a run of {counted(earlier.steps, 'step')}, and this one would "
            f"have {schedule.steps:,}. A run can only be made longer. {advice}"
        )
    if schedule.steps == earlier.steps:
        return None
    if "result" in stored and not world.on_main(folder.checkpoints.saved):
        raise ConfigError(
            f"{folder.path} has no checkpoint left, so the optimiser's state is lost and the run "
            f"cannot be extended. To train its model further, give model={folder.model} and "
            "another output.dir."
        )
    return earlier


def describe_extension(earlier: Schedule, schedule: Schedule, done: int, kind: str) -> str:
    """Say how the schedule changes after `done` steps. `kind` is `train.schedule`."""
    text = f"The run is extended from {earlier.steps:,} to {counted(schedule.steps, 'step')}."
    if not done or earlier.lr(done) == schedule.lr(done):
        return text
    return text + (
        f" Its {kind} schedule becomes that of the longer run, so the learning rate goes from "
        f"{earlier.lr(done):.3g} at step {done:,} to {schedule.lr(done + 1):.3g} at the next, and "
        "decays from there. The result differs from one run of that length; under "
        "train.schedule=constant it would not."
    )

"""Which curve each job of a sweep adds its point to, in the trackers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from seqtool.config import Config
from seqtool.data.readers import data_sets
from seqtool.errors import SeqtoolError
from seqtool.models.source import named_adapter
from seqtool.models.training_place import TrainingPlace
from seqtool.report.trackers import Curve, curve_step, is_tracked
from seqtool.tasks.definitions import tasks_of

# A run's checkpoints differ in these, and still lie on one curve.
_ALONG_A_CURVE = (
    *("model", "model.path", "model.adapter"),
    *("logger.step", "logger.epoch", "logger.train_tokens"),
)


def curves(
    configs: Sequence[Config],
    places: Sequence[TrainingPlace | None],
    varied: Sequence[dict[str, str]],
    folder: Path,
    submitted: bool,
) -> list[Curve | None]:
    """A sweep without checkpoints has no curves: each job logs as a lone run does."""
    if not any(places):
        return [None] * len(configs)
    found: list[Curve | None] = []
    for config, place, own in zip(configs, places, varied, strict=True):
        settings = [f"{key}={value}" for key, value in own.items() if key not in _ALONG_A_CURVE]
        source = place.run if place else named_adapter(config.model) or config.model.path
        found.append(Curve(folder, " ".join([str(source), *settings]), later=submitted))
    return found


def shared_steps(
    command: str,
    names: Sequence[str],
    configs: Sequence[Config],
    places: Sequence[TrainingPlace | None],
    curves: Sequence[Curve | None],
) -> Iterator[str]:
    """A warning for each step of a curve on which the points of several jobs would land."""
    points: dict[tuple[object, ...], list[str]] = defaultdict(list)
    for name, config, place, curve in zip(names, configs, places, curves, strict=True):
        logger = config.logger
        if not is_tracked(logger):
            continue
        label = logger.name or (curve.name if curve else None)
        targets: list[object] = []
        if logger.tensorboard and (logger.dir or curve):
            targets.append(("tensorboard", logger.dir))
        if logger.wandb and label:
            targets.append(("wandb", logger.project))
        for data in _set_names(command, config):
            for target in targets:
                points[curve_step(logger, place), label, target, data].append(name)
    clashes = {(key[0], *jobs): None for key, jobs in points.items() if len(jobs) > 1}
    for step, *jobs in clashes:
        yield (
            f"jobs {', '.join(map(str, jobs))} all land on step {step} of one curve in the "
            "trackers. Give each its own logger.step or logger.name, or leave both out for "
            "checkpoints, which know their steps."
        )


def _set_names(command: str, config: Config) -> list[str]:
    with suppress(SeqtoolError):  # the job will say what is wrong
        if command == "eval-tasks":
            return [task.name for task in tasks_of(config.task, config.data)]
        return list(data_sets(config.data))
    return []

"""What a rerun takes from the run in its folder, and how it may differ from that run.

`RunIdentity` has compared the settings. The checks here need the tokens or the number of steps.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from seqtool.config import USUAL_KEPT, USUAL_SAVE_EVERY, Config, TrainConfig
from seqtool.errors import ConfigError, counted
from seqtool.messages import warn
from seqtool.prepare.attempt import Attempt, in_words, start_over
from seqtool.runs.identity import Change, changed_settings, different_run
from seqtool.runs.migration import with_earlier_beta, with_earlier_router_loss
from seqtool.runs.outputs import delete_or_rename
from seqtool.runs.record import RunRecord
from seqtool.runtime.world import World
from seqtool.training.folder import TrainFolder
from seqtool.training.learning_rate import Decay, decay_of
from seqtool.training.schedule import Schedule


def with_stored_settings(config: Config, record: RunRecord | None) -> Config:
    """Return the config, with the settings that the user left out taken from the stored run.

    Someone who extends or resumes a run seldom repeats what to keep, and must not lose by that.
    """
    stored_config = record.config if record else {}
    stored = stored_config.get("train", {})
    train = config.train
    keep_best = train.keep_best
    if keep_best is None and (train.valid or train.valid_tasks):
        keep_best = stored.get("keep_best")
    if record is not None:
        train = with_earlier_router_loss(train, stored_config)
    train = replace(
        train,
        save_every=train.save_every or stored.get("save_every", USUAL_SAVE_EVERY),
        keep_checkpoints=train.keep_checkpoints or stored.get("keep_checkpoints", USUAL_KEPT),
        keep_best=keep_best,
    )

    # An unfinished run must keep the loss that it began with.
    objective = config.objective
    if record is not None and not record.is_finished:
        objective = with_earlier_beta(objective, stored_config)
    return replace(config, train=train, objective=objective)


def stored_commits(record: RunRecord | None) -> dict[tuple[str | None, str | None], str]:
    """Return the commits of the Hub data that the run began on, by path and `data.revision`."""
    commits: dict[tuple[str | None, str | None], str] = {}
    if record is not None:
        for data in record.data.values():
            if data.revision:
                commits[data.path, data.settings.get("data.revision")] = data.revision
    return commits


def repeats_finished_run(attempt: Attempt, folder: TrainFolder, world: World) -> bool:
    """Say whether the stored run has written its model, and was asked for no less than this."""
    return attempt.repeats_finished_run and world.on_main(folder.model.exists)


def asks_for_samples(record: RunRecord | None, train: TrainConfig) -> bool:
    """Say whether `train.samples` asks for other replies than the stored run has."""
    if record is None or not train.samples:
        return False
    return bool(record.config["train"].get("samples") != train.samples)


def follow_corrections(
    attempt: Attempt,
    folder: TrainFolder,
    tokens_fingerprint: str,
    datasets: Mapping[str, Any],
    world: World,
) -> Attempt:
    """Deal with equal settings that give other tokens than the stored run had, as on an upgrade.

    A finished run is then trained again, and an unfinished one goes on with today's tokens.
    `datasets` describes the training data, as train.json does.
    """
    record = attempt.record
    if record is None:
        return attempt
    has_other_tokens = record.provenance["tokens_fingerprint"] != tokens_fingerprint
    # Any other correction matters only if it changes the tokens, and training again is dear.
    corrected = attempt.corrected_beyond_tokens
    if not has_other_tokens and not corrected:
        _refuse_other_scores(attempt, record)
        return attempt
    _refuse_other_rules(attempt.inputs.config, record, datasets)
    if repeats_finished_run(attempt, folder, world):
        return start_over(attempt, corrected, world)
    # The file has the reference's log-probs of the old tokens, or in the old precision.
    world.on_main(partial(delete_or_rename, folder.reference, record.checksums))
    if world.is_main:
        what = "tokens" if has_other_tokens else in_words(corrected[0])
        other = "other" if has_other_tokens else "another"
        warn(
            f"This run began on another release of seqtool or its libraries, which gave it "
            f"{other} {what}. Training goes on with today's {what}. To start over instead, add "
            "output.overwrite=true."
        )
    return attempt


def _refuse_other_scores(attempt: Attempt, record: RunRecord) -> None:
    """Refuse other stored scores of the reference, which only a correction could excuse."""
    key = "objective.reference_scores"
    before = record.settings.get(key)
    now = attempt.identity.settings.get(key)
    if before != now:
        raise different_run(record.folder, [Change(key, before, now)])


def _refuse_other_rules(config: Config, record: RunRecord, datasets: Mapping[str, Any]) -> None:
    """Refuse a change to the rules that leaves out other rows. Any other change is free."""
    changes = changed_settings(_rules(record.config["check"]), _rules(asdict(config.check)))
    for name, summary in datasets.items():
        before = record.content["datasets"].get(name, summary)
        if changes and before["skipped_rows"] != summary["skipped_rows"]:
            raise different_run(record.folder, changes)


def _rules(check: Mapping[str, Any]) -> dict[str, Any]:
    return {"check.ignore": check["ignore"], "check.fatal": check["fatal"]}


def earlier_schedule(
    record: RunRecord | None,
    schedule: Schedule,
    train: TrainConfig,
    folder: TrainFolder,
    world: World,
) -> Schedule | None:
    """Return the stored run's schedule, if `schedule` is longer. A shorter one is refused."""
    if record is None:
        return None
    steps = record.settings.get("train.steps")
    epochs = record.settings.get("train.epochs") or 1
    tokens = record.settings.get("train.tokens")
    earlier = schedule.with_settings(replace(train, steps=steps, epochs=epochs, tokens=tokens))
    if schedule.steps < earlier.steps:
        raise ConfigError(
            f"{folder.path} holds a run of {counted(earlier.steps, 'step')}, and this one would "
            f"have {schedule.steps:,}. A run can only be made longer. Choose another output.dir, "
            "or add output.overwrite=true to start over."
        )
    decay = decay_of(train, schedule.steps)
    earlier_decay = stored_decay(record, train, earlier)
    if decay is not None and earlier_decay is not None and world.on_main(folder.list_work):
        _refuse_other_decay(record, train, earlier_decay, decay)
    if schedule.steps == earlier.steps:
        return None
    has_checkpoint = bool(world.on_main(folder.checkpoints.saved))
    if earlier_decay is not None and not earlier_decay.after and not has_checkpoint:
        # The run was all decay, which a killed attempt may have moved aside already.
        has_checkpoint = world.on_main(partial(folder.has_left, earlier_decay))
    if record.is_finished and not has_checkpoint:
        raise ConfigError(
            f"{folder.path} has no checkpoint left, so the optimiser's state is lost and the run "
            f"cannot be extended. To train its model further, give model={folder.model} and "
            "another output.dir."
        )
    if earlier_decay is not None and earlier_decay.after:  # Otherwise it takes every step again.
        _refuse_without_way_back(earlier_decay, folder, world)
    return earlier


def stored_decay(record: RunRecord, train: TrainConfig, earlier: Schedule) -> Decay | None:
    """Return the decay of the stored run, whose schedule is `earlier`, if it is a `wsd` run."""
    decay_steps = record.settings.get("train.decay_steps")
    return decay_of(replace(train, decay_steps=decay_steps), earlier.steps)


def _refuse_other_decay(
    record: RunRecord, train: TrainConfig, earlier: Decay, decay: Decay
) -> None:
    """Only a longer run may have another decay, and only one that begins no sooner."""
    if decay.end == earlier.end and decay != earlier:
        change = Change(
            "train.decay_steps", record.settings.get("train.decay_steps"), train.decay_steps
        )
        raise different_run(record.folder, [change])
    if decay.after < earlier.after:
        raise ConfigError(
            f"The run in {record.folder} decays after step {earlier.after:,}, and this one would "
            f"after step {decay.after:,} already, so it cannot go on from there. Set "
            f"train.decay_steps={decay.end - earlier.after} or less, or choose another output.dir."
        )


def _refuse_without_way_back(decay: Decay, folder: TrainFolder, world: World) -> None:
    """Refuse to extend a run that has begun its `decay`, if no checkpoint from before is left."""
    checkpoints = folder.checkpoints
    if world.on_main(checkpoints.last_step) <= decay.after:
        return
    if not checkpoints.can_go_back(decay.after):
        raise ConfigError(
            f"A longer run goes on from step {decay.after:,}, before the decay, and that "
            f"checkpoint in {checkpoints.folder} is missing or damaged. Restore it. Or, to train "
            "the decayed model further, give its last checkpoint as model= with another output.dir."
        )


def describe_extension(earlier: Schedule, schedule: Schedule, done: int, kind: str) -> str:
    """Say how the schedule changes after `done` steps. `kind` is `train.schedule`."""
    text = f"The run is extended from {earlier.steps:,} to {counted(schedule.steps, 'step')}."
    if kind == "wsd":
        return text + " It goes on from before its decay, and equals one run of that length."
    if not done or earlier.lr(done) == schedule.lr(done):
        return text
    return text + (
        f" Its {kind} schedule becomes that of the longer run, so the learning rate goes from "
        f"{earlier.lr(done):.3g} at step {done:,} to {schedule.lr(done + 1):.3g} at the next, and "
        "decays from there. The result differs from one run of that length; under "
        "train.schedule=wsd or constant it would not."
    )

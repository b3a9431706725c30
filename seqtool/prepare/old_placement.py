"""Where a command's models run, and in which precision.

`auto` is settled only when a model has loaded, or by what an earlier attempt at the run measured.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

from seqtool.config import Config
from seqtool.config.fields import Command
from seqtool.errors import ConfigError, DataError
from seqtool.messages import say
from seqtool.runs.folder import RunFolder
from seqtool.runs.journal import Journal
from seqtool.runtime.files import read_json
from seqtool.runtime.world import World, was_restarted
from seqtool.training.objective_config import load_objective

if TYPE_CHECKING:
    import torch

    from seqtool.engine.engine import Engine
    from seqtool.engine.precision import Precision


class Placement:
    """Chooses the device and the precisions, and loads the models there. Every rank makes one."""

    def __init__(self, config: Config, world: World, command: Command) -> None:
        from seqtool.engine.devices import card_name, choose_device
        from seqtool.engine.precision import choose_precision, use_ieee_fp32
        from seqtool.engine.trial import PrecisionTrial

        self._config, self._world = config, world
        use_ieee_fp32()
        self.device = choose_device(config.device, world.size)
        precision = choose_precision(config.precision.name, self.device)
        check_ranks_alike(f"{precision.name} on {self.device.type}", world)
        self._cards = sorted(set(world.gather(card_name(self.device))) - {""})

        # By default the reference rounds as the model does, or rounding alone would part the two.
        asked = config.reference.precision or config.precision.name
        reference_precision = choose_precision(asked, self.device)
        if command == Command.TRAIN:
            from seqtool.training.model import training_precision

            precision = training_precision(config, self.device)
            # A teacher stays in memory, and needs no fp32 weights.
            is_teacher = load_objective(config.objective).reference == "live"
            if config.reference.precision is None and not is_teacher:
                reference_precision = precision

        is_auto = config.precision.name == "auto"
        self._trials = {
            "model": PrecisionTrial(
                str(config.model.path), precision, is_auto, is_main=world.is_main
            ),
            "reference": PrecisionTrial(
                str(config.reference.path),
                reference_precision,
                asked == "auto",
                "reference.precision",
                world.is_main,
            ),
        }
        self._roles = ["model", "reference"] if config.reference.path else ["model"]
        self._has_loaded = False
        # The settings that `auto` got wrong in the stored run, with their right values.
        self.corrections: dict[str, str] = {}

    @property
    def precision(self) -> Precision:
        return self._trials["model"].precision

    @property
    def reference_precision(self) -> Precision:
        return self._trials["reference"].precision

    def settings(self) -> dict[str, str]:
        """The precisions, under their keys among the settings that a rerun must repeat."""
        trials = [self._trials[role] for role in self._roles]
        return {trial.setting: trial.precision.name for trial in trials}

    def noise(self) -> dict[str, dict[str, float]]:
        """For the model and any reference, the noise in each precision that it was tried in."""
        return {role: dict(self._trials[role].noise) for role in self._roles}

    def provenance(self) -> dict[str, Any]:
        from seqtool.engine.precision import uses_tf32

        return {
            "precision": self.precision.name,
            "tf32": uses_tf32(),
            "noise": self.noise(),
            "device": self.device.type,
            "cards": self._cards,
            "ranks": self._world.size,
        }

    def follow_stored_run(self, folder: RunFolder, inputs: dict[str, Any]) -> None:
        """Settle `auto` as the run in `folder` did. `inputs` is the provenance of today's models.

        Earlier releases took bf16 without measuring. For their runs the model is measured now, and
        if it needs fp32, `corrections` says so.
        """
        stored = self._world.on_main(partial(_stored_choice, folder))
        for role in self._roles:
            trial = self._trials[role]
            stored_name = stored.get(trial.setting)
            if stored.get(role) == inputs[role]["revision"]:
                trial.noise = dict(stored.get("noise", {}).get(role, {}))
                if trial.precision.name in trial.noise:
                    trial.judge(trial.noise[trial.precision.name])
                elif trial.precision.on_trial and stored_name == "fp32":
                    trial.take_fp32()
                    if role == "model" and self._world.is_main:
                        say(f"The run in {folder.path} began in fp32, so it stays in fp32.")
            if trial.precision.on_trial and stored_name == "bf16" and "noise" not in stored:
                self._measure(role)
                if trial.precision.name != stored_name and role not in stored.get("named", []):
                    self.corrections[trial.setting] = trial.precision.name
        self._let_reference_follow()

    def load_engine(self, reference: bool = False) -> Engine:
        """The model, or the reference, for scoring."""
        from seqtool.engine.engine import Engine

        role = "reference" if reference else "model"
        source = getattr(self._config, role)
        return self._load(
            role, partial(Engine.load, source, config=self._config, world=self._world)
        )

    def load_trainable(self) -> Engine:
        from seqtool.training.model import load_trainable

        return self._load("model", partial(load_trainable, self._config, world=self._world))

    def _load(self, role: str, load: Callable[[Precision, torch.device], Engine]) -> Engine:
        from seqtool.engine.precision import use_ieee_fp32
        from seqtool.engine.trial import load_on_sound_device

        trial = self._trials[role]

        def load_on(device: torch.device) -> Engine:
            return trial.load(lambda precision: load(precision, device))

        # A second model must join the first, on whichever device that has settled.
        cpu_may_take_over = self._config.device == "auto" and not self._has_loaded
        engine = load_on_sound_device(load_on, lambda same: same, self.device, cpu_may_take_over)
        self.device, self._has_loaded = engine.backbone.device, True
        trial.judge(engine.noise)
        self._let_reference_follow()
        use_ieee_fp32()  # A model's own code may have switched TF32 on as it was imported.
        return engine

    def _measure(self, role: str) -> None:
        """Settle one trial, and keep no model."""
        from seqtool.engine.trial import release_memory

        if role == "reference":
            self._let_reference_follow()
        if self._trials[role].precision.on_trial:
            self.load_engine(reference=role == "reference")
            release_memory()

    def _let_reference_follow(self) -> None:
        """A reference without a precision of its own goes to fp32 with the model."""
        reference = self._trials["reference"]
        follows = self._config.reference.precision is None and reference.precision.on_trial
        if follows and self.precision.name == "fp32":
            reference.take_fp32()


def _stored_choice(folder: RunFolder) -> dict[str, Any]:
    """On rank 0: the settings of the run in `folder`, with any "noise" that it measured.

    "named" lists the models whose precision is known to have been the user's own choice.
    """
    if folder.overwrite and not was_restarted():
        return {}
    try:
        if folder.record.exists():
            return _choice_in_record(read_json(folder.record))
        if folder.journal.exists():
            with closing(Journal(folder.journal)) as journal:
                return journal.settings() or {}
    except DataError:  # The folder says what is wrong when it compares the two runs.
        pass
    return {}


def _choice_in_record(record: dict[str, Any]) -> dict[str, Any]:
    provenance, config = record.get("provenance", {}), record.get("config", {})
    choice: dict[str, Any] = dict(provenance.get("settings", {}), named=[])
    if "noise" in provenance:
        choice["noise"] = provenance["noise"]
    asked = config.get("precision", {}).get("name")
    if asked != "auto":
        choice["named"].append("model")
    if (config.get("reference", {}).get("precision") or asked) != "auto":
        choice["named"].append("reference")
    return choice


def check_ranks_alike(placement: str, world: World) -> None:
    """`auto` can come out differently on a node with an older card, or a broken one."""
    placements = world.gather(placement)
    for rank, other in enumerate(placements):
        if other != placements[0]:
            raise ConfigError(
                f"Rank 0 would run in {placements[0]}, but rank {rank} in {other}. "
                "Set device and precision, so that all ranks run alike or say why they cannot."
            )

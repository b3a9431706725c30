"""Where a command's models run, and in which precision.

`auto` is settled only when a model has loaded, or by what an earlier attempt at the run measured.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from seqtool.config import Config
from seqtool.errors import ConfigError
from seqtool.messages import say
from seqtool.models.source import Models, ModelSource
from seqtool.runs.run_folder import StoredRun
from seqtool.runtime.world import World

if TYPE_CHECKING:
    from pathlib import Path

    import torch

    from seqtool.engine.engine import Engine
    from seqtool.engine.precision import Precision
    from seqtool.engine.trial import Loadable


@dataclass(frozen=True)
class TrainingNeeds:
    """What the precisions of a training run depend on."""

    trains_adapter: bool
    has_teacher: bool  # The reference stays in memory, and runs at every step.


@dataclass(frozen=True)
class _FrozenModel:
    """A model that is loaded only to score."""

    source: ModelSource
    config: Config
    world: World

    def load(self, precision: Precision, device: torch.device) -> Engine:
        from seqtool.engine.engine import Engine

        return Engine.load(self.source, precision, device, self.config, self.world)


class Placement:
    """Placement chooses the device and the precisions, and loads the models there.

    Every rank makes one. A model's `role` is "model" or "reference".
    """

    def __init__(
        self, config: Config, models: Models, world: World, training: TrainingNeeds | None = None
    ) -> None:
        from seqtool.engine.devices import card_name, choose_device
        from seqtool.engine.precision import choose_precision, use_ieee_fp32
        from seqtool.engine.trial import PrecisionTrial

        self._config = config
        self._world = world
        use_ieee_fp32()
        self.device = choose_device(config.device, world.size)
        precision = choose_precision(config.precision.name, self.device)
        check_ranks_alike(f"{precision.name} on {self.device.type}", world)
        self._cards = sorted(set(world.gather(card_name(self.device))) - {""})

        # By default the reference rounds as the model does, or rounding alone would part the two.
        asked = config.reference.precision or config.precision.name
        reference_precision = choose_precision(asked, self.device)
        if training is not None:
            precision = training_precision(precision, training.trains_adapter)
            # A teacher stays in memory, and needs no fp32 weights.
            if config.reference.precision is None and not training.has_teacher:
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
        self._sources = {"model": models.model}
        if models.reference is not None:
            self._sources["reference"] = models.reference
        self._has_loaded = False

    @property
    def precision(self) -> Precision:
        return self._trials["model"].precision

    @property
    def reference_precision(self) -> Precision:
        return self._trials["reference"].precision

    def settings(self) -> dict[str, str]:
        """Return the precisions, under their keys among the settings that a rerun must repeat."""
        trials = [self._trials[role] for role in self._sources]
        return {trial.setting: trial.precision.name for trial in trials}

    def noise(self) -> dict[str, dict[str, float]]:
        """Return, for each model, its noise in each precision that it was tried in."""
        return {role: dict(self._trials[role].noise) for role in self._sources}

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

    def follow_stored_run(self, stored: StoredRun, models: Models, folder: Path) -> list[str]:
        """Settle `auto` as the run in `folder` did. `models` have their fingerprints.

        If that run took bf16 without measuring, the model is measured now. The result lists the
        settings that `auto` then turns out to have got wrong.
        """
        corrected = []
        for role, source in zip(self._sources, models, strict=True):
            trial = self._trials[role]
            stored_name = stored.settings.get(trial.setting)
            stored_model = (stored.settings.get(role), stored.settings.get(f"{role}.quantize"))
            if stored_model == (source.fingerprint, source.quantize):
                trial.noise = dict((stored.noise or {}).get(role, {}))
                if trial.precision.name in trial.noise:
                    trial.judge(trial.noise[trial.precision.name])
                elif trial.precision.on_trial and stored_name == "fp32":
                    trial.take_fp32()
                    if role == "model" and self._world.is_main:
                        say(f"The run in {folder} began in fp32, so it stays in fp32.")
            if trial.precision.on_trial and stored_name == "bf16" and stored.noise is None:
                self._measure(role)
                if trial.precision.name != stored_name and not _chose_precision(stored, role):
                    corrected.append(trial.setting)
        self._let_reference_follow()
        return corrected

    def load_engine(self, role: str = "model") -> Engine:
        """Load a model for scoring."""
        return self.load(role, _FrozenModel(self._sources[role], self._config, self._world))

    def load(self, role: str, model: Loadable) -> Engine:
        """Load `model`, and settle the precision of its role and the device."""
        from seqtool.engine.precision import use_ieee_fp32
        from seqtool.engine.trial import load_on_sound_device

        trial = self._trials[role]
        # A second model must join the first, on whichever device that has settled.
        cpu_may_take_over = self._config.device == "auto" and not self._has_loaded
        engine = load_on_sound_device(model, trial, self.device, cpu_may_take_over)
        self.device = engine.backbone.device
        self._has_loaded = True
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
            self.load_engine(role)
            release_memory()

    def _let_reference_follow(self) -> None:
        """A reference without a precision of its own goes to fp32 with the model."""
        reference = self._trials["reference"]
        follows = self._config.reference.precision is None and reference.precision.on_trial
        if follows and self.precision.name == "fp32":
            reference.take_fp32()


def trains_adapter(model: ModelSource, config: Config) -> bool:
    """Say whether only an adapter learns: the model's own, or a new one."""
    return model.adapter is not None or config.train.lora.rank is not None


def training_precision(asked: Precision, is_adapter: bool) -> Precision:
    """Return the precision in which a model trains.

    Weights that learn are fp32: in 16 bits, a small update would round to nothing.
    """
    import torch

    from seqtool.engine.precision import Precision

    autocast = None if asked.compute == torch.float32 else asked.compute
    # peft keeps an adapter in fp32 over a narrower base.
    weights = asked.weights if is_adapter else torch.float32
    return Precision(asked.name, weights, autocast)


def _chose_precision(stored: StoredRun, role: str) -> bool:
    """Return whether the user is known to have named that model's precision in the stored run."""
    if stored.record is None:
        return False
    config = stored.record.config
    asked = config.get("precision", {}).get("name")
    if role == "reference":
        asked = config.get("reference", {}).get("precision") or asked
    return bool(asked != "auto")


def check_ranks_alike(placement: str, world: World) -> None:
    """Refuse ranks that would run on other devices or in other precisions than rank 0.

    `auto` can come out differently on a node with an older card, or a broken one.
    """
    placements = world.gather(placement)
    for rank, other in enumerate(placements):
        if other != placements[0]:
            raise ConfigError(
                f"Rank 0 would run in {placements[0]}, but rank {rank} in {other}. "
                "Set device and precision, so that all ranks run alike or say why they cannot."
            )

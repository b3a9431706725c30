"""`auto` proposes a precision and a device, and the loaded model's own scores decide on both."""

from __future__ import annotations

import gc
from dataclasses import replace
from typing import Any, Protocol

import torch

from seqtool.config import CollatorConfig
from seqtool.data.tokenize.vocabulary import vocabulary_of
from seqtool.engine.backbone import Backbone
from seqtool.engine.devices import is_out_of_memory, needs_cpu_check
from seqtool.engine.engine import Engine
from seqtool.engine.precision import Precision, TooNoisy, keeps_scores
from seqtool.engine.probes import Probes
from seqtool.errors import ConfigError, RunError
from seqtool.messages import warn

_CPU = torch.device("cpu")
_LEAST_DEVICE_TOLERANCE = 1e-3  # Two devices also differ in their exp and their order of sums.


class Loadable(Protocol):
    """A model that is yet to be loaded. It is loaded anew for each precision and device tried."""

    def load(self, precision: Precision, device: torch.device) -> Engine: ...


class PrecisionTrial:
    """One model's precision, and the noise that was measured for it in each precision so far.

    `setting` is the key that chooses this precision. Every rank makes one, and sees the same noise.
    """

    def __init__(
        self,
        model_name: str,
        precision: Precision,
        is_auto: bool,
        setting: str = "precision",
        is_main: bool = True,
    ) -> None:
        self.precision = replace(precision, on_trial=is_auto and precision.compute.itemsize == 2)
        self.noise: dict[str, float] = {}
        self.setting = setting
        self._model_name = model_name
        self._must_warn = is_main  # Rank 0 warns of the noise, and only once.
        self._proposed = precision

    def take_fp32(self) -> None:
        self.precision = Precision.of_weights(torch.float32)

    def judge(self, measured: float) -> None:
        """Settle the precision by its noise. The first measurement stands, so none can flip it."""
        name = self.precision.name
        noise = self.noise.setdefault(name, measured)
        if keeps_scores(noise, self.precision):
            self.precision = replace(self.precision, on_trial=False)
            return
        if self.precision.on_trial:
            self.take_fp32()
            outcome = "so it runs in fp32."
        else:
            outcome = f"so its scores are likely wrong. Use {self.setting}=fp32."
        if self._must_warn:
            warn(f"{_describe_noise(self._model_name, name, noise)}, {outcome}")
            self._must_warn = False

    def load(self, model: Loadable, device: torch.device) -> Engine:
        """Load `model` in this precision, and again in fp32 if the trial fails."""
        if self.precision.on_trial:
            try:
                return model.load(self.precision, device)
            except TooNoisy as verdict:
                self.judge(verdict.noise)
            release_memory()
        try:
            return model.load(self.precision, device)
        except Exception as error:
            if self.precision == self._proposed or not _ran_out_of_memory(error):
                raise
            raise RunError(
                f"{self._model_name} does not fit in memory in fp32, which {self.setting}=auto "
                "chose to keep the scores right. Use parallel=fsdp on more ranks, or device=cpu, "
                f"or accept the noise with {self.setting}={self._proposed.name}."
            ) from error


def engine_as_it_is(
    model: Any, precision: Precision, collator: CollatorConfig, chunk_size: int | None
) -> Engine:
    """Make an engine for a model that stays where and as it is, and warn of what that costs."""
    engine = Engine(model, precision, model.device, collator, chunk_size)
    if not keeps_scores(engine.noise, precision):
        warn(
            f"{_describe_noise('this model', precision.name, engine.noise)}, so its scores are "
            "likely wrong. Use precision=fp32: fp32 weights and no autocast."
        )
    engine.warn_if_off(engine.switched_off)
    return engine


def _describe_noise(model_name: str, precision_name: str, noise: float) -> str:
    return f"In {precision_name}, rounding moves the log-probs of {model_name} by {noise:.2g} nats"


def release_memory() -> None:
    """Free a model that was dropped. Its modules form reference cycles, so it would linger."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()


def _ran_out_of_memory(error: BaseException | None) -> bool:
    """Look through the causes too, since loading wraps the allocator's error in its own."""
    while error is not None:
        if is_out_of_memory(error):
            return True
        error = error.__cause__
    return False


def load_on_sound_device(
    model: Loadable, trial: PrecisionTrial, device: torch.device, cpu_may_take_over: bool
) -> Engine:
    """Load `model` on `device`, and again on the CPU if the device needs a check and fails it."""
    if not needs_cpu_check(device):
        return trial.load(model, device)
    try:
        engine = trial.load(model, device)
        fault = _disagreement_with_cpu(engine)
        if fault is None:
            return engine
        del engine
    except Exception as error:  # An error that is not the device's comes again on the CPU.
        if not cpu_may_take_over:
            raise
        first_line = str(error).strip().partition("\n")[0].rstrip(".")
        fault = f"it fails there with {type(error).__name__}: {first_line[:120]}"
    if not cpu_may_take_over:
        raise ConfigError(f"This model cannot run on {device.type}: {fault}. Use device=cpu.")
    release_memory()
    engine = trial.load(model, _CPU)
    warn(f"device=auto runs this model on the CPU, not on {device.type}: {fault}.")
    return engine


def _disagreement_with_cpu(engine: Engine) -> str | None:
    """Compare the probe rows on the engine's fast paths with the plain forward on the CPU.

    The weights visit the CPU and come back, so that they are never in memory twice.
    """
    backbone = engine.backbone
    model = backbone.model
    context = vocabulary_of(model.config, None).context
    probes = Probes(backbone, context)
    examples = [*probes.examples(), probes.long_examples()[0]]
    paths_run = set(backbone.ran)
    with engine.evaluating():
        on_device = probes.fast(examples)
        model.to(_CPU)
        # A new backbone has no fast path on.
        cpu_backbone = Backbone(model, backbone.precision, _CPU, None)
        on_cpu = Probes(cpu_backbone, context).fast(examples)
        model.to(backbone.device)
    backbone.ran = paths_run  # Provenance lists the paths that the user's data took.
    distance = float((on_device - on_cpu).double().square().mean().sqrt())
    if distance <= max(engine.tolerance, _LEAST_DEVICE_TOLERANCE):
        return None
    return f"its log-probs there are {distance:.2g} nats from the CPU's"

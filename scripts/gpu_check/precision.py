"""What `precision=auto` chooses on this device, for a sound model and for one that bf16 spoils."""

from __future__ import annotations

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from scripts.bench.inputs import read_jsonl
from scripts.gpu_check.agreement import Figures
from scripts.gpu_check.findings import Findings, require
from scripts.gpu_check.models import make_config, random_model
from scripts.gpu_check.one_rank import seqtool
from scripts.gpu_check.plain import log_probs
from scripts.gpu_check.samples import Samples
from scripts.gpu_check.settings import Settings
from seqtool.engine.precision import noise_limit, offers_bf16

_FP32_TOLERANCE = 0.005  # in nats a token


def run(settings: Settings, findings: Findings) -> None:
    with TemporaryDirectory(dir=".") as folder:
        choices = Choices(settings.device, Path(folder).resolve())
        with findings.checking("auto, sound model") as figures:
            choices.check_sound(figures)
        with findings.checking("auto, noisy model, TF32 on") as figures:
            choices.check_noisy(figures)
        with findings.checking("bf16 by name, noisy model") as figures:
            choices.check_control(figures)


class Choices:
    """The models are tiny and made on the CPU, so that every card is given the same weights."""

    def __init__(self, device: str, folder: Path) -> None:
        self._device, self._folder = device, folder
        self._samples = Samples(folder, tiny=True)
        model = random_model(make_config("llama", tiny=True), "cpu")
        self._save(model, "sound")
        # Like Pythia's, these attention logits are so large that bf16 cannot tell them apart.
        for name, weight in model.named_parameters():
            if name.endswith(("q_proj.weight", "k_proj.weight", "lm_head.weight")):
                weight.data *= 16
        self._save(model, "noisy")
        model.double()
        with torch.no_grad():
            self._exact = [log_probs(model, request) for request in self._samples.texts.requests]

    def check_sound(self, figures: Figures) -> None:
        expected = "bf16" if offers_bf16(torch.device(self._device)) else "fp32"
        chosen = self._evaluate("sound", "auto", figures)["precision"]
        require(chosen == expected, f"It ran in {chosen}, not in {expected}.")

    def check_noisy(self, figures: Figures) -> None:
        torch.set_float32_matmul_precision("high")  # as NVIDIA's containers do
        provenance = self._evaluate("noisy", "auto", figures)
        error = self._error("auto", figures)
        require(provenance["precision"] == "fp32", f"It ran in {provenance['precision']}.")
        require(not provenance["tf32"], "TF32 stayed on.")
        require(error <= _FP32_TOLERANCE, f"Its losses are {error:.2g} nats from those in fp64.")

    def check_control(self, figures: Figures) -> None:
        """Unless bf16 does spoil the noisy model here, the check above shows nothing."""
        noise = self._evaluate("noisy", "bf16", figures)["noise"]["model"]["bf16"]
        error = self._error("bf16", figures)
        require(noise > noise_limit(torch.bfloat16), f"The self-check measured only {noise:.2g}.")
        require(error > _FP32_TOLERANCE, "The check is blind: bf16 passes for fp32.")

    def _evaluate(self, model: str, precision: str, figures: Figures) -> Any:
        """Run eval-ppl, and return its provenance."""
        output = self._folder / f"{model}-{precision}"
        arguments = ["eval-ppl", f"+data={self._samples.texts.path}", f"output.dir={output}"]
        arguments += [f"model={self._folder / model}", f"device={self._device}"]
        seqtool([*arguments, f"precision={precision}"])
        provenance = json.loads((output / "results.json").read_bytes())["provenance"]
        figures["Ran in"] = provenance["precision"]
        for name, noise in provenance["noise"]["model"].items():
            figures[f"Noise in {name}"] = f"{noise:.2g}"
        return provenance

    def _error(self, precision: str, figures: Figures) -> float:
        """The RMS distance of the noisy model's loss on each text from the plain one in fp64."""
        documents = read_jsonl(self._folder / f"noisy-{precision}" / "documents.jsonl")
        errors = []
        for document, exact in zip(documents, self._exact, strict=True):
            errors.append(document["nll"] / len(exact) + exact.mean().item())
        error = torch.tensor(errors).square().mean().sqrt().item()
        figures["Nats from fp64"] = f"{error:.2g}"
        return error

    def _save(self, model: Any, name: str) -> None:
        model.save_pretrained(self._folder / name)
        self._samples.tokenizer.save_pretrained(self._folder / name)

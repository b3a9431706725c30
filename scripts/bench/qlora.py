"""The peak memory of `seqtool train` with LoRA, on a base in fp32, int8 and nf4."""

from __future__ import annotations

import tempfile
from pathlib import Path

from scripts.bench.inputs import read_jsonl, write_jsonl
from scripts.bench.markdown import paragraph, progress, table
from scripts.bench.processes import Worker, save_random_models
from scripts.bench.workloads import PublicText

_SHAPE = "dense"
_TARGETS = 128
_RANK = 16
_BASES = {"LoRA": "null", "QLoRA, int8": "int8", "QLoRA, nf4": "nf4"}


def compare_qlora(data: Path) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_random_models(folder, [_SHAPE])
        model = folder / _SHAPE
        weights = (model / "model.safetensors").stat().st_size / 2  # They are stored in bf16.
        tokens = PublicText(data, str(model)).take(_TARGETS + 1)
        file = write_jsonl(folder / "row.jsonl", [{"input_ids": tokens}])
        settings = [f"model={model}", f"data={file}", "device=cpu", "precision=fp32"]
        settings += [f"train.lora.rank={_RANK}", "train.activation_checkpointing=true"]
        for label, quantize in _BASES.items():
            progress(label)
            output = folder / f"run-{quantize}"
            more = [f"model.quantize={quantize}", f"output.dir={output}", "train.steps=1"]
            with Worker("seqtool-memory") as worker:
                (loading_gb, step_gb), _ = worker.call("train", settings=settings + more)
            (step,) = read_jsonl(output / "metrics.jsonl")
            figures = [f"{step['seconds']:.1f}", f"{step['loss']:.4f}"]
            rows.append([label, f"{step_gb:.2f}", f"{loading_gb:.2f}", *figures])

    paragraph("### QLoRA")
    paragraph(
        f"One AdamW step on {_TARGETS} WikiText targets in fp32, with rank {_RANK} and activation "
        f"checkpointing, on a random model of {weights / 1e6:.0f}M weights. Each run "
        "has a fresh process. While the model loads, RSS also counts the mapped weights file."
    )
    header = ["Training", "Peak RSS in the step, GB", "Before it, GB", "Step, s", "Loss"]
    table(header, rows)

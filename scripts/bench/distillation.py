"""The peak memory of a step of distillation: `seqtool train` and a plain full-logits loop."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from pathlib import Path

from scripts.bench.inputs import GPT2, MODELS, fetch_model, read_jsonl, write_jsonl
from scripts.bench.markdown import paragraph, progress, table
from scripts.bench.processes import Worker, run_seqtool
from scripts.bench.records import Ids
from scripts.bench.workloads import PublicText

STUDENT, TEACHER = MODELS["distilgpt2"], GPT2
ROWS, TARGETS = 8, 512
TOLERANCE = 1e-4  # on the loss; and on the gradient's norm, relative


@dataclass(frozen=True)
class Step:
    loss: float
    gradient_norm: float
    seconds: float
    peak_gb: float


def seqtool_step(rows: list[Ids], *more: str) -> Step:
    settings = [f"model={STUDENT}", f"reference={TEACHER}", "objective=distill", "device=cpu"]
    settings += ["precision=fp32", f"train.batch_size={len(rows)}", "train.steps=1", *more]
    with tempfile.TemporaryDirectory() as folder:
        data = write_jsonl(Path(folder, "rows.jsonl"), ({"input_ids": row} for row in rows))
        usage = run_seqtool("train", data, Path(folder, "run"), *settings)
        (line,) = read_jsonl(Path(folder, "run", "metrics.jsonl"))
    return Step(line["loss"], line["grad_norm"], line["seconds"], usage.peak_gb)


def plain_step(rows: list[Ids], batch_size: int) -> Step:
    with Worker("plain-distill", student=STUDENT, teacher=TEACHER) as worker:
        (loss, norm), seconds = worker.call("step", rows=rows, batch_size=batch_size)
        return Step(loss, norm, seconds, worker.finish().peak_gb)


def check_step(name: str, step: Step, expected: Step) -> None:
    gaps = [step.loss - expected.loss, step.gradient_norm / expected.gradient_norm - 1]
    if not all(abs(gap) <= TOLERANCE for gap in gaps):
        raise SystemExit(f"The steps differ: {name} gives {step}, and a plain loop {expected}.")


def compare_distillation(data: Path) -> None:
    fetch_model(TEACHER)
    text = PublicText(data, STUDENT)
    rows = [text.take(TARGETS + 1) for _ in range(ROWS)]
    progress("distillation, seqtool")
    steps = {
        "seqtool, default micro-batches": seqtool_step(rows),
        "seqtool, one micro-batch": seqtool_step(
            rows, f"collator.max_tokens={ROWS * len(rows[0])}"
        ),
    }
    progress("distillation, a plain loop")
    whole = steps["plain loop, one batch"] = plain_step(rows, ROWS)
    by_row = steps["plain loop, row by row"] = plain_step(rows, 1)

    paragraph("### Distillation")
    paragraph(
        f"One AdamW step of gpt2 into distilgpt2 by the forward KL, on {ROWS} rows of {TARGETS} "
        f"WikiText targets ({ROWS * TARGETS:,} in all), without activation checkpointing. One run "
        "each. Peak RSS is of a fresh process, so it includes both models and the optimiser's "
        "state, and for seqtool the self-check and saving. The target is under half of the plain "
        "loop's in one batch."
    )
    header = ["Tool", "Peak RSS, GB", "Of the plain batch's", "Of row by row's", "Step, s"]
    table(
        [*header, "Loss", "Gradient norm"],
        [
            [
                name,
                f"{step.peak_gb:.2f}",
                *(f"{step.peak_gb / plain.peak_gb:.0%}" for plain in (whole, by_row)),
                f"{step.seconds:.1f}",
                f"{step.loss:.6f}",
                f"{step.gradient_norm:.6f}",
            ]
            for name, step in steps.items()
        ],
    )
    for name, step in steps.items():
        check_step(name, step, by_row)

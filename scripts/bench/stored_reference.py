"""Judging a copy of SmolLM2-135M against a live reference, against a stored one, and alone."""

from __future__ import annotations

import json
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from scripts.bench.inputs import MODELS, fetch_model, write_jsonl
from scripts.bench.markdown import paragraph, progress, table
from scripts.bench.processes import start_seqtool
from scripts.bench.workloads import PublicText

ORIGINAL = MODELS["SmolLM2-135M"]
COPY = f"{ORIGINAL}-Instruct"  # It has the original's shape, and so costs what any copy would.
ROWS, TARGETS = 16, 512
TOLERANCE = 1e-5  # on the mean KL


@dataclass(frozen=True)
class Run:
    scoring_seconds: float
    command_seconds: float
    private_gb: float  # at its peak
    kl: float | None


def evaluate(data: Path, output: Path, *settings: str) -> Run:
    progress(f"a stored reference, {output.name}")
    child = start_seqtool("eval-ppl", data, output, "device=cpu", "precision=fp32", *settings)
    private_gb = 0.0
    now = child.private_gb()
    while now is not None:
        private_gb = max(private_gb, now)
        time.sleep(0.02)
        now = child.private_gb()
    usage = child.finish()
    (result,) = json.loads((output / "results.json").read_text())["datasets"].values()
    seconds = result["tokens"] / result["tokens_per_second"]
    return Run(seconds, usage.seconds, private_gb, (result.get("reference") or {}).get("kl"))


def stored_reference(data: Path, scale: float) -> None:
    fetch_model(COPY)
    text = PublicText(data, ORIGINAL)
    rows = [{"input_ids": text.take(TARGETS + 1)} for _ in range(max(round(ROWS * scale), 1))]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        file = write_jsonl(folder / "rows.jsonl", rows)
        base = folder / "base"
        storing = evaluate(file, base, f"model={ORIGINAL}", "output.as_reference=true")
        live = evaluate(file, folder / "live", f"model={COPY}", f"reference={ORIGINAL}")
        stored = evaluate(file, folder / "stored", f"model={COPY}", f"reference={base}")
        alone = evaluate(file, folder / "alone", f"model={COPY}")
        head_gb = (base / "distributions" / "head.safetensors").stat().st_size / 1e9

    paragraph("### A stored reference")
    paragraph(
        f"eval-ppl judges SmolLM2-135M-Instruct against SmolLM2-135M on {len(rows)} rows of "
        f"{TARGETS} WikiText targets. One run each, in a fresh process. Private memory is the "
        "peak of what no file backs."
    )
    runs = {
        "a live reference": live,
        "a stored reference": stored,
        "the copy alone": alone,
        "storing the reference": storing,
    }
    lines = []
    for label, run in runs.items():
        seconds = [f"{run.scoring_seconds:.1f}", f"{run.command_seconds:.1f}"]
        kl = "-" if run.kl is None else f"{run.kl:.6f}"
        lines.append([label, *seconds, f"{run.private_gb:.2f}", kl])
    table(["Run", "Scoring, s", "Whole command, s", "Private memory, GB", "KL"], lines)
    paragraph(
        f"The stored reference takes {stored.scoring_seconds / live.scoring_seconds:.0%} of the "
        f"live one's scoring time, and {stored.command_seconds / live.command_seconds:.0%} of its "
        "whole command's; the target is at most 70%. Its private memory is "
        f"{stored.private_gb / (alone.private_gb + head_gb):.0%} of the copy's alone and the "
        f"head's {head_gb:.2f} GB; the target is at most 110%."
    )
    assert stored.kl is not None and live.kl is not None
    if not abs(stored.kl - live.kl) <= TOLERANCE:
        raise SystemExit(f"The KL is {stored.kl} from the stored reference, and {live.kl} live.")

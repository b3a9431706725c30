"""Forward and backward on a group of rollouts: `Scorer.log_probs`, TRL's way and a plain loop."""

from __future__ import annotations

import math
import statistics
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from scripts.bench.inputs import MODELS
from scripts.bench.markdown import paragraph, progress, spread, table
from scripts.bench.processes import Worker
from scripts.bench.records import Record
from scripts.bench.workloads import PublicText, build

MODEL = MODELS["SmolLM2-135M"]
PEERS = {"plain-rollouts": "transformers", "trl-rollouts": "TRL"}
TOLERANCE = 1e-4  # on a rollout's log-probs, a token; and on the gradient's norm, relative
TARGET = 4


@dataclass(frozen=True)
class Pass:
    log_probs: list[list[float]]
    gradient_norm: float
    seconds: float


@dataclass
class Entry:
    """One tool at one batch size."""

    name: str
    worker: Worker
    batch_size: int
    passes: list[Pass] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(timed.seconds for timed in self.passes)

    def run(self, group: Record) -> Pass:
        log_probs, seconds = self.worker.call("step", group=group, batch_size=self.batch_size)
        return Pass(log_probs, self.worker.call("take_gradient_norm")[0], seconds)


def check_pass(name: str, checked: Pass, ours: Pass) -> tuple[float, float]:
    """The gaps in log-probs and in the gradient's norm. One above the tolerance ends the run."""
    gaps = [
        statistics.fmean(abs(a - b) for a, b in zip(*rollouts, strict=True))
        for rollouts in zip(checked.log_probs, ours.log_probs, strict=True)
    ]
    norm = abs(checked.gradient_norm / ours.gradient_norm - 1) if ours.gradient_norm else math.inf
    if not all(gap <= TOLERANCE for gap in [*gaps, norm]):
        raise SystemExit(
            f"{name} and seqtool differ: by {max(gaps):.1e} a token in log-probs, and with "
            f"gradient norms of {checked.gradient_norm} and {ours.gradient_norm}."
        )
    return max(gaps), norm


def race(group: Record, ours: Entry, peers: list[Entry], repeats: int) -> None:
    """Every entry runs once. Then seqtool takes turns with each tool at its faster batch size."""
    entries = [ours, *peers]
    for _ in range(repeats):
        for entry in entries:
            entry.passes.append(entry.run(group))
            progress(f"rollouts, {entry.name}: {entry.passes[-1].seconds:.2f} s")
            check_pass(entry.name, entry.passes[-1], ours.passes[0])
        best: dict[Worker, Entry] = {}
        for entry in entries:
            if entry.worker not in best or entry.median < best[entry.worker].median:
                best[entry.worker] = entry
        entries = list(best.values())


def compare_rollouts(data: Path, repeats: int, with_trl: bool) -> None:
    (group,) = build("groups", PublicText(data, MODEL), scale=0.5)
    prompt, completions = group["prompt_ids"], group["completion_ids"]
    shapes = {"one padded batch": len(completions), "row by row": 1}
    with ExitStack() as stack:
        scorer = stack.enter_context(Worker("scorer-rollouts", model=MODEL))
        ours, peers = Entry("seqtool", scorer, len(completions)), []
        for tool, name in PEERS.items():
            if with_trl or name != "TRL":
                worker = stack.enter_context(Worker(tool, model=MODEL))
                peers += [Entry(f"{name}, {shape}", worker, n) for shape, n in shapes.items()]
        for entry in [ours, *peers]:
            # The first call with gradients includes seqtool's self-check, and reads the weights.
            entry.run({"prompt_ids": prompt[:16], "completion_ids": completions[:2]})
        race(group, ours, peers, repeats)

    lengths = [len(ids) for ids in completions]
    paragraph("### Rollouts")
    paragraph(
        f"Forward and backward on {len(lengths)} rollouts of {min(lengths)} to {max(lengths)} "
        f"tokens after one prompt of {len(prompt)}, with SmolLM2-135M, after a warm-up. No tool "
        "has activation checkpointing or a tuned allocator. A tool's slower shape runs only once."
    )
    header = ["Tool", "Time, s", "seqtool's speed-up", "Log-prob gap a token", "Gradient norm"]
    table(header, [_cells(entry, ours) for entry in [ours, *peers]])
    fastest = min(peers, key=lambda entry: entry.median)
    paragraph(
        f"Speed-up over the fastest peer ({fastest.name}): {fastest.median / ours.median:.2f}x. "
        f"The target is {TARGET}x."
    )


def _cells(entry: Entry, ours: Entry) -> list[str]:
    gap = max(check_pass(entry.name, timed, ours.passes[0])[0] for timed in entry.passes)
    return [
        entry.name,
        spread([timed.seconds for timed in entry.passes]),
        *(["-", "-"] if entry is ours else [f"{entry.median / ours.median:.2f}x", f"{gap:.0e}"]),
        f"{entry.passes[0].gradient_norm:.6f}",
    ]

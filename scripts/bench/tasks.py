"""The `tasks` part of `make bench`: ARC-Easy with SmolLM2-135M, by eval-tasks' code and by lm-eval.

Both start from the rows, so templates and tokenising count. Loading the model does not.
"""

from __future__ import annotations

import statistics
from pathlib import Path

from scripts.bench.inputs import MODELS, fetch_model, public_file
from scripts.bench.markdown import paragraph, progress, spread, table
from scripts.bench.processes import Worker

_ITEMS = {0: 100, 5: 32}  # by the number of fixed shots
_BATCH_SIZES = (1, 4, 16, 64)
_TOLERANCE = 1e-3


def tasks(data: Path, repeats: int, scale: float = 1.0) -> None:
    model, rows = MODELS["SmolLM2-135M"], []
    file = str(public_file(data, "tasks/arc_easy_val.jsonl"))
    fetch_model(model)
    with Worker("seqtool-tasks", model=model) as ours, Worker("lm-eval", model=model) as peer:
        ours.call("arc_easy", file=file, items=2, shots=0)  # warm-up
        peer.call("arc_easy", file=file, items=2, shots=0, batch_size=1)
        for shots, items in _ITEMS.items():
            job = {"file": file, "items": max(round(items * scale), 1), "shots": shots}
            heat = job | {"items": max(job["items"] // 4, 1)}
            heats = {n: peer.call("arc_easy", **heat, batch_size=n)[1] for n in _BATCH_SIZES}
            progress(f"ARC-Easy with {shots} shots, lm-eval's heats: {heats}")
            best = min(heats, key=heats.__getitem__)
            own, theirs = [], []
            for _ in range(repeats):
                found, seconds = ours.call("arc_easy", **job)
                own.append(seconds)
                expected, seconds = peer.call("arc_easy", **job, batch_size=best)
                theirs.append(seconds)
                if (
                    gap := max(abs(a - b) for a, b in zip(found, expected, strict=True))
                ) > _TOLERANCE:
                    raise SystemExit(f"A choice's log-prob differs from lm-eval's by {gap:.2g}.")
            gain = statistics.median(theirs) / statistics.median(own)
            rows.append([shots, job["items"], spread(own), spread(theirs), best, f"{gain:.2f}x"])
    paragraph("### ARC-Easy, SmolLM2-135M")
    table(["Fixed shots", "Items", "seqtool, s", "lm-eval, s", "Its batch size", "Speed-up"], rows)

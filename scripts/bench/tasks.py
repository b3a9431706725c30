"""ARC-Easy in `make bench`, by eval-tasks' code and by lm-eval.

Both start from the rows, so templates and tokenising count. Loading the model does not.
"""

from __future__ import annotations

import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from scripts.bench.inputs import fetch_model, public_file, read_jsonl, write_jsonl
from scripts.bench.markdown import progress, spread, table
from scripts.bench.processes import Worker
from scripts.bench.race import FAR_BEHIND

ITEMS = {0: 100, 5: 32}  # by the number of fixed shots
_POOL = 10
_CHOICES = 4  # of nearly every item
_BATCH_SIZES = (1, 4, 16, 64)
_TOLERANCE = 1e-3


def race_arc_easy(data: Path, model: str, items_by_shots: dict[int, int], repeats: int) -> None:
    lines = []
    file = public_file(data, "tasks/arc_easy_val.jsonl")
    fetch_model(model)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # The last rows stand in for the training split, so that no shot is among the items.
        pool = write_jsonl(folder / "shots.jsonl", read_jsonl(file)[-_POOL:])
        files = {"file": str(file), "shot_file": str(pool)}
        ours = stack.enter_context(Worker("seqtool-tasks", model=model))
        peer = stack.enter_context(Worker("lm-eval", model=model))
        ours.call("arc_easy", **files, items=2, shots=0)  # warm-up
        peer.call("arc_easy", **files, items=2, shots=0, batch_size=1)
        for shots, items in items_by_shots.items():
            job = {**files, "items": items, "shots": shots}
            lines.append([shots, items, *_race(ours, peer, job, repeats)])
    header = ["Fixed shots", "Items", "seqtool, s", "lm-eval, s", "Its batch size", "Speed-up"]
    table([*header, "Largest gap in a choice's log-prob"], lines)


def _race(ours: Worker, peer: Worker, job: dict[str, Any], repeats: int) -> list[str]:
    heat = job | {"items": max(job["items"] // 4, 1)}
    heats = {}
    for size in _BATCH_SIZES:
        _, heats[size] = peer.call("arc_easy", **heat, batch_size=size)
        if heats[size] > min(heats.values()):
            break
        if size >= _CHOICES * heat["items"]:  # A larger size would run the same single batch.
            break
    progress(f"ARC-Easy with {job['shots']} shots, lm-eval's heats: {heats}")
    best = min(heats, key=heats.__getitem__)
    our_times, peer_times = [], []
    gap = 0.0
    for _ in range(repeats):
        scores, seconds = ours.call("arc_easy", **job)
        our_times.append(seconds)
        if not peer_times or min(peer_times) < FAR_BEHIND * statistics.median(our_times):
            expected, seconds = peer.call("arc_easy", **job, batch_size=best)
            peer_times.append(seconds)
        for a, b in zip(scores, expected, strict=True):
            if not abs(a - b) <= _TOLERANCE:
                raise SystemExit(f"A choice's log-prob is {a}, and lm-eval's is {b}.")
            gap = max(gap, abs(a - b))
    gain = statistics.median(peer_times) / statistics.median(our_times)
    return [spread(our_times), spread(peer_times), str(best), f"{gain:.2f}x", f"{gap:.0e}"]

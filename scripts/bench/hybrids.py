"""The `hybrids` part of `make bench`: races on random models that have recurrent layers."""

from __future__ import annotations

import argparse
import statistics
import tempfile
from pathlib import Path

from scripts.bench.inputs import hh_pairs
from scripts.bench.markdown import paragraph, progress, spread, table
from scripts.bench.processes import Worker, save_random_models
from scripts.bench.race import Rules, check_scores, warm_up
from scripts.bench.records import Record, length, requests_of
from scripts.bench.tasks import race_arc_easy
from scripts.bench.trainers import Recipe
from scripts.bench.training import race_trainers
from scripts.bench.workloads import PublicText, build

HYBRIDS = ("deltanet", "mamba2")
RACES = ("arc", "dpo", "text")
_TEXT_WORKLOADS = ("corpus", "docs")
# DPO's first loss is log 2 whatever the model. The second step shows whether the updates agree.
_DPO_STEPS = 2
_DPO_RATE = 1e-5


def hybrids(arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_random_models(Path(folder), arguments.hybrids)
        for name in arguments.hybrids:
            model = str(Path(folder, name))
            if "arc" in arguments.races and "lm-eval" in arguments.peers:
                paragraph(f"### ARC-Easy, {name}")
                race_arc_easy(arguments.data, model, arguments.arc_items, arguments.repeats)
            if "dpo" in arguments.races:
                paragraph(f"### DPO, {name}")
                race_dpo(model, arguments)
            if "text" in arguments.races:
                paragraph(f"### Text without shared prefixes, {name}")
                race_earlier_release(model, arguments)


def race_dpo(model: str, arguments: argparse.Namespace) -> None:
    size = arguments.dpo_batch_size
    pairs = hh_pairs(arguments.data, size * _DPO_STEPS)
    paragraph(f"The first {len(pairs)} hh pairs in steps of {size}, with activation checkpointing.")
    recipe = Recipe("dpo", size, _DPO_STEPS, _DPO_RATE, checkpointing=True)
    micro_batches = [micro for micro in range(1, size + 1) if size % micro == 0]
    race_trainers(model, recipe, pairs, micro_batches, arguments.dpo_repeats)


def race_earlier_release(model: str, arguments: argparse.Namespace) -> None:
    if arguments.earlier is None:
        paragraph("Not run: it needs --earlier, a clone of the release to compare with.")
        return
    source = PublicText(arguments.data, model)
    rows = []
    with (
        Worker("seqtool", model=model) as current,
        Worker("seqtool", clone=arguments.earlier, model=model) as earlier,
    ):
        warm_up(current)
        warm_up(earlier)
        for workload in _TEXT_WORKLOADS:
            records = build(workload, source, arguments.scale)
            rows.append([workload, *_take_turns(current, earlier, records, arguments.repeats)])
    header = ["Workload", "Tokens", "seqtool, s", f"{arguments.earlier.resolve().name}, s"]
    table([*header, "Speed-up", "Largest score gap a token"], rows)


def _take_turns(current: Worker, earlier: Worker, records: list[Record], repeats: int) -> list[str]:
    requests = requests_of(records)
    current_times = []
    earlier_times = []
    gaps = []
    for _ in range(repeats):
        scores, seconds = current.call("score", records=records)
        current_times.append(seconds)
        earlier_scores, seconds = earlier.call("score", records=records)
        earlier_times.append(seconds)
        gaps.append(
            check_scores("the earlier release", requests, earlier_scores, scores, Rules.tolerance)
        )
        progress(f"seqtool: {current_times[-1]:.2f} s, the earlier release: {seconds:.2f} s")
    tokens = sum(map(length, requests))
    gain = statistics.median(earlier_times) / statistics.median(current_times)
    times = [spread(current_times), spread(earlier_times)]
    return [f"{tokens:,}", *times, f"{gain:.2f}x", f"{max(gaps):.0e}"]

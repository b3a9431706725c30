"""`make bench`: seqtool's scoring beside transformers, lm-eval, minicons and inference engines.

Every tool gets the same token ids, fp32 weights and threads, in a process of its own that loads
the model once. Heats on a sample choose each peer's batch size. Then seqtool and the fastest peer
(or more, with --finalists) take turns on the whole workload. Every run's scores are checked.
The engines are OpenVINO and CTranslate2. Each part prints its table as soon as it ends.

    python -m scripts.bench.scoring --data DATA --tools seqtool --parts speed   # needs no peer

The hybrids part runs only when --parts names it. It races two random models with recurrent layers:
ARC-Easy against lm-eval, DPO against TRL, and text without shared prefixes against the release in
the folder --earlier.
"""

from __future__ import annotations

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

from scripts.bench.commands import peer_command, seqtool_command
from scripts.bench.host import host
from scripts.bench.hybrids import HYBRIDS, RACES, hybrids
from scripts.bench.inputs import MODELS, count, make_parser
from scripts.bench.markdown import machine, paragraph, progress, table
from scripts.bench.peers import ENGINES, PYTORCH_PEERS, Peers
from scripts.bench.processes import Worker, set_threads
from scripts.bench.race import Entry, Result, Rules, check_scores, race, warm_up
from scripts.bench.race_tables import print_races, report_progress
from scripts.bench.records import Record, length, requests_of
from scripts.bench.stored_reference import stored_reference
from scripts.bench.tasks import ITEMS, race_arc_easy
from scripts.bench.workloads import WORKLOADS, PublicText, build, describe, window

TOOLS = ("seqtool", *PYTORCH_PEERS, *ENGINES)
PARTS = ("speed", "commands", "memory", "reference", "tasks", "hybrids", "host")


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    choices = {"parts": PARTS, "models": MODELS, "workloads": WORKLOADS, "tools": TOOLS}
    choices |= {"hybrids": HYBRIDS, "races": RACES}
    for name, known in choices.items():
        parser.add_argument(f"--{name}", nargs="+", choices=list(known), default=list(known))
    parser.set_defaults(parts=[part for part in PARTS if part != "hybrids"])
    parser.add_argument("--repeats", type=count, default=3)
    parser.add_argument("--batch-sizes", type=count, nargs="+", default=[1, 4, 8])
    parser.add_argument("--finalists", type=count, default=1, help="peers timed in full")
    parser.add_argument("--scale", type=float, default=1.0, help="times each workload's records")
    parser.add_argument("--document-tokens", type=count, default=8192, help="of the memory part")
    parser.add_argument(
        "--arc-items", type=count, nargs=2, help="of ARC-Easy, without shots and with five"
    )
    parser.add_argument("--dpo-batch-size", type=count, default=8, help="pairs in each of 2 steps")
    parser.add_argument("--dpo-repeats", type=count, default=1)
    parser.add_argument("--earlier", type=Path, help="a clone of an earlier release")
    arguments = parser.parse_args()
    if arguments.earlier and not (arguments.earlier / "seqtool" / "__init__.py").is_file():
        parser.error(f"--earlier must be a clone of seqtool, and {arguments.earlier} is not")
    items = arguments.arc_items or [max(round(n * arguments.scale), 1) for n in ITEMS.values()]
    arguments.arc_items = dict(zip(ITEMS, items, strict=True))
    if "seqtool" not in arguments.tools:
        parser.error("--tools must include seqtool: the others are checked against it")
    if "commands" in arguments.parts and "speed" not in arguments.parts:
        parser.error("the commands part needs the speed part, for its engine times")
    arguments.peers = [tool for tool in TOOLS[1:] if tool in arguments.tools]
    return arguments


def speed(name: str, arguments: argparse.Namespace, peers: Peers, rules: Rules) -> None:
    model = MODELS[name]
    source = PublicText(arguments.data, model)
    workloads, results = {}, {}
    for workload in arguments.workloads:
        source.rewind()
        records = build(workload, source, arguments.scale)
        if max(map(length, requests_of(records))) <= source.context:
            workloads[workload] = records
    if not workloads:
        return
    with ExitStack() as stack:
        floor = stack.enter_context(Worker("floor"))
        seqtool = stack.enter_context(Worker("seqtool", model=model))
        workers = [stack.enter_context(peers.start(tool, model)) for tool in arguments.peers]
        for worker in [seqtool, *workers]:
            warm_up(worker)
        for workload, records in workloads.items():
            progress(f"{name}, {workload}")
            results[workload] = race(model, records, seqtool, workers, floor, rules)
            report_progress(workload, results[workload])
    print_races(name, results)
    if "commands" in arguments.parts:  # start-up is the same for all, so one workload shows it
        workload = "docs" if "docs" in workloads else next(iter(workloads))
        commands(model, workload, workloads[workload], results[workload], peers, rules)


def commands(
    model: str, name: str, records: list[Record], result: Result, peers: Peers, rules: Rules
) -> None:
    runs = [(result.seqtool, *seqtool_command(model, records))]
    for peer in result.peers:
        if peer.seconds and peer.admitted:
            runs.append((peer, *peer_command(peers, peer.tool, model, records, peer.batch_size)))
    rows = []
    for entry, scores, usage in runs:
        check_scores(entry.tool, result.requests, scores, result.scores, rules.tolerance)
        figures = (entry.median, usage.seconds, usage.peak_gb)
        rows.append([entry.tool, *(f"{figure:.2f}" for figure in figures)])
    table([f"One run of {name}", "Engine, s", "Whole command, s", "Peak RSS, GB"], rows)


def memory(arguments: argparse.Namespace, peers: Peers, rules: Rules) -> None:
    model, tokens = MODELS["SmolLM2-135M"], arguments.document_tokens
    records = [window(PublicText(arguments.data, model), tokens)]
    expected, ours = seqtool_command(model, records, f"protocol.window={tokens}")
    rows = [["seqtool", f"{ours.peak_gb:.2f}", "-", f"{ours.seconds:.1f}"]]
    for peer in arguments.peers:
        if peer == "openvino-streams":  # One row takes one stream.
            continue
        scores, usage = peer_command(peers, peer, model, records, 1)
        progress(f"memory, {peer}: {usage.peak_gb:.2f} GB, and seqtool {ours.peak_gb:.2f} GB")
        entry = Entry(peer)
        entry.check(requests_of(records), scores, expected, rules.tolerance)
        share = f"{ours.peak_gb / usage.peak_gb:.0%}" if entry.admitted else "not admitted"
        rows.append([peer, f"{usage.peak_gb:.2f}", share, f"{usage.seconds:.1f}"])
    paragraph(f"### One {tokens:,}-token document in one window, SmolLM2-135M")
    table(["Tool", "Peak RSS, GB", "seqtool's share of it", "Whole command, s"], rows)


def main() -> None:
    arguments = parse_arguments()
    set_threads(arguments.threads)
    rules = Rules(arguments.repeats, arguments.batch_sizes, arguments.finalists)
    paragraph(f"{machine(arguments.threads)}; fp32; timed runs: {rules.repeats}.")
    with tempfile.TemporaryDirectory() as folder:
        peers = Peers(Path(folder), arguments.threads)
        if "speed" in arguments.parts:
            rows = [[name, describe(name, arguments.scale)] for name in arguments.workloads]
            table(["Workload", "Records"], rows)
            for name in arguments.models:
                speed(name, arguments, peers, rules)
        if "memory" in arguments.parts:
            memory(arguments, peers, rules)
    if "reference" in arguments.parts:
        stored_reference(arguments.data, arguments.scale)
    if "tasks" in arguments.parts and "lm-eval" in arguments.peers:
        paragraph("### ARC-Easy, SmolLM2-135M")
        model = MODELS["SmolLM2-135M"]
        race_arc_easy(arguments.data, model, arguments.arc_items, arguments.repeats)
    if "hybrids" in arguments.parts:
        hybrids(arguments)
    if "host" in arguments.parts:  # last, since it changes this process's allocator
        host()


if __name__ == "__main__":
    main()

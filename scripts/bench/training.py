"""`make bench-train`: seqtool's training beside TRL's and plain transformers loops.

sft, dpo  Steps on hh pairs with SmolLM2-135M. seqtool and TRL take the same steps on the same
          batches, and their losses are checked equal. TRL tries its micro-batch sizes until one is
          slower than the one before, and its best run counts. With --repeats the two then take
          turns. Every run has a fresh process, for its peak RSS. The floor counts no recomputation.
rollouts  The time of forward and backward on 8 rollouts after one prompt, by Scorer.log_probs.
distill   The peak RSS of a step of distillation on 4,096 tokens.
qlora     The peak RSS of a step of LoRA on a random model of 220M weights in fp32, int8 and nf4.

--steps, --batch-size, --micro-batches and --checkpointing apply to sft and dpo only.
"""

from __future__ import annotations

import argparse
import statistics

from scripts.bench.distillation import compare_distillation
from scripts.bench.inputs import count, hh_pairs, make_parser
from scripts.bench.markdown import machine, paragraph, progress, spread, table
from scripts.bench.processes import Worker, set_threads
from scripts.bench.qlora import compare_qlora
from scripts.bench.rollouts import compare_rollouts
from scripts.bench.trainers import LOSS_TOLERANCE, MODEL, OBJECTIVES, Recipe, Run, train
from scripts.bench.training_floor import TrainingFloor
from scripts.bench.workloads import PublicText

PARTS = (*OBJECTIVES, "rollouts", "distill", "qlora")
TOOLS = ("seqtool", "trl")
RATES = {"sft": 2e-5, "dpo": 1e-6}  # both tools' defaults


def race_trainers(
    model: str,
    recipe: Recipe,
    pairs: list[dict[str, str]],
    micro_batches: list[int],
    repeats: int,
    floor: TrainingFloor | None = None,
) -> None:
    """Print a table of seqtool's runs and TRL's. Without `micro_batches`, TRL does not run."""
    floor_seconds = []

    def run(tool: str, **options: int) -> Run:
        if floor:
            floor_seconds.append(floor.measure())
        trained = train(tool, recipe, pairs, model, **options)
        progress(f"{recipe.objective}, {tool} {options or ''}: {trained.seconds:.1f} s")
        return trained

    ours = [run("seqtool-train")]
    peer_runs: dict[int, list[Run]] = {}
    best = None
    for size in sorted(micro_batches):
        peer_runs[size] = [run("trl", micro_batch=size)]
        if best and peer_runs[size][0].seconds > peer_runs[best][0].seconds:
            break
        best = size
    for _ in range(repeats - 1):
        ours.append(run("seqtool-train"))
        if best:
            peer_runs[best].append(run("trl", micro_batch=best))

    named = {"seqtool": ours} | {
        f"TRL, micro-batch {size}": runs for size, runs in peer_runs.items()
    }
    header = ["Tool", "Time, s", "seqtool's speed-up", "Whole process, s", "Peak RSS, GB", "Losses"]
    rows = [[name, *_cells(runs, ours)] for name, runs in named.items()]
    if floor:
        header.insert(2, "Share of the floor")
        for row, runs in zip(rows, named.values(), strict=True):
            seconds = statistics.median(timed.seconds for timed in runs)
            row.insert(2, f"{statistics.median(floor_seconds) / seconds:.0%}")
    table(header, rows)
    for name, runs in named.items():
        for peer_run in runs:
            both = zip(peer_run.losses, ours[0].losses, strict=True)
            if not all(abs(a - b) <= LOSS_TOLERANCE for a, b in both):
                raise SystemExit(
                    f"Losses differ: {name} {peer_run.losses}, seqtool {ours[0].losses}."
                )


def _cells(runs: list[Run], ours: list[Run]) -> list[str]:
    time, our_time = (
        statistics.median(run.seconds for run in tool_runs) for tool_runs in (runs, ours)
    )
    return [
        spread([run.seconds for run in runs]),
        "-" if runs is ours else f"{time / our_time:.2f}x",
        spread([run.whole_seconds for run in runs]),
        f"{max(run.peak_gb for run in runs):.2f}",
        ", ".join(f"{loss:.5f}" for loss in runs[0].losses),
    ]


def compare_trainers(objectives: list[str], arguments: argparse.Namespace) -> None:
    size, steps = arguments.batch_size, arguments.steps
    pairs = hh_pairs(arguments.data, size * steps)
    paragraph(
        f"SmolLM2-135M on the first {len(pairs)} hh pairs in steps of {size}; activation "
        f"checkpointing {'on' if arguments.checkpointing else 'off'}; runs: "
        f"{arguments.repeats or 1}. Time covers the steps and DPO's reference pass. The whole "
        "process adds start-up, and for seqtool saving the model."
    )
    micro_batches = arguments.micro_batches if "trl" in arguments.tools else []
    source = PublicText(arguments.data, MODEL)
    with Worker("floor") as worker:
        for objective in objectives:
            paragraph(f"### {objective.upper()}")
            recipe = Recipe(objective, size, steps, RATES[objective], arguments.checkpointing)
            floor = TrainingFloor(worker, MODEL, recipe, source)
            race_trainers(MODEL, recipe, pairs, micro_batches, arguments.repeats or 1, floor)
            paragraph(
                f"The floor is {2 * floor.multiply_adds / 1e9:,.0f} GFLOP at "
                f"{2 * statistics.median(floor.rates) / 1e9:,.0f} GFLOP/s, the median of the "
                "matmul rates measured before each run."
            )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--parts", "--objectives", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--repeats", type=count, help="1 by default, and 3 for rollouts")
    parser.add_argument("--steps", type=count, default=2)
    parser.add_argument("--batch-size", type=count, default=8, help="pairs in a step")
    parser.add_argument("--micro-batches", type=count, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument(
        "--checkpointing",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="of activations, in both tools; off, which is faster for both",
    )
    arguments = parser.parse_args()
    size = arguments.batch_size
    arguments.micro_batches = [micro for micro in arguments.micro_batches if size % micro == 0]
    if "seqtool" not in arguments.tools or not arguments.micro_batches:
        parser.error("--tools must include seqtool, and a micro-batch size divide --batch-size")
    set_threads(arguments.threads)
    paragraph(f"{machine(arguments.threads)}; fp32.")
    objectives = [part for part in arguments.parts if part in OBJECTIVES]
    if objectives:
        compare_trainers(objectives, arguments)
    if "rollouts" in arguments.parts:
        compare_rollouts(arguments.data, arguments.repeats or 3, "trl" in arguments.tools)
    if "distill" in arguments.parts:
        compare_distillation(arguments.data)
    if "qlora" in arguments.parts:
        compare_qlora(arguments.data)


if __name__ == "__main__":
    main()

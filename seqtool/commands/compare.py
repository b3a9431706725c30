"""seqtool compare: is one finished run better than another? It imports no torch."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from rich.console import Console

from seqtool.compare.comparison import compare
from seqtool.compare.curves import curves, families
from seqtool.compare.item_comparison import compare_items
from seqtool.compare.item_runs import ItemRun
from seqtool.compare.runs import EvalResult, Finished, find_runs, holds_only_training, refusal
from seqtool.compare.train_comparison import compare_training
from seqtool.compare.train_runs import TrainRun
from seqtool.errors import ConfigError
from seqtool.messages import printable, say, warn
from seqtool.report.compared import Paired, Trained, letter
from seqtool.report.console import results_console
from seqtool.report.console.compare_table import print_comparison, print_item_comparison
from seqtool.report.console.curve_table import print_curves
from seqtool.report.console.train_comparison import print_training
from seqtool.report.pages.compare_page import NAME, default_place, is_free, write_comparison
from seqtool.runtime.files import FORMAT_VERSION

EXAMPLES = """examples:
  seqtool compare runs/base runs/tuned
  seqtool compare runs/sweep --json
  seqtool compare curve/ppl curve/tasks --page curve.html"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}\n{self.format_usage().strip()}")


def main(argv: list[str]) -> int:
    try:
        arguments = _parser().parse_intermixed_args(argv)
    except SystemExit:  # --help
        return 0
    scored, training, sweeps = _read(arguments.folders, arguments.train)

    letters = map(letter, range(len(training) + len(scored)))
    trained = None
    if training:
        trained = Trained(training, [next(letters) for _ in training], compare_training(training))
    paired = []
    for runs in families(scored):
        if len(runs) < 2:
            raise _alone(runs[0], [*scored, *training])
        comparisons = [_compared(runs[0], run) for run in runs[1:]]
        paired.append(
            Paired(runs, [next(letters) for _ in runs], comparisons, curves(runs, sweeps))
        )
    page = None if arguments.no_page else _page(arguments.page, arguments.folders, paired, trained)

    if arguments.json:
        content = {
            "format_version": FORMAT_VERSION,
            "comparisons": [each for family in paired for each in family.comparisons],
            **({"training": trained.comparison} if trained else {}),
            "page": page and str(page),
        }
        print(json.dumps(content, allow_nan=False, indent=2))
        return 0
    console = results_console()
    _print(console, paired, trained)
    if page:
        console.print(f"\nThe page is {printable(str(page))}", soft_wrap=True)
    return 0


def _parser() -> _Parser:
    parser = _Parser(
        prog="seqtool compare",
        description="Compare runs of eval-ppl, eval-tasks or score-logprobs with the first, by a\n"
        "paired difference, or training runs by their settings and held-out figures.\n"
        "A page shows the differences, or curves over the steps of checkpoints.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("folders", nargs="+", type=Path, metavar="RUN_DIR", help="a run or a sweep")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    page = parser.add_mutually_exclusive_group()
    page.add_argument(
        "--page", type=Path, metavar="FILE", help=f"instead of {NAME} in or beside the folders"
    )
    page.add_argument("--no-page", action="store_true", help="write no page")
    parser.add_argument(
        "--train", action="store_true", help="take training runs, not the evaluations inside them"
    )
    return parser


def _read(
    folders: list[Path], prefer_training: bool
) -> tuple[list[Finished], list[TrainRun], dict[Path, Path]]:
    """The scoring runs, the training runs, and a map from each job's folder to its sweep's."""
    prefer_training = prefer_training or any(map(holds_only_training, folders))
    runs: list[Finished | TrainRun] = []
    sweeps: dict[Path, Path] = {}
    for folder in folders:
        finished, unfinished = find_runs(folder, prefer_training)
        runs += finished
        sweeps |= {run.folder: folder for run in finished if len(finished) > 1}
        for job in unfinished:
            say(f"Warning: {job} has no results, and is left out.")
        if (folder / "train.json").exists() and not isinstance(finished[0], TrainRun):
            say(f"Taking the evaluations in {folder}. For the training run itself, add --train.")
    scored = [run for run in runs if not isinstance(run, TrainRun)]
    return scored, [run for run in runs if isinstance(run, TrainRun)], sweeps


def _alone(run: Finished, everything: Sequence[Finished | TrainRun]) -> Exception:
    """Why a run with no other of its kind cannot be compared."""
    other = next((each for each in everything if each is not run), None)
    if other is None:
        return ConfigError(f"compare needs two runs or more, and found only {run.folder}.")
    problem = f"one is of {run.command}, and one of {other.command}"
    return refusal(run, other, problem, [f"Give a second run of {run.command}, or leave it out."])


def _compared(first: Finished, other: Finished) -> dict[str, Any]:
    if isinstance(first, EvalResult) and isinstance(other, EvalResult):
        return compare(first, other)
    assert isinstance(first, ItemRun) and isinstance(other, ItemRun)
    return compare_items(first, other)


def _page(
    asked: Path | None, folders: list[Path], paired: list[Paired], trained: Trained | None
) -> Path | None:
    """Write the page, and return its path. A failure is an error only if `--page` was given."""
    path = asked.expanduser() if asked else default_place(folders)
    try:
        path = path / NAME if asked and path.is_dir() else path
        if is_free(path):
            write_comparison(path, folders, paired, trained)
            return path
        problem = f"{path} is not a page of compare's, so it is left as it is."
    except OSError as error:
        problem = f"{path} cannot be written: {error.strerror or error}."
    if asked:
        raise ConfigError(f"--page: {problem} Choose another place.")
    warn(f"Warning: there is no page. {problem} Choose another place with --page.")
    return None


def _print(console: Console, paired: list[Paired], trained: Trained | None) -> None:
    parts: list[Paired | Trained] = [*filter(None, [trained]), *paired]
    for part in parts:
        if part is not parts[0]:
            console.print()
        for name, run in zip(part.letters, part.runs, strict=True):
            console.print(printable(f"{name}  {run.folder}  ({run.title})"), soft_wrap=True)
        if isinstance(part, Trained):
            print_training(console, part)
            continue
        if part.curves and len(part.runs) > 2:
            print_curves(console, part)
            continue
        show = print_comparison if isinstance(part.runs[0], EvalResult) else print_item_comparison
        for name, comparison in zip(part.letters[1:], part.comparisons, strict=True):
            console.print()
            show(console, comparison, name, part.letters[0])

"""seqtool compare: is one finished run better than another? It imports no torch."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from seqtool.compare.families import Family, compare_family, split_into_families
from seqtool.compare.runs import ScoringRun, find_runs, holds_only_training, refusal
from seqtool.compare.training import TrainingComparison, TrainRun, compare_training
from seqtool.config.fields import Command
from seqtool.errors import ConfigError
from seqtool.messages import say, warn
from seqtool.report.compare import comparison_report
from seqtool.report.console.render import print_report
from seqtool.report.pages.render import write_page
from seqtool.report.views import Card, Note, Report
from seqtool.runs.outputs import COMPARE_PAGE, TRAIN_RECORD
from seqtool.runtime.files import FORMAT_VERSION, file_start

EXAMPLES = """examples:
  seqtool compare runs/base runs/tuned
  seqtool compare runs/sweep --json
  seqtool compare curve/ppl curve/tasks --page curve.html"""

_PAGE_MARK = b'<meta name="generator" content="seqtool compare">'  # in the head of its page


def main(argv: list[str]) -> int:
    try:
        arguments = _parser().parse_intermixed_args(argv)
    except SystemExit:  # argparse has printed --help.
        return 0
    scoring_runs, training_runs = _read_runs(arguments.folders, arguments.train)

    training = compare_training(training_runs) if training_runs else None
    families = []
    for runs in split_into_families(scoring_runs):
        if len(runs) < 2:
            raise _lone_run_error(runs[0], [*scoring_runs, *training_runs])
        families.append(compare_family(runs))

    report = comparison_report(arguments.folders, training, families)
    page = None
    if not arguments.no_page:
        page = _save_page(report, arguments.page, arguments.folders)

    if arguments.json:
        print(json.dumps(_json_content(training, families, page), allow_nan=False, indent=2))
        return 0
    if page:
        report.views.append(Card([Note(f"The page is {page}", "plain", has_path=True)]))
    print_report(report)
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}\n{self.format_usage().strip()}")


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
        "--page",
        type=Path,
        metavar="FILE",
        help=f"instead of {COMPARE_PAGE} in or beside the folders",
    )
    page.add_argument("--no-page", action="store_true", help="write no page")
    parser.add_argument(
        "--train", action="store_true", help="take training runs, not the evaluations inside them"
    )
    return parser


def _read_runs(
    folders: Sequence[Path], prefer_training: bool
) -> tuple[list[ScoringRun], list[TrainRun]]:
    # Beside a training run that has no evaluations, the others are meant as training runs too.
    prefer_training = prefer_training or any(map(holds_only_training, folders))
    scoring_runs = []
    training_runs = []
    for folder in folders:
        records, unfinished = find_runs(folder, prefer_training)
        sweep = folder if len(records) > 1 else None
        for record in records:
            if record.command == Command.TRAIN:
                training_runs.append(TrainRun.from_record(record))
            else:
                scoring_runs.append(ScoringRun.from_record(record, sweep))
        for job in unfinished:
            warn(f"Warning: {job} has no results, and is left out.")
        if (folder / TRAIN_RECORD).exists() and records[0].command != Command.TRAIN:
            say(f"Taking the evaluations in {folder}. For the training run itself, add --train.")
    return scoring_runs, training_runs


def _lone_run_error(run: ScoringRun, all_runs: Sequence[ScoringRun | TrainRun]) -> Exception:
    """Say why a run with no other of its command cannot be compared."""
    others = [other for other in all_runs if other is not run]
    if not others:
        return ConfigError(f"compare needs two runs or more, and found only {run.folder}.")
    command = run.record.command
    problem = f"one is of {command}, and one of {others[0].record.command}"
    advice = f"Give a second run of {command}, or leave it out."
    return refusal(run.folder, others[0].folder, problem, [advice])


def _save_page(report: Report, asked: Path | None, folders: Sequence[Path]) -> Path | None:
    """Write the page, and return its path. A failure is an error only if `--page` was given."""
    path = asked.expanduser() if asked else _default_folder(folders) / COMPARE_PAGE
    try:
        if asked and path.is_dir():
            path = path / COMPARE_PAGE
        if not os.path.lexists(path) or _is_comparison_page(path):
            write_page(path, report)
            return path
        problem = f"{path} is not a page of compare's, so it is left as it is."
    except OSError as error:
        problem = f"{path} cannot be written: {error.strerror or error}."
    if asked:
        raise ConfigError(f"--page: {problem} Choose another place.")
    warn(f"Warning: there is no page. {problem} Choose another place with --page.")
    return None


def _default_folder(folders: Sequence[Path]) -> Path:
    """Return the folders' parent if several share one, and otherwise the first of them."""
    parents = {os.path.dirname(os.path.abspath(folder)) for folder in folders}
    if len(set(folders)) > 1 and len(parents) == 1:
        return Path(os.path.normpath(folders[0] / os.pardir))
    return folders[0]


def _is_comparison_page(path: Path) -> bool:
    return path.is_file() and not path.is_symlink() and _PAGE_MARK in file_start(path, 1024)


def _json_content(
    training: TrainingComparison | None, families: Sequence[Family], page: Path | None
) -> dict[str, Any]:
    content: dict[str, Any] = {"format_version": FORMAT_VERSION, "comparisons": []}
    for family in families:
        content["comparisons"] += family.comparisons.values()
    if training is not None:
        content["training"] = training.to_json()
    content["page"] = str(page) if page else None
    return content

"""seqtool compare: is one finished run better than another? It imports no torch."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from seqtool.commands.arguments import Parser
from seqtool.compare.families import Family, compare_family, split_into_families
from seqtool.compare.lm_eval_pairs import LmEvalFamily, compare_lm_eval_family, split_by_tasks
from seqtool.compare.lm_eval_runs import LmEvalRun, read_lm_eval_runs, results_files
from seqtool.compare.runs import ScoringRun, find_runs, holds_only_training, holds_runs, refusal
from seqtool.compare.summaries import summary_of
from seqtool.compare.training import TrainingComparison, TrainRun, compare_training
from seqtool.config.fields import Command
from seqtool.errors import ConfigError
from seqtool.messages import say, warn
from seqtool.report.compare import comparison_report, model_card_views
from seqtool.report.console.render import print_report
from seqtool.report.markdown import render_markdown
from seqtool.report.pages.render import write_page
from seqtool.report.views import Card, Note, Report
from seqtool.runs.outputs import COMPARE_PAGE, TRAIN_RECORD, is_comparison_page
from seqtool.runtime.files import FORMAT_VERSION

EXAMPLES = """examples:
  seqtool compare runs/base runs/tuned
  seqtool compare runs/sweep --json
  seqtool compare curve/ppl curve/tasks --page curve.html
  seqtool compare lm-eval-output --markdown"""


@dataclass
class _Runs:
    """These are the finished runs in the given folders, by the way in which they are compared."""

    scoring: list[ScoringRun] = field(default_factory=list)
    training: list[TrainRun] = field(default_factory=list)
    lm_eval: list[LmEvalRun] = field(default_factory=list)


def main(argv: list[str]) -> int:
    try:
        arguments = _parser().parse_intermixed_args(argv)
    except SystemExit:  # argparse has printed --help.
        return 0
    runs = _read_runs(arguments.folders, arguments.train)
    training = compare_training(runs.training) if runs.training else None
    families = _families(runs, arguments.markdown)

    report = comparison_report(arguments.folders, training, families)
    page = None
    if arguments.page or not (arguments.no_page or arguments.markdown):
        page = _save_page(report, arguments.page, arguments.folders)

    if arguments.markdown:
        print(render_markdown(model_card_views(training, families)))
        return 0
    if arguments.json:
        print(json.dumps(_json_content(training, families, page), allow_nan=False, indent=2))
        return 0
    if page:
        report.views.append(Card([Note(f"The page is {page}", "plain", has_path=True)]))
    print_report(report)
    return 0


def _parser() -> Parser:
    parser = Parser(
        prog="seqtool compare",
        description="Compare runs of eval-ppl, eval-tasks, score-logprobs or lm-eval with the\n"
        "first, by a paired difference, or training runs by their settings and held-out\n"
        "figures. A page shows the differences, or curves over the steps of checkpoints.\n"
        "lm-eval must have run with --log_samples. One run alone shows its own figures.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("folders", nargs="+", type=Path, metavar="RUN_DIR", help="a run or a sweep")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print JSON instead of tables")
    output.add_argument("--markdown", action="store_true", help="print tables for a model card")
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


def _read_runs(folders: Sequence[Path], prefer_training: bool) -> _Runs:
    # Beside a training run that has no evaluations, the others are meant as training runs too.
    prefer_training = prefer_training or any(map(holds_only_training, folders))
    runs = _Runs()
    for folder in folders:
        lm_eval_files = results_files(folder)
        if lm_eval_files and not holds_runs(folder):
            lm_eval_runs = read_lm_eval_runs(folder)
            if lm_eval_runs:
                runs.lm_eval += lm_eval_runs
                continue
        records, unfinished = find_runs(folder, prefer_training)
        sweep = folder if len(records) > 1 else None
        for record in records:
            if record.command == Command.TRAIN:
                runs.training.append(TrainRun.from_record(record))
            else:
                runs.scoring.append(ScoringRun.from_record(record, sweep))
        for job in unfinished:
            warn(f"Warning: {job} has no results, and is left out.")
        if (folder / TRAIN_RECORD).exists() and records[0].command != Command.TRAIN:
            say(f"Taking the evaluations in {folder}. For the training run itself, add --train.")
        if lm_eval_files:
            say(f"Taking seqtool's runs in {folder}. For lm-eval's, name {lm_eval_files[0]}.")
    return runs


def _families(runs: _Runs, for_card: bool) -> list[Family | LmEvalFamily]:
    """Compare the runs. Only a model card may have one among them that pairs with no other."""
    families: list[Family | LmEvalFamily] = []
    for scoring_runs in split_into_families(runs.scoring, for_card):
        families.append(compare_family(scoring_runs))
    for lm_eval_runs in split_by_tasks(runs.lm_eval):
        families.append(compare_lm_eval_family(lm_eval_runs))
    if not for_card:
        for family in families:
            if len(family.runs) == 1:
                _check_is_alone(family.runs[0], runs)
    return families


def _check_is_alone(run: ScoringRun | LmEvalRun, runs: _Runs) -> None:
    """Refuse a run that pairs with no other, unless no other was given."""
    if isinstance(run, LmEvalRun):
        for rival in runs.lm_eval:
            if rival is not run:
                names = f"{list(run.tasks)} and {list(rival.tasks)}"
                raise refusal(run.folder, rival.folder, "they have no task in common", [names])
    everything: list[ScoringRun | TrainRun | LmEvalRun]
    everything = [*runs.scoring, *runs.training, *runs.lm_eval]
    for other in everything:
        if other is not run:
            problem = f"one is of {_command_of(run)}, and one of {_command_of(other)}"
            advice = f"Give a second run of {_command_of(run)}, or leave it out."
            raise refusal(run.folder, other.folder, problem, [advice])


def _command_of(run: ScoringRun | TrainRun | LmEvalRun) -> str:
    return "lm-eval" if isinstance(run, LmEvalRun) else str(run.record.command)


def _save_page(report: Report, asked: Path | None, folders: Sequence[Path]) -> Path | None:
    """Write the page, and return its path. A failure is an error only if `--page` was given."""
    path = asked.expanduser() if asked else _default_folder(folders) / COMPARE_PAGE
    try:
        if asked and path.is_dir():
            path = path / COMPARE_PAGE
        if not os.path.lexists(path) or is_comparison_page(path):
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
    if folders[0].is_file():  # It is one of lm-eval's results files.
        return folders[0].parent
    if len(set(folders)) > 1 and len(parents) == 1:
        return Path(os.path.normpath(folders[0] / os.pardir))
    return folders[0]


def _json_content(
    training: TrainingComparison | None,
    families: Sequence[Family | LmEvalFamily],
    page: Path | None,
) -> dict[str, Any]:
    content: dict[str, Any] = {"format_version": FORMAT_VERSION, "comparisons": []}
    for family in families:
        content["comparisons"] += family.comparisons.values()
        if len(family.runs) == 1:
            content |= summary_of(family.runs[0]).to_json()
    if training is not None:
        content["training"] = training.to_json()
    content["page"] = str(page) if page else None
    return content

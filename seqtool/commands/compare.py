"""seqtool compare: is one finished run better than another? It imports no torch."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any, NoReturn

from seqtool.errors import ConfigError
from seqtool.metrics.comparison import compare
from seqtool.metrics.item_comparison import compare_items
from seqtool.metrics.item_runs import ItemRun
from seqtool.metrics.runs import EvalResult, Finished, find_runs, refusal
from seqtool.report.console import results_console, say
from seqtool.report.console.compare_table import print_comparison, print_item_comparison
from seqtool.report.figures import printable
from seqtool.runtime.files import FORMAT_VERSION

EXAMPLES = """examples:
  seqtool compare runs/base runs/tuned
  seqtool compare runs/sweep --json"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}\n{self.format_usage().strip()}")


def main(argv: list[str]) -> int:
    parser = _Parser(
        prog="seqtool compare",
        description="Compare runs of eval-ppl, eval-tasks or score-logprobs with the first, "
        "by a paired difference.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("folders", nargs="+", type=Path, metavar="RUN_DIR", help="a run or a sweep")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    try:
        arguments = parser.parse_intermixed_args(argv)
    except SystemExit:  # --help
        return 0

    runs: list[Finished] = []
    for folder in arguments.folders:
        finished, unfinished = find_runs(folder)
        runs += finished
        for job in unfinished:
            say(f"Warning: {job} has no results, and is left out.")
    if len(runs) < 2:
        raise ConfigError(f"compare needs two runs or more, and found only {runs[0].folder}.")
    comparisons = [_compared(runs[0], run) for run in runs[1:]]

    if arguments.json:
        content = {"format_version": FORMAT_VERSION, "comparisons": comparisons}
        print(json.dumps(content, allow_nan=False, indent=2))
        return 0
    console = results_console()
    for number, run in enumerate(runs):
        console.print(printable(f"{_letter(number)}  {run.folder}  ({run.title})"), soft_wrap=True)
    for number, comparison in enumerate(comparisons, 1):
        console.print()
        show = print_comparison if isinstance(runs[0], EvalResult) else print_item_comparison
        show(console, comparison, _letter(number))
    return 0


def _compared(first: Finished, other: Finished) -> dict[str, Any]:
    if isinstance(first, EvalResult) and isinstance(other, EvalResult):
        return compare(first, other)
    if isinstance(first, ItemRun) and isinstance(other, ItemRun) and type(first) is type(other):
        return compare_items(first, other)
    raise refusal(first, other, f"one is of {first.command}, and one of {other.command}", [])


def _letter(number: int) -> str:
    """A to Z, then A1 to Z1, and so on."""
    return chr(ord("A") + number % 26) + str(number // 26 or "")

"""seqtool compare: is one finished eval-ppl run better than another? It imports no torch."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import NoReturn

from seqtool.errors import ConfigError
from seqtool.metrics.comparison import compare
from seqtool.metrics.runs import EvalResult, find_runs
from seqtool.report.console import results_console, say
from seqtool.report.console.compare_table import print_comparison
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
        description="Compare eval-ppl runs with the first, by a paired difference.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("folders", nargs="+", type=Path, metavar="RUN_DIR", help="a run or a sweep")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    try:
        arguments = parser.parse_intermixed_args(argv)
    except SystemExit:  # --help
        return 0

    runs: list[EvalResult] = []
    for folder in arguments.folders:
        finished, unfinished = find_runs(folder)
        runs += finished
        for job in unfinished:
            say(f"Warning: {job} has no results, and is left out.")
    if len(runs) < 2:
        raise ConfigError(f"compare needs two runs or more, and found only {runs[0].folder}.")
    comparisons = [compare(runs[0], run) for run in runs[1:]]

    if arguments.json:
        content = {"format_version": FORMAT_VERSION, "comparisons": comparisons}
        print(json.dumps(content, allow_nan=False, indent=2))
        return 0
    console = results_console()
    for number, run in enumerate(runs):
        console.print(printable(f"{_letter(number)}  {run.folder}  ({run.title})"), soft_wrap=True)
    for number, comparison in enumerate(comparisons, 1):
        console.print()
        print_comparison(console, comparison, _letter(number))
    return 0


def _letter(number: int) -> str:
    """A to Z, then A1 to Z1, and so on."""
    return chr(ord("A") + number % 26) + str(number // 26 or "")

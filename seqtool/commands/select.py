"""`seqtool select`: write the records that a column of their scores picks. It imports no torch."""

from __future__ import annotations

import argparse
import math
import re
from fractions import Fraction
from pathlib import Path

import numpy as np

from seqtool.commands.arguments import Parser
from seqtool.errors import ConfigError, DataError
from seqtool.report.console.render import print_views
from seqtool.report.progress import reading
from seqtool.report.select import selection_views
from seqtool.runs.outputs import SCORE_RECORD
from seqtool.runs.record import RunRecord
from seqtool.runtime.world import World
from seqtool.select.rules import Bounds, Ranking
from seqtool.select.source import copy_records, open_sources, refuse_among_the_data, refuse_existing
from seqtool.select.values import read_column

EXAMPLES = """examples:
  seqtool select scored --by loss --lowest 30% --output best.jsonl
  seqtool select scored --by loss_difference --highest 1000 --output gap.jsonl
  seqtool select scored --by perplexity --above 5 --below 200 --output mid.jsonl"""


def main(argv: list[str]) -> int:
    try:
        arguments = _parser().parse_args(_with_joined_bounds(argv))
    except SystemExit:  # argparse has printed --help.
        return 0
    rule = _rule(arguments)
    output = arguments.output.expanduser()
    if output.suffix.lower() != ".jsonl":
        raise ConfigError(f"--output: select writes JSONL, so end {output} with .jsonl.")
    refuse_existing(output)
    run = _read_run(arguments.folder.expanduser())
    sources = open_sources(run, arguments.data)
    refuse_among_the_data(output, sources)

    with reading(World(), "reading the scores") as progress:
        values = read_column(run, sources, arguments.by, arguments.part, progress)
    picked = rule.pick(values)
    with reading(World(), "copying") as progress:
        image_folders = copy_records(run, sources, picked.mask, output, progress)

    missing = int(np.count_nonzero(np.isnan(values)))
    print_views(selection_views(arguments.by, rule, picked, missing, output, image_folders))
    return 0


def _parser() -> Parser:
    parser = Parser(
        prog="seqtool select",
        description="Write the records that a column of a score-logprobs run picks, unchanged\n"
        "and in their order. No model is loaded.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("folder", type=Path, metavar="RUN_DIR", help="a finished run of score-logprobs")
    add("--by", required=True, metavar="COLUMN", help="a numeric column of the table of records")
    add("--lowest", type=_amount, metavar="AMOUNT", help="a share, such as 30%%, or a count")
    add("--highest", type=_amount, metavar="AMOUNT", help="the same, from the other end")
    add("--below", type=_bound, metavar="VALUE", help="the records with a lower value")
    add("--above", type=_bound, metavar="VALUE", help="the records with a higher value")
    add("--output", required=True, type=Path, metavar="FILE", help="a new .jsonl file")
    add("--part", help="chosen, rejected, or a completion's number from 0")
    add("--data", metavar="PATH", help="where the data is now, if it was moved or piped")
    return parser


def _with_joined_bounds(argv: list[str]) -> list[str]:
    """Write `--above -1e3` as `--above=-1e3`, since argparse takes such a value for a flag."""
    joined: list[str] = []
    for argument in argv:
        follows_bound = bool(joined) and joined[-1] in ("--above", "--below")
        if follows_bound and not argument.startswith("--"):
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined


def _amount(text: str) -> int | Fraction:
    """Read a count, or a share as a Fraction, so that 29% of 100 does not round down to 28."""
    if re.fullmatch(r"[0-9]+", text) and int(text) > 0:
        return int(text)
    if re.fullmatch(r"[0-9]*\.?[0-9]+%", text):
        share = Fraction(text.removesuffix("%")) / 100
        if 0 < share <= 1:
            return share
    raise argparse.ArgumentTypeError(
        f"'{text}' is neither a share of up to 100%, such as 30%, nor a count, such as 1000"
    )


def _bound(text: str) -> float:
    try:
        bound = float(text)
    except ValueError:
        bound = math.nan
    if math.isnan(bound):
        raise argparse.ArgumentTypeError(f"'{text}' is not a number, such as 3.5")
    return bound


def _rule(arguments: argparse.Namespace) -> Ranking | Bounds:
    above = arguments.above
    below = arguments.below
    rules: list[Ranking | Bounds] = []
    if arguments.lowest is not None:
        rules.append(Ranking(arguments.lowest, highest=False))
    if arguments.highest is not None:
        rules.append(Ranking(arguments.highest, highest=True))
    if above is not None or below is not None:
        rules.append(Bounds(above, below))
    if len(rules) != 1:
        raise ConfigError(
            "Give one of --lowest, --highest, --below and --above. Only the last two go together."
        )
    if above is not None and below is not None and above >= below:
        raise ConfigError(f"No value is both above {above} and below {below}.")
    return rules[0]


def _read_run(folder: Path) -> RunRecord:
    if not (folder / SCORE_RECORD).is_file():
        raise DataError(
            f"{folder} has no {SCORE_RECORD}. Name the output.dir of a finished score-logprobs run."
        )
    return RunRecord.read(folder / SCORE_RECORD)

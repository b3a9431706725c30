"""The line files beside a record, and the checks that show damage to them.

A checksum shows that a file has changed. These checks also say where, and they are all that
protects a file whose record lists no checksum.
"""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from seqtool.config.fields import Command
from seqtool.errors import Damaged, DataError

Line = dict[str, Any]

OTHER_GROUPS = "(other groups)"  # A record pools its groups under this name once it has too many.
_DOCUMENT_TOTALS = ("tokens", "nll", "sequences", "documents")


def read_lines(path: Path, skip: int = 0, blanks: bool = False) -> Iterator[tuple[int, Any]]:
    """Yield the number, from 1, and the JSON of each line after the first `skip`.

    This serves for a file that no finished record describes, such as a growing metrics.jsonl. An
    empty line counts as damage, unless `blanks` are to be passed over.
    """
    try:
        with path.open("rb") as file:
            for number, text in enumerate(islice(file, skip, None), skip + 1):
                if blanks and not text.strip():
                    continue
                try:
                    line = json.loads(text)
                except ValueError as error:
                    raise Damaged(f"{path}, line {number} is damaged: {error}") from error
                yield number, line
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from error


def score_parts(line: Line) -> list[Line]:
    """Return the scores in a line of scores.jsonl, one for each part of its record."""
    if "chosen" in line:
        return [line["chosen"], line["rejected"]]
    if "completions" in line:
        return list(line["completions"])
    return [line]


def renamed_column(name: str, *taken: Container[str]) -> str:
    """Return what a result calls a column of the input whose `name` seqtool uses itself.

    That is `input_<name>`, with as many more prefixes as it takes to be in none of `taken`.
    """
    renamed = f"input_{name}"
    while any(renamed in names for names in taken):
        renamed = f"input_{renamed}"
    return renamed


def check_line(command: Command, line: Any, path: Path, number: int, name: str = "") -> None:
    """Raise Damaged unless `command` could have written this line for the data set `name`."""
    try:
        if command == Command.TRAIN:
            is_sound = _is_step(line, number)
        elif command == Command.EVAL_PPL:
            is_sound = line["dataset"] == name and _is_document(line)
        elif command == Command.EVAL_TASKS:
            is_sound = _is_item(line)
        else:
            is_sound = _is_scored_record(line)
    except (AttributeError, KeyError, TypeError, ValueError):
        is_sound = False
    if not is_sound:
        wanted = (
            f"the figures of step {number}" if command == Command.TRAIN else f"a line for {name}"
        )
        raise Damaged(f"{path}, line {number} is damaged: it is not {wanted}")


def are_sound_totals(command: Command, totals: Any) -> bool:
    """Return whether a record's entry for a data set has all that its lines are checked against."""
    try:
        if type(totals["records"]) is not int or totals["records"] < 0:
            return False
        if command != Command.EVAL_PPL:
            return True
        amounts = [totals[key] for key in _DOCUMENT_TOTALS]
        amounts += [group["tokens"] for group in totals["groups"].values()]
        has_other_keys = "bytes" in totals and isinstance(totals["flags"], dict)
        return has_other_keys and all(map(_is_amount, amounts))
    except (AttributeError, KeyError, TypeError):
        return False


class DocumentSums:
    """What one data set's lines of documents.jsonl add up to."""

    def __init__(self, totals: Mapping[str, Any]) -> None:
        self._totals = totals
        self._tokens = 0
        self._bytes = 0
        self._nll = 0.0
        self._group_tokens: Counter[str] = Counter()

    def add(self, line: Line) -> None:
        if not line.get("tokens"):
            return
        self._tokens += line["tokens"]
        self._bytes += line["bytes"] or 0
        self._nll += line["nll"]
        if "group" in line:
            group = line["group"] if line["group"] in self._totals["groups"] else OTHER_GROUPS
            self._group_tokens[group] += line["tokens"]

    def match_totals(self) -> bool:
        totals = self._totals
        group_tokens = {name: group["tokens"] for name, group in totals["groups"].items()}
        return (
            self._tokens == totals["tokens"]
            and _is_same_sum(self._nll, totals["nll"])
            and totals["bytes"] in (None, self._bytes)
            and group_tokens in ({}, self._group_tokens)
        )


def _is_step(line: Line, step: int) -> bool:
    if line["step"] != step or line["loss"] is None:
        return False
    return all(value is None or isinstance(value, int | float) for value in line.values())


def _is_document(line: Line) -> bool:
    if "index" not in line:
        return False
    if "error" in line or line.get("tokens") == 0:
        return not line.get("tokens")
    nll = line["nll"]
    tokens = line["tokens"]
    losses, sizes = zip(*line.get("windows", [(nll, tokens)]), strict=True)
    return (
        all(map(_is_amount, (nll, tokens, line["bytes"] or 0, *losses, *sizes)))
        and isinstance(line["targets_hash"], str)
        and isinstance(line.get("group", ""), str)
        and sum(sizes) == tokens
        and _is_same_sum(sum(losses), nll)
    )


def _is_item(line: Line) -> bool:
    if "error" in line:
        return "index" in line
    has_keys = line.keys() >= {"index", "gold", "gold_hash", "gold_bits_per_byte"}
    return has_keys and isinstance(line["logprobs"], list)


def _is_scored_record(line: Line) -> bool:
    if "error" in line:
        return "index" in line
    for part in score_parts(line):
        if not part.keys() >= {"logprob", "greedy", "tokens_hash"}:
            return False
        if "token_ids" not in part and "targets_hash" not in part:
            return False
        if not _is_amount(part["num_tokens"]):
            return False
        if part["num_tokens"] and not isinstance(part["logprob"], int | float):
            return False
    return "index" in line


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and -1 < value < 1e100  # A loss may round to below 0.


def _is_same_sum(first: float, second: float) -> bool:
    """Return whether two sums differ only as adding in another order would make them."""
    return math.isclose(first, second, rel_tol=1e-9, abs_tol=1e-9)

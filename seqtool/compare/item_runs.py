"""Finished runs of eval-tasks and score-logprobs on disk, as items that `compare` can pair."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from seqtool.compare.stored import StoredRun
from seqtool.errors import Damaged, DataError
from seqtool.metrics.accuracy import ACCURACIES
from seqtool.metrics.documents import targets_hash
from seqtool.metrics.proportions import is_win
from seqtool.runtime.files import damaged_files


class Outcome(NamedTuple):
    """How one run did on one record."""

    row: int
    error: str | None = None
    group: str | None = None
    gold: tuple[object, int] | None = None  # the right choice, and how many there are
    hits: tuple[tuple[str, bool], ...] = ()
    # A figure's name, amount and size, and what both runs must have scored for it to compare.
    amounts: tuple[tuple[str, float, int, object], ...] = ()
    tokens_hash: str | None = None  # Earlier releases stored none for a benchmark's items.


class ItemRun(StoredRun):
    """What the two kinds share. A subclass reads its own lines."""

    section: str  # of its record, with a summary for each data set
    file: str

    def __init__(self, record: Path, content: dict[str, Any]) -> None:
        try:
            super().__init__(record.parent, content)
            provenance = content["provenance"]
            self.totals: dict[str, Any] = content[self.section]
            self._counts = {name: int(own["records"]) for name, own in self.totals.items()}
            self.sources = {name: dict(provenance["data"][name]) for name in self._counts}
            self._shared = {"score.temperature": provenance["settings"].get("score.temperature")}
            # A table beside the lines may have been edited, and is not read here.
            checksums = provenance.get("checksums", {}).items()
            self._checksums = {name: own for name, own in checksums if name == self.file}
            for source in self.sources.values():
                source |= {key: source[key] for key in ("path", "fingerprint", "settings")}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DataError(f"{record} is not a result of {self.command}.") from error

    def settings(self, name: str) -> dict[str, Any]:
        return dict(self.sources[name]["settings"]) | self._shared

    def outcomes(self, name: str) -> Iterator[Outcome]:
        """One data set's, in order."""
        path, names = self.folder / self.file, list(self._counts)
        number = sum(self._counts[earlier] for earlier in names[: names.index(name)])
        end = number + self._counts[name]
        if name == names[0] and damaged_files(self.folder, self._checksums):
            raise Damaged(f"{path} is missing or does not match its checksum. Run it again.")
        try:
            with open(path, "rb") as file:
                for text in islice(file, number, end):
                    yield self._outcome(json.loads(text))
                    number += 1
        except OSError as error:
            raise DataError(f"{path} cannot be read: {error.strerror}.") from error
        except (KeyError, TypeError, ValueError) as error:
            raise Damaged(f"{path}, line {number + 1} is damaged: {error!r}") from error
        if number < end:
            raise Damaged(f"{path} ends too early. Run {self.command} again.")

    def _outcome(self, line: dict[str, Any]) -> Outcome:
        if "error" in line:
            return Outcome(line["index"], str(line["error"]))
        return self._scored(line)._replace(group=line.get("group"))

    def _scored(self, line: dict[str, Any]) -> Outcome:
        raise NotImplementedError


class TaskRun(ItemRun):
    command, section, file = "eval-tasks", "tasks", "items.jsonl"

    def _scored(self, line: dict[str, Any]) -> Outcome:
        # The right choice may be reworded, but a lone target is the answer itself.
        count, text = len(line["logprobs"]), line["gold_hash"]
        return Outcome(
            line["index"],
            gold=(line["gold"] if count > 1 else text, count),
            hits=tuple((name, line[name]) for name in ACCURACIES if name in line),
            amounts=(("gold_bits_per_byte", line["gold_bits_per_byte"], 1, text),),
            tokens_hash=line.get("tokens_hash"),
        )


class ScoreRun(ItemRun):
    """`acc` is a pair's chosen side winning, or a group's labelled completion."""

    command, section, file = "score-logprobs", "datasets", "scores.jsonl"

    def _scored(self, line: dict[str, Any]) -> Outcome:
        is_pair = "chosen" in line
        parts = [line["chosen"], line["rejected"]] if is_pair else line.get("completions", [line])
        sums, sizes = ([part[key] for part in parts] for key in ("logprob", "num_tokens"))
        label = line.get("label") if "completions" in line else None
        hits = {}
        if all(sizes):  # a side without tokens would win with a log-prob of 0
            if is_pair or label is not None:
                hits["acc"] = sums[0] > sums[1] if is_pair else sums.index(max(sums)) == label
            if is_pair and "dpo_margin" in line:
                hits["dpo_accuracy"] = is_win(line["dpo_margin"], sum(sizes))
            if len(parts) == 1:
                hits["greedy_rate"] = parts[0]["greedy"]
        tokens = [
            targets_hash(part["token_ids"]) if "token_ids" in part else part["targets_hash"]
            for part in parts
        ]
        loss = ("loss", -sum(filter(None, sums)), sum(sizes), tokens)
        return Outcome(
            line["index"],
            gold=(label, len(parts)),
            hits=tuple(hits.items()),
            amounts=(loss,),
            tokens_hash=" ".join(part["tokens_hash"] for part in parts),
        )

"""A scored record as rows of scores.csv or scores.parquet: one for each score, token or word."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seqtool.config import DataConfig, OutputConfig
from seqtool.data.tokenize.spelling import Speller
from seqtool.metrics.perplexity import LN2, perplexity
from seqtool.scoring.lines import kept_columns, strict_json
from seqtool.scoring.words import Words
from seqtool.types import SCORE_COLUMNS, Part, ScoredRecord, TokenScores, total

if TYPE_CHECKING:
    from seqtool.runtime.table_file import Table

_LONGEST_REPEATED = 1000  # characters
_FIRST_COLUMNS = ("index", "dataset", "id", "part")
_NOTES = ("flags", "error")
_FROM_LINE: tuple[str, ...] = ("index", "dataset", "id", "group")
_FROM_SCORE = ("greedy", "reference_logprob")
_MEANS = {name: column.mean[0] for name, column in SCORE_COLUMNS.items() if column.mean}
_BY_TOKEN = {name: column.table for name, column in SCORE_COLUMNS.items() if column.table}
_OWN_COLUMNS = {
    "record": {
        *("logprob", "num_tokens", "loss", "perplexity", "bytes", "bits_per_byte", "is_label"),
        *("dpo_margin", "sampler_mean_gap", "sampler_max_gap", *_FROM_SCORE, *_MEANS.values()),
    },
    "token": {"position", "token_id", "token", "start", "end", "channel", *_BY_TOKEN.values()},
    "word": {
        "position",
        "word",
        "surprisal",
        "surprisal_uncorrected",
        "bits",
        "num_tokens",
        "partial",
    },
}
_TOP_COLUMN = re.compile(r"top_\d+_(id|token|logprob)")


def open_table(path: Path, output: OutputConfig) -> AbstractContextManager[Table]:
    """The figures come after what names a row, and before the notes and the kept columns."""
    from seqtool.runtime.table_file import table_file

    kept = [each for name in output.keep for each in (name, f"input_{name}")]
    last = [name for name in kept if not _is_own(name, output.unit or "record")]
    return table_file(path, _FIRST_COLUMNS, list(dict.fromkeys([*_NOTES, "group", *last])))


def _is_own(name: str, unit: str) -> bool:
    is_listed = name in _FIRST_COLUMNS or name in _NOTES or name in _OWN_COLUMNS[unit]
    return is_listed or bool(_TOP_COLUMN.fullmatch(name))


@dataclass
class RowWriter:
    """Adds the rows of one data set to `table`."""

    table: Table
    output: OutputConfig
    data: DataConfig
    speller: Speller | None  # None without a tokenizer
    _said_so: bool = False  # that long cells are not repeated

    def __post_init__(self) -> None:
        self.unit, self._is_reserved = self.output.unit or "record", cache(self._is_taken)

    def add(self, scored: ScoredRecord, line: dict[str, Any], words: list[Words | None]) -> None:
        """`line` is the record's in scores.jsonl, with no kept columns yet."""
        record = scored.encoded
        shared = {key: line[key] for key in _FROM_LINE if key in line}
        if record.flags:
            shared["flags"] = " ".join(record.flags)
        shared |= kept_columns(record.row, self.data, self.output.keep, {}, self._is_reserved)
        if "error" in line:
            if self.unit == "record":
                self.table.add(shared | {"error": line["error"]})
            return
        for number, (name, score) in enumerate(_named_scores(line)):
            part, found = record.parts[number], scored.scores[number]
            own = shared if name is None else shared | {"part": name}
            if self.unit == "record":
                self.table.add(own | _record_cells(part, found, score, line, number))
            elif own_words := words[number]:
                self._add_rows(own, _word_columns(own_words))
            elif len(found.logprobs):
                self._add_rows(own, self._token_columns(part, found))

    def _add_rows(self, shared: dict[str, Any], columns: dict[str, Sequence[Any]]) -> None:
        """A document in each of its tokens' rows would make the table grow with its square."""
        long = [name for name, value in shared.items() if len(str(value)) > _LONGEST_REPEATED]
        if long:
            self.table.add(shared, {name: values[:1] for name, values in columns.items()})
            shared = {name: value for name, value in shared.items() if name not in long}
            columns = {name: values[1:] for name, values in columns.items()}
        if long and not self._said_so:
            self._said_so = True
            logging.getLogger("seqtool").warning(
                f"In the table, a cell of over {_LONGEST_REPEATED:,} characters stands only in its "
                f"record's first row. The first such cell is in the column {long[0]!r}."
            )
        self.table.add(shared, columns)

    def _is_taken(self, name: str) -> bool:
        """An `id` is the record's own either way, and so is a `group` that it is grouped by."""
        if name in ("id", "group"):
            return name == "group" and self.data.group_by not in (None, "group")
        return _is_own(name, self.unit)

    def _token_columns(self, part: Part, found: TokenScores) -> dict[str, Sequence[Any]]:
        ids, arrays = part.target_ids().tolist(), found.arrays()
        columns: dict[str, Sequence[Any]] = {"position": range(len(ids)), "token_id": ids}
        if self.speller is not None:
            columns["token"] = list(map(self.speller.token, ids))
        columns |= {own: arrays[name].tolist() for name, own in _BY_TOKEN.items() if name in arrays}
        if part.spans is not None:
            columns["start"], columns["end"] = part.spans.T.tolist()
        if part.channels is not None:
            columns["channel"] = part.channels
        for rank in range(0 if found.top_ids is None else found.top_ids.shape[1]):
            top_ids = columns[f"top_{rank + 1}_id"] = found.top_ids[:, rank].tolist()
            if self.speller is not None:
                columns[f"top_{rank + 1}_token"] = list(map(self.speller.token, top_ids))
            columns[f"top_{rank + 1}_logprob"] = found.top_logprobs[:, rank].tolist()
        return columns


def _word_columns(words: Words) -> dict[str, Sequence[Any]]:
    return {
        "position": range(len(words.texts)),
        "word": words.texts,
        "surprisal": strict_json(words.surprisal),
        "surprisal_uncorrected": words.uncorrected.tolist(),
        "bits": strict_json(words.surprisal / LN2),
        "num_tokens": words.sizes,
        "partial": words.partial.tolist(),
    }


def _named_scores(line: dict[str, Any]) -> list[tuple[str | int | None, dict[str, Any]]]:
    if "chosen" in line:
        return [(side, line[side]) for side in ("chosen", "rejected")]
    return list(enumerate(line["completions"])) if "completions" in line else [(None, line)]


def _record_cells(
    part: Part, found: TokenScores, score: dict[str, Any], line: dict[str, Any], number: int
) -> dict[str, Any]:
    logprob, tokens = score["logprob"], score["num_tokens"]
    cells = {"logprob": logprob, "num_tokens": tokens}
    if tokens:
        cells |= {"loss": -logprob / tokens, "perplexity": perplexity(-logprob / tokens)}
    if part.num_bytes:
        cells |= {"bytes": part.num_bytes, "bits_per_byte": -logprob / part.num_bytes / LN2}
    cells |= {key: score[key] for key in _FROM_SCORE if key in score}
    for name, values in found.arrays().items():
        if tokens and name in _MEANS:
            cells[_MEANS[name]] = total(values) / tokens
    cells |= {f"sampler_{key}_gap": gap for key, gap in score.get("sampler_gap", {}).items()}
    if "dpo_margin" in line:
        cells["dpo_margin"] = line["dpo_margin"]
    if "label" in line:
        cells["is_label"] = number == line["label"]
    return cells

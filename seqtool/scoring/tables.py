"""A scored record as rows of scores.csv or scores.parquet: one for each score, token or word."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seqtool.config import DataConfig, OutputConfig
from seqtool.data.tokenize.spelling import Speller
from seqtool.messages import warn
from seqtool.metrics.intervals import perplexity
from seqtool.metrics.perplexity import LN2
from seqtool.runs.record_lines import renamed_column
from seqtool.scoring.lines import kept_columns, strict_json, token_means
from seqtool.scoring.word_rows import ADDED_COLUMNS, table_rows
from seqtool.scoring.words import Words
from seqtool.types import SCORE_COLUMNS, Part, ScoredRecord, TokenScores

if TYPE_CHECKING:
    from seqtool.scoring.table_file import Table

_LONGEST_REPEATED = 1000  # characters
_FIRST_COLUMNS = ("index", "dataset", "id", "part")
_NOTES = ("flags", "error")
# These keys are copied as they are, from a record's line and from each of its scores.
_FROM_LINE: tuple[str, ...] = ("index", "dataset", "id", "group")
_FROM_SCORE = ("greedy", "reference_logprob")
# This maps a score column to its name in a table of tokens.
_BY_TOKEN = {name: column.table for name, column in SCORE_COLUMNS.items() if column.table}
# These are all the figures that `record_cells` may give.
RECORD_FIGURES = (
    "logprob",
    "num_tokens",
    "loss",
    "perplexity",
    "bytes",
    "bits_per_byte",
    *_FROM_SCORE,
    "loss_difference",
    "min_k_loss",
    *(column.mean for column in SCORE_COLUMNS.values() if column.mean),
    "sampler_mean_gap",
    "sampler_max_gap",
    "dpo_margin",
    "is_label",
)
# For each `output.unit`, these are the columns that seqtool fills, so no kept column may.
_RESERVED_COLUMNS = {
    "record": set(RECORD_FIGURES),
    "token": {
        "position",
        "token_id",
        "token",
        "start",
        "end",
        "channel",
        "sampler_logprob",
        "sampler_gap",
        *_BY_TOKEN.values(),
    },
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


def open_table(
    path: Path, output: OutputConfig, joins_words: bool = False
) -> AbstractContextManager[Table]:
    """Open the table. Its figures follow what names a row, and precede notes and kept columns."""
    from seqtool.scoring.table_file import table_file

    if joins_words and output.unit == "word":  # The input's own columns come first.
        return table_file(path, (), ADDED_COLUMNS)
    last = [*_NOTES, "group"]
    for kept in output.keep:
        for name in (kept, renamed_column(kept)):  # It is renamed where its name is taken.
            if name not in last and not _is_reserved_column(name, output.unit or "record"):
                last.append(name)
    return table_file(path, _FIRST_COLUMNS, last)


def _is_reserved_column(name: str, unit: str) -> bool:
    is_listed = name in _FIRST_COLUMNS or name in _NOTES or name in _RESERVED_COLUMNS[unit]
    return is_listed or bool(_TOP_COLUMN.fullmatch(name))


def clashing_columns(keep: Sequence[str], data: DataConfig, unit: str) -> set[str]:
    """Return those of the kept columns that must be renamed in the table.

    An `id` is the record's own either way, and so is a `group` that it is grouped by.
    """
    clashing = {name for name in keep if name != "id" and _is_reserved_column(name, unit)}
    if "group" in keep and data.group_by not in (None, "group"):
        clashing.add("group")
    return clashing


@dataclass
class RowWriter:
    """A RowWriter adds the rows of one data set to `table`."""

    table: Table
    output: OutputConfig
    data: DataConfig
    speller: Speller | None  # None without a tokenizer
    _warned_of_long_cells: bool = False

    def __post_init__(self) -> None:
        self.unit = self.output.unit or "record"
        self._clashing = clashing_columns(self.output.keep, self.data, self.unit)

    def add(self, scored: ScoredRecord, line: dict[str, Any], words: list[Words | None]) -> None:
        """Add a record's rows. `line` is its line of scores.jsonl, with no kept columns yet."""
        record = scored.encoded
        if self.unit == "word" and record.row.words is not None:
            for cells in table_rows(record, line, words[0] if words else None):
                self.table.add(cells)
            return
        shared = {key: line[key] for key in _FROM_LINE if key in line}
        if record.flags:
            shared["flags"] = " ".join(record.flags)
        shared |= kept_columns(record.row, self.data, self.output.keep, {}, self._clashing)
        if "error" in line:
            if self.unit == "record":
                self.table.add(shared | {"error": line["error"]})
            return
        for number, (name, score) in enumerate(named_scores(line)):
            part = record.parts[number]
            token_scores = scored.scores[number]
            part_words = words[number]
            cells = shared if name is None else shared | {"part": name}
            if self.unit == "record":
                self.table.add(cells | record_cells(score, line, number))
            elif part_words is not None:
                self._add_rows(cells, _word_columns(part_words))
            elif len(token_scores.logprobs):
                self._add_rows(cells, self._token_columns(part, token_scores))

    def _add_rows(self, shared: dict[str, Any], columns: dict[str, Sequence[Any]]) -> None:
        """Add a row for each value of `columns`. A long `shared` cell goes in the first alone.

        A document in each of its tokens' rows would make the table grow with its square.
        """
        long = [name for name, value in shared.items() if len(str(value)) > _LONGEST_REPEATED]
        if long:
            self.table.add(shared, {name: values[:1] for name, values in columns.items()})
            shared = {name: value for name, value in shared.items() if name not in long}
            columns = {name: values[1:] for name, values in columns.items()}
            self._warn_of_long_cell(long[0])
        self.table.add(shared, columns)

    def _warn_of_long_cell(self, column: str) -> None:
        if self._warned_of_long_cells:
            return
        self._warned_of_long_cells = True
        warn(
            f"In the table, a cell of over {_LONGEST_REPEATED:,} characters stands only in its "
            f"record's first row. The first such cell is in the column {column!r}."
        )

    def _token_columns(self, part: Part, scores: TokenScores) -> dict[str, Sequence[Any]]:
        ids = part.target_ids().tolist()
        arrays = scores.arrays()
        columns: dict[str, Sequence[Any]] = {"position": range(len(ids)), "token_id": ids}
        if self.speller is not None:
            columns["token"] = list(map(self.speller.token, ids))
        for name, heading in _BY_TOKEN.items():
            if name in arrays:
                columns[heading] = arrays[name].tolist()
        if part.sampler_logprobs is not None:
            columns["sampler_logprob"] = strict_json(part.sampler_logprobs)
            columns["sampler_gap"] = strict_json(abs(scores.logprobs - part.sampler_logprobs))
        if part.spans is not None:
            columns["start"], columns["end"] = part.spans.T.tolist()
        if part.channels is not None:
            columns["channel"] = part.channels
        if scores.top_ids is None:
            return columns
        for rank in range(scores.top_ids.shape[1]):
            top_ids = scores.top_ids[:, rank].tolist()
            columns[f"top_{rank + 1}_id"] = top_ids
            if self.speller is not None:
                columns[f"top_{rank + 1}_token"] = list(map(self.speller.token, top_ids))
            columns[f"top_{rank + 1}_logprob"] = scores.top_logprobs[:, rank].tolist()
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


def named_scores(line: dict[str, Any]) -> list[tuple[str | int | None, dict[str, Any]]]:
    """Return a line's scores, each with its cell in the column "part". A lone one has none."""
    if "chosen" in line:
        return [(side, line[side]) for side in ("chosen", "rejected")]
    if "completions" in line:
        return list(enumerate(line["completions"]))
    return [(None, line)]


def record_cells(score: dict[str, Any], line: dict[str, Any], number: int) -> dict[str, Any]:
    """Return the figures of the record's part `number`, whose object in `line` is `score`."""
    logprob, tokens = score["logprob"], score["num_tokens"]
    cells = {"logprob": logprob, "num_tokens": tokens}
    if tokens:
        cells |= {"loss": -logprob / tokens, "perplexity": perplexity(-logprob / tokens)}
    num_bytes = score.get("num_bytes")
    if num_bytes:
        cells |= {"bytes": num_bytes, "bits_per_byte": -logprob / num_bytes / LN2}
    cells |= {key: score[key] for key in _FROM_SCORE if key in score}
    if tokens and "reference_logprob" in score:
        cells["loss_difference"] = (score["reference_logprob"] - logprob) / tokens
    cells |= token_means(score)
    # Earlier releases stored this mean without its list.
    if tokens and "top1_agreement" in score:
        cells["top1_agreement"] = score["top1_agreement"]
    cells |= {f"sampler_{key}_gap": gap for key, gap in score.get("sampler_gap", {}).items()}
    if "dpo_margin" in line:
        cells["dpo_margin"] = line["dpo_margin"]
    if "label" in line and "completions" in line:
        cells["is_label"] = number == line["label"]
    return cells

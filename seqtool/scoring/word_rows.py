"""Give back the rows that `data.join_by` made a text of, each with its word's surprisal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from seqtool.config import Config
from seqtool.data.readers import data_sets
from seqtool.errors import ConfigError
from seqtool.metrics.perplexity import LN2
from seqtool.runs.record_lines import renamed_column
from seqtool.scoring.lines import strict_json
from seqtool.scoring.words import Words
from seqtool.types import EncodedRecord, Ints, WordRow

# These follow the input's own columns, in this order.
ADDED_COLUMNS = (
    "index",
    "dataset",
    "position",
    "surprisal",
    "surprisal_uncorrected",
    "bits",
    "num_tokens",
    "partial",
    "flags",
    "error",
)


def joins_words(config: Config) -> bool:
    return any(data.joins_words for data in data_sets(config.data).values())


def with_word_table(config: Config) -> Config:
    """Return score-logprobs' settings, in which `data.join_by` makes words the default unit."""
    if not joins_words(config):
        return config
    if config.protocol.join is not None:
        raise ConfigError(
            f"protocol={config.protocol.name} joins all rows into one text, so data.join_by could "
            "not give them back. Use protocol=default."
        )
    if config.score.hidden_states:  # These cannot go with words.
        return config
    return replace(config, output=replace(config.output, unit=config.output.unit or "word"))


@dataclass
class _Sums:
    """Sums holds the totals of the words in one cell, which is usually one word."""

    surprisal: float = 0.0
    uncorrected: float = 0.0
    num_tokens: int = 0
    num_words: int = 0


def table_rows(
    record: EncodedRecord, line: Mapping[str, Any], words: Words | None
) -> Iterator[dict[str, Any]]:
    """Yield a table row for each row of a joined text, whose line of scores.jsonl is `line`."""
    rows = record.row.words
    assert rows is not None
    shared = {key: line[key] for key in ("index", "dataset", "error") if key in line}
    if record.flags:
        shared["flags"] = " ".join(record.flags)
    in_text = [row for row in rows if not row.is_repeat]
    sums = [_Sums() for _ in in_text]
    if words is not None:
        spans = record.parts[0].spans
        assert spans is not None
        for number, position in enumerate(_row_of_each_word(in_text, words, spans)):
            sums[position].surprisal += float(words.surprisal[number])
            sums[position].uncorrected += float(words.uncorrected[number])
            sums[position].num_tokens += words.sizes[number]
            sums[position].num_words += 1
    position = -1
    for row in rows:
        if not row.is_repeat:
            position += 1
        cells = _input_cells(row.cells) | shared | {"position": position}
        yield cells | _figures(row, sums[position], is_skipped="error" in line)


def _row_of_each_word(rows: list[WordRow], words: Words, spans: Ints) -> list[int]:
    """Find each scored word's row by its characters, as a cut or a protocol may skip any word.

    `spans` [k, 2] are the targets' places in the rows' words joined by spaces.
    """
    starts = []  # of all the text's words, scored or not
    owners = []
    cell_start = 0
    for position, row in enumerate(rows):
        end = 0
        for word in row.word.split():
            start = row.word.index(word, end)
            end = start + len(word)
            starts.append(cell_start + start)
            owners.append(position)
        if row.word:
            cell_start += len(row.word) + 1
    last_words = np.searchsorted(starts, spans[words.last_targets, 1]) - 1

    # A token may have a space inside it, and then it ends several words.
    words_left = Counter(words.last_targets.tolist())
    positions = []
    for target, last_word in zip(words.last_targets.tolist(), last_words.tolist(), strict=True):
        words_left[target] -= 1
        positions.append(owners[max(last_word - words_left[target], 0)])
    return positions


def _figures(row: WordRow, sums: _Sums, is_skipped: bool) -> dict[str, Any]:
    """A cell's surprisal is the sum of its words', and so needs them all."""
    surprisal = None
    if sums.num_words and sums.num_words == len(row.word.split()):
        surprisal = strict_json(sums.surprisal)
    return {
        "surprisal": surprisal,
        "surprisal_uncorrected": sums.uncorrected if sums.num_words else None,
        "bits": None if surprisal is None else surprisal / LN2,
        "num_tokens": sums.num_tokens,
        "partial": bool(row.word) and surprisal is None and not is_skipped,
    }


def _input_cells(cells: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row's cells. One whose name the table uses itself becomes `input_<name>`."""
    renamed = {}
    for name, value in cells.items():
        heading = str(name)
        if heading in ADDED_COLUMNS:
            heading = renamed_column(heading, cells)
        renamed[heading] = strict_json(value)
    return renamed

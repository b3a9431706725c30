"""A scored record as its line of scores.jsonl."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from seqtool.config import DataConfig
from seqtool.data.columns import lookup
from seqtool.data.tokenize.spelling import Speller
from seqtool.metrics.documents import targets_hash
from seqtool.metrics.evaluation import group_of
from seqtool.runs.matching import images_hash
from seqtool.runs.record_lines import renamed_column
from seqtool.types import SCORE_COLUMNS, EncodedRecord, Part, Row, ScoredRecord, TokenScores

# A kept column is renamed if it has the name of one of these keys, or of a score column's.
_RESERVED_KEYS = (
    "index",
    "dataset",
    "error",
    "flags",
    "chosen",
    "rejected",
    "completions",
    "dpo_margin",
    "num_tokens",
    "token_ids",
    "tokens_hash",
    "images_hash",
    "tokens",
    "offsets",
    "channels",
    "sampler_gap",
    "num_bytes",
    "token_means",
    "word_scores",
)
_MEANS_BY_LIST = {column.list_key: column.mean for column in SCORE_COLUMNS.values() if column.mean}
_HARDEST_ONE_IN = 5  # `min_k_loss` takes the hardest fifth of the targets.


@dataclass
class LineWriter:
    """A LineWriter makes the lines of one data set."""

    speller: Speller | None = None  # given to spell out the tokens
    data: DataConfig = field(default_factory=DataConfig)
    keep: Sequence[str] = ()
    omit_tokens: bool = False
    dataset: str | None = None  # its name, where a run has several

    def __post_init__(self) -> None:
        self._reserved = set(_RESERVED_KEYS)
        for column in SCORE_COLUMNS.values():
            self._reserved.update(column.line)

    def line(self, scored: ScoredRecord) -> dict[str, Any]:
        return self.with_kept(scored, self.scores(scored))

    def scores(self, scored: ScoredRecord) -> dict[str, Any]:
        """Return the record's line without the columns of `output.keep`."""
        record = scored.encoded
        line: dict[str, Any] = {"index": record.row.index}
        add_id(line, record.row, self.data)
        line |= self._by_shape(scored)
        if record.flags:
            line["flags"] = list(record.flags)
        if self.data.group_by is not None:
            line["group"] = group_of(record.row, self.data.group_by)
        if self.dataset is not None:
            line["dataset"] = self.dataset
        return line

    def with_kept(self, scored: ScoredRecord, line: dict[str, Any]) -> dict[str, Any]:
        """Add the columns of `output.keep` to `line` in place, and return it."""
        if self.keep:
            line |= kept_columns(scored.encoded.row, self.data, self.keep, line, self._reserved)
        return line

    def without_kept(self, record: EncodedRecord, line: dict[str, Any]) -> dict[str, Any]:
        """Return a stored line without the columns that any `output.keep` has added to it."""
        other_keys = {"id"}
        if "completions" in line and record.label is not None:
            other_keys.add("label")
        if self.data.group_by is not None:
            other_keys.add("group")
        if self.omit_tokens and "logprob" in line:
            other_keys.add("targets_hash")
        return {key: line[key] for key in line if key in other_keys or key in self._reserved}

    def _by_shape(self, scored: ScoredRecord) -> dict[str, Any]:
        """Return the keys that depend on whether the record is a pair, a group or one text."""
        record = scored.encoded
        if record.error is not None:
            return {"error": record.error}
        if not any(len(token_scores.logprobs) for token_scores in scored.scores):
            return {"error": "the record has no token to score"}
        scores = [
            self._score(part, token_scores)
            for part, token_scores in zip(record.parts, scored.scores, strict=True)
        ]
        if record.shape == "pair":
            chosen, rejected = scores
            pair: dict[str, Any] = {"chosen": chosen, "rejected": rejected}
            if "reference_logprob" in chosen or "reference_logprob" in rejected:
                pair["dpo_margin"] = _log_ratio(chosen) - _log_ratio(rejected)
            return pair
        if record.shape == "group" or len(scores) > 1:
            group: dict[str, Any] = {"completions": scores}
            if record.label is not None:
                group["label"] = record.label
            return group
        return scores[0]

    def _score(self, part: Part, token_scores: TokenScores) -> dict[str, Any]:
        """Return the JSON object of one part."""
        ids = part.target_ids().tolist()
        # The Nones are filled in below. They stand here to fix the order in which a line starts.
        score: dict[str, Any] = {
            "logprob": None,
            "num_tokens": len(ids),
            "greedy": None,
            "token_ids": ids,
        }
        for name, values in token_scores.arrays().items():
            for key, to_json in SCORE_COLUMNS[name].line.items():
                score[key] = to_json(values)
        score["tokens_hash"] = part.tokens_hash()
        of_images = images_hash(part)
        if of_images is not None:
            score["images_hash"] = of_images
        if part.num_bytes is not None:
            score["num_bytes"] = part.num_bytes
        if self.speller is not None:
            score["tokens"] = list(map(self.speller.token, ids))
            score["offsets"] = None if part.spans is None else part.spans.tolist()
        if part.channels is not None:
            score["channels"] = part.channels
        if part.sampler_logprobs is not None and not np.isnan(part.sampler_logprobs).all():
            known = ~np.isnan(part.sampler_logprobs)
            gaps = np.abs(token_scores.logprobs - part.sampler_logprobs)[known]
            score["sampler_gap"] = strict_json({"mean": gaps.mean(), "max": gaps.max()})
        if self.omit_tokens:
            means = token_means(score)
            score = {key: value for key, value in score.items() if not _is_per_token(key, value)}
            score["token_means"] = means  # A table of records and `select` need them.
            # `compare` must still see whether two runs scored the same tokens.
            score["targets_hash"] = targets_hash(ids)
        return score


def token_means(score: Mapping[str, Any]) -> dict[str, float]:
    """Return those of a score's figures in the table of records that are means of its lists."""
    if "token_logprobs" not in score:
        return dict(score.get("token_means", {}))
    tokens = score["num_tokens"]
    means: dict[str, float] = {}
    if not tokens:
        return means
    hardest = sorted(score["token_logprobs"])[: max(1, tokens // _HARDEST_ONE_IN)]
    means["min_k_loss"] = -math.fsum(hardest) / len(hardest)
    for key, name in _MEANS_BY_LIST.items():
        if key is not None and key in score:
            means[name] = math.fsum(score[key]) / tokens
    return means


def _log_ratio(score: dict[str, Any]) -> float:
    """Return a side's log-prob minus the reference's. A side without targets has no reference's."""
    log_ratio: float = score["logprob"] - score.get("reference_logprob", 0.0)
    return log_ratio


def add_id(line: dict[str, Any], row: Row, data: DataConfig) -> None:
    """Give a record's line its "id", if the row has one."""
    identifier = lookup(row.fields, data.columns.id or "id")
    if identifier is not None:
        line["id"] = strict_json(identifier)


def kept_columns(
    row: Row,
    data: DataConfig,
    names: Sequence[str],
    line: Mapping[str, Any],
    reserved: Container[str],
) -> dict[str, Any]:
    """Return the columns of `output.keep`.

    One is renamed if its name is `reserved`, or if it would replace a value in `line`.
    """
    kept: dict[str, Any] = {}
    for name in names:
        value = strict_json(lookup(row.fields, name))
        # The line's "id" or "label" may come from a column of another name.
        is_remapped = name in ("id", "label") and getattr(data.columns, name) not in (None, name)
        if is_remapped or line.get(name, value) != value or name in reserved:
            kept[renamed_column(name, names, kept)] = value
        elif name != "id":  # The id is in the line already, if the record has one.
            kept[name] = value
    return kept


def _is_per_token(key: str, value: Any) -> bool:
    return isinstance(value, list) or key == "offsets"


def strict_json(value: Any) -> Any:
    """Replace what JSON lacks in `value`: NaN and infinity by null, other objects by text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    if isinstance(value, float):
        if math.isfinite(value):
            return value
        return None
    if value is None or isinstance(value, str | int):
        return value
    return str(value)

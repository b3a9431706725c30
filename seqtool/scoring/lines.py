"""A scored record as its line of scores.jsonl."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from seqtool.config import DataConfig
from seqtool.data.columns import lookup
from seqtool.data.tokenize.spelling import Speller
from seqtool.metrics.documents import targets_hash
from seqtool.metrics.evaluation import group_of
from seqtool.types import SCORE_COLUMNS, Part, Row, ScoredRecord, TokenScores

_OWN_KEYS = (
    *("index", "dataset", "error", "flags", "chosen", "rejected", "completions", "dpo_margin"),
    *("num_tokens", "token_ids", "tokens_hash", "tokens", "offsets", "channels", "sampler_gap"),
)


@dataclass
class LineWriter:
    """Makes the lines of one data set."""

    speller: Speller | None = None  # given to spell out the tokens
    data: DataConfig = field(default_factory=DataConfig)
    keep: Sequence[str] = ()
    omit_tokens: bool = False
    dataset: str | None = None  # its name, where a run has several

    def line(self, scored: ScoredRecord) -> dict[str, Any]:
        return self.with_kept(scored, self.scores(scored))

    def scores(self, scored: ScoredRecord) -> dict[str, Any]:
        """The line's own keys."""
        record = scored.encoded
        line: dict[str, Any] = {"index": record.row.index}
        if (identifier := lookup(record.row.fields, self.data.columns.id or "id")) is not None:
            line["id"] = strict_json(identifier)
        line |= self._by_shape(scored)
        if record.flags:
            line["flags"] = list(record.flags)
        if self.data.group_by is not None:
            line["group"] = group_of(record.row, self.data.group_by)
        if self.dataset is not None:
            line["dataset"] = self.dataset
        return line

    def with_kept(self, scored: ScoredRecord, line: dict[str, Any]) -> dict[str, Any]:
        if self.keep:
            line |= kept_columns(scored.encoded.row, self.data, self.keep, line, _is_reserved)
        return line

    def _by_shape(self, scored: ScoredRecord) -> dict[str, Any]:
        record = scored.encoded
        if record.error is not None:
            return {"error": record.error}
        if not any(len(found.logprobs) for found in scored.scores):
            return {"error": "the record has no token to score"}
        scores = [self._score(*pair) for pair in zip(record.parts, scored.scores, strict=True)]
        if record.shape == "pair":
            pair: dict[str, Any] = dict(zip(("chosen", "rejected"), scores, strict=True))
            if any("reference_logprob" in score for score in scores):
                gains = [s["logprob"] - s.get("reference_logprob", 0.0) for s in scores]
                pair["dpo_margin"] = gains[0] - gains[1]
            return pair
        if record.shape == "group" or len(scores) > 1:
            label = {} if record.label is None else {"label": record.label}
            return {"completions": scores, **label}
        return scores[0]

    def _score(self, part: Part, found: TokenScores) -> dict[str, Any]:
        ids = part.target_ids().tolist()
        score: dict[str, Any] = {"logprob": None, "num_tokens": len(ids), "greedy": None}
        score["token_ids"] = ids  # the keys so far fix the order in which a line starts
        for name, values in found.arrays().items():
            for key, value in SCORE_COLUMNS[name].line.items():
                score[key] = value(values)
        score["tokens_hash"] = part.tokens_hash()
        if self.speller is not None:
            score["tokens"] = list(map(self.speller.token, ids))
            score["offsets"] = None if part.spans is None else part.spans.tolist()
        if part.channels is not None:
            score["channels"] = part.channels
        if part.sampler_logprobs is not None and not np.isnan(part.sampler_logprobs).all():
            gaps = np.abs(found.logprobs - part.sampler_logprobs)[~np.isnan(part.sampler_logprobs)]
            score["sampler_gap"] = strict_json({"mean": gaps.mean(), "max": gaps.max()})
        if self.omit_tokens:  # compare must still see whether two runs scored the same tokens
            score = {key: value for key, value in score.items() if not _is_per_token(key, value)}
            score["targets_hash"] = targets_hash(ids)
        return score


def kept_columns(
    row: Row,
    data: DataConfig,
    names: Sequence[str],
    line: Mapping[str, Any],
    is_reserved: Callable[[str], bool],
) -> dict[str, Any]:
    """`output.keep`'s columns. One that would take the place of a key of `line` is renamed."""
    kept = {}
    for name in names:
        value = strict_json(lookup(row.fields, name))
        other_column = getattr(data.columns, name, None) not in (None, name)
        taken = (name in ("id", "label") and other_column) or line.get(name, value) != value
        if taken or is_reserved(name):
            renamed = f"input_{name}"
            while renamed in names or renamed in kept:
                renamed = f"input_{renamed}"
            kept[renamed] = value
        elif name != "id":  # it is in the line already, if the record has one
            kept[name] = value
    return kept


def _is_per_token(key: str, value: Any) -> bool:
    return isinstance(value, list) or key == "offsets"


def _is_reserved(key: str) -> bool:
    return key in _OWN_KEYS or any(key in column.line for column in SCORE_COLUMNS.values())


def strict_json(value: Any) -> Any:
    """`value` with what JSON lacks replaced: NaN and infinity by null, other objects by text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)

"""Read a reference's log-probs from `objective.reference_scores`: score-logprobs' output."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqtool.errors import BadRecord, Damaged, DataError
from seqtool.runs.matching import scores_fingerprint, why_other_tokens
from seqtool.runs.outputs import SCORE_RECORD, SCORES
from seqtool.runs.record import RunRecord
from seqtool.runs.record_lines import read_lines
from seqtool.runs.tokenizer_identity import same_vocabulary
from seqtool.training.examples import StoredPart, TrainingSet

_SIDES = ("chosen", "rejected")
_KEY = "objective.reference_scores"
_LEFT_OUT = -1e30  # This log-prob gets no weight, where -inf would make the loss NaN.


@dataclass(frozen=True)
class ReferenceScores:
    """The scores are a file like scores.jsonl. The user may have moved it away from its record."""

    path: Path
    fingerprint: str
    record: RunRecord | None

    @classmethod
    def open(cls, setting: str) -> ReferenceScores:
        """Find and hash the file that `objective.reference_scores` names."""
        path = Path(setting).expanduser()
        if path.is_dir():
            path = path / SCORES
        if not path.is_file():
            raise DataError(f"{_KEY}: there is no {path}. Give an output.dir of score-logprobs.")
        record_path = path.with_name(SCORE_RECORD)
        record = RunRecord.read(record_path) if record_path.is_file() else None
        return cls(path, scores_fingerprint(path, record), record)

    @property
    def data_set_names(self) -> list[str]:
        """The data sets that the scores are known to cover."""
        return list(self.record.data) if self.record else []

    def read(
        self,
        data: TrainingSet,
        items: Sequence[int],
        settings: Mapping[str, Mapping[str, Any]],
        vocabulary_size: int,
    ) -> NDArray[Any]:
        """Read the scores of `items`, and check each part by its tokens and its images.

        `settings` is all that decides each data set's tokens, to say why a hash differs.
        """
        kind = data.objective.reference
        self._check_temperature(1 if kind == "top-k" else data.objective.temperature)
        # Each record's parts are taken out of this as its line is read.
        wanted: dict[tuple[str, int], list[StoredPart]] = {}
        for part in data.stored_parts(items):
            wanted.setdefault(data.origin(part.item), []).append(part)
        # A line names its data set only if the scoring run had several.
        only_name = next(iter(settings)) if len(settings) == 1 else None
        table = _Table(data, vocabulary_size, self._has_same_vocabulary(settings))
        for number, line in read_lines(self.path, blanks=True):
            place = f"{self.path}, line {number}"
            try:
                name = line.get("dataset", only_name)
                for part in wanted.pop((name, line["index"]), ()):
                    score = _score_in_line(line, part.number, needs_pair=kind == "pair sums")
                    if score["tokens_hash"] != part.tokens_hash:
                        raise BadRecord(
                            f"row {line['index']} was scored on other tokens than training uses.\n"
                            + _differences(self.record, name, settings[name])
                        )
                    if not self._has_same_rows(name, settings[name]):
                        _check_images(data.images_hash_of(part), score, line["index"])
                    table.take(part, score)
            except BadRecord as error:
                raise DataError(f"{place}: {error}") from None
            except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
                whose = "a pair's" if kind == "pair sums" else "this record's"
                raise DataError(f"{place} is not {whose} line from score-logprobs.") from None
        if wanted:
            name, row = min(wanted)
            noun = "pairs" if kind == "pair sums" else "records"
            raise DataError(
                f"{_KEY}: {self.path} lacks {len(wanted):,} of the {noun}, first row {row} of "
                f"{name}. Score the same data, with the same data.limit."
            )
        self._check_checksum()
        return table.values

    def _check_temperature(self, needed: float) -> None:
        if self.record is None:
            return
        temperature = self.record.settings.get("score.temperature", needed)
        if temperature != needed:
            raise DataError(
                f"{_KEY}: {self.path} has score.temperature={temperature}, and training needs "
                f"{needed:g}."
            )

    def _check_checksum(self) -> None:
        if self.record is not None and not self.record.matches_checksum(self.path):
            raise Damaged(
                f"{_KEY}: {self.path} is damaged: it does not match the checksum in "
                f"{self.record.path}. Run score-logprobs again. To use a file that you edited, "
                f"move it away from {SCORE_RECORD}."
            )

    def _has_same_rows(self, name: str, settings: Mapping[str, Any]) -> bool:
        """Say whether this very data was scored. Its fingerprint covers the images' files."""
        fingerprint = settings.get("data")
        if self.record is None or fingerprint is None:
            return False
        scored = self.record.data
        if len(scored) == 1:  # Its lines then name no data set.
            name = next(iter(scored))
        return name in scored and scored[name].fingerprint == fingerprint

    def _has_same_vocabulary(self, settings: Mapping[str, Mapping[str, Any]]) -> bool:
        """Say whether scoring and training are known to give each token the same id."""
        in_training = next(iter(settings.values()))["model.tokenizer"]
        in_scoring = self.record.model.tokenizer_fingerprint if self.record else None
        if not in_training or not in_scoring:
            return False
        return same_vocabulary(in_training, in_scoring)


def _check_images(images_hash: str | None, score: Mapping[str, Any], row: int) -> None:
    """Two images of one size have the same tokens, so the tokens' hash cannot tell them apart."""
    if images_hash is None or score.get("images_hash") == images_hash:
        return
    cause = f"row {row} was scored on other images than training uses"
    if "images_hash" not in score:
        cause = f"nothing shows that row {row} was scored on the images that training uses"
    raise BadRecord(f"{cause}.\nScore the training data itself, or leave {_KEY} out.")


def _score_in_line(line: Any, number: int, needs_pair: bool) -> Any:
    """Return the object of the record's part `number` from its line of scores.jsonl."""
    if "error" in line:
        raise BadRecord(f"row {line['index']} was not scored: {line['error']}")
    if needs_pair or "chosen" in line:
        scores = [line[side] for side in _SIDES]
    else:
        scores = line.get("completions") or [line]
    return scores[number]


class _Table:
    """The table gathers stored scores in the form that `TrainingSet.set_reference` takes."""

    def __init__(self, training: TrainingSet, vocabulary_size: int, same_tokens: bool) -> None:
        self._training = training
        self._size = vocabulary_size
        self._same_tokens = same_tokens
        self.values = training.empty_reference()
        if training.objective.reference == "pair sums":
            self.values.fill(0)  # A side without targets is not among the stored parts.

    def take(self, part: StoredPart, score: Mapping[str, Any]) -> None:
        kind = self._training.objective.reference
        count = part.targets.stop - part.targets.start
        if kind == "pair sums":
            logprobs = np.array(float(score["logprob"]))
            self.values[part.item, part.number] = logprobs
        elif "targets_hash" in score and "token_logprobs" not in score:
            raise BadRecord("it has no log-prob for each token. Score without output.omit_tokens.")
        elif kind == "tokens":
            logprobs = np.array(score["token_logprobs"], np.float32).reshape(count)
            self.values[part.targets] = logprobs
        else:
            logprobs = self._take_top(part.targets, count, score)
        if not np.isfinite(logprobs).all():
            raise BadRecord("a log-prob is NaN or infinite.")

    def _take_top(self, targets: slice, count: int, score: Mapping[str, Any]) -> NDArray[Any]:
        if "top_ids" not in score:
            raise BadRecord(
                "it has no top-k. Run score-logprobs with score.top_k=32, or another k."
            )
        ids = np.array(score["top_ids"], np.int32).reshape(count, -1)
        # With the same tokenizer, a larger id is a row that only pads the teacher's vocabulary.
        padding = (ids >= self._size) & self._same_tokens
        ids[padding] = 0
        wrong = ids[(ids < 0) | (ids >= self._size)]
        if len(wrong):
            raise BadRecord(
                f"the top-k has token {wrong[0]}, but the model's last id is {self._size - 1}."
            )
        if padding.all(1).any():
            raise BadRecord(
                "a target's top-k holds no token of the tokenizer. Score with a larger score.top_k."
            )
        if not self.values["top_ids"].size:  # The first line that is read decides k.
            self.values = self._training.empty_reference(ids.shape[1])
        shape = self.values["top_ids"][targets].shape
        logprobs = np.array(score["top_logprobs"], np.float32).reshape(shape)
        logprobs[padding.reshape(shape)] = _LEFT_OUT
        self.values["top_ids"][targets] = ids.reshape(shape)
        self.values["top_logprobs"][targets] = logprobs
        return logprobs


def _differences(record: RunRecord | None, name: str, training: Mapping[str, Any]) -> str:
    """Say why the data set `name` had other tokens in scoring than it has in training."""
    if record is None:
        return (
            f"There is no {SCORE_RECORD} beside it to say why. Training's defaults are "
            "data.append_eos=true and data.truncate=right: score with these."
        )
    lines = why_other_tokens(record.model, record.data, name, training, is_training=True)
    return "\n".join([*lines, f"Score again with training's settings, or leave {_KEY} out."])

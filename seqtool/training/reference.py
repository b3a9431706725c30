"""The reference's log-probs: from a scoring pass, or from score-logprobs' output."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from seqtool.errors import BadRecord, Damaged, DataError
from seqtool.runs.tokenizer_identity import same_tokenizer, same_vocabulary
from seqtool.runtime.files import file_checksum, read_json
from seqtool.training.examples import StoredPart, TrainingSet
from seqtool.types import Ints, TokenScores, total

if TYPE_CHECKING:
    from seqtool.scoring.pipeline import Pipeline

_SIDES = ("chosen", "rejected")
_KEY = "objective.reference_scores"
# Scoring has other defaults for these, but they change a record's tokens only if it is cut into
# windows. So they are named only when nothing else differs.
_SELDOM_AT_FAULT = ("protocol.window", "protocol.stride")
_LEFT_OUT = -1e30  # This log-prob gets no weight, where -inf would make the loss NaN.


def score_reference(pipeline: Pipeline, training: TrainingSet, waves: list[Ints]) -> NDArray[Any]:
    """Score the stored examples in `waves`. Rank 0 gets the log-probs, with NaN for the rest."""
    logprobs = training.empty_reference()
    for loader in training.stored_loaders(waves):
        for scored in pipeline.score(loader):
            item = scored.encoded.row.fields["item"]
            if training.objective.reference == "pair sums":
                logprobs[item] = [total(side.logprobs) for side in scored.scores]
            else:
                logprobs[training.targets_of(item)] = TokenScores.join(scored.scores).logprobs
    return logprobs


def _scores_file(scores_path: str) -> Path:
    path = Path(scores_path).expanduser()
    if path.is_dir():
        path = path / "scores.jsonl"
    if not path.is_file():
        raise DataError(f"{_KEY}: there is no {path}. Give an output.dir of score-logprobs.")
    return path


def scored_sets(scores_path: str) -> list[str]:
    """Return the names of the data sets that stored scores cover, as far as run.json says."""
    return list(_provenance(_scores_file(scores_path)).get("data", {}))


def scored_model(scores_path: str) -> str | None:
    """Return the fingerprint of the model that gave stored scores, if their run.json is there."""
    revision: str | None = _provenance(_scores_file(scores_path)).get("model", {}).get("revision")
    return revision


def _provenance(scores: Path) -> dict[str, Any]:
    run = scores.with_name("run.json")
    return dict(read_json(run).get("provenance", {})) if run.is_file() else {}


def scores_fingerprint(scores_path: str) -> str:
    with _scores_file(scores_path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def read_reference(
    scores_path: str,
    training: TrainingSet,
    items: list[int],
    settings: Mapping[str, Mapping[str, Any]],
    vocabulary_size: int,
) -> NDArray[Any]:
    """Read the reference's scores of `items`, and check each part by its tokens' hash.

    `settings` is all that decides each data set's tokens, to say why a hash differs.
    """
    path = _scores_file(scores_path)
    provenance = _provenance(path)
    kind = training.objective.reference
    _check_temperature(path, provenance, 1 if kind == "top-k" else training.objective.temperature)
    # Each record's parts are taken out of this as its line is read.
    wanted: dict[tuple[str, int], list[StoredPart]] = {}
    for part in training.stored_parts(items):
        wanted.setdefault(training.origin(part.item), []).append(part)
    # A line names its data set only if the scoring run had several.
    only_name = next(iter(settings)) if len(settings) == 1 else None
    table = _Table(training, vocabulary_size, _has_same_vocabulary(provenance, settings))
    for place, line in _lines(path):
        try:
            name = line.get("dataset", only_name)
            for part in wanted.pop((name, line["index"]), ()):
                score = _score_in_line(line, part.number, needs_pair=kind == "pair sums")
                if score["tokens_hash"] != part.tokens_hash:
                    raise BadRecord(
                        f"row {line['index']} was scored on other tokens than training uses.\n"
                        + _differences(provenance, name, settings[name])
                    )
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
            f"{_KEY}: {path} lacks {len(wanted):,} of the {noun}, first row {row} of {name}. "
            "Score the same data, with the same data.limit."
        )
    _check_checksum(path, provenance)
    return table.values


def _check_temperature(path: Path, provenance: Mapping[str, Any], needed: float) -> None:
    temperature = provenance.get("settings", {}).get("score.temperature", needed)
    if temperature != needed:
        raise DataError(
            f"{_KEY}: {path} has score.temperature={temperature}, and training needs {needed:g}."
        )


def _check_checksum(path: Path, provenance: Mapping[str, Any]) -> None:
    if provenance.get("checksums", {}).get(path.name) not in (None, file_checksum(path)):
        run = path.with_name("run.json")
        raise Damaged(
            f"{_KEY}: {path} is damaged: it does not match the checksum in {run}. Run "
            "score-logprobs again. To use a file that you edited, move it away from run.json."
        )


def _has_same_vocabulary(
    provenance: Mapping[str, Any], settings: Mapping[str, Mapping[str, Any]]
) -> bool:
    """Say whether scoring and training are known to give each token the same id."""
    in_training = next(iter(settings.values()))["model.tokenizer"]
    in_scoring = provenance.get("model", {}).get("tokenizer_fingerprint")
    if not in_training or not in_scoring:
        return False
    return same_vocabulary(in_training, in_scoring)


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


def _lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each line's place in words, with its parsed JSON. Blank lines are passed over."""
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            try:
                if text.strip():
                    yield f"{path}, line {number}", json.loads(text)
            except ValueError as error:
                raise DataError(f"{path}, line {number} is not JSON: {error}") from error


def _differences(provenance: Mapping[str, Any], name: str, training: Mapping[str, Any]) -> str:
    """Say why the data set `name` had other tokens in scoring than it has in training."""
    sets = provenance.get("data", {})
    scored_set = next(iter(sets.values())) if len(sets) == 1 else sets.get(name)
    if scored_set is None:
        return (
            "There is no run.json beside it to say why. Training's defaults are "
            "data.append_eos=true and data.truncate=right: score with these."
        )
    scoring = {
        **scored_set["settings"],
        "model.tokenizer": provenance["model"]["tokenizer_fingerprint"],
        "data": scored_set["fingerprint"],
    }
    if same_tokenizer(training.get("model.tokenizer"), scoring["model.tokenizer"]):
        scoring["model.tokenizer"] = training.get("model.tokenizer")
    keys = [key for key in {**training, **scoring} if training.get(key) != scoring.get(key)]
    likely_keys = [key for key in keys if key not in _SELDOM_AT_FAULT]
    lines = [
        f"  {key}: {json.dumps(scoring.get(key))} there, {json.dumps(training.get(key))} here"
        for key in likely_keys or keys
    ]
    if not keys:
        lines.append("No setting differs, so an earlier release made these tokens differently.")
    if training.get("data.turns") == "auto":
        lines.append("If earlier replies have reasoning, set data.turns=each in both commands.")
    return "\n".join([*lines, f"Score again with training's settings, or leave {_KEY} out."])

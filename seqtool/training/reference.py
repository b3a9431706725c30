"""The reference's log-probs: from a scoring pass, or from score-logprobs' output."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from seqtool.errors import BadRecord, Damaged, DataError
from seqtool.runtime.files import file_checksum, read_json
from seqtool.runtime.tokenizer_identity import same_tokenizer, same_vocabulary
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
    for scored in chain.from_iterable(map(pipeline.score, training.stored_loaders(waves))):
        item = scored.encoded.row.fields["item"]
        if training.objective.reference == "pair sums":
            logprobs[item] = [total(side.logprobs) for side in scored.scores]
        else:
            logprobs[training.targets_of(item)] = TokenScores.join(scored.scores).logprobs
    return logprobs


def _scores_file(given: str) -> Path:
    path = Path(given).expanduser()
    path = path / "scores.jsonl" if path.is_dir() else path
    if not path.is_file():
        raise DataError(f"{_KEY}: there is no {path}. Give an output.dir of score-logprobs.")
    return path


def scored_sets(given: str) -> list[str]:
    """The names of the data sets that stored scores cover, as far as their run.json says."""
    return list(_provenance(_scores_file(given)).get("data", {}))


def scored_model(given: str) -> str | None:
    """The fingerprint of the model that gave stored scores, if their run.json is there."""
    revision: str | None = _provenance(_scores_file(given)).get("model", {}).get("revision")
    return revision


def _provenance(scores: Path) -> dict[str, Any]:
    run = scores.with_name("run.json")
    return dict(read_json(run).get("provenance", {})) if run.is_file() else {}


def scores_fingerprint(given: str) -> str:
    with _scores_file(given).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def read_reference(
    given: str,
    training: TrainingSet,
    items: list[int],
    settings: Mapping[str, Mapping[str, Any]],
    vocabulary_size: int,
) -> NDArray[Any]:
    """What the objective needs of its reference for `items`, each part checked by its tokens' hash.

    `settings` is all that decides each data set's tokens, to say why a hash differs.
    """
    path = _scores_file(given)
    run, provenance = path.with_name("run.json"), _provenance(path)
    kind = training.objective.reference
    needed = 1 if kind == "top-k" else training.objective.temperature
    if (temperature := provenance.get("settings", {}).get("score.temperature", needed)) != needed:
        raise DataError(
            f"{_KEY}: {path} has score.temperature={temperature}, and training needs {needed:g}."
        )
    wanted: dict[tuple[str, int], list[StoredPart]] = {}
    for part in training.stored_parts(items):
        wanted.setdefault(training.origin(part.item), []).append(part)
    only = next(iter(settings)) if len(settings) == 1 else None
    ours = next(iter(settings.values()))["model.tokenizer"]
    theirs = provenance.get("model", {}).get("tokenizer_fingerprint")
    same_tokens = bool(ours and theirs) and same_vocabulary(ours, theirs)
    table = _Table(training, vocabulary_size, same_tokens)
    for place, line in _lines(path):
        try:
            name = line.get("dataset", only)
            for part in wanted.pop((name, line["index"]), ()):
                if "error" in line:
                    raise BadRecord(f"row {line['index']} was not scored: {line['error']}")
                is_pair = kind == "pair sums" or "chosen" in line
                scores = [line[side] for side in _SIDES] if is_pair else line.get("completions")
                score = (scores or [line])[part.number]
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
        raise DataError(
            f"{_KEY}: {path} lacks {len(wanted):,} of the "
            f"{'pairs' if kind == 'pair sums' else 'records'}, first row {row} of {name}. "
            "Score the same data, with the same data.limit."
        )
    if provenance.get("checksums", {}).get(path.name) not in (None, file_checksum(path)):
        raise Damaged(
            f"{_KEY}: {path} is damaged: it does not match the checksum in {run}. Run "
            "score-logprobs again. To use a file that you edited, move it away from run.json."
        )
    return table.values


class _Table:
    """Gathers stored scores in the form that `TrainingSet.set_reference` takes."""

    def __init__(self, training: TrainingSet, vocabulary_size: int, same_tokens: bool) -> None:
        self._training, self._size = training, vocabulary_size
        self._same_tokens = same_tokens
        self.values = training.empty_reference()
        if training.objective.reference == "pair sums":
            self.values.fill(0)  # a side without targets is not among the stored parts

    def take(self, part: StoredPart, score: Mapping[str, Any]) -> None:
        kind, count = self._training.objective.reference, part.targets.stop - part.targets.start
        if kind == "pair sums":
            logprobs = self.values[part.item, part.number] = np.array(float(score["logprob"]))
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
        if not self.values["top_ids"].size:
            self.values = self._training.empty_reference(ids.shape[1])
        shape = self.values["top_ids"][targets].shape
        logprobs = np.array(score["top_logprobs"], np.float32).reshape(shape)
        logprobs[padding.reshape(shape)] = _LEFT_OUT
        self.values["top_ids"][targets] = ids.reshape(shape)
        self.values["top_logprobs"][targets] = logprobs
        return logprobs


def _lines(path: Path) -> Iterator[tuple[str, Any]]:
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            try:
                if text.strip():
                    yield f"{path}, line {number}", json.loads(text)
            except ValueError as error:
                raise DataError(f"{path}, line {number} is not JSON: {error}") from error


def _differences(provenance: Mapping[str, Any], name: str, ours: Mapping[str, Any]) -> str:
    sets = provenance.get("data", {})
    found = next(iter(sets.values())) if len(sets) == 1 else sets.get(name)
    if found is None:
        return (
            "There is no run.json beside it to say why. Training's defaults are "
            "data.append_eos=true and data.truncate=right: score with these."
        )
    theirs = {
        **found["settings"],
        "model.tokenizer": provenance["model"]["tokenizer_fingerprint"],
        "data": found["fingerprint"],
    }
    if same_tokenizer(ours.get("model.tokenizer"), theirs["model.tokenizer"]):
        theirs["model.tokenizer"] = ours.get("model.tokenizer")
    keys = [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]
    lines = [
        f"  {key}: {json.dumps(theirs.get(key))} there, {json.dumps(ours.get(key))} here"
        for key in [key for key in keys if key not in _SELDOM_AT_FAULT] or keys
    ]
    if not keys:
        lines.append("No setting differs, so an earlier release made these tokens differently.")
    if ours.get("data.turns") == "auto":
        lines.append("If earlier replies have reasoning, set data.turns=each in both commands.")
    return "\n".join([*lines, f"Score again with training's settings, or leave {_KEY} out."])

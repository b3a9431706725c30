"""The reference's log-probs: from a scoring pass, or from score-logprobs' output."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from seqtool.errors import Damaged, DataError
from seqtool.runtime.files import file_checksum, read_json
from seqtool.training.examples import TrainingSet
from seqtool.types import TokenScores, total

if TYPE_CHECKING:
    from seqtool.scoring.pipeline import Pipeline

_SIDES = ("chosen", "rejected")
_KEY = "objective.reference_scores"
# Scoring has other defaults for these, which bear on a pair only if it is cut into windows.
_SELDOM_AT_FAULT = ("protocol.window", "protocol.stride")


def score_reference(pipeline: Pipeline, training: TrainingSet, items: list[int]) -> NDArray[Any]:
    """On rank 0, from the stored examples of `items`. What the run never reaches stays NaN."""
    logprobs = training.empty_reference()
    for scored in chain.from_iterable(map(pipeline.score, training.stored_loaders(items))):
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


def scores_fingerprint(given: str) -> str:
    with _scores_file(given).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def read_reference(
    given: str, training: TrainingSet, items: list[int], settings: Mapping[str, Mapping[str, Any]]
) -> NDArray[Any]:
    """[pairs, 2] the summed log-probs of `items`, each checked by its tokens' hash.

    `settings` is all that decides each data set's tokens, to say why a hash differs.
    """
    path = _scores_file(given)
    run = path.with_name("run.json")
    provenance = read_json(run).get("provenance", {}) if run.is_file() else {}
    if (temperature := provenance.get("settings", {}).get("score.temperature", 1)) != 1:
        raise DataError(
            f"{_KEY}: {path} has score.temperature={temperature}, and training needs 1."
        )
    wanted = {training.origin(item): item for item in items}
    only = next(iter(settings)) if len(settings) == 1 else None
    scores = training.empty_reference()
    for place, line in _lines(path):
        try:
            name = line.get("dataset", only)
            item = wanted.pop((name, line["index"]), None)
            if item is None:
                continue
            if "error" in line:
                raise DataError(f"{place}: row {line['index']} was not scored: {line['error']}")
            hashes = [line[side]["tokens_hash"] for side in _SIDES]
            scores[item] = [float(line[side]["logprob"]) for side in _SIDES]
        except DataError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError):
            raise DataError(f"{place} is not a pair's line from score-logprobs.") from None
        if hashes != training.tokens_hashes(item):
            raise DataError(
                f"{place}: row {line['index']} was scored on other tokens than training uses.\n"
                + _differences(provenance, name, settings[name])
            )
        if not math.isfinite(scores[item].sum()):
            raise DataError(f"{place}: a log-prob is NaN or infinite.")
    if wanted:
        name, row = min(wanted)
        raise DataError(
            f"{_KEY}: {path} lacks {len(wanted):,} of the pairs, first row {row} of {name}. "
            "Score the same data, with the same data.limit."
        )
    if provenance.get("checksums", {}).get(path.name) not in (None, file_checksum(path)):
        raise Damaged(
            f"{_KEY}: {path} is damaged: it does not match the checksum in {run}. Run "
            "score-logprobs again. To use a file that you edited, move it away from run.json."
        )
    return scores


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
    keys = [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]
    lines = [
        f"  {key}: {json.dumps(theirs.get(key))} there, {json.dumps(ours.get(key))} here"
        for key in [key for key in keys if key not in _SELDOM_AT_FAULT] or keys
    ]
    return "\n".join([*lines, f"Score again with training's settings, or leave {_KEY} out."])

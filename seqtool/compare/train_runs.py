"""A finished training run on disk, as `compare` reads it."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from seqtool.errors import Damaged, DataError
from seqtool.metrics.step_lines import comparable_lines
from seqtool.metrics.validation import StepLine, is_validated
from seqtool.runtime.files import file_checksum


class TrainRun:
    command = "train"

    def __init__(self, record: Path, content: dict[str, Any]) -> None:
        self.folder = record.parent
        try:
            provenance, result = content["provenance"], content["result"]
            model, config = provenance["model"], content["config"]
            self.steps, self.tokens = int(result["steps"]), int(result["tokens"])
            self.kept: dict[str, Any] | None = result.get("best")  # by `train.keep_best`
            self.objective = str(provenance["settings"]["objective"])
            self.title = f"{self.objective} of {_named(model)}, {provenance['precision']}"
            self.tokenizer = model["tokenizer_fingerprint"]
            self.settings, self.contents = _settings(provenance, config)
            self.valid_sources = dict(config["train"]["valid"])
            # A hash of each validation set's or task's tokens. Older runs stored none.
            self.valid_tokens: dict[str, str] = {
                name.removeprefix("valid/"): own["fingerprint"]
                for name, own in content.get("datasets", {}).items()
                if "fingerprint" in own
            }
            # The first release did not list the sets of pairs, but only DPO read pairs then.
            older = "valid" not in result and self.objective == "dpo"
            self.valid_pairs = list(result.get("valid_pairs", self.valid_sources if older else ()))
            keys = (key for own in result.get("valid", {}).values() for key in own)
            self.valid_keys = list(dict.fromkeys(key for key in keys if not key.endswith("_ci")))
            checksum = provenance.get("checksums", {}).get("metrics.jsonl")
            content = content | {"initial": dict(content.get("initial") or {})}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DataError(f"{record} is not a result of train.") from error
        self.losses: list[tuple[int, float]] = []  # of each step's batch
        self.validated: list[StepLine] = []
        for line in comparable_lines(content, self._lines(checksum)):
            if line["step"]:
                self.losses.append((line["step"], line["loss"]))
            if not line["step"] or is_validated(line):
                self.validated.append(line)

    def _lines(self, checksum: str | None) -> Iterator[StepLine]:
        path, number = self.folder / "metrics.jsonl", 0
        try:
            with path.open("rb") as file:
                for number, text in enumerate(file, 1):
                    line = json.loads(text)
                    if not _is_step(line, number):
                        raise ValueError(f"it is not the figures of step {number}")
                    yield line
            if checksum not in (None, file_checksum(path)):
                raise Damaged(f"{path} does not match its checksum. Run train again.")
        except OSError as error:
            raise DataError(f"{path} cannot be read: {error.strerror}.") from error
        except ValueError as error:
            raise Damaged(f"{path}, line {number} is damaged: {error}") from error
        if number != self.steps:
            raise Damaged(f"{path} has {number} steps, but train.json has {self.steps}.")


def _is_step(line: Any, step: int) -> bool:
    if not isinstance(line, dict) or line.get("step") != step or line.get("loss") is None:
        return False
    return all(value is None or isinstance(value, int | float) for value in line.values())


def _settings(
    provenance: dict[str, Any], config: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings as they were resolved; and a hash of what each path among them held."""
    model, reference, sets = provenance["model"], provenance["reference"], provenance["data"]
    settings = {
        "model": _named(model),
        "reference": reference and _named(reference),
        "data": ", ".join(source["path"] for source in sets.values()),
    }
    contents = {
        "model": model["revision"],
        "reference": reference and reference["revision"],
        "data": _joined(source["fingerprint"] for source in sets.values()),
    }
    own = [source["settings"] for source in sets.values()]
    of_data = {key: _joined(each.get(key) for each in own) for one in own for key in one}
    # With several data sets, the stored settings repeat each of theirs as "<key> of <name>".
    repeated = {f"{key} of {name}" for key in (*of_data, "data") for name in sets}
    others = {k: v for k, v in provenance["settings"].items() if k not in {*repeated, *settings}}
    others["train.valid_every"] = config["train"]["valid_every"]
    return settings | of_data | others, contents


def _joined(values: Iterable[Any]) -> Any:
    """The data sets' one value, or a list if they disagree."""
    every = list(values)
    return every[0] if every.count(every[0]) == len(every) else every


def _named(model: dict[str, Any]) -> str:
    return " + ".join(filter(None, (model["path"], model["adapter"])))

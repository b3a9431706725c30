"""Read the settings of a run that an earlier release stored as those of today.

Some settings are worked out by seqtool, and today's code works them out differently. The user has
changed nothing then, so the stored run is this same run, although its numbers may be out of date.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from copy import deepcopy
from typing import Any

from seqtool.config.fields import Command
from seqtool.runs.tokenizer_identity import same_tokenizer

# These follow from the tokenizer, whose `add_bos_token` the earlier releases ignored.
_FROM_THE_TOKENIZER = ("start_token", "tokenizer_adds_bos")


def migrate_record(command: Command, stored: dict[str, Any]) -> dict[str, Any]:
    """Return a record's content in today's form. A record of today's comes back equal."""
    content = deepcopy(stored)
    _add_fingerprints_without_id(content["provenance"])
    if command == Command.TRAIN:
        _add_validation(content)
    if command == Command.SCORE_LOGPROBS:
        for summary in content.get("datasets", {}).values():
            summary.setdefault("shapes", {})  # The first release did not count them.
    return content


def _add_fingerprints_without_id(provenance: dict[str, Any]) -> None:
    """Earlier releases hashed data only once, and with its ids if `data.columns.id` named any."""
    settings = provenance.get("settings", {})
    names_ids = any(settings[key] for key in settings if setting_name(key) == "data.columns.id")
    for data in provenance.get("data", {}).values():
        data.setdefault("fingerprint_without_id", None if names_ids else data["fingerprint"])


def _add_validation(content: dict[str, Any]) -> None:
    """The first release stored only each validation set's last loss, and no hash of its data.

    `valid_sources` then has each set's path or name, which is all that identifies it.
    """
    if "checksums" in content["provenance"]:
        return
    sources = dict(content["config"]["train"]["valid"])
    content["valid_sources"] = sources
    result = content.get("result")
    if result is None or "valid" in result:
        return
    result["valid"] = {name: {"loss": loss} for name, loss in result["valid_loss"].items()}
    if "valid_acc" in result:
        result["valid_tasks"] = {name: {"acc": acc} for name, acc in result["valid_acc"].items()}
    # Only DPO read pairs then.
    if sources and content["provenance"]["settings"]["objective"] == "dpo":
        result["valid_pairs"] = list(sources)


def is_from_earlier_release(stored: Mapping[str, Any]) -> bool:
    """Their fingerprint of a tokenizer has one part, and today's has two."""
    return "-" not in (stored.get("model.tokenizer") or "")


def corrected_keys(
    stored: Mapping[str, Any], current: Mapping[str, Any], left_to_seqtool: Collection[str]
) -> list[str]:
    """The settings that only a corrected default has changed, and that may change the numbers."""
    if not is_from_earlier_release(stored):
        return []
    corrected = []
    for key in stored:
        if key == "model.tokenizer" and same_tokenizer(stored[key], current.get(key)):
            continue
        is_derived = setting_name(key) in (*_FROM_THE_TOKENIZER, *left_to_seqtool)
        if is_derived and key in current and stored[key] != current[key]:
            corrected.append(key)
    return corrected


def migrated(
    stored: Mapping[str, Any], current: Mapping[str, Any], left_to_seqtool: Collection[str] = ()
) -> dict[str, Any]:
    """`stored`, with the current value of each setting that the user has not changed."""
    settings = dict(stored)
    if not is_from_earlier_release(stored):
        return settings
    for key in corrected_keys(stored, current, left_to_seqtool):
        settings[key] = current[key]
    for key, value in stored.items():
        if key == "model.tokenizer" and same_tokenizer(value, current.get(key)):
            settings[key] = current.get(key)
        if setting_name(key) == "data.turns" and (value, current.get(key)) == ("all", "auto"):
            settings[key] = "auto"
    return settings


def setting_name(key: str) -> str:
    """Among several data sets, a key has the form `<setting> of <data set>`."""
    return key.partition(" of ")[0]

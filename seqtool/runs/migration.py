"""Read what an earlier release stored as if today's code had stored it.

A record is migrated as it loads. Its settings can be migrated only beside today's: seqtool works
some of them out, and today's code works them out differently. The user has changed nothing then, so
the stored run is this same run, although its numbers may be out of date.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from copy import deepcopy
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from seqtool.config import Config, ObjectiveConfig, TrainConfig
from seqtool.config.fields import Command
from seqtool.runs.record_lines import renamed_column
from seqtool.runs.tokenizer_identity import same_tokenizer

# No user can set these. Earlier releases ignored a tokenizer's `add_bos_token`, and split words by
# other rules.
_ALWAYS_DERIVED = ("start_token", "tokenizer_adds_bos", "output.unit=word")
# Earlier releases stored a value for these in every run's config, whether or not it was given.
ALWAYS_STORED = ("objective.beta", "train.save_every", "train.keep_checkpoints")
_EARLIER_BETA = 0.1  # Earlier releases gave it to any objective that `objective.name` chose.
# A score of an earlier release had none of these keys, so a kept column could take their names.
_NEWER_SCORE_KEYS = (
    "num_bytes",
    "token_greedy",
    "token_top1_agrees",
    "token_means",
    "word_scores",
    "images_hash",
)


def migrate_record(command: Command, stored: dict[str, Any]) -> dict[str, Any]:
    """Return a record's content in today's form. A record of today's comes back equal."""
    content = deepcopy(stored)
    _add_fingerprints_without_id(content["provenance"])
    if command == Command.TRAIN:
        _add_validation(content)
    if command == Command.SCORE_LOGPROBS:
        _add_score_layout(content)
    if command == Command.EXPORT:
        # Earlier releases took no digest of the source's config and tokenizer, and could lose some.
        content.setdefault("source_files", None)
    return content


def _add_fingerprints_without_id(provenance: dict[str, Any]) -> None:
    """Earlier releases hashed data only once, and with its ids if `data.columns.id` named any."""
    settings = provenance.get("settings", {})
    names_ids = any(settings[key] for key in settings if setting_name(key) == "data.columns.id")
    for data in provenance.get("data", {}).values():
        data.setdefault("fingerprint_without_id", None if names_ids else data["fingerprint"])


def _add_score_layout(content: dict[str, Any]) -> None:
    """The first release had no tables, always wrote the tokens, and counted fewer things."""
    settings = content["provenance"].setdefault("settings", {})
    settings.setdefault("output.table", None)
    settings.setdefault("output.unit", None)
    settings.setdefault("output.omit_tokens", False)
    for summary in content.get("datasets", {}).values():
        summary.setdefault("shapes", {})
    if settings.get("score.hidden_states"):
        content.setdefault("feature_files", 1)  # It wrote at least that many.


def rename_kept_columns(line: dict[str, Any], keep: Collection[str]) -> None:
    """Give a line's kept columns today's names, so that none is taken for a part of its score."""
    for name in keep:
        if name not in _NEWER_SCORE_KEYS or name not in line:
            continue
        renamed = renamed_column(name, keep)
        if renamed not in line:
            line[renamed] = line.pop(name)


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


def with_earlier_beta(
    objective: ObjectiveConfig, stored_config: Mapping[str, Any]
) -> ObjectiveConfig:
    """Give an objective without a beta the one that an earlier release gave the stored run."""
    stored = stored_config.get("objective", {})
    had_earlier_beta = stored.get("name") == objective.name and stored.get("beta") == _EARLIER_BETA
    if objective.beta is None and had_earlier_beta:
        return replace(objective, beta=_EARLIER_BETA)
    return objective


def with_earlier_router_loss(train: TrainConfig, stored_config: Mapping[str, Any]) -> TrainConfig:
    """Keep a run that an earlier release began from gaining a balancing loss by default.

    Its config lacks the setting until a rerun stores this 0, which later reruns must keep too.
    """
    if train.router_loss is None and stored_config.get("train", {}).get("router_loss", 0) == 0:
        return replace(train, router_loss=0.0)
    return train


def migrate_exported_model(stored: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """Return export.json's description of its model, with today's place in training if it has none.

    An earlier release noted no such place under `model.adapter=none`.
    """
    return {**stored, "training": stored.get("training") or current["training"]}


def is_whole_earlier_export(folder: Path, content: Mapping[str, Any]) -> bool:
    """Tell whether an export without checksums is whole. Earlier releases noted only the sizes."""
    for name, size in content["files"].items():
        file = folder / name
        if not file.is_file() or file.stat().st_size != size:
            return False
    return True


def has_corrected_task_contexts(settings: Mapping[str, Any]) -> bool:
    """Tell whether a task has a setting under which an earlier release made other contexts."""
    for key, value in settings.items():
        name = setting_name(key)
        if (name == "task.chat" and value) or (name == "task.bos" and value is not None):
            return True
    return False


def derived_settings(
    config: Config, stored_config: Mapping[str, Any], has_trained_window: bool, has_adapter: bool
) -> list[str]:
    """Return the settings that neither run was given, and that an earlier release chose otherwise.

    `has_adapter` says that `model.adapter` names one.
    """
    current_config = asdict(config)

    def was_never_given(section: str, key: str) -> bool:
        stored = stored_config.get(section, {}).get(key)
        return stored is None and current_config[section][key] is None

    keys = []
    if has_trained_window and was_never_given("protocol", "window"):
        keys.append("protocol.window")
    if has_trained_window and was_never_given("data", "max_length"):
        keys.append("data.max_length")
    if was_never_given("protocol", "stride"):  # It follows from the window and from BOS.
        keys.append("protocol.stride")
    # The tokenizer and the template in an adapter's folder were passed over.
    if has_adapter and was_never_given("model", "tokenizer"):
        keys.append("model.tokenizer")
        if was_never_given("model", "chat_template"):
            keys.append("chat_template")
    # A reference's scores of outdated tokens must be made again before training can go on.
    had_scores = stored_config.get("objective", {}).get("reference_scores")
    if had_scores and config.objective.reference_scores:
        keys.append("objective.reference_scores")
    return keys


def migrate_settings(
    stored: Mapping[str, Any], current: Mapping[str, Any], derived: Collection[str]
) -> tuple[dict[str, Any], list[str]]:
    """Return `stored` with today's value for each setting that the user has not changed.

    The second result lists those among them that a corrected default has changed, so that the
    stored numbers may be out of date. `derived` is what `derived_settings` returned.
    """
    settings = dict(stored)
    corrected: list[str] = []
    # An earlier release's fingerprint of a tokenizer has one part, and today's has two.
    if "-" in (stored.get("model.tokenizer") or ""):
        return settings, corrected
    for key, value in stored.items():
        if key not in current or value == current[key]:
            continue
        name = setting_name(key)
        if name == "model.tokenizer" and same_tokenizer(value, current[key]):
            settings[key] = current[key]
        elif name == "data.turns" and value == "all" and current[key] == "auto":
            settings[key] = "auto"
        elif name in _ALWAYS_DERIVED or name in derived or _lacks_images(name, value, current[key]):
            settings[key] = current[key]
            corrected.append(key)
    return settings, corrected


def _lacks_images(name: str, stored: Any, current: Any) -> bool:
    """Tell whether a stored fingerprint of the data is only the first part of today's.

    It then does not show which images the run had.
    """
    return name == "data" and str(current).startswith(f"{stored}-")


def setting_name(key: str) -> str:
    """Return a key's setting. Among several data sets, a key is `<setting> of <data set>`."""
    return key.partition(" of ")[0]

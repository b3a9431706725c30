"""Match today's examples to those that a reference was scored on, and say why they differ.

`objective.reference_scores` and a stored reference both go by `Part.tokens_hash`, which covers an
example's tokens and which of them are targets, and by any images. Settings only serve to explain a
mismatch.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from seqtool.runs.record import RunRecord, StoredData, StoredModel
from seqtool.runs.tokenizer_identity import same_tokenizer
from seqtool.types import Example, Part

# Scoring has other defaults for these than training, but they change a record's tokens only if it
# is cut into windows. So training names them only when nothing else differs.
_SELDOM_AT_FAULT = ("protocol.window", "protocol.stride")
# A record's provenance has this key once `output.keep` has changed its lines.
SCORES_FINGERPRINT = "scores_fingerprint"


def scores_fingerprint(path: Path, record: RunRecord | None) -> str:
    """Hash a file of scores as it was first written. Training runs store this: never change it.

    `record` is the one beside the file. So other kept columns do not make them other scores.
    """
    if record is not None and path == record.lines_path:
        noted = record.provenance.get(SCORES_FINGERPRINT)
        if noted is not None and record.matches_checksum(path):
            return str(noted)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def example_key(example: Example) -> int:
    """Return the 64 bits under which an example is stored. Files hold these: never change them."""
    tokens_hash = Part([example]).tokens_hash()
    if not example.images:
        return int(tokens_hash, 16)
    # Two images of one size have the same tokens.
    digest = xxhash.xxh3_64(tokens_hash.encode())
    for name in sorted(example.images):
        digest.update(example.images[name].float().numpy().tobytes())
    return digest.intdigest()


def images_hash(part: Part) -> str | None:
    """Hash the examples that have images, if there are any. Files store this: never change it."""
    keys = [example_key(example) for example in part.examples if example.images]
    if not keys:
        return None
    return xxhash.xxh3_64_hexdigest(b"".join(key.to_bytes(8, "little") for key in keys))


def stored_token_settings(model: StoredModel, data: StoredData) -> dict[str, Any]:
    """Return all that decided the tokens on which `model` scored `data`."""
    hashes = {"model.tokenizer": model.tokenizer_fingerprint, "data": data.fingerprint}
    return data.settings | hashes


def why_other_tokens(
    model: StoredModel,
    data_sets: Mapping[str, StoredData],
    name: str,
    current: Mapping[str, Any],
    is_training: bool,
) -> list[str]:
    """Say in lines why today's data set `name` has other tokens than `model` was scored on.

    `current` has all that decides today's tokens, with the tokenizer's fingerprint.
    """
    data = _data_like(data_sets, name, current.get("data"))
    if data is None:
        return [f"The reference has no data set like {name}, only {', '.join(data_sets)}."]
    return _differing_settings(model, data, current, is_training)


def _data_like(
    data_sets: Mapping[str, StoredData], name: str, fingerprint: str | None
) -> StoredData | None:
    """Return the stored data set that the user most likely takes for this one."""
    same_rows = {key: data for key, data in data_sets.items() if data.fingerprint == fingerprint}
    if name in same_rows:
        return same_rows[name]
    if same_rows or len(data_sets) == 1:
        return next(iter((same_rows or data_sets).values()))
    return data_sets.get(name)


def _differing_settings(
    model: StoredModel, data: StoredData, current: Mapping[str, Any], is_training: bool
) -> list[str]:
    """Return a line for each setting under which `model` scored `data`, and that differs now."""
    stored = stored_token_settings(model, data)
    if same_tokenizer(current.get("model.tokenizer"), stored["model.tokenizer"]):
        stored["model.tokenizer"] = current.get("model.tokenizer")
    keys = [key for key in {**current, **stored} if current.get(key) != stored.get(key)]
    likely_keys = [key for key in keys if key not in _SELDOM_AT_FAULT]
    if is_training and likely_keys:
        keys = likely_keys
    lines = []
    for key in keys:
        there = json.dumps(stored.get(key))
        here = json.dumps(current.get(key))
        lines.append(f"  {key}: {there} there, {here} here")
    if not keys:
        lines.append("No setting differs, so an earlier release made these tokens differently.")
    if is_training and current.get("data.turns") == "auto":
        lines.append("If earlier replies have reasoning, set data.turns=each in both commands.")
    return lines

"""Match today's examples to those that a reference was scored on, and say why they differ.

`objective.reference_scores` and a stored reference both go by `Part.tokens_hash`, which covers an
example's tokens and which of them are targets. Settings only serve to explain a mismatch.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import xxhash

from seqtool.runs.record import StoredData, StoredModel
from seqtool.runs.tokenizer_identity import same_tokenizer
from seqtool.types import Example, Part

# Scoring has other defaults for these than training, but they change a record's tokens only if it
# is cut into windows. So training names them only when nothing else differs.
_SELDOM_AT_FAULT = ("protocol.window", "protocol.stride")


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


def differing_settings(
    model: StoredModel, data: StoredData, current: Mapping[str, Any], is_training: bool
) -> list[str]:
    """Return a line for each setting under which `model` scored `data`, and that differs now.

    `current` has all that decides today's tokens, with the tokenizer's fingerprint.
    """
    stored = {
        **data.settings,
        "model.tokenizer": model.tokenizer_fingerprint,
        "data": data.fingerprint,
    }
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

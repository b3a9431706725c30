"""The rules by which a tokenizer turns text into ids, apart from its vocabulary."""

from __future__ import annotations

from typing import Any

import orjson
import xxhash

# These change offsets or name a default, and never an id.
_IDLE_KEYS = ("trim_offsets",)


def rules_digest(tokenizer: Any) -> str:
    """Equal for tokenizers with the same normaliser, word splitting, merges, BOS and EOS."""
    rules: dict[str, Any] = {"ends": added_ends(tokenizer)}
    if tokenizer.is_fast:
        state = orjson.loads(tokenizer.backend_tokenizer.to_str())
        state["model"].pop("vocab", None)
        rules["normalizer"] = _steps(state["normalizer"])
        rules["pre_tokenizer"] = _steps(state["pre_tokenizer"])
        rules["model"] = _settings(state["model"])
    else:
        rules["class"] = type(tokenizer).__name__
    return xxhash.xxh3_64_hexdigest(orjson.dumps(rules, option=orjson.OPT_SORT_KEYS))


def added_ends(tokenizer: Any) -> list[int]:
    """The ids that the tokenizer puts around a text."""
    if not tokenizer.is_fast:
        return list(tokenizer.encode(""))
    from tokenizers import Encoding

    processor = tokenizer.backend_tokenizer.post_processor
    return processor.process(Encoding()).ids if processor else []


def _steps(rule: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A normaliser or pre-tokenizer as a flat list, since one rule can be nested in many ways."""
    if rule is None:
        return []
    if rule["type"] != "Sequence":
        return [_settings(rule)]
    steps = []
    for part in rule.get("normalizers") or rule.get("pretokenizers") or []:
        steps += _steps(part)
    return steps


def _settings(rule: dict[str, Any]) -> dict[str, Any]:
    """The settings that are on. Files write one that is off as null, false or an empty string."""
    return {key: value for key, value in rule.items() if value and key not in _IDLE_KEYS}

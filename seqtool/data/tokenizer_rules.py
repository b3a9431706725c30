"""The rules by which a tokenizer turns text into ids, apart from its vocabulary.

A "backend" is a `tokenizers.Tokenizer`, which every fast tokenizer of transformers wraps.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import orjson
import xxhash

_BPE_SETTINGS = (
    *("unk_token", "continuing_subword_prefix", "end_of_word_suffix"),
    *("fuse_unk", "byte_fallback", "ignore_merges"),
)


def rules_digest(tokenizer: Any) -> str:
    """Hash a tokenizer's normaliser, word splitting and merges, and the BOS and EOS it adds."""
    rules: dict[str, Any]
    if tokenizer.is_fast:
        backend = tokenizer.backend_tokenizer
        rules = splitting_rules(backend)
        rules["ends"] = added_ends(backend)
        if is_bpe(backend):
            rules["merges"] = _state(backend.model)["merges"]
    else:
        rules = {"class": type(tokenizer).__name__, "ends": tokenizer.encode("")}
    return xxhash.xxh3_64_hexdigest(orjson.dumps(rules, option=orjson.OPT_SORT_KEYS))


def is_bpe(backend: Any) -> bool:
    return type(backend.model).__name__ == "BPE"


def splitting_rules(backend: Any) -> dict[str, Any]:
    """Return a backend's rules in a form that does not depend on how its file spelt them.

    A BPE's merges are left out. They go with its vocabulary, and take long to list.
    """
    if is_bpe(backend):
        model = {name: getattr(backend.model, name) for name in _BPE_SETTINGS}
    else:
        model = _state(backend.model)
        if isinstance(model["vocab"], dict):  # A Unigram's list holds scores, which are rules.
            del model["vocab"]
    return {
        "normalizer": _steps(_state(backend.normalizer)),
        "pre_tokenizer": _steps(_state(backend.pre_tokenizer)),
        "model": _settings(model),
    }


def copy_splitting_rules(source: Any, target: Any) -> bool:
    """Make the backend `target` split text as `source` does. Returns whether it did not before."""
    before = splitting_rules(target)
    if before == splitting_rules(source):
        return False
    target.normalizer = source.normalizer
    target.pre_tokenizer = source.pre_tokenizer
    target.decoder = source.decoder
    if is_bpe(source) and is_bpe(target):  # An extended vocabulary keeps its own merges.
        for name in _BPE_SETTINGS:
            setattr(target.model, name, getattr(source.model, name))
    elif source.get_vocab(with_added_tokens=False) == target.get_vocab(with_added_tokens=False):
        target.model = source.model
    return before != splitting_rules(target)


def added_ends(backend: Any) -> tuple[list[int], list[int]]:
    """Return the ids that a backend puts before a text, and those that it puts after."""
    from tokenizers import Tokenizer, models

    probe = Tokenizer(models.WordLevel({"text": 0}, unk_token="text"))
    probe.post_processor = backend.post_processor
    encoding = probe.encode("text")
    position = encoding.special_tokens_mask.index(0)
    return encoding.ids[:position], encoding.ids[position + 1 :]


def apply_end_flags(tokenizer: Any, settings: Mapping[str, Any]) -> bool:
    """Obey `add_bos_token` and `add_eos_token` in `settings`. Returns whether that changed ids.

    transformers' own setters would each undo the other end, and drop any further special token.
    """
    from tokenizers.processors import TemplateProcessing

    backend = tokenizer.backend_tokenizer
    before = added_ends(backend)
    head = list(before[0])
    tail = list(before[1])
    bos = tokenizer.bos_token_id
    eos = tokenizer.eos_token_id
    if settings.get("add_bos_token") is True and bos is not None and bos not in head:
        head.insert(0, bos)
    if settings.get("add_bos_token") is False and bos in head:
        head.remove(bos)
    if settings.get("add_eos_token") is True and eos is not None and eos not in tail:
        tail.append(eos)
    if settings.get("add_eos_token") is False and eos in tail:
        tail.remove(eos)
    if (head, tail) == before:
        return False

    special_tokens = []
    for name, ids in [("head", head), ("tail", tail)]:
        tokens = tokenizer.convert_ids_to_tokens(ids)
        special_tokens.append({"id": name, "ids": ids, "tokens": tokens})
    backend.post_processor = TemplateProcessing(
        single="head $A tail",
        pair="head $A tail head:1 $B:1 tail:1",
        special_tokens=special_tokens,
    )
    return True


def _state(part: Any) -> Any:
    """Return a part of a backend as tokenizer.json would hold it, or None for an absent one."""
    if part is None:
        return None
    return orjson.loads(part.__getstate__())


def _steps(rule: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Flatten a normaliser or a pre-tokenizer, since one rule can be nested in many ways."""
    if rule is None:
        return []
    if rule["type"] != "Sequence":
        return [_settings(rule)]
    steps = []
    for part in rule.get("normalizers") or rule.get("pretokenizers") or []:
        steps += _steps(part)
    return steps


def _settings(rule: dict[str, Any]) -> dict[str, Any]:
    """Keep the settings that are on and can change an id. Off is written as null, false or ""."""
    return {key: value for key, value in rule.items() if value and key != "trim_offsets"}

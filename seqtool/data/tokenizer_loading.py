"""Load a tokenizer so that it gives the ids that its files describe.

transformers 5 takes only the vocabulary from tokenizer.json, and the rules from the tokenizer's
class. It also passes over `add_bos_token` and `add_eos_token`. Both are put right here.

A loaded tokenizer has these further attributes:

- `source_folder`: the local folder that its files were read from.
- `rules_corrected`: whether it gives other ids than `AutoTokenizer` alone would.
- `rules_from_base`: whether it took rules from an adapter's base, which its own files lack.
- `rules_pinned`: whether a saved copy must say that its own rules hold, whatever its model's are.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import orjson

from seqtool.data.tokenizer_rules import added_ends, apply_end_flags, copy_splitting_rules, is_bpe

_RULES = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
# seqtool writes this into the settings of a tokenizer that was put in place of a model's own.
_PIN = "seqtool_follows_tokenizer_json"


def load_tokenizer(
    path: str, revision: str | None, trust_remote_code: bool, config: Any = None
) -> Any:
    """Load from a folder or a Hub id. `config` is the model's, for a place that has none."""
    from transformers import AutoTokenizer, TokenizersBackend

    options = {"revision": revision, "trust_remote_code": trust_remote_code}
    # mistral-common's tokenizer has neither offsets nor a Jinja template.
    tokenizer = AutoTokenizer.from_pretrained(path, config=config, mistral_format=False, **options)
    if type(tokenizer).__name__ == "MistralCommonBackend":  # The settings named that class.
        tokenizer = TokenizersBackend.from_pretrained(path, **options)
    folder = _local_folder(path, revision, tokenizer)
    settings = _read_json(folder / _SETTINGS)
    content = None
    if tokenizer.is_fast and (folder / _RULES).is_file() and _is_built_by_class(tokenizer):
        content = orjson.loads((folder / _RULES).read_bytes())
    lacked_tokens = content is not None and _lacks_added_tokens(tokenizer, content)
    if lacked_tokens:
        # The plain class reads the whole file, so each added token gets the id that it has there.
        special_tokens = tokenizer.special_tokens_map
        tokenizer = TokenizersBackend.from_pretrained(path, **special_tokens, **options)
    tokenizer.source_folder = str(folder)
    tokenizer.rules_pinned = bool(settings.get(_PIN))
    tokenizer.rules_from_base = False
    tokenizer.rules_corrected = False
    if not tokenizer.is_fast:
        return tokenizer

    if config is None:
        model_type = _read_json(folder / "config.json").get("model_type")
    else:
        model_type = config.model_type
        # Without the config, AutoTokenizer would have taken the class that the settings name.
        named = str(settings.get("tokenizer_class")).removesuffix("Fast")
        tokenizer.rules_corrected = imposed_class(model_type) not in (None, named)
    if content is not None and (lacked_tokens or _follow_file(tokenizer, content, model_type)):
        tokenizer.rules_corrected = True
    if apply_end_flags(tokenizer, settings):
        tokenizer.rules_corrected = True
    backend = tokenizer.backend_tokenizer
    if is_bpe(backend) and backend.model.dropout:  # It would split a text anew each time.
        backend.model.dropout = None
        tokenizer.rules_corrected = True
    return tokenizer


def split_as_base(tokenizer: Any, base: Any) -> None:
    """Give the tokenizer in an adapter's folder its base's rules. Its added tokens stay.

    A trainer saves the tokenizer as transformers loaded it, so with its class's rules and without
    the flags. The weights under the adapter learnt with the base's.
    """
    if tokenizer.rules_pinned or not (tokenizer.is_fast and base.is_fast):
        return
    base_settings = _read_json(Path(base.source_folder, _SETTINGS))
    flags = base_settings | _read_json(Path(tokenizer.source_folder, _SETTINGS))
    backend = tokenizer.backend_tokenizer
    base_backend = base.backend_tokenizer
    took_rules = copy_splitting_rules(base_backend, backend)
    # Some classes, such as GPT-NeoX's, also drop the tokens that the file puts around a text.
    if not any(added_ends(backend)) and any(added_ends(base_backend)):
        backend.post_processor = base_backend.post_processor
        took_rules = True
    took_flags = apply_end_flags(tokenizer, flags)
    if took_rules or took_flags:
        tokenizer.rules_from_base = True
        tokenizer.rules_corrected = True


def with_present_rules(tokenizer: Any, files: dict[str, bytes]) -> dict[str, bytes]:
    """Return the tokenizer's `files`, changed so that a copy of them loads with its rules."""
    is_pinned = tokenizer.rules_pinned and tokenizer.is_fast
    if not (is_pinned or tokenizer.rules_from_base):
        return files
    settings = json.loads(files.get(_SETTINGS, b"{}"))
    if is_pinned:
        settings[_PIN] = True
    return files | {
        _RULES: tokenizer.backend_tokenizer.to_str(pretty=True).encode(),
        _SETTINGS: (json.dumps(settings, indent=2, ensure_ascii=False) + "\n").encode(),
    }


def imposed_class(model_type: str | None) -> str | None:
    """Return the class with which transformers overrules such a model's files, if it does."""
    from transformers.models.auto.tokenization_auto import (
        MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS,
        TOKENIZER_MAPPING_NAMES,
    )

    if model_type not in MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS:
        return None
    name = str(TOKENIZER_MAPPING_NAMES[model_type])
    return None if name in ("TokenizersBackend", "MistralCommonBackend") else name


def _is_built_by_class(tokenizer: Any) -> bool:
    """Return whether one of transformers' classes built it from parts of its tokenizer.json."""
    from transformers import TokenizersBackend

    is_remote_code = not type(tokenizer).__module__.startswith("transformers.")
    return type(tokenizer) is not TokenizersBackend and not is_remote_code


def _lacks_added_tokens(tokenizer: Any, content: dict[str, Any]) -> bool:
    """Tell whether the tokenizer has lost added tokens that tokenizer.json's `content` has.

    A class takes only the added tokens that tokenizer_config.json lists, if it lists any.
    """
    loaded = tokenizer.backend_tokenizer.get_added_tokens_decoder()
    return any(token["id"] not in loaded for token in content.get("added_tokens", []))


def _follow_file(tokenizer: Any, content: dict[str, Any], model_type: str | None) -> bool:
    """Give the tokenizer the rules in its tokenizer.json's `content`. True if it had others."""
    from tokenizers import Tokenizer

    if tokenizer.init_kwargs.get("fix_mistral_regex"):  # The settings say that the file is wrong.
        return False
    backend = tokenizer.backend_tokenizer
    if imposed_class(model_type) and not tokenizer.rules_pinned:
        # An imposed class that cannot even spell a space was not made for this vocabulary.
        spelt = backend.decode(backend.encode("a b", add_special_tokens=False).ids)
        if spelt.strip() == "a b":
            return False
    if is_bpe(backend) and "merges" in content["model"]:
        # The backend has the file's vocabulary already, and building that again takes long.
        content["model"] |= {"vocab": {}, "merges": []}
    stored = Tokenizer.from_str(orjson.dumps(content).decode())
    differed = copy_splitting_rules(stored, backend)
    if stored.post_processor is not None and added_ends(stored) != added_ends(backend):
        backend.post_processor = stored.post_processor
        differed = True
    return differed


def _local_folder(path: str, revision: str | None, tokenizer: Any) -> Path:
    """Return the folder itself, or the Hub cache's folder for the commit that was just loaded."""
    from huggingface_hub import try_to_load_from_cache

    if Path(path).is_dir():
        return Path(path)
    for name in (_RULES, _SETTINGS, *tokenizer.vocab_files_names.values()):
        cached = try_to_load_from_cache(path, name, revision=revision)
        if isinstance(cached, str):
            return Path(cached).parent
    raise FileNotFoundError("it has no tokenizer. Name one with model.tokenizer.")


def _read_json(file: Path) -> dict[str, Any]:
    if not file.is_file():
        return {}
    return dict(json.loads(file.read_text(encoding="utf-8")))

"""Load a model's tokenizer and limits, without its weights."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from seqtool.config import ModelConfig
from seqtool.errors import ConfigError, SeqtoolError
from seqtool.runtime.hub import explained, hub_options, split_adapter
from seqtool.types import TokenizerInfo

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "context_length")
# Some tokenizers list a few added tokens that the embedding lacks. They fail where they are used.
_SPARE_TOKENS = 16


def load_vocabulary(model: ModelConfig) -> TokenizerInfo:
    from transformers import AutoConfig

    model = split_adapter(model)
    with explained(str(model.path)):
        config = AutoConfig.from_pretrained(model.path, **hub_options(model))
    tokenizer = _load_tokenizer(model)
    processor = None
    if tokenizer is not None and getattr(config, "vision_config", None) is not None:
        from seqtool.data.chat.processor import load_processor

        with explained(str(model.path)):
            processor = load_processor(str(model.path), tokenizer, **hub_options(model))
    if model.chat_template is not None and tokenizer is not None:
        tokenizer.chat_template = _read_template(model.chat_template)
    adapters = []
    if model.adapter:
        from peft import PeftConfig

        with explained(model.adapter):
            adapters.append(PeftConfig.from_pretrained(model.adapter))
    vocabulary = vocabulary_of(config, tokenizer, processor, adapters)
    if tokenizer is not None and tokenizer.vocab_size > vocabulary.size + _SPARE_TOKENS:
        raise ConfigError(
            f"The tokenizer of {model.tokenizer or model.path} has {len(tokenizer):,} tokens, but "
            f"{model.path} knows {vocabulary.size:,}. Name the model's own with model.tokenizer."
        )
    if model.tokenizer not in (None, model.path):
        _check_fit(model, tokenizer, config.get_text_config())
    return vocabulary


def _check_fit(model: ModelConfig, tokenizer: Any, config: Any) -> None:
    """Another model's tokenizer may give valid ids, and every score would be silently wrong."""
    try:
        own = _load_tokenizer(replace(model, tokenizer=None))
    except SeqtoolError:  # which may be why the user named one
        own = None
    if own is not None and own.vocab_size <= config.vocab_size + _SPARE_TOKENS:
        entries = own.get_vocab().items()
        # Fine-tuning adds tokens and renames reserved ones, but leaves most as they are.
        if len(entries & tokenizer.get_vocab().items()) < len(entries) / 2:
            raise ConfigError(
                f"The tokenizer of {model.tokenizer} does not fit {model.path}, whose own has "
                "other ids for most tokens. Leave out model.tokenizer."
            )
        return
    end = getattr(config, "eos_token_id", None)
    if isinstance(end, int) and len(tokenizer) <= end < config.vocab_size:
        # Only a warning: a model that was trained from scratch may keep a default end token.
        logging.getLogger(__name__).warning(
            "The tokenizer of %s may not fit %s: it lacks that model's end token, id %d.",
            *(model.tokenizer, model.path, end),
        )


def vocabulary_of(
    config: Any, tokenizer: Any, processor: Any = None, adapters: Iterable[Any] = ()
) -> TokenizerInfo:
    """`config` is a transformers model config, and `adapters` are peft configs."""
    text = config.get_text_config()
    limits = (getattr(text, key, None) for key in _CONTEXT_KEYS)
    context = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
    if context is not None:  # prompt tuning's virtual tokens take positions too
        context -= max((getattr(a, "num_virtual_tokens", None) or 0 for a in adapters), default=0)
    return TokenizerInfo(tokenizer, text.vocab_size, context, processor)


def tokenizer_fingerprint(vocabulary: TokenizerInfo) -> str | None:
    """Equal for tokenizers that give the same id to each token."""
    if vocabulary.tokenizer is None:
        return None
    entries = sorted(vocabulary.tokenizer.get_vocab().items())
    return xxhash.xxh3_64_hexdigest(json.dumps(entries).encode())


def _load_tokenizer(model: ModelConfig) -> Any:
    """None for a checkpoint folder saved without one, which can still score token ids."""
    from transformers import AutoTokenizer

    path = model.tokenizer or str(model.path)
    if Path(path).is_dir() and not _has_tokenizer(Path(path)):
        if model.tokenizer is None:
            return None
        raise ConfigError(f"model.tokenizer: {path} holds no tokenizer files.")
    revision = None if model.tokenizer else hub_options(model)["revision"]
    with explained(path):
        tokenizer = AutoTokenizer.from_pretrained(
            path, revision=revision, trust_remote_code=model.trust_remote_code
        )
        # Without a vocabulary file, transformers makes a tokenizer of the added tokens alone.
        if tokenizer.vocab_size <= len(tokenizer.all_special_tokens):
            raise FileNotFoundError("it has no tokenizer. Name one with model.tokenizer.")
    return tokenizer


def _has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(name)) for name in ("*token*", "vocab*", "*.model", "tekken.json"))


def _read_template(given: str) -> str:
    if "{{" in given or "{%" in given:
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"model.chat_template: {given} cannot be read: {error}") from error

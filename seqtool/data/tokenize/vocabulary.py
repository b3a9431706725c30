"""Load a model's tokenizer and limits, without its weights."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any

import xxhash

from seqtool.data.tokenizer_loading import imposed_class, load_tokenizer, split_as_base
from seqtool.data.tokenizer_rules import rules_digest
from seqtool.errors import ConfigError, SeqtoolError, counted
from seqtool.messages import warn
from seqtool.models.adapter import read_peft_config, read_peft_tensors
from seqtool.models.hub import Location
from seqtool.models.kinds import tokenizer_beside
from seqtool.models.model_config import read_config
from seqtool.models.source import ModelSource
from seqtool.runs.tokenizer_identity import same_tokenizer
from seqtool.types import TokenizerInfo

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "context_length")
# Some tokenizers list a few added tokens that the embedding lacks. They fail where they are used.
_SPARE_TOKENS = 16
# In an adapter's file, these have a row for each token: the embedding, the head, and their LoRA.
_BY_TOKEN = re.compile(
    r"\.(embed_tokens|embed_in|wte|(word_|tok_)?embeddings|tokens_embed|lm_head|embed_out)"
    r"(\.(base_layer|original_module|token_adapter))*\.(weight|lora_B\.weight|lora_embedding_A)$"
)


def load_vocabulary(source: ModelSource) -> TokenizerInfo:
    """Load the model's tokenizer, processor and limits. A tokenizer that misfits is refused."""
    config = load_config(source)
    text_config = config.get_text_config()
    base_size = text_config.vocab_size
    peft_configs = []
    if source.adapter is not None:
        peft_config, text_config.vocab_size = _read_adapter(source, base_size)
        peft_configs.append(peft_config)

    tokenizer = _load_tokenizer(source)
    base_tokenizer = None
    if _replaces_own_tokenizer(source):
        base_tokenizer = _tokenizer_if_sound(source.config, source)
    if source.has_adapters_tokenizer:
        _inherit_from_base(source, tokenizer, base_tokenizer)
    elif source.tokenizer is not None:
        _pin_rules(tokenizer, base_tokenizer, config.model_type)
    if source.adapter is not None and tokenizer is not None:
        _check_added_tokens(source, tokenizer, base_tokenizer, base_size, text_config.vocab_size)

    # The order decides the chat template: the user's, the tokenizer's, or else the model's files'.
    processor = _load_processor(source, config, tokenizer)
    if source.tokenizer is not None:
        source.kind.fit_tokenizer(tokenizer, source.tokenizer.path)
    if source.chat_template is not None and tokenizer is not None:
        tokenizer.chat_template = _read_template(source.chat_template)

    if tokenizer is not None:
        _check_size(source, tokenizer, config)
    if _replaces_own_tokenizer(source):
        _check_fit(source, tokenizer, base_tokenizer, text_config)
    vocabulary = vocabulary_of(config, tokenizer, processor, peft_configs)
    _check_as_trained(source, vocabulary)
    return replace(vocabulary, trained_window=source.trained_window)


def load_config(source: ModelSource) -> Any:
    """Load the transformers config of a model, without what its adapter changes.

    A new model with another's tokenizer takes that tokenizer's special ids. The config's own would
    name ordinary tokens there: generation would stop at one, and another would never be learnt.
    """
    if not source.is_random or source.tokenizer is None:
        return read_config(source)
    tokenizer = _load_tokenizer(source)
    special_ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    # The embedding of the pad id gets no gradient, so it must not be a token that is read.
    pad_id = tokenizer.pad_token_id
    if pad_id in special_ids.values():
        pad_id = None
    return read_config(source, special_ids | {"pad_token_id": pad_id})


def vocabulary_of(
    config: Any, tokenizer: Any, processor: Any = None, adapters: Iterable[Any] = ()
) -> TokenizerInfo:
    """Read the limits from a transformers config, and from the peft configs `adapters`."""
    text_config = config.get_text_config()
    context = None
    for key in _CONTEXT_KEYS:
        limit = getattr(text_config, key, None)
        if isinstance(limit, int) and limit > 0:
            context = limit
            break
    if context is not None:  # Prompt tuning's virtual tokens take positions too.
        virtual_tokens = [getattr(adapter, "num_virtual_tokens", None) or 0 for adapter in adapters]
        context -= max(virtual_tokens, default=0)
    return TokenizerInfo(tokenizer, text_config.vocab_size, context, processor)


def adapted_size(size: int, peft_config: Any, tensors: Mapping[str, Any]) -> int:
    """Return the vocabulary size that a base of `size` had when the adapter was trained.

    The tokenizer cannot tell, as embeddings are often padded. The size may also be smaller, where
    they were cut to the tokenizer's length.
    """
    sizes = set()
    for name, tensor in tensors.items():
        if _BY_TOKEN.search(name) and tensor.ndim == 2:
            token_axis = 1 if name.endswith("_A") else 0
            sizes.add(int(tensor.shape[token_axis]))
    if len(sizes) == 1:
        return sizes.pop()
    if sizes:  # Where they disagree, loading names the tensor that does not fit.
        return size

    # The adapter may train single tokens, in one list or in a list for each layer.
    token_ids = getattr(peft_config, "token_indices", None)
    token_ids = getattr(peft_config, "trainable_token_indices", token_ids) or []
    id_lists = token_ids.values() if isinstance(token_ids, dict) else [token_ids]
    for ids in id_lists:
        size = max(size, max(ids, default=-1) + 1)
    return size


def tokenizer_fingerprint(vocabulary: TokenizerInfo) -> str | None:
    """Return a hash of each token's id, a hyphen, and a hash of the rules that split text.

    One that is rebuilt from a GGUF file never equals its original, as it may split text otherwise.
    """
    if vocabulary.tokenizer is None:
        return None
    entries = sorted(vocabulary.tokenizer.get_vocab().items(), key=itemgetter(0))
    if getattr(vocabulary.tokenizer, "rebuilt_from_gguf", False):
        entries.append(("gguf", -1))
    tokens = xxhash.xxh3_64_hexdigest(json.dumps(entries, check_circular=False).encode())
    return f"{tokens}-{rules_digest(vocabulary.tokenizer)}"


def template_digest(template: Any) -> str | None:
    """Return the hash by which provenance records a chat template."""
    if not template:
        return None
    return hashlib.sha256(json.dumps(template, sort_keys=True).encode()).hexdigest()[:16]


def was_corrected(vocabulary: TokenizerInfo) -> bool:
    """Return whether the tokenizer's rules are other than those that `AutoTokenizer` gives it.

    Earlier releases took those, so their runs with this tokenizer may have had other tokens.
    """
    return bool(getattr(vocabulary.tokenizer, "rules_corrected", False))


def _read_adapter(source: ModelSource, base_size: int) -> tuple[Any, int]:
    """Return the adapter's peft config, and the size of the vocabulary that it learnt with."""
    assert source.adapter is not None
    with source.adapter.peft_files() as files:
        peft_config = read_peft_config(files)
        return peft_config, adapted_size(base_size, peft_config, read_peft_tensors(files))


def _load_tokenizer(source: ModelSource) -> Any:
    """Load the tokenizer that the model uses. It is None for a folder that was saved without."""
    if source.tokenizer is None and source.kind.embeds_tokenizer:
        return source.kind.rebuilt_tokenizer()
    location = source.tokenizer or tokenizer_beside(source.config)
    if location is None:
        return None
    config = None
    if source.has_adapters_tokenizer and not source.is_random:
        config = read_config(source)  # The base's kind of model decides the tokenizer's class.
    return _tokenizer_at(location, source, config)


def _tokenizer_at(location: Location, source: ModelSource, config: Any = None) -> Any:
    with location.loading():
        tokenizer = load_tokenizer(location.path, location.commit, source.trust_remote_code, config)
        # Without a vocabulary file, transformers makes a tokenizer of the added tokens alone.
        if tokenizer.vocab_size <= len(tokenizer.all_special_tokens):
            raise FileNotFoundError("it has no tokenizer. Name one with model.tokenizer.")
    return tokenizer


def _tokenizer_if_sound(config: Location, source: ModelSource) -> Any:
    """Load the tokenizer that lies beside a config, or return None if none there loads."""
    location = tokenizer_beside(config)
    if location is None:
        return None
    try:
        return _tokenizer_at(location, source)
    except SeqtoolError:  # That may be why another is named.
        return None


def _replaces_own_tokenizer(source: ModelSource) -> bool:
    """Return whether the weights learnt with tokenizer files, and others are used instead."""
    if source.tokenizer is None or source.is_random or source.kind.embeds_tokenizer:
        return False
    return source.tokenizer.path != source.config.path


def _inherit_from_base(source: ModelSource, tokenizer: Any, base_tokenizer: Any) -> None:
    """Give an adapter's tokenizer its base's rules, and its template if it has none."""
    if source.tokenizer_origin is not None:  # The adapter's base is not this model.
        base_tokenizer = _tokenizer_if_sound(source.tokenizer_origin, source)
    if base_tokenizer is None:
        return
    split_as_base(tokenizer, base_tokenizer)
    if tokenizer.chat_template is None:
        tokenizer.chat_template = base_tokenizer.chat_template


def _pin_rules(tokenizer: Any, base_tokenizer: Any, model_type: str) -> None:
    """Mark a tokenizer that the user chose, if a saved copy would get its model's rules instead."""
    if imposed_class(model_type) not in (None, type(tokenizer).__name__):
        tokenizer.rules_pinned = True
    if base_tokenizer is not None and rules_digest(tokenizer) != rules_digest(base_tokenizer):
        tokenizer.rules_pinned = True


def _load_processor(source: ModelSource, config: Any, tokenizer: Any) -> Any:
    if tokenizer is None or getattr(config, "vision_config", None) is None:
        return None
    from seqtool.data.chat.processor import load_processor

    location = source.config
    with location.loading():
        return load_processor(location.path, tokenizer, location.commit, source.trust_remote_code)


def _read_template(setting: str) -> str:
    """Return the template that `model.chat_template` spells out, or whose file it names."""
    if "{{" in setting or "{%" in setting:
        return setting
    try:
        return Path(setting).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"model.chat_template: {setting} cannot be read: {error}") from error


def _check_added_tokens(
    source: ModelSource, tokenizer: Any, base_tokenizer: Any, base_size: int, size: int
) -> None:
    """Refuse an adapter's new rows without their tokens, and warn of new tokens without rows."""
    assert source.adapter is not None
    adapter = source.adapter.path
    if len(tokenizer) <= base_size < size and source.tokenizer is None:
        raise ConfigError(
            f"{adapter} has weights for {counted(size - base_size, 'more token')} than its "
            "base, but no tokenizer. If tokens were added, name their tokenizer with "
            "model.tokenizer. If the rows are only padding, add "
            f"model.tokenizer={source.config.path} (for a reference, reference.tokenizer)."
        )
    if base_tokenizer is not None and len(tokenizer) > max(size, len(base_tokenizer)):
        warn(
            f"Neither {adapter} nor its base holds weights for the tokens from id {size} on. "
            "A record with one is refused. peft stores them under "
            "save_embedding_layers=True."
        )


def _check_size(source: ModelSource, tokenizer: Any, config: Any) -> None:
    """Refuse a tokenizer with more tokens than the embedding has rows."""
    text_config = config.get_text_config()
    rows = text_config.vocab_size
    origin = source.tokenizer or source.config
    problem = f"The tokenizer of {origin.path} has {len(tokenizer):,} tokens"
    if not source.is_random:
        if tokenizer.vocab_size > rows + _SPARE_TOKENS:
            raise ConfigError(
                f"{problem}, but {source.config.path} knows {rows:,}. "
                "Name the model's own with model.tokenizer."
            )
        return

    # There are no weights yet, so any tokenizer fits that has room.
    spare = _SPARE_TOKENS if source.tokenizer is None else 0
    if len(tokenizer) > rows + spare:
        key = "vocab_size" if text_config is config else "text_config.vocab_size"
        raise ConfigError(
            f"{problem}, but the config has room for {rows:,}. "
            f"Add model.config.{key}={len(tokenizer)}"
        )


def _check_fit(source: ModelSource, tokenizer: Any, base_tokenizer: Any, text_config: Any) -> None:
    """Refuse another model's tokenizer, whose valid ids would make every score silently wrong."""
    assert source.tokenizer is not None
    misfit = f"The tokenizer of {source.tokenizer.path} does not fit {source.config.path}"
    rows = text_config.vocab_size
    if base_tokenizer is not None and base_tokenizer.vocab_size <= rows + _SPARE_TOKENS:
        base_entries = base_tokenizer.get_vocab().items()
        # Fine-tuning adds tokens and renames reserved ones, but leaves most as they are.
        if len(base_entries & tokenizer.get_vocab().items()) < len(base_entries) / 2:
            raise ConfigError(
                f"{misfit}, whose own has other ids for most tokens. Leave out model.tokenizer."
            )
        return
    eos_id = getattr(text_config, "eos_token_id", None)
    if isinstance(eos_id, int) and len(tokenizer) <= eos_id < rows:
        # A model that was trained from scratch may keep a default end token, so there is a way on.
        raise ConfigError(
            f"{misfit}: it lacks that model's end token, id {eos_id}. Name the model's own with "
            "model.tokenizer. If the model did learn with this one, correct eos_token_id in its "
            "config.json."
        )


def _check_as_trained(source: ModelSource, vocabulary: TokenizerInfo) -> None:
    """Refuse a tokenizer or a template that lies outside its checkpoint and has changed since."""
    expected = source.expected_tokenizer
    if expected is None or source.settings.tokenizer:
        return
    digest = template_digest(getattr(vocabulary.tokenizer, "chat_template", None))
    if not same_tokenizer(tokenizer_fingerprint(vocabulary), expected.fingerprint):
        key = "tokenizer"
    elif source.settings.chat_template is None and digest != expected.template_digest:
        key = "chat_template"
    else:
        return
    raise ConfigError(
        f"The {key.replace('_', ' ')} that {expected.checkpoint} was trained with has changed or "
        f"is gone, and this checkpoint holds no copy. Put it back, or name one with model.{key}."
    )

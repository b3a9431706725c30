"""Load a model's tokenizer and limits, without its weights."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from seqtool.config import Config, ModelConfig
from seqtool.data.tokenize.gguf_tokenizer import fit_to_file, rebuilt_tokenizer
from seqtool.data.tokenizer_loading import imposed_class, load_tokenizer, split_as_base
from seqtool.data.tokenizer_rules import rules_digest
from seqtool.errors import ConfigError, SeqtoolError, counted
from seqtool.messages import warn
from seqtool.models.checkpoint_adapter import in_peft_format
from seqtool.models.checkpoint_folder import Checkpoint, read_checkpoint
from seqtool.models.gguf_file import is_gguf
from seqtool.models.hub import explained
from seqtool.models.model_config import read_config
from seqtool.models.source import (
    Model,
    described_by,
    has_adapter_config,
    has_tokenizer_config,
    hub_options,
    split_adapter,
)
from seqtool.models.trained_window import trained_window
from seqtool.runs.tokenizer_identity import same_tokenizer
from seqtool.types import TokenizerInfo

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "context_length")
# Some tokenizers list a few added tokens that the embedding lacks. They fail where they are used.
_SPARE_TOKENS = 16
# In an adapter's file: the embedding or the head, or a LoRA factor of theirs with a row a token.
_BY_TOKEN = re.compile(
    r"\.(embed_tokens|embed_in|wte|(word_|tok_)?embeddings|tokens_embed|lm_head|embed_out)"
    r"(\.(base_layer|original_module|token_adapter))*\.(weight|lora_B\.weight|lora_embedding_A)$"
)


def load_vocabulary(model: ModelConfig) -> TokenizerInfo:
    whole = split_adapter(model)
    with in_peft_format(described_by(whole)) as files:
        vocabulary = _load_vocabulary(files)
    if checkpoint := read_checkpoint(whole.adapter or whole.path):
        _check_as_trained(checkpoint, vocabulary, model)
    return replace(vocabulary, trained_window=trained_window(whole))


def with_original_tokenizer(config: Config) -> Config:
    """Where only one of the model and the reference is a GGUF file, it takes the other's tokenizer.

    That one is whole, where a file's must be rebuilt. Loading checks that it fits the file.
    """
    if not config.reference.path:
        return config
    model, reference = config.model, config.reference
    return replace(config, model=_lent(model, reference), reference=_lent(reference, model))


def _lent(model: Model, other: ModelConfig) -> Model:
    whole = split_adapter(model)
    if not is_gguf(whole.path) or whole.tokenizer:
        return model
    files = described_by(split_adapter(other))
    place, folder = files.tokenizer or str(files.path), Path(files.tokenizer or str(files.path))
    if is_gguf(place) or (folder.exists() and not _has_tokenizer(folder)):
        return model
    if files.revision and not (files.tokenizer or folder.exists()):
        from huggingface_hub import try_to_load_from_cache

        # `model.tokenizer` has no revision, so it names the cache's folder for that commit.
        _load_tokenizer(files)
        cached = try_to_load_from_cache(place, "config.json", None, hub_options(files)["revision"])
        place = str(Path(str(cached)).parent)
    trusted = model.trust_remote_code or other.trust_remote_code
    return replace(model, tokenizer=place, trust_remote_code=trusted)


def load_config(model: ModelConfig) -> Any:
    """The transformers config of a model, after `split_adapter`.

    A new model with another's tokenizer takes that tokenizer's special ids. The config's own would
    name ordinary tokens there: generation would stop at one, and another would never be learnt.
    """
    model = described_by(model)
    if model.init != "random" or model.tokenizer is None:
        return read_config(model)
    tokenizer = _load_tokenizer(model)
    start, end, pad = (getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad"))
    # The embedding of the pad id gets no gradient, so it must not be a token that is read.
    pad = None if pad in (start, end) else pad
    return read_config(model, {"bos_token_id": start, "eos_token_id": end, "pad_token_id": pad})


def template_digest(template: Any) -> str | None:
    """As provenance records a chat template."""
    text = json.dumps(template, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16] if template else None


def _check_as_trained(checkpoint: Checkpoint, found: TokenizerInfo, asked: ModelConfig) -> None:
    """An old checkpoint's tokenizer and template lie outside it, and may have changed since."""
    if checkpoint.old is None or asked.tokenizer:
        return
    if not same_tokenizer(tokenizer_fingerprint(found), checkpoint.old.tokenizer_fingerprint):
        part, key = "tokenizer", "tokenizer"
    elif asked.chat_template is None and checkpoint.old.template_digest != template_digest(
        getattr(found.tokenizer, "chat_template", None)
    ):
        part, key = "chat template", "chat_template"
    else:
        return
    raise ConfigError(
        f"The {part} that {checkpoint.path} was trained with has changed or is gone, and this "
        f"checkpoint holds no copy. Put it back, or name one with model.{key}."
    )


def _load_vocabulary(model: ModelConfig) -> TokenizerInfo:
    config = load_config(model)
    adapters, text = [], config.get_text_config()
    base_size = text.vocab_size
    if model.adapter:
        from peft import PeftConfig, load_peft_weights

        with explained(model.adapter):
            adapters.append(PeftConfig.from_pretrained(model.adapter))
            stored = load_peft_weights(model.adapter, device="cpu")
        text.vocab_size = adapted_size(base_size, adapters[0], stored)
        model = _with_adapters_tokenizer(model)
    tokenizer = _load_tokenizer(model)
    is_replaced = model.tokenizer not in (None, model.path) and not is_gguf(model.path)
    base_tokenizer = None
    if is_replaced and model.init != "random":
        base_tokenizer = _base_tokenizer(model)
    if _is_adapters_tokenizer(model):
        _inherit_from_base(model, tokenizer, base_tokenizer)
    elif model.tokenizer:
        _pin_rules(tokenizer, base_tokenizer, config.model_type)
    if model.adapter and tokenizer is not None:
        _check_added_tokens(model, tokenizer, base_tokenizer, base_size, text.vocab_size)
    processor = None
    if tokenizer is not None and getattr(config, "vision_config", None) is not None:
        from seqtool.data.chat.processor import load_processor

        with explained(str(model.path)):
            processor = load_processor(str(model.path), tokenizer, **hub_options(model))
    if is_gguf(model.path) and model.tokenizer:
        fit_to_file(tokenizer, model)
    if model.chat_template is not None and tokenizer is not None:
        tokenizer.chat_template = _read_template(model.chat_template)
    vocabulary = vocabulary_of(config, tokenizer, processor, adapters)
    if model.init == "random":  # no weights yet, so any tokenizer fits that has room
        _check_room(model, tokenizer, config)
        return vocabulary
    if tokenizer is not None and tokenizer.vocab_size > vocabulary.size + _SPARE_TOKENS:
        raise ConfigError(
            f"The tokenizer of {model.tokenizer or model.path} has {len(tokenizer):,} tokens, but "
            f"{model.path} knows {vocabulary.size:,}. Name the model's own with model.tokenizer."
        )
    if is_replaced:
        _check_fit(model, tokenizer, base_tokenizer, text)
    return vocabulary


def _check_room(model: ModelConfig, tokenizer: Any, config: Any) -> None:
    text = config.get_text_config()
    spare = 0 if model.tokenizer else _SPARE_TOKENS
    if tokenizer is not None and len(tokenizer) > text.vocab_size + spare:
        key = "model.config.vocab_size" if text is config else "model.config.text_config.vocab_size"
        raise ConfigError(
            f"The tokenizer of {model.tokenizer or model.path} has {len(tokenizer):,} tokens, but "
            f"the config has room for {text.vocab_size:,}. Add {key}={len(tokenizer)}"
        )


def adapted_size(size: int, adapter: Any, stored: Mapping[str, Any]) -> int:
    """The vocabulary size that a base of `size` had when the adapter was trained.

    `adapter` is a peft config, and `stored` its tensors. The tokenizer cannot tell, as embeddings
    are often padded. The size may be smaller, where they were cut to the tokenizer's length.
    """
    sizes = {
        tensor.shape[1 if name.endswith("_A") else 0]
        for name, tensor in stored.items()
        if _BY_TOKEN.search(name) and tensor.ndim == 2
    }
    if sizes:  # where they disagree, loading names the tensor that does not fit
        return int(sizes.pop()) if len(sizes) == 1 else size
    ids = getattr(adapter, "trainable_token_indices", getattr(adapter, "token_indices", None)) or []
    groups = ids.values() if isinstance(ids, dict) else [ids]
    return max([size, *(id_ + 1 for group in groups for id_ in group)])


def _with_adapters_tokenizer(model: ModelConfig) -> ModelConfig:
    """Name the tokenizer and template beside the adapter, which are those that it learnt with."""
    adapter = str(model.adapter)
    if model.tokenizer or adapter == model.path:
        return model
    if has_tokenizer_config(adapter):
        return replace(model, tokenizer=adapter)
    template = Path(adapter, "chat_template.jinja")
    if model.chat_template is None and template.is_file():
        return replace(model, chat_template=str(template))
    return model


def _is_adapters_tokenizer(model: ModelConfig) -> bool:
    if model.tokenizer is None or model.tokenizer == model.path:
        return False
    if model.tokenizer == model.adapter:
        return True
    return Path(model.tokenizer).is_dir() and has_adapter_config(model.tokenizer)


def _base_tokenizer(model: ModelConfig) -> Any:
    """The tokenizer of the model's own folder. None if it has none that loads."""
    try:
        return _load_tokenizer(replace(model, tokenizer=None))
    except SeqtoolError:  # That may be why another is named.
        return None


def _named_bases_tokenizer(model: ModelConfig) -> Any:
    """The tokenizer of the base that is named by the adapter in the folder `model.tokenizer`."""
    try:
        adapter = ModelConfig(model.tokenizer, trust_remote_code=model.trust_remote_code)
        base = described_by(split_adapter(adapter))
    except SeqtoolError:
        return None
    if is_gguf(base.path):
        return None
    return _base_tokenizer(base)


def _inherit_from_base(model: ModelConfig, tokenizer: Any, base_tokenizer: Any) -> None:
    """Give an adapter's tokenizer its base's rules, and its template if it has none."""
    if is_gguf(model.path) or model.init == "random":
        base_tokenizer = _named_bases_tokenizer(model)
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


def _check_added_tokens(
    model: ModelConfig, tokenizer: Any, base_tokenizer: Any, base_size: int, size: int
) -> None:
    """Deal with an adapter's new rows without their tokens, or new tokens without their rows."""
    if len(tokenizer) <= base_size < size and model.tokenizer is None:
        raise ConfigError(
            f"{model.adapter} has weights for {counted(size - base_size, 'more token')} than its "
            "base, but no tokenizer. If tokens were added, name their tokenizer with "
            f"model.tokenizer. If the rows are only padding, add model.tokenizer={model.path} "
            "(for a reference, reference.tokenizer)."
        )
    if base_tokenizer is not None and len(tokenizer) > max(size, len(base_tokenizer)):
        warn(
            f"Neither {model.adapter} nor its base holds weights for the tokens from id {size} on, "
            "so a record with one is refused. peft stores them under "
            "save_embedding_layers=True."
        )


def _check_fit(model: ModelConfig, tokenizer: Any, base_tokenizer: Any, config: Any) -> None:
    """Another model's tokenizer may give valid ids, and every score would be silently wrong."""
    if (
        base_tokenizer is not None
        and base_tokenizer.vocab_size <= config.vocab_size + _SPARE_TOKENS
    ):
        entries = base_tokenizer.get_vocab().items()
        # Fine-tuning adds tokens and renames reserved ones, but leaves most as they are.
        if len(entries & tokenizer.get_vocab().items()) < len(entries) / 2:
            raise ConfigError(
                f"The tokenizer of {model.tokenizer} does not fit {model.path}, whose own has "
                "other ids for most tokens. Leave out model.tokenizer."
            )
        return
    end = getattr(config, "eos_token_id", None)
    if isinstance(end, int) and len(tokenizer) <= end < config.vocab_size:
        # A model that was trained from scratch may keep a default end token, so there is a way on.
        raise ConfigError(
            f"The tokenizer of {model.tokenizer} does not fit {model.path}: it lacks that model's "
            f"end token, id {end}. Name the model's own with model.tokenizer. If the model did "
            "learn with this one, correct eos_token_id in its config.json."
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
    """A hash of each token's id, a hyphen, and a hash of the rules that split text.

    One that is rebuilt from a GGUF file never equals its original, as it may split text otherwise.
    """
    if vocabulary.tokenizer is None:
        return None
    entries = sorted(vocabulary.tokenizer.get_vocab().items())
    if getattr(vocabulary.tokenizer, "rebuilt_from_gguf", False):
        entries.append(("gguf", -1))
    tokens = xxhash.xxh3_64_hexdigest(json.dumps(entries).encode())
    return f"{tokens}-{rules_digest(vocabulary.tokenizer)}"


def was_corrected(vocabulary: TokenizerInfo) -> bool:
    """Whether the tokenizer's rules are other than those that `AutoTokenizer` gives it.

    Earlier releases took those, so their runs with this tokenizer may have had other tokens.
    """
    return bool(getattr(vocabulary.tokenizer, "rules_corrected", False))


def _load_tokenizer(model: ModelConfig) -> Any:
    """None for a checkpoint folder saved without one, which can still score token ids."""
    path = model.tokenizer or str(model.path)
    if is_gguf(path):
        return rebuilt_tokenizer(model)
    if Path(path).is_file():  # a config alone, which may lie in a model's folder
        if Path(path).name != "config.json" or not has_tokenizer_config(str(Path(path).parent)):
            return None
        path = str(Path(path).parent)
    if Path(path).is_dir() and not _has_tokenizer(Path(path)):
        if model.tokenizer is None:
            return None
        raise ConfigError(f"model.tokenizer: {path} holds no tokenizer files.")
    revision = None if model.tokenizer else hub_options(model)["revision"]
    config = None
    if _is_adapters_tokenizer(model) and model.init != "random":
        config = read_config(model)  # The base's kind of model decides the tokenizer's class.
    with explained(path):
        tokenizer = load_tokenizer(path, revision, model.trust_remote_code, config)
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

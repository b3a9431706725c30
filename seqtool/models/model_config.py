"""A model's transformers config, with the values of `model.config` in it."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from seqtool.config import ModelConfig
from seqtool.errors import ConfigError, SeqtoolError, counted, did_you_mean
from seqtool.models.gguf_config import gguf_config, unread_settings
from seqtool.models.gguf_file import is_gguf, read_header
from seqtool.models.gguf_settings import file_settings, lacking_settings
from seqtool.models.hub import explained
from seqtool.models.source import described_by, hub_options, split_adapter

# They say what the model is or how it was stored, and are no part of its design.
_FIXED = {"model_type", "architectures", "auto_map", "dtype", "torch_dtype", "transformers_version"}


def read_config(model: ModelConfig, defaults: Mapping[str, Any] | None = None) -> Any:
    """`model` names the place of the config itself. `defaults` are text settings to start from."""
    from transformers import AutoConfig, PreTrainedConfig

    if is_gguf(model.path):
        return _config_of_gguf(model)
    with explained(str(model.path)):
        config = AutoConfig.from_pretrained(model.path, **hub_options(model))
        if model.init != "random":
            return config
        # The file's own values, so that those derived from them, such as head_dim, follow suit.
        values, _ = PreTrainedConfig.get_config_dict(
            model.path, revision=hub_options(model)["revision"]
        )
    _override(values, config, model.config, "model.config")
    try:
        changed = type(config).from_dict(values, name_or_path=model.path)
    except Exception as error:  # each architecture has checks of its own
        detail = " ".join(str(error).split())[:400]
        raise ConfigError(f"model.config does not fit {model.path}: {detail}") from error
    text = changed.get_text_config()
    for each in (changed, text):
        vars(each).pop("quantization_config", None)  # it describes weights that are not loaded
    own = model.config if text is changed else model.config.get("text_config", {})
    for key, value in (defaults or {}).items():
        if key not in own and getattr(text, key, None) is not None:
            setattr(text, key, value)
    _check(changed, model.config, "model.config")
    return changed


def _config_of_gguf(model: ModelConfig) -> Any:
    """The file's own config, or its original's where the file has a setting that nothing reads.

    The original is the model whose tokenizer the file takes, which by default is the reference.
    """
    config = gguf_config(model)
    unread = unread_settings(model, config)
    if not unread:
        return config
    problem = (
        f"{model.path} has {counted(len(unread), 'setting')} that transformers does not read "
        f"({', '.join(unread)}), so its scores would be wrong."
    )
    original = _original_config(model)
    if original is None:
        raise ConfigError(
            f"{problem} The config of the model that it was made from may have the same values. "
            "Name that model with reference=<original>, or with model.tokenizer=<original>."
        )
    header = read_header(model)
    lacking = lacking_settings(header, file_settings(header), original)
    if lacking:
        raise ConfigError(
            f"{problem} The config of {model.tokenizer} cannot stand in, as it does not have "
            f"{', '.join(lacking)}. Was the file made from that model?"
        )
    vars(original).pop("quantization_config", None)
    original.vocab_size = config.vocab_size
    original.tie_word_embeddings = config.tie_word_embeddings
    return original


def _original_config(model: ModelConfig) -> Any:
    """The text config beside the tokenizer that a GGUF file takes. None if there is none."""
    if model.tokenizer is None:
        return None
    original = ModelConfig(model.tokenizer, trust_remote_code=model.trust_remote_code)
    try:
        files = described_by(split_adapter(original))
        return None if is_gguf(files.path) else read_config(files).get_text_config()
    except SeqtoolError:  # A tokenizer needs no config beside it.
        return None


def _override(values: dict[str, Any], config: Any, given: Mapping[str, Any], label: str) -> None:
    """`config` is what `values` gave so far: a config, or a mapping within one."""
    is_mapping = isinstance(config, dict)
    aliases = {} if is_mapping else config.attribute_map
    full = config if is_mapping else config.to_dict()
    known = {key for key in (*full, *values, *aliases) if not str(key).startswith("_")} - _FIXED
    for name, value in given.items():
        if name not in known:
            hint = did_you_mean(name, map(str, known))
            raise ConfigError(f"{label}.{name}: this model's config has no such setting.{hint}")
        key = aliases.get(name, name)
        if sum(aliases.get(other, other) == key for other in given) > 1:
            raise ConfigError(f"{label}: {key} is set twice, under two of its names.")
        before = full.get(key, values.get(key))
        if isinstance(value, dict) and isinstance(before, dict):
            part = before if is_mapping else getattr(config, key, before)
            values[key] = copy.deepcopy(values.get(key) or before)
            _override(values[key], part, value, f"{label}.{name}")
            continue
        for alias in (alias for alias, target in aliases.items() if target == key):
            values.pop(alias, None)
        values[key] = float(value) if type(before) is float and type(value) is int else value
    if not is_mapping:
        _shorten_layer_lists(values, config, given)


def _shorten_layer_lists(values: dict[str, Any], config: Any, given: Mapping[str, Any]) -> None:
    """A model with fewer layers keeps the first of each list that has an entry a layer."""
    before = getattr(config, "num_hidden_layers", None)
    now = values.get(config.attribute_map.get("num_hidden_layers", "num_hidden_layers"))
    for key, value in values.items() if isinstance(now, int) else ():
        if "layer" in key and key not in given and isinstance(value, list) and len(value) == before:
            values[key] = value[:now]
    if isinstance(now, int) and values.get("per_layer_config") and "per_layer_config" not in given:
        layers = values["per_layer_config"].items()
        values["per_layer_config"] = {layer: part for layer, part in layers if int(layer) < now}


def _check(config: Any, given: Mapping[str, Any], label: str) -> None:
    """Refuse a value that did not take effect, and the usual misfits of a shrunken model."""
    if getattr(config, "is_heterogeneous", False):
        # Settings that vary by layer cannot be read from the config, so its first layer stands in.
        config = config.per_layer_config[0]
    for name, value in given.items():
        found = getattr(config, name, value)
        if hasattr(found, "to_dict") and isinstance(value, dict):
            _check(found, value, f"{label}.{name}")
        elif not isinstance(value, dict | list) and value is not None and found != value:
            raise ConfigError(f"{label}.{name} cannot be {value}: the model makes it {found}.")
    for name in ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size"):
        if isinstance(size := getattr(config, name, None), int) and size < 1:
            raise ConfigError(f"{label}.{name} must be at least 1, not {size}.")
    heads, shared = (getattr(config, f"num_{k}_heads", None) for k in ("attention", "key_value"))
    if isinstance(heads, int) and isinstance(shared, int) and (shared < 1 or heads % shared):
        raise ConfigError(
            f"{label}: num_attention_heads is {heads}, which is no multiple of "
            f"num_key_value_heads, {shared}. Set {label}.num_key_value_heads too."
        )

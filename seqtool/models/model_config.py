"""A model's transformers config, with the values of `model.config` in it."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from seqtool.errors import ConfigError, did_you_mean
from seqtool.models.hub import in_one_line
from seqtool.models.source import ModelSource

# They say what the model is or how it was stored, and are no part of its design.
_FIXED = {"model_type", "architectures", "auto_map", "dtype", "torch_dtype", "transformers_version"}


def read_config(source: ModelSource, defaults: Mapping[str, Any] | None = None) -> Any:
    """Read the model's config. `defaults` are text settings that a new model starts from."""
    from transformers import PreTrainedConfig

    config = source.kind.read_config(source.trust_remote_code, source.tokenizer_origin)
    if not source.is_random:
        return config

    # The file's own values are changed, so that those derived from them, such as head_dim, follow.
    path = source.config.path
    with source.config.loading():
        values, _ = PreTrainedConfig.get_config_dict(path, revision=source.config.commit)
    overrides = source.settings.config
    _override(values, config, overrides, "model.config")
    try:
        changed = type(config).from_dict(values, name_or_path=path)
    except Exception as error:  # Each architecture has checks of its own.
        raise ConfigError(f"model.config does not fit {path}: {in_one_line(error)}") from error
    text_config = changed.get_text_config()
    for part in (changed, text_config):
        vars(part).pop("quantization_config", None)  # It describes weights that are not loaded.
    text_overrides = overrides if text_config is changed else overrides.get("text_config", {})
    for key, value in (defaults or {}).items():
        if key not in text_overrides and getattr(text_config, key, None) is not None:
            setattr(text_config, key, value)
    _check(changed, overrides, "model.config")
    return changed


def _override(
    values: dict[str, Any], config: Any, overrides: Mapping[str, Any], label: str
) -> None:
    """Write `overrides` into `values`, which so far give `config`: a config, or a dict in one."""
    is_mapping = isinstance(config, dict)
    if is_mapping:
        aliases = {}
        current = config
    else:
        aliases = config.attribute_map
        current = config.to_dict()
    known = {key for key in (*current, *values, *aliases) if not str(key).startswith("_")} - _FIXED
    overridden_keys = [aliases.get(name, name) for name in overrides]
    for name, value in overrides.items():
        if name not in known:
            hint = did_you_mean(name, map(str, known))
            raise ConfigError(f"{label}.{name}: this model's config has no such setting.{hint}")
        key = aliases.get(name, name)
        if overridden_keys.count(key) > 1:
            raise ConfigError(f"{label}: {key} is set twice, under two of its names.")
        before = current.get(key, values.get(key))
        if isinstance(value, dict) and isinstance(before, dict):
            part = before if is_mapping else getattr(config, key, before)
            values[key] = copy.deepcopy(values.get(key) or before)
            _override(values[key], part, value, f"{label}.{name}")
            continue
        for alias, target in aliases.items():
            if target == key:
                values.pop(alias, None)
        if type(before) is float and type(value) is int:
            value = float(value)
        values[key] = value
    if not is_mapping:
        _shorten_layer_lists(values, config, overrides)


def _shorten_layer_lists(values: dict[str, Any], config: Any, overrides: Mapping[str, Any]) -> None:
    """A model with fewer layers keeps the start of each list that has an entry for each layer."""
    old_depth = getattr(config, "num_hidden_layers", None)
    depth = values.get(config.attribute_map.get("num_hidden_layers", "num_hidden_layers"))
    if not isinstance(depth, int):
        return
    for key, value in values.items():
        is_by_layer = "layer" in key and isinstance(value, list) and len(value) == old_depth
        if is_by_layer and key not in overrides:
            values[key] = value[:depth]
    if values.get("per_layer_config") and "per_layer_config" not in overrides:
        layers = values["per_layer_config"].items()
        values["per_layer_config"] = {layer: part for layer, part in layers if int(layer) < depth}


def _check(config: Any, overrides: Mapping[str, Any], label: str) -> None:
    """Refuse a value that did not take effect, and the usual misfits of a shrunken model."""
    if getattr(config, "is_heterogeneous", False):
        # Settings that vary by layer cannot be read from the config, so its first layer stands in.
        config = config.per_layer_config[0]
    for name, value in overrides.items():
        actual = getattr(config, name, value)
        if hasattr(actual, "to_dict") and isinstance(value, dict):
            _check(actual, value, f"{label}.{name}")
        elif not isinstance(value, dict | list) and value is not None and actual != value:
            raise ConfigError(f"{label}.{name} cannot be {value}: the model makes it {actual}.")
    for name in ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size"):
        size = getattr(config, name, None)
        if isinstance(size, int) and size < 1:
            raise ConfigError(f"{label}.{name} must be at least 1, not {size}.")
    heads = getattr(config, "num_attention_heads", None)
    key_value_heads = getattr(config, "num_key_value_heads", None)
    if not (isinstance(heads, int) and isinstance(key_value_heads, int)):
        return
    if key_value_heads < 1 or heads % key_value_heads:
        raise ConfigError(
            f"{label}: num_attention_heads is {heads}, which is no multiple of "
            f"num_key_value_heads, {key_value_heads}. Set {label}.num_key_value_heads too."
        )

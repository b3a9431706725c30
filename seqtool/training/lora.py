"""Put a new LoRA adapter on the layers that `train.lora.modules` names, or on the usual ones."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from seqtool.config import LoraConfig
from seqtool.engine.bitsandbytes import import_without_downloads
from seqtool.errors import ConfigError
from seqtool.models.adapter import lora_settings

# A Mamba mixer hands these layers' weights straight to its scan, past any adapter. peft knows this
# of the architectures below, and refuses them a config that includes `out_proj`.
_BYPASSED_LAYERS = ["out_proj", "dt_proj"]
_MAMBA_TYPES = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
# These derive from nn.Linear but compute something else, so LoRA's update does not fit them.
_NOT_LINEAR = ("Llama4Router", "PhimoeTopKRouter", "DeepseekV4GroupedLinear")


def with_lora(model: Any, lora: LoraConfig, rank: int, seed: int) -> Any:
    from peft import get_peft_model

    import_without_downloads()
    settings = lora_settings(lora, rank)
    unfit = _unfit_layers(model, settings)
    if lora.modules:
        _refuse_unfit_layers(lora.modules, unfit)
        _target_stacked_weights(settings, model, lora.modules)
    elif unfit:
        settings.exclude_modules = set(unfit)
    torch.manual_seed(seed % 2**64)  # Every rank starts from the same adapter.
    try:
        model = get_peft_model(model, settings)
    except ValueError as error:
        if lora.dropout and settings.target_parameters:
            raise ConfigError(
                "train.lora.dropout cannot apply to the experts' stacked weights. Set it to 0, or "
                "name other layers in train.lora.modules, such as [q_proj,v_proj]."
            ) from error
        raise ConfigError(f"train.lora.modules: {error}") from error
    _check_every_name_matched(model, lora.modules or [])
    return model


def _unfit_layers(model: Any, settings: Any) -> dict[str, str]:
    """The linear layers that cannot take an adapter, each with the reason."""
    from peft.utils.transformers_weight_conversion import (
        convert_peft_adapter_state_dict_for_transformers as as_loaded,
    )

    layers = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear)}
    # On loading, peft applies the architecture's rules for old names, which spoil a few new ones.
    keys = {name: f"base_model.model.{name}.lora_A.weight" for name in layers}
    loaded = as_loaded(model, settings, dict.fromkeys(keys.values(), torch.empty(1, 1)))
    is_mamba = model.config.model_type in _MAMBA_TYPES
    unfit = {}
    for name, layer in layers.items():
        if is_mamba and name.rpartition(".")[2] in _BYPASSED_LAYERS:
            unfit[name] = "the Mamba scan reads its weight directly"
        elif type(layer).__name__ in _NOT_LINEAR:
            unfit[name] = f"it is a {type(layer).__name__}, not a plain linear layer"
        elif keys[name] not in loaded:
            unfit[name] = "peft could not load it again"
    return unfit


def _refuse_unfit_layers(names: list[str], unfit: dict[str, str]) -> None:
    for layer, reason in unfit.items():
        # Recipes for Mamba often name it. Its adapter stays zero, which the run reports.
        if layer.endswith(".dt_proj"):
            continue
        for name in names:
            if _matches(name, [layer]):
                raise ConfigError(
                    f"train.lora.modules: '{name}' names {layer}, which cannot take an adapter: "
                    f"{reason}. Leave that name out, or leave train.lora.modules out to adapt "
                    "every layer that can."
                )


def _target_stacked_weights(settings: Any, model: Any, names: list[str]) -> None:
    """The experts of a layer share one weight [experts, ., .], which peft takes under another key.

    `down_proj` often names both such a weight and a dense layer. It then means the experts' too
    only if another name asks for the experts.
    """
    modules = [name for name, _ in model.named_modules()]
    stacked = [name for name, weight in model.named_parameters() if weight.ndim == 3]
    of_modules = {name for name in names if _matches(name, modules)}
    of_experts = {name for name in names if _matches(name, stacked)}
    if of_experts - of_modules:
        settings.target_parameters = sorted(of_experts)
        settings.target_modules = set(names) - (of_experts - of_modules)


def _check_every_name_matched(model: Any, names: list[str]) -> None:
    """peft raises only if none of the names matches, so a single misspelt one would be ignored."""
    targeted = [*model.targeted_module_names, *model.targeted_parameter_names]
    for name in names:
        # peft translates the names that experts had before they were stacked, such as `w1`.
        translated = name not in model.active_peft_config.target_modules
        if not (_matches(name, targeted) or (translated and model.targeted_parameter_names)):
            raise ConfigError(f"train.lora.modules: the model has no layer named '{name}'.")


def _matches(name: str, paths: Iterable[str]) -> bool:
    return any(f".{path}".endswith(f".{name}") for path in paths)

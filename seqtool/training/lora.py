"""Put a new LoRA adapter on the layers that `train.lora.modules` names, or on the usual ones."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from seqtool.config import LoraConfig
from seqtool.errors import ConfigError
from seqtool.runtime.checkpoint_adapter import lora_settings

# A Mamba mixer hands these layers' weights straight to its scan, past any adapter. peft knows this
# of the architectures below, and refuses them a config that includes `out_proj`.
_BYPASSED_LAYERS = ["out_proj", "dt_proj"]
_MAMBA_TYPES = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


def with_lora(model: Any, lora: LoraConfig, rank: int, seed: int) -> Any:
    from peft import get_peft_model

    settings = lora_settings(lora, rank)
    if lora.modules:
        _target_stacked_weights(settings, model, lora.modules)
    elif model.config.model_type in _MAMBA_TYPES:
        settings.exclude_modules = set(_BYPASSED_LAYERS)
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
        # peft turns the names that experts had before they were stacked, such as `w1`, into today's.
        translated = name not in model.active_peft_config.target_modules
        if not (_matches(name, targeted) or (translated and model.targeted_parameter_names)):
            raise ConfigError(f"train.lora.modules: the model has no layer named '{name}'.")


def _matches(name: str, paths: Iterable[str]) -> bool:
    return any(f".{path}".endswith(f".{name}") for path in paths)

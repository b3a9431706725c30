"""What a model's structure and config say, including all that a short probe cannot see."""

from __future__ import annotations

import inspect
from functools import cached_property
from typing import Any

from torch import nn

from seqtool.engine.head.logits import LogitTransform

_PACKABLE_LAYERS = {"full_attention", "sliding_attention", "attention"}
# A hybrid also has these, of which the last two have neither attention nor a mixer.
_HYBRID_LAYERS = {"linear_attention", "conv", "hybrid", "hybrid_sliding", "mlp", "moe"}
# Each makes attention depend on a token's place in the row, but only far into it.
_LONG_RANGE_KEYS = ("attention_chunk_size", "attn_temperature_tuning", "index_topk")
_KEY_LIMIT_KEYS = ("keep_window_size", "index_topk", "indexer_budget")
_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_MULTIPLIER_KEYS = ("logit_scale", "lm_head_multiplier", "logits_scaling", "output_multiplier")
_CAP_KEYS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
_USUAL_LAYERS = 32


class ModelInfo:
    """The facts about one model, which may be wrapped in a peft adapter."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # peft
        self.config = self.inner.config.get_text_config()

    @cached_property
    def arguments(self) -> set[str]:
        """Return the named arguments of the model's forward."""
        return set(inspect.signature(self.inner.forward).parameters)

    @property
    def takes_positions(self) -> bool:
        """Say whether the model's forward may be given `position_ids`."""
        # Reformer names them, but fails on them once it pads a row to its chunks.
        return "position_ids" in self.arguments and self.config.model_type != "reformer"

    @cached_property
    def layers(self) -> list[nn.Module]:
        """Return the decoder's layers, or an empty list where they cannot be told."""
        count = getattr(self.config, "num_hidden_layers", None)
        for module in self.inner.get_decoder().modules():
            if isinstance(module, nn.ModuleList) and len(module) == count:
                return list(module)
        return []

    @property
    def num_layers(self) -> int:
        """Count the layers, or guess their number where they cannot be told."""
        return len(self.layers) or _USUAL_LAYERS

    @cached_property
    def mixers(self) -> list[nn.Module]:
        """The modules that mix tokens by a convolution, which a recurrence may follow."""
        mixers = []
        for layer in self.layers:
            for module in layer.modules():
                if any(isinstance(child, nn.Conv1d) for child in module.children()):
                    mixers.append(module)
        return list(dict.fromkeys(mixers))  # Layers may share one.

    @cached_property
    def layer_configs(self) -> list[Any]:
        """Return the config of each layer, or a single one that holds for them all.

        Where a setting varies by layer, as Gemma 4's `head_dim` does, reading it from the model's
        config raises an error.
        """
        if getattr(self.config, "is_heterogeneous", False):
            return list(self.config.per_layer_config)
        return [self.config]

    def setting(self, key: str) -> Any:
        """Return a config key's value in the first layer that has it on, or None if none has."""
        for config in self.layer_configs:
            value = getattr(config, key, None)
            if value:
                return value
        return None

    @property
    def width(self) -> int:
        """Return the size of a hidden state. BLT's config has none, as its parts differ."""
        return int(self.setting("hidden_size") or self.inner.get_output_embeddings().in_features)

    @property
    def key_value_width(self) -> int:
        """Count the numbers that a layer's keys take for one token, in the widest layer."""
        widths = []
        for config in self.layer_configs:
            heads = _largest(getattr(config, "num_attention_heads", None)) or 1
            head_size = _largest(getattr(config, "head_dim", None)) or self.width // heads
            key_heads = _largest(getattr(config, "num_key_value_heads", None)) or heads
            widths.append(key_heads * head_size)
        return max(widths)

    def adapter_sets(self, key: str) -> bool:
        """Say whether the config of any peft adapter has this setting on."""
        adapters = getattr(self.model, "peft_config", None) or {}
        return any(getattr(adapter, key, None) for adapter in adapters.values())

    @property
    def has_experts(self) -> bool:
        return any(self.setting(key) for key in _EXPERT_KEYS)

    def why_not_packed(self) -> str | None:
        """Say what in the config rules packing out, if anything does."""
        if self.adapter_sets("is_prompt_learning"):
            return "its adapter puts virtual tokens before each row"
        kinds = set(self.setting("layer_types") or ()) - _PACKABLE_LAYERS
        if self.mixers:
            kinds -= _HYBRID_LAYERS
        if kinds:
            return f"it has {', '.join(sorted(kinds))} layers"
        for key in _LONG_RANGE_KEYS:
            if self.setting(key):
                return f"its config sets {key}"
        return None

    @property
    def _rope_settings(self) -> list[dict[str, Any]]:
        candidates = []
        for config in self.layer_configs:
            rope = getattr(config, "rope_parameters", None) or {}
            candidates += [rope, *rope.values()]  # Some models have a set for each layer type.
        return [settings for settings in candidates if isinstance(settings, dict)]

    def rope_switch(self) -> int | None:
        """Return the length past which RoPE changes for a whole batch, as Phi-3's longrope does."""
        lengths = []
        for settings in self._rope_settings:
            if settings.get("rope_type") == "longrope" or "long_mscale" in settings:
                original = settings.get("original_max_position_embeddings")
                lengths.append(original or self.config.max_position_embeddings)
        return min(lengths, default=None)

    @property
    def has_changing_rope(self) -> bool:
        """Say whether a long batch makes RoPE change its angles, which it keeps in its module."""
        is_dynamic = any("dynamic" in str(rope.get("rope_type")) for rope in self._rope_settings)
        return is_dynamic or self.rope_switch() is not None

    def most_keys(self) -> int | None:
        """Return the length past which attention keeps only its best keys, as an indexer does.

        Which of two equal keys it keeps then depends on the row's width, and so on any padding.
        """
        limits = [self.setting(key) for key in _KEY_LIMIT_KEYS]
        return min(filter(None, limits), default=None)

    def possible_transforms(self) -> list[LogitTransform]:
        """List what the config suggests may follow the head. The self-check finds which does."""

        def numbers(keys: tuple[str, ...]) -> list[float]:
            return [float(self.setting(key)) for key in keys if self.setting(key)]

        factors = numbers(_MULTIPLIER_KEYS)
        # Some architectures multiply by their factor, and others divide by it.
        scales = [1.0, *factors, *(1 / factor for factor in factors)]
        transforms = []
        for cap in (None, *numbers(_CAP_KEYS)):
            for scale in scales:
                transforms.append(LogitTransform(scale, cap))
        return transforms


def outputs_router_logits(config: Any) -> bool:
    """Say whether a config makes every forward pass compute its experts' balancing loss."""
    configs = (config, config.get_text_config())
    return any(getattr(part, "output_router_logits", False) for part in configs)


def _largest(size: int | list[int] | None) -> int | None:
    """Return a size, or its maximum where a config lists one for each layer."""
    if isinstance(size, list):
        return max(size)
    return size

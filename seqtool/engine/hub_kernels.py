"""Keep transformers from downloading native code, which it would do unasked on a GPU.

It has three reasons to: faster norms and RoPE, an attention or experts kernel that a config.json
names, and the kernels of a quantisation. Only the last can be asked for, by `model.hub_kernels`.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from seqtool.config import ModelConfig
from seqtool.errors import ConfigError
from seqtool.messages import warn

_CAN_DEQUANTISE = ("mxfp4", "fp8", "metal")
_NEED_KERNELS = (*_CAN_DEQUANTISE, "nvfp4", "eetq")
_BUILT_IN_ATTENTION = (None, "eager", "sdpa")
_BUILT_IN_EXPERTS = (None, "eager", "auto", "grouped_mm", "batched_mm")


def stays_quantised(config: Any) -> bool:
    settings = quantisation_settings(config)
    return bool(settings) and not settings.get("dequantize")


def use_installed_code(config: Any, source: ModelConfig) -> None:
    """Change a model's config so that it needs no kernel from the Hub."""
    sub_configs: list[Any] = [getattr(config, name, None) for name in config.sub_configs]
    for part in (config, *sub_configs):
        if getattr(part, "_attn_implementation", None) not in _BUILT_IN_ATTENTION:
            part._attn_implementation = None
        if getattr(part, "_experts_implementation", None) not in _BUILT_IN_EXPERTS:
            part._experts_implementation = None
    settings = quantisation_settings(config)
    method = settings.get("quant_method")
    if source.hub_kernels or method not in _NEED_KERNELS or not stays_quantised(config):
        return
    if method not in _CAN_DEQUANTISE:
        _refuse(source)
    settings["dequantize"] = True
    warn(
        f"{source.path} is dequantised from {method}, which takes more memory. To keep it "
        "quantised, model.hub_kernels=true lets transformers download its kernels."
    )


@contextmanager
def downloads_refused(source: ModelConfig) -> Iterator[None]:
    """Refuse kernel downloads while a model is built. Some, such as RWKV, fetch one themselves."""
    from transformers.integrations import hub_kernels

    fetch = getattr(hub_kernels, "get_kernel_hub", None)
    if not source.hub_kernels:
        hub_kernels.get_kernel_hub = lambda *_, **__: _refuse(source)
    try:
        yield
    finally:
        hub_kernels.get_kernel_hub = fetch


def loaded_kernels() -> dict[str, str]:
    """Return the commit of each kernel that this process has from the Hub, by its repository."""
    kernels = sys.modules.get("kernels")
    if not kernels:
        return {}
    commits = {}
    for kernel in kernels.get_loaded_kernels():
        origin = kernel.repo_info
        if origin:
            commits[origin.repo_id] = str(origin.revision)
    return commits


def quantisation_settings(config: Any) -> dict[str, Any]:
    """Return the `quantization_config` of a model or else of its text part, or {} if none."""
    for part in (config, config.get_text_config()):
        settings: dict[str, Any] | None = getattr(part, "quantization_config", None)
        if settings:
            return settings
    return {}


def _refuse(source: ModelConfig) -> NoReturn:
    raise ConfigError(
        f"{source.path} needs native code from the Hub. To let transformers download it, add "
        "model.hub_kernels=true (for a reference, reference.hub_kernels=true)."
    )

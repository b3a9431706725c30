"""Keep transformers from downloading native code, which it would do unasked on a GPU.

It has three reasons to: faster norms and RoPE, an attention or experts kernel that a config.json
names, and the kernels of a quantisation. Only the last can be asked for, by `model.hub_kernels`.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from seqtool.errors import ConfigError
from seqtool.messages import warn
from seqtool.models.source import ModelSource
from seqtool.private_api.transformers import fetching_kernels_by, limit_implementations

_CAN_DEQUANTISE = ("mxfp4", "fp8", "metal")
_NEED_KERNELS = (*_CAN_DEQUANTISE, "nvfp4", "eetq")
_BUILT_IN_ATTENTION = (None, "eager", "sdpa")
_BUILT_IN_EXPERTS = (None, "eager", "auto", "grouped_mm", "batched_mm")


def stays_quantised(config: Any) -> bool:
    settings = quantisation_settings(config)
    return bool(settings) and not settings.get("dequantize")


def use_installed_code(config: Any, source: ModelSource) -> None:
    """Change a model's config so that it needs no kernel from the Hub."""
    limit_implementations(config, _BUILT_IN_ATTENTION, _BUILT_IN_EXPERTS)
    for name in config.sub_configs:
        sub_config = getattr(config, name, None)
        if sub_config is not None:
            limit_implementations(sub_config, _BUILT_IN_ATTENTION, _BUILT_IN_EXPERTS)
    settings = quantisation_settings(config)
    method = settings.get("quant_method")
    if source.hub_kernels or method not in _NEED_KERNELS or not stays_quantised(config):
        return
    if method not in _CAN_DEQUANTISE:
        _refuse(source)
    settings["dequantize"] = True
    warn(
        f"{source.path} is dequantised from {method}, which takes more memory. "
        "model.hub_kernels=true keeps it quantised, and lets transformers fetch kernels."
    )


@contextmanager
def downloads_refused(source: ModelSource) -> Iterator[None]:
    """Refuse kernel downloads while a model is built. Some, such as RWKV, fetch one themselves.

    If the guard cannot be put in place, the block does not run.
    """
    if source.hub_kernels:
        yield
        return
    loaded_before = loaded_kernels()
    with fetching_kernels_by(lambda *_, **__: _refuse(source)):
        yield
    # A model's own code, or another version of transformers, may go round the guard.
    if loaded_kernels() != loaded_before:
        _refuse(source)


def loaded_kernels() -> dict[str, str]:
    """Return the commit of each kernel that this process has from the Hub, by its repository."""
    from transformers.utils import is_kernels_available

    # The name may also belong to a user's own module.
    kernels = sys.modules.get("kernels")
    if kernels is None or not is_kernels_available():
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


def _refuse(source: ModelSource) -> NoReturn:
    raise ConfigError(
        f"{source.path} needs native code from the Hub. To let transformers download it, add "
        "model.hub_kernels=true (for a reference, reference.hub_kernels=true)."
    )

"""A model that the compressed-tensors library quantised, such as llm-compressor's W4A16.

The library has no kernels for packed weights. It unpacks them all in the first call of the whole
model, so seqtool has it do so at once: an adapter or FSDP needs the layers' final weights.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec
from io import StringIO
from typing import Any

from seqtool.engine.hub_kernels import quantisation_settings
from seqtool.errors import ConfigError


@contextmanager
def on_this_rank_alone(config: Any) -> Iterator[None]:
    """Left to itself, the library shares its work among the ranks, and fails on empty weights."""
    if not _is_compressed(config) or find_spec("compressed_tensors") is None:
        yield
        return
    from compressed_tensors.offload import as_single_threaded

    # Its progress bars have no switch.
    with as_single_threaded(), redirect_stderr(StringIO()):
        yield


def decompress(model: Any) -> None:
    """Unpack the weights now. Any other model is left alone."""
    if not _is_compressed(model.config):
        return
    from compressed_tensors.offload import remove_dispatch

    with on_this_rank_alone(model.config):
        model.hf_quantizer.compressor.decompress_model(model)
        # Unpacking puts each layer's weights behind a cache, in which FSDP could not shard them.
        remove_dispatch(model, onload_tensors=True)
    for layer in model.modules():
        if hasattr(layer, "quantization_scheme"):
            _scales_to_buffers(layer)


def _scales_to_buffers(layer: Any) -> None:
    """The library makes parameters of its scales and shapes. FSDP refuses integers and scalars."""
    for name, tensor in list(layer.named_parameters(recurse=False)):
        if name.endswith(("_scale", "_zero_point", "_shape", "_g_idx")):
            delattr(layer, name)
            layer.register_buffer(name, tensor.data)


def check_gradients_pass(config: Any, path: str) -> None:
    """The library rounds activations outside autograd, so earlier layers would not learn."""
    if not _is_compressed(config):
        return
    groups = quantisation_settings(config).get("config_groups") or {}
    for group in groups.values():
        if not isinstance(group, dict):
            continue
        if group.get("input_activations") or group.get("output_activations"):
            raise ConfigError(
                f"{path} quantises its activations, and no gradient passes through that. Train on "
                "the original model, or on a copy that quantises only its weights, such as W4A16."
            )


def _is_compressed(config: Any) -> bool:
    """Return whether the model has this library's weights, and loads them packed."""
    settings = quantisation_settings(config)
    if not isinstance(settings, dict):  # A loaded model's config holds an object.
        settings = vars(settings)
    return settings.get("quant_method") == "compressed-tensors" and not settings.get("dequantize")
